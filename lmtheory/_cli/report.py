"""`lmtheory report`."""

import tempfile
from pathlib import Path

from .._text.names import find
from . import markov_sections, model_sections, reader_sections, theory_sections
from .page import write_page
from .progress import each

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
    "theorems": theory_sections.theorems,
}


def run(folder: Path, only: list[str], seed: int) -> None:
    for name in only:
        find(name, list(SECTIONS), "section")
    # Find out that the folder cannot be written before the work, not after it.
    folder = folder.expanduser()
    folder.mkdir(parents=True, exist_ok=True)
    tempfile.TemporaryFile(dir=folder).close()

    names = [name for name in SECTIONS if name in only or not only]
    done = {name: SECTIONS[name](seed) for name in each(names, log=True)}
    print(write_page(folder, done, seed))
