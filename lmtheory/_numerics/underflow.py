"""The one guard on work in linear space: when can underflow not have changed a sum?

XLA flushes a product below the least normal number to zero: about 1e-308, or 1e-38 in float32. A
filter that loses a state this way can be wrong by hundreds of nats. A mass is still right if none
of its terms can have been that small, or if it is so large that the lost terms are below its
rounding.
"""

import math
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.typing import DTypeLike
from jaxtyping import Array, Bool, Float


def range_of(dtype: DTypeLike) -> Any:
    """The `finfo` whose `tiny` and `max` hold for this dtype on the device.

    A TPU has no float64 of its own. It adds two float32s, for more digits and no more range.
    `tests/test_narrow_float64.py` simulates that on a CPU, by flushing all below 1e-38 to zero.
    """
    return jnp.finfo(jnp.float32 if jax.default_backend() == "tpu" else dtype)


def is_wide(dtype: DTypeLike) -> bool:
    """Whether this dtype has the range of float64 on the device."""
    return range_of(dtype).bits == 64


def least_finite(x: Float[Array, "..."], axis: int | None = None) -> Float[Array, "..."]:
    """The least entry above `-inf`, capped at 0: the log of the smallest live probability."""
    x = lax.stop_gradient(x)
    return jnp.min(jnp.where(jnp.isneginf(x), 0.0, x), axis=axis, initial=0.0)


def least_safe_log(dtype: DTypeLike) -> float:
    """The log of the least normal number that leaves room for its reciprocal's gradient."""
    own = range_of(dtype)
    # Where two floats stand for one, the smaller is flushed first, and takes its digits with it.
    second = (jnp.finfo(dtype).nmant - own.nmant) * math.log(2)
    return math.log(own.tiny) + max(10.0, second)


def trusted(
    masses: Float[Array, "..."] | float,
    log_least: Float[Array, "..."],
    *,
    weight: Float[Array, "..."] | float = 1.0,
    added: Float[Array, "..."] | float = 0.0,
) -> Bool[Array, "..."]:
    """Which sums of products, made in linear space, are right to rounding.

    A solver reduces this to the `ok` of each sequence. The arguments broadcast.

    Args:
        masses: The sums. A mass of 0 is trusted only if no term can have underflowed.
        log_least: A floor under the log of every term that is not exactly 0.
        weight: A further factor of that floor, for one that is at hand in linear space.
        added: The most weight that was added to a sum, by lifting faint terms to keep them alive.

    Returns:
        True for each mass that underflow cannot have changed.
    """
    dtype = log_least.dtype
    eps = float(jnp.finfo(dtype).eps)
    # The floor is `weight * exp(log_least)`. It is not formed, since it could itself underflow.
    intact = weight > jnp.exp(least_safe_log(dtype) - log_least)
    # From here up, a sum is right to one rounding error even if a million terms were flushed.
    large = 2.0**20 * float(range_of(dtype).tiny) / eps
    return (masses >= jnp.where(intact, 0.0, large) + added / eps) | (intact & (masses == 0))


class Faint(NamedTuple):
    """Weights that may decay for ever and yet come back, such as those of an old change point.

    One that is about to underflow is held at a floor and marked, so it is too large from then on.
    """

    values: Float[Array, "*shape"]
    marked: Bool[Array, "*shape"]

    @classmethod
    def of(cls, values: Float[Array, "*shape"]) -> "Faint":
        return cls(values, jnp.zeros(values.shape, bool)).lifted()

    def lifted(self) -> "Faint":
        # An exact zero is never lifted: what is impossible must stay so.
        low = (self.values > 0) & (self.values < self.floor)
        return Faint(jnp.where(low, self.floor, self.values), self.marked | low)

    def harmless(self, masses: Float[Array, "..."], log_least: Float[Array, ""]) -> Bool[Array, ""]:
        """Whether these sums of the weights, times factors with this floor, can all be trusted."""
        added = jnp.max(jnp.where(self.marked, self.values, 0.0)) * self.values.size
        # A weight that was flushed would be lost unmarked, so a large mass is not enough.
        none_lost = trusted(0.0, log_least, weight=self.floor)
        return none_lost & jnp.all(trusted(masses, log_least, weight=self.floor, added=added))

    @property
    def floor(self) -> float:
        # The other 0.4 of the range is left for the factors that multiply a weight in one step.
        return math.exp(0.6 * least_safe_log(self.values.dtype))
