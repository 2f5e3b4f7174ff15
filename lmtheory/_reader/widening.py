"""Working in float64 inside a call whose tables and results are float32.

Ordinary tables, such as GINC's, leave float32's range within a few tokens, and the fallback in log
space is far slower than float64 is. Long texts need the digits too. A traced call cannot do this,
since JAX's precision belongs to the whole program.
"""

from collections.abc import Iterable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Int

from .._arguments.digits import has_digits, restored
from .._arguments.precision import warn_of_tokens
from .._execution.compiling import is_tracing
from .._interface.process import AbstractProcess
from .._interface.steps import Want
from .._numerics.arrays import is_traced
from .._numerics.backend import runs_in_turn
from .._numerics.logspace import float_dtype
from .._numerics.sums import RunningSum
from .core import Core

SHORT = 2**10
"""Up to this length, the rounding of float32 tables moves a posterior by 3e-5 at most."""


def allow_float64(processes: Iterable[AbstractProcess]) -> bool:
    return jax.default_backend() in ("cpu", "gpu") and all(x.allows_float64() for x in processes)


def works_in_float64(processes: Iterable[AbstractProcess]) -> bool:
    """Whether a long search on the host, such as a fit, should run under `with_x64(True)`."""
    return float_dtype() == np.float64 or allow_float64(processes)


def with_all_digits(tree: Any) -> Any:
    """Its tables in the precision that is in force, as they were before any rounding to float32."""
    return widened(restored(tree)) if float_dtype() == np.float64 else tree


def can_widen(core: Core) -> bool:
    """Whether a call on known input can work in float64, where JAX or a table is in float32."""
    leaves = jax.tree.leaves(core)
    is_narrow = float_dtype() == np.float32 or any(map(_is_narrow, leaves))
    return is_narrow and core.execution.mesh is None and allow_float64(core.processes)


def starts_narrow(core: Core, want: Want, length: int) -> bool:
    """Whether float32 is tried first all the same. Most GPUs are far slower in float64."""
    # A stream may go on for any length.
    if float_dtype() == np.float64 or length > SHORT or want == "states":
        return False
    # On a CPU, float32 is tried only if it is faster for every block and seldom fails the guard.
    return not runs_in_turn() or all(x.suits_float32(want) for x in core.solvers(length))


def may_drift(core: Core, *inputs: Any) -> bool:
    """Whether a long sequence would be read with tables that were rounded to float32."""
    return float_dtype() == np.float32 and (
        is_tracing(core, inputs) or not (can_widen(core) and has_digits(core.parts))
    )


def warn_of_stream(core: Core, length: Int[Array, " *batch"]) -> None:
    """A stream that has been through `jit` holds rounded tables, and only now a known length."""
    if float_dtype() == np.float32 and not is_traced(length):
        warn_of_tokens(int(np.asarray(length).max(initial=0)), lambda: may_drift(core))


def _is_narrow(leaf: Any) -> bool:
    return isinstance(leaf, jax.Array) and leaf.dtype == jnp.float32


def widened(tree: Any) -> Any:
    """Inside the program: float64 in place of float32."""
    return jax.tree.map(lambda x: x.astype(jnp.float64) if _is_narrow(x) else x, tree)


def narrowed(tree: Any) -> Any:
    """The way back. A long sum keeps its digits in its second float."""

    def one(node: Any) -> Any:
        if isinstance(node, RunningSum):
            return node.in_float32()
        narrow = {"float64": jnp.float32, "int64": jnp.int32}.get(node.dtype.name)
        return node if narrow is None else node.astype(narrow)

    return jax.tree.map(one, tree, is_leaf=lambda node: isinstance(node, RunningSum))
