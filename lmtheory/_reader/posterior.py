"""The law of the task given the evidence, and its summaries."""

from typing import Any, final

import equinox as eqx
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int

from .._numerics.odds import Doubt, log_odds
from .._numerics.sums import RunningSum
from .._numerics.ties import first_maximum


@final
class Posterior(eqx.Module):
    """q(task | x), with Definition 5 of Jiao et al. (2026).

    Where `possible` is False, `log_evidence` is `-inf`, `dominant` is -1 and the rest is NaN.
    """

    probs: Float[Array, "*batch task"]
    """q(task | x)."""
    log_probs: Float[Array, "*batch task"]
    log_evidence: Float[Array, " *batch"]
    """log q(x)."""
    dominant: Int[Array, " *batch"]
    """The most probable task. Ties, up to rounding, go to the lowest index."""
    ambiguity: Float[Array, " *batch"]
    """q(task is not the dominant one | x), summed over the losers and never `1 - max`."""
    log_ambiguity: Float[Array, " *batch"]
    entropy: Float[Array, " *batch"]
    """The Shannon entropy of `probs`, in nats."""
    possible: Bool[Array, " *batch"]
    """Whether q(x) > 0."""

    def __repr__(self) -> str:
        return eqx.tree_pformat(self, short_arrays=False)


def summarize(log_joint: RunningSum, dtype: Any = None) -> Posterior:
    """The posterior of log q(task, x). Ties are up to the rounding of `dtype`, if it is given."""
    log_weights, shift = log_joint.split()
    possible = ~jnp.all(jnp.isneginf(log_weights), axis=-1)
    # An impossible row is worked through with stand-in weights, and marked at the end. A NaN here
    # would reach the gradients of the other rows' tables.
    log_weights = jnp.where(possible[..., None], log_weights, 0.0)
    dominant = first_maximum(log_weights, shift, dtype)
    log_top = jnp.take_along_axis(log_weights, dominant[..., None], axis=-1)
    doubt = Doubt.of(log_odds(log_weights, dominant), possible)
    # Normalised by the odds, so the dominant task's log keeps its digits however near 0 it is.
    log_probs = (log_weights - log_top) - doubt.log_total[..., None]
    probs = jnp.exp(log_probs)
    entropy = jnp.sum(probs * jnp.where(probs == 0, 0.0, -log_probs), axis=-1)
    return Posterior(
        probs=jnp.where(possible[..., None], probs, jnp.nan),
        log_probs=jnp.where(possible[..., None], log_probs, jnp.nan),
        log_evidence=jnp.where(possible, shift + (log_top[..., 0] + doubt.log_total), -jnp.inf),
        dominant=jnp.where(possible, dominant, -1),
        ambiguity=doubt.ambiguity,
        log_ambiguity=doubt.log_ambiguity,
        # `abs` turns the -0.0 of a certain posterior into 0.0.
        entropy=jnp.where(possible, jnp.abs(entropy), jnp.nan),
        possible=possible,
    )
