"""Printing results, with users' text shown as the text that it is."""

import math
from collections.abc import Collection, Sequence
from typing import Any


def printable(text: str) -> str:
    """With control characters spelt out, so that they cannot steer the terminal."""
    return "".join(c if c.isprintable() else ascii(c)[1:-1] for c in text)


def print_table(
    rows: Sequence[Sequence[str]], *, title: str = "", right: Collection[int] = ()
) -> None:
    """The first row holds the headings, and the columns in `right` are aligned to the right."""
    from rich.console import Console
    from rich.table import Table
    from rich.text import Text

    console = Console(highlight=False)
    if title:
        console.print(Text(printable(title)))
    if rows:
        table = Table(box=None, header_style="bold", pad_edge=False)
        for index, name in enumerate(rows[0]):
            justify = "right" if index in right else "left"
            table.add_column(Text(printable(name)), justify=justify, overflow="fold")
        for cells in rows[1:]:
            table.add_row(*(Text(printable(cell)) for cell in cells))
        console.print(table)
        console.print()


def finite(value: Any) -> Any:
    """JSON has no infinity, so it becomes null."""
    if isinstance(value, dict):
        return {name: finite(entry) for name, entry in value.items()}
    if isinstance(value, list | tuple):
        return [finite(entry) for entry in value]
    return None if isinstance(value, float) and not math.isfinite(value) else value
