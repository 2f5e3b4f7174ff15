"""The report's sections, and the experiments behind each."""

import inspect
from collections.abc import Callable
from typing import Any, NamedTuple

from ... import experiments
from . import algorithm_sections, markov_sections, model_sections, reader_sections, theory_sections
from .page import Section


class Recipe(NamedTuple):
    write: Callable[..., Section]
    """From the result of each experiment."""
    experiments: tuple[str, ...]


SECTIONS = {
    "einstein": Recipe(reader_sections.einstein, ("einstein_demonstrations",)),
    "ginc": Recipe(reader_sections.ginc, ("ginc_accuracy",)),
    "steps": Recipe(reader_sections.steps, ("arithmetic_accuracy",)),
    "separation": Recipe(reader_sections.separation, ("separated_paths", "hamming_shells")),
    "pretraining": Recipe(model_sections.pretraining, ("pretraining_error",)),
    "trained": Recipe(model_sections.trained, ("trained_few_shot", "trained_chain_of_thought")),
    "diversity": Recipe(model_sections.diversity, ("task_diversity",)),
    "beliefs": Recipe(model_sections.beliefs, ("belief_probe",)),
    "composed": Recipe(algorithm_sections.composed, ("order_and_switch",)),
    "circuit": Recipe(algorithm_sections.circuit, ("induction_circuit",)),
    "phases": Recipe(algorithm_sections.phases, ("strategy_phases",)),
    "regression": Recipe(algorithm_sections.regression, ("regression_diversity",)),
    "markov": Recipe(markov_sections.markov, ("copying_deviations", "english_deviations")),
    "counterexample": Recipe(markov_sections.counterexample, ("printed_bound_failures",)),
    "information": Recipe(theory_sections.information, ("steps_and_answers", "loss_split")),
    "theorems": Recipe(theory_sections.theorems, ("bounds_by_prompt", "verdicts")),
}

_LENGTHS = tuple(4**power for power in range(4, 11))

FULL: dict[str, dict[str, Any]] = {
    "verdicts": {},
    "trained_chain_of_thought": {"num": 10_000, "steps": 4000},
    "strategy_phases": {
        "pools": (2, 8, 32, 128),
        "snapshots": (0, 10, 30, 100, 300, 1000),
        "num": 512,
        "runs": 3,
    },
    "regression_diversity": {"pools": (2, 4, 8, 16, 32, 64, 128, 256), "steps": 2000, "num": 4096},
    "order_and_switch": {"num": 4096, "steps": 2000},
    "induction_circuit": {"num": 2048, "steps": 2000, "runs": 4},
    "ginc_accuracy": {"lengths": (3, 5, 8, 10), "num": 10_000},
    "task_diversity": {"pools": (2, 4, 8, 16, 32, 64, 128, 256), "num": 4096, "steps": 3000},
    "pretraining_error": {"documents": _LENGTHS[:6], "repeats": 8, "steps": 1000},
    "trained_few_shot": {"num": 10_000, "steps": 4000},
    "belief_probe": {"num": 10_000, "steps": 4000},
    "loss_split": {"length": 64, "num": 10_000, "steps": 3000},
    "steps_and_answers": {"demonstrations": (0, 1, 2, 3, 4, 6, 8), "num": 40_000},
    "english_deviations": {"lengths": _LENGTHS, "num": 512},
    "bounds_by_prompt": {"demonstrations": tuple(range(8))},
    "einstein_demonstrations": {"demonstrations": tuple(range(9)), "num": 200_000},
    "arithmetic_accuracy": {"demonstrations": (0, 1, 2, 4, 8, 16), "num": 40_000},
    "separated_paths": {"num": 4000},
    "printed_bound_failures": {"num": 32_768},
    "hamming_shells": {"demonstrations": (0, 1, 2, 4, 8, 16, 32), "num": 20_000},
    "copying_deviations": {"lengths": _LENGTHS, "num": 1024},
}
"""What `--full` changes in each experiment's defaults.

They start in this order, about the longest first, so that the workers finish together.
"""


QUICK: dict[str, dict[str, Any]] = {
    "ginc_accuracy": {"demonstrations": (0, 1, 2, 4, 16), "num": 512},
    "task_diversity": {"pools": (2, 8, 128), "steps": 300},
    "pretraining_error": {"documents": (256, 2048, 16384)},
    "trained_few_shot": {"steps": 300},
    "belief_probe": {"steps": 300},
}
"""What a report without `--full` changes, so that a first run stays within 5 minutes on 2 cores."""


def settings(experiment: str, seed: int, full: bool) -> dict[str, Any]:
    """All of an experiment's arguments."""
    parameters = inspect.signature(getattr(experiments, experiment)).parameters
    chosen = {"seed": seed} | (FULL[experiment] if full else QUICK.get(experiment, {}))
    return {name: chosen.get(name, each.default) for name, each in parameters.items()}
