"""The input of work on pairs of a row and a task."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int


class Tile(NamedTuple):
    """Some rows of data by some tasks."""

    tasks: Any
    """Anything with `subfamily(indices)`, which is None if the tasks cannot be taken apart."""
    log_weights: Float[Array, "*row task"]
    """One weight for each task, or for each row and task."""
    rows: Any
    """Arrays `[row, ...]`, such as tokens."""
    state: Any = None
    """Arrays `[row, task, ...]`."""

    @property
    def shape(self) -> tuple[int, int]:
        return len(jax.tree.leaves(self.rows)[0]), self.log_weights.shape[-1]

    def of_rows(self, ids: Int[Array, " row"]) -> "Tile":
        rows, state = jax.tree.map(lambda x: jnp.asarray(x)[ids], (self.rows, self.state))
        log_weights = self.log_weights if self.log_weights.ndim == 1 else self.log_weights[ids]
        return Tile(self.tasks, log_weights, rows, state)

    def of_tasks(self, ids: Int[Array, " task"]) -> "Tile":
        """An id past the end stands for a copy of the last task, with weight zero."""
        size = self.shape[1]
        log_weights = jnp.take(self.log_weights, ids, axis=-1, fill_value=-jnp.inf)
        ids = jnp.minimum(ids, size - 1)
        state = jax.tree.map(lambda x: x[:, ids], self.state)
        return Tile(self.tasks.subfamily(ids), log_weights, self.rows, state)
