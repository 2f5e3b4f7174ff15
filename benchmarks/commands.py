"""The commands as whole processes: python benchmarks/commands.py [--ginc FILE] [--report].

A first run has an empty cache of programs, and a later run has what the first one left.
"""

import argparse
import json
import os
import shutil
import statistics
import subprocess
import sys
import tempfile
from pathlib import Path

import jax
import numpy as np
import plain
from harness import describe_machine, print_row, seconds

import lmtheory as lt

LMTHEORY = shutil.which("lmtheory", path=Path(sys.executable).parent)


def timed(cache, *command):
    variables = os.environ | {"HOME": str(cache), "XDG_CACHE_HOME": str(cache)}
    options = {"env": variables, "check": True, "capture_output": True, "text": True}
    return seconds(lambda: subprocess.run(command, **options).stdout)


def posterior(folder, texts, rounds):
    language, tables = lt.zoo.ginc(), folder / "tables.npz"
    named = dict(zip(("initial", "transitions", "emissions"), plain.tables(language), strict=True))
    np.savez(tables, names=list(language.vocabulary), **named)
    if texts is None:
        lines = language.decode(language.sample(jax.random.key(0), 100, 1024).tokens)
        texts = folder / "texts.jsonl"
        texts.write_text("\n".join(json.dumps({"text": line}) for line in lines))
    ours = LMTHEORY, "posterior", "ginc", texts, "--json"
    theirs = sys.executable, Path(__file__).with_name("with_hmmlearn.py"), tables, texts
    commands = {"hmmlearn": theirs, "lmtheory, first run": ours, "lmtheory, later run": ours}
    times = {name: [] for name in commands}
    for index in range(rounds):
        answers = []
        for name, command in commands.items():
            time, printed = timed(folder / f"cache-{index}", *command)
            times[name].append(time)
            answers.append([json.loads(line)["probs"] for line in printed.splitlines()])
            np.testing.assert_allclose(answers[-1], answers[0], atol=1e-9)
    print_row("GINC's posteriors", "Time (s)", "Times faster", "Range")
    for name, own in times.items():
        ratios = np.divide(times["hmmlearn"], own)
        medians = (f"{statistics.median(x):.2f}" for x in (own, ratios))
        print_row(name, *medians, f"{ratios.min():.2f} to {ratios.max():.2f}")


def report(folder):
    print_row("The report, into a new folder", "Time (s)")
    for run in ("first", "later"):
        time, _ = timed(folder / "cache", LMTHEORY, "report", "--out", folder / run)
        print_row(run, f"{time:.0f}")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--ginc", type=Path, help="GINC's val.json; by default, sampled documents")
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--report", action="store_true", help="also time the report: minutes")
    options = parser.parse_args()
    jax.config.update("jax_enable_x64", True)
    describe_machine("hmmlearn")
    with tempfile.TemporaryDirectory() as folder:
        posterior(Path(folder), options.ginc, options.rounds)
        if options.report:
            report(Path(folder))
