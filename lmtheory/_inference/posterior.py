"""The law of the task given the evidence, and its summaries."""

from typing import final

import equinox as eqx
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Bool, Float, Int

from .._numerics.logspace import logsumexp
from .._numerics.sums import RunningSum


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


def first_maximum(
    log_weights: Float[Array, "*batch option"], magnitude: Float[Array, " *batch"]
) -> Int[Array, " *batch"]:
    """The lowest index within rounding of the maximum, for sums of about that magnitude.

    Equal likelihoods that were added up in different orders differ in their last digits.
    """
    log_weights, magnitude = lax.stop_gradient((log_weights, magnitude))
    slack = jnp.minimum(
        4 * float(jnp.finfo(log_weights.dtype).eps) * (1 + jnp.abs(magnitude)), 1e-3
    )
    near = log_weights >= jnp.max(log_weights, axis=-1, keepdims=True) - slack[..., None]
    return jnp.argmax(near, axis=-1).astype(jnp.int32)


def summarize(log_joint: RunningSum) -> Posterior:
    """The posterior of log q(task, x)."""
    log_weights, shift = log_joint.split()
    possible = ~jnp.all(jnp.isneginf(log_weights), axis=-1)
    log_weights = jnp.where(possible[..., None], log_weights, 0.0)
    dominant = first_maximum(log_weights, shift)
    log_top = jnp.take_along_axis(log_weights, dominant[..., None], axis=-1)
    log_ratios = log_weights - log_top
    tasks = lax.broadcasted_iota(jnp.int32, log_weights.shape, log_weights.ndim - 1)
    log_odds = logsumexp(jnp.where(tasks == dominant[..., None], -jnp.inf, log_ratios))
    log_total = jnp.log1p(jnp.exp(log_odds))
    log_probs = log_ratios - log_total[..., None]
    probs = jnp.exp(log_probs)
    entropy = jnp.sum(probs * jnp.where(probs == 0, 0.0, -log_probs), axis=-1)
    return Posterior(
        probs=jnp.where(possible[..., None], probs, jnp.nan),
        log_probs=jnp.where(possible[..., None], log_probs, jnp.nan),
        log_evidence=jnp.where(possible, shift + (log_top[..., 0] + log_total), -jnp.inf),
        dominant=jnp.where(possible, dominant, -1),
        ambiguity=jnp.where(possible, jnp.exp(log_odds - log_total), jnp.nan),
        log_ambiguity=jnp.where(possible, log_odds - log_total, jnp.nan),
        entropy=jnp.where(possible, jnp.abs(entropy), jnp.nan),
        possible=possible,
    )
