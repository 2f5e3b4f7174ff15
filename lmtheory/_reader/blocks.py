"""Blocks of tasks. Each is tiled, sharded and solved alone, and their answers are then joined."""

import functools
from collections.abc import Callable, Sequence
from typing import Any, Literal, NamedTuple, TypeAlias, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Bool, Float, Int

from .._arguments.limits import kind_of
from .._arguments.parameters import lawful
from .._execution.options import Execution
from .._execution.placement import Placement
from .._execution.tile import Tile
from .._execution.tiling import Tiling
from .._interface.process import AbstractProcess
from .._interface.solver import Solver, completed, solved
from .._interface.steps import Request, Solution, State, Steps, Want
from .._numerics.arrays import size_of
from .._numerics.logspace import finite_max, float_dtype, logsumexp
from .._numerics.sums import RunningSum, side_by_side
from .._solvers.rows import mixture

T = TypeVar("T")

Attempt: TypeAlias = Literal["fast", "careful", "both"]
"""Whether a program holds each solver, its fallback, or the one and then the other."""

Ok: TypeAlias = Bool[Array, "*batch"] | None


class TaskBlock(NamedTuple):
    process: AbstractProcess
    log_prior: Float[Array, " task"]
    execution: Execution
    placement: Placement | None
    attempt: Attempt
    length: int | None
    """What the process is sized for. A state that outlives the call must keep its full size."""

    def solver(self, process: AbstractProcess) -> Solver:
        """The solver of some of this block's tasks."""
        process = process if self.length is None else process.sized_for(self.length)
        solver = lawful(process.with_tables()).choose_solver(self.execution)
        if not isinstance(solver, Solver):
            name = f"{type(process).__name__}.choose_solver"
            raise TypeError(f"{name} must return a Solver, but gave {kind_of(solver)}.")
        return solver.fallback() if self.attempt == "careful" else solver

    def only(self, task: Int[Array, ""]) -> "TaskBlock":
        """With all the prior on this task, or none if it is not one of this block's."""
        ids, process = jnp.arange(len(self.log_prior), dtype=jnp.int32), self.process
        nearest = jnp.clip(task, 0, len(ids) - 1)[None]
        if (alone := process.subfamily(nearest)) is not None:
            ids, process = nearest, alone
        log_prior = jnp.where(ids == task, 0.0, -jnp.inf).astype(self.log_prior.dtype)
        return self._replace(process=process, log_prior=log_prior)

    def tiling(self, want: Want, length: int, kept: int = 0) -> Tiling:
        """`kept` is what the work holds for a row and a task, beside what its solver does."""
        found = []

        def measure(ids: Int[Array, " 2"]) -> None:
            parts = [self.process.subfamily(ids[:size]) for size in (1, 2)]
            if parts[0] is None:
                found.extend([None, self.solver(self.process).memory(want, length)])
                return
            one, two = map(self.solver, parts)
            # Arrays that the tasks share cancel. Making a table takes as much room again.
            table = size_of(two.process) - size_of(one.process)
            stored = size_of(parts[1]) - size_of(parts[0])
            found.extend([6 * (table + abs(table - stored)), one.memory(want, length)])

        # Only traced, so no table is made. The sizes are Python integers, and leave by `found`.
        jax.eval_shape(measure, np.zeros(2, np.int32))
        return Tiling(found[0], found[1] + kept, self.execution, self.placement)

    def solve(self, want: Want, tile: Tile) -> Solution:
        request = Request(
            want, tile.rows, tile.log_weights if want == "predictions" else None, tile.state
        )
        solver = self.solver(tile.tasks)
        found = solved(solver, request) if self.attempt == "both" else solver.solve(request)
        # Only after the fast route is there another that the host could try.
        return completed(found, request)._replace(ok=found.ok if self.attempt == "fast" else None)

    def per_task(self, want: Want, steps: Steps, start: State = None) -> Solution:
        """Any answer but "predictions", for each task."""
        by_row = want not in ("scores", "states")
        once = want in ("smoothed", "best")  # The sums have no time axis, and `hidden` has one.

        def work(tile: Tile) -> tuple[tuple, State]:
            found = self.solve(want, tile)
            sums, ok = found.log_likelihoods, found.ok
            if not by_row and float_dtype() == jnp.float64:
                # There the second float is not worth another array the size of the result.
                sums = sums._replace(total=sums.value, error=None)
            ok = None if ok is None else jnp.broadcast_to(ok[:, None], tile.shape)
            # Tiles are joined along one axis, so all that they give must have the tasks on it.
            sums, ok = jax.tree.map(
                lambda x: x[:, None] if by_row and x.ndim == 2 else x, (sums, ok)
            )
            return (sums, found.hidden, ok), found.state

        tile = Tile(self.process, self.log_prior, steps, start)
        tiling = self.tiling(want, steps.y.shape[1])
        (sums, hidden, ok), states = tiling.per_task(work, tile, 1 + by_row)
        sums = jax.tree.map(lambda x: x[:, 0], sums) if once else sums
        sums = RunningSum.of(sums.total, sums.hits) if sums.error is None else sums
        ok = None if ok is None else ok.all(axis=range(1, ok.ndim))
        return Solution(sums, states, hidden, ok=ok)


def evidence(blocks: Sequence[TaskBlock], want: Want, steps: Steps) -> tuple[RunningSum, Ok]:
    """The "scores" or the "trajectory", weighed by the prior and summed over all the tasks."""

    def work(block: TaskBlock, tile: Tile) -> tuple[RunningSum, Ok]:
        found = block.solve(want, tile)
        return with_prior(found.log_likelihoods, tile.log_weights).summed(), found.ok

    def merge(_: Steps, *each: tuple[RunningSum, Ok]) -> tuple[RunningSum, Ok]:
        return stacked([x for x, _ in each]).summed(), all_ok([x for _, x in each])

    # A tile's trajectory has a row for each step and task, until it is summed over the tasks.
    kept = 4 * steps.y.shape[1] * (want == "trajectory")
    return merged(blocks, want, work, merge, steps, kept=kept)


def predictions(blocks: Sequence[TaskBlock], steps: Steps) -> Solution:
    """What the reader predicts. A set of tasks is known by its prior and its own predictions."""

    def work(block: TaskBlock, tile: Tile) -> tuple[Array, Solution]:
        # Every result of a tile needs an axis for its rows, though this one is the same in all.
        log_mass = jnp.full(tile.shape[0], logsumexp(tile.log_weights))
        return log_mass, block.solve("predictions", tile)

    def merge(steps: Steps, *each: tuple[Array, Solution]) -> tuple[Array, Solution]:
        log_masses = jnp.stack([x for x, _ in each], axis=1)
        laws = jax.tree.map(lambda *x: jnp.stack(x, axis=2), *(x.law for _, x in each))
        terms = stacked([x.log_probs for _, x in each])
        # Only the odds between the sets are summed over time, so they keep their digits.
        common = finite_max(terms.total)
        law, log_probs = mixture(log_masses, laws, terms._replace(total=terms.total - common))
        found = Solution(law=law, log_probs=log_probs and log_probs.add(common[..., 0]))
        found = completed(found, Request("predictions", steps))
        return logsumexp(log_masses), found._replace(ok=all_ok([x.ok for _, x in each]))

    return merged(blocks, "predictions", work, merge, steps)[1]


def merged(
    blocks: Sequence[TaskBlock],
    want: Want,
    work: Callable[[TaskBlock, Tile], T],
    merge: Callable[..., T],
    rows: Any,
    *,
    log_weights: Float[Array, "batch task"] | None = None,
    states: Sequence[State] | None = None,
    kept: int = 0,
) -> T:
    """`work` on every tile of every block, for results with no task axis.

    `merge` takes the rows and the results of several sets of tasks. A stream passes its own
    `log_weights` in place of the prior, and its `states`.
    """
    each, first, length = [], 0, rows.y.shape[1] if isinstance(rows, Steps) else 1
    for block, state in zip(blocks, states or [None] * len(blocks), strict=True):
        last = first + len(block.log_prior)
        own = block.log_prior if log_weights is None else log_weights[:, first:last]
        tile, first = Tile(block.process, own, rows, state), last
        each.append(
            block.tiling(want, length, kept).merged(functools.partial(work, block), merge, tile)
        )
    return each[0] if len(each) == 1 else merge(rows, *each)


def with_prior(sums: RunningSum, log_prior: Float[Array, " task"]) -> RunningSum:
    log_prior = lax.broadcast_to_rank(log_prior, sums.total.ndim).astype(sums.total.dtype)
    if sums.total.dtype == jnp.float64:  # One more rounding there is not worth another pass.
        return sums._replace(total=sums.total + log_prior)
    return sums.add(log_prior)


def stacked(each: Sequence[RunningSum]) -> RunningSum:
    """On a new last axis."""
    return side_by_side([jax.tree.map(lambda leaf: leaf[..., None], x) for x in each])


def all_ok(each: Sequence[Ok]) -> Ok:
    flags = [x for x in each if x is not None]
    return functools.reduce(jnp.logical_and, flags) if flags else None
