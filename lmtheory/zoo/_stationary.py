"""The stationary laws of many small chains at once."""

import numpy as np
from jaxtyping import Float

from .._arguments.limits import check_size


def log_stationary(
    log_rows: Float[np.ndarray, "task context vocab"],
) -> Float[np.ndarray, "task context"]:
    """By the elimination of Grassmann, Taksar and Heyman, in logs, so that no rare move is lost."""
    num, contexts, size = log_rows.shape
    remedy = "Lower the order, the vocabulary or the number of tasks."
    check_size((num, *[contexts] * 3), "Finding the stationary laws", remedy, 2**32)
    if contexts == 1:
        return np.zeros((num, 1))
    add, sources = np.logaddexp.reduce, np.arange(contexts)[:, None]
    moves = np.full((num, contexts, contexts), -np.inf)
    moves[:, sources, (sources * size + np.arange(size)) % contexts] = log_rows
    for last in range(contexts - 1, 0, -1):
        # The chance to leave is summed from the other moves. 1 - the chance to stay would cancel.
        log_leaving = add(moves[:, last, :last], axis=1, keepdims=True)
        if np.isneginf(log_leaving).any():
            raise ValueError(
                "A chain cannot reach all its contexts, so it has no one stationary law."
            )
        moves[:, :last, last] -= log_leaving
        through = moves[:, :last, last, None] + moves[:, last, None, :last]
        moves[:, :last, :last] = np.logaddexp(moves[:, :last, :last], through)
    log_law = np.zeros((num, contexts))
    for state in range(1, contexts):
        log_law[:, state] = add(log_law[:, :state] + moves[:, :state, state], axis=1)
    return log_law - add(log_law, axis=1, keepdims=True)
