"""The readers of decision trees and of classification, beside plain NumPy and JAX.

    python benchmarks/points.py [speed] [memory] [curve]

`curve` gives the Bayes error of Garg et al.'s trees, which takes some minutes.
"""

import json
import sys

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
from scipy.special import logsumexp, softmax

import lmtheory as lt

KEY, NOISE = jax.random.key(0), 0.1


def tree_mean(x, y, query, depth=4):
    """One posterior mean from nothing, by a sum over the (2 * dimension)^depth paths."""
    sides = np.stack([x <= 0, x > 0], axis=2).reshape(len(x), 2 * len(query)).T.astype(float)
    inside = np.ones((1, len(x)))
    for _ in range(depth - 1):
        inside = (inside[:, None] * sides).reshape(len(inside) * len(sides), len(x))
    count, total = inside @ sides.T, inside @ (sides * y).T
    means = total / (count + NOISE**2)
    # Each point's y^2 is in every tree once, so it is left out.
    evidence = (total * means / NOISE**2 - np.log1p(count / NOISE**2)) / 2
    own = 2 * np.arange(len(query)) + (query > 0)
    for _ in range(depth):
        splits = evidence.reshape(-1, len(query), 2).sum(axis=2)
        means = (softmax(splits, axis=1) * means.reshape(-1, len(sides))[:, own]).sum(axis=1)
        evidence = logsumexp(splits, axis=1)
    return means[0]


@jax.jit
def pool_query(items, labels, x, y):
    """The query's law alone, a few prompts at a time, as that is faster than all at once."""

    def one(prompt):
        x, y = prompt
        centres = items / 1.5**0.5
        fits = 24 * (x @ centres.T - (centres**2).sum(axis=1) / 2)
        behind = jax.nn.softmax(jnp.where(y[:-1, None] == labels, fits[:-1], -jnp.inf))
        weights = (behind.sum(axis=0) * jax.nn.softmax(fits[-1])) @ jax.nn.one_hot(labels, 2)
        return weights / weights.sum()

    return jax.lax.map(one, (x, y), batch_size=4)


def report(name, ours, peer=None, rounds=3):
    times = race({"ours": ours} | ({"peer": peer} if peer else {}), rounds)
    first, own, result = times["ours"]
    cells = []
    if peer:
        gap = np.abs(result - times["peer"][2]).max()
        assert gap < tolerance(1e-8), gap
        cells = [
            f"{1000 * times['peer'][1]:.0f} ms",
            f"{times['peer'][1] / own:.1f}x",
            f"{gap:.0e}",
        ]
    print_row(name, f"{1000 * own:.0f} ms", f"{first:.1f} s", *cells)


def speed():
    print_row("Work", "lmtheory", "First call", "Peer", "Faster by", "Largest difference")
    trees, exact = lt.regression.Trees(20, 4, NOISE), lt.regression.Trees(20, 4, 0)
    x, y = (np.array(z[0]) for z in trees.sample(KEY, 1, 101)[:2])
    wide = x.astype(float), y.astype(float)
    report(
        "Trees, one prompt",
        lambda: trees.predict(x, y).mean,
        lambda: np.array([tree_mean(*(z[:k] for z in wide), x[k]) for k in range(101)]),
        rounds=1,
    )
    many = exact.sample(KEY, 64, 101)
    report("Trees, no noise, one prompt", lambda: exact.predict(many.x[0], many.y[0]).mean)
    report("Trees, no noise, 64 prompts", lambda: exact.predict(many.x, many.y).mean)
    pool = lt.classification.Pool.random(4096)
    prompts = pool.sample(KEY, 256, 128)[:2]
    report(
        "A pool of 4,096, 256 x 128",
        lambda: np.asarray(pool.predict(*prompts).probs)[:, -1],
        lambda: pool_query(pool.items, pool.labels, *prompts),
    )
    reddy = lt.classification.Pool.random(1024, 63, 0.01, num_labels=32)
    bursty = lt.classification.Bursty(reddy, 4, share=0.75)
    bursts = bursty.sample(KEY, 1024)[:2]
    report("Bursts of 4, 1,024 items, 1,024 x 9", lambda: bursty.predict(*bursts).log_probs)


def curve(num=8192):
    prior, shown = lt.regression.Trees(20, 4, 0), np.arange(20, 101, 20)
    x, y, _ = prior.sample(KEY, num, 101)
    bayes = prior.predict(x, y)
    # The reader's own variance has the expectation of its squared error, and far less spread.
    errors = {"Bayes, by its variance": bayes.variance, "Bayes": (bayes.mean - y) ** 2}
    for depth, signs in (4, True), (2, False), (4, False):
        rule = lt.regression.GreedyTree(depth, signs=signs)
        errors[f"Greedy, depth {depth}{', signs' * signs}"] = (rule.predict(x, y).mean - y) ** 2
    print_row("Examples", *shown)
    for name, each in errors.items():
        own = np.asarray(each, float)[:, shown]
        cells = zip(own.mean(axis=0), 1.96 * own.std(axis=0) / num**0.5, strict=True)
        print_row(name, *(f"{mean:.4f} +- {margin:.4f}" for mean, margin in cells))


def memory(depth, num, budget):
    prior = lt.regression.Trees(20, depth, 0).with_execution(memory_budget=budget * 2**20)
    x, y, _ = prior.sample(KEY, num, 101)
    small = lt.regression.Trees(20, 1, 1.0)
    jax.block_until_ready(small.predict(x, y))  # What JAX and the compiler take.
    before = peak_megabytes()
    return seconds(lambda: prior.predict(x, y))[0], peak_megabytes() - before


def main():
    if "--fresh" in sys.argv:
        print(json.dumps(memory(*map(int, sys.argv[-3:]))))
        return
    describe_machine()
    parts = sys.argv[1:] or ["speed", "memory", "curve"]
    if "speed" in parts:
        speed()
    cases = [(4, 1, 64), (4, 512, 64), (4, 512, 512), (5, 16, 512)]  # The first is the compiler's.
    for depth, num, budget in cases * ("memory" in parts):
        found = in_fresh_process("--fresh", *map(str, (depth, num, budget)))
        name = f"{num} trees of depth {depth}, a budget of {budget} MiB"
        print_row(name, "{:.1f} s, {:.0f} MiB more".format(*found))
    if "curve" in parts and not jax.config.jax_enable_x64:
        curve()


if __name__ == "__main__":
    in_each_precision(main)
