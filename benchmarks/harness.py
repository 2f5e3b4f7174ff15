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


def random_hmms(tasks, states, vocab):
    rng = np.random.default_rng(0)
    shapes = (states, tasks), (states, (tasks, states)), (vocab, (tasks, states))
    return lt.Language(lt.HMMTasks(*(rng.dirichlet(np.ones(n), size) for n, size in shapes)))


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
    print(f"{device}, {os.cpu_count()} {platform.machine()} cores; {versions}\n")


def print_row(*cells):
    print("| " + " | ".join(map(str, cells)) + " |", flush=True)
