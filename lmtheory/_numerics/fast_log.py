"""A float64 logarithm that a CPU's vector units can run.

XLA calls the C library for each element, which takes ten times as long as its `exp`.
"""

import math

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float

from .logspace import reciprocal, safe_log

_MANTISSA_BITS = 52
_HALF_ROOT = 0x3FE6A09E667F3BCD
"""The bits of sqrt(1 / 2)."""
# The series has s^2 < 0.03, so the terms after these are below float64's rounding.
_TERMS = 11
_LEAST_SIZE = 2**10


def fast_log(x: Float[Array, "*shape"]) -> Float[Array, "*shape"]:
    """`safe_log` of finite numbers that are at least 0, to within two rounding errors."""
    if x.dtype != jnp.float64 or x.size < _LEAST_SIZE or jax.default_backend() != "cpu":
        return safe_log(x)
    return jnp.where(x == 0, -jnp.inf, _log(jnp.where(x == 0, 1.0, x)))


@jax.custom_jvp
def _log(x: Array) -> Array:
    # With x = 2^e m and s = (m - 1) / (m + 1), log x = e log 2 + 2 (s + s^3 / 3 + s^5 / 5 + ...).
    bits = lax.bitcast_convert_type(x, jnp.int64)
    # Counting from sqrt(1 / 2) puts m between that and sqrt(2), where s is smallest.
    exponent = (bits - _HALF_ROOT) >> _MANTISSA_BITS
    m = lax.bitcast_convert_type(bits - (exponent << _MANTISSA_BITS), jnp.float64)
    s = (m - 1) / (m + 1)
    square, series = s * s, 0.0
    for k in reversed(range(1, _TERMS)):
        series = square * (series + 2 / (2 * k + 1))
    whole = exponent.astype(jnp.int32).astype(jnp.float64) * math.log(2)
    return jnp.where(jnp.isnan(x), x, whole + (2 * s + s * series))


# JAX cannot differentiate through the bits.
_log.defjvps(lambda change, _, x: change * reciprocal(x))
