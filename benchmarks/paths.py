"""Posteriors over paths beside a NumPy enumeration: python benchmarks/paths.py.

Each timed call finds the evidence, the dominant path, the marginals and the Hamming shells, through
the public calls with NumPy input.
"""

import argparse

import jax
import jax.numpy as jnp
import numpy as np
from harness import (
    describe_machine,
    in_each_precision,
    in_fresh_process,
    peak_megabytes,
    print_row,
    race,
    seconds,
    tolerance,
)

import lmtheory as lt


def problem(tasks, steps, alpha=1.0):
    rng, alphas = np.random.default_rng(0), np.full(tasks, alpha)
    initial, transitions = rng.dirichlet(alphas), rng.dirichlet(alphas, tasks)
    return initial, transitions, 3 * np.log(rng.random((steps, tasks)))


def solve(prior, table):
    posterior = prior.posterior(table)
    return posterior.log_evidence, posterior.dominant, posterior.marginals, posterior.log_shells()


def enumerate_by_broadcasting(initial, transitions, table):
    """Every path at once, built by broadcasting, with no array of path indices."""
    steps, tasks = table.shape
    log_joint = np.log(initial) + table[0]
    for row in table[1:]:
        log_joint = log_joint[..., None] + (np.log(transitions) + row)
    dominant = np.unravel_index(log_joint.argmax(), log_joint.shape)
    weights = np.exp(log_joint - log_joint[dominant])
    distances = np.zeros((), np.int8)
    for task in dominant:
        distances = distances[..., None] + (np.arange(tasks) != task)
    shells = np.bincount(distances.ravel(), weights.ravel())
    marginals = []
    for _ in range(steps):
        marginals.append(weights.reshape(tasks, -1).sum(axis=1))
        weights = weights.sum(axis=0)
    total = shells.sum()
    return (
        log_joint[dominant] + np.log(total),
        dominant,
        np.array(marginals) / total,
        np.log(shells / total),
    )


def enumerate_as_rows(initial, transitions, table):
    """Every path at once, as the rows of an index array: the way that suits any prior."""
    steps, tasks = table.shape
    paths = np.indices((tasks,) * steps, np.int8).reshape(steps, -1)
    log_joint = np.log(initial)[paths[0]] + np.log(transitions)[paths[:-1], paths[1:]].sum(axis=0)
    log_joint += table[np.arange(steps)[:, None], paths].sum(axis=0)
    top = log_joint.argmax()
    weights = np.exp(log_joint - log_joint[top])
    total = weights.sum()
    marginals = np.array([np.bincount(step, weights) for step in paths]) / total
    shells = np.bincount((paths != paths[:, top, None]).sum(axis=0), weights) / total
    return log_joint[top] + np.log(total), paths[:, top], marginals, np.log(shells)


def check_equal(ours, theirs):
    for a, b in zip(ours, theirs, strict=True):
        np.testing.assert_allclose(a, b, rtol=tolerance(1e-9))


def markov_call(tasks, steps, alpha=1.0):
    initial, transitions, table = problem(tasks, steps, alpha)
    prior = lt.paths.Markov(initial, transitions, steps)
    return lambda: solve(prior, table)


def user_function(tasks, steps):
    """A Markov prior written as a function, so that its answer can be checked."""
    initial, transitions, table = problem(tasks, steps)
    log_initial, log_moves = jnp.log(initial), jnp.log(transitions)

    def log_weight(path):
        return log_initial[path[0]] + log_moves[path[:-1], path[1:]].sum()

    return solve(lt.paths.Enumerated(log_weight, tasks, steps), table)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--memory", action="store_true", help=argparse.SUPPRESS)
    if parser.parse_args().memory:
        jax.block_until_ready(user_function(10, 8))
        print(peak_megabytes())
        return

    describe_machine()
    small = problem(10, 7)
    calls = {
        "lmtheory": markov_call(10, 7),
        "NumPy, paths as index rows": lambda: enumerate_as_rows(*small),
        "NumPy, broadcasting the chain": lambda: enumerate_by_broadcasting(*small),
    }
    results = race(calls, 7)
    print_row("10 tasks, 7 steps", "Time (ms)", "Times slower")
    print_row(*["---"] * 3)
    for name, (_, time, answer) in results.items():
        check_equal(results["lmtheory"][2], answer)
        print_row(name, f"{1e3 * time:.2f}", f"{time / results['lmtheory'][1]:,.0f}")

    print()
    print_row("Tasks", "Steps", "Alpha", "Time (ms)", "First call (s)")
    print_row(*["---"] * 5)
    sizes = [(16, 32), (64, 32), (256, 32), (1024, 32), (64, 8), (64, 128), (64, 512)]
    for size in *((*size, 1.0) for size in sizes), (256, 32, 0.1):
        first, time, _ = race({"ours": markov_call(*size)}, 3)["ours"]
        print_row(*size, f"{1e3 * time:.1f}", f"{first:.1f}")

    time, answer = seconds(lambda: user_function(10, 8))
    check_equal(answer, markov_call(10, 8)())
    peak = in_fresh_process("--memory")
    print(
        f"\nA user function over 10^8 paths: {time:.0f} s, and {peak:.0f} MB for the whole process"
    )


if __name__ == "__main__":
    in_each_precision(main)
