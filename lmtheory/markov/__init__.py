"""Learning from one long text: Markov sources, mixing times and uniform convergence."""

from ._bounds import accuracy_for, tokens_for, tokens_to_learn
from ._coupling import couple
from ._learners import fit_class, fit_model, fit_table
from ._risk import empirical_risk, largest_deviation, risk
from ._shift import NotConverged
from ._source import Source
from ._windows import Windows, windows

__all__ = [
    "NotConverged",
    "Source",
    "Windows",
    "accuracy_for",
    "couple",
    "empirical_risk",
    "fit_class",
    "fit_model",
    "fit_table",
    "largest_deviation",
    "risk",
    "tokens_for",
    "tokens_to_learn",
    "windows",
]
