"""Long sums of log-probabilities that keep the small differences between tasks.

After 10^6 tokens a float32 total is a multiple of 0.06, and a posterior lives in the digits below
that. So a sum is kept as two floats, and only a difference between sums is rounded to one.
"""

import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, TypeVar

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float, Int

from .logspace import finite_max, logsumexp

T = TypeVar("T")

_NATS = 16.0
"""A generous cost of one token. Costlier ones are added with ordinary rounding."""


class RunningSum(NamedTuple):
    """A sum of logs, kept as two floats so that a long one does not lose its last digits."""

    total: Float[Array, "*shape"]
    """The gradient goes through this alone."""
    error: Float[Array, "*shape"]
    """What rounding has left out of `total`."""
    hits: Int[Array, "*shape"] | None = None
    """How many of the terms were point masses of a real number. A task that gave an observation a
    probability is infinitely more likely than one that gave it a density, so more hits win."""

    @classmethod
    def of(cls, value: Float[Array, "*shape"], hits: Any = None) -> "RunningSum":
        """A sum of one term."""
        hits = None if hits is None else jnp.asarray(hits, jnp.int32)
        return cls(value, jnp.zeros_like(value), hits)

    def add(self, term: Float[Array, "..."]) -> "RunningSum":
        """This sum with one more term, by Knuth's two-sum."""
        term = term.astype(self.total.dtype)
        rounded = self.total + term
        old, new, term, error = lax.stop_gradient((self.total, rounded, term, self.error))
        taken, finite = new - old, jnp.isfinite(new)
        # The brackets are the algorithm: in exact arithmetic this adds 0. At -inf it would be NaN.
        error = jnp.where(finite, error + ((old - (new - taken)) + (term - taken)), 0.0)
        if rounded.dtype != jnp.float64:
            # The error would grow until it was rounded itself, so it moves into the total.
            rounded, error = rounded + error, jnp.where(finite, error - ((new + error) - new), 0.0)
        return RunningSum(rounded, error, self.hits)

    def plus(self, other: "RunningSum") -> "RunningSum":
        """This sum and another."""
        hits = [x for x in (self.hits, other.hits) if x is not None]
        both = RunningSum(self.total, self.error + other.error, sum(hits) if hits else None)  # pyright: ignore[reportArgumentType]
        return both.add(other.total)

    def minus(self, other: "RunningSum") -> "RunningSum":
        """What this sum has gained since it was `other`, as one term. `-inf` stays."""
        # Totals and errors are subtracted apart, so that the large parts cancel before rounding.
        change = jax.tree.map(jnp.subtract, self, other.where(self.total > -jnp.inf))
        return RunningSum.of(change.value, change.hits)

    def only_if(self, possible: Array) -> "RunningSum":
        """This sum where `possible`, and `-inf` elsewhere."""
        return self._replace(total=jnp.where(possible, self.total, -jnp.inf))

    def where(self, counted: Array) -> "RunningSum":
        """This sum where `counted`, and 0 elsewhere, in the precision that inference runs in."""
        own = self._replace(total=self.total.astype(float), error=self.error.astype(float))
        return jax.tree.map(lambda x: jnp.where(counted, x, 0), own)

    def in_float32(self) -> "RunningSum":
        """A sum in float64, as two float32s."""
        # A plain cast there and back is one that XLA may leave out.
        total = lax.reduce_precision(self.value, exponent_bits=8, mantissa_bits=23)
        error = jnp.where(jnp.isfinite(total), (self.total - total) + self.error, 0.0)
        return RunningSum(total.astype(jnp.float32), error.astype(jnp.float32), self.hits)

    @property
    def value(self) -> Float[Array, "*shape"]:
        return self.total + self.error

    def split(self) -> tuple[Float[Array, "*batch task"], Float[Array, " *batch"]]:
        """`(relative, shift)`, which add up to the value; `relative` is near 0 where it counts."""
        shift = finite_max(self.leading)
        # The error is added last, to a number that is small enough to take in its digits.
        return (self.leading - shift) + self.error, shift[..., 0]

    @property
    def leading(self) -> Float[Array, "*batch task"]:
        """`total`, with `-inf` for a task that has fewer hits than another."""
        if self.hits is None:
            return self.total
        return jnp.where(self.hits == self.most_hits[..., None], self.total, -jnp.inf)  # pyright: ignore[reportOptionalSubscript]

    def summed(self) -> "RunningSum":
        """The log of the sum of the exponentials, over the last axis."""
        relative, shift = self.split()
        return RunningSum.of(shift, self.most_hits).add(logsumexp(relative))

    @property
    def most_hits(self) -> Int[Array, " *batch"] | None:
        """The hits of the leading tasks."""
        if self.hits is None:
            return None
        # A task that is ruled out must not outrank the others by the hits that it had before.
        return jnp.max(jnp.where(self.total > -jnp.inf, self.hits, 0), axis=-1)


def over_time(terms: RunningSum, *, rows: bool = False, steps: int | None = None) -> RunningSum:
    """The sum of terms `[batch, time, ...]` over time, or with `rows` the sum before each.

    `steps` is how many steps they stand for, if each is itself a sum.
    """

    def total(x: Array) -> Array:
        if not rows:
            return jnp.sum(x, axis=1, dtype=x.dtype)
        earlier = jnp.concatenate([jnp.zeros_like(x[:, :1]), x[:, :-1]], axis=1)
        return jnp.cumsum(earlier, axis=1, dtype=x.dtype)

    sums = add_up(total, terms.value, steps or terms.total.shape[1])
    return sums._replace(hits=None if terms.hits is None else total(terms.hits))


def running(start: RunningSum, terms: Float[Array, " time *shape"]) -> RunningSum:
    """The sum after 0, 1, ..., all of the terms, with no loop over them."""
    rows = jnp.pad(terms, [(1, 0)] + [(0, 0)] * (terms.ndim - 1))
    start = jax.tree.map(lambda x: jnp.broadcast_to(x, rows.shape), start)
    return start.plus(add_up(lambda x: jnp.cumsum(x, axis=0), rows, len(terms)))


def side_by_side(each: Sequence[RunningSum]) -> RunningSum:
    """The sums of several sets of tasks, side by side on the last axis."""
    if any(x.hits is not None for x in each):
        each = [
            x._replace(hits=jnp.zeros(x.total.shape, jnp.int32)) if x.hits is None else x
            for x in each
        ]
    return jax.tree.map(lambda *x: jnp.concatenate(x, axis=-1), *each)


def add_up(total: Callable[[T], Array], terms: T, tokens: int) -> RunningSum:
    """`total(terms)`, where that adds the log-probabilities of at most so many tokens in bulk.

    A matmul or a reduction cannot keep its own error. So in float32 the terms are rounded to a grid
    on which every partial sum is exact, in any order, and what is left of them is added apart.
    """
    if jax.tree.leaves(terms)[0].dtype != jnp.float32:
        return RunningSum.of(total(terms))
    largest, exact = _NATS * tokens, []
    while not exact or (largest > _NATS and len(exact) < 3):
        # float32 has 24 bits, so it holds every multiple of this grid up to `largest` exactly.
        grid = 2.0 ** (math.ceil(math.log2(largest)) - 24)
        coarse = jax.tree.map(lambda x, grid=grid: _rounded(x, grid), terms)
        exact.append(total(coarse))
        # Each remainder is at most half the grid. In a long text they still add up to much, and so
        # get a finer grid of their own.
        terms, largest = jax.tree.map(jnp.subtract, terms, coarse), tokens * grid / 2
    result = RunningSum.of(total(terms))
    for part in exact:
        result = result.add(part)
    return result


def _rounded(x: Array, grid: float) -> Array:
    steps = lax.round(lax.stop_gradient(x) * (1 / grid), lax.RoundingMethod.TO_NEAREST_EVEN)
    # An infinite term, like the gradient, stays whole in the remainder.
    return jnp.where(jnp.isfinite(steps), steps * grid, 0.0)
