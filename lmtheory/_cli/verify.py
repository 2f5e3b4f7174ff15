"""`lmtheory verify`."""

import json
from typing import Any

from ..experiments._theorems import MEANING, verdict_rows, verdict_table
from ..theory._trial import Trial
from ..theory._verify import Verdict, chosen, verdicts
from .output import finite, print_table
from .progress import tracked


def run(only: list[str], seed: int, as_json: bool) -> bool:
    """Whether every corrected statement held."""
    ids = chosen(only or None)
    found = list(tracked(verdicts(ids, seed), len(ids), "Statements"))
    if as_json:
        print(json.dumps([_record(verdict) for verdict in found], indent=2, allow_nan=False))
    else:
        print_table(verdict_rows(verdict_table(found)), right=(2, 3, 5))
        for verdict in found:
            print_table([], title=verdict.note and f"{verdict.id}: {verdict.note}")
        print_table([], title=f"{MEANING} --json gives the witnesses and the mutants.")
    return not any(verdict.corrected and verdict.corrected.violated for verdict in found)


def _record(verdict: Verdict) -> Any:
    return finite(
        verdict._asdict()
        | {
            "corrected": verdict.corrected and _trial(verdict.corrected),
            "readings": {name: _trial(trial) for name, trial in verdict.readings.items()},
            "note": verdict.note,
        }
    )


def _trial(trial: Trial) -> dict[str, Any]:
    record = trial._asdict() | {"mutants": [mutant._asdict() for mutant in trial.mutants]}
    del record["vacuous"]
    return record | {"outcome": trial.outcome}
