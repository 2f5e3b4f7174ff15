"""`lmtheory report`."""

import tempfile
from pathlib import Path

from rich.console import Console
from rich.progress import MofNCompleteColumn, Progress, SpinnerColumn, TextColumn, TimeElapsedColumn

from .._text.names import find
from . import markov_sections, model_sections, reader_sections
from .page import write_page

SECTIONS = {
    "einstein": reader_sections.einstein,
    "ginc": reader_sections.ginc,
    "steps": reader_sections.steps,
    "separation": reader_sections.separation,
    "pretraining": model_sections.pretraining,
    "trained": model_sections.trained,
    "diversity": model_sections.diversity,
    "beliefs": model_sections.beliefs,
    "markov": markov_sections.markov,
}


def run(folder: Path, only: list[str], seed: int) -> None:
    for name in only:
        find(name, list(SECTIONS), "section")
    # Find out that the folder cannot be written before the work, not after it.
    folder = folder.expanduser()
    folder.mkdir(parents=True, exist_ok=True)
    tempfile.TemporaryFile(dir=folder).close()

    names = [name for name in SECTIONS if name in only or not only]
    columns = (
        SpinnerColumn(),
        TextColumn("{task.description}"),
        MofNCompleteColumn(),
        TimeElapsedColumn(),
    )
    done = {}
    with Progress(*columns, console=Console(stderr=True), transient=True) as progress:
        bar = progress.add_task("", total=len(names))
        for name in names:
            progress.update(bar, description=name)
            done[name] = SECTIONS[name](seed)
            progress.console.print(f"finished {name}")
            progress.advance(bar)
    print(write_page(folder, done, seed))
