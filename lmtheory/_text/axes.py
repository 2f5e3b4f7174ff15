"""Tables whose axes carry labels, as pandas' and xarray's do, put in one order.

A family is built before its language names the tokens and tasks. So it lines its own tables up,
and keeps their labels until the language can put it in the order of the names.
"""

import abc
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple, TypeAlias, TypeVar

import equinox as eqx
import jax
import numpy as np
from jaxtyping import Int

from .._arguments.containers import labels_of, stated_shape
from .._arguments.module import Module, replaced
from .._arguments.tables import Logs
from .names import canonical, quote, suggest

T = TypeVar("T")
L = TypeVar("L", bound="AbstractLabelled")

Labels: TypeAlias = tuple[str | int | float, ...]
Order: TypeAlias = Int[np.ndarray, " entry"]
Kinds: TypeAlias = Sequence[str | None]
"""What each axis of a table lists, such as "token". None is an axis whose labels mean nothing."""


class Axis(NamedTuple):
    """The order in which some tables list their tokens, their states or their tasks."""

    kind: str
    labels: Labels
    source: str
    """The table that gave the labels."""
    plain: str | None = None
    """A table that lists the same things with no labels, and whose law depends on their order."""

    @property
    def names(self) -> tuple[str, ...]:
        return _keys(self.labels)

    def order_of(self, names: Sequence[str], where: str) -> Order:
        """Where each name is among the labels."""
        order = places(self.labels, names, self.kind, self.source, where)
        if self.plain is not None and not _in_turn(order):
            raise _two_orders(self.plain, self.kind, self.source, where)
        return order


class AbstractLabelled(Module):
    """Tables that may have come with labels."""

    _labels: tuple[Axis, ...] = eqx.field(static=True, default=(), repr=False, kw_only=True)

    @classmethod
    def from_saved(cls, labels: Any = (), **saved: Any) -> Any:
        return with_saved_labels(cls(**saved), labels)

    @abc.abstractmethod
    def permuted(self, kind: str, order: Order) -> "AbstractLabelled":
        """The same tables, with entry `order[i]` of that kind in place i."""


def _axes(part: Any) -> tuple[Axis, ...]:
    # The field is private so that the families, which users see, do not show it.
    return part._labels if isinstance(part, AbstractLabelled) else ()  # noqa: SLF001


def axis_of(tables: Any, kind: str) -> Axis | None:
    return next((axis for axis in _axes(tables) if axis.kind == kind), None)


def without_labels(tables: L, kind: str) -> L:
    return replaced(tables, _labels=tuple(x for x in _axes(tables) if x.kind != kind))


def with_saved_labels(tables: L, saved: Any) -> L:
    axes = (Axis(kind, tuple(labels), *rest) for kind, labels, *rest in saved)
    return replaced(tables, _labels=tuple(axes))


def in_order_of(names: Sequence[str] | None, kind: str, tree: T, where: str) -> T:
    """Every labelled part of a pytree in the order of `names`, or else of the first such part."""
    if not (found := labels_in(tree, kind)):
        return tree
    wanted, where = (found[0].names, found[0].source) if names is None else (names, where)

    def ordered(part: Any) -> Any:
        if (axis := axis_of(part, kind)) is None:
            return part
        # A delimiter that a wrapper adds comes after the tokens of the family inside.
        order = axis.order_of(wanted[: len(axis.labels)], where)
        if _in_turn(order):
            return part
        moved = axis._replace(labels=tuple(axis.labels[place] for place in order))
        labels = tuple(moved if x is axis else x for x in _axes(part))
        return replaced(part.permuted(kind, order), _labels=labels)

    return jax.tree.map(ordered, tree, is_leaf=_is_labelled)


def unlabelled(tree: T) -> T:
    """A pytree with no labels left, so that tables of one shape share compiled programs."""
    if not any(map(_axes, _parts(tree))):
        return tree
    return jax.tree.map(
        lambda x: replaced(x, _labels=()) if _axes(x) else x, tree, is_leaf=_is_labelled
    )


def labels_in(tree: Any, kind: str) -> list[Axis]:
    return [axis for part in _parts(tree) if (axis := axis_of(part, kind))]


def rank_of(values: Any) -> int:
    """The number of a table's axes, with no copy made of it."""
    values = values.values if isinstance(values, Logs) else values
    if isinstance(values, list | tuple):
        return 1 + (rank_of(values[0]) if values else 0)
    return len(stated_shape(values))


def aligned(
    tables: Mapping[str, tuple[Any, Kinds]], known: Sequence[Axis] = ()
) -> tuple[list[Any], tuple[Axis, ...]]:
    """The tables, each with the kinds of its axes, in one order for each kind, and those orders.

    An order is that of `known`, or else of the first table with labels. A table whose shape is
    wrong comes back as it is, for its reader to refuse.
    """
    axes, moved = {axis.kind: axis for axis in known}, {}
    plain: list[tuple[str, Any, int, str]] = []

    def walk(values: Any, kinds: Kinds, name: str) -> Any:
        if isinstance(values, Logs):
            return type(values)(walk(values.values, kinds, name))
        if (each := _own_labels(values, kinds, name)) is not None:
            table = np.asarray(values)
            for axis, (kind, labels) in enumerate(zip(kinds, each, strict=True)):
                if kind is not None and labels is None:
                    plain.append((kind, table, axis, name))
                elif kind is not None and labels is not None:
                    first = axes.setdefault(kind, Axis(kind, _ids_first(labels), name))
                    where = "its other axis" if first.source == name else first.source
                    order = places(labels, first.names, kind, name, where)
                    if not _in_turn(order):
                        table, moved[kind] = table.take(order, axis), name
            return table
        if not isinstance(values, list | tuple) or not _holds_labels(values):
            plain.extend((x, values, axis, name) for axis, x in enumerate(kinds) if x)
            return values
        if not kinds:
            return values
        parts = [walk(x, kinds[1:], f"{name}[{i}]") for i, x in enumerate(values)]
        plain.extend((kind, parts, 0, name) for kind in kinds[:1] if kind)
        return parts

    results = [walk(values, kinds, name) for name, (values, kinds) in tables.items()]
    # An axis without labels is safe only while all the labelled ones agree on an order, so it is
    # refused if one has moved, and noted in case the language's names move them later.
    for kind, values, axis, name in plain:
        first = axes.get(kind)
        if first is None or first.plain or not _varies(values, axis):
            continue
        if kind in moved and not _in_turn(first.labels):
            raise _two_orders(name, kind, first.source, moved[kind])
        axes[kind] = first._replace(plain=name)
    return results, tuple(axes.values())


def places(labels: Labels, names: Sequence[str], kind: str, source: str, where: str) -> Order:
    """Where each name is among the labels. Numbers that are not the names are ids, or a count."""
    ids = {key: index for index, key in enumerate(_keys(labels))}
    if len(ids) < len(labels):
        raise ValueError(f"{source} has the same label for two {kind}s.")
    for wanted in (names, _keys(range(len(labels)))):
        if ids.keys() == set(wanted):
            return np.array([ids[name] for name in wanted])
    unrelated = ids.keys().isdisjoint(names) or _in_turn(names)
    if unrelated and not any(isinstance(label, str) for label in labels):
        return np.arange(len(labels))
    for label in (key for key in ids if key not in names):
        raise ValueError(
            f"{source} has the {kind} {quote(label)}, which is not in {where}. "
            f"{suggest(label, names)} To read a table by position, pass its .to_numpy()."
        )
    lacking = next(name for name in names if name not in ids)
    raise ValueError(f"{source} lacks the {kind} {quote(lacking)}, which is in {where}.")


def _own_labels(values: Any, kinds: Kinds, name: str) -> list[Labels | None] | None:
    found = labels_of(values)
    if found is None or len(found) != len(kinds):
        return None
    each = [_meaningful(labels) for labels in found]
    for kind, labels in zip(kinds, each, strict=True):
        if kind == "task" and labels and _in_turn(_ids_first(labels)):
            _require_no_shuffle(labels, name)
    # The rows of a square table with a header alone, as read from a CSV file, follow that header.
    given = {(k, len(x)): x for k, x in zip(kinds, each, strict=True) if x}
    return [x or given.get((k, len(y))) for k, x, y in zip(kinds, each, found, strict=True)]


def _require_no_shuffle(labels: Labels, name: str) -> None:
    """A frame with a row for each task keeps its old row numbers when it is sorted."""
    if not any(isinstance(x, str) for x in labels) and not _in_turn(labels):
        raise ValueError(
            f"{name} numbers its tasks {labels[0]}, {labels[1]}, ..., out of order. If those are "
            "the tasks' ids, pass its .sort_index(). To read it by position, pass its .to_numpy()."
        )


def _meaningful(labels: Sequence[Any]) -> Labels | None:
    """None for the default 0, 1, ..., and for labels, such as tuples, that no name can match."""
    labels = tuple(x.item() if isinstance(x, np.generic) else x for x in labels)
    if not all(isinstance(x, str | int | float) for x in labels):
        return None
    return None if labels == tuple(range(len(labels))) else labels


def _holds_labels(values: Sequence[Any]) -> bool:
    if set(map(type, values)) <= {float, int, np.ndarray}:
        return False
    return any(
        _holds_labels(x) if isinstance(x, list | tuple) else labels_of(x) is not None
        for x in values
    )


def _varies(values: Any, axis: int) -> bool:
    """Whether the order of an axis could matter."""
    try:
        table = np.asarray(values)
    except (ValueError, jax.errors.TracerArrayConversionError):
        return True
    return axis < table.ndim and table.size > 0 and (table != table.take([0], axis)).any()


def _ids_first(labels: Labels) -> Labels:
    """Labels that are the ids go in the order of the ids."""
    if set(_keys(labels)) == set(_keys(range(len(labels)))):
        return tuple(sorted(labels, key=int))
    return labels


def _keys(labels: Sequence[Any]) -> tuple[str, ...]:
    return tuple(canonical(str(label)) for label in labels)


def _in_turn(entries: Any) -> bool:
    return all(str(entry) == str(index) for index, entry in enumerate(entries))


def _is_labelled(part: Any) -> bool:
    return isinstance(part, AbstractLabelled)


def _parts(tree: Any) -> list[Any]:
    return jax.tree.leaves(tree, is_leaf=_is_labelled)


def _two_orders(plain: str, kind: str, one: str, other: str) -> ValueError:
    return ValueError(
        f"{plain} has no labels, so its {kind}s could be in the order of {one} or in that of "
        f"{other}, which differ. Label it too, or list the {kind}s in one order everywhere."
    )
