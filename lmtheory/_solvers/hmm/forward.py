"""The forward algorithm, in linear space where that is provably exact and in log space otherwise.

A recursion is written once against a `Space`, as the step that carries a vector over hidden states
past one symbol. It is run in linear space, and again in log space on the texts for which
`Filter.run` could not rule out that underflow changed the answer.
"""

import functools
import operator
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple, TypeAlias

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.typing import DTypeLike
from jaxtyping import Array, Bool, Float, Int

from ..._numerics.arrays import take
from ..._numerics.fast_log import fast_log
from ..._numerics.logspace import HIGHEST, finite_max, log_matmul_exactly, logsumexp, safe_log
from ..._numerics.loops import long_scan
from ..._numerics.sums import RunningSum
from ..._numerics.underflow import is_wide, least_finite, trusted

MAX_UNROLLED_STATES = 16
"""Up to here, one fused loop over the states beats a call to a matmul."""


class Space(NamedTuple):
    """Probabilities as they are, or as their logs."""

    is_log: bool

    def encode(self, log_probs: Array) -> Array:
        return log_probs if self.is_log else jnp.exp(log_probs)

    def identity(self, size: int, dtype: DTypeLike) -> Float[Array, "size size"]:
        zero, one = (-np.inf, 0) if self.is_log else (0, 1)
        return jnp.asarray(np.where(np.eye(size), one, zero).astype(dtype))

    def times(self, x: Array, y: Array) -> Array:
        return x + y if self.is_log else x * y

    def total(self, terms: Iterable[Array]) -> Array:
        if self.is_log:
            return logsumexp(jnp.stack(list(terms)), axis=0)
        return functools.reduce(operator.add, terms)

    def matmul(
        self, x: Float[Array, "*b i j"], y: Float[Array, "*b j k"]
    ) -> Float[Array, "*b i k"]:
        if self.is_log:
            return log_matmul_exactly(x, y[..., None, :, :])
        if x.shape[-1] <= MAX_UNROLLED_STATES:
            return self.total(x[..., i, None] * y[..., None, i, :] for i in range(x.shape[-1]))
        return jnp.matmul(x, y, precision=HIGHEST)

    def apply(
        self,
        table: Float[Array, "row column *task"],
        vectors: Float[Array, "lane state *task"],
        rows: Int[Array, "lane state"],
    ) -> Float[Array, "lane column *task"]:
        """Each lane's vector times the matrix made of its `rows` of the table."""
        size = vectors.shape[1]
        if size <= MAX_UNROLLED_STATES:  # One fused loop, which never stores the gathered matrices.
            return self.total(
                [self.times(vectors[:, i, None], take(table, rows[:, i])) for i in range(size)]
            )
        terms = self.times(vectors[:, :, None], take(table, rows))
        return logsumexp(terms, axis=1) if self.is_log else jnp.sum(terms, axis=1)


def tokens_per_block(dtype: DTypeLike) -> int:
    """How many tokens pass between two rescalings: as many as the exponent range safely allows."""
    return 16 if is_wide(dtype) else 4


class Filter(NamedTuple):
    """Many forward recursions side by side."""

    vectors: Float[Array, "..."]
    """Each lane's weights on the hidden states, scaled so that the largest is 1 (or all are 0)."""
    least: Float[Array, " *lane"]
    """Each lane's smallest live probability, and `inf` if it has none."""
    log_likelihoods: RunningSum
    safe: Bool[Array, " *lane"]

    @classmethod
    def start(cls, space: Space, log_vectors: Float[Array, "..."], axis: int) -> "Filter":
        shift = finite_max(log_vectors, axis)
        log_vectors = log_vectors - shift
        alive = jnp.any(log_vectors > -jnp.inf, axis)
        least = jnp.where(alive, jnp.exp(least_finite(log_vectors, axis)), jnp.inf)
        log_likelihoods = RunningSum.of(jnp.squeeze(shift, axis))
        return cls(space.encode(log_vectors), least, log_likelihoods, jnp.ones(least.shape, bool))

    def run(
        self,
        space: Space,
        step: Callable[[Array, Array], Array],
        blocks: Int[Array, "block symbol ..."],
        padding: int,
        log_least_block: Float[Array, ""],
        axis: int,
        watch: "Watch | None" = None,
    ) -> "tuple[Filter, Any]":
        """Apply `step` for every symbol, rescaling along `axis` after each block.

        `log_least_block` bounds from below the weight of any live path through one block.
        """

        def block(before: Filter, symbols: Int[Array, "symbol ..."]) -> tuple[Filter, Any]:
            body = jax.checkpoint(step, prevent_cse=False) if space.is_log else step
            look, done = watch(before) if watch else (lambda *_: None,) * 2
            # Unrolling this loop would stop XLA from fusing each step's gathers.
            vectors, seen = lax.scan(
                lambda now, one: (body(now, one), look(now, one)), before.vectors, symbols
            )
            # The scale cancels from the likelihood, so it needs no gradient.
            frozen = lax.stop_gradient(vectors)
            if space.is_log:
                shift = finite_max(frozen, axis)
                total = before.log_likelihoods.add(jnp.squeeze(shift, axis))
                return before._replace(vectors=vectors - shift, log_likelihoods=total), done(seen)
            top = jnp.max(frozen, axis, keepdims=True)
            scale = jnp.where(top > 0, top, 1.0)
            # Every state is tested, and not only the total. A state that is lost now may be the
            # only one that can explain a later token.
            safe = trusted(jnp.min(frozen, axis), log_least_block, weight=before.least)
            # The mask keeps an unreachable state's gradient from growing without bound.
            vectors = jnp.where(frozen > 0, vectors / scale, 0.0)
            return Filter(
                vectors,
                jnp.min(jnp.where(frozen > 0, frozen / scale, jnp.inf), axis),
                before.log_likelihoods.add(fast_log(jnp.squeeze(scale, axis))),
                before.safe & safe,
            ), done(seen)

        return long_scan(block, self, blocks, padding)

    def finish(self, space: Space, axis: int) -> RunningSum:
        """The log-likelihoods, with the mass that is still in the vectors."""
        if space.is_log:
            log_mass = logsumexp(self.vectors, axis)
        else:
            log_mass = safe_log(jnp.sum(self.vectors, axis))
        return self.log_likelihoods.add(log_mass)


Watch: TypeAlias = Callable[[Filter], tuple[Callable[[Array, Array], Any], Callable[[Any], Any]]]
"""From the filter before a block: a function of each step's vectors and symbol, and then one of all
that the first gave in the block. `Filter.run` returns what the second gave for each block."""
