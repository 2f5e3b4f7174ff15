"""Markov chains of any order."""

from typing import final

import equinox as eqx
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Float, Int

from .._numerics.limits import count
from .._numerics.tables import Table, TableLike, as_table, namespace, normalized, to_log
from .lookup import AbstractLookupTasks, first_row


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

    log_rows: Float[Array, "task row vocab"]
    order: int = eqx.field(static=True)

    def __init__(
        self, transitions: TableLike, initial: TableLike | None = None, *, order: int | None = None
    ) -> None:
        table = as_table(transitions, "transitions")
        self.order = _order(table.shape, order)
        table = normalized(table, "transitions")
        num_tasks, vocab_size = table.shape[0], table.shape[-1]
        if initial is None:
            rows = np.full(
                (num_tasks, first_row(vocab_size, self.order), vocab_size), 1 / vocab_size
            )
            openings = [rows]
        else:
            openings = _opening_rows(as_table(initial, "initial"), table.shape[:-1])
        levels = [level.reshape(num_tasks, -1, vocab_size) for level in (*openings, table)]
        if namespace(*levels) is np:
            self.log_rows = to_log(np.concatenate(levels, axis=1))
        else:
            self.log_rows = jnp.concatenate([to_log(level) for level in levels], axis=1)

    @property
    def transitions(self) -> Float[Array, "task *context vocab"]:
        rows = self.log_rows[:, first_row(self.vocab_size, self.order) :]
        return jnp.exp(rows).reshape(self.num_tasks, *[self.vocab_size] * (self.order + 1))

    @property
    def initial(self) -> Float[Array, " task *context"]:
        log_joint = jnp.zeros(self.num_tasks, self.log_rows.dtype)
        for length in range(self.order):
            start, stop = (first_row(self.vocab_size, n) for n in (length, length + 1))
            level = self.log_rows[:, start:stop].reshape(*log_joint.shape, self.vocab_size)
            log_joint = log_joint[..., None] + level
        return jnp.exp(log_joint)

    def _next_row(self, row: Int[Array, "*shape"], token: Int[Array, ""]) -> Int[Array, "*shape"]:
        full = first_row(self.vocab_size, self.order)
        longer = row * self.vocab_size + token + 1
        return jnp.where(
            longer < full, longer, full + (longer - full) % self.vocab_size**self.order
        )

    def _rows(self, tokens: Int[Array, "batch time"]) -> Int[Array, "batch time+1"]:
        # A row is its context in bijective base V, where a missing token is the digit 0.
        positions = tokens.shape[1] + 1
        digits = jnp.pad(tokens + 1, ((0, 0), (self.order, 0)))
        rows = jnp.zeros((len(tokens), positions), jnp.int32)
        for lag in range(self.order):
            rows = rows * self.vocab_size + digits[:, lag : lag + positions]
        return rows


def _order(shape: tuple[int, ...], order: int | None) -> int:
    if len(shape) < 2 or len(set(shape[1:])) > 1:
        raise ValueError(
            "transitions must have shape [task, c1, ..., ck, token], with the vocabulary's size on "
            f"every axis but the first, but has shape {shape}. For one task, pass P[None]."
        )
    if order is None and len(shape) == 2 and shape[0] == shape[1] > 1:
        raise ValueError(
            f"transitions has shape {shape}, which could be one chain or {shape[0]} unigram tasks. "
            "For one chain, pass P[None]. For unigram tasks, pass order=0."
        )
    if order is not None and count(order, "order") != len(shape) - 2:
        raise ValueError(
            f"order={order} needs transitions with {order + 2} axes, [task, c1, ..., ck, token], "
            f"but the shape is {shape}. For one task, pass P[None]."
        )
    return len(shape) - 2


def _opening_rows(initial: Table, shape: tuple[int, ...]) -> list[Table]:
    """The joint law of the first k tokens as k conditionals, uniform after an impossible prefix."""
    if initial.shape != shape:
        raise ValueError(
            f"initial must have shape [task, c1, ..., ck] = {shape}, but has shape {initial.shape}."
        )
    if len(shape) == 1:
        return []
    xp = namespace(initial)
    joint, levels = normalized(initial, "initial", len(shape) - 1), []
    while joint.ndim > 1:
        prefix = joint.sum(axis=-1, keepdims=True)
        # Rescaling first keeps 1 / prefix^2, which can overflow, out of the gradient.
        scale = xp.where(prefix == 0, 1, lax.stop_gradient(prefix) if xp is jnp else prefix)
        weights = xp.where(prefix == 0, 1, joint / scale)
        levels.append(weights / weights.sum(axis=-1, keepdims=True))
        joint = prefix[..., 0]
    return levels[::-1]
