"""Batches of any shape as one of a few numbers of rows, since each number is compiled anew.

Known arrays are filled up and trimmed on the host, where that compiles nothing.
"""

import math
from collections.abc import Sequence
from types import ModuleType
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Int

from .._arguments.tables import is_traced, on_device

T = TypeVar("T")


def row_bucket(size: int) -> int:
    """1, 2, 4 or 8; up to 64, at most half too many; and beyond that at most a quarter."""
    octave = 1 << max(size - 1, 0).bit_length()
    step = octave if octave <= 8 else octave // 4 if octave <= 64 else octave // 8
    return max(1, -(-size // step)) * step


def filled(indices: Int[np.ndarray, " row"]) -> Int[np.ndarray, " bucket"]:
    """The indices, and then the first ones again. Real rows cost what they should and are valid."""
    return np.resize(indices, row_bucket(len(indices)))


def stays_on_devices(tree: Any) -> bool:
    """Whether some array is traced, or is split over devices that the host may not all see."""
    return is_traced(tree) or any(
        isinstance(leaf, jax.Array) and not leaf.is_fully_replicated
        for leaf in jax.tree.leaves(tree)
    )


def rows_of(tree: T, shape: tuple[int, ...], indices: Int[np.ndarray, " row"]) -> T:
    """Some rows of arrays whose batch axes have this `shape`, by their places in C order."""

    def pick(leaf: Any) -> Any:
        flat = _home(leaf).asarray(leaf).reshape(math.prod(shape), *leaf.shape[len(shape) :])
        return flat[indices]

    return jax.tree.map(pick, tree)


def trimmed(leaf: jax.Array, shape: tuple[int, ...], tail: tuple[int, ...]) -> jax.Array:
    """The corner of `[row, ...]` that has the shape `[*shape, *tail]`."""
    if leaf.shape == shape + tail:
        return leaf
    corner = tuple(slice(size) for size in (math.prod(shape), *tail))
    part = _home(leaf).asarray(leaf)[corner].reshape(shape + tail)
    # Where only whole rows are dropped, a CPU then needs no copy.
    return jax.device_put(part, may_alias=True) if isinstance(part, np.ndarray) else part


def joined(
    parts: Sequence[T], groups: Sequence[Int[np.ndarray, " _"]], shape: tuple[int, ...]
) -> T:
    """The results for groups of rows, perhaps filled up, in their places in `[*shape, ...]`."""
    if len(parts) == 1:
        return jax.tree.map(lambda leaf: trimmed(leaf, shape, leaf.shape[1:]), parts[0])
    places = np.argsort(np.concatenate(groups))

    def join(*leaves: jax.Array) -> jax.Array:
        xp = _home(leaves)
        pieces = [xp.asarray(x)[: len(rows)] for x, rows in zip(leaves, groups, strict=True)]
        return on_device(xp.concatenate(pieces)[places].reshape(shape + leaves[0].shape[1:]))

    return jax.tree.map(join, *parts)


def on_rows(function: Any, batch: Any, shape: tuple[int, ...]) -> Any:
    """`function(batch)`, for one that treats each row alone and takes any batch axes."""
    size = math.prod(shape)
    if not size or shape in ((), (row_bucket(size),)) or stays_on_devices(batch):
        return function(batch)
    rows = np.arange(size)
    return joined([function(rows_of(batch, shape, filled(rows)))], [rows], shape)


def on_flat(function: Any, batch: Any, shape: tuple[int, ...]) -> Any:
    """The same for a function that takes exactly one batch axis, with at least one row."""
    size = math.prod(shape)
    flat = jax.tree.map(lambda x: x.reshape(size, *x.shape[len(shape) :]), batch)
    if not size:
        # One row of zeros gives the result's other axes, and `trimmed` then drops it.
        flat = jax.tree.map(lambda x: np.zeros((1, *x.shape[1:]), x.dtype), flat)
    elif not is_traced(batch) and size < row_bucket(size):
        flat = rows_of(flat, (size,), filled(np.arange(size)))
    return jax.tree.map(lambda leaf: trimmed(leaf, shape, leaf.shape[1:]), function(flat))


def _home(tree: Any) -> ModuleType:
    return jnp if stays_on_devices(tree) else np
