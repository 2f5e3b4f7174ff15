"""Compiling for as many shapes as a long-lived process meets."""

import contextlib
import functools
import threading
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

_TUNED = {"xla_backend_optimization_level": 2, "xla_llvm_disable_expensive_passes": False}

_has_compiled, _tunes_only_hot = threading.Event(), threading.Event()


def is_tracing(*inputs: Any) -> bool:
    """Whether the caller is being traced, even if it has closed over all these inputs."""
    return is_traced((inputs, jax.device_put(0)))


def tune_only_hot_programs() -> None:
    """For a process of ours on a CPU, which compiles hundreds of programs and runs most just once.

    Untuned machine code is made several times sooner, and runs several times slower.
    """
    jax.config.update("jax_disable_most_optimizations", True)
    _tunes_only_hot.set()


def compiled(function: Callable[P, T], is_hot: bool = False) -> Callable[P, T]:
    """`eqx.filter_jit`, which drops JAX's programs before they are too many for the process.

    JAX would keep them all, and the one too many ends in a segmentation fault. A program `is_hot`
    if it runs long enough to repay its tuning in any process.
    """

    @functools.wraps(function)
    def traced(*args: P.args, **kwargs: P.kwargs) -> T:
        _has_compiled.set()
        return function(*args, **kwargs)

    usual, tuned = eqx.filter_jit(traced), eqx.filter_jit(compiler_options=_TUNED)(traced)

    @functools.wraps(function)
    def call(*args: P.args, **kwargs: P.kwargs) -> T:
        require_threads()
        if _has_compiled.is_set():
            _has_compiled.clear()
            with contextlib.suppress(OSError):  # Other systems have neither the file nor the limit.
                if Path("/proc/self/maps").read_bytes().count(b"\n") > _MOST_MAPPINGS:
                    jax.clear_caches()
        # JAX takes options only for an outermost program.
        is_tuned = is_hot and _tunes_only_hot.is_set() and not is_tracing(args, kwargs)
        return (tuned if is_tuned else usual)(*args, **kwargs)

    return call


def hot(function: Callable[P, T]) -> Callable[P, T]:
    return compiled(function, is_hot=True)
