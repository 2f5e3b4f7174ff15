"""Weights in linear space that may grow faint, and a check that this never mattered.

A weight that is about to underflow is held at a floor and marked, so it is too large from then
on. The result is right to rounding for as long as every marked weight stays far below all that
counts.
"""

import math
from typing import NamedTuple

import jax.numpy as jnp
from jaxtyping import Array, Bool, Float

from .._numerics.logspace import float_dtype, least_safe_log


class Faint(NamedTuple):
    values: Float[Array, "*shape"]
    marked: Bool[Array, "*shape"]

    @classmethod
    def of(cls, values: Float[Array, "*shape"]) -> "Faint":
        return cls(values, jnp.zeros(values.shape, bool)).lifted()

    def lifted(self) -> "Faint":
        floor = math.exp(0.6 * least_safe_log(self.values.dtype))
        low = (self.values > 0) & (self.values < floor)
        return Faint(jnp.where(low, floor, self.values), self.marked | low)

    def harmless(self, masses: Float[Array, "..."]) -> Bool[Array, ""]:
        """Whether the marked weights are below the rounding error of each mass that is not 0."""
        most = jnp.max(jnp.where(self.marked, self.values, 0.0)) * self.values.size
        return jnp.all((masses == 0) | (masses * jnp.finfo(masses.dtype).eps >= most))


def gentle(log_factor: Float[Array, ""]) -> Bool[Array, ""]:
    """Whether a weight at the floor can be multiplied by this and not underflow."""
    return log_factor > 0.4 * least_safe_log(float_dtype())
