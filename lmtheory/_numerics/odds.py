"""Ambiguity, from the odds against one option. It is never found as `1 - max`."""

from typing import NamedTuple

import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Bool, Float, Int

from .logspace import logsumexp


def log_odds(log_weights: Float[Array, "*batch option"], option: Int[Array, "..."]) -> Array:
    """The log of the weight off an option over the weight on it."""
    option = jnp.broadcast_to(option, log_weights.shape[:-1])[..., None].astype(jnp.int32)
    own = jnp.take_along_axis(log_weights, option, axis=-1)[..., 0]
    others = lax.broadcasted_iota(jnp.int32, log_weights.shape, log_weights.ndim - 1) != option
    rivals = logsumexp(jnp.where(others, log_weights, -jnp.inf))
    # The inner `where` keeps -inf - -inf, which is NaN, out of the branch that is not taken.
    return jnp.where(jnp.isneginf(own), jnp.inf, rivals - jnp.where(jnp.isneginf(own), 0.0, own))


def log_share(log_odds: Array) -> Array:
    """log(B / (1 + B)) from log B."""
    return -jnp.logaddexp(0.0, -log_odds)


class Doubt(NamedTuple):
    """What a posterior over tasks or over paths says of its dominant option."""

    log_total: Float[Array, " *batch"]
    """The weight of all options over that of the dominant one."""
    ambiguity: Float[Array, " *batch"]
    log_ambiguity: Float[Array, " *batch"]

    @classmethod
    def of(cls, log_odds: Float[Array, " *batch"], possible: Bool[Array, " *batch"]) -> "Doubt":
        log_total = jnp.logaddexp(0.0, log_odds)
        logs = log_odds - log_total
        return cls(log_total, *(jnp.where(possible, x, jnp.nan) for x in (jnp.exp(logs), logs)))
