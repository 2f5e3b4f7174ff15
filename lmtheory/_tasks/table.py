"""Tasks that may depend on the whole history in any way."""

from collections.abc import Sequence
from typing import Any, final

import equinox as eqx
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int

from .._arguments.digits import digits_of
from .._arguments.parameters import LAWS, lawful
from .._arguments.tables import TableLike, as_parameter, check_shape, entries, log_table
from .._interface.structure import TextStructure
from .._numerics.arrays import is_traced, namespace
from .._text.axes import with_saved_labels
from ..extend import saved_as
from .labelled import lined_up
from .lookup import AbstractLookupTasks, first_row, saved_levels


@saved_as("table", settings=["max_length"], logs=["log_rows"], optional=["_labels"])
@final
class TableTasks(AbstractLookupTasks):
    """Tasks with a table of next-token laws for every history, so they may have any law.

    That is, `q(token | history, task) = tables[len(history)][task, *history, token]`.

    This is the model of Section 3 of Jiao et al. (2026) in full generality. As there, a document
    has a greatest length, here `len(tables)`: sampling pads after it, and no token can follow.

    Args:
        tables: The laws of the first, second, ... token, of shapes `[task, token]`,
            `[task, t1, token]`, `[task, t1, t2, token]` and so on.
    """

    log_rows: Float[Array, "task row vocab"] = eqx.field(metadata=LAWS)
    """The tables, then one row of `-inf` for every history of the greatest length."""
    max_length: int = eqx.field(static=True)

    def __init__(self, tables: Sequence[TableLike]) -> None:
        if not isinstance(tables, list | tuple) or not tables:
            raise ValueError("tables must be a non-empty list, with one table for each position.")
        tables, self._labels = lined_up(
            {f"tables[{n}]": (x, ["task", *["token"] * (n + 1)]) for n, x in enumerate(tables)}
        )
        first = entries(tables[0], "tables[0]")
        check_shape(first, "tables[0]", task=None, token=None)
        num_tasks, vocab_size = first.shape
        levels = []
        for length, table in enumerate(tables):
            history = {f"t{i + 1}": vocab_size for i in range(length)}
            level = log_table(
                table, f"tables[{length}]", task=num_tasks, **history, token=vocab_size
            )
            # Joining the rounded float32 levels would lose their float64 digits.
            level = level if is_traced(level) else digits_of(level)
            levels.append(level.reshape(num_tasks, -1, vocab_size))
        levels.append(np.full((num_tasks, 1, vocab_size), -np.inf, levels[0].dtype))
        self.log_rows = as_parameter(namespace(*levels).concatenate(levels, axis=1))
        self.max_length = len(tables)

    @classmethod
    def from_saved(cls, labels: Any = (), **saved: Any) -> "TableTasks":
        return with_saved_labels(cls(saved_levels(saved["rows"], saved["max_length"])), labels)

    @property
    def tables(self) -> list[Float[Array, "task *history vocab"]]:
        log_rows = lawful(self).log_rows
        starts = [first_row(self.vocab_size, n) for n in range(self.max_length + 1)]
        return [
            jnp.exp(log_rows[:, starts[n] : starts[n + 1]]).reshape(
                self.num_tasks, *[self.vocab_size] * (n + 1)
            )
            for n in range(self.max_length)
        ]

    def text_structure(self) -> TextStructure:
        return TextStructure(max_length=self.max_length)

    def _next_row(
        self, row: Int[Array, "*shape"], token: Int[Array, "*#shape"]
    ) -> Int[Array, "*shape"]:
        # Every history of the greatest length or more lands on the last row, which allows nothing.
        return jnp.minimum(row * self.vocab_size + token + 1, self.log_rows.shape[1] - 1)
