"""`lmtheory verify`."""

import json
from typing import Any

from .._text.columns import Columns
from ..experiments.internal import verdict_table
from ..theory import Verdict
from ..theory.internal import chosen, verdicts
from .output import finite, print_table
from .progress import tracked

MEANING = (
    "“Holds” means that no violation was found, not that the statement is proved. "
    "The ratio is the largest error / bound."
)


def run(only: list[str], seed: int, as_json: bool) -> bool:
    """Whether every corrected statement held."""
    ids = chosen(only or None)
    found = list(tracked(verdicts(ids, seed), len(ids), "Statements"))
    if as_json:
        print(json.dumps([_record(verdict) for verdict in found], indent=2, allow_nan=False))
    else:
        print_table(rows(verdict_table(found)), right=(2, 3))
        for verdict in found:
            print_table([], title=verdict.note and f"{verdict.id}: {verdict.note}")
        print_table([], title=f"{MEANING} --json gives the witnesses.")
    return not any(verdict.corrected and verdict.corrected.violated for verdict in found)


def rows(table: Columns) -> list[list[str]]:
    names, body = ("id", "verdict", "cases", "ratio", "corrected", "corrected_ratio"), []
    for name, verdict, cases, ratio, word, after in zip(*(table[x] for x in names), strict=True):
        corrected = word and f"{word.replace('violated', 'VIOLATED')}, ratio {after:.3g}"
        body.append([name, verdict, f"{cases:,}", f"{ratio:.3g}", corrected])
    return [["Statement", "As printed", "Cases", "Ratio", "Corrected"], *body]


def _record(verdict: Verdict) -> Any:
    corrected = verdict.corrected and verdict.corrected._asdict()
    if corrected:
        del corrected["vacuous"]
    return finite(verdict._asdict() | {"corrected": corrected, "note": verdict.note})
