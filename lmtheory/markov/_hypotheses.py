"""What the size of a class of hypotheses costs in a bound on all its members at once."""

import math
from collections.abc import Callable
from typing import NamedTuple

import numpy as np
from jaxtyping import Float

_CELLS = np.unique(np.round(2 ** np.linspace(1, 40, 157)))
"""The numbers of cells to try. Each is at most a fifth above the last, or just 1 above it."""

_MOST_TERMS = 2**12


class Covers(NamedTuple):
    """Finite classes that can stand in for a class, each within a rounding of the losses."""

    complexity: Float[np.ndarray, " cover"]
    """c: the log of the number of events in the union bound, over delta."""
    rounding: Float[np.ndarray, " cover"]
    """1 / k for losses that are rounded to k cells, or 0 if they are not rounded."""

    def deviation(self, finite: Callable[[np.ndarray], np.ndarray]) -> float:
        """The least bound, as a share of the losses' range, from that of a finite class."""
        return float(np.min(self.rounding + (1 - self.rounding) * finite(self.complexity)))

    def blocks(self, share: float, xi: float) -> int | float:
        """The fewest blocks for which `deviation`, from xi + sqrt(c / (2 M)), is this share."""
        room = (share - self.rounding) / (1 - self.rounding) - xi
        least = np.min(self.complexity[room > 0] / (2 * room[room > 0] ** 2), initial=math.inf)
        return math.ceil(least) if least < math.inf else math.inf


def covers(
    vocab_size: int, n: int, delta: float, class_size: int | None, dimension: int | None
) -> Covers:
    """All that apply. They do not depend on the text, so the best may be chosen at no cost."""
    log_windows = (n + 1) * math.log(vocab_size)
    # Where a float would overflow, no text is long enough.
    log_events = math.exp(log_windows) * math.log(2) if log_windows < 600 else math.inf
    # Any class is covered by the 2^(V^(n+1)) sets of windows. A finite one has two tails for each
    # member.
    if class_size is not None:
        log_events = min(log_events, math.log(2 * class_size))
    logs, rounding = np.array([log_events]), np.zeros(1)
    if dimension is not None and math.log(dimension + 1) < log_windows:
        logs = np.append(logs, math.log(2) + log_patterns(vocab_size ** (n + 1), dimension, _CELLS))
        rounding = np.append(rounding, 1 / _CELLS)
    return Covers(logs - math.log(delta), rounding)


def log_patterns(points: int, dimension: int, cells: int | np.ndarray) -> np.ndarray:
    """ln of the sum over i from 0 to d of binomial(D, i) (k - 1)^i, for d <= D and k >= 2.

    A class of pseudo-dimension d has at most so many members, if they take k values on D points.
    """
    from scipy.special import logsumexp

    log_others = np.log(np.asarray(cells, float) - 1)
    if dimension > _MOST_TERMS:  # The sum is at most (e D (k - 1) / d)^d.
        return dimension * (1 + math.log(points) - math.log(dimension) + log_others)
    # `points` may be past float64's range, but `math.log` takes any integer.
    steps = [math.log(points - i) - math.log(i + 1) for i in range(dimension)]
    return np.asarray(
        logsumexp(
            np.cumsum([0, *steps]) + np.multiply.outer(log_others, range(dimension + 1)), axis=-1
        )
    )
