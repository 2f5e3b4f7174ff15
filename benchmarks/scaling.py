"""Time and peak memory at 1, 10 and 100 times the usual tasks, sequences and tokens.

python benchmarks/scaling.py [growth] [large]

Each row runs in a fresh process, whose whole peak is shown, JAX's own 300 MB or so included.
"""

import json
import subprocess
import sys

import jax
import numpy as np
from harness import (
    describe_machine,
    in_each_precision,
    peak_megabytes,
    print_row,
    random_hmms,
    seconds,
)

import lmtheory as lt


def generated(tasks):
    def chains(indices):
        keys = jax.vmap(jax.random.fold_in, (None, 0))(jax.random.key(0), indices)
        return lt.NGramTasks(jax.nn.softmax(jax.vmap(lambda k: jax.random.normal(k, (4, 4)))(keys)))

    return lt.Language(lt.GeneratedTasks(chains, tasks))


FAMILIES = {
    "chains": lambda tasks: lt.zoo.markov_pool(tasks, 4),
    "generated chains": generated,
    "8-state HMMs": lambda tasks: random_hmms(tasks, 8, 4),
    "peaked 8-state HMMs": lambda tasks: random_hmms(tasks, 8, 4, 0.1),
}
USUAL = [
    ("chains", "next_log_probs", 1000, 64, 256),
    ("chains", "posterior", 1000, 64, 256),
    ("8-state HMMs", "posterior", 64, 64, 256),
    ("peaked 8-state HMMs", "posterior", 64, 64, 256),
]
LARGE = [
    ("chains", "next_log_probs", 100_000, 64, 256),
    ("chains", "posterior", 10**6, 64, 256),
    ("generated chains", "posterior", 10**6, 16, 256),
    ("generated chains", "log_prob", 10**7, 16, 256),
    ("chains", "posterior", 1000, 1, 10**7),
    ("chains", "stream", 100, 1, 10**7),
    ("8-state HMMs", "posterior", 8, 1, 10**7),
]


def measure(family, method, tasks, num, length):
    language = FAMILIES[family](tasks)
    tokens = np.random.default_rng(0).integers(4, size=(num, length), dtype=np.int32)

    def call():
        if method != "stream":
            return getattr(language, method)(tokens)
        stream = language.condition()
        for piece in np.split(tokens[0], 100):
            stream = stream.extend(piece)
        return stream.posterior

    times = [seconds(call)[0]]
    while len(times) < 2 or sum(times[1:]) < 0.5:
        times.append(seconds(call)[0])
    return float(np.median(times[1:])), peak_megabytes()


def fresh(*case):
    command = [sys.executable, __file__, "--one", json.dumps(case)]
    return json.loads(subprocess.run(command, check=True, capture_output=True).stdout)


def growth():
    print_row("Work", "Of", "1x", "10x", "100x", "Time, 10x to 100x")
    for family, method, *usual in USUAL:
        found = {1: fresh(family, method, *usual)}
        for axis, name in enumerate(("tasks", "sequences", "tokens")):
            for times in (10, 100):
                sizes = [size * (times if i == axis else 1) for i, size in enumerate(usual)]
                found[times] = fresh(family, method, *sizes)
            cells = [f"{1e3 * time:,.1f} ms, {peak:,.0f} MB" for time, peak in found.values()]
            print_row(f"{family}, {method}", name, *cells, f"{found[100][0] / found[10][0]:.1f}")


def large():
    print_row("Work", "Tasks", "Sequences x tokens", "Time (s)", "Peak (MB)")
    for family, method, tasks, num, length in LARGE:
        time, peak = fresh(family, method, tasks, num, length)
        print_row(
            f"{family}, {method}",
            f"{tasks:,}",
            f"{num} x {length:,}",
            f"{time:.1f}",
            f"{peak:,.0f}",
        )


def main():
    if sys.argv[1:2] == ["--one"]:
        print(json.dumps(measure(*json.loads(sys.argv[2]))))
    else:
        describe_machine()
        for part in sys.argv[1:] or ["growth", "large"]:
            {"growth": growth, "large": large}[part]()


if __name__ == "__main__":
    in_each_precision(main)
