"""Tables as CSV that a spreadsheet shows and never runs."""

import csv
import io
from collections.abc import Mapping
from typing import Any

import numpy as np

_FORMULA_STARTS = ("=", "+", "-", "@")


def to_csv(table: Mapping[str, Any]) -> str:
    """Columns as CSV. Text that looks like a formula gets the apostrophe that marks it as text."""
    out = io.StringIO()
    writer = csv.writer(out, lineterminator="\n")
    columns = [np.asarray(column).tolist() for column in table.values()]
    for row in [list(table), *zip(*columns, strict=True)]:
        writer.writerow([_cell(value) for value in row])
    return out.getvalue()


def _cell(value: Any) -> Any:
    is_formula = isinstance(value, str) and value.lstrip().startswith(_FORMULA_STARTS)
    return f"'{value}" if is_formula else value
