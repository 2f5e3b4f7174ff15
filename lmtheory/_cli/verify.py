"""`lmtheory verify`."""

import json
import math
import sys
from collections.abc import Sequence
from typing import Any

import typer
from rich.console import Console
from rich.table import Table
from rich.text import Text

from ..theory._verify import Verdict, chosen, verdicts
from .output import printable
from .progress import each

MEANING = (
    "“Holds” means that no violation was found, not that the statement is proved. "
    "The ratio is the largest error / bound."
)


def run(only: list[str], seed: int, as_json: bool) -> bool:
    """Whether every corrected statement held."""
    try:
        ids = chosen(only or None)
    except ValueError as error:  # Status 1 is kept for a violation.
        print(f"error: {printable(str(error))}", file=sys.stderr)
        raise typer.Exit(2) from None
    running = verdicts(ids, seed)
    found = [next(running) for _ in each(ids)]
    if as_json:
        print(json.dumps([_record(verdict) for verdict in found], indent=2, allow_nan=False))
    else:
        head, *body = rows(found)
        table = Table(box=None, header_style="bold", pad_edge=False)
        for name in head:
            table.add_column(name, justify="right" if name in ("Cases", "Ratio") else "left")
        for cells in body:
            table.add_row(*map(Text, cells))
        console = Console(highlight=False)
        console.print(table)
        console.print(Text(f"\n{MEANING} --json gives the witnesses."))
    return not any(verdict.corrected and verdict.corrected.violated for verdict in found)


def rows(found: Sequence[Verdict]) -> list[list[str]]:
    def corrected(verdict: Verdict) -> str:
        if verdict.corrected is None:
            return ""
        word = "VIOLATED" if verdict.corrected.violated else "holds"
        return f"{word}, ratio {verdict.corrected.ratio:.3g}"

    body = [[x.id, x.verdict, f"{x.cases:,}", f"{x.ratio:.3g}", corrected(x)] for x in found]
    return [["Statement", "As printed", "Cases", "Ratio", "Corrected"], *body]


def _record(verdict: Verdict) -> Any:
    corrected = verdict.corrected and verdict.corrected._asdict()
    if corrected:
        del corrected["vacuous"]
    return _finite(verdict._asdict() | {"corrected": corrected})


def _finite(value: Any) -> Any:
    """JSON has no infinity, so it becomes null."""
    if isinstance(value, dict):
        return {name: _finite(entry) for name, entry in value.items()}
    if isinstance(value, list):
        return [_finite(entry) for entry in value]
    return None if isinstance(value, float) and not math.isfinite(value) else value
