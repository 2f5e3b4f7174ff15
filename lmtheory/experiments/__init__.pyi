# The report has a section for each of these files, under its name and in this order.
# ruff: noqa: I001
from ._headline import three_prompts as three_prompts
from ._parity import parity_learning as parity_learning
from ._locality import locality_of_steps as locality_of_steps
from ._einstein import einstein_demonstrations as einstein_demonstrations
from ._ginc import ginc_accuracy as ginc_accuracy
from ._steps import arithmetic_accuracy as arithmetic_accuracy
from ._separation import separated_paths as separated_paths
from ._separation import hamming_shells as hamming_shells
from ._pretraining import pretraining_error as pretraining_error
from ._trained import trained_few_shot as trained_few_shot
from ._trained import trained_chain_of_thought as trained_chain_of_thought
from ._diversity import task_diversity as task_diversity
from ._beliefs import belief_probe as belief_probe
from ._factors import factors_or_joint as factors_or_joint
from ._hierarchy import hierarchy_levels as hierarchy_levels
from ._composed import order_and_switch as order_and_switch
from ._circuit import induction_circuit as induction_circuit
from ._phases import strategy_phases as strategy_phases
from ._regression import regression_diversity as regression_diversity
from ._markov import copying_deviations as copying_deviations
from ._markov import english_deviations as english_deviations
from ._counterexample import printed_bound_failures as printed_bound_failures
from ._information import steps_and_answers as steps_and_answers
from ._information import loss_split as loss_split
from ._theorems import bounds_by_prompt as bounds_by_prompt
from ._theorems import verdicts as verdicts
