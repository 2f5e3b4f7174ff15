"""Random draws that give one key the same outcome in float32 and float64."""

from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float, Int, PRNGKeyArray

from .logspace import HIGHEST, finite_max

_FEW_OUTCOMES = 128
"""Up to here, a triangular matmul under `vmap` is several times faster than `cumsum`."""


def as_keys(key: Any) -> PRNGKeyArray:
    """Typed keys, from those or from the raw ones of `jax.random.PRNGKey`."""
    if eqx.is_array(key) and jnp.issubdtype(key.dtype, jax.dtypes.prng_key):
        return key
    if eqx.is_array(key) and key.dtype == jnp.uint32 and key.ndim:
        return jax.random.wrap_key_data(key)
    raise TypeError(f"key must be a JAX random key, such as jax.random.key(0), not {key!r}.")


def as_key(key: Any) -> PRNGKeyArray:
    key = as_keys(key)
    if key.ndim:
        raise ValueError(f"key must be one key, but has shape {key.shape}. Use jax.vmap.")
    return key


def categorical(
    key: PRNGKeyArray, log_weights: Float[Array, " outcome"], shape: tuple[int, ...] = ()
) -> Int[Array, "*shape"]:
    """Outcomes in proportion to `exp(log_weights)`, or -1 if every weight is zero.

    One uniform number is made from 64 pinned bits and looked up in the cumulative weights.
    `jax.random.categorical` would draw one number for each outcome, in the dtype of the day.
    """
    log_weights = lax.stop_gradient(log_weights)
    weights = jnp.exp(log_weights - finite_max(log_weights))
    high, low = jax.random.bits(key, (2, *shape), jnp.uint32).astype(weights.dtype)
    uniform = jnp.minimum((high + low * 2.0**-32) * 2.0**-32, 1 - jnp.finfo(weights.dtype).eps)
    # Rounding in a cumulative sum could give a zero some width, so both searches mask the zeros.
    live, size = weights > 0, len(weights)
    if shape or size > _FEW_OUTCOMES:
        edges = lax.cummax(jnp.where(live, jnp.cumsum(weights), 0.0))
        outcome = jnp.searchsorted(edges, uniform * edges[-1], side="right")
        return jnp.where(edges[-1] > 0, outcome, -1).astype(jnp.int32)
    edges = jnp.matmul(weights, jnp.tri(size, dtype=weights.dtype).T, precision=HIGHEST)
    outcomes = jnp.arange(size, dtype=jnp.int32)
    last = jnp.max(jnp.where(live, outcomes, -1))
    return jnp.min(jnp.where(live & (edges > uniform * edges[-1]), outcomes, last))
