"""The report's sections and the experiments behind each, gathered from their files."""

import importlib
import inspect
from typing import Any

from ...experiments._listing import SECTION_NAMES
from ...experiments._report import Experiment

_FILES = {x: importlib.import_module(f"lmtheory.experiments._{x}") for x in SECTION_NAMES}
WRITERS = {name: file.section for name, file in _FILES.items()}
SECTIONS = {name: [x.run.__name__ for x in file.EXPERIMENTS] for name, file in _FILES.items()}
EXPERIMENTS: dict[str, Experiment] = {
    x.run.__name__: x for file in _FILES.values() for x in file.EXPERIMENTS
}
QUICK = {name: x.quick for name, x in EXPERIMENTS.items()}
FULL = {name: x.full for name, x in EXPERIMENTS.items()}


def settings(experiment: str, seed: int, full: bool) -> dict[str, Any]:
    """All of an experiment's arguments."""
    parameters = inspect.signature(EXPERIMENTS[experiment].run).parameters
    chosen = {"seed": seed, **(FULL if full else QUICK).get(experiment, {})}
    return {name: chosen.get(name, each.default) for name, each in parameters.items()}
