"""Least squares on every prefix of a prompt, with a rank that does not depend on the units of x.

Each decomposition here waits for the one before it. Two batched LAPACK calls at once can deadlock
jaxlib's threads, which is also why the baselines are not shared among the cores.
"""

import jax
import jax.numpy as jnp
from jax import lax
from jax.scipy.linalg import solve_triangular
from jaxtyping import Array, Float

from .._arguments.points import Points


def least_squares(points: Points, penalty: float) -> Float[Array, " points"]:
    """The guesses for one prompt, under a penalty on the squared norm, or its limit at 0."""
    size = points.x.shape[1]

    def step(triangle: Array, point: Points) -> tuple[Array, Array]:
        # The R of a QR decomposition holds all the pairs so far, and does not square them.
        row = jnp.where(point.mask, jnp.append(point.x, point.y), 0.0)
        return jnp.linalg.qr(jnp.vstack([triangle, row]), mode="r"), triangle[:-1]

    def solve(triangle: Array, seen: Array) -> Array:
        return _weights(triangle[:, :-1], triangle[:, -1], seen, penalty)

    _, each = lax.scan(step, jnp.zeros((size + 1, size + 1), points.x.dtype), points)
    seen = jnp.cumsum(points.mask, dtype=points.x.dtype)
    return jnp.sum(points.x * jax.vmap(solve)(each, seen), axis=1)


def _weights(
    x: Float[Array, "size size"], y: Float[Array, " size"], seen: Float[Array, ""], penalty: float
) -> Float[Array, " size"]:
    norms = jnp.linalg.norm(x, axis=0)
    # A column of zeros is free in any units, and the smallest ones keep its rounding apart.
    norms = jnp.where(norms > 0, norms, jnp.min(norms, where=norms > 0, initial=1.0))
    left, values, right = jnp.linalg.svd(x / norms[None])
    # Each point has added its rounding to the triangle.
    kept = values > (2 + jnp.sqrt(seen)) * jnp.finfo(x.dtype).eps * values[0]
    directions, explained = right / norms[None], jnp.where(kept, y @ left, 0.0)
    if penalty:
        ridge = penalty**0.5 * jnp.eye(len(x), len(x) + 1, dtype=x.dtype)
        both = jnp.linalg.qr(jnp.vstack([jnp.c_[x, left @ explained], ridge]), mode="r")[:-1]
        weights = solve_triangular(both[:, :-1], both[:, -1])
        # The last QR does not need these weights, so it must be made to wait for them.
        weights, directions = lax.optimization_barrier((weights, directions))
    else:
        weights = (explained / jnp.where(kept, values, 1.0)) @ directions
    # The directions that the data leave free come off in the true units, for the least norm. With
    # its longest rows first, a QR is accurate in the short ones too.
    order = jnp.argsort(norms)
    free = jnp.linalg.qr(directions[::-1, order].T)[0][jnp.argsort(order)]
    return weights - free @ jnp.where(kept[::-1], 0.0, weights @ free)
