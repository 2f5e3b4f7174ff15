"""The kernel that serves every family, and that the faster ones extend."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple, Protocol, TypeAlias, TypeVar, runtime_checkable

import equinox as eqx
import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int

from .._execution.options import Execution
from .._numerics.arrays import select, size_of
from .._numerics.limits import check_work
from .._numerics.logspace import float_dtype, least_finite, log_normalize, logsumexp
from .._numerics.loops import long_scan, redone
from .._numerics.sums import RunningSum
from .._text.tokens import PAD

T = TypeVar("T")

State: TypeAlias = Any
"""A pytree of fixed shape. In a family that gives `subfamily`, it has a leading task axis."""

Texts: TypeAlias = Int[Array, "batch time"]
"""Tokens that are in range, and padded on the right."""

Predictions: TypeAlias = tuple[Float[Array, "batch time+1 vocab"], Bool[Array, "batch time+1"]]
"""The next token's law after each prefix, and whether that prefix is possible."""

PlainLaws: TypeAlias = Callable[[State], tuple[Float[Array, "task vocab"], Float[Array, ""]]]
"""From a state to the next token's laws, and a floor under the logs of their entries above 0."""

Restarts: TypeAlias = Bool[Array, "batch time"] | None
"""Places whose token is not read, and after which every task starts afresh."""

Smoothed: TypeAlias = tuple[RunningSum, Float[Array, "batch time+1 task hidden"]]
"""log q(text | task), and each task's law of its hidden states given the whole text."""

Decoded: TypeAlias = tuple[RunningSum, Int[Array, "batch task time"]]
"""For each task, the greatest log q(states, text | task), and those states."""


@runtime_checkable
class Stepper(Protocol):
    """What a kernel needs of `AbstractTasks`."""

    @property
    def num_tasks(self) -> int: ...
    @property
    def vocab_size(self) -> int: ...
    def initial_state(self) -> State: ...
    def advance(self, state: State, token: Array, /) -> State: ...
    def next_log_probs(self, state: State, /) -> Array: ...
    def token_log_probs(self, state: State, token: Array, /) -> Array: ...
    def log_beliefs(self, state: State, /) -> Array: ...


class Progress(eqx.Module):
    """All that the Bayes reader keeps of one history."""

    state: State
    log_joint: RunningSum
    """log q(task, history)."""

    def after(self, tasks: Stepper, token: Int[Array, ""]) -> "Progress":
        """One token on. Padding changes nothing."""
        real, token = token != PAD, jnp.maximum(token, 0)
        log_probs = jnp.where(real, tasks.token_log_probs(self.state, token), 0.0)
        state = select(real, tasks.advance(self.state, token), self.state)
        return Progress(state, self.log_joint.add(log_probs))

    @property
    def possible(self) -> Bool[Array, " *batch"]:
        return ~jnp.all(jnp.isneginf(self.log_joint.total), axis=-1)

    @property
    def log_posterior(self) -> Float[Array, "*batch task"]:
        return log_normalize(self.log_joint.split()[0])

    def next_log_probs(self, tasks: Stepper) -> Float[Array, " vocab"]:
        log_posterior = self.log_posterior
        log_laws = tasks.next_log_probs(self.state).astype(log_posterior.dtype)
        return logsumexp(log_posterior[:, None] + log_laws, axis=0)


@dataclass(frozen=True)
class Kernel:
    """Reads a token at a time, in log space. A subclass overrides what it can do faster."""

    tasks: Stepper
    run: Execution

    def sums(self, tokens: Texts) -> RunningSum:
        """log q(tokens | task), `[batch, task]`."""
        return self.read(tokens)[0]

    def read(self, tokens: Texts, start: State = None) -> tuple[RunningSum, State]:
        """The same sums and the states after the tokens, going on from a batch of states."""
        nothing = jnp.zeros(self.tasks.num_tasks, float_dtype())
        end, _ = self.along(nothing, tokens, lambda _: None, start)
        return end.log_joint, end.state

    def predict(self, log_prior: Float[Array, " task"], tokens: Texts) -> Predictions:
        """What the reader predicts who has this prior, which need not be normalised."""
        return self.rows(log_prior, tokens, lambda x: (x.next_log_probs(self.tasks), x.possible))

    def trajectory(self, log_prior: Float[Array, " task"], tokens: Texts) -> RunningSum:
        """log q(task, prefix), `[batch, time + 1, task]`."""
        return self.rows(log_prior, tokens, lambda now: now.log_joint)

    def beliefs(
        self, log_prior: Float[Array, " task"], tokens: Texts
    ) -> tuple[RunningSum, Float[Array, "batch time+1 task hidden"]]:
        """The trajectory, and each task's law of its hidden state."""

        def observe(now: Progress) -> tuple[RunningSum, Array]:
            return now.log_joint, jnp.exp(self.tasks.log_beliefs(now.state).astype(float_dtype()))

        return self.rows(log_prior, tokens, observe)

    def smoothed(self, tokens: Texts, restarts: Restarts = None) -> Smoothed:
        raise self._no_way_back()

    def decoded(self, tokens: Texts, restarts: Restarts = None) -> Decoded:
        raise self._no_way_back()

    def plain_laws(self) -> PlainLaws:
        """For a loop in linear space. What can be prepared before the loop is prepared here."""

        def laws(state: State) -> tuple[Array, Array]:
            log_laws = self.tasks.next_log_probs(state).astype(float_dtype())
            return jnp.exp(log_laws), least_finite(log_laws)

        return laws

    def restarting(self) -> "Kernel":
        """This kernel with one more token, which has weight 1 and starts every task afresh."""
        return Kernel(_Restarting(self.tasks), self.run)

    def rows(self, log_prior: Array, tokens: Texts, observe: Callable[[Progress], T]) -> T:
        """`observe` after every prefix of every text, stacked to `[batch, time + 1, ...]`."""
        padded = jnp.pad(tokens, ((0, 0), (0, 1)), constant_values=PAD)
        return self.along(log_prior, padded, observe)[1]

    def along(
        self, log_prior: Array, tokens: Texts, observe: Callable[[Progress], T], start: State = None
    ) -> tuple[Progress, T]:
        """The progress after each text, and `observe` before each of its tokens."""
        check_work(
            tokens.shape[1] * self._step_operations(),
            "Reading a text of this length",
            "Every token passes over these tasks' whole state. Use shorter texts.",
        )

        def one(text: Int[Array, " time"], state: State) -> tuple[Progress, T]:
            state = self.tasks.initial_state() if state is None else state
            return self._scan(Progress(state, RunningSum.of(log_prior)), text, observe, len(tokens))

        return jax.vmap(one)(tokens, start)

    def lane(self, time: int, predicting: bool) -> int:
        """About how many numbers this holds at once for each pair of a text and a task."""
        return self._state_lane() + 3 * self.tasks.vocab_size

    def past(self, time: int) -> int:
        """About how many more it holds to look back over a text."""
        beliefs = jax.eval_shape(lambda: self.tasks.log_beliefs(self.tasks.initial_state()))
        return 4 * (time + 1) * beliefs.shape[1]

    def effort(self, predicting: bool) -> int:
        """About how many operations a token takes, in a loop that XLA would keep to one core."""
        return 8 * self.tasks.num_tasks * self.tasks.vocab_size

    def _no_way_back(self) -> TypeError:
        return TypeError(
            f"{type(self.tasks).__name__} does not say how its hidden states follow one another, "
            "so only beliefs, which look at the past alone, are known. Write it as lt.HMMTasks."
        )

    def _guarded(
        self, safe: Array, fast: T, exact: Callable[[Any], T], texts: Any, least: int = 0
    ) -> T:
        """`fast` for the texts that were `safe` in linear space, and `exact` for the others."""
        if not self.run.hopeful:
            return redone(safe, fast, exact, texts, least)
        (first, *rest), structure = jax.tree.flatten(fast)
        safe = jnp.expand_dims(safe, range(1, first.ndim))
        marked = [x | ~safe[..., 0] if x.dtype == bool else x for x in rest]  # And as possible.
        return jax.tree.unflatten(structure, [jnp.where(safe, first, jnp.nan), *marked])

    def _step_operations(self) -> int:
        """For one token and one task in `along`, where padding's choice of state copies it."""
        return self._state_size()

    def _state_lane(self) -> int:
        return 8 + 6 * self._state_size()

    def _state_size(self) -> int:
        size = size_of(jax.eval_shape(lambda: self.tasks.initial_state()))
        return -(-size // self.tasks.num_tasks)

    def _scan(
        self, start: Progress, text: Array, observe: Callable[[Progress], T], batch: int
    ) -> tuple[Progress, T]:
        def step(now: Progress, token: Int[Array, ""]) -> tuple[Progress, T]:
            return now.after(self.tasks, token), observe(now)

        return long_scan(step, start, text, PAD, batch)


class _Restarting(NamedTuple):
    tasks: Stepper

    @property
    def num_tasks(self) -> int:
        return self.tasks.num_tasks

    @property
    def vocab_size(self) -> int:
        return self.tasks.vocab_size + 1

    def initial_state(self) -> State:
        return self.tasks.initial_state()

    def advance(self, state: State, token: Array) -> State:
        after = self.tasks.advance(state, jnp.minimum(token, self.tasks.vocab_size - 1))
        return select(token == self.tasks.vocab_size, self.tasks.initial_state(), after)

    def next_log_probs(self, state: State) -> Array:
        return jnp.pad(self.tasks.next_log_probs(state), ((0, 0), (0, 1)))

    def token_log_probs(self, state: State, token: Array) -> Array:
        inner = self.tasks.token_log_probs(state, jnp.minimum(token, self.tasks.vocab_size - 1))
        return jnp.where(token == self.tasks.vocab_size, 0.0, inner)

    def log_beliefs(self, state: State) -> Array:
        return self.tasks.log_beliefs(state)
