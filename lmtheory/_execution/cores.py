"""Using every core of a CPU, where XLA would run a loop of small operations on one.

A known batch is cut into equal parts, and each gets a thread and a share of the memory budget.
"""

import math
import os
import threading
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any, TypeVar

import jax
import numpy as np

from .._numerics.logspace import float_dtype, with_x64

T = TypeVar("T")

_LEAST_EFFORT = 2**23
"""The operations, a few milliseconds' worth, from which a part repays its thread."""
_LEAST_ROWS = 8
_MOST_PARTS = 8
_PIECE = 2**19
"""The numbers in a result that the allocator still recycles. Fresh pages cost more than a copy."""
_ALIGNMENT = 64
"""XLA takes over a host array without a copy only if it starts at a multiple of this."""


def cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def could_share(rows: int) -> bool:
    return rows >= 2 * _LEAST_ROWS and jax.default_backend() == "cpu"


def count_threads(effort: int) -> int:
    """How many repay their cost on work of so many operations."""
    is_cpu = jax.default_backend() == "cpu"
    return max(min(cores(), _MOST_PARTS, effort // _LEAST_EFFORT), 1) if is_cpu else 1


def count_parts(rows: int, effort: int) -> int:
    """Into how many equal parts to cut rows that take so many operations in all."""
    most = min(count_threads(effort), rows // _LEAST_ROWS)
    # Equal parts have one shape, and so share one compiled program.
    return max((parts for parts in range(1, most + 1) if rows % parts == 0), default=1)


def in_threads(function: Callable[[int], T], jobs: range, most: int | None = None) -> list[T]:
    """The function of each job, in the caller's precision.

    The programs that one thread starts run in turn, so each job gets a thread, up to `most`.
    """
    if len(jobs) == 1:
        return [function(jobs[0])]
    x64 = float_dtype() == np.float64

    def run(job: int) -> T:
        with with_x64(x64):  # A new thread is outside the caller's `with`.
            return function(job)

    with ThreadPoolExecutor(most or len(jobs)) as pool:
        return list(pool.map(run, jobs))


def _count_pieces(rows: int, parts: int, size: int) -> int:
    """Into how many calls the parts are cut, for a result of so many numbers."""
    pieces = parts
    while size > _PIECE * pieces and rows % (2 * pieces) == 0:
        if rows < 2 * pieces * _LEAST_ROWS:
            break
        pieces *= 2
    return pieces


def in_parts(function: Callable[[Any], T], rows: Any, parts: int, result_size: int) -> T:
    """`function(rows)` for known arrays and a compiled function that treats each row alone."""
    if parts == 1:
        return function(rows)
    rows = jax.device_get(rows)
    total = len(jax.tree.leaves(rows)[0])
    pieces = _count_pieces(total, parts, result_size)
    size, whole, lock = total // pieces, [], threading.Lock()

    def run(start: int) -> None:
        result = function(jax.tree.map(lambda x: x[start : start + size], rows))
        # The result's shapes are known only when the first piece is done. After that, each thread
        # writes its own rows, and needs no lock.
        with lock:
            if not whole:
                whole.append(jax.tree.map(lambda x: _empty(pieces * size, x), result))
        for into, leaf in zip(*map(jax.tree.leaves, (whole, result)), strict=True):
            into[start : start + size] = leaf

    in_threads(run, range(0, pieces * size, size), parts)
    return jax.device_put(whole[0], may_alias=True)


def _empty(rows: int, like: jax.Array) -> np.ndarray:
    shape = rows, *like.shape[1:]
    size = math.prod(shape) * like.dtype.itemsize
    raw = np.empty(size + _ALIGNMENT, np.uint8)
    return raw[-raw.ctypes.data % _ALIGNMENT :][:size].view(like.dtype).reshape(shape)
