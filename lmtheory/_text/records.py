"""Records in a file of JSON Lines, a JSON array or CSV, each with the place where it stands."""

import csv
import io
import json
import re
from collections.abc import Iterator, Sequence
from itertools import islice
from typing import Any

from .names import canonical, quote, suggest

_CONTENT = re.compile(r"\S")
_DELIMITERS = ",;\t|"
_LINES_BEFORE_HEADER = 20


def json_records(text: str, name: str, expected: str) -> Iterator[tuple[str, Any]]:
    """JSON values that follow one another, or the items of one array. `expected` is advice."""
    decoder, end, counted, line = json.JSONDecoder(), 0, 0, 1
    while content := _CONTENT.search(text, end):
        line += text.count("\n", counted, content.start())
        counted = content.start()
        try:
            value, end = decoder.raw_decode(text, counted)
        except json.JSONDecodeError as error:
            if text[counted] not in '[{"':
                found = quote(text[counted : counted + 80].partition("\n")[0])
                raise ValueError(
                    f"{name}, line {line}: {found} is not JSON. A JSON file can hold no comment, "
                    "code fence or other text."
                ) from None
            raise ValueError(
                f"{name}, line {line}: the JSON that starts here is invalid or cut off. {error}"
            ) from None
        except (RecursionError, ValueError):
            raise ValueError(f"{name}, line {line}: the JSON is too deep or too long.") from None
        is_array = isinstance(value, list)
        if is_array and (text[:counted].strip() or _CONTENT.search(text, end)):
            raise ValueError(f"{name}, line {line}: an array must be the whole file. {expected}")
        for item, record in enumerate(value if is_array else [value], 1):
            place = f"item {item} of the array at line {line}" if is_array else f"line {line}"
            yield place, record


def csv_records(text: str, name: str, columns: Sequence[str]) -> Iterator[tuple[str, list[str]]]:
    """The cells of these columns in each row that is not blank, without spaces around them.

    The columns' names settle what else would be a guess: the header is the first row that has
    them, under whichever delimiter makes it so.
    """
    delimiter, above, header = _header(text, name, columns)
    places = [header.index(folded(column)) for column in columns]
    rows = _rows(text.split("\n", above)[above], delimiter, strict=True)
    line = above + 1
    try:
        for row in rows:
            cells = [cell.strip() for cell in row]
            if any(cells) and list(map(folded, cells)) != header:
                if len(cells) <= max(places) or any(cells[len(header) :]):
                    raise ValueError(
                        f"{name}, line {line}: this row has {len(cells)} cells, and the header has "
                        f"{len(header)}. Put a text that holds {delimiter!r} in double quotes."
                    )
                yield f"line {line}", [cells[place] for place in places]
            line = above + rows.line_num + 1
    except csv.Error as error:
        raise ValueError(
            f"{name}, line {line}: this row is not valid CSV ({error}). A cell that opens with a "
            "double quote must end with one, and a quote inside it is written twice."
        ) from None


def folded(name: str) -> str:
    """A column's name, whatever its case and the spaces around it."""
    return canonical(name).strip().casefold()


def _header(text: str, name: str, columns: Sequence[str]) -> tuple[str, int, list[str]]:
    """The delimiter, the number of lines above the header, and its names."""
    widest: list[str] = []
    for above, line in enumerate(islice(io.StringIO(text), _LINES_BEFORE_HEADER)):
        for delimiter in _DELIMITERS:
            row = next(_rows(line[: csv.field_size_limit()], delimiter, strict=False), [])
            names = list(map(folded, row))
            if all(folded(column) in names for column in columns):
                for column in (x for x in columns if names.count(folded(x)) > 1):
                    raise ValueError(f"{name} has two columns called {quote(column)}.")
                return delimiter, above, names
            widest = row if len(widest) < min(len(row), 2) else widest
    missing = next(x for x in columns if folded(x) not in map(folded, widest))
    raise ValueError(f"{name} has no column {quote(missing)}. {suggest(missing, widest)}")


def _rows(text: str, delimiter: str, *, strict: bool) -> Any:
    return csv.reader(io.StringIO(text), delimiter=delimiter, skipinitialspace=True, strict=strict)
