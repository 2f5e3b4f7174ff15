"""The two predictors of Wurgaft et al. (2025). Each uses half of what the exact reader does."""

import abc
from typing import Any, final

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from .._arguments.limits import WORKING_ELEMENTS, kind_of
from .._arguments.module import Module
from .._arguments.ours import built_in
from .._arguments.parameters import lawful
from .._arguments.points import Points, as_points
from .._arguments.tables import TableLike
from .._execution.compiling import compiled
from .._execution.rows import on_flat
from .._numerics.logspace import log_normalize, logsumexp
from .._storage.saving import saved_as
from ..extend import Categorical
from ._items import LEAST_VARIANCE, Items
from ._priors import AbstractClassificationPrior


def require_prior(prior: Any, name: str = "prior") -> None:
    if not isinstance(prior, AbstractClassificationPrior):
        raise TypeError(
            f"{name} must be a Pool or a Bursty of lt.classification, but is {kind_of(prior)}."
        )


class _AbstractRule(Module):
    prior: Any

    def __init__(self, prior: AbstractClassificationPrior) -> None:
        require_prior(prior)
        self.prior = prior

    def predict(self, x: TableLike, y: TableLike, mask: Any = None) -> Categorical:
        """The law of each label. Where the rule has nothing to go on, it is uniform.

        Args:
            x: `[..., points, dimension]`.
            y: The labels, `[..., points]`. The last is not read, and may be -1.
            mask: False at the points to leave out.

        Returns:
            The `.log_probs` and `.probs`, `[..., points, label]`.
        """
        points = as_points(x, y, mask, self.prior.dimension, self.prior.num_labels)
        return Categorical(on_flat(lawful(self)._laws, points, points.y.shape[:-1]))  # noqa: SLF001  Its own twin.

    @abc.abstractmethod
    def _log_weights(self, items: Items, points: Points) -> Float[Array, "points label"]:
        """For one prompt."""

    @compiled
    def _laws(self, points: Points) -> Array:
        items, size = self.prior.process.items, points.y.shape[1]
        if not size:
            return jnp.zeros((*points.y.shape, len(items.places)))
        each = size * max(items.places.size, size * max(items.dimension, len(items.places)))
        weights = jax.lax.map(
            lambda one: self._log_weights(items, one),
            points,
            batch_size=max(1, WORKING_ELEMENTS // each),
        )
        return log_normalize(jnp.where(jnp.isneginf(weights).all(-1, keepdims=True), 0.0, weights))


@saved_as("memorising", parts=["prior"])
@built_in
@final
class Memorizing(_AbstractRule):
    """Knows the pool and ignores the context. It weighs the items by how well they fit x.

    Args:
        prior: A `Pool`, or a `Bursty` on one.
    """

    def _log_weights(self, items: Items, points: Points) -> Array:
        return logsumexp(items.log_fits(points.x)[0] + items.log_shares[None])


@saved_as("generalising", parts=["prior"])
@built_in
@final
class Generalizing(_AbstractRule):
    """Knows the context and ignores the pool. It weighs the earlier points by how near they are.

    On a query, it is the exact reader of an endless `Pool.random`. It takes every point for a
    query, so it rules out a label that has not been shown.

    Args:
        prior: A `Pool` or a `Bursty`, of which it uses the variance and the sizes.
    """

    def _log_weights(self, items: Items, points: Points) -> Array:
        # Given one point of a normal item, another is normal about `kept` times the first.
        variance = jnp.maximum(abs(items.variance.astype(float)), LEAST_VARIANCE)
        kept, places = 1 / (1 + variance), jnp.arange(len(points.y))
        gaps = jnp.sum((points.x[:, None] - kept * points.x[None]) ** 2, axis=-1)
        fits = gaps * (-items.dimension / (2 * variance * kept * (1 + kept)))
        usable = points.mask[None] & (places[None] < places[:, None])
        has = points.y[None] == jnp.arange(len(items.places), dtype=jnp.int32)[:, None]
        weights = logsumexp(jnp.where(usable[:, None] & has[None], fits[:, None], -jnp.inf))
        is_spoilt = jnp.any(usable & ~has.any(axis=0)[None], axis=1)  # By a bad traced label.
        return jnp.where(is_spoilt[:, None], jnp.nan, weights)
