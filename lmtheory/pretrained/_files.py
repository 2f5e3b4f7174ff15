"""Demonstrations from the CSV or JSON Lines file that a user keeps them in."""

import json
import os
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from .._numerics.limits import require
from .._storage.text import one_line, read_text
from .._text.documents import MAX_BYTES, show
from .._text.names import canonical, quote, suggest
from .._text.records import csv_records, folded, json_records

_LOOKS_LIKE_JSON = re.compile(r'\s*(\[\s*)?\{\s*"')
_EXPECTED = 'Write each record as an object, such as {"text": "...", "label": "..."}.'


def load_demonstrations(
    path: str | os.PathLike[str], input: str, output: str | None = None
) -> list[str] | list[dict[str, str]]:
    """Read demonstrations, or a pool of them, for a `Spec`.

    Args:
        path: A CSV, TSV, JSON Lines or JSON file of up to 16 MiB.
        input: The column, or field, that holds each input.
        output: The one that holds each output. Without it, each input is a whole demonstration.

    Returns:
        A `{"input": ..., "output": ...}` for each row, or without `output` a text.
    """
    path, columns = Path(path).expanduser(), [input] if output is None else [input, output]
    for column in columns:
        require(column, str, "A column's name")
    with path.open("rb") as file:
        text = read_text(file, str(path), MAX_BYTES)
    is_json = path.suffix.lower() in (".json", ".jsonl", ".ndjson") or _LOOKS_LIKE_JSON.match(text)
    rows = []
    for place, cells in (_json_cells if is_json else csv_records)(text, str(path), columns):
        for column, cell in zip(columns, cells, strict=True):
            if not cell.strip():
                raise ValueError(f"{path}, {place}: {quote(column)} is empty.")
        rows.append(list(map(canonical, cells)))
    if not rows:
        raise ValueError(f"{path} holds no demonstrations.")
    return [x for (x,) in rows] if output is None else [{"input": x, "output": y} for x, y in rows]


def _json_cells(text: str, name: str, columns: list[str]) -> Iterator[tuple[str, list[str]]]:
    for place, record in json_records(text, name, _EXPECTED):
        if not isinstance(record, dict):
            raise ValueError(f"{name}, {place}: this is {show(record)}. {_EXPECTED}")
        yield place, [_field(record, column, f"{name}, {place}") for column in columns]


def _field(record: dict[str, Any], column: str, place: str) -> str:
    keys = [column] if column in record else [x for x in record if folded(x) == folded(column)]
    if len(keys) != 1:
        nearest = one_line(suggest(column, record))
        raise ValueError(f"{place}: there is no field {quote(column)}. {nearest}")
    value = record[keys[0]]
    if isinstance(value, list | dict):
        raise ValueError(f"{place}: {quote(column)} must be text, but is {show(value)}.")
    if value is None or value != value:  # pandas writes a missing value as null or NaN.
        return ""
    return value if isinstance(value, str) else json.dumps(value)  # Labels are often numbers.
