"""The interface of a family of tasks."""

import abc
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int, PRNGKeyArray

from .._execution.options import Execution
from .._execution.tiling import Footprint
from .._kernels.base import Kernel, State, Texts
from .._numerics.arrays import select, size_of
from .._numerics.draws import categorical
from .._numerics.laws import lawful
from .._numerics.logspace import float_dtype
from .._numerics.module import Module
from .._numerics.sums import RunningSum
from .._text.tokens import PAD
from .structure import TextStructure


class AbstractTasks(Module):
    """A family of laws q(token | history, task), read one token at a time.

    A subclass gives `num_tasks`, `vocab_size` and the three abstract methods, and every operation
    of `Language` follows. The other methods are optional. `subfamily` lets inference tile and shard
    the tasks, and `sampler_start` with `sampler_step` lets sampling follow one task alone.
    `lt.testing.check_tasks` tests that all the methods describe one law.
    """

    num_tasks: eqx.AbstractVar[int]
    vocab_size: eqx.AbstractVar[int]

    @abc.abstractmethod
    def initial_state(self) -> State:
        """The state of every task before any token.

        Returns:
            Any pytree of arrays.
        """

    @abc.abstractmethod
    def next_log_probs(self, state: State) -> Float[Array, "task vocab"]:
        """log q(token | history, task). Probability zero is `-inf`.

        Args:
            state: The state of every task, from `initial_state` or `advance`.

        Returns:
            Each task's log-law of the next token.
        """

    @abc.abstractmethod
    def advance(self, state: State, token: Int[Array, ""]) -> State:
        """The state after one more token, which is never padding.

        A task that the token rules out must keep a valid state, with no NaN in it.

        Args:
            state: The state of every task, from `initial_state` or `advance`.
            token: One id.

        Returns:
            A state of the same structure.
        """

    def text_structure(self) -> TextStructure:
        """The delimiter, the length of an example and the greatest length, where there are any.

        By default there is no delimiter, and a text may have any length.

        Returns:
            The layout of this family's texts.
        """
        return TextStructure()

    def token_log_probs(self, state: State, token: Int[Array, ""]) -> Float[Array, " task"]:
        """log q(token | history, task) for one token: a column of `next_log_probs`.

        Args:
            state: The state of every task, from `initial_state` or `advance`.
            token: One id.

        Returns:
            One number for each task.
        """
        return self.next_log_probs(state)[:, token]

    def log_beliefs(self, state: State) -> Float[Array, "task hidden"]:
        """The law of each task's hidden state, in a family that has one.

        Args:
            state: The state of every task, from `initial_state` or `advance`.

        Returns:
            Log-probabilities `[task, hidden state]`.
        """
        raise TypeError(f"{type(self).__name__} has no hidden states, so it has no beliefs.")

    def log_likelihoods(self, tokens: Int[Array, "batch time"]) -> Float[Array, "batch task"]:
        """log q(tokens | task) for whole texts, which are in range and padded on the right.

        Args:
            tokens: Ids `[batch, time]`.

        Returns:
            One number for each text and task.
        """
        return lawful(self)._as_kernel(Execution()).sums(tokens).value

    def subfamily(self, indices: Int[Array, " part"] | Any) -> "AbstractTasks | None":
        """The family of these tasks alone, in this order. The indices may repeat, or be traced.

        If every array has a leading task axis, return `jax.tree.map(lambda x: x[indices], self)`.
        The default, None, says that the tasks cannot be taken apart, so only texts are tiled.

        Args:
            indices: Which tasks to keep.

        Returns:
            A family with one task for each index, or None.
        """
        return None

    def sampler_start(self, key: PRNGKeyArray, task: Int[Array, ""]) -> Any:
        """What `sampler_step` carries, before the first token of one task's text.

        By default this is the state of every task, so a draw costs as much as scoring them all.

        Args:
            key: A JAX random key.
            task: The index of the task.

        Returns:
            Any pytree of arrays.
        """
        return self.initial_state()

    def sampler_step(
        self, key: PRNGKeyArray, task: Int[Array, ""], carry: Any
    ) -> tuple[Int[Array, ""], Any]:
        """Draw one token of one task, or `PAD` if its text has ended.

        Args:
            key: A JAX random key.
            task: The index of the task.
            carry: What `sampler_start` or the last `sampler_step` returned.

        Returns:
            The token, and the new carry.
        """
        token = categorical(key, self.next_log_probs(carry)[task])
        return token, select(token != PAD, self.advance(carry, jnp.maximum(token, 0)), carry)

    def sampler_hidden(self, task: Int[Array, ""], carry: Any) -> Int[Array, ""]:
        """The true hidden state behind the last token that `sampler_step` drew, from its carry.

        Args:
            task: The index of the task.
            carry: What `sampler_start` or the last `sampler_step` returned.

        Returns:
            The index of that state.
        """
        raise TypeError(f"{type(self).__name__} draws no hidden states: it has no sampler_hidden.")

    def _as_kernel(self, run: Execution) -> Kernel:
        """The kernel that knows this form of law. It picks its own algorithms."""
        return Kernel(self, run)

    def _built(self) -> "AbstractTasks":
        """The family with its tables at hand, for one that makes them when they are needed."""
        return self

    def _sized(self, length: int) -> "AbstractTasks":
        """The same law on texts of at most `length` tokens, perhaps with a smaller state."""
        return self

    def _how_to_lengthen(self) -> str | None:
        """If a text past `max_length` is a mistake, and not merely impossible, the way round."""
        return None


def has_hidden_states(tasks: AbstractTasks) -> bool:
    tasks = tasks._sized(1)
    try:
        jax.eval_shape(lambda: tasks.log_beliefs(tasks.initial_state()))
    except TypeError:
        return False
    return True


def require_length(tasks: AbstractTasks, length: int) -> None:
    if (remedy := tasks._how_to_lengthen()) is None:
        return
    if length > (most := tasks.text_structure().max_length or length):
        raise ValueError(f"A text has {length:,} tokens, and these tasks allow {most:,}. {remedy}")


def kernel_of(tasks: AbstractTasks, run: Execution) -> Kernel:
    """How inference reads texts under these tasks."""
    tasks = lawful(tasks)
    # The default `log_likelihoods` rounds each sum to one float, so only a user's own is called.
    if type(tasks).log_likelihoods is AbstractTasks.log_likelihoods:
        return tasks._as_kernel(run)
    return _OwnScores(tasks, run, tasks.log_likelihoods)


@dataclass(frozen=True)
class _OwnScores(Kernel):
    score: Callable[[Texts], Float[Array, "batch task"]]

    def sums(self, tokens: Texts) -> RunningSum:
        return RunningSum.of(self.score(tokens).astype(float_dtype()))


def footprint(
    tasks: AbstractTasks, run: Execution, time: int, predicting: bool, back: bool = False
) -> Footprint:
    """What the kernel holds for texts of this length.

    `predicting` needs whole next-token laws, and looking `back` needs the past.
    """
    found = []

    def lane(family: AbstractTasks) -> int:
        kernel = kernel_of(family, run)
        return kernel.past(time) if back else kernel.lane(time, predicting)

    def measure(ids: Int[Array, " 2"]) -> None:
        parts = [tasks.subfamily(ids[:size]) for size in (1, 2)]
        if parts[0] is None or parts[1] is None:
            found.append(Footprint(None, lane(tasks)))
            return
        one, two = parts[0]._built(), parts[1]._built()
        # Arrays that the tasks share cancel. Making a table takes as much room again.
        table, stored = size_of(two) - size_of(one), size_of(parts[1]) - size_of(parts[0])
        found.append(Footprint(6 * (table + abs(table - stored)), lane(one)))

    jax.eval_shape(measure, np.zeros(2, np.int32))
    return found[0]
