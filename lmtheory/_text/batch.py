"""Between the user's shapes and the kernels': any batch axes outside, `[batch, time]` inside.

Known tokens are padded to one of a few lengths and numbers of rows, and the results are trimmed on
the host, so that input of every shape shares a handful of compiled programs.
"""

import math
from collections.abc import Callable, Iterator
from typing import Any, TypeVar

import jax
import numpy as np
from jaxtyping import Int

from .._arguments.precision import MOST_TOKENS, warn_of_tokens
from .._arguments.tables import is_traced
from .._execution.rows import filled, row_bucket, trimmed
from .tokens import PAD, Ragged, Tokens, lengths, longest, pad_to, stack

T = TypeVar("T")

_FREE_TOKENS = 2**15
"""Padding that is cheaper to read than another program is to compile and call."""


def bucket(length: int) -> int:
    """16, 32, 64 or 128, and beyond that a size at most a quarter too long."""
    octave = 1 << max(4, (length - 1).bit_length())
    # A length is over half its octave, so an eighth of the octave is under a quarter of it.
    step = octave if octave <= 128 else octave // 8
    return max(1, -(-length // step)) * step


class Batch:
    """Tokens flattened and padded for a kernel, with the way back for its results."""

    def __init__(self, tokens: Tokens, *, exact_length: bool = False) -> None:
        self.shape: tuple[int, ...] = tokens.shape[:-1]
        self.length: int = tokens.shape[-1]
        size, traced = math.prod(self.shape), is_traced(tokens)
        padded = max(self.length, 1) if exact_length or traced else bucket(self.length)
        self.tokens: Any = pad_to(tokens, padded).reshape(size, padded)
        # An empty batch runs as one empty text, which is trimmed away, so no kernel meets it.
        if not size:
            self.tokens = np.full((1, padded), PAD, np.int32)
        elif not traced and size < row_bucket(size):
            self.tokens = np.asarray(self.tokens)[filled(np.arange(size))]

    @staticmethod
    def beside(values: Any, tokens: Any) -> Any:
        """One value for each text of the flat batch, with as many rows as its padded `tokens`."""
        if len(values) == len(tokens):
            return values
        return values[filled(np.arange(len(values)))] if len(values) else np.zeros(1, values.dtype)

    def per_sequence(self, results: T) -> T:
        """From `[batch, ...]` to `[*shape, ...]`."""
        return jax.tree.map(lambda leaf: trimmed(leaf, self.shape, leaf.shape[1:]), results)

    def per_position(self, results: T) -> T:
        """From `[batch, padded time + 1, ...]` to `[*shape, time + 1, ...]`."""
        rows = self.length + 1
        return jax.tree.map(lambda x: trimmed(x, self.shape, (rows, *x.shape[2:])), results)


def by_length(
    texts: Tokens | Ragged, *, exact_length: bool = False
) -> tuple[list[Int[np.ndarray, " _"]], Iterator[Any]]:
    """Groups of rows of the flat batch and the padded tokens of each, where no rows are wanted.

    Texts of like length go together, so that a long one does not make all the others as costly.
    """
    shape = texts.shape[:-1]
    groups = [np.arange(math.prod(shape))]
    if not is_traced(texts) and math.prod(texts.shape) > _FREE_TOKENS:
        groups = _grouped(np.ravel(texts.lengths if isinstance(texts, Ragged) else lengths(texts)))

    def tokens_of(rows: Int[np.ndarray, " row"]) -> Any:
        if isinstance(texts, Ragged):
            tokens = stack([texts[row,] for row in rows.tolist()])
        elif len(groups) > 1:
            tokens = texts.reshape(-1, texts.shape[-1])[rows]
            tokens = tokens[:, : lengths(tokens).max()]
        else:
            tokens = texts
        return Batch(tokens, exact_length=exact_length).tokens

    return groups, map(tokens_of, groups)


def warn_of_length(texts: Tokens | Ragged, may_drift: Callable[[], bool] = lambda: True) -> None:
    """Warn if a text is too long for the precision. Known padding does not count."""
    if texts.shape[-1] > MOST_TOKENS:
        warn_of_tokens(longest(texts), may_drift)


def _grouped(sizes: Int[np.ndarray, " row"]) -> list[Int[np.ndarray, " _"]]:
    """The longest texts first, as many together as leave about half of the group real tokens."""
    if len(sizes) * int(sizes.max()) <= 2 * int(sizes.sum(dtype=np.int64)) + _FREE_TOKENS:
        return [np.arange(len(sizes))]
    order, groups = np.argsort(-sizes, kind="stable"), []
    while len(order):
        left = sizes[order].astype(np.int64)
        # Where a text is far shorter than the longest, it is better off with the next group.
        waste = np.cumsum(np.where(2 * left < left[0], left[0] - left, 0))
        taken = int(np.searchsorted(waste, _FREE_TOKENS // 2, side="right"))
        groups.append(np.sort(order[:taken]))
        order = order[taken:]
    return groups
