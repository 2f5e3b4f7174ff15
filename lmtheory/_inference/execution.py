"""How a language's kernels are run. None of it changes an answer beyond rounding."""

from collections.abc import Callable
from typing import NamedTuple, TypeVar

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int

from .._numerics.logspace import float_dtype
from .._numerics.sums import RunningSum
from .._tasks.base import AbstractTasks, Progress, State, along, sums_of
from .._tasks.hidden import AbstractHiddenTasks, in_windows

T = TypeVar("T")

_LONGEST_WINDOW = 2**13
_LONG = 256
_IDLE = 2**18
"""Up to this many terms in the products for one token, an accelerator has arithmetic to spare."""


class Execution(NamedTuple):
    """A family's own kernels, or the parallel filter where that is asked for or would be faster."""

    memory_budget: int = 2**29
    parallel_in_time: bool | None = None

    def sums(self, tasks: AbstractTasks, tokens: Int[Array, "batch time"]) -> RunningSum:
        return (
            self.read(tasks, tokens)[0] if self._window(tasks, tokens) else sums_of(tasks, tokens)
        )

    def read(
        self, tasks: AbstractTasks, tokens: Int[Array, "batch time"]
    ) -> tuple[RunningSum, State]:
        if isinstance(tasks, AbstractHiddenTasks) and (window := self._window(tasks, tokens)):
            nothing = jnp.zeros(tasks.num_tasks, float_dtype())
            end, _ = in_windows(tasks, nothing, tokens, lambda _: None, window)
            return end.log_joint, end.state
        log_likelihoods, state = tasks._read(tokens)
        return log_likelihoods.astype(float_dtype()), state

    def along(
        self,
        tasks: AbstractTasks,
        log_prior: Float[Array, " task"],
        tokens: Int[Array, "batch time"],
        observe: Callable[[Progress], T],
    ) -> T:
        if isinstance(tasks, AbstractHiddenTasks) and (window := self._window(tasks, tokens)):
            return in_windows(tasks, log_prior, tokens, observe, window)[1]
        return along(tasks, log_prior, tokens, observe)

    def mixture_log_probs(
        self,
        tasks: AbstractTasks,
        log_prior: Float[Array, " task"],
        tokens: Int[Array, "batch time"],
    ) -> tuple[Array, Array]:
        if self._window(tasks, tokens):
            return self.along(
                tasks, log_prior, tokens, lambda now: (now.next_log_probs(tasks), now.possible)
            )
        return tasks._mixture_log_probs(log_prior, tokens)

    def _window(self, tasks: AbstractTasks, tokens: Int[Array, "batch time"]) -> int:
        """How many tokens are filtered at once, or 0 for one after another."""
        if not isinstance(tasks, AbstractHiddenTasks) or self.parallel_in_time is False:
            return 0
        (batch, time), states = tokens.shape, tasks._num_states
        lanes = batch * tasks.num_tasks
        suits = jax.default_backend() != "cpu" and time >= _LONG and lanes * states**3 <= _IDLE
        if not (suits or self.parallel_in_time):
            return 0
        cost = lanes * (states**3 + 8 * states**2 + 4 * tasks.vocab_size + 32)
        fitting = self.memory_budget // float_dtype().itemsize // cost
        return max(2, min(fitting, time + 1, _LONGEST_WINDOW))
