"""Sweep over the experiments that are not yet done, and write the page as they finish."""

import contextlib
import functools
import sys
from pathlib import Path
from typing import Any

import jax

from ..._execution.cores import cores
from ..._interrupts import interruptible
from ..._storage.atomic import prepare_folder
from ..._sweeps.job import Failed, Finished
from ..._sweeps.running import Sweep
from ..._text.columns import Columns
from ..._text.names import find
from ...experiments._report import Result
from ..progress import tracked
from . import plan
from .environment import environment
from .page import Page, check_folder

_MOST_WORKERS = 4
"""Each takes about 1 GB, and with more the longest experiment sets the time."""


def run(folder: Path, names: list[str], seed: int, full: bool, jobs: int | None) -> None:
    for name in names:
        find(name, list(plan.SECTIONS), "section")
    wanted = names or (plan.OFFLINE if full else plan.BY_DEFAULT)
    chosen = {name: x for name, x in plan.SECTIONS.items() if name in wanted}
    needed = _in_order([name for each in chosen.values() for name in each])
    grid = [{"name": x, "arguments": y} for x in needed for y in plan.settings(x, seed, full)]
    # Find out that the folder cannot be written before the work, not after it.
    check_folder(folder := folder.expanduser(), needed)
    for each in folder, folder / "cache":
        prepare_folder(each, each)

    if jobs is None:
        jobs = min(cores(), _MOST_WORKERS) if jax.default_backend() == "cpu" else 1
    machine = environment()
    # `lt.sweep` would join the tables, and these have unlike columns. So this takes its outcomes.
    sweep = Sweep(functools.partial(_experiment, machine), grid, folder / "cache")
    page, done = Page(folder, chosen, {"seed": seed, "full": full, **machine}), dict(sweep.kept)
    left, failures = len(grid) - len(done), []
    kept = f" {len(done)} are kept from an earlier run." if done else ""
    _say(f"Running {left} of {len(grid)} experiments.{kept}")
    try:
        workers = jobs if min(jobs, left) > 1 else 0
        outcomes = sweep.run(None, workers, plainly=True)
        with interruptible(), contextlib.closing(outcomes):
            page.update(_results(grid, done))
            for index, outcome in tracked(outcomes, left, "Experiments"):
                name, was_empty = grid[index]["name"], not page.sections
                if isinstance(outcome, Failed):
                    failures.append(f"{name} failed with {outcome.cause}")
                    continue
                done[index] = outcome
                _say(f"[{len(done)}/{len(grid)}] {name}, {outcome.seconds:.0f} s")
                page.update(_results(grid, done))
                if was_empty and page.sections and len(done) < len(grid):
                    _say(f"{page.path} has its first section, and gets the others as they finish.")
    except KeyboardInterrupt:
        _say(f"Stopped with {len(done)} of {len(grid)} kept. The same command resumes.")
        raise
    if failures:
        raise ChildProcessError(
            f"{' '.join(failures)} The others are kept. The same command tries again, and with "
            "--jobs 1 takes less memory."
        )
    print(page.path)


def _experiment(machine: dict[str, Any], name: str, arguments: dict[str, Any]) -> Columns:
    """`machine` is part of the function, so that other code or versions do not share a result."""
    return plan.EXPERIMENTS[name].run(**arguments)


def _in_order(needed: list[str]) -> list[str]:
    """The longest first, so that workers finish together. One short one opens the page sooner."""
    first = min(needed, key=lambda name: plan.EXPERIMENTS[name].cost)
    return sorted(needed, key=lambda name: (name != first, -plan.EXPERIMENTS[name].cost))


def _results(grid: list[dict[str, Any]], done: dict[int, Finished]) -> dict[str, Result]:
    """Of each experiment that has all its seeds."""
    results = {}
    for name in dict.fromkeys(setting["name"] for setting in grid):
        own = [index for index, setting in enumerate(grid) if setting["name"] == name]
        if all(index in done for index in own):
            tables, seconds = zip(*(done[index] for index in own), strict=True)
            join = plan.EXPERIMENTS[name].over_seeds
            table = join(list(tables)) if join and len(own) > 1 else tables[0]
            results[name] = Result(name, grid[own[0]]["arguments"], table, sum(seconds), len(own))
    return results


def _say(line: str) -> None:
    print(line, file=sys.stderr, flush=True)
