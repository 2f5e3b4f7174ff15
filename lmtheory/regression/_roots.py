"""Square roots of covariances, and how one observation changes them.

The axes of vectors and matrices come first. Prompts and tasks are the last two, for a CPU's vector
units. A covariance is `root @ root.T`, so rounding cannot make it indefinite.
"""

from typing import NamedTuple, TypeAlias

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Bool, Float

from .._numerics.logspace import HIGHEST

Number: TypeAlias = Float[Array, "batch task"]
Vector: TypeAlias = Float[Array, "size batch #task"]
Matrix: TypeAlias = Float[Array, "size size batch task"]


class Update(NamedTuple):
    """What an observation of w . x does to a normal law of w."""

    root: Matrix
    gain: Vector
    """The change of the mean for each unit of the residual."""
    mirror: Vector
    """The root was multiplied by I - mirror mirror^T."""
    pivot: Bool[Array, "size batch task"]
    """The one column that then shrank, if any did."""


def observe(root: Matrix, spread: Vector, noise: Array, counts: Array) -> Update:
    """Learn from a point where it `counts`. `spread` is x @ root.

    A reflection turns all that x sees of the root into one column, which then shrinks. With no
    noise it becomes exactly 0, where subtracting a projection would leave its rounding.
    """
    spread = jnp.where(counts[None], spread, 0.0)
    turned, mirror, pivot = _reflected(root, spread)
    variance = jnp.where(pivot.any(axis=0), total(spread**2) + noise**2, 1.0)
    turned = jnp.where(pivot[None], turned * (noise * lax.rsqrt(variance))[None, None], turned)
    return Update(turned, after(root, spread) / variance[None], mirror, pivot)


def triangular(root: Matrix, scales: Vector) -> Matrix:
    """A root of the same covariance, triangular with the rows of the largest `scales` first.

    A large coordinate of x then stays out of the columns in which the small ones are learned.
    """

    def step(carry: tuple[Array, Array], index: Array) -> tuple[tuple[Array, Array], None]:
        (root, used), row = carry, jax.nn.one_hot(index, len(scales), axis=0, dtype=bool)
        spread = jnp.where(used, 0.0, before(row.astype(root.dtype), root))
        root, _, pivot = _reflected(root, spread)
        return (zeroed(root, row[:, None] & ~(used | pivot)[None]), used | pivot), None

    order = jnp.argsort(-scales * jnp.linalg.norm(root, axis=1), axis=0)
    return lax.scan(step, (root, jnp.zeros(root.shape[1:], bool)), order)[0][0]


def _reflected(root: Matrix, spread: Vector) -> tuple[Matrix, Vector, Array]:
    """The root after the reflection that gathers `spread` in its largest entry, if it has one."""
    doubt, first = total(spread**2), jnp.argmax(jnp.abs(spread), axis=0)
    pivot = jax.nn.one_hot(first, len(spread), axis=0, dtype=bool) & (doubt > 0)[None]
    mirror = spread * lax.rsqrt(jnp.where(doubt > 0, doubt, 1.0))[None]
    # Householder's choice of sign: adding to the largest entry cannot cancel.
    mirror += jnp.where(pivot, jnp.where(spread < 0, -1.0, 1.0), 0.0)
    mirror *= lax.rsqrt(jnp.where(doubt > 0, total(mirror**2) / 2, 1.0))[None]
    return root - after(root, mirror)[:, None] * mirror[None], mirror, pivot


def zeroed(values: Array, where: Array) -> Array:
    """0 in place of some values, which keep their gradient."""
    return values - lax.stop_gradient(jnp.where(where, values, 0.0))


def before(vector: Vector, matrix: Matrix) -> Vector:
    """`vector @ matrix`."""
    return total(vector[:, None] * matrix)


def after(matrix: Matrix, vector: Vector) -> Vector:
    """`matrix @ vector`."""
    return before(vector, matrix.swapaxes(0, 1))


def total(terms: Array) -> Array:
    """The sum over the first axis. As a product it is kept, where XLA would redo a fused sum."""
    return jnp.tensordot(jnp.ones(len(terms), terms.dtype), terms, 1, precision=HIGHEST)
