"""Prompts of real numbers: their checks, and what is said of each of their points."""

import itertools
import math
from collections.abc import Callable
from typing import Any, NamedTuple, TypeVar

import jax
import numpy as np
from jaxtyping import Array, Bool, Float

from .._execution import cores
from .._numerics.containers import labels_of
from .._numerics.logspace import float_dtype
from .._numerics.rows import filled, row_bucket, trimmed
from .._numerics.tables import as_array, as_table, is_traced, namespace

T = TypeVar("T")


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


def as_points(x: Any, y: Any, mask: Any = None, dimension: int | None = None) -> Points:
    _require_one_order(x=x, y=y, mask=mask)
    x, y = as_table(x, "x", may_be_empty=True), as_table(y, "y", may_be_empty=True)
    if x.ndim < 2 or x.shape[:-1] != y.shape or not x.shape[-1]:
        hint = " In one dimension, pass x[..., None]." if x.shape == y.shape else ""
        raise ValueError(
            f"x must be [..., points, dimension] and y [..., points], but they have the shapes "
            f"{x.shape} and {y.shape}.{hint}"
        )
    if dimension not in (None, x.shape[-1]):
        raise ValueError(f"x has {x.shape[-1]} dimensions, and {dimension} are needed.")
    mask = np.ones(y.shape, bool) if mask is None else as_array(mask, "mask")
    if mask.dtype != bool or mask.shape != y.shape:
        raise ValueError(
            f"mask must be booleans of y's shape {y.shape}, True at the points that count, but is "
            f"{mask.dtype}{list(mask.shape)}."
        )
    xp = namespace(x, y, mask)
    with np.errstate(over="ignore"):
        x, y = x.astype(float_dtype()), y.astype(float_dtype())
    if xp is np and np.isfinite(x).all() and np.isfinite(y).all():
        return Points(x, np.where(mask, y, 0), mask)
    for name, values, counted in (("x", x, mask[..., None]), ("y", y, mask)):
        if not is_traced((values, counted)) and (bad := ~np.isfinite(values) & counted).any():
            raise ValueError(
                f"{name} holds {values[bad][0]} at {np.argwhere(bad)[0].tolist()}. Every value "
                f"must be finite in {float_dtype()}. To leave a point out, pass mask=."
            )
    return Points(xp.where(mask[..., None] | xp.isfinite(x), x, 0), xp.where(mask, y, 0), mask)


def _require_one_order(**tables: Any) -> None:
    """The pairs are read in order, so labelled rows must be in the same one."""
    rows = {name: list(axes[0]) for name, x in tables.items() if (axes := labels_of(x))}
    for (one, first), (other, second) in itertools.combinations(rows.items(), 2):
        if first != second and set(first) == set(second):
            raise ValueError(
                f"{one} and {other} have the same labels on their rows, in different orders. Put "
                f"them in one, as with {other}.loc[{one}.index]."
            )


def each_prompt(
    function: Callable[[Points], T], points: Points, effort: int, alone: bool = False
) -> T:
    """A compiled function of flat prompts, on any batch axes.

    Known batches are filled up to one of a few sizes, and shared among a CPU's cores, unless the
    function must run `alone`. `effort` is about the operations for one point.
    """
    batch = points.y.shape[:-1]
    size = math.prod(batch)
    flat = Points(*(x.reshape(size, *x.shape[len(batch) :]) for x in points))
    if not size:
        flat = Points(*(np.zeros((1, *x.shape[1:]), x.dtype) for x in points))
    elif not is_traced(points) and size < row_bucket(size):
        flat = Points(*(x[filled(np.arange(size))] for x in flat))
    alone = alone or is_traced((points, jax.device_put(0)))
    parts = 1 if alone else cores.count_parts(len(flat.y), flat.y.size * effort)
    results = cores.in_parts(function, flat, parts, parts)
    return jax.tree.map(lambda leaf: trimmed(leaf, batch, leaf.shape[1:]), results)
