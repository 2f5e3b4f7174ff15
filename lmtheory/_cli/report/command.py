"""Run what is not yet done, and write the page."""

import contextlib
import sys
from pathlib import Path
from typing import Any

import jax

from ..._execution.cores import cores
from ..._storage.atomic import prepare_folder
from ..._text.names import find
from ...experiments._report import Result
from ..progress import tracked
from . import plan, workers
from .page import check_folder, write_report
from .results import Store, environment


def run(folder: Path, names: list[str], seed: int, full: bool, jobs: int | None) -> None:
    for name in names:
        find(name, list(plan.SECTIONS), "section")
    chosen = {name: x for name, x in plan.SECTIONS.items() if name in names or not names}
    needed = [name for each in chosen.values() for name in each]
    longest_first = sorted(needed, key=lambda name: -plan.EXPERIMENTS[name].cost)
    settings = {name: plan.settings(name, seed, full) for name in longest_first}
    # Find out that the folder cannot be written before the work, not after it.
    check_folder(folder := folder.expanduser(), settings)
    for each in folder, folder / "cache":
        prepare_folder(each, each)

    if jobs is None:  # An accelerator belongs to one process.
        jobs = min(cores(), workers.MOST_BY_DEFAULT)
        jobs = jobs if jax.default_backend() == "cpu" else 1
    machine = environment()
    results = _results(settings, Store(folder / "cache", machine), jobs)

    sections = {name: plan.WRITERS[name](*(results[x] for x in chosen[name])) for name in chosen}
    in_order = [results[name] for name in needed]
    print(write_report(folder, sections, in_order, {"seed": seed, "full": full, **machine}))


def _results(settings: dict[str, dict[str, Any]], store: Store, jobs: int) -> dict[str, Result]:
    done = {name: result for name, x in settings.items() if (result := store.get(name, x))}
    left = {name: each for name, each in settings.items() if name not in done}
    kept = f" {len(done)} are kept from an earlier run." if done else ""
    _say(f"Running {len(left)} of {len(settings)} experiments.{kept}")
    try:
        with contextlib.closing(workers.run_all(left, jobs)) as running:
            for finished in tracked(running, len(left), "Experiments"):
                store.put(result := Result(*finished))
                done[result.experiment] = result
                _say(f"[{len(done)}/{len(settings)}] {result.experiment}, {result.seconds:.0f} s")
    except KeyboardInterrupt:
        _say(f"Stopped with {len(done)} of {len(settings)} kept. The same command resumes.")
        raise
    return done


def _say(line: str) -> None:
    print(line, file=sys.stderr, flush=True)
