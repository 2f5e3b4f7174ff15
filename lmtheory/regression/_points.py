"""Prompts of real numbers, and what is said of each of their points."""

from typing import Any, NamedTuple

import jax.numpy as jnp
from jaxtyping import Array, Float

from .._arguments.tables import Table, namespace


class Prompts(NamedTuple):
    """Sampled prompts, with the weights behind each."""

    x: Float[Array, "num points dimension"]
    y: Float[Array, "num points"]
    weights: Any
    """`[num, dimension]`. Where the tasks are not all linear, it is a function from x to the y with
    no noise, such as a `DecisionTree`."""


class Prediction(NamedTuple):
    """The exact law of each y, given the pairs before it and its own x."""

    mean: Float[Array, "*batch points"]
    variance: Float[Array, "*batch points"]
    """With the noise in it."""
    log_density: Float[Array, "*batch points"]
    """That of the observed y, so the sum is the log-evidence. It is 0 at a masked point. Where a
    noiseless reader predicts y exactly, it is the limit under a small noise, less the log-density
    of that noise at 0."""


def noiseless(weights: Any, x: Float[Table, "*num points dimension"]) -> Table:
    """What the `weights` of `Prompts` make of x."""
    if callable(weights):
        return jnp.asarray(weights(x))
    return namespace(weights, x).sum(x * weights[..., None, :], axis=-1)
