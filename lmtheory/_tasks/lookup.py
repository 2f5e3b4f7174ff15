"""Families that look the next token's law up in one row of a table.

The rows list the histories by length, then in lexicographic order: row 0 is the empty history,
and appending token v to the history in row r leads to row `r * V + v + 1`.
"""

import abc

import equinox as eqx
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int, PRNGKeyArray

from .._arguments.digits import rearranged
from .._arguments.module import replaced
from .._arguments.parameters import lawful
from .._arguments.tables import SavedLogs
from .._numerics.arrays import take
from .._numerics.draws import categorical
from .._text.axes import Order
from ..extend import Execution, LookupSolver, Solver
from .labelled import AbstractLabelledTasks


def first_row(vocab_size: int, length: int) -> int:
    """The row of the first history of `length` tokens, which is the number of shorter ones."""
    return sum(vocab_size**shorter for shorter in range(length))


def saved_levels(rows: SavedLogs, levels: int) -> list[SavedLogs]:
    """The rows as one table for each length of history."""
    tasks, _, size = rows.values.shape
    pieces = (rows.values[:, first_row(size, n) : first_row(size, n + 1)] for n in range(levels))
    return [SavedLogs(x.reshape(tasks, *[size] * (n + 1))) for n, x in enumerate(pieces)]


class AbstractLookupTasks(AbstractLabelledTasks):
    """The state is the current row, which is the same for every task."""

    log_rows: eqx.AbstractVar[Float[Array, "task row vocab"]]

    @abc.abstractmethod
    def _next_row(
        self, row: Int[Array, "*shape"], token: Int[Array, "*#shape"]
    ) -> Int[Array, "*shape"]:
        """The row after `token`."""

    @property
    def num_tasks(self) -> int:
        return self.log_rows.shape[0]

    @property
    def vocab_size(self) -> int:
        return self.log_rows.shape[-1]

    def initial_state(self) -> Int[Array, " task"]:
        return jnp.zeros(self.num_tasks, jnp.int32)

    def next_log_probs(self, state: Int[Array, " task"]) -> Float[Array, "task vocab"]:
        return take(lawful(self).log_rows, jnp.arange(self.num_tasks, dtype=jnp.int32), state)

    def token_log_probs(
        self, state: Int[Array, " task"], token: Int[Array, ""]
    ) -> Float[Array, " task"]:
        return take(
            lawful(self).log_rows, jnp.arange(self.num_tasks, dtype=jnp.int32), state, token
        )

    def advance(self, state: Int[Array, " task"], token: Int[Array, ""]) -> Int[Array, " task"]:
        return self._next_row(state, jnp.asarray(token, jnp.int32))

    def _with_tokens(self, order: Order) -> "AbstractLookupTasks":
        # Each history is renumbered too. A last row that stands for no history stays last.
        size, levels = self.log_rows.shape[1], [np.zeros(1, int)]
        while sum(map(len, levels)) + len(levels[-1]) * len(order) <= size:
            levels.append((levels[-1][:, None] * len(order) + order + 1).ravel())
        rows = np.concatenate([*levels, np.arange(sum(map(len, levels)), size)])
        log_rows = rearranged(self.log_rows, lambda x: x[:, rows[:, None], order[None]])
        return replaced(self, log_rows=log_rows)

    def sampler_start(self, key: PRNGKeyArray, task: Int[Array, ""]) -> Int[Array, ""]:
        return jnp.zeros((), jnp.int32)

    def sampler_step(
        self, key: PRNGKeyArray, task: Int[Array, ""], carry: Int[Array, ""]
    ) -> tuple[Int[Array, ""], Int[Array, ""]]:
        token = categorical(key, take(lawful(self).log_rows, task, carry))
        # A row with no weight, as at the end of a `TableTasks` document, draws -1, which is `PAD`.
        return token, self._next_row(carry, jnp.maximum(token, 0))

    def choose_solver(self, execution: Execution) -> Solver:
        return LookupSolver(self, execution, log_rows=self.log_rows, next_row=self._next_row)
