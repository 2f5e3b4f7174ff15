"""Evaluating many texts from the host: a few at a time, and in few shapes."""

from collections.abc import Callable
from typing import Any, TypeVar

import jax
import numpy as np
from jaxtyping import Int

from .._arguments.limits import check_size
from .._arguments.tables import TableLike, namespace
from .._text.batch import Batch
from .._text.tokens import as_tokens

T = TypeVar("T")


def in_parts(function: Callable[[Int[np.ndarray, " part"]], T], num: int, most: int) -> T:
    """`function(arange(num))`, for one that treats each index alone, from at most `most` at a time.

    The parts have one size, so that what they run compiles once. The last repeats its last index.
    """
    most = max(most, 1)
    if num <= most:
        return function(np.arange(num))
    # The fewest parts that will do, and then the least size that covers `num` with so many.
    size = -(-num // -(-num // most))
    parts = [function(np.arange(i, i + size).clip(max=num - 1)) for i in range(0, num, size)]
    return jax.tree.map(lambda *each: namespace(*each).concatenate(each)[:num], *parts)


def by_position(kernel: Callable[[Any, Any], T], predictor: Any, tokens: TableLike) -> T:
    """`kernel(predictor, [batch, time])`, with a row for each prefix, on ids of any shape."""
    ids = as_tokens(tokens, predictor.vocab_size)
    shape = (*ids.shape[:-1], ids.shape[-1] + 1, predictor.vocab_size)
    check_size(shape, "The result", "Pass fewer sequences at a time.")
    batch = Batch(ids)
    return batch.per_position(kernel(predictor, batch.tokens))
