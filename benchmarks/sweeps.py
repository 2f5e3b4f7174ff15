"""16 small runs that differ in pool, rate and seed: `lt.sweep` beside a plain loop over `train`.

python benchmarks/sweeps.py [--steps 300] [--rounds 3] [--earlier CHECKOUT]

Each contestant is a fresh process, and its whole life is timed. The plain loops keep no programs
on disk, as by default. `--earlier` adds the plain loop on another version of the library.
"""

import argparse
import itertools
import json
import os
import statistics
import subprocess
import sys
import tempfile
import time

import jax
import numpy as np
from harness import describe_machine, print_row

import lmtheory as lt

GRID = {"pool": [2, 8, 32, 128], "rate": [0.01, 0.02], "seed": [0, 1]}


def trial(pool, rate, seed, steps):
    first, second = jax.random.split(jax.random.key(seed))
    model = lt.nn.Transformer(4, 32, width=32, depth=2, heads=4, key=first)
    options = {"targets": "exact", "batch_size": 32, "learning_rate": rate, "progress": False}
    run = lt.nn.train(model, lt.zoo.markov_pool(pool, 4), steps=steps, key=second, **options)
    return {"kl": float(run.history["kl"][-1])}


def contestant(how, steps):
    if how == "loop":
        return [trial(*x, steps)["kl"] for x in itertools.product(*GRID.values())]
    with tempfile.TemporaryDirectory() as folder:
        return lt.sweep(trial, GRID | {"steps": [steps]}, folder, progress=False)["kl"].tolist()


def timed(how, steps, **variables):
    command, start = [sys.executable, __file__, f"--steps={steps}", f"--run={how}"], time.time()
    done = subprocess.run(command, env=os.environ | variables, check=True, stdout=subprocess.PIPE)
    return time.time() - start, json.loads(done.stdout)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=300)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--earlier", help="A folder that holds another version's `lmtheory`.")
    parser.add_argument("--run", help=argparse.SUPPRESS)
    given = parser.parse_args()
    if given.run:
        print(json.dumps(contestant(given.run, given.steps)))
        return
    describe_machine("loky")
    found = {}
    for _ in range(given.rounds):
        with tempfile.TemporaryDirectory() as cache:
            sweep = "sweep", {"JAX_COMPILATION_CACHE_DIR": cache}
            earlier = {"Plain loop, earlier version": ("loop", {"PYTHONPATH": given.earlier})}
            each = earlier if given.earlier else {}
            each |= {"Plain loop": ("loop", {}), "Sweep, first": sweep, "Sweep, cached": sweep}
            for name, (how, variables) in each.items():
                found.setdefault(name, []).append(timed(how, given.steps, **variables))
    times = {name: [x for x, _ in runs] for name, runs in found.items()}
    slowest, nats = statistics.median(next(iter(times.values()))), found["Plain loop"][0][1]
    print_row("", "Seconds", "Range", "Times as fast as the first row", "Mean KL")
    for name, each in times.items():
        middle, own = statistics.median(each), found[name][0][1]
        assert np.isclose(np.mean(own), np.mean(nats), rtol=0.1), name
        span, ratio = f"{min(each):.1f} to {max(each):.1f}", f"{slowest / middle:.2f}"
        print_row(name, f"{middle:.1f}", span, ratio, f"{np.mean(own):.4f}")


if __name__ == "__main__":
    main()
