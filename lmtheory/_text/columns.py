"""Tables of results, as dicts of named columns."""

from collections.abc import Mapping
from typing import Any, TypeAlias

import numpy as np

from .._arguments.containers import labels_of
from .._arguments.limits import require
from .names import quote, suggest

Columns: TypeAlias = dict[str, np.ndarray]


class MissingColumn(ValueError):
    """A table lacks a column that was asked for."""


def combine(name: str, tables: Mapping[Any, Columns]) -> Columns:
    """The tables one under another, with their keys in a new first column."""
    if not tables:
        raise ValueError(f"Give at least one {name}.")
    first = next(iter(tables.values()))
    sizes = [len(next(iter(table.values()))) for table in tables.values()]
    return {name: np.repeat(list(tables), sizes)} | {
        column: np.concatenate([table[column] for table in tables.values()]) for column in first
    }


def column_of(table: Mapping[str, Any], name: str) -> np.ndarray:
    if not isinstance(table, Mapping) and labels_of(table) is None:  # A DataFrame is no Mapping.
        raise TypeError(f"table must be a dict of columns, not a {type(table).__name__}.")
    require(name, str, "A column's name")
    if name not in table:
        known = map(str, table.keys())
        raise MissingColumn(f"Unknown column {quote(name)}. {suggest(name, known)}")
    return np.asarray(table[name])


def numbers_of(table: Mapping[str, Any], name: str) -> np.ndarray:
    column = column_of(table, name)
    if column.dtype.kind not in "biuf":
        raise TypeError(
            f"The column {quote(name)} must hold numbers, but its dtype is {column.dtype}. "
            "A column of names can tell lines apart, as by=. If these are numbers from a CSV file, "
            "read it with a reader that converts them, such as pandas.read_csv."
        )
    return column


def distinct(table: Mapping[str, Any], name: str) -> list[Any]:
    """A column's values, each once, in order of appearance."""
    return list(dict.fromkeys(column_of(table, name).tolist()))


def rows_where(table: Mapping[str, Any], **where: Any) -> Columns:
    for name, value in where.items():
        if value not in (values := distinct(table, name)):
            raise ValueError(f"No row has {name} = {value!r}. The table has {values}.")
    # A tuple, as a sweep's setting may be, is one value and not a row of them.
    cells = {k: np.fromiter([x], object) if isinstance(x, tuple) else x for k, x in where.items()}
    rows = np.all([column_of(table, name) == value for name, value in cells.items()], axis=0)
    return {name: np.asarray(column)[rows] for name, column in table.items()}


def cell(table: Mapping[str, Any], column: str, **where: Any) -> Any:
    return rows_where(table, **where)[column].item()
