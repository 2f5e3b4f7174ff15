"""Families that are tables alone, which may have come with labels."""

import abc
from typing import Any

import jax
from jaxtyping import Array, Int

from .._arguments.digits import rearranged
from .._interface.tasks import AbstractTasks
from .._text.axes import AbstractLabelled, Axis, Kinds, Order, aligned, axis_of, without_labels
from .built_in import AbstractBuiltInTasks


class AbstractLabelledTasks(AbstractBuiltInTasks, AbstractLabelled):
    """Every array has a leading task axis."""

    def subfamily(self, indices: Int[Array, " part"] | Any) -> "AbstractLabelledTasks":
        return without_labels(jax.tree.map(lambda table: table[indices], self), "task")

    def permuted(self, kind: str, order: Order) -> "AbstractLabelledTasks":
        if kind != "task":
            return self._with_tokens(order)
        tasks = jax.tree.map(lambda table: rearranged(table, lambda x: x[order]), self)
        return without_labels(tasks, "task")

    @abc.abstractmethod
    def _with_tokens(self, order: Order) -> "AbstractLabelledTasks":
        """The same law, with the token `order[i]` renumbered as i."""


def lined_up(tables: dict[str, tuple[Any, Kinds]]) -> tuple[list[Any], tuple[Axis, ...]]:
    """`aligned`, without the order of the states, which nothing outside a family names."""
    values, axes = aligned(tables)
    return values, tuple(axis for axis in axes if axis.kind != "state")


def task_labels(tasks: AbstractTasks) -> tuple[str, ...] | None:
    """What a family's tables called its tasks."""
    axis = axis_of(tasks, "task") if isinstance(tasks, AbstractLabelled) else None
    return None if axis is None else axis.names
