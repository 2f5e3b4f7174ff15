"""Compiling for as many shapes as a long-lived process meets."""

import contextlib
import functools
import threading
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any, ParamSpec, TypeVar

import equinox as eqx
import jax

from .._forking import require_threads
from .._numerics.arrays import is_traced

P = ParamSpec("P")
T = TypeVar("T")

_MOST_MAPPINGS = 48_000
"""Linux allows a process 65,530 by default. A compiled CPU program keeps about 200."""

_PAUSE = 1.0
"""The seconds between counts, which take up to 30 ms. So long adds only some thousand mappings."""

_has_compiled, _counted_at = threading.Event(), 0.0


def is_tracing(*inputs: Any) -> bool:
    """Whether the caller is being traced, even if it has closed over all these inputs."""
    # Inside `jit`, even an operation on a constant gives a tracer.
    return is_traced((inputs, jax.device_put(0)))


def compiled(function: Callable[P, T]) -> Callable[P, T]:
    """`eqx.filter_jit`, which drops JAX's programs before they are too many for the process.

    JAX would keep them all, and the one too many ends in a segmentation fault.
    """

    @eqx.filter_jit
    @functools.wraps(function)
    def traced(*args: P.args, **kwargs: P.kwargs) -> T:
        # This body runs only while JAX traces. So the mappings are counted only after a new
        # program, and not on every call.
        _has_compiled.set()
        return function(*args, **kwargs)

    @functools.wraps(function)
    def call(*args: P.args, **kwargs: P.kwargs) -> T:
        require_threads()
        if _has_compiled.is_set():
            _make_room()
        return traced(*args, **kwargs)

    return call


def _make_room() -> None:
    global _counted_at
    if time.monotonic() - _counted_at < _PAUSE:
        return
    _has_compiled.clear()
    _counted_at = time.monotonic()
    with contextlib.suppress(OSError):  # Other systems have neither the file nor the limit.
        if Path("/proc/self/maps").read_bytes().count(b"\n") > _MOST_MAPPINGS:
            jax.clear_caches()
