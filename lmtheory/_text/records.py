"""Records in a file of JSON Lines, a JSON array or CSV, each with the place where it stands."""

import contextlib
import csv
import io
import json
import re
from collections.abc import Iterator, Sequence
from itertools import islice
from typing import Any, NamedTuple

from .names import canonical, quote, suggest

_CONTENT = re.compile(r"\S")
_RARE_IN_TEXT = "\t|"
"""Delimiters under which many files use no quoting at all, as GLUE's do."""
_LINES_BEFORE_HEADER = 20
_QUOTED = re.compile(r'"(?:[^"]|"")*+"')


class _Table(NamedTuple):
    delimiter: str
    above: int
    """The number of lines above the header."""
    width: int
    places: Sequence[int]
    header: list[str] | None


def json_records(
    text: str, name: str, expected: str, field: str = "text"
) -> Iterator[tuple[str, Any]]:
    """JSON values that follow one another, or the items of one array. `expected` is advice.

    The array may stand inside one object that is not itself a record, as it lacks `field`.
    """
    decoder, end, counted, line = json.JSONDecoder(), 0, 0, 1
    while content := _CONTENT.search(text, end):
        # Counted on from the last record, or a long file would take quadratic time.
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
        alone = not (_CONTENT.search(text, end) or _CONTENT.search(text, 0, counted))
        if isinstance(value, list):
            if not alone:
                raise ValueError(
                    f"{name}, line {line}: an array must be the whole file. {expected}"
                )
            yield from _items(value, f"the array at line {line}")
        elif alone and (key := _list_of_records(value, field, name)) is not None:
            yield from _items(value[key], quote(key))
        else:
            yield f"line {line}", value


def _items(records: list[Any], where: str) -> Iterator[tuple[str, Any]]:
    return ((f"item {item} of {where}", record) for item, record in enumerate(records, 1))


def _list_of_records(value: Any, field: str, name: str) -> str | None:
    """The key under which an object keeps its records, as BIG-bench does under "examples"."""

    def is_record(node: dict[str, Any]) -> bool:
        return folded(field) in map(folded, node)

    if not isinstance(value, dict) or is_record(value):
        return None
    lists = [key for key, x in value.items() if isinstance(x, list) and x and type(x[0]) is dict]
    # If no list has the field, the error about its first record can offer the nearest name.
    keys = [key for key in lists if is_record(value[key][0])] or lists
    if len(keys) > 1:
        raise ValueError(
            f"{name} has records under both {quote(keys[0])} and {quote(keys[1])}. Save the list "
            "that you want as a file of its own."
        )
    return keys[0] if keys else None


def csv_records(
    text: str, name: str, columns: Sequence[str | int]
) -> Iterator[tuple[str, list[str]]]:
    """The cells of these columns in each row that is not blank, without spaces around them.

    The columns' names settle what else would be a guess: the header is the first row that has
    them, under whichever delimiter makes it so. Columns that are given by number have no header.
    """
    names = [column for column in columns if isinstance(column, str)]
    numbers = [column for column in columns if isinstance(column, int)]
    table = _by_name(text, name, names) if names else _by_number(text, name, numbers)
    delimiter, above, width, places, header = table
    body = text.split("\n", above)[above]
    rows, line = _rows(body, delimiter, quoted=_has_quoting(body, name, table)), above + 1
    try:
        for row in rows:
            cells = [cell.strip() for cell in row]
            # The header is skipped wherever it stands, as in files that were joined end to end.
            if any(cells) and list(map(folded, cells)) != header:
                if len(cells) <= max(places) or any(cells[width:]):
                    raise ValueError(
                        f"{name}, line {line}: this row has {len(cells)} cells, and the "
                        f"{'header' if header else 'first'} has {width}. Put a text that holds "
                        f"{delimiter!r} in double quotes."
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


def _by_name(text: str, name: str, columns: Sequence[str]) -> _Table:
    widest: list[str] = []
    for above, line in enumerate(islice(io.StringIO(text), _LINES_BEFORE_HEADER)):
        for delimiter in _delimiters(name):
            row = next(_rows(line[: csv.field_size_limit()], delimiter, strict=False), [])
            names = list(map(folded, row))
            if all(folded(column) in names for column in columns):
                for column in (x for x in columns if names.count(folded(x)) > 1):
                    raise ValueError(f"{name} has two columns called {quote(column)}.")
                places = [names.index(folded(column)) for column in columns]
                return _Table(delimiter, above, len(names), places, names)
            widest = row if len(widest) < min(len(row), 2) else widest
    missing = next(x for x in columns if folded(x) not in map(folded, widest))
    raise ValueError(
        f"{name} has no column {quote(missing)}. {suggest(missing, widest)} If the file has no "
        "header, give the columns by number, from 0."
    )


def _by_number(text: str, name: str, places: Sequence[int]) -> _Table:
    """With no header to go by, the delimiter is the one that cuts every row alike."""
    widths = {delimiter: _first_width(text, delimiter) for delimiter in _delimiters(name)}
    tables = [_Table(x, 0, width, places, None) for x, width in widths.items()]
    cut = [table for table in tables if table.width > 1] or tables[:1]
    if not (wide := [table for table in cut if table.width > max(places)]):
        raise ValueError(
            f"{name} has no column {max(places)}: its first row has {max(widths.values())}, and "
            "they are counted from 0."
        )
    for table in (table for table in wide if table.delimiter == "\t"):
        return table  # Texts hold commas, but a tab is put there to part them.
    even = [table for table in wide if _is_even(text, name, table)]
    if len(even) > 1:
        raise ValueError(
            f"{name} can be cut into columns at {even[0].delimiter!r} or at "
            f"{even[1].delimiter!r}. Give it a header, and name the columns."
        )
    return (even or wide)[0]


def _first_width(text: str, delimiter: str) -> int:
    """Of the first row that is not blank. A cell in quotes may take it over several lines."""
    head = text[: csv.field_size_limit()]
    each = (True, False) if delimiter in _RARE_IN_TEXT else (True,)
    readings = (_rows(head, delimiter, quoted=quoted, strict=False) for quoted in each)
    firsts = (next((row for row in rows if "".join(row).strip()), []) for rows in readings)
    return next((len(row) for row in firsts if len(row) > 1), 1)


def _is_even(text: str, name: str, table: _Table) -> bool:
    rows = _rows(text, table.delimiter, quoted=_has_quoting(text, name, table))
    try:
        return all(len(row) == table.width for row in rows if "".join(row).strip())
    except csv.Error:
        return False


def _has_quoting(text: str, name: str, table: _Table) -> bool:
    """Whether quotes enclose cells, as a spreadsheet writes them, or are part of the text."""
    if table.delimiter not in _RARE_IN_TEXT or '"' not in text:
        return True
    lines = [line.split(table.delimiter) for line in text.split("\n")]
    if table.header and any(_QUOTED.fullmatch(cell.strip()) for cell in lines[0]):
        return True
    cells = [cell.strip() for line in lines for cell in line if '"' in cell]
    # Only a program that quotes cells writes a quote twice, and it leaves none astray.
    doubled = any('""' in cell[1:-1] for cell in cells if _QUOTED.fullmatch(cell))
    astray = not all(map(_QUOTED.fullmatch, cells))
    whole = [_is_row(line, table) for line in lines if "".join(line).strip()]
    start = _joins_rows(text, lines, table)
    if start is None:
        return doubled or not (astray and all(whole))
    if table.width > 1 and not doubled:
        return False
    if table.width == 1 and doubled:
        return True
    raise ValueError(
        f"{name}, line {table.above + start + 1}: a quotation opens here and runs over the next "
        "line. That is either one cell in quotes, or several rows whose quotes are part of their "
        "text. Save the file as CSV with commas, or as JSON Lines."
    )


def _joins_rows(text: str, lines: list[list[str]], table: _Table) -> int | None:
    """The first line at which quoting would make one row of several that are each complete."""
    rows, start = _rows(text, table.delimiter, strict=False), 0
    with contextlib.suppress(csv.Error):  # A quotation that never closes passes a cell's limit.
        for _ in rows:
            if sum(_is_row(line, table) for line in lines[start : rows.line_num]) > 1:
                return start
            start = rows.line_num
    return None


def _is_row(line: list[str], table: _Table) -> bool:
    """Whether it is complete. One that opens with a tab is more likely indented, in a cell."""
    return len(line) >= table.width and bool(line[0].strip())


def _delimiters(name: str) -> str:
    """The first is that of a file with one column."""
    return "\t,;|" if name.lower().endswith((".tsv", ".tab")) else ",;\t|"


def _rows(text: str, delimiter: str, *, quoted: bool = True, strict: bool = True) -> Any:
    quoting = csv.QUOTE_MINIMAL if quoted else csv.QUOTE_NONE
    return csv.reader(
        io.StringIO(text),
        delimiter=delimiter,
        quoting=quoting,
        skipinitialspace=True,
        strict=strict,
    )
