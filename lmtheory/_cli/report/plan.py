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
BY_DEFAULT = [name for name, file in _FILES.items() if getattr(file, "BY_DEFAULT", True)]
OFFLINE = [name for name, file in _FILES.items() if not getattr(file, "DOWNLOADS", False)]
QUICK = {name: x.quick for name, x in EXPERIMENTS.items()}
FULL = {name: x.full for name, x in EXPERIMENTS.items()}
FULL_SEEDS = 3


def settings(experiment: str, seed: int, full: bool) -> list[dict[str, Any]]:
    """All of an experiment's arguments, for each of its seeds."""
    parameters = inspect.signature(EXPERIMENTS[experiment].run).parameters
    seeds, sizes = (
        FULL_SEEDS if full and EXPERIMENTS[experiment].over_seeds else 1,
        FULL if full else QUICK,
    )
    # Two reports with different seeds share none.
    chosen = ({"seed": seeds * seed + i, **sizes.get(experiment, {})} for i in range(seeds))
    return [{name: x.get(name, y.default) for name, y in parameters.items()} for x in chosen]
