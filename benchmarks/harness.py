"""Timing beside peers in one process, and peak memory in a fresh process for each contestant."""

import json
import os
import platform
import resource
import statistics
import subprocess
import sys
import time
from importlib import metadata

import jax
import numpy as np

import lmtheory as lt

TABLES = {"flat": 1.0, "peaked": 0.1}
"""The alpha of each row's Dirichlet law. Peaked rows have entries as small as 1e-50."""


def random_hmms(tasks, states, vocab, alpha=1.0):
    rng = np.random.default_rng(0)
    shapes = (states, tasks), (states, (tasks, states)), (vocab, (tasks, states))
    return lt.Language(lt.HMMTasks(*(rng.dirichlet(np.full(n, alpha), x) for n, x in shapes)))


def in_each_precision(main):
    """Run this script in float32 and then in float64, unless JAX_ENABLE_X64 chooses one."""
    if "JAX_ENABLE_X64" in os.environ:
        main()
        return
    for x64 in "0", "1":
        variables = os.environ | {"JAX_ENABLE_X64": x64}
        subprocess.run([sys.executable, *sys.argv], env=variables, check=True)
        print()


def tolerance(in_float64):
    """How far two answers may differ. In float32 the peers add their logs up with no care."""
    return in_float64 if jax.config.jax_enable_x64 else 2e-3


def seconds(call):
    start = time.perf_counter()
    result = jax.block_until_ready(call())
    return time.perf_counter() - start, result


def race(calls, rounds):
    """Each contestant's first-call time, median later time and answer.

    The contestants take turns, so that a slow spell of the machine falls on all of them. Each turn
    repeats its call for at least a fifth of a second.
    """
    first = {name: seconds(call) for name, call in calls.items()}
    times = {name: [] for name in calls}
    for _ in range(rounds):
        for name, call in calls.items():
            turn = [seconds(call)[0]]
            while sum(turn) < 0.2:
                turn.append(seconds(call)[0])
            times[name].append(statistics.median(turn))
    return {
        name: (first[name][0], statistics.median(times[name]), first[name][1]) for name in calls
    }


def peak_megabytes():
    """The most memory that this process has held."""
    if sys.platform == "linux":  # `ru_maxrss` would include the parent's peak.
        with open("/proc/self/status") as status:  # noqa: PTH123
            return next(int(line.split()[1]) for line in status if line.startswith("VmHWM")) / 1024
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 2**20


def in_fresh_process(*arguments):
    """The JSON that this script prints when it is run again with more arguments."""
    command = [sys.executable, *sys.argv, *arguments]
    return json.loads(subprocess.run(command, check=True, capture_output=True, text=True).stdout)


def describe_machine(*packages):
    versions = ", ".join(f"{name} {metadata.version(name)}" for name in ("jax", "numpy", *packages))
    device = f"{jax.numpy.zeros(()).dtype} on {jax.devices()[0].device_kind}"
    print(f"{device}, {os.cpu_count()} {platform.machine()} cores; {versions}\n", flush=True)


def print_row(*cells):
    print("| " + " | ".join(map(str, cells)) + " |", flush=True)
