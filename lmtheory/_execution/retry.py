"""The one fallback: the rows that a fast route could not vouch for are read again by a slow one.

The failed rows are gathered into small pieces, so that one bad text does not slow a whole batch.
If over a quarter of a known batch fails, all of it is read again.
"""

from collections.abc import Callable
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Int

from .._numerics.arrays import take
from .._numerics.logspace import unless_unsafe
from .._numerics.loops import on_chosen

T = TypeVar("T")

_BUSY_STEP = 2**15
"""The operations from which a step of a loop is more than its overhead."""
_FEW_PIECES = 4


def piece_size(rows: int, operations: int) -> int:
    """How many rows of a batch are read again together, if a step of one takes so many operations.

    A piece should keep a loop busy. One size for a batch means one more program.
    """
    # A batch is cut into at most 32 pieces.
    return max(-(-rows // 32), _BUSY_STEP // max(operations, 1), 1)


def in_program(
    ok: Bool[Array, " batch"], fast: T, slow: Callable[[Any], T], rows: Any, size: int
) -> T:
    """Under a trace: `fast`, with `slow` run on the rows that are not `ok`, `size` at a time."""
    if size >= len(ok):
        return unless_unsafe(ok, fast, lambda: slow(rows))

    def again(_: T, ids: Int[Array, " some"]) -> T:
        return slow(jax.tree.map(lambda x: take(jnp.asarray(x), ids), rows))

    return unless_unsafe(ok, fast, lambda: on_chosen(again, fast, ~ok, size))


def on_host(
    ok: Bool[np.ndarray, " batch"], fast: T, slow: Callable[[Any], T], rows: Any, operations: int
) -> T:
    """The same for known rows, so that the slow route is compiled only if some row needs it."""
    # The slow route takes many more operations than the fast one, so fewer rows keep it busy.
    bad, size = np.flatnonzero(~ok), min(piece_size(1, operations), 8)
    # Each piece is a call from the host, so many failures take larger pieces.
    if len(bad) > _FEW_PIECES * size:
        size = max(size, piece_size(len(ok), _BUSY_STEP))
    if 4 * max(len(bad), size) > len(ok):  # Pieces would save little, and keep to one core.
        return slow(rows)
    rows, whole = jax.device_get(rows), jax.tree.map(np.array, fast)
    for start in range(0, len(bad), size):
        # The last piece repeats its rows, so that it needs no program of another shape.
        ids = np.resize(bad[start : start + size], size)
        piece = slow(jax.tree.map(lambda x, ids=ids: x[ids], rows))
        for into, leaf in zip(*map(jax.tree.leaves, (whole, piece)), strict=True):
            into[ids] = leaf
    return jax.device_put(whole)
