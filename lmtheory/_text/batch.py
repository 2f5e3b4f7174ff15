"""Between the user's shapes and the kernels': any batch axes outside, `[batch, time]` inside.

Known tokens are padded to one of a few lengths, and the results are trimmed on the host, so that
input of every length shares a handful of compiled programs.
"""

import math
from typing import Any, TypeVar

import jax
import numpy as np

from .._numerics.tables import is_traced, namespace, on_device
from .tokens import PAD, Tokens, pad_to

T = TypeVar("T")


def bucket(length: int) -> int:
    """16, 32, 64 or 128, and beyond that a size at most a quarter too long."""
    octave = 1 << max(4, (length - 1).bit_length())
    step = octave if octave <= 128 else octave // 8
    return max(1, -(-length // step)) * step


class Batch:
    """Tokens flattened and padded for a kernel, with the way back for its results."""

    def __init__(self, tokens: Tokens, *, exact_length: bool = False) -> None:
        self.shape: tuple[int, ...] = tokens.shape[:-1]
        self.length: int = tokens.shape[-1]
        self._size = math.prod(self.shape)
        padded = max(self.length, 1) if exact_length or is_traced(tokens) else bucket(self.length)
        flat = pad_to(tokens, padded).reshape(self._size, padded)
        self.tokens: Any = flat if self._size else np.full((1, padded), PAD, np.int32)

    def per_sequence(self, results: T) -> T:
        """From `[batch, ...]` to `[*shape, ...]`."""
        return jax.tree.map(lambda leaf: self._restore(leaf, leaf.shape[1:]), results)

    def per_position(self, results: T) -> T:
        """From `[batch, padded time + 1, ...]` to `[*shape, time + 1, ...]`."""
        rows = self.length + 1
        return jax.tree.map(lambda leaf: self._restore(leaf, (rows, *leaf.shape[2:])), results)

    def _restore(self, leaf: jax.Array, tail: tuple[int, ...]) -> jax.Array:
        if leaf.shape == self.shape + tail:
            return leaf
        window = tuple(slice(size) for size in (self._size, *tail))
        return on_device(namespace(leaf).asarray(leaf)[window].reshape(self.shape + tail))
