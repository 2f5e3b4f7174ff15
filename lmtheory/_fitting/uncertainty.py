"""How well a fit to a model is settled by its texts and by its seeds."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from jaxtyping import Bool, Float

from .._numerics.logspace import float_dtype
from .._statistics import simplex
from .._statistics.intervals import FEWEST
from .objective import Objective
from .parameters import Parameters, Vector

MOST_FREE = 256
"""Each takes a pass over the texts, and the intervals take the fourth power of their number."""

_GROUPS = 128
"""More texts than this are added up in so many groups, which are just as independent."""
_LOWEST = -69.0
"""The log of 1e-30. A smaller weight's pull would be flushed in float32."""
_SPAN = 50.0
"""A number that is in no row may go this far below its estimate, which for a log is for ever."""
_PUSH, _LOOSE = 1e-5, 0.01
"""An entry is unsettled if a slope of so many nats a text moves it by so much."""
_FLAT = 1e-3
"""A curvature this small is lost in the differences, so the information stands for it."""
_RATIOS = 0.1, 10.0


class Intervals(NamedTuple):
    low: Vector
    high: Vector
    unsettled: Bool[np.ndarray, " free"]


def intervals(objective: Objective, best: Vector, texts: int, seeds: Sequence[Vector]) -> Intervals:
    """95% intervals in logs. `seeds` has the fit to each model alone, if there are several.

    The fit is a minimum of a mean over texts, so it moves by the error of that mean's slope over
    its curvature. This is worked out on probabilities and not their logs, because a weight that is
    fitted to 0 may well be 0.01.
    """
    own = objective.parameters
    best = np.where(own.tied, np.maximum(best, _LOWEST), best)

    def placed(vector: Vector) -> Vector:
        return np.where(own.tied, own.probs(vector), _SPAN + np.where(own.tied, 0, vector - best))

    point = placed(best)
    near = _local(objective, best, texts, np.where(own.tied, point, 1.0))
    # Entries of 1e-20 and of 0.5 stand side by side, so each gets a unit that suits its curvature.
    unit = 1 / np.sqrt(np.maximum(np.diag(near.curvatures.sum(axis=0)), 1.0))
    near = simplex.Local(near.slopes * unit, near.curvatures * np.outer(unit, unit))
    sums = (own.rows[None] == np.arange(own.rows.max() + 1)[:, None]) * unit
    true = _curvature(objective, best, unit) * objective.size / texts
    model = simplex.Quadratic(point / unit, _bent(near, true, sums), sums)

    pushes = (
        sign * _PUSH * unit * (np.arange(len(own)) == i)
        for i in range(len(own))
        for sign in (1, -1)
    )
    reached = unit * np.array([model.pushed(x) for x in pushes])
    low, high = reached.min(axis=0), reached.max(axis=0)
    unsettled = high - low > 2 * _LOOSE
    if texts < FEWEST:
        return Intervals(np.full(len(own), np.nan), np.full(len(own), np.nan), unsettled)
    ends = [unit * x for x in model.intervals()]
    below = np.maximum(point - np.minimum(low, ends[0]), 0)
    above = np.maximum(np.maximum(high, ends[1]) - point, 0)
    if len(seeds) > 1:
        from scipy import stats

        each = np.array([placed(x) for x in seeds])
        margin = stats.t.ppf(0.975, len(each) - 1) * stats.sem(each)
        # The two errors are independent. With many seeds their range is the wider, and is kept.
        below = np.maximum(np.hypot(below, margin), point - each.min(axis=0))
        above = np.maximum(np.hypot(above, margin), each.max(axis=0) - point)
    return Intervals(_moved(own, best, -below), _moved(own, best, above), unsettled)


def _moved(own: Parameters, best: Vector, change: Vector) -> Vector:
    with np.errstate(divide="ignore"):
        return np.where(own.tied, np.log((own.probs(best) + change).clip(0, 1)), best + change)


def _curvature(objective: Objective, best: Vector, unit: Vector) -> Float[np.ndarray, "free free"]:
    """That of the whole loss, from differences of its slope, which every family can give."""
    own, size = objective.parameters, float(np.finfo(float_dtype()).eps) ** (1 / 3)

    def slope(change: Vector) -> Vector:
        with np.errstate(divide="ignore"):
            moved = np.where(own.tied, np.log(own.probs(best) + change), best + change)
        moved = own.normalised(moved)
        slopes, probs = objective.with_gradient(moved)[1], np.where(own.tied, own.probs(moved), 1)
        return unit * (slopes / probs - own.totals(slopes)) / (1 + own.totals(change))

    here = slope(0 * unit)
    found = np.array([slope(size * step) - here for step in np.diag(unit)]) / size
    return (found + found.T) / 2


def _bent(near: simplex.Local, true: np.ndarray, sums: np.ndarray) -> simplex.Local:
    """Each text's information, stretched so that they add up to the true curvature.

    The two agree only if the language explains the model. Where it does not, intervals from the
    information alone covered as little as 80%.
    """
    from scipy import linalg

    moves = linalg.null_space(sums / sums.max(axis=1, keepdims=True))
    fisher, true = (moves.T @ x @ moves for x in (near.curvatures.sum(axis=0), true))
    ridge = _FLAT * np.eye(len(true))
    ratios, axes = linalg.eigh(true + ridge, fisher + ridge)
    # Along a move that a weight of 0 forbids, the true curvature may even be negative.
    stretch = axes * (np.sqrt(ratios.clip(*_RATIOS)) - 1) @ linalg.inv(axes)
    stretch = np.eye(len(moves)) + moves @ stretch @ moves.T
    return near._replace(curvatures=stretch.T @ near.curvatures @ stretch)


def _local(objective: Objective, best: Vector, texts: int, scale: Vector) -> simplex.Local:
    """The slope of the loss for a text, and Fisher's information about the free numbers."""
    groups, size = min(texts, _GROUPS), len(best)
    slopes, curvatures = np.zeros((groups, size)), np.zeros((groups, size, size))
    for rows, targets, laws, changes in objective.changes(best):
        for text, target, law, change in zip(rows, targets, laws, changes, strict=True):
            change = change.reshape(-1, size) / scale
            slopes[text % groups] -= target.ravel() @ change / texts
            curvatures[text % groups] += (change.T * law.ravel()) @ change / texts
    return simplex.Local(slopes, curvatures)
