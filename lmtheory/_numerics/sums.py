"""Long sums of log-probabilities that keep the small differences between tasks.

After 10^6 tokens a float32 total is a multiple of 0.06, and a posterior lives in the digits below
that. So a sum is kept as two floats, and only a difference between sums is rounded to one.
"""

import math
from collections.abc import Callable
from typing import NamedTuple, TypeVar

import jax
import jax.numpy as jnp
from jax import lax
from jax.typing import DTypeLike
from jaxtyping import Array, Float

from .logspace import finite_max

T = TypeVar("T")

_NATS = 16.0
"""A generous cost of one token. Costlier ones are added with ordinary rounding."""


class RunningSum(NamedTuple):
    """A sum, and what rounding has left out of it. The gradient goes through `total` alone."""

    total: Float[Array, "*shape"]
    error: Float[Array, "*shape"]

    @classmethod
    def of(cls, value: Float[Array, "*shape"]) -> "RunningSum":
        return cls(value, jnp.zeros_like(value))

    def add(self, term: Float[Array, "..."]) -> "RunningSum":
        """Knuth's two-sum."""
        term = term.astype(self.total.dtype)
        rounded = self.total + term
        old, new, term, error = lax.stop_gradient((self.total, rounded, term, self.error))
        taken, finite = new - old, jnp.isfinite(new)
        error = jnp.where(finite, error + ((old - (new - taken)) + (term - taken)), 0.0)
        if rounded.dtype == jnp.float64:
            return RunningSum(rounded, error)
        # In float32 the error would grow until it was rounded itself, so it moves into the total.
        return RunningSum(rounded + error, jnp.where(finite, error - ((new + error) - new), 0.0))

    def plus(self, other: "RunningSum") -> "RunningSum":
        return self._replace(error=self.error + other.error).add(other.total)

    def only_if(self, possible: Array) -> "RunningSum":
        """`-inf` elsewhere."""
        return self._replace(total=jnp.where(possible, self.total, -jnp.inf))

    def astype(self, dtype: DTypeLike) -> "RunningSum":
        return RunningSum(self.total.astype(dtype), self.error.astype(dtype))

    @property
    def value(self) -> Float[Array, "*shape"]:
        return self.total + self.error

    def split(self) -> tuple[Float[Array, "*batch task"], Float[Array, " *batch"]]:
        """`(relative, shift)`, which add up to the value; `relative` is near 0 where it counts."""
        shift = finite_max(self.total)
        return (self.total - shift) + self.error, shift[..., 0]


def add_up(total: Callable[[T], Array], terms: T, tokens: int) -> RunningSum:
    """`total(terms)`, where that adds the log-probabilities of at most so many tokens in bulk.

    A matmul or a reduction cannot keep its own error. So in float32 the terms are rounded to a grid
    on which every partial sum is exact, in any order, and what is left of them is added apart.
    """
    if jax.tree.leaves(terms)[0].dtype != jnp.float32:
        return RunningSum.of(total(terms))
    largest, exact = _NATS * tokens, []
    while not exact or (largest > _NATS and len(exact) < 3):
        grid = 2.0 ** (math.ceil(math.log2(largest)) - 24)
        coarse = jax.tree.map(lambda x, grid=grid: _rounded(x, grid), terms)
        exact.append(total(coarse))
        terms, largest = jax.tree.map(jnp.subtract, terms, coarse), tokens * grid / 2
    result = RunningSum.of(total(terms))
    for part in exact:
        result = result.add(part)
    return result


def _rounded(x: Array, grid: float) -> Array:
    steps = lax.round(lax.stop_gradient(x) * (1 / grid), lax.RoundingMethod.TO_NEAREST_EVEN)
    return jnp.where(jnp.isfinite(steps), steps * grid, 0.0)
