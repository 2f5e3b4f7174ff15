"""Putting the tables of several settings together."""

from collections.abc import Mapping
from typing import Any

import numpy as np

Table = dict[str, np.ndarray]


def combine(name: str, tables: Mapping[Any, Table]) -> Table:
    """The tables one under another, with their keys in a new first column."""
    first = next(iter(tables.values()))
    sizes = [len(next(iter(table.values()))) for table in tables.values()]
    return {name: np.repeat(list(tables), sizes)} | {
        column: np.concatenate([table[column] for table in tables.values()]) for column in first
    }
