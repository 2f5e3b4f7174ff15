"""Markov sources beside QuantEcon, and the time and memory of a million contexts.

python benchmarks/markov.py
"""

import sys

import jax
import numpy as np
from harness import (
    TABLES,
    describe_machine,
    in_each_precision,
    in_fresh_process,
    peak_megabytes,
    print_row,
    race,
    seconds,
)

import lmtheory as lt


def table(size, order, alpha=1.0):
    """Dirichlet laws. The flat ones mix well."""
    return np.random.default_rng(0).dirichlet(np.full(size, alpha), (size,) * order)


def analyse(size, order):
    source = lt.markov.Source(table(size, order))
    return source.stationary(), source.mixing_time(1, 0.01)


def large():
    print_row("Tokens", "Order", "Contexts", "Law and mixing time", "tau(0.01)", "Peak memory")
    for size, order in (2, 20), (4, 10):
        taken, (_, tau) = seconds(lambda size=size, order=order: analyse(size, order))
        peak = in_fresh_process(str(size), str(order))
        print_row(size, order, f"{size**order:,}", f"{taken:.1f} s", tau, f"{peak:.0f} MB")


def compare(work, calls, rounds):
    results = race(calls, rounds)
    for name, (first, later, _) in results.items():
        ratio = f"{later / results['lmtheory'][1]:.1f}"
        print_row(work, name, f"{1000 * later:,.1f} ms", ratio, f"{first:.1f} s")
    return {name: answer for name, (_, _, answer) in results.items()}


def beside_quantecon():
    """Each law is found from nothing. Sampling reuses one object, with its cumulative tables."""
    from quantecon import MarkovChain
    from scipy import sparse

    print_row("Work", "By", "Time", "Ratio", "First call")
    for size, order in (2, 12), (8, 4):
        transitions = table(size, order)
        matrix = lt.markov.Source(transitions).chain.matrix()
        calls = {
            "lmtheory": lambda x=transitions: lt.markov.Source(x).stationary().ravel(),
            "QuantEcon": lambda x=matrix: MarkovChain(x).stationary_distributions[0],
        }
        laws = compare(f"Stationary law, {size}^{order} contexts", calls, rounds=2)
        np.testing.assert_allclose(laws["lmtheory"], laws["QuantEcon"], rtol=1e-10)
    flat = [(*shape, "flat") for shape in ((2, 2), (32, 1), (2, 12), (8, 4))]
    for size, order, kind in *flat, (32, 1, "peaked"):
        source, key = lt.markov.Source(table(size, order, TABLES[kind])), jax.random.key(0)
        matrix = source.chain.matrix()
        chains = {"dense": MarkovChain(matrix), "sparse": MarkovChain(sparse.csr_matrix(matrix))}
        calls = {"lmtheory": lambda source=source, key=key: source.sample(key, 1000, 10_000)} | {
            f"QuantEcon, {name}": lambda x=chain: x.simulate(10_000, num_reps=1000, random_state=0)
            for name, chain in chains.items()
        }
        work = f"1,000 x 10,000 tokens, {size}^{order} contexts, {kind}"
        for texts in compare(work, calls, 3).values():
            shares = np.bincount(np.asarray(texts).ravel() % size) / texts.size
            np.testing.assert_allclose(shares, source.window_law(1), atol=0.005)


def main():
    if len(sys.argv) == 3:
        analyse(*map(int, sys.argv[1:]))
        print(peak_megabytes())
    else:
        describe_machine("scipy", "quantecon")
        large()
        print()
        beside_quantecon()


if __name__ == "__main__":
    in_each_precision(main)
