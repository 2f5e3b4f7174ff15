"""The interface of a family of tasks, and the generic kernels that follow from it."""

import abc
from collections.abc import Callable
from typing import Any, NamedTuple, TypeAlias, TypeVar

import equinox as eqx
import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int, PRNGKeyArray

from .._numerics.arrays import select, size_of
from .._numerics.draws import categorical
from .._numerics.logspace import float_dtype, log_normalize, logsumexp
from .._numerics.loops import long_scan
from .._numerics.module import Module
from .._numerics.sums import RunningSum
from .._text.tokens import PAD
from .structure import TextStructure

T = TypeVar("T")

State: TypeAlias = Any
"""A pytree of fixed shape, with a leading task axis."""


class Footprint(NamedTuple):
    """About how many numbers a kernel holds at once."""

    table: int
    """For each task."""
    lane: int
    """For each pair of a sequence and a task."""


class AbstractTasks(Module):
    """A family of laws q(token | history, task), read one token at a time.

    A subclass gives `num_tasks`, `vocab_size` and the three abstract methods, and every operation
    of `Language` follows. The other methods have generic definitions, which a family overrides
    where it has a faster way. Their tokens are in range and padded on the right.
    """

    num_tasks: eqx.AbstractVar[int]
    vocab_size: eqx.AbstractVar[int]

    @abc.abstractmethod
    def initial_state(self) -> State:
        """The state of every task before any token."""

    @abc.abstractmethod
    def next_log_probs(self, state: State) -> Float[Array, "task vocab"]:
        """log q(token | history, task). Probability zero is `-inf`."""

    @abc.abstractmethod
    def advance(self, state: State, token: Int[Array, ""]) -> State:
        """The state after one more token, which is never padding.

        A task that the token rules out must keep a valid state, with no NaN in it.
        """

    def text_structure(self) -> TextStructure:
        """The delimiter, the length of an example and the greatest length, where there are any.

        By default there is no delimiter, and attributes named `every` and `max_length` are used.
        """
        known = "every", "max_length", "shown_steps"
        return TextStructure(**{name: getattr(self, name) for name in known if hasattr(self, name)})

    def token_log_probs(self, state: State, token: Int[Array, ""]) -> Float[Array, " task"]:
        """One column of `next_log_probs`."""
        return self.next_log_probs(state)[:, token]

    def log_beliefs(self, state: State) -> Float[Array, "task hidden"]:
        """The law of each task's hidden state, in a family that has one."""
        raise TypeError(f"{type(self).__name__} has no hidden states, so it has no beliefs.")

    def log_likelihoods(self, tokens: Int[Array, "batch time"]) -> Float[Array, "batch task"]:
        """log q(tokens | task)."""
        return self._sums(tokens).value

    def _sums(self, tokens: Int[Array, "batch time"]) -> RunningSum:
        """`log_likelihoods`, before they are rounded to one float each."""
        return self._read(tokens)[0]

    def _read(self, tokens: Int[Array, "batch time"]) -> tuple[RunningSum, State]:
        """The same sums, and the batch of states after the tokens."""

        def step(now: Progress, token: Int[Array, ""]) -> tuple[Progress, None]:
            return now.after(self, token), None

        start = Progress.start(self, jnp.zeros(self.num_tasks, float_dtype()))
        end, _ = jax.vmap(lambda text: long_scan(step, start, text, PAD, len(tokens)))(tokens)
        return end.log_joint, end.state

    def _mixture_log_probs(
        self, log_prior: Float[Array, " task"], tokens: Int[Array, "batch time"]
    ) -> tuple[Float[Array, "batch time+1 vocab"], Bool[Array, "batch time+1"]]:
        """The mixture's next-token law after each prefix, and whether that prefix is possible."""
        return along(self, log_prior, tokens, lambda now: (now.next_log_probs(self), now.possible))

    def _start_draw(self, key: PRNGKeyArray, task: Int[Array, ""]) -> Any:
        """What `_draw` carries while it samples from one task."""
        return self.initial_state()

    def _draw(
        self, key: PRNGKeyArray, task: Int[Array, ""], carry: Any
    ) -> tuple[Int[Array, ""], Any]:
        """One token of one task, or padding if it has ended, and the new carry."""
        token = categorical(key, self.next_log_probs(carry)[task])
        return token, select(token != PAD, self.advance(carry, jnp.maximum(token, 0)), carry)

    def _splits(self) -> bool:
        """Whether `_part` works. In a user's family nothing says which arrays belong to a task."""
        return False

    def _part(self, indices: Int[Array, " part"] | Any) -> "AbstractTasks":
        """The family of these tasks alone."""
        return jax.tree.map(lambda table: table[indices], self)

    def _built(self) -> "AbstractTasks":
        """The family with its tables at hand, for one that makes them when they are needed."""
        return self

    def _footprint(self, time: int, predicting: bool) -> Footprint:
        """With `predicting`, for kernels that need whole next-token laws."""
        state = -(-size_of(jax.eval_shape(self.initial_state)) // self.num_tasks)
        table = 6 * size_of(self) // self.num_tasks if self._splits() else 0
        needs_laws = predicting or type(self).token_log_probs is AbstractTasks.token_log_probs
        return Footprint(table, 8 + 6 * state + 3 * self.vocab_size * needs_laws)


def sums_of(tasks: AbstractTasks, tokens: Int[Array, "batch time"]) -> RunningSum:
    """log q(tokens | task), by the family's own `log_likelihoods` if it has one."""
    if type(tasks).log_likelihoods is AbstractTasks.log_likelihoods:
        return tasks._sums(tokens).astype(float_dtype())
    return RunningSum.of(tasks.log_likelihoods(tokens).astype(float_dtype()))


class Progress(eqx.Module):
    """All that the Bayes reader keeps of one history."""

    state: State
    log_joint: RunningSum
    """log q(task, history)."""

    @classmethod
    def start(cls, tasks: AbstractTasks, log_prior: Float[Array, " task"]) -> "Progress":
        return cls(tasks.initial_state(), RunningSum.of(log_prior))

    def after(self, tasks: AbstractTasks, token: Int[Array, ""]) -> "Progress":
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

    def next_log_probs(self, tasks: AbstractTasks) -> Float[Array, " vocab"]:
        log_posterior = self.log_posterior
        log_laws = tasks.next_log_probs(self.state).astype(log_posterior.dtype)
        return logsumexp(log_posterior[:, None] + log_laws, axis=0)


def along(
    tasks: AbstractTasks,
    log_prior: Float[Array, " task"],
    tokens: Int[Array, "batch time"],
    observe: Callable[[Progress], T],
) -> T:
    """`observe` after every prefix of every sequence, stacked to `[batch, time + 1, ...]`."""

    def step(now: Progress, token: Int[Array, ""]) -> tuple[Progress, T]:
        return now.after(tasks, token), observe(now)

    start = Progress.start(tasks, log_prior)
    padded = jnp.pad(tokens, ((0, 0), (0, 1)), constant_values=PAD)
    return jax.vmap(lambda text: long_scan(step, start, text, PAD, len(tokens))[1])(padded)
