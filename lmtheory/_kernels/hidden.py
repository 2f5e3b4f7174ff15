"""The kernel of hidden Markov models, which picks an algorithm for the tables and the input."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any, TypeVar

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from equinox.internal import unvmap_all
from jax import lax
from jaxtyping import Array, Float

from .._numerics.logspace import (
    float_dtype,
    log_normalize,
)
from .._numerics.sums import RunningSum
from .._numerics.tables import Table, is_traced
from .._text.tokens import PAD
from . import filtering, hindsight
from .base import Decoded, Kernel, Predictions, Progress, Restarts, Smoothed, State, Texts
from .forms import EdgesEmit, Form, StatesEmit
from .forward import MAX_UNROLLED_STATES, Space
from .recursions import MAX_OPERATOR_ELEMENTS, ByEmitters, ByMatmul, ByWords, Recursion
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
        return self._score(tokens, self.form.log_initial[None], False)[0]

    def read(self, tokens: Texts, start: State = None) -> tuple[RunningSum, State]:
        if self._window(*tokens.shape) or tokens.shape[1] < 2 or not len(tokens):
            return super().read(tokens, start)
        if start is None:
            start = jax.tree.map(lambda x: x[None], self.tasks.initial_state())
        sums, log_filtered = self._score(tokens, self.form.log_vector(start), True)
        # A task that is ruled out has weight zero from there on, so any valid state will do.
        kept = ((tokens[:, :1] == PAD) | jnp.isneginf(sums.total))[..., None]
        states = jax.vmap(self.form.state)(log_normalize(log_filtered))
        return sums, jax.tree.map(lambda x, y: jnp.where(kept, x, y.astype(x.dtype)), start, states)

    def predict(self, log_prior: Float[Array, " task"], tokens: Texts) -> Predictions:
        generic = partial(super().predict, log_prior)
        if self._stepwise(tokens):
            return generic(tokens)
        *fast, safe = filtering.predictions(self._rows(tokens), log_prior)
        return self._guarded(safe, (fast[0], fast[1]), generic, tokens)

    def trajectory(self, log_prior: Float[Array, " task"], tokens: Texts) -> RunningSum:
        generic = partial(super().trajectory, log_prior)
        if self._stepwise(tokens):
            return generic(tokens)
        log_joint, _, safe = filtering.trajectories(self._rows(tokens), log_prior, False)
        return self._guarded(safe, log_joint, generic, tokens)

    def beliefs(self, log_prior: Float[Array, " task"], tokens: Texts) -> tuple[RunningSum, Array]:
        generic = partial(super().beliefs, log_prior)
        if self._stepwise(tokens):
            return generic(tokens)
        log_joint, beliefs, safe = filtering.trajectories(self._rows(tokens), log_prior, True)
        return self._guarded(safe, (log_joint, beliefs), generic, tokens)

    def smoothed(self, tokens: Texts, restarts: Restarts = None) -> Smoothed:
        def exact(some: Texts) -> Smoothed:
            return hindsight.smooth(hindsight.trellis(self._form, some), some, restarts)

        form = self._form
        if restarts is not None or isinstance(form, EdgesEmit):
            return exact(tokens)
        fast, safe = hindsight.smooth_plainly(form, tokens)
        return self._guarded(safe, fast, exact, tokens)

    def decoded(self, tokens: Texts, restarts: Restarts = None) -> Decoded:
        return hindsight.decode(hindsight.trellis(self._form, tokens), tokens, restarts)

    def restarting(self) -> Kernel:
        run = self.run._replace(parallel_in_time=False)
        return Hidden(super().restarting().tasks, run, self.form.restarting())

    def effort(self, predicting: bool) -> int:
        width = self._width or self._states
        return self.tasks.num_tasks * width * (width + self.tasks.vocab_size * predicting)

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

    def _algorithm(self, num_tokens: int) -> Callable[[Any, Space, Texts], Recursion]:
        if isinstance(self.form, EdgesEmit):
            return ByWords
        tasks, states, vocab_size = self.form.log_emissions.shape
        if self._width:
            # The packed table must fit, and cost less to make than the matmuls that it saves.
            packed = vocab_size * self._width
            if tasks * states * packed <= MAX_OPERATOR_ELEMENTS and packed <= num_tokens * states:
                return ByEmitters
        few = states - self.form.restarts <= _FEW_STATES
        fits = tasks * vocab_size * states**2 <= MAX_OPERATOR_ELEMENTS
        return ByWords if few and fits else ByMatmul

    def _score(self, tokens: Texts, log_start: Array, ends: bool) -> tuple[RunningSum, Any]:
        """The sums and, with `ends`, the logs of the filtered laws after the texts."""
        algorithm, form = self._algorithm(tokens.size), self._form
        log_start = jnp.broadcast_to(log_start, (len(tokens), *form.log_initial.shape))
        log_start = log_start.astype(float_dtype())

        def exact(rows: tuple[Array, Array]) -> tuple[RunningSum, Any]:
            def by(algorithm: Any) -> tuple[RunningSum, Any]:
                return filtering.scores(algorithm(form, Space(True), rows[0]), rows[1], ends)[:2]

            if algorithm is not ByEmitters:
                return by(algorithm)
            return lax.cond(unvmap_all(fast.suits), partial(by, algorithm), partial(by, ByMatmul))

        fast = algorithm(form, Space(False), tokens)
        sums, log_ends, safe = filtering.scores(fast, log_start, ends)
        least = _LEAST_SPARSE_LANES // self.tasks.num_tasks if self._width else 0
        return self._guarded(safe, (sums, log_ends), exact, (tokens, log_start), least)

    def _rows(self, tokens: Texts) -> Recursion:
        padded = jnp.pad(tokens, ((0, 0), (0, 1)), constant_values=PAD)
        return self._algorithm(tokens.size)(self._form, Space(False), padded)

    def _stepwise(self, tokens: Texts) -> bool:
        """Whether rows come from `_scan`: in parallel, or too few to repay making tables."""
        batch, time = tokens.shape
        return bool(self._window(batch, time + 1)) or tokens.size < self._states // 8

    @property
    def _form(self) -> Form:
        return jax.tree.map(lambda x: x.astype(float_dtype()) if eqx.is_array(x) else x, self.form)

    def _window(self, batch: int, time: int) -> int:
        """How many tokens are filtered at once, or 0 for one after another."""
        lanes, states = batch * self.tasks.num_tasks, self._states
        suits = jax.default_backend() != "cpu" and time >= _LONG and lanes * states**3 <= _IDLE
        asked = self.run.parallel_in_time
        if time < 2 or not lanes or not (suits if asked is None else asked):
            return 0
        cost = lanes * (states**3 + 8 * states**2 + 4 * self.tasks.vocab_size + 32)
        return max(2, min(self.run.room // cost, time, _LONGEST_WINDOW))
