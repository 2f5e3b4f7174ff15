"""Demonstrations from the CSV or JSON file that a user keeps them in."""

import json
import os
import re
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from .._arguments.limits import count
from .._storage.text import one_line, read_text
from .._text.documents import MAX_BYTES, show
from .._text.names import canonical, quote, suggest
from .._text.records import csv_records, folded, json_records

_LOOKS_LIKE_JSON = re.compile(r'\s*(\[\s*)?\{\s*"|\s*\[\s*\[\s*"')
_EXPECTED = 'Write each record as an object, such as {"text": "...", "label": "..."}.'
_PAIR = ("input", "output")


def load_demonstrations(
    path: str | os.PathLike[str], input: str | int | None = None, output: str | int | None = None
) -> list[str] | list[dict[str, str]]:
    """Read demonstrations, or a pool of them, for a `Spec`.

    With no columns, the file has the columns "input" and "output", or is one JSON object that maps
    each input to its output.

    Cells may be parted by commas, semicolons, tabs or bars. The header is the first of 20 lines
    that has the named columns. Spaces around a cell are dropped. An empty cell, or a row that is
    too long, is an error that names its line.

    A file with tabs or bars may use no quoting at all, as GLUE's files do. Its quotes are kept as
    text if they are not where a spreadsheet would put them, or if they would join complete rows. A
    file with signs of both kinds is refused.

    Args:
        path: A CSV, TSV, JSON Lines or JSON file of up to 16 MiB.
        input: The column, or field, that holds each input. A number counts from 0, and says that
            the file has no header.
        output: The one that holds each output. Without it, each input is a whole demonstration.

    Returns:
        A `{"input": ..., "output": ...}` for each row, or with `input` alone a text.
    """
    path, columns = Path(path).expanduser(), _columns(input, output)
    with path.open("rb") as file:
        text = read_text(file, str(path), MAX_BYTES)
    is_json = path.suffix.lower() in (".json", ".jsonl", ".ndjson") or _LOOKS_LIKE_JSON.match(text)
    found = (_json_cells if is_json else csv_records)(text, str(path), columns)
    rows = []
    for place, cells in found if text.strip() else ():
        for column, cell in zip(columns, cells, strict=True):
            if not cell.strip():
                raise ValueError(f"{path}, {place}: {_called(column)} is empty.")
        rows.append(list(map(canonical, cells)))
    if not rows:
        raise ValueError(f"{path} holds no demonstrations.")
    if len(columns) == 1:
        return [x for (x,) in rows]
    return [{"input": x, "output": y} for x, y in rows]


def _columns(input: Any, output: Any) -> Sequence[str | int]:
    if input is None:
        if output is not None:
            raise ValueError("Give the column of the inputs too, and not only that of the outputs.")
        return _PAIR
    given = (input,) if output is None else (input, output)
    if all(isinstance(column, str) for column in given):
        return given
    if any(isinstance(column, str) for column in given):
        raise TypeError(f"Give both columns by name or both by number, not as {given}.")
    return [count(column, "A column that is not given by name") for column in given]


def _called(column: str | int) -> str:
    return quote(column) if isinstance(column, str) else f"column {column}"


def _json_cells(
    text: str, name: str, columns: Sequence[str | int]
) -> Iterator[tuple[str, list[str]]]:
    records = list(json_records(text, name, _EXPECTED, str(columns[0])))
    if len(records) == 1 and _is_map(*records[0], name, columns):
        pairs = json.loads(text, object_pairs_hook=list)  # A dict would lose a repeated input.
        records = [(f"key {quote(x)}", [x, y]) for x, y in pairs]
        columns = [_PAIR.index(x) if isinstance(x, str) else x for x in columns]
    for place, record in records:
        at = f"{name}, {place}"
        yield place, [_as_text(_field(record, column, at), column, at) for column in columns]


def _is_map(place: str, record: Any, name: str, columns: Sequence[str | int]) -> bool:
    """Whether a file's one object goes from inputs to outputs, and is not a single record."""
    if not place.startswith("line") or not isinstance(record, dict):
        return False
    names = [column for column in columns if isinstance(column, str)]
    if any(folded(x) in map(folded, record) for x in names):
        return False
    if any(isinstance(value, dict) for value in record.values()):
        return False
    if set(names) <= set(_PAIR):
        return True
    raise ValueError(
        f"{name} is one object, with no field {quote(names[0])}. If it maps each input to its "
        "output, name no columns. If it is a record, name its fields. "
        + one_line(suggest(names[0], record))
    )


def _field(record: Any, column: str | int, place: str) -> Any:
    if isinstance(column, int):
        if not isinstance(record, list) or column >= len(record):
            remedy = "Name its fields." if isinstance(record, dict) else "They count from 0."
            raise ValueError(f"{place}: {show(record)} has no column {column}. {remedy}")
        return record[column]
    if not isinstance(record, dict):
        lists = " Give the columns of lists by number, from 0." * isinstance(record, list)
        raise ValueError(f"{place}: this is {show(record)}. {_EXPECTED}{lists}")
    keys = [column] if column in record else [x for x in record if folded(x) == folded(column)]
    if len(keys) != 1:
        nearest = one_line(suggest(column, record))
        raise ValueError(f"{place}: there is no field {quote(column)}. {nearest}")
    return record[keys[0]]


def _as_text(value: Any, column: str | int, place: str) -> str:
    if isinstance(value, list | dict):
        raise ValueError(f"{place}: {_called(column)} must be text, but is {show(value)}.")
    if value is None or value != value:  # pandas writes a missing value as null or NaN.
        return ""
    return value if isinstance(value, str) else json.dumps(value)  # Labels are often numbers.
