"""How far the law of all of a text's windows can be from the stationary one.

Poisson's equation turns the windows' counts into a martingale, so no window is dropped and the
source may be periodic.
"""

import math
from typing import Any, NamedTuple

import numpy as np
from jaxtyping import Float, Int

from .._arguments.limits import check_power
from .._arguments.tables import namespace
from ._shift import NotConverged
from ._source import Source

MAX_CONTEXTS = 2**12
_MOST_WORK, _MOST_CELLS = 2**31, 2**25
_REMEDY = 'Use method="corrected".'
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
    size, order = source.vocab_size, max(source.order, n)
    cells = size ** (n + 1)
    table = size**order * cells
    if table > _MOST_CELLS or table * size**2 > _MOST_WORK:
        return coarse_martingale(source, n)
    laws, after = _chain(source, order)
    window = np.arange(laws.size).reshape(laws.shape) % cells
    expected = np.zeros((len(laws), cells))
    np.put_along_axis(expected, window, laws, axis=1)
    solution = _poisson(laws, after, source.window_law(order).ravel(), expected)

    step = variance = 0.0
    for law, successors, own in zip(laws, after, window, strict=True):
        (possible,) = np.nonzero(law)
        values = solution[successors[possible]]
        values[np.arange(len(possible)), own[possible]] += 1
        gaps, law = _distances(values, values), law[possible]
        step = max(step, gaps.max())
        # A variance is half the mean squared gap between two draws, and at most a quarter of the
        # squared range.
        variance = max(variance, min(law @ gaps**2 @ law / 2, gaps.max() ** 2 / 4))
    return Martingale(step, variance, _diameter(solution))


def coarse_martingale(source: Source, n: int) -> Martingale:
    """Bounds on those constants for any n, from the source's own contexts alone.

    A context overlaps the next n windows. Later ones depend only on the source's last m tokens.
    """
    laws, after = _chain(source, source.order)
    stationary = source.window_law(source.order).ravel()
    ends = n + _diameter(_poisson(laws, after, stationary, np.eye(len(laws))))
    return Martingale(1 + ends, (1 + ends) ** 2 / 4, ends)


def _chain(source: Source, order: int) -> tuple[np.ndarray, np.ndarray]:
    """For each context of this length, the law of the next token, and the context after each."""
    size = source.vocab_size
    contexts = check_power(size, order, "contexts to solve for", _REMEDY, MAX_CONTEXTS)
    laws = np.tile(source.transitions.reshape(-1, size), (contexts // size**source.order, 1))
    return laws, np.arange(laws.size).reshape(laws.shape) % contexts


def _poisson(
    laws: Float[np.ndarray, "context vocab"],
    after: Int[np.ndarray, "context vocab"],
    stationary: Float[np.ndarray, " context"],
    means: Float[np.ndarray, "context cell"],
) -> Float[np.ndarray, "context cell"]:
    """G with (I - Q) G = f - pi f, where f is `means`."""
    rows, system = np.arange(len(laws))[:, None], np.zeros((len(laws), len(laws)))
    np.subtract.at(system, (rows, after), np.where(after == rows, 0.0, laws))
    system[rows, rows] = -system.sum(axis=1, keepdims=True)  # 1 - Q[s, s] would cancel.
    # I - Q is singular. Adding pi to each row picks the solution whose stationary mean is 0.
    try:
        solution = np.linalg.solve(system + stationary, means - stationary @ means)
    except np.linalg.LinAlgError:
        solution = np.full_like(means, math.inf)
    if not np.abs(solution).max() < _SLOWEST:
        raise NotConverged("The source takes over 10^10 tokens to mix, which float64 cannot solve.")
    return solution


def _diameter(rows: np.ndarray) -> float:
    """Where every pair of rows is too many, the triangle inequality bounds their distance."""
    if len(rows) * rows.size <= _MOST_WORK:
        return _distances(rows, rows).max()
    return 2 * _distances(rows, np.zeros_like(rows[:1])).max()


def _distances(first: np.ndarray, second: np.ndarray) -> Float[np.ndarray, "first second"]:
    from scipy.spatial.distance import cdist

    # The rows differ by a vector that sums to 0, so half its L1 norm is its largest sum over a set.
    return cdist(first, second, "cityblock") / 2
