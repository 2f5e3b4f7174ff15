"""Printing results, with users' text shown as the text that it is."""

import math
from collections.abc import Collection, Sequence
from typing import Any

from rich.console import Console
from rich.table import Table
from rich.text import Text


def printable(text: str) -> str:
    """With control characters spelt out, so that they cannot steer the terminal."""
    return "".join(c if c.isprintable() else ascii(c)[1:-1] for c in text)


def as_table(rows: Sequence[Sequence[str]], right: Collection[int] = ()) -> Table:
    """The first row holds the headings. The columns in `right` hold numbers, which stay whole."""
    table = Table(box=None, header_style="bold", pad_edge=False)
    for index, name in enumerate(rows[0]):
        heading = Text(printable(name))
        if index in right:
            table.add_column(heading, justify="right", no_wrap=True, min_width=len(name))
        else:
            table.add_column(heading, overflow="fold")
    for cells in rows[1:]:
        table.add_row(*(Text(printable(cell)) for cell in cells))  # A `Text` is never markup.
    return table


def print_table(
    rows: Sequence[Sequence[str]], *, title: str = "", right: Collection[int] = ()
) -> None:
    console = Console(highlight=False)
    if title:
        console.print(Text(printable(title)))
    if rows:
        console.print(as_table(rows, right))
        console.print()


def finite(value: Any) -> Any:
    """JSON has no infinity, so it becomes null."""
    if isinstance(value, dict):
        return {name: finite(entry) for name, entry in value.items()}
    if isinstance(value, list | tuple):
        return [finite(entry) for entry in value]
    return None if isinstance(value, float) and not math.isfinite(value) else value
