"""Saying so when a text is more than float32 can hold."""

import inspect
import warnings
from collections.abc import Callable
from typing import Any

import numpy as np

from .._numerics.logspace import float_dtype
from .tables import is_traced

MOST_TOKENS = 2**17
MOST_NATS = 2**18
"""Each log in a float32 table is off by up to 6e-8 of its size, and the same way at each use. So
the log-odds drift in proportion to the evidence, however exactly it is summed."""


def warn_of_tokens(tokens: int, may_drift: Callable[[], bool] = lambda: True) -> None:
    """`may_drift` is asked only past the limit. It says no if the work is done in float64."""
    if float_dtype() == np.float32 and tokens > MOST_TOKENS and may_drift():
        _warn()


def warn_of_evidence(log_evidence: Any, may_drift: Callable[[], bool]) -> None:
    """For texts that are short enough, but of very unlikely tokens."""
    if float_dtype() == np.float32 and not is_traced(log_evidence):
        logs = np.asarray(log_evidence)
        if ((logs < -MOST_NATS) & (logs > -np.inf)).any() and may_drift():
            _warn()


def _warn() -> None:
    warnings.warn(
        f"A text has more than {MOST_TOKENS:,} steps, or a log-probability below -{MOST_NATS:,}, "
        "and this call has only float32's digits, as in jit or with trained or pickled tables. "
        "Their rounding can move a posterior by 0.001, and more as the text grows. Run "
        'jax.config.update("jax_enable_x64", True) at start-up, before the language is built.',
        RuntimeWarning,
        stacklevel=_own_frames(),
    )


def _own_frames() -> int:
    """The `stacklevel` of the user's call."""
    frame, level = inspect.currentframe(), 0
    while frame is not None and frame.f_globals.get("__name__", "").startswith("lmtheory."):
        frame, level = frame.f_back, level + 1
    return level
