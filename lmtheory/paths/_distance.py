"""The least Hamming distance in a list of paths, on the host."""

import itertools
import math

import numpy as np
from jaxtyping import Int

from .._arguments.limits import WORKING_ELEMENTS, spell

MAX_COMPARISONS = 2**34


def least_distance(paths: Int[np.ndarray, "path steps"]) -> int:
    """The least distance between two rows, or `steps` if there is no pair.

    Two rows are within d if they agree once some d steps are struck out, which a sort shows. That
    is tried for d = 0, 1, ... while it is cheaper than comparing all pairs.
    """
    size, steps = paths.shape
    if size < 2:
        return steps
    paths = paths.astype(np.min_scalar_type(int(paths.max())))
    pairs = size * size * steps // 2
    for distance in range(steps):
        sorts = 32 * math.comb(steps, distance) * size * steps  # A sort, in comparisons' worth.
        if min(pairs, sorts) > MAX_COMPARISONS:
            raise ValueError(
                f"The distance is at least {distance}. Finding it takes {spell(min(pairs, sorts))} "
                f"comparisons, and the limit is {MAX_COMPARISONS:,}. Use fewer paths."
            )
        if pairs < sorts:
            return _by_pairs(paths)
        for kept in itertools.combinations(range(steps), steps - distance):
            part = paths[:, kept]
            part = part[np.lexsort(part.T)]
            if (part[1:] == part[:-1]).all(axis=1).any():
                return distance
    return steps


def _by_pairs(paths: Int[np.ndarray, "path steps"]) -> int:
    size, steps = paths.shape
    columns, least = np.ascontiguousarray(paths.T), steps
    rows = max(1, WORKING_ELEMENTS // size)
    for start in range(0, size, rows):
        distances = np.zeros((min(rows, size - start), size - start), np.min_scalar_type(steps))
        for column in columns:
            distances += column[start : start + rows, None] != column[None, start:]
        np.fill_diagonal(distances, steps)
        least = min(least, int(distances.min()))
    return least
