"""Figures. Each function takes a result and an optional `ax`, and returns the axes.

Those that share a name with a function of `lt.experiments` draw its table as the report does.
Matplotlib is imported when a figure is drawn.
"""

from .._drawing.curves import curves
from .._drawing.maps import attention, patching, phases
from .._drawing.simplex import simplex
from .._drawing.trajectory import trajectory
from ..experiments._beliefs import draw as belief_probe
from ..experiments._circuit import draw as induction_circuit
from ..experiments._coin import draw_coherence as coin_coherence
from ..experiments._coin import draw_prior as coin_prior
from ..experiments._composed import draw as order_and_switch
from ..experiments._counterexample import draw as printed_bound_failures
from ..experiments._diversity import draw as task_diversity
from ..experiments._einstein import draw as einstein_demonstrations
from ..experiments._factors import draw as factors_or_joint
from ..experiments._ginc import draw as ginc_accuracy
from ..experiments._headline import draw as three_prompts
from ..experiments._hierarchy import draw as hierarchy_levels
from ..experiments._information import draw_ambiguity as steps_and_answers
from ..experiments._information import draw_loss as loss_split
from ..experiments._locality import draw as locality_of_steps
from ..experiments._markov import draw_copying as copying_deviations
from ..experiments._markov import draw_english as english_deviations
from ..experiments._parity import draw as parity_learning
from ..experiments._phases import draw as strategy_phases
from ..experiments._pretraining import draw as pretraining_error
from ..experiments._regression import draw as regression_diversity
from ..experiments._separation import draw_paths as separated_paths
from ..experiments._separation import draw_shells as hamming_shells
from ..experiments._steps import draw as arithmetic_accuracy
from ..experiments._suppression import draw as suppressed_task
from ..experiments._theorems import draw as bounds_by_prompt
from ..experiments._trained import draw_chain as trained_chain_of_thought
from ..experiments._trained import draw_few_shot as trained_few_shot
from ..experiments._transience import draw as context_or_weights

__all__ = [
    "arithmetic_accuracy",
    "attention",
    "belief_probe",
    "bounds_by_prompt",
    "coin_coherence",
    "coin_prior",
    "context_or_weights",
    "copying_deviations",
    "curves",
    "einstein_demonstrations",
    "english_deviations",
    "factors_or_joint",
    "ginc_accuracy",
    "hamming_shells",
    "hierarchy_levels",
    "induction_circuit",
    "locality_of_steps",
    "loss_split",
    "order_and_switch",
    "parity_learning",
    "patching",
    "phases",
    "pretraining_error",
    "printed_bound_failures",
    "regression_diversity",
    "separated_paths",
    "simplex",
    "steps_and_answers",
    "strategy_phases",
    "suppressed_task",
    "task_diversity",
    "three_prompts",
    "trained_chain_of_thought",
    "trained_few_shot",
    "trajectory",
]
