"""The regression readers beside versions that recompute each prefix, and what exact targets save.

python benchmarks/regression.py [speed] [memory] [targets]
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
)

import lmtheory as lt

KEY, RIDGE = jax.random.key(0), lt.regression.Gaussian(8, 0.5)


def setting(size, points=16):
    pool = lt.regression.Pool(np.random.default_rng(0).normal(size=(size, 8)), 0.5)
    return pool, *pool.sample(KEY, 256, points)[:2]


@jax.jit
def pool_by_prefix(weights, x, y):
    def mean(k):
        errors = ((y[:, :k, None] - x[:, :k] @ weights.T) ** 2).sum(axis=1)
        return (jax.nn.softmax(-errors / 0.5) @ weights * x[:, k]).sum(axis=1)

    return jnp.stack([mean(k) for k in range(x.shape[1])], axis=1)


@jax.jit
def pool_by_running_sum(weights, x, y):
    def step(logs, point):
        means = point[0] @ weights.T
        return logs - (point[1][:, None] - means) ** 2 / 0.5, (jax.nn.softmax(logs) * means).sum(1)

    return jax.lax.scan(step, jnp.zeros((len(x), len(weights))), (x.swapaxes(0, 1), y.T))[1].T


@jax.jit
def ridge_by_prefix(x, y):
    def mean(k):
        seen = jnp.where(jnp.arange(x.shape[1])[:, None] < k, x, 0).mT
        weights = jnp.linalg.solve(seen @ seen.mT + 0.25 * jnp.eye(x.shape[2]), seen @ y[..., None])
        return (weights[..., 0] * x[:, k]).sum(axis=1)

    # One after another: large solves side by side deadlock jaxlib 0.10's pool of two threads.
    return jax.lax.map(mean, jnp.arange(x.shape[1])).T


def compare(name, ours, peers):
    times = race({"ours": ours, **peers}, 3)
    first, own, result = times.pop("ours")
    ratios = ", ".join(f"{x[1] / own:.1f}x {peer}" for peer, x in times.items())
    gaps = [f"{np.abs(result - x[2]).max():.0e}" for x in times.values()]
    print_row(name, f"{1000 * own:.1f} ms", f"{first:.1f} s", ratios, ", ".join(gaps))


def speed():
    print_row("Work", "lmtheory", "First call", "Faster than", "Largest difference")
    pool, x, y = setting(4096)
    peers = {
        "each prefix": lambda: pool_by_prefix(pool.weights, x, y),
        "a running sum": lambda: pool_by_running_sum(pool.weights, x, y),
    }
    compare("A pool of 4,096", lambda: pool.predict(x, y).mean, peers)
    compare(
        "Ridge", lambda: RIDGE.predict(x, y).mean, {"each prefix": lambda: ridge_by_prefix(x, y)}
    )
    wide = lt.regression.Gaussian(20, 0.5)
    pairs = wide.sample(KEY, 256, 41)[:2]
    compare(
        "Ridge, D = 20, 41 points",
        lambda: wide.predict(*pairs).mean,
        {"each prefix": lambda: ridge_by_prefix(*pairs)},
    )
    for size, points in ((16_384, 16), (4096, 64)):
        pool, x, y = setting(size, points)
        compare(
            f"A pool of {size:,}, {points} points",
            lambda z=(pool, x, y): z[0].predict(*z[1:]).mean,
            {},
        )
    sparse = lt.regression.Sparse(20, 3, 0)
    x, y, _ = sparse.sample(KEY, 64, 41)
    compare("Sparse, 3 of 20, no noise, 64 x 41", lambda: sparse.predict(x, y).mean, {})


def targets():
    """The squared distance to ridge, over D, in 2 dimensions with 8 points and a noise of 0.5."""
    print_row("Steps", "Exact targets", "Sampled y")
    prior, keys = lt.regression.Gaussian(2, 0.5), jax.random.split(KEY, 3)
    for steps in (250, 2000):
        cells = []
        for kind in ("exact", "sampled"):
            models = [
                lt.regression.Transformer(2, 8, width=48, depth=3, heads=4, key=x) for x in keys
            ]
            options = {"steps": steps, "targets": kind, "records": 1, "progress": False}
            ends = [
                lt.nn.train(x, prior, key=k, **options).history["distance"][-1]
                for x, k in zip(models, keys, strict=True)
            ]
            cells.append(f"{np.mean(ends):.4f} ({min(ends):.4f} to {max(ends):.4f})")
        print_row(steps, *cells)


def main():
    if "--fresh" in sys.argv:
        pool, x, y = setting(2**20)
        print(json.dumps([seconds(lambda: pool.predict(x, y))[0], peak_megabytes()]))
        return
    describe_machine()
    parts = sys.argv[1:] or ["speed", "memory", "targets"]
    if "speed" in parts:
        speed()
    if "memory" in parts:
        print_row("A pool of 2^20", "{:.1f} s, {:.0f} MB".format(*in_fresh_process("--fresh")))
    if "targets" in parts:
        targets()


if __name__ == "__main__":
    in_each_precision(main)
