"""The solver of families that look each law up in a table.

A cell is one (row, token) entry of the table. Padding is one more cell, of probability 1.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from equinox.internal import unvmap_any
from jax import lax
from jaxtyping import Array, Bool, Float, Int

from .._interface.laws import Categorical
from .._interface.solver import Solver
from .._interface.steps import Request, Solution, State, Steps, Texts, Want
from .._numerics.arrays import from_blocks, in_blocks, take
from .._numerics.logspace import HIGHEST, finite_max, float_dtype, safe_log
from .._numerics.loops import long_scan
from .._numerics.sums import RunningSum, add_up, running
from .._numerics.underflow import is_wide, least_finite, trusted
from .._text.tokens import PAD, lengths, repeat_last_row

T = TypeVar("T")

_LOG_TINY = -25.0
"""About log(1e-11). With a smaller entry, predictions in float32 would often fail the guard."""
_LEAST_WINDOW = 2**8
_UNROLL = 8
"""Gathered terms added in one fused loop, so that the gathers are never written to memory."""


@dataclass(frozen=True, kw_only=True)
class LookupSolver(Solver):
    """For tasks that all follow one deterministic automaton, as n-grams do.

    The family's state must be the automaton's, as int32 `[task]`, and start at 0.
    """

    log_rows: Float[Array, "task row vocab"]
    """Each task's log-law of the next token, in each state of the automaton."""
    next_row: Callable[[Array, Array], Array]
    """From arrays of states and of tokens to the next states."""
    span: int | None = None
    """How many of the last tokens decide the state, if so few do. They are then read at once."""

    def solve(self, request: Request) -> Solution:
        want, tokens, start = request.want, request.steps.y, request.start
        num_rows, size = self.log_rows.shape[1:]
        # Preparing the table does not pay for one token of a stream, nor for few predictions.
        pays = num_rows <= tokens.size if want == "predictions" else tokens.shape[1] > 1
        serves = want in ("scores", "states", "predictions")
        if self.execution.avoids_loops:  # Counting is the one way here that has no loop.
            serves = want in ("scores", "states") and _counts(num_rows * size, tokens.shape[1])
        if not (serves and pays):
            return super().solve(request)
        rows, log_rows = self._rows(tokens, start), self.log_rows.astype(float_dtype())
        cells = jnp.where(tokens == PAD, num_rows * size, rows[:, :-1] * size + tokens)
        if want == "predictions":
            rows = repeat_last_row(rows[:, :-1], tokens)
            log_probs, ok = predict(log_rows, jnp.asarray(request.log_prior), rows, cells)
            return Solution(law=Categorical(log_probs), ok=ok)
        sums, last = score(log_rows, cells), jnp.take_along_axis(rows, lengths(tokens)[:, None], 1)
        return Solution(sums, jnp.broadcast_to(last, sums.total.shape))

    def along(
        self,
        steps: Steps,
        observe: Callable[[RunningSum, State, Any], T],
        log_prior: Any = None,
        start: State = None,
        relative: bool = False,
    ) -> tuple[RunningSum, State, T]:
        if not self.execution.avoids_loops:
            return super().along(steps, observe, log_prior, start, relative)
        # A window of tokens at once: its laws are a gather, and its sums are cumulative.
        (batch, time), (num_tasks, _, size) = steps.y.shape, self.log_rows.shape
        by_row = self.log_rows.astype(float_dtype()).swapaxes(0, 1)
        window = min(max(self.execution.room // (batch * num_tasks * _in_window(size)), 1), time)

        def step(sums: RunningSum, here: tuple[Array, Array]) -> tuple[RunningSum, T]:
            rows, tokens = here
            terms = take(by_row, rows, slice(None), jnp.maximum(tokens, 0))
            sums = running(sums, jnp.where(tokens[..., None] == PAD, 0.0, terms))
            before, after = (jax.tree.map(lambda x, i=i: x[i], sums) for i in (slice(-1), -1))
            states = jnp.broadcast_to(rows[..., None], before.total.shape)
            return after, jax.vmap(observe)(before, states, Categorical(take(by_row, rows)))

        rows = repeat_last_row(self._rows(steps.y, start), steps.y)
        windows = in_blocks(rows[:, :-1].T, window, 0), in_blocks(steps.y.T, window, PAD)
        sums, seen = long_scan(step, self.opening(steps, log_prior, start)[0], windows, (0, PAD))
        return sums, jnp.broadcast_to(rows[:, -1:], sums.total.shape), from_blocks(seen, time)

    def memory(self, want: Want, length: int) -> int:
        if self.execution.avoids_loops:
            return min(length, _LEAST_WINDOW) * _in_window(self.process.vocab_size)
        return super().memory(want, length) if want == "predictions" else 14

    def operations(self, want: Want) -> int:
        return self.process.num_tasks * self.process.vocab_size * (want == "predictions")

    def suits_float32(self, want: Want) -> bool:
        # One prediction may rest on one task's entry, so a single tiny one is too much.
        return want == "predictions" and bool(np.asarray(self.log_rows).min() > _LOG_TINY)

    def restarting(self, process: Any) -> Solver:
        def next_row(row: Array, token: Array) -> Array:
            return jnp.where(token == self.process.vocab_size, 0, self.next_row(row, token))

        log_rows = jnp.pad(self.log_rows, ((0, 0), (0, 0), (0, 1)))
        return replace(self, process=process, log_rows=log_rows, next_row=next_row)

    def linear_laws(self) -> Callable[[State], tuple[Array, Array]]:
        log_rows = self.log_rows.astype(float_dtype())
        laws, log_least = jnp.exp(log_rows.swapaxes(0, 1)), least_finite(log_rows)
        return lambda state: (take(laws, state[0]), log_least)

    def _rows(self, tokens: Texts, start: State) -> Int[Array, "batch time+1"]:
        """The row after each prefix."""
        ids, (batch, time) = jnp.maximum(tokens, 0), tokens.shape
        first = jnp.zeros(batch, jnp.int32) if start is None else start[:, 0]
        if self.span is None:
            last, rows = lax.scan(lambda row, x: (self.next_row(row, x), row), first, ids.T)
            return jnp.concatenate([rows.T, last[:, None]], axis=1)
        # Any row will do before the last `span` tokens, so every position starts from the first.
        rows = jnp.broadcast_to(first[:, None], (batch, time + 1))
        for _ in range(self.span):
            rows = jnp.concatenate([first[:, None], self.next_row(rows[:, :-1], ids)], axis=1)
        return rows


def _in_window(vocab_size: int) -> int:
    """The numbers that are held for each token, text and task."""
    return 4 * vocab_size + 12


def _counts(cells: int, time: int) -> bool:
    # Counting costs a matmul over all the table's cells, and gathering one read for each token.
    return cells <= 4 * time


def score(log_rows: Float[Array, "task row vocab"], cells: Int[Array, "batch time"]) -> RunningSum:
    """The sum of each sequence's cells: by counting them if they are few, else one by one."""
    log_cells = log_rows.reshape(len(log_rows), -1)
    size = log_cells.shape[1]
    if not _counts(size, cells.shape[1]):
        return _score_by_gathering(log_cells, cells)
    # `bincount` would write out a 64-bit 1 for every token. Padding falls off the end.
    counts = jax.vmap(lambda x: jnp.zeros(size, jnp.int32).at[x].add(1, mode="drop"))(cells)

    def total(table: Float[Array, "task cell"]) -> Float[Array, "batch task"]:
        return jnp.einsum("bc,kc->bk", counts.astype(table.dtype), table, precision=HIGHEST)

    def with_zeros() -> RunningSum:  # Counted apart, because 0 * -inf is NaN.
        zero = jnp.isneginf(log_cells)
        hits = total(zero.astype(jnp.float32))
        return add_up(total, jnp.where(zero, 0.0, log_cells), cells.shape[1]).only_if(hits == 0)

    has_zeros = unvmap_any(jnp.isneginf(jnp.min(lax.stop_gradient(log_cells))))
    return lax.cond(has_zeros, with_zeros, lambda: add_up(total, log_cells, cells.shape[1]))


def _score_by_gathering(
    log_cells: Float[Array, "task cell"], cells: Int[Array, "batch time"]
) -> RunningSum:
    num_tasks, size = log_cells.shape
    # Putting the tasks last makes each gather contiguous, but costs a pass over the whole table.
    tasks_last = jnp.pad(log_cells.T, ((0, 1), (0, 0))) if size <= cells.size else None

    def term(cell: Int[Array, " batch"]) -> Float[Array, "batch task"]:
        if tasks_last is not None:
            return take(tasks_last, cell)
        return jnp.where(cell[:, None] < size, take(log_cells, slice(None), cell % size).T, 0.0)

    def total(cells: Int[Array, "unroll batch"]) -> RunningSum:
        return add_up(lambda x: sum(x[1:], x[0]), list(map(term, cells)), len(cells))

    if cells.shape[1] <= _UNROLL:
        return total(cells.T)
    start = RunningSum.of(jnp.zeros((len(cells), num_tasks), log_cells.dtype))
    blocks = in_blocks(cells.T, _UNROLL, size)
    return lax.scan(lambda now, cells: (now.plus(total(cells)), None), start, blocks)[0]


def predict(
    log_rows: Float[Array, "task row vocab"],
    log_prior: Float[Array, " task"],
    rows: Int[Array, "batch position"],
    cells: Int[Array, "batch position"],
) -> tuple[Float[Array, "batch position vocab"], Bool[Array, " batch"]]:
    """The mixture's log-law at each position, and for which texts it can be trusted.

    The tasks' weights are multiplied in linear space for a block of tokens, then made afresh from
    their logs, so a task that underflows in one block can still come back in a later one.
    """
    batch, positions = rows.shape
    num_tasks, num_rows, vocab_size = log_rows.shape
    # The tokens in a block. float32's range holds the product of fewer probabilities.
    size = min(positions, 32 if is_wide(log_rows.dtype) else 8)
    groups = math.gcd(num_tasks, _UNROLL)
    log_cells = jnp.pad(log_rows.reshape(num_tasks, -1).T, ((0, 1), (0, 0)))
    log_least = least_finite(log_cells)
    cell_probs = jnp.exp(log_cells)
    laws = cell_probs[:-1].reshape(num_rows, vocab_size, groups, -1).transpose(2, 0, 1, 3)
    # A token that no task allows has a true mass of 0, which the guard need not examine.
    allowed = jnp.any(log_rows > -jnp.inf, axis=0)
    ones = jnp.ones(num_tasks // groups, log_rows.dtype)

    def step(weights: Float[Array, "batch task"], here: tuple[Array, Array]) -> tuple[Array, Array]:
        row, last_cell = here
        weights = weights * take(cell_probs, last_cell)
        grouped = weights.reshape(batch, groups, 1, -1)
        first, *rest = (grouped[:, g] * take(laws[g], row) for g in range(groups))
        masses = jnp.matmul(sum(rest, first), ones, precision=HIGHEST)
        return weights, masses

    def block(log_joint: RunningSum, here: tuple[Array, Array]) -> tuple[RunningSum, tuple]:
        row, cell = here
        log_weights, _ = log_joint.split()
        log_weights = log_weights - finite_max(log_weights)
        # The weights already count all earlier blocks, so the first step multiplies by padding's 1.
        last_cell = jnp.pad(cell[:-1], ((1, 0), (0, 0)), constant_values=len(log_cells) - 1)
        _, masses = lax.scan(step, jnp.exp(log_weights), (row, last_cell))
        # No term is below the lightest live task's weight times the least entry at every token.
        least = least_finite(log_weights, axis=1) + size * log_least
        safe = jnp.all(trusted(masses, least[None, :, None]) | ~allowed[row], axis=(0, 2))
        return log_joint.plus(score(log_rows, cell.T)), (masses, safe)

    start = RunningSum.of(jnp.broadcast_to(log_prior, (batch, num_tasks)))
    blocks = in_blocks(rows.T, size, 0), in_blocks(cells.T, size, len(log_cells) - 1)
    _, (masses, safe) = long_scan(block, start, blocks, (0, len(log_cells) - 1))
    masses = from_blocks(masses, positions)
    totals = jnp.sum(masses, axis=2, keepdims=True)
    # Dividing first keeps the digits that a difference of two large logs would lose. The divisor is
    # frozen, and `log_totals`, which is 0, carries its gradient.
    scale = lax.stop_gradient(jnp.where(totals > 0, totals, 1.0))
    log_totals = jnp.log(jnp.where(totals > 0, totals / scale, 1.0))
    return safe_log(masses / scale) - log_totals, jnp.all(safe, axis=0)
