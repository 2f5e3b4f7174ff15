"""One function for each experiment. Each returns a table, as a dict of NumPy columns."""

from ._bounds import bounds_by_prompt, verdicts
from ._chain_of_thought import arithmetic_accuracy, hamming_shells, separated_paths
from ._circuits import induction_circuit, strategy_phases
from ._composed import order_and_switch
from ._in_context import einstein_demonstrations, ginc_accuracy
from ._information import steps_and_answers
from ._long_texts import copying_deviations, english_deviations, printed_bound_failures
from ._regression import regression_diversity
from ._transformers import (
    belief_probe,
    loss_split,
    pretraining_error,
    task_diversity,
    trained_chain_of_thought,
    trained_few_shot,
)

__all__ = [
    "arithmetic_accuracy",
    "belief_probe",
    "bounds_by_prompt",
    "copying_deviations",
    "einstein_demonstrations",
    "english_deviations",
    "ginc_accuracy",
    "hamming_shells",
    "induction_circuit",
    "loss_split",
    "order_and_switch",
    "pretraining_error",
    "printed_bound_failures",
    "regression_diversity",
    "separated_paths",
    "steps_and_answers",
    "strategy_phases",
    "task_diversity",
    "trained_chain_of_thought",
    "trained_few_shot",
    "verdicts",
]
