"""Run what is not yet done, and write the page."""

import contextlib
import sys
from collections.abc import Generator
from pathlib import Path
from typing import Any

import jax

from ..._execution.cores import cores
from ..._storage.atomic import prepare_folder
from ..._text.names import find
from ...experiments._report import Result
from ..progress import tracked
from . import plan, workers
from .page import Page, check_folder
from .results import Store, environment


def run(folder: Path, names: list[str], seed: int, full: bool, jobs: int | None) -> None:
    for name in names:
        find(name, list(plan.SECTIONS), "section")
    chosen = {name: x for name, x in plan.SECTIONS.items() if name in names or not names}
    needed = [name for each in chosen.values() for name in each]
    settings = {name: plan.settings(name, seed, full) for name in _in_order(needed)}
    # Find out that the folder cannot be written before the work, not after it.
    check_folder(folder := folder.expanduser(), settings)
    for each in folder, folder / "cache":
        prepare_folder(each, each)

    if jobs is None:  # An accelerator belongs to one process.
        jobs = min(cores(), workers.MOST_BY_DEFAULT)
        jobs = jobs if jax.default_backend() == "cpu" else 1
    machine = environment()
    page, done = Page(folder, chosen, {"seed": seed, "full": full, **machine}), {}
    try:
        with contextlib.closing(_results(settings, Store(folder / "cache", machine), jobs)) as each:
            for results in each:
                done |= {result.experiment: result for result in results}
                was_empty = not page.sections
                page.update(done)
                if was_empty and page.sections and len(done) < len(settings):
                    _say(f"{page.path} has its first section, and gets the others as they finish.")
    except KeyboardInterrupt:
        _say(f"Stopped with {len(done)} of {len(settings)} kept. The same command resumes.")
        raise
    print(page.path)


def _in_order(needed: list[str]) -> list[str]:
    """The longest first, so that workers finish together. The page's first comes before them."""
    return [needed[0], *sorted(needed[1:], key=lambda name: -plan.EXPERIMENTS[name].cost)]


def _results(
    settings: dict[str, dict[str, Any]], store: Store, jobs: int
) -> Generator[list[Result], None, None]:
    """Those that were kept, and then each of the others as it finishes."""
    done = {name: result for name, x in settings.items() if (result := store.get(name, x))}
    left = {name: each for name, each in settings.items() if name not in done}
    kept = f" {len(done)} are kept from an earlier run." if done else ""
    _say(f"Running {len(left)} of {len(settings)} experiments.{kept}")
    yield list(done.values())
    with contextlib.closing(workers.run_all(left, jobs)) as running:
        for count, finished in enumerate(tracked(running, len(left), "Experiments"), len(done) + 1):
            store.put(result := Result(*finished))
            _say(f"[{count}/{len(settings)}] {result.experiment}, {result.seconds:.0f} s")
            yield [result]


def _say(line: str) -> None:
    print(line, file=sys.stderr, flush=True)
