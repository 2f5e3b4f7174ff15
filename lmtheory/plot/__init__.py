"""Figures. Each function takes a result and an optional `ax`, and returns the axes.

Those that share a name with a function of `lt.experiments` draw its table as the report does.
Matplotlib is imported when a figure is drawn.
"""

from ._curves import curves
from ._experiments import (
    arithmetic_accuracy,
    belief_probe,
    bounds_by_prompt,
    copying_deviations,
    einstein_demonstrations,
    english_deviations,
    ginc_accuracy,
    hamming_shells,
    induction_circuit,
    loss_split,
    order_and_switch,
    pretraining_error,
    printed_bound_failures,
    regression_diversity,
    separated_paths,
    steps_and_answers,
    strategy_phases,
    task_diversity,
    trained_chain_of_thought,
    trained_few_shot,
)
from ._maps import attention, patching, phases
from ._simplex import simplex
from ._trajectory import trajectory

__all__ = [
    "arithmetic_accuracy",
    "attention",
    "belief_probe",
    "bounds_by_prompt",
    "copying_deviations",
    "curves",
    "einstein_demonstrations",
    "english_deviations",
    "ginc_accuracy",
    "hamming_shells",
    "induction_circuit",
    "loss_split",
    "order_and_switch",
    "patching",
    "phases",
    "pretraining_error",
    "printed_bound_failures",
    "regression_diversity",
    "separated_paths",
    "simplex",
    "steps_and_answers",
    "strategy_phases",
    "task_diversity",
    "trained_chain_of_thought",
    "trained_few_shot",
    "trajectory",
]
