"""Checks on prompts of points, each a vector x with a real number or a label y."""

from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jaxtyping import Bool, Float, Real

from .._numerics.logspace import float_dtype
from .series import as_numbers, finite_steps, is_outcome, require_one_order
from .tables import Table, namespace

UNKNOWN = -1
"""May stand for the label of a query."""


class Points(NamedTuple):
    """Checked prompts. What the mask hides is 0, unless it is a finite x."""

    x: Float[Any, "*batch points dimension"]
    y: Real[Any, "*batch points"]
    mask: Bool[Any, "*batch points"]


def as_pairs(x: Any, y: Any, mask: Any, dimension: int | None) -> tuple[Any, Table, Table, Table]:
    """The fields of `Points`, and the rounding error that the numbers came with."""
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
    return finite_steps(x, y, mask)


def as_points(
    x: Any, y: Any, mask: Any = None, dimension: int | None = None, num_labels: int | None = None
) -> Points:
    """With `num_labels`, y becomes int32 labels."""
    x, y, mask, _ = as_pairs(x, y, mask, dimension)
    return Points(x, y if num_labels is None else as_labels(y, num_labels, last_of(mask)), mask)


def last_of(mask: Table) -> Table:
    """True at the last point of each prompt that is not padding."""
    return mask & (namespace(mask).cumsum(mask[..., ::-1], axis=-1, dtype=np.int32)[..., ::-1] == 1)


def as_labels(y: Table, size: int, is_query: Table) -> Table:
    """A query's may be `UNKNOWN`. A bad traced label becomes `size`."""
    xp, open_ = namespace(y, is_query), (y == UNKNOWN) & is_query
    bad = ~(is_outcome(y, size) | open_)
    if xp is np and bad.any():
        hint = f", or {UNKNOWN} for the last point, which is the query" * bool(is_query.any())
        raise ValueError(
            f"y is {y[bad][0]:g} at {np.argwhere(bad)[0].tolist()}, but the labels are the whole "
            f"numbers from 0 to {size - 1}{hint}. To leave a point out, pass mask=."
        )
    return xp.where(bad, size, y).astype(np.int32)
