"""What each task predicts of one observation, and how such predictions are averaged."""

import abc

import jax.numpy as jnp
from jaxtyping import Array, ArrayLike, Float

from .._arguments.module import Module
from .._numerics.fast_log import fast_log
from .._numerics.logspace import finite_max, float_dtype, log_normalize


class AbstractLaw(Module):
    """The law of one observation. Its arrays share their leading axes, such as `[task]`."""

    @abc.abstractmethod
    def log_prob(self, y: ArrayLike) -> Float[Array, "..."]:
        """The log of the probability of y, or of its density.

        Args:
            y: Observations, which broadcast to the leading axes.

        Returns:
            One number for each law.
        """

    @abc.abstractmethod
    def mixed(self, log_weights: Float[Array, "*batch task"]) -> "AbstractLaw":
        """The average of these laws over their last leading axis, which lists tasks.

        Args:
            log_weights: They need not sum to 1. Where all are `-inf`, the result must hold no NaN.

        Returns:
            A law with the leading axes `[*batch]`. It must be able to be mixed in its turn. If a
            mixture of yours has no closed form, return `Moments(mean, variance).mixed(...)`.
        """


class Categorical(AbstractLaw):
    """The law of a token, a label or any other whole number from 0."""

    log_probs: Float[Array, "*batch outcome"]
    """Probability zero is `-inf`."""

    @property
    def probs(self) -> Float[Array, "*batch outcome"]:
        return jnp.exp(self.log_probs)

    def log_prob(self, y: ArrayLike) -> Float[Array, "..."]:
        *shape, size = self.log_probs.shape
        ids = jnp.broadcast_to(jnp.asarray(y, jnp.int32), shape)
        # A traced id cannot be refused, so one that is out of range gets probability zero.
        found = jnp.take_along_axis(self.log_probs, ids[..., None], axis=-1, mode="clip")[..., 0]
        return jnp.where((ids >= 0) & (ids < size), found, -jnp.inf)

    def mixed(self, log_weights: Float[Array, "*batch task"]) -> "Categorical":
        # In log space, as a task of weight 1e-400 may be the only one that allows an outcome.
        log_joint = log_normalize(log_weights)[..., None] + self.log_probs.astype(float_dtype())
        shift = finite_max(log_joint, axis=-2)
        return Categorical(fast_log(jnp.sum(jnp.exp(log_joint - shift), -2)) + shift[..., 0, :])


class Moments(AbstractLaw):
    """The exact mean and variance of a real number, whose law may have any shape.

    A mixture of normal laws is not normal, so it is given as this. Moments fix no density. A
    process that predicts them gives its own `step_log_probs`.

    Args:
        mean: One for each law.
        variance: One for each law, or any shape that broadcasts with the means.
    """

    mean: Float[Array, " *batch"]
    variance: Float[Array, " *batch"]

    def __init__(self, mean: ArrayLike, variance: ArrayLike) -> None:
        both = (jnp.asarray(x, float_dtype()) for x in (mean, variance))
        self.mean, self.variance = jnp.broadcast_arrays(*both)

    def log_prob(self, y: ArrayLike) -> Float[Array, "..."]:
        raise TypeError(
            "A mean and a variance fix no density. In a process, give step_log_probs or predict "
            "a Normal. For the density of a reader's prediction, ask the reader or its stream."
        )

    def mixed(self, log_weights: Float[Array, "*batch task"]) -> "Moments":
        weights = jnp.exp(log_weights - finite_max(log_weights))
        total = jnp.sum(weights, axis=-1)
        # A tile may hold only tasks that are ruled out. Its 0 / 0 would spoil the other tiles' law.
        total = jnp.where(total > 0, total, 1.0)
        mean = jnp.sum(weights * self.mean, axis=-1) / total
        # About the mean, since a difference of second moments would cancel.
        spread = self.variance + (self.mean - mean[..., None]) ** 2
        return Moments(mean, jnp.sum(weights * spread, axis=-1) / total)


class Normal(Moments):
    """A normal law, by its `mean` and a `variance` above 0."""

    def log_prob(self, y: ArrayLike) -> Float[Array, "..."]:
        wide = 2 * jnp.pi * self.variance
        return -0.5 * fast_log(wide) + (y - self.mean) ** 2 * (-jnp.pi / wide)
