"""Context tree weighting a depth at a time, with no loop over the tokens.

What a node predicts at a position follows from the earlier positions that share its context.
Sorting brings those together, and then its counts and its odds are cumulative sums.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Bool, Float, Int

from .._numerics.arrays import take
from .._numerics.fast_log import fast_log
from .counting import dirichlet_probs, grouped


class Odds(NamedTuple):
    """Of a leaf against a split. Two rounded weights would miss a sum of 1 at every token."""

    for_leaf: Bool[Array, "*shape"]
    lighter: Float[Array, "*shape"]

    @classmethod
    def of(cls, log_odds: Float[Array, "*shape"]) -> "Odds":
        return cls(log_odds > 0, jax.nn.sigmoid(jnp.where(log_odds > 0, -log_odds, log_odds)))


def weighed(own: Array, deeper: Array, odds: Odds) -> Array:
    """A node's law, from its own as a leaf and that of the node below it."""
    heavy, light = jnp.where(odds.for_leaf, own, deeper), jnp.where(odds.for_leaf, deeper, own)
    return heavy + odds.lighter * (light - heavy)


def by_levels(
    tokens: Int[Array, " time"],
    size: int,
    depth: int,
    alpha: Float[Array, ""],
    log_odds: Float[Array, ""],
) -> Float[Array, "time vocab"]:
    """One task's law before each token of one text."""
    time = len(tokens)
    ranks, past = jnp.arange(time, dtype=jnp.int32), jnp.pad(tokens, (depth + 1, 0))

    def longer(contexts: Array, lag: Array) -> tuple[Array, tuple[Array, Array]]:
        """A context is known by where its positions begin in the sorted order."""
        older = jnp.where(lag > 0, lax.dynamic_slice_in_dim(past, depth + 1 - lag, time), 0)
        places, firsts = grouped([contexts, older], time)
        return contexts.at[places].set(firsts), (places, firsts)

    def shallower(deeper: Array, level: tuple[Array, Array, Array]) -> tuple[Array, None]:
        places, firsts, is_deepest = level
        seen = jax.nn.one_hot(take(tokens, places), size, dtype=jnp.int32)
        before = jnp.cumsum(seen, axis=0, dtype=jnp.int32) - seen
        own = dirichlet_probs((before - take(before, firsts)).astype(alpha.dtype), alpha)
        below = jnp.where(is_deepest, own, take(deeper, places))
        gains = fast_log(jnp.sum(jnp.where(seen > 0, own / below, 0.0), axis=1))
        odds = Odds.of(log_odds + _earlier_in_group(gains, firsts == ranks)[:, None])
        return deeper.at[places].set(weighed(own, below, odds)), None

    lags = jnp.arange(depth + 1, dtype=jnp.int32)
    levels = lax.scan(longer, jnp.zeros_like(ranks), lags)[1]
    start = jnp.ones((time, size), alpha.dtype)
    return lax.scan(jax.checkpoint(shallower), start, (*levels, lags == depth), reverse=True)[0]


def _earlier_in_group(
    terms: Float[Array, " time"], opens: Bool[Array, " time"]
) -> Float[Array, " time"]:
    """The sum of a group's terms before each. A difference of running sums would lose digits."""

    def join(left: tuple[Array, Array], right: tuple[Array, Array]) -> tuple[Array, Array]:
        return jnp.where(right[1], right[0], left[0] + right[0]), left[1] | right[1]

    return lax.associative_scan(join, (jnp.where(opens, 0.0, jnp.roll(terms, 1)), opens))[0]
