"""From what a user passes as inputs, observations and a mask to checked `Steps`."""

from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from .._arguments.series import as_numbers, finite_steps, is_outcome, require_one_order
from .._arguments.tables import Table, is_traced, namespace
from .._execution.compiling import compiled
from .._interface.laws import AbstractLaw, Categorical, Moments
from .._interface.process import AbstractProcess, require_same_layout
from .._interface.steps import Steps
from .._text.tokens import locate


def as_steps(processes: Sequence[AbstractProcess], x: Any, y: Any, mask: Any) -> Steps:
    if y is None:
        raise TypeError("Give the inputs x and then the observations y. With no inputs, x is None.")
    require_one_order(x=x, y=y, mask=mask)
    x, y = None if x is None else as_numbers(x, "x"), as_numbers(y, "y")
    if not y.ndim or (x is not None and x.shape[: y.ndim] != y.shape):
        raise ValueError(
            f"y must be [..., time] and x [..., time, ...] or None, but they have the shapes "
            f"{y.shape} and {np.shape(x)}. Repeat x for each sequence that shares it. For one step "
            "of a stream, use advance."
        )
    if x is not None and not jnp.issubdtype(x.dtype, jnp.floating):
        if not is_traced(x) and np.abs(x).max(initial=0) >= 2**31:
            raise ValueError("x holds a whole number past int32. Pass it as a float.")
        # One dtype in both precisions. The check above is needed because the cast would wrap.
        x = x.astype(np.int32)
    steps = Steps(*finite_steps(x, y, mask))
    # The first step that counts, on which each process is tried.
    known = not is_traced(steps) and bool(steps.mask.any())
    first = np.unravel_index(np.argmax(steps.mask), y.shape) if known else None
    laws = [_law_of(process, _step_at(steps, first).x) for process in processes]
    if len(kinds := set(map(_kind, laws))) > 1:
        raise ValueError(
            f"The parts of a mixture must predict the same kind of thing, but they predict "
            f"{' and '.join(sorted(kinds))}."
        )
    if isinstance(laws[0], Categorical):
        steps = steps._replace(y=_as_outcomes(steps.y, laws[0].log_probs.shape[-1]))
    for process in processes:
        if not is_traced(steps):
            process.check_steps(steps)
        totals = _tried(process.sized_for(1), _step_at(steps, first))
        if known and totals is not None and not is_traced(totals):
            _require_sums_of_one(np.asarray(totals), process)
    return steps


def _require_sums_of_one(totals: np.ndarray, process: AbstractProcess) -> None:
    # A task may have no law for an input, and then rules it out.
    if (bad := (np.abs(totals - 1) > 1e-3) & (totals != 0)).any():
        raise ValueError(
            f"The probabilities from {type(process).__name__}.next_law sum to "
            f"{totals[bad][0]:.4g}, not 1. Categorical takes log-probabilities, with the outcomes "
            "on the last axis. If the law is of x and y together, set explains_inputs = True."
        )


def _step_at(steps: Steps, index: Any) -> Steps:
    """One step or, with no index, zeros of its shapes."""
    if index is None:
        return jax.tree.map(lambda x: np.zeros(x.shape[steps.y.ndim :], x.dtype), steps)
    return jax.tree.map(lambda x: np.asarray(x[index]), steps)


def _kind(law: AbstractLaw) -> str:
    if isinstance(law, Categorical):
        return f"one of {law.log_probs.shape[-1]} outcomes"
    return "a real number"


def _law_of(process: AbstractProcess, x: Any) -> AbstractLaw:
    """The shapes of the first law, once they are checked."""
    name, small = f"{type(process).__name__}.next_law", process.sized_for(1)
    try:
        law = jax.eval_shape(lambda x: small.next_law(small.initial_state(), x), x)
    except TypeError as error:  # JAX's own message would name only this lambda.
        error.add_note(
            "x is None. If this process has inputs, pass them as x."
            if x is None
            else f"{name} runs under jit, so hold its numbers in JAX arrays, not in lists, and "
            "branch with jnp.where."
        )
        raise
    if not isinstance(law, AbstractLaw):
        raise TypeError(f"{name} must return a law, such as lt.extend.Categorical or Normal.")
    shape = jax.tree.leaves(law)[0].shape
    if isinstance(law, Categorical):
        leading = shape[:-1]
    else:  # A user's law may have more axes.
        leading = shape if isinstance(law, Moments) else shape[:1]
    if leading != (process.num_tasks,):
        raise ValueError(
            f"{name} must give one law for each of the {process.num_tasks} tasks, but gave the "
            f"shape {shape} for one input of shape {np.shape(x)}."
        )
    return law


@compiled
def _tried(process: AbstractProcess, step: Steps) -> Float[Array, " task"] | None:
    """What each task's first law sums to, if that must be 1. Tracing it checks the state."""
    before = jax.eval_shape(lambda: process.initial_state())
    after = jax.eval_shape(lambda: process.after_step(process.initial_state(), step))
    require_same_layout(before, after, f"{type(process).__name__}.after_step")
    law = process.next_law(process.initial_state(), step.x)
    if isinstance(law, Categorical) and not process.explains_inputs:
        return jnp.sum(law.probs, axis=-1)
    return None


def _as_outcomes(y: Table, size: int) -> Table:
    """int32 ids. A traced one that is no outcome becomes -1, to which no law gives any mass."""
    xp = namespace(y)
    bad = ~is_outcome(y, size)
    if xp is np and bad.any():
        raise ValueError(
            f"y is {y[bad][0]:g} at {locate(np.argwhere(bad)[0])}, but the outcomes are the whole "
            f"numbers from 0 to {size - 1}. To leave a step out, pass mask=."
        )
    return xp.where(bad, -1, y).astype(np.int32)
