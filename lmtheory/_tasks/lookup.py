"""Families that look the next token's law up in one row of a table.

The rows list the histories by length, then in lexicographic order: row 0 is the empty history,
and appending token v to the history in row r leads to row `r * V + v + 1`.
"""

import abc

import equinox as eqx
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int, PRNGKeyArray

from .._numerics.arrays import take
from .._numerics.draws import categorical
from .._numerics.loops import redone
from .._numerics.sums import RunningSum
from .._text.tokens import PAD, lengths, repeat_last_row
from . import lookup_kernels
from .base import AbstractTasks


def first_row(vocab_size: int, length: int) -> int:
    """The row of the first history of `length` tokens, which is the number of shorter ones."""
    return sum(vocab_size**shorter for shorter in range(length))


class AbstractLookupTasks(AbstractTasks):
    """The state is the current row, which is the same for every task."""

    log_rows: eqx.AbstractVar[Float[Array, "task row vocab"]]

    @abc.abstractmethod
    def _next_row(self, row: Int[Array, "*shape"], token: Int[Array, ""]) -> Int[Array, "*shape"]:
        """The row after `token`."""

    @abc.abstractmethod
    def _rows(self, tokens: Int[Array, "batch time"]) -> Int[Array, "batch time+1"]:
        """The row after each prefix of tokens that hold no padding."""

    @property
    def num_tasks(self) -> int:
        return self.log_rows.shape[0]

    @property
    def vocab_size(self) -> int:
        return self.log_rows.shape[-1]

    def initial_state(self) -> Int[Array, " task"]:
        return jnp.zeros(self.num_tasks, jnp.int32)

    def next_log_probs(self, state: Int[Array, " task"]) -> Float[Array, "task vocab"]:
        return take(self.log_rows, jnp.arange(self.num_tasks, dtype=jnp.int32), state)

    def token_log_probs(
        self, state: Int[Array, " task"], token: Int[Array, ""]
    ) -> Float[Array, " task"]:
        return take(self.log_rows, jnp.arange(self.num_tasks, dtype=jnp.int32), state, token)

    def advance(self, state: Int[Array, " task"], token: Int[Array, ""]) -> Int[Array, " task"]:
        return self._next_row(state, jnp.asarray(token, jnp.int32))

    def _read(
        self, tokens: Int[Array, "batch time"]
    ) -> tuple[RunningSum, Int[Array, "batch task"]]:
        rows = self._rows(jnp.maximum(tokens, 0))
        cells = self._cells(rows[:, :-1], tokens)
        last = jnp.take_along_axis(rows, lengths(tokens)[:, None], axis=1)
        log_likelihoods = lookup_kernels.score(self.log_rows, cells)
        return log_likelihoods, jnp.broadcast_to(last, log_likelihoods.total.shape)

    def _mixture_log_probs(
        self, log_prior: Float[Array, " task"], tokens: Int[Array, "batch time"]
    ) -> tuple[Float[Array, "batch time+1 vocab"], Bool[Array, "batch time+1"]]:
        generic = super()._mixture_log_probs
        if self.log_rows.shape[1] > tokens.size:  # Preparing the table would not pay.
            return generic(log_prior, tokens)
        rows = repeat_last_row(self._rows(jnp.maximum(tokens, 0)), tokens)
        cells = self._cells(rows, jnp.pad(tokens, ((0, 0), (0, 1)), constant_values=PAD))
        log_rows = self.log_rows.astype(log_prior.dtype)
        log_probs, possible, safe = lookup_kernels.predict(log_rows, log_prior, rows, cells)
        return redone(safe, (log_probs, possible), lambda some: generic(log_prior, some), tokens)

    def _start_draw(self, key: PRNGKeyArray, task: Int[Array, ""]) -> Int[Array, ""]:
        return jnp.zeros((), jnp.int32)

    def _draw(
        self, key: PRNGKeyArray, task: Int[Array, ""], carry: Int[Array, ""]
    ) -> tuple[Int[Array, ""], Int[Array, ""]]:
        token = categorical(key, take(self.log_rows, task, carry))
        return token, self._next_row(carry, jnp.maximum(token, 0))

    def _splits(self) -> bool:
        return True

    def _cells(
        self, rows: Int[Array, "batch time"], tokens: Int[Array, "batch time"]
    ) -> Int[Array, "batch time"]:
        """Flat indices into `[row, vocab]`, with padding sent to one more cell at the end."""
        padding_cell = self.log_rows.shape[1] * self.vocab_size
        return jnp.where(tokens == PAD, padding_cell, rows * self.vocab_size + tokens)
