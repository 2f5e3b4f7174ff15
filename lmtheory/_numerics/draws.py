"""Random draws that give one key the same outcome in float32 and float64."""

import functools
from typing import Any, TypeAlias

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Bool, Float, Int, PRNGKeyArray, UInt32

from .._forking import require_threads
from .arrays import take
from .logspace import finite_max, float_dtype

Words: TypeAlias = tuple[UInt32[Array, "..."], UInt32[Array, "..."]]
"""The high and the low half of 64-bit integers, which JAX has only under `jax_enable_x64`."""

_FEW_OUTCOMES = 128
"""Up to here, a loop under `vmap` is several times faster on a CPU than `cumsum`."""


def as_keys(key: Any) -> PRNGKeyArray:
    """Typed keys, from those or from the raw ones of `jax.random.PRNGKey`."""
    require_threads()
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


def normal(key: PRNGKeyArray, shape: tuple[int, ...]) -> Array:
    """Standard normal draws."""
    # A float64 draw would use other bits of the key, and give unrelated numbers.
    return jax.random.normal(key, shape, jnp.float32).astype(float_dtype())


@functools.partial(jax.jit, static_argnums=2)
def categorical(
    key: PRNGKeyArray, log_weights: Float[Array, " outcome"], shape: tuple[int, ...] = ()
) -> Int[Array, "*shape"]:
    """Outcomes in proportion to `exp(log_weights)`, or -1 if every weight is zero.

    One number is made from 64 pinned bits and looked up in the cumulative weights. Those are 64-bit
    integers, because a float32 sum near 1 would pass over every outcome below 6e-8.
    `jax.random.categorical` would draw one number for each outcome, in the dtype of the day.
    """
    log_weights = lax.stop_gradient(log_weights).astype(float_dtype())
    weights = jnp.exp(log_weights - finite_max(log_weights))
    total, few = jnp.sum(weights), not shape and len(weights) <= _FEW_OUTCOMES
    # The widths add up to about 2^63, which leaves a bit spare for their rounding. The largest
    # weight is 1, so `total` is below 1 only if it is 0.
    scaled = weights * (2.0**31 / jnp.maximum(total, 1))
    whole = jnp.floor(scaled)
    widths = whole.astype(jnp.uint32), ((scaled - whole) * 2.0**32).astype(jnp.uint32)
    if few and jax.default_backend() == "cpu":
        zero = jnp.zeros((), jnp.uint32)
        high, low = lax.scan(lambda x, y: (z := _add(x, y), z), (zero, zero), widths)[1]
    else:
        low = jnp.cumsum(widths[1], dtype=jnp.uint32)
        carries = (low < widths[1]).astype(jnp.uint32)  # The low half has just wrapped around.
        high = jnp.cumsum(widths[0] + carries, dtype=jnp.uint32)
    bits = jax.random.bits(key, (2, *shape), jnp.uint32)
    # The draw is scaled to the widths' actual total, so it never falls past the last outcome.
    place = _share_of((high[-1], low[-1]), (bits[0], bits[1]))
    if few:
        outcome = jnp.sum(_at_most((high, low), place), dtype=jnp.int32)
    else:
        outcome = bisect((high[None], low[None]), jnp.zeros(shape, jnp.int32), place)
    return jnp.where(total > 0, outcome, -1)


def bisect(edges: Words, rows: Int[Array, "*shape"], numbers: Words) -> Int[Array, "*shape"]:
    """How many of its row's rising `edges` each number has reached. None reaches the last."""
    size = edges[0].shape[1]

    def halve(found: Array, jump: Array) -> tuple[Array, None]:
        place = rows * size + jnp.minimum(found + jump - 1, size - 1)
        passed = _at_most((take(edges[0].ravel(), place), take(edges[1].ravel(), place)), numbers)
        return found + jump * passed.astype(found.dtype), None

    # Unrolled, XLA would repeat each level's gathers in all the later ones.
    jumps = 1 << np.arange((size - 1).bit_length(), dtype=np.int32)[::-1]
    return lax.scan(halve, jnp.zeros_like(rows), jnp.asarray(jumps))[0]


def _at_most(x: Words, y: Words) -> Bool[Array, "..."]:
    return (x[0] < y[0]) | ((x[0] == y[0]) & (x[1] <= y[1]))


def _add(x: Words, y: Words) -> Words:
    low = x[1] + y[1]
    return x[0] + y[0] + (low < y[1]).astype(jnp.uint32), low


def _share_of(total: Words, share: Words) -> Words:
    """`total * share / 2^64`, rounded down by less than 3, and so always below `total`."""

    def high_half(x: Array, y: Array) -> Array:
        # The top 32 bits of a product, from 16-bit halves whose products cannot overflow.
        (a, b), (c, d) = (x >> 16, x & 0xFFFF), (y >> 16, y & 0xFFFF)
        middle = a * d + (b * d >> 16)
        return a * c + (middle >> 16) + (b * c + (middle & 0xFFFF) >> 16)

    zero = jnp.zeros_like(share[0])
    product = high_half(total[0], share[0]), total[0] * share[0]
    product = _add(product, (zero, high_half(total[0], share[1])))
    return _add(product, (zero, high_half(total[1], share[0])))
