"""Small processes on bits, from computational mechanics. Each starts from its stationary law."""

from typing import Any

import numpy as np
from jaxtyping import ArrayLike

from .._arguments.tables import namespace, probability
from .._language.language import Language
from .._tasks.edge_hmm import EdgeHMMTasks


def rrxor(p1: ArrayLike = 0.5, p2: ArrayLike = 0.5) -> Language:
    """Two random bits and then their XOR, again and again (Shai et al., 2024).

    The five states are: before the first bit; after a 0; after a 1; before a last 0; before a last
    1. Many of its beliefs give the same next-token law, so it tests a probe harder than `mess3`.

    Args:
        p1: The probability that the first bit is 0.
        p2: The probability that the second is 0.

    Returns:
        A language of one task.
    """
    a, b = probability(p1, "p1"), probability(p2, "p2")
    same = a * b + (1 - a) * (1 - b)
    edges = {(0, 0, 1): a, (0, 1, 2): 1 - a, (3, 0, 0): 1, (4, 1, 0): 1}
    edges |= {(1, 0, 3): b, (1, 1, 4): 1 - b, (2, 0, 4): b, (2, 1, 3): 1 - b}
    return _process([1, a, 1 - a, same, 1 - same], edges)


def zero_one_random(p: ArrayLike = 0.5) -> Language:
    """A 0, then a 1, then a random bit, again and again (Shai et al., 2024).

    Args:
        p: The probability that the third bit is 1.

    Returns:
        A language of one task.
    """
    a = probability(p, "p")
    return _process([1, 1, 1], {(0, 0, 1): 1, (1, 1, 2): 1, (2, 0, 0): 1 - a, (2, 1, 0): a})


def even(p: ArrayLike = 0.5) -> Language:
    """Bits in which every run of 1s has an even length. No Markov chain of any order has this law.

    Args:
        p: The probability that a pair of 1s starts, in place of a 0.

    Returns:
        A language of one task.
    """
    a = probability(p, "p")
    return _process([1, a], {(0, 0, 0): 1 - a, (0, 1, 1): a, (1, 1, 0): 1})


def golden_mean(p: ArrayLike = 0.5) -> Language:
    """Bits in which no 1 follows a 1.

    Args:
        p: The probability of a 1 after a 0.

    Returns:
        A language of one task.
    """
    a = probability(p, "p")
    return _process([1, a], {(0, 0, 0): 1 - a, (0, 1, 1): a, (1, 0, 0): 1})


def _process(visits: list[Any], edges: dict[tuple[int, int, int], Any]) -> Language:
    """From how often each state is visited, and the chance of each (state, token, next state)."""
    xp, size = namespace(visits, list(edges.values())), len(visits)
    table = [edges.get((i, token, j), 0.0) for token, i, j in np.ndindex(2, size, size)]
    table, start = (xp.stack([xp.asarray(x, float) for x in each]) for each in (table, visits))
    return Language(EdgeHMMTasks(start[None] / start.sum(), table.reshape(1, 2, size, size)))
