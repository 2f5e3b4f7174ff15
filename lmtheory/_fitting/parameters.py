"""The free numbers of a language, by name, and as one vector of logs on the host."""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, final

import equinox as eqx
import jax
import numpy as np
from jaxtyping import Bool, Float, Int

from .._arguments.digits import digits_of
from .._arguments.parameters import Lawful
from .._text.names import in_order, quote, suggest

Vector = Float[np.ndarray, " free"]


class NamedTable(NamedTuple):
    """An array, or the part of one that users know by a name of its own."""

    name: str
    leaf: int
    """Its place among the leaves of the tree."""
    cells: Int[np.ndarray, "*shape"]
    """Where its entries are in the flat leaf."""
    axes: tuple[int, ...] | None
    """Those of the leaf over which it sums to 1, or None if its entries move apart."""
    holds_logs: bool
    read: Callable[[Any], Any] | None
    """What a family passes a leaf through before it reads it, if that is not a table of laws."""


def tables_of(tree: Any) -> list[NamedTable]:
    """Every array of real numbers that can move, each named by its path in the tree."""
    found = []
    for leaf, (path, array) in enumerate(jax.tree.leaves_with_path(tree)):
        if not eqx.is_inexact_array(array):
            continue
        owner, node, words = None, tree, []
        for key in path:
            step: Any = next(getattr(key, x) for x in ("name", "idx", "key") if hasattr(key, x))
            is_field = isinstance(key, jax.tree_util.GetAttrKey)
            owner, node = node, getattr(node, step) if is_field else node[step]
            words.append(str(step).lstrip("_"))
        fields = dataclasses.fields(owner) if isinstance(owner, Lawful) else ()
        about = next((x.metadata for x in fields if x.name.lstrip("_") == words[-1]), {})
        axes, holds_logs = about.get("axes"), bool(fields) and words[-1].startswith("log_")
        name = words[-1].removeprefix("log_") if holds_logs else words[-1]
        cells = np.arange(array.size).reshape(array.shape)
        views = about["views"](owner, name, cells) if "views" in about else {name: cells}
        read = None if axes else about.get("read_with")
        for name, cells in views.items():
            if cells.size:
                found.append(
                    NamedTable(".".join([*words[:-1], name]), leaf, cells, axes, holds_logs, read)
                )
    return found


def chosen(tables: Sequence[NamedTable], free: Any, others: Sequence[str] = ()) -> list[NamedTable]:
    """Those that `free` names, which are all but the `others` by default.

    A name stands for the table of exactly that path, or else for every table whose path starts or
    ends with it. A table is shown by its last name, unless another of them has that too.
    """
    ends = [x.name.rpartition(".")[2] for x in tables]
    shown = [x.name if ends.count(end) > 1 else end for x, end in zip(tables, ends, strict=True)]
    picked = {x.name for x in tables if x.name not in others} if free is None else set()
    for name in () if free is None else [free] if isinstance(free, str) else in_order(free, "free"):
        exact = {x.name for x in tables if x.name == name}
        near = {x.name for x in tables if f".{x.name}".endswith(f".{name}")}
        near |= {x.name for x in tables if x.name.startswith(f"{name}.")}
        if not exact and not near:
            listed = f"This language has {', '.join(map(quote, shown))}."
            hint = suggest(name, shown)
            raise ValueError(
                f"free names {quote(name)}, which is no parameter. {listed}"
                + f" {hint}" * hint.startswith("The nearest")
            )
        picked |= exact or near
    pairs = zip(tables, shown, strict=True)
    return [x._replace(name=name) for x, name in pairs if x.name in picked]


@final
class Parameters:
    """The entries of some tables that a fit may move.

    A zero of a law is not among them, so it stays zero. Nor is the one entry of a row that has no
    other. Entries of one row are `tied`: their exponentials sum to 1.
    """

    def __init__(self, tree: Any, tables: Sequence[NamedTable]) -> None:
        leaves = jax.tree.leaves(tree)
        self.tables = tables
        self.places = tuple(dict.fromkeys(x.leaf for x in tables))
        """The leaves that hold them."""
        self._arrays = [digits_of(leaves[i]).astype(np.float64) for i in self.places]
        self._cells, rows, count = [], [], 0
        for place, array in zip(self.places, self._arrays, strict=True):
            own = [x for x in tables if x.leaf == place]
            cells, row = _movable(array, own)
            self._cells.append(cells)
            rows.append(np.where(row < 0, -1, row + count))
            count += row.max(initial=-1) + 1
        self.rows: Int[np.ndarray, " free"] = np.concatenate([np.zeros(0, int), *rows])
        """The row of each entry, numbered from 0, or -1 if it is in none."""
        self.tied: Bool[np.ndarray, " free"] = self.rows >= 0
        self.start = self.packed(self._arrays)

    def __len__(self) -> int:
        return len(self.rows)

    def packed(self, arrays: Sequence[Any]) -> Vector:
        """The free entries of arrays with the shapes of the leaves."""
        each = (np.ravel(x)[cells] for x, cells in zip(arrays, self._cells, strict=True))
        return np.concatenate([np.zeros(0), *each])

    def unpacked(self, vector: Vector, fill: float | None = None) -> list[np.ndarray]:
        """The leaves with these entries. The others are as they were, or else `fill`."""
        arrays = [x.copy() if fill is None else np.full_like(x, fill) for x in self._arrays]
        parts = np.split(vector, np.cumsum([len(x) for x in self._cells])[:-1])
        for array, cells, part in zip(arrays, self._cells, parts, strict=True):
            array.put(cells, part)
        return arrays

    def by_name(self, vector: Vector, fill: float | None = None) -> dict[str, np.ndarray]:
        """Each table as users know it, but still in logs."""
        arrays = dict(zip(self.places, self.unpacked(vector, fill), strict=True))
        return {x.name: np.asarray(arrays[x.leaf].take(x.cells)) for x in self.tables}

    def shown(self, vector: Vector) -> dict[str, np.ndarray]:
        """Each table as users know it."""
        found = self.by_name(vector)
        with np.errstate(over="ignore"):
            return {
                x.name: np.exp(found[x.name]) if x.holds_logs else found[x.name]
                for x in self.tables
            }

    def totals(self, values: Vector) -> Vector:
        """For each tied entry the sum over its row, and 0 for the others."""
        # Shifted by one, so that bin 0 takes the entries that are in no row.
        sums = np.bincount(self.rows + 1, values, minlength=1)
        return np.where(self.tied, sums[self.rows + 1], 0.0)

    def normalised(self, vector: Vector) -> Vector:
        top = np.full(self.rows.max(initial=-1) + 2, -np.inf)
        np.maximum.at(top, self.rows + 1, vector)
        below = np.where(self.tied, vector - top[self.rows + 1], 0.0)
        totals = np.where(self.tied, self.totals(np.exp(below)), 1.0)
        return np.where(self.tied, below - np.log(totals), vector)

    def probs(self, vector: Vector) -> Vector:
        """Of the tied entries, and 0 for the others."""
        return np.exp(np.where(self.tied, vector, -np.inf))

    def drawn(self, rng: np.random.Generator) -> Vector:
        """Another start: each row uniform among all laws, and other numbers near their first.

        A positive number, such as an alpha, may move by a power of ten or two.
        """
        logs = {x.leaf for x in self.tables if x.holds_logs}
        is_log = np.repeat([x in logs for x in self.places], list(map(len, self._cells)))
        spread = np.where(is_log, 2.0, 0.25 * np.maximum(abs(self.start), 0.1))
        moved = self.start + spread * rng.normal(size=len(self))
        # Exponential draws, once normalised, are uniform on the simplex.
        return self.normalised(np.where(self.tied, np.log(rng.exponential(size=len(self))), moved))

    def stayed_alike(self, end: Vector) -> bool:
        """Whether two rows of a table began equal, and have moved as one.

        Two tasks or states that start alike get the same counts, so no step can part them.
        """
        for table, first, last in zip(
            self.tables, self.by_name(self.start).values(), self.by_name(end).values(), strict=True
        ):
            if table.axes is None or first.ndim < 2:
                continue
            first, last = (np.exp(x).reshape(-1, x.shape[-1]).round(9) for x in (first, last))
            moved = np.hstack([first, last])[(first != last).any(axis=1)]
            if len(np.unique(moved, axis=0)) < len(moved):
                return True
        return False


def _movable(array: np.ndarray, tables: Sequence[NamedTable]) -> tuple[np.ndarray, np.ndarray]:
    """The cells of one leaf that can move, and the row of each."""
    named = np.zeros(array.shape, bool)
    named.put(np.concatenate([x.cells.ravel() for x in tables]), True)
    if (axes := tables[0].axes) is None:
        cells = np.flatnonzero(named & np.isfinite(array))
        return cells, np.full(len(cells), -1)
    live = array > -np.inf
    moves = named.any(axes, keepdims=True) & (live.sum(axes, keepdims=True) > 1)
    rows = np.broadcast_to(np.cumsum(moves).reshape(moves.shape) - 1, array.shape)
    cells = np.flatnonzero(moves & live)
    return cells, rows.ravel()[cells]
