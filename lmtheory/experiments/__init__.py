"""One function for each experiment. Each returns a table, as a dict of NumPy columns."""

from ._chain_of_thought import arithmetic_accuracy, hamming_shells, separated_paths
from ._in_context import einstein_demonstrations, ginc_accuracy

__all__ = [
    "arithmetic_accuracy",
    "einstein_demonstrations",
    "ginc_accuracy",
    "hamming_shells",
    "separated_paths",
]
