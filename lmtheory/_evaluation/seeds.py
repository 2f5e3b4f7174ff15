"""One table from the tables of several seeds."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from .._text.columns import Columns, column_of, distinct, rows_where


def across_seeds(tables: Sequence[Mapping[str, Any]] | Mapping[str, Any]) -> Columns:
    """Average the tables of several runs, with a band from the lowest run to the highest.

    Args:
        tables: Tables with the same rows, or one with a column `run`, such as the `history` of
            several models that were trained together.

    Returns:
        The same rows. A column of floats becomes its mean, and `<name>_low` and `<name>_high`
        become its range. The others must agree, and are kept.

    Example:
        ```python
        runs = [{"step": [0, 1], "kl": [0.5, 0.1]}, {"step": [0, 1], "kl": [0.5, 0.3]}]
        print(lt.across_seeds(runs)["kl_high"])
        # [0.5 0.3]
        ```
    """
    each: Any = tables
    if hasattr(each, "keys"):
        each = [rows_where(each, run=run) for run in distinct(each, "run")]
    if not len(each):
        raise ValueError("Give at least one table.")
    names, result = [name for name in each[0] if name != "run"], {}
    for name in names:
        if name.rpartition("_")[0] in names and name.endswith(("_low", "_high")):
            continue
        columns = [column_of(table, name) for table in each]
        if len({column.shape for column in columns}) > 1:
            raise ValueError(f"The tables have {[len(x) for x in columns]} rows, which must agree.")
        values = np.stack(columns)
        if values.dtype.kind == "f":
            ends = {f"{name}_low": values.min(axis=0), f"{name}_high": values.max(axis=0)}
            result |= {
                name: np.where((values == values[0]).all(0), values[0], values.mean(axis=0)),
                **ends,
            }
        elif (values == values[0]).all():
            result[name] = values[0]
        else:
            raise ValueError(
                f"The column {name!r} differs between the tables, so their rows do not match. If "
                "it is a measurement, make it floats."
            )
    return result
