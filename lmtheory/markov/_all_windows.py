"""How far the law of all of a text's windows can be from the stationary one.

Poisson's equation turns the windows' counts into a martingale, so no window is dropped and the
source may be periodic.
"""

import math
from typing import Any, NamedTuple

import numpy as np
from jaxtyping import Float

from .._arguments.limits import check_power, check_size
from .._arguments.tables import namespace
from ._shift import NotConverged
from ._source import Source

MAX_CONTEXTS = 2**12
_MOST_WORK = 2**31
_SLOWEST = 1e10
"""The largest solution for which float64 leaves five digits."""


class Martingale(NamedTuple):
    """For the count of any set of windows: bounds on its martingale, and on what is left over."""

    step: Any
    """kappa: the range of one difference."""
    variance: Any
    """v: its variance given the past."""
    ends: Any
    """beta: what the first and last contexts add."""

    def deviation(self, windows: Any, complexity: Any) -> Any:
        """A frequency exceeds its mean by more with probability at most e^-complexity."""
        xp, rate = namespace(complexity, self.step), complexity / windows
        azuma = self.step * xp.sqrt(rate / 2)
        freedman = xp.sqrt(2 * self.variance * rate) + self.step * rate / 3
        return xp.minimum(azuma, freedman) + self.ends / windows


def martingale(source: Source, n: int) -> Martingale:
    """The constants of a source with one recurrent class, for windows of n + 1 tokens."""
    size, order, remedy = source.vocab_size, max(source.order, n), 'Use method="corrected".'
    contexts = check_power(size, order, "contexts to solve for", remedy, MAX_CONTEXTS)
    cells = size ** (n + 1)
    check_size((contexts, size, size, cells), "The windows' differences", remedy, _MOST_WORK)
    check_size((contexts, cells), "The windows' table", remedy, 2**25)
    laws = np.tile(source.transitions.reshape(-1, size), (contexts // size**source.order, 1))
    rows = np.arange(contexts)[:, None]
    longer = rows * size + np.arange(size)
    after, window = longer % contexts, longer % cells
    expected, system = np.zeros((contexts, cells)), np.zeros((contexts, contexts))
    expected[rows, window] = laws
    np.subtract.at(system, (rows, after), np.where(after == rows, 0.0, laws))
    system[rows, rows] = -system.sum(axis=1, keepdims=True)  # 1 - Q[s, s] would cancel.
    # I - Q is singular. Adding pi to each row picks the solution whose stationary mean is 0.
    stationary = source.window_law(order).ravel()
    try:
        solution = np.linalg.solve(system + stationary, expected - stationary @ expected)
    except np.linalg.LinAlgError:
        solution = np.full_like(expected, math.inf)
    if not np.abs(solution).max() < _SLOWEST:
        raise NotConverged("The source takes over 10^10 tokens to mix, which float64 cannot solve.")

    step = variance = 0.0
    for law, successors, own in zip(laws, after, window, strict=True):
        (possible,) = np.nonzero(law)
        values = solution[successors[possible]]
        values[np.arange(len(possible)), own[possible]] += 1
        gaps, law = _distances(values, values), law[possible]
        step = max(step, gaps.max())
        variance = max(variance, min(law @ gaps**2 @ law / 2, gaps.max() ** 2 / 4))
    # Where every pair of contexts is too many, the triangle inequality bounds their distance.
    if contexts**2 * cells <= _MOST_WORK:
        return Martingale(step, variance, _distances(solution, solution).max())
    return Martingale(step, variance, 2 * _distances(solution, np.zeros((1, cells))).max())


def _distances(first: np.ndarray, second: np.ndarray) -> Float[np.ndarray, "first second"]:
    from scipy.spatial.distance import cdist

    return cdist(first, second, "cityblock") / 2
