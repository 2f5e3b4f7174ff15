"""How well a fit to a model is settled by its texts and by its seeds."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from jaxtyping import Bool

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
    model = simplex.Quadratic(point / unit, near, sums)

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


def _local(objective: Objective, best: Vector, texts: int, scale: Vector) -> simplex.Local:
    """The slope of the loss for a text, and Fisher's information in place of its curvature."""
    groups, size = min(texts, _GROUPS), len(best)
    slopes, curvatures = np.zeros((groups, size)), np.zeros((groups, size, size))
    for rows, targets, laws, changes in objective.changes(best):
        for text, target, law, change in zip(rows, targets, laws, changes, strict=True):
            change = change.reshape(-1, size) / scale
            slopes[text % groups] -= target.ravel() @ change / texts
            curvatures[text % groups] += (change.T * law.ravel()) @ change / texts
    return simplex.Local(slopes, curvatures)
