"""The one fallback: the rows that a fast route could not vouch for are read again by a slow one."""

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


def piece_size(rows: int) -> int:
    """How many rows are read again together. One size for a batch means one more program."""
    return max(-(-rows // 32), 8)


def in_program(
    ok: Bool[Array, " batch"], fast: T, slow: Callable[[Any], T], rows: Any, size: int
) -> T:
    """Under a trace: `fast`, with `slow` run on the rows that are not `ok`, `size` at a time."""
    if size >= len(ok):
        return unless_unsafe(ok, fast, lambda: slow(rows))

    def again(_: T, ids: Int[Array, " some"]) -> T:
        return slow(jax.tree.map(lambda x: take(jnp.asarray(x), ids), rows))

    return unless_unsafe(ok, fast, lambda: on_chosen(again, fast, ~ok, size))


def on_host(ok: Bool[np.ndarray, " batch"], fast: T, slow: Callable[[Any], T], rows: Any) -> T:
    """The same for known rows, so that the slow route is compiled only if some row needs it."""
    bad, size = np.flatnonzero(~ok), piece_size(len(ok))
    if 4 * max(len(bad), size) > len(ok):  # Pieces would save little, and keep to one core.
        return slow(rows)
    rows, whole = jax.device_get(rows), jax.tree.map(np.array, fast)
    for start in range(0, len(bad), size):
        ids = np.resize(bad[start : start + size], size)
        piece = slow(jax.tree.map(lambda x, ids=ids: x[ids], rows))
        for into, leaf in zip(*map(jax.tree.leaves, (whole, piece)), strict=True):
            into[ids] = leaf
    return jax.device_put(whole)
