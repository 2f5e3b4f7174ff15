"""`lmtheory verify`."""

import json
import sys
from collections.abc import Sequence
from typing import Any

import typer

from ..theory._verify import Verdict, chosen, verdicts
from .output import finite, print_table, printable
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
        print_table(rows(found), right=(2, 3))
        print_table([], title=f"{MEANING} --json gives the witnesses.")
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
    return finite(verdict._asdict() | {"corrected": corrected})
