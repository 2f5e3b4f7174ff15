"""From what a user passes as inputs, observations and a mask to checked `Steps`."""

from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from .._arguments.series import as_numbers, finite_steps, require_one_order
from .._arguments.tables import Table, is_traced, namespace
from .._interface.laws import AbstractLaw, Categorical, Moments
from .._interface.process import AbstractProcess
from .._interface.steps import Steps
from .._text.tokens import locate


def as_steps(processes: Sequence[AbstractProcess], x: Any, y: Any, mask: Any) -> Steps:
    require_one_order(x=x, y=y, mask=mask)
    x, y = None if x is None else as_numbers(x, "x"), as_numbers(y, "y")
    if not y.ndim or (x is not None and x.shape[: y.ndim] != y.shape):
        raise ValueError(
            f"y must be [..., time] and x [..., time, ...] or None, but they have the shapes "
            f"{y.shape} and {np.shape(x)}. For one step of a stream, use advance."
        )
    if x is not None and not jnp.issubdtype(x.dtype, jnp.floating):
        if not is_traced(x) and np.abs(x).max(initial=0) >= 2**31:
            raise ValueError("x holds a whole number past int32. Pass it as a float.")
        x = x.astype(np.int32)
    steps = Steps(*finite_steps(x, y, mask))
    process = processes[0].sized_for(1)
    one = None if steps.x is None else jax.ShapeDtypeStruct(steps.x.shape[y.ndim :], steps.x.dtype)
    law = jax.eval_shape(lambda x: process.next_law(process.initial_state(), x), one)
    _check_law(law, process, one)
    if isinstance(law, Categorical):
        steps = steps._replace(y=_as_outcomes(steps.y, law.log_probs.shape[-1]))
    for process in processes if not is_traced(steps) else ():
        process.check_steps(steps)
    return steps


def _check_law(law: Any, process: AbstractProcess, x: Any) -> None:
    name = f"{type(process).__name__}.next_law"
    if not isinstance(law, AbstractLaw):
        raise TypeError(f"{name} must return a law, such as lt.extend.Categorical or Normal.")
    shape = jax.tree.leaves(law)[0].shape
    leading = (
        shape[:-1]
        if isinstance(law, Categorical)
        else shape[: None if isinstance(law, Moments) else 1]
    )
    if leading != (process.num_tasks,):
        raise ValueError(
            f"{name} must give one law for each of the {process.num_tasks} tasks, but gave the "
            f"shape {shape} for one input of shape {np.shape(x)}."
        )


def _as_outcomes(y: Table, size: int) -> Table:
    """int32 ids. A traced one that is no outcome becomes -1, to which no law gives any mass."""
    xp = namespace(y)
    bad = ~((y >= 0) & (y < size) & (y == xp.floor(y)))
    if xp is np and bad.any():
        raise ValueError(
            f"y is {y[bad][0]:g} at {locate(np.argwhere(bad)[0])}, but the outcomes are the whole "
            f"numbers from 0 to {size - 1}. To leave a step out, pass mask=."
        )
    return xp.where(bad, -1, y).astype(np.int32)
