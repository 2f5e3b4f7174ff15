"""Prompts of real numbers: their checks, and what is said of each of their points."""

from typing import Any, NamedTuple

import jax.numpy as jnp
from jaxtyping import Array, Bool, Float

from .._arguments.series import as_numbers, finite_steps, require_one_order
from .._numerics.logspace import float_dtype
from ..extend import Steps


class Prompts(NamedTuple):
    """Sampled prompts, with the weights behind each."""

    x: Float[Array, "num points dimension"]
    y: Float[Array, "num points"]
    weights: Float[Array, "num dimension"]


class PointEstimate(NamedTuple):
    """A guess of each y from the pairs before it, and from its own x."""

    mean: Float[Array, "*batch points"]


class Prediction(NamedTuple):
    """The exact law of each y, given the pairs before it and its own x."""

    mean: Float[Array, "*batch points"]
    variance: Float[Array, "*batch points"]
    """With the noise in it."""
    log_density: Float[Array, "*batch points"]
    """That of the observed y, so the sum is the log-evidence. It is 0 at a masked point. Where a
    noiseless reader predicts y exactly, it is the limit under a small noise, less the log-density
    of that noise at 0."""


class Points(NamedTuple):
    """Checked prompts. What the mask hides is 0, unless it is a finite x."""

    x: Float[Any, "*batch points dimension"]
    y: Float[Any, "*batch points"]
    mask: Bool[Any, "*batch points"]


def as_steps(x: Any, y: Any, mask: Any = None, dimension: int | None = None) -> Steps:
    require_one_order(x=x, y=y, mask=mask)
    x, y = as_numbers(x, "x"), as_numbers(y, "y")
    if x.ndim < 2 or x.shape[:-1] != y.shape or not x.shape[-1]:
        hint = " In one dimension, pass x[..., None]." if x.shape == y.shape else ""
        raise ValueError(
            f"x must be [..., points, dimension] and y [..., points], but they have the shapes "
            f"{x.shape} and {y.shape}.{hint}"
        )
    if dimension not in (None, x.shape[-1]):
        raise ValueError(f"x has {x.shape[-1]} dimensions, and {dimension} are needed.")
    x = x if jnp.issubdtype(x.dtype, jnp.floating) else x.astype(float_dtype())
    return Steps(*finite_steps(x, y, mask))


def as_points(x: Any, y: Any, mask: Any = None, dimension: int | None = None) -> Points:
    return Points(*as_steps(x, y, mask, dimension)[:3])
