"""Using every core of a CPU, where XLA would run a loop of small operations on one."""

import math
import os
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any, TypeVar

import jax
import numpy as np

T = TypeVar("T")

_LEAST_EFFORT = 2**23
"""The operations, a few milliseconds' worth, from which a part repays its thread."""
_LEAST_ROWS = 8
_MOST_PARTS = 8
_ALIGNMENT = 64
"""XLA takes over a host array without a copy only if it starts at a multiple of this."""


def cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def count_parts(rows: int, effort: int) -> int:
    """Into how many equal parts to cut rows that take so many operations in all."""
    if effort < 2 * _LEAST_EFFORT or jax.default_backend() != "cpu":
        return 1
    most = min(cores(), _MOST_PARTS, rows // _LEAST_ROWS, effort // _LEAST_EFFORT)
    return max((parts for parts in range(1, most + 1) if rows % parts == 0), default=1)


def in_parts(function: Callable[[Any], T], rows: Any, parts: int) -> T:
    """`function(rows)` for known arrays and a compiled function that treats each row alone.

    The programs that one thread starts run in turn, so each part gets a thread.
    """
    if parts == 1:
        return function(rows)
    rows, x64 = jax.device_get(rows), jax.config.read("jax_enable_x64")
    size = len(jax.tree.leaves(rows)[0]) // parts

    def run(index: int) -> T:
        with jax.enable_x64(x64):  # A new thread is outside the caller's `with`.
            return function(jax.tree.map(lambda x: x[index * size : (index + 1) * size], rows))

    def copy(index: int) -> None:
        for into, leaf in zip(*map(jax.tree.leaves, (whole, results[index])), strict=True):
            into[index * size : (index + 1) * size] = leaf

    with ThreadPoolExecutor(parts) as pool:
        results = list(pool.map(run, range(parts)))
        whole = jax.tree.map(lambda x: _empty((parts * size, *x.shape[1:]), x.dtype), results[0])
        list(pool.map(copy, range(parts)))
    return jax.device_put(whole, may_alias=True)


def _empty(shape: tuple[int, ...], dtype: np.dtype) -> np.ndarray:
    size = math.prod(shape) * dtype.itemsize
    raw = np.empty(size + _ALIGNMENT, np.uint8)
    return raw[-raw.ctypes.data % _ALIGNMENT :][:size].view(dtype).reshape(shape)
