"""Holding the optional methods of a process to the law that its defining methods give."""

import contextlib
from typing import Any

import jax
import numpy as np

from .._arguments.limits import count, require
from .._interface.process import has_log_beliefs
from .._numerics.logspace import float_dtype
from ..extend import AbstractProcess, Categorical, Reader, Steps


def check_process(process: AbstractProcess, x: Any, y: Any, *, seed: int = 0) -> None:
    """Test that a process's optional methods keep its law, and name the result that they change.

    The sequences are read a step at a time, with the methods that define the law and no others.
    The reader must give the same with the process's own solver, sizes, tables and tiles, whole and
    as a stream, with some steps masked at random. Probabilities must sum to 1, and none may be NaN.
    It cannot know whether the law is the one that you meant, so test a few probabilities by hand
    too. For text, use `check_tasks`.

    Args:
        process: A small instance.
        x: Inputs `[batch, time, ...]`, or None.
        y: Observations `[batch, time]`, which the tasks should be able to explain.
        seed: Fixes the masks.

    Raises:
        AssertionError: If two ways to read them disagree.
    """
    require(process, AbstractProcess, "process")
    plain, own = Reader(_Plain(process)), Reader(process)  # pyright: ignore[reportCallIssue]
    x, y, mask, _ = own.as_steps(x, y)
    if y.ndim != 2 or y.shape[1] < 2:
        raise ValueError(f"y must be [batch, time], with two steps or more, but is {y.shape}.")
    _check_law(plain, process, (x, y, mask))
    holes = np.random.default_rng(count(seed, "seed")).random(y.shape) > 0.3
    for steps in (x, y, mask), (x, y, holes):
        for name, read in _READINGS.items():
            wanted = read(plain, steps)
            _agree(read(own, steps), wanted, f"choose_solver, sized_for or with_tables: {name}")
            tiled = own.with_execution(memory_budget=1)
            _agree(read(tiled, steps), wanted, f"subfamily or task_blocks: {name}")
        whole = plain.posterior(*steps, throw=False)
        _agree(_streamed(own, steps).posterior.probs, whole.probs, "The solver's states: a stream")
        if has_log_beliefs(process):
            filtered = plain.beliefs(*steps, throw=False)
            _sums_to_one(filtered.sum(axis=(-2, -1)), "exp(log_beliefs)")
            _agree(own.beliefs(*steps, throw=False), filtered, "choose_solver: beliefs")
            with contextlib.suppress(TypeError):  # It has no `hidden_moves`.
                smoothed = own.beliefs(*steps, smoothed=True, throw=False)
                _agree(smoothed[:, -1], filtered[:, -1], "hidden_moves: the last beliefs")


_READINGS = {
    "log_prob": lambda reader, steps: reader.log_prob(*steps),
    "predict": lambda reader, steps: reader.predict(*steps, throw=False),
    "posterior_trajectory": lambda x, steps: x.posterior_trajectory(*steps, throw=False).probs,
}


def _check_law(plain: Reader, process: AbstractProcess, steps: tuple) -> None:
    log_prob = plain.log_prob(*steps)
    if np.isnan(log_prob).any():
        raise AssertionError("The log-probability of a step is NaN under some task.")
    law = plain.predict(*steps, throw=False).law
    if isinstance(law, Categorical) and not process.explains_inputs:
        _sums_to_one(law.probs.sum(axis=-1), "The probabilities from next_law")
    if type(process).step_hits is AbstractProcess.step_hits:  # A law has no point masses.
        with contextlib.suppress(TypeError):  # `Moments` have no density.
            by_law = Reader(_ByLaw(process)).log_prob(*steps)  # pyright: ignore[reportCallIssue]
            _agree(log_prob, by_law, "step_log_probs, beside next_law: log_prob")


def _sums_to_one(totals: Any, what: str) -> None:
    totals = np.asarray(totals)[np.asarray(totals) > 0]  # Impossible rows have NaN.
    np.testing.assert_allclose(totals, 1, 1e-3, err_msg=f"{what} must sum to 1.")


# The reference: it forwards the methods that define the law, and none that only add speed.
class _Plain(AbstractProcess):
    process: AbstractProcess
    explains_inputs = True  # `_check_law` looks at the sums, after every step.

    @property
    def num_tasks(self) -> int:
        return self.process.num_tasks

    def initial_state(self) -> Any:
        return self.process.initial_state()

    def next_law(self, state: Any, x: Any) -> Any:
        return self.process.next_law(state, x)

    def after_step(self, state: Any, step: Steps) -> Any:
        return self.process.after_step(state, step)

    def step_log_probs(self, state: Any, step: Steps) -> Any:
        return self.process.step_log_probs(state, step)

    def step_hits(self, state: Any, step: Steps) -> Any:
        return self.process.step_hits(state, step)

    def log_beliefs(self, state: Any) -> Any:
        return self.process.log_beliefs(state)

    def with_tables(self) -> Any:
        return self


class _ByLaw(_Plain):
    step_log_probs = AbstractProcess.step_log_probs


def _streamed(reader: Reader, steps: tuple) -> Any:
    stream, half = reader.condition(), steps[1].shape[1] // 2
    for part in slice(half), slice(half, None):
        stream = stream.extend(*jax.tree.map(lambda x, part=part: x[:, part], steps), throw=False)
    return stream


def _agree(found: Any, wanted: Any, what: str) -> None:
    tolerance = 1e-9 if float_dtype() == np.float64 else 1e-4
    for ours, theirs in zip(*map(jax.tree.leaves, (found, wanted)), strict=True):
        message = f"{what} differs from reading a step at a time."
        np.testing.assert_allclose(ours, theirs, tolerance, tolerance, err_msg=message)
