"""One table from the tables of several seeds."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from .._text.columns import Columns, column_of, distinct, rows_where
from .._text.names import quote

_Key = tuple[Any, ...]


def across_seeds(
    tables: Sequence[Mapping[str, Any]] | Mapping[str, Any],
    *,
    by: str | Sequence[str] | None = None,
    run: str = "run",
) -> Columns:
    """Average the tables of several runs, with a band from the lowest run to the highest.

    Rows are matched by their settings, in whatever order each run has them.

    Args:
        tables: One table for each run, or one with a column that says which run a row is from,
            such as the `history` of several models that were trained together.
        by: The columns of settings, which name a row. By default these are the columns with no
            floats. If those do not tell the rows apart, float columns that are the same in every
            run are added. It is an error if the rows still cannot be matched.
        run: The column that tells the runs apart.

    Returns:
        One row for each setting. A measured column becomes its mean, and `<name>_low` and
        `<name>_high` become its range, in place of any interval that the runs had. The column
        `runs` counts the runs that have the row.

    Example:
        ```python
        table = {"run": [0, 0, 1, 1], "alpha": [0.1, 1, 1, 0.1], "kl": [0.5, 0.1, 0.3, 0.5]}
        mean = lt.across_seeds(table, by="alpha")
        print(mean["alpha"], mean["kl"], mean["kl_high"])
        # [0.1 1. ] [0.5 0.2] [0.5 0.3]
        ```
    """
    each = _runs(tables, run)
    if by is None:
        settings, keys = _inferred_keys(each)
    else:
        settings = [by] if isinstance(by, str) else list(by)
        keys = [_keys(table, settings) for table in each]
        if not _are_unique(keys):
            raise ValueError(
                f"Within one run, several rows have the same {settings}. Give by= every column "
                f"that names a row. The columns are {list(each[0])}."
            )
    groups: dict[_Key, list[int]] = {}
    for row, key in enumerate(key for own in keys for key in own):
        groups.setdefault(key, []).append(row)

    result: Columns = {}
    for name in each[0]:
        column = np.concatenate([table[name] for table in each])
        values = [column[rows] for rows in groups.values()]
        if name in settings or column.dtype.kind not in "biuf":
            result[name] = _shared(name, values)
        else:
            low, high = (np.array([end(x, axis=0) for x in values]) for end in (np.min, np.max))
            mean = np.array([x.mean(axis=0) for x in values])
            # Where the runs agree, the mean is their value, without the rounding of a sum.
            result[name] = np.where(low == high, low, mean)
            result |= {f"{name}_low": low, f"{name}_high": high}
    return result | {"runs": np.array([len(rows) for rows in groups.values()])}


def _runs(tables: Any, run: str) -> list[Columns]:
    """The runs that have rows, without the column `run` and their own intervals."""
    if hasattr(tables, "keys"):
        if run not in tables:
            raise ValueError(
                f"Unknown column {quote(run)}. Name the one that tells the runs apart, as in "
                f'run="seed". The columns are {list(tables)}.'
            )
        tables = [rows_where(tables, **{run: value}) for value in distinct(tables, run)]
    if not len(tables):
        raise ValueError("Give at least one table.")
    names = [name for name in tables[0] if name not in (run, "runs")]
    ends = {f"{name}_{end}" for name in names for end in ("low", "high")}
    each = [{x: column_of(table, x) for x in names if x not in ends} for table in tables]
    for table in each:
        sizes = {name: len(np.atleast_1d(column)) for name, column in table.items()}
        if len(set(sizes.values())) != 1 or any(not x.ndim for x in table.values()):
            raise ValueError(f"A table's columns must be lists of one length, but have {sizes}.")
    if not (each := [table for table in each if _size(table)]):
        raise ValueError("The tables have no rows.")
    return each


def _inferred_keys(each: list[Columns]) -> tuple[list[str], list[list[_Key]]]:
    """The columns that are surely settings, and what names each row of each run."""
    floats = [x for x in each[0] if any(table[x].dtype.kind == "f" for table in each)]
    # A float may be a setting or a measurement, so floats are tried only if the rest fall short.
    settings = [name for name in each[0] if name not in floats]
    keys = [_keys(table, settings) for table in each]
    if not _are_unique(keys):
        same = [x for x in floats if all(np.array_equal(t[x], each[0][x]) for t in each)]
        # A column with the same values in another order is as likely a setting as these are.
        sets = [x for x in floats if all(set(t[x]) == set(each[0][x]) for t in each)]
        keys = [_keys(table, settings + same) for table in each] if sets == same else keys
    if not _are_unique(keys) and len(floats) == 1 and all(own == keys[0] for own in keys):
        # A lone float is what was measured, so only their order can match the rows.
        keys = [[(row,) for row in range(len(own))] for own in keys]
    # A run may stop early. But if none has all the rows, a count may have been taken for a setting.
    fullest = set(max(keys, key=len))
    if not _are_unique(keys) or not all(fullest.issuperset(own) for own in keys):
        raise ValueError(
            "It is unclear which columns name a row and which were measured, so the rows of the "
            f"runs cannot be matched. Pass the settings as by=, from among {list(each[0])}."
        )
    return settings, keys


def _keys(table: Columns, names: list[str]) -> list[_Key]:
    # NaN, as for a setting that does not apply, must equal itself.
    columns = [[x if x == x else None for x in column_of(table, name).tolist()] for name in names]
    return list(zip(*columns, strict=True)) if names else [()] * _size(table)


def _are_unique(keys: list[list[_Key]]) -> bool:
    return all(len(set(own)) == len(own) for own in keys)


def _size(table: Columns) -> int:
    return len(next(iter(table.values())))


def _shared(name: str, values: list[np.ndarray]) -> np.ndarray:
    for x in values:
        if x.dtype.kind != "f" and (x != x[:1]).any():
            raise ValueError(
                f"The column {quote(name)} holds no numbers to average, and differs between rows "
                "that are matched. Add it to by=, or leave it out."
            )
    return np.concatenate([x[:1] for x in values])
