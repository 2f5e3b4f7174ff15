"""Working in float64 inside a call whose tables and results are float32.

Ordinary tables, such as GINC's, leave float32's range within a few tokens, and the fallback in log
space is far slower than float64 is. Long texts need the digits too. A traced call cannot do this,
since JAX's precision belongs to the whole program.
"""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from .._arguments.digits import has_digits
from .._execution.compiling import is_tracing
from .._interface.steps import Want
from .._numerics.backend import runs_in_turn
from .._numerics.logspace import float_dtype
from .._numerics.sums import RunningSum
from .core import Core

_SHORT = 2**10
"""Up to this length, the rounding of float32 tables moves a posterior by 3e-5 at most."""


def can_widen(core: Core) -> bool:
    """Whether a call on known input can work in float64, where JAX is set to float32."""
    return (
        float_dtype() == np.float32
        and jax.default_backend() in ("cpu", "gpu")
        and core.execution.mesh is None
        and all(process.allows_float64() for process in core.processes)
    )


def starts_narrow(core: Core, want: Want, length: int) -> bool:
    """Whether float32 is tried first all the same. Most GPUs are far slower in float64."""
    if length > _SHORT or want == "states":  # A stream may go on for any length.
        return False
    return not runs_in_turn() or all(x.suits_float32(want) for x in core.solvers(length))


def may_drift(core: Core, *inputs: Any) -> bool:
    """Whether a long sequence would be read with tables that were rounded to float32."""
    return float_dtype() == np.float32 and (
        is_tracing(core, inputs) or not (can_widen(core) and has_digits(core.parts))
    )


def widened(tree: Any) -> Any:
    """Inside the program: float64 in place of float32."""

    def one(leaf: Any) -> Any:
        is_narrow = isinstance(leaf, jax.Array) and leaf.dtype == jnp.float32
        return leaf.astype(jnp.float64) if is_narrow else leaf

    return jax.tree.map(one, tree)


def narrowed(tree: Any) -> Any:
    """The way back. A long sum keeps its digits in its second float."""

    def one(node: Any) -> Any:
        if isinstance(node, RunningSum):
            return node.in_float32()
        narrow = {"float64": jnp.float32, "int64": jnp.int32}.get(node.dtype.name)
        return node if narrow is None else node.astype(narrow)

    return jax.tree.map(one, tree, is_leaf=lambda node: isinstance(node, RunningSum))
