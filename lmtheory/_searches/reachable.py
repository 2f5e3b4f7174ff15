"""The largest value of a function over the states that histories reach."""

import math
from typing import Any, NamedTuple

import numpy as np

from .._arguments.limits import WORKING_ELEMENTS
from .states import Expand, Search

MAX_KEPT_BYTES = 2**28
MAX_EXPANDED_BYTES = 2**32
_SAMPLED_LEVELS = 1024


class Supremum(NamedTuple):
    """The largest value over the histories of at most each length."""

    values: list[float]
    """The last also stands for greater lengths."""
    exact_length: int | float
    """Up to this length no history was left out. Beyond it the values are lower bounds."""

    def at(self, length: int) -> float:
        return self.values[min(length, len(self.values) - 1)]


def supremum(expand: Expand, model: Any, start: Any, length: int, *, sample: bool) -> Supremum:
    """A family with finitely many states allows any length.

    When the states pass the limits it stops or, with `sample`, follows a random few of each length.
    """
    search, rng = Search(expand, model, start), np.random.default_rng(0)
    cost = search.state_bytes * search.num_children
    widths = (min(max(8 * WORKING_ELEMENTS // cost, 1), 1024),)
    most = MAX_KEPT_BYTES // (search.state_bytes + 128)  # With what Python spends on each.
    frontier, values, largest, spent, exact_length = np.zeros(1, int), [], 0.0, 0, math.inf
    for depth in range(length + 1):
        if depth > exact_length:
            if not sample or depth > exact_length + _SAMPLED_LEVELS:
                break
            frontier = search.keep(rng.permutation(frontier)[: widths[0]])
        known, done = len(search), 0
        for value, _ in search.expand(frontier[: 0 if depth == length else None], widths):
            largest, done = max(largest, float(value.max())), done + len(value)
            spent += cost * len(value)
            if spent > MAX_EXPANDED_BYTES or len(search) > most:
                exact_length = min(exact_length, depth)
                break
        if len(rest := frontier[done:]):  # Their values count, though no child of theirs is kept.
            largest = max(largest, float(search.values(rest, widths).max()))
        values.append(largest)
        # A state that was seen at a lesser depth has nothing new to give, so only new ones go on.
        if not len(frontier := np.arange(known, len(search))):
            break
    return Supremum(values, exact_length)
