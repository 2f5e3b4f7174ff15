"""Markov chains of any order."""

from typing import Any, final

import equinox as eqx
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int

from .._arguments.limits import count
from .._arguments.module import replaced
from .._arguments.parameters import LAWS, lawful, shown_as
from .._arguments.tables import (
    Table,
    TableLike,
    as_parameter,
    entries,
    log_laws,
    log_table,
    namespace,
)
from .._text.axes import rank_of, with_saved_labels
from ..extend import Execution, LookupSolver, Solver, saved_as
from .labelled import lined_up
from .lookup import AbstractLookupTasks, first_row, saved_levels


def _views(tasks: "NGramTasks", _: str, rows: np.ndarray) -> dict[str, np.ndarray]:
    """Above order 1, `initial` is a product of the laws of the first tokens, which move apart."""
    size, order = tasks.vocab_size, tasks.order
    names = ["initial"] if order == 1 else [f"initial_{n + 1}" for n in range(order)]
    return {
        name: rows[:, first_row(size, n) : first_row(size, n + 1)].reshape(-1, *[size] * (n + 1))
        for n, name in enumerate([*names, "transitions"])
    }


@saved_as("ngram", settings=["order"], logs=["log_rows"], optional=["_labels"])
@final
class NGramTasks(AbstractLookupTasks):
    """q(token | history, task) = transitions[task, the last k tokens, token].

    Scoring costs O(time + tasks * min(time, V^(k+1))) a sequence.

    Args:
        transitions: `[task, c1, ..., ck, token]`, oldest token first. With k = 0 each task draws
            its tokens independently.
        initial: `[task, c1, ..., ck]`, the joint law of the first k tokens. Uniform by default.
        order: k. Needed only for a square 2-D table, which could be one chain or V unigram tasks.
    """

    log_rows: Float[Array, "task row vocab"] = eqx.field(metadata=LAWS | shown_as(_views))
    order: int = eqx.field(static=True)

    def __init__(
        self, transitions: TableLike, initial: TableLike | None = None, *, order: int | None = None
    ) -> None:
        context = ["task", *["token"] * (rank_of(transitions) - 2)]
        (transitions, initial), self._labels = lined_up(
            {"transitions": (transitions, [*context, "token"]), "initial": (initial, context)}
        )
        table = entries(transitions, "transitions")
        self.order = _order(table.shape, order)
        table = log_laws(table, transitions, "transitions")
        num_tasks, vocab_size = table.shape[0], table.shape[-1]
        if initial is None:
            shape = num_tasks, first_row(vocab_size, self.order), vocab_size
            openings = [np.full(shape, np.log(1 / vocab_size))]
        else:
            openings = _opening_rows(initial, table.shape[:-1])
        # The first k tokens have shorter histories, whose rows come first. So one look-up serves
        # every position, and the start needs no rule of its own.
        levels = [level.reshape(num_tasks, -1, vocab_size) for level in (*openings, table)]
        self.log_rows = as_parameter(namespace(*levels).concatenate(levels, axis=1))

    @classmethod
    def from_saved(cls, labels: Any = (), **saved: Any) -> "NGramTasks":
        rows, order = saved["rows"], saved["order"]
        tasks = cls(saved_levels(rows, count(order, "order") + 1)[-1], order=order)
        # The opening rows are restored as they were saved, and not found again from a joint law.
        log_rows = log_table(rows, "rows", task_=None, row=tasks.log_rows.shape[1], token=None)
        return with_saved_labels(replaced(tasks, log_rows=log_rows), labels)

    @property
    def transitions(self) -> Float[Array, "task *context vocab"]:
        rows = lawful(self).log_rows[:, first_row(self.vocab_size, self.order) :]
        return jnp.exp(rows).reshape(self.num_tasks, *[self.vocab_size] * (self.order + 1))

    @property
    def initial(self) -> Float[Array, " task *context"]:
        log_rows = lawful(self).log_rows
        log_joint = jnp.zeros(self.num_tasks, log_rows.dtype)
        for length in range(self.order):
            start, stop = (first_row(self.vocab_size, n) for n in (length, length + 1))
            level = log_rows[:, start:stop].reshape(*log_joint.shape, self.vocab_size)
            log_joint = log_joint[..., None] + level
        return jnp.exp(log_joint)

    def choose_solver(self, execution: Execution) -> Solver:
        return LookupSolver(
            self, execution, log_rows=self.log_rows, next_row=self._next_row, span=self.order
        )

    def _next_row(
        self, row: Int[Array, "*shape"], token: Int[Array, "*#shape"]
    ) -> Int[Array, "*shape"]:
        full = first_row(self.vocab_size, self.order)
        # A row's digits in base V are its history, so the remainder drops the oldest token.
        longer = row * self.vocab_size + token + 1
        return jnp.where(
            longer < full, longer, full + (longer - full) % self.vocab_size**self.order
        )


def _order(shape: tuple[int, ...], order: int | None) -> int:
    if len(shape) < 2 or len(set(shape[1:])) > 1:
        raise ValueError(
            "transitions must have shape [task, c1, ..., ck, token], with the vocabulary's size on "
            f"every axis but the first, but has shape {shape}. For one task, pass P[None] or [P]."
        )
    if order is None and len(shape) == 2 and shape[0] == shape[1] > 1:
        raise ValueError(
            f"transitions has shape {shape}, which could be one chain or {shape[0]} unigram tasks. "
            "For one chain, pass P[None] or [P]. For unigram tasks, pass order=0."
        )
    if order is not None and count(order, "order") != len(shape) - 2:
        raise ValueError(
            f"order={order} needs transitions with {order + 2} axes, [task, c1, ..., ck, token], "
            f"but the shape is {shape}. For one task, pass P[None] or [P]."
        )
    return len(shape) - 2


def _opening_rows(given: TableLike, shape: tuple[int, ...]) -> list[Table]:
    """The joint law of the first k tokens as k conditionals, uniform after an impossible prefix."""
    initial = entries(given, "initial")
    if initial.shape != shape:
        raise ValueError(
            f"initial must have shape [task, c1, ..., ck] = {shape}, but has shape {initial.shape}."
        )
    if len(shape) == 1:
        return []
    xp = namespace(initial)
    log_joint, levels = log_laws(initial, given, "initial", len(shape) - 1), []
    while log_joint.ndim > 1:
        top = log_joint.max(axis=-1, keepdims=True)
        impossible = xp.isneginf(top)
        log_weights = xp.where(impossible, 0.0, log_joint - xp.where(impossible, 0.0, top))
        log_sums = xp.log(xp.exp(log_weights).sum(axis=-1, keepdims=True))
        levels.append(log_weights - log_sums)
        log_joint = (top + log_sums)[..., 0]
    return levels[::-1]
