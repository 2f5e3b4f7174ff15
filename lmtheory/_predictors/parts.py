"""Evaluating many texts a few at a time, from the host."""

from collections.abc import Callable
from typing import TypeVar

import jax
import numpy as np
from jaxtyping import Int

from .._arguments.tables import namespace

T = TypeVar("T")


def in_parts(function: Callable[[Int[np.ndarray, " part"]], T], num: int, most: int) -> T:
    """`function(arange(num))`, for one that treats each index alone, from at most `most` at a time.

    The parts have one size, so that what they run compiles once. The last repeats its last index.
    """
    most = max(most, 1)
    if num <= most:
        return function(np.arange(num))
    size = -(-num // -(-num // most))
    parts = [function(np.arange(i, i + size).clip(max=num - 1)) for i in range(0, num, size)]
    return jax.tree.map(lambda *each: namespace(*each).concatenate(each)[:num], *parts)
