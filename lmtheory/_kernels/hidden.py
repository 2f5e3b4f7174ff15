"""The kernel of hidden Markov models, which picks an algorithm for the tables and the input."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import TypeVar

import jax
import numpy as np
from jaxtyping import Array, Float

from .._numerics.logspace import float_dtype
from .._numerics.sums import RunningSum
from .._numerics.tables import Table, is_traced
from . import hidden_scores
from .base import Kernel, Progress, Texts
from .forms import EdgesEmit, Form, StatesEmit
from .forward import MAX_UNROLLED_STATES, Scores, guarded
from .hidden_scores import MAX_OPERATOR_ELEMENTS
from .windows import in_windows

T = TypeVar("T")

_FEW_STATES = 6
_LEAST_SPARSE_LANES = 512
"""With fewer pairs of a text and a task, a step of the sparse kernel is mostly overhead."""
_LONGEST_WINDOW = 2**13
_LONG = 256
_IDLE = 2**18
"""Up to this many terms in the products for one token, an accelerator has arithmetic to spare."""


def sparse_width(log_emissions: Float[Table, "task state vocab"]) -> int | None:
    """The most states that can emit one token, if that is known and small."""
    states = log_emissions.shape[1]
    if is_traced(log_emissions) or states <= _FEW_STATES:
        return None
    width = int((np.asarray(log_emissions) > -np.inf).sum(axis=1).max())
    return width if width <= min(states // 3, MAX_UNROLLED_STATES) else None


@dataclass(frozen=True)
class Hidden(Kernel):
    form: Form

    def sums(self, tokens: Texts) -> RunningSum:
        if self._window(*tokens.shape):
            return super().sums(tokens)
        least = _LEAST_SPARSE_LANES // self.tasks.num_tasks if self._width else 0
        return guarded(self._scorer(tokens.size), tokens, least).astype(float_dtype())

    def lane(self, time: int, predicting: bool) -> int:
        matrix = self._states**2 if isinstance(self.form, EdgesEmit) else 0
        return self._state_lane() + 3 * (self.tasks.vocab_size * predicting + matrix)

    def _scan(
        self, start: Progress, text: Array, observe: Callable[[Progress], T], batch: int
    ) -> tuple[Progress, T]:
        if window := self._window(batch, len(text)):
            return in_windows(self.tasks, self.form, start, text, observe, window, batch)
        return super()._scan(start, text, observe, batch)

    @property
    def _states(self) -> int:
        return self.form.log_initial.shape[1]

    @property
    def _width(self) -> int | None:
        return self.form.width if isinstance(self.form, StatesEmit) else None

    def _scorer(self, num_tokens: int) -> "partial[Scores]":
        if isinstance(self.form, EdgesEmit):
            return partial(hidden_scores.by_words, *self.form)
        log_initial, log_transitions, log_emissions = tables = self.form[:3]
        tasks, states, vocab_size = log_emissions.shape
        if self._width:
            # The packed table must fit, and cost less to make than the matmuls that it saves.
            packed = vocab_size * self._width
            if tasks * states * packed <= MAX_OPERATOR_ELEMENTS and packed <= num_tokens * states:
                return partial(hidden_scores.by_emitters_if_sparse, *tables, self._width)
        if states <= _FEW_STATES and tasks * vocab_size * states**2 <= MAX_OPERATOR_ELEMENTS:
            log_edges = log_emissions.swapaxes(1, 2)[..., None] + log_transitions[:, None]
            return partial(hidden_scores.by_words, log_initial, log_edges)
        return partial(hidden_scores.by_matmul, *tables)

    def _window(self, batch: int, time: int) -> int:
        """How many tokens are filtered at once, or 0 for one after another."""
        lanes, states = batch * self.tasks.num_tasks, self._states
        suits = jax.default_backend() != "cpu" and time >= _LONG and lanes * states**3 <= _IDLE
        asked = self.run.parallel_in_time
        if time < 2 or not lanes or not (suits if asked is None else asked):
            return 0
        cost = lanes * (states**3 + 8 * states**2 + 4 * self.tasks.vocab_size + 32)
        return max(2, min(self.run.room // cost, time, _LONGEST_WINDOW))
