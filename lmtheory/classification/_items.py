"""Labelled items, how well each fits a point, and the law of a point with its label."""

import math
from typing import Any, final

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, ArrayLike, Float, Int

from .._arguments.limits import check_size, count
from .._arguments.parameters import LAWS, Lawful
from .._arguments.series import is_outcome
from .._arguments.tables import (
    Table,
    as_array,
    as_known_table,
    as_parameter,
    check_shape,
    finite,
    is_traced,
    log_table,
    on_device,
)
from .._numerics.logspace import HIGHEST, float_dtype, log_normalize, logsumexp
from ..extend import Categorical

LEAST_VARIANCE = 1e-12
"""Below this, the noise would be lost in float32's rounding of a point."""
_MOST_LABELS, _MOST_PLACES = 2**16, 2**26
_EPS = float(np.finfo(np.float32).eps)
_ERROR = 2**8 * _EPS
"""The rounding of a log-density that a matmul may leave."""


@final
class JointLaw(Categorical):
    """The law of a point and its label, as a stream predicts it.

    Its `log_probs` are those of the label given x, and its `log_prob(y)` is that of both. Where
    no item explains x, they are all `-inf`.
    """

    log_density: Float[Array, " *batch"]
    """That of x. It is kept apart, as it may be so large that a sum would round the others."""

    @classmethod
    def of(cls, log_weights: Float[Array, "*batch label"], offset: Array) -> "JointLaw":
        """From log q(x, label) less an offset."""
        return cls(log_normalize(log_weights), logsumexp(log_weights) + offset)

    def log_prob(self, y: ArrayLike) -> Float[Array, "..."]:
        return super().log_prob(y) + self.log_density

    def mixed(self, log_weights: Float[Array, "*batch task"]) -> "JointLaw":
        joint = log_normalize(log_weights) + self.log_density
        return JointLaw(super().mixed(joint).log_probs, logsumexp(joint))


@final
class Items(Lawful):
    """A point is (item + sqrt(variance / dimension) * normal noise) / sqrt(1 + variance)."""

    items: Float[Array, "item dimension"]
    labels: Int[Array, " item"]
    variance: Float[Array, ""]
    log_probs: Float[Array, " item"] = eqx.field(metadata=LAWS)
    places: Int[Array, "label place"]
    """The items of each label, and then -1. Once a label is seen, only its row need be read."""
    noiseless: bool = eqx.field(static=True)
    """Whether the variance may be 0."""

    def __init__(self, items: Any, labels: Any, variance: Any, probs: Any, size: Any) -> None:
        table, spread = finite(items, "items"), finite(variance, "variance")
        check_shape(table, "items", item=None, dimension=None)
        known = isinstance(spread, np.ndarray)
        if spread.ndim or (known and spread != 0 and spread < 0.999 * LEAST_VARIANCE):
            raise ValueError(
                f"variance must be one number, 0 or at least {LEAST_VARIANCE}, not {variance}."
            )
        ids, self.places = _by_label(labels, len(table), size)
        probs = np.full(len(table), 1 / len(table)) if probs is None else probs
        self.items, self.labels, self.variance = as_parameter(table), ids, as_parameter(spread)
        self.log_probs = log_table(probs, "probs", item=len(table))
        self.noiseless = not known or bool(spread == 0)

    @property
    def dimension(self) -> int:
        return self.items.shape[1]

    @property
    def log_shares(self) -> Float[Array, "label place"]:
        """The items' own log-probabilities, by label."""
        return jnp.where(self.places < 0, -jnp.inf, self.log_probs[self.places].astype(float))

    def log_fits(self, x: Float[Array, "*batch dimension"]) -> tuple[Array, Float[Array, "*batch"]]:
        """The log-density of x under each item, `[*batch, label, place]`, and a shared part.

        With no noise it is 0 for an item that x equals, and `-inf` for the others.
        """
        variance = abs(self.variance.astype(float))  # An optimiser may have taken it past 0.
        centres = (self.items.astype(float) / jnp.sqrt(1 + variance))[self.places.ravel()]
        is_close = self.suits_matmul(self.items, variance, float_dtype())
        gaps, common = lax.cond(is_close, _by_matmul, _by_differences, x, centres)
        precision = self.dimension * (1 + variance) / jnp.where(variance > 0, variance, 1.0)
        height = self.dimension / 2 * jnp.log(precision / (2 * math.pi))
        fits, shared = gaps * (-precision / 2), height - precision / 2 * common
        if self.noiseless:  # x may have been rounded to float32, whatever the precision is now.
            far = lax.broadcast_to_rank((2 * _EPS) ** 2 * jnp.sum(centres**2, axis=1), x.ndim)
            fits = jnp.where(variance > 0, fits, jnp.where(gaps > far, -jnp.inf, 0 * gaps))
            shared = jnp.where(variance > 0, shared, 0.0)
        return fits.reshape(*x.shape[:-1], *self.places.shape), shared

    @staticmethod
    def suits_matmul(items: Table, variance: Any, dtype: Any) -> Any:
        """Whether the items lie so close together that `_by_matmul` keeps enough digits."""
        reach = ((items - items.mean(axis=0, keepdims=True)) ** 2).sum(axis=1).max()
        rounding = items.shape[1] * reach.astype(variance.dtype) * float(jnp.finfo(dtype).eps)
        return rounding < _ERROR * abs(variance)

    def read(self, x: Float[Array, "*batch dimension+1"]) -> tuple[Array, Array, Array]:
        """`log_fits` for a process's input, and its last entry, which says if it is a query."""
        if x.shape[-1] != self.dimension + 1:
            raise TypeError("Read classification prompts with the prior itself, not in a mixture.")
        return *self.log_fits(x[..., :-1]), x[..., -1] > 0


def _by_matmul(x: Array, centres: Float[Array, "item dimension"]) -> tuple[Array, Array]:
    """The squared distances `[*batch, item]` less a common part, and that part."""
    # |x|^2 - 2 x . c + |c|^2 cancels, so the origin is moved to where those terms are small.
    middle = lax.stop_gradient(jnp.mean(centres, axis=0))
    x, centres = x - lax.broadcast_to_rank(middle, x.ndim), centres - middle[None]
    # The squared lengths are one more column, which spares a pass over the result.
    table = jnp.hstack([-2 * centres, jnp.sum(centres**2, axis=1, keepdims=True)])
    longer = jnp.concatenate([x, jnp.ones_like(x[..., :1])], axis=-1)
    return jnp.matmul(longer, table.T, precision=HIGHEST), jnp.sum(x**2, axis=-1)


def _by_differences(x: Array, centres: Float[Array, "item dimension"]) -> tuple[Array, Array]:
    """The same with nothing to cancel, a coordinate at a time to keep the memory small."""

    def add(gaps: Array, own: tuple[Array, Array]) -> tuple[Array, None]:
        return gaps + (own[0][..., None] - lax.broadcast_to_rank(own[1], x.ndim)) ** 2, None

    zeros = jnp.zeros((*x.shape[:-1], len(centres)), x.dtype)
    # Without the checkpoint, a gradient would keep the differences in every coordinate.
    gaps, _ = lax.scan(jax.checkpoint(add), zeros, (jnp.moveaxis(x, -1, 0), centres.T))
    return gaps, zeros[..., 0]


def _by_label(labels: Any, items: int, size: Any) -> tuple[Array, Array]:
    if is_traced(labels):
        raise TypeError("labels fix the shapes of tables, so they must be known outside jit.")
    if as_array(labels, "labels").dtype.kind in "OUS":
        raise TypeError(
            "labels must be whole numbers from 0. pandas.factorize turns names into such."
        )
    table = as_known_table(labels, "labels")
    check_shape(table, "labels", item=items)
    most = _MOST_LABELS if size is None else count(size, "num_labels", 2)
    if most > _MOST_LABELS:
        raise ValueError(f"num_labels is {most:,}, and the limit is {_MOST_LABELS:,}.")
    if (bad := ~is_outcome(table, most)).any():
        raise ValueError(
            f"Item {np.argmax(bad)} has the label {table[bad][0]:g}, but labels are whole numbers "
            f"from 0 to {most - 1:,}."
        )
    ids = table.astype(np.int32)
    sizes, order = np.bincount(ids, minlength=size or 2), np.argsort(ids, kind="stable")
    shape = len(sizes), int(sizes.max())
    check_size(shape, "The table of items by label", "Use fewer or more even labels.", _MOST_PLACES)
    places = np.full(shape, -1, np.int32)
    places[np.arange(shape[1]) < sizes[:, None]] = order
    return on_device(ids), on_device(places)
