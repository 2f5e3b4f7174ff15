"""A process whose observations are tokens, and which has no inputs."""

import abc
from dataclasses import dataclass
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int, PRNGKeyArray

from .._arguments.limits import count, require
from .._arguments.parameters import lawful
from .._arguments.tables import is_traced, normalized
from .._execution.options import Execution
from .._numerics.arrays import select
from .._numerics.draws import categorical
from .._numerics.logspace import float_dtype
from .._numerics.sums import RunningSum
from .._text.tokens import PAD
from .laws import Categorical
from .process import AbstractProcess, require_same_layout
from .solver import Solver, solved
from .steps import Request, Solution, State, Steps
from .structure import TextStructure


class AbstractTasks(AbstractProcess):
    """A family of laws q(token | history, task), read one token at a time.

    A subclass gives `num_tasks`, `vocab_size`, `initial_state`, `next_log_probs` and `advance`, and
    every operation of `Language` follows. The other methods are optional, and so are those of
    `lt.extend.AbstractProcess`, such as `subfamily`, `log_beliefs` and `choose_solver`.
    `lt.testing.check_tasks` tests that all the methods describe one law.
    """

    vocab_size: eqx.AbstractVar[int]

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

        By default there is no delimiter, and a text is as long as `length_limit` allows.

        Returns:
            The layout of this family's texts.
        """
        return TextStructure(max_length=(self.length_limit() or [None])[0])

    def token_log_probs(self, state: State, token: Int[Array, ""]) -> Float[Array, " task"]:
        """log q(token | history, task) for one token: a column of `next_log_probs`.

        Args:
            state: The state of every task, from `initial_state` or `advance`.
            token: One id.

        Returns:
            One number for each task.
        """
        return self.next_log_probs(state)[:, token]

    def log_likelihoods(self, tokens: Int[Array, "batch time"]) -> Float[Array, "batch task"]:
        """log q(tokens | task) for whole texts, which are in range and padded on the right.

        Args:
            tokens: Ids `[batch, time]`.

        Returns:
            One number for each text and task.
        """
        solver = lawful(self).choose_solver(Execution())
        solver = solver.fallback() if isinstance(solver, _OwnScores) else solver  # Via super().
        return solved(solver, Request("scores", Steps.of_tokens(tokens))).log_likelihoods.value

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
        # `select` computes both sides, so `advance` must get a valid id even after the end.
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

    def check_contract(self) -> None:
        """Check the shapes of one step and, where its values are known, the first token's law.

        Whatever takes a family calls this, so that a slip gives an early and readable error. A
        family that is tested elsewhere may override it to do nothing, as the built-in ones do.
        """
        name, structure, small = type(self).__name__, self.text_structure(), self.sized_for(1)
        shape = count(self.num_tasks, "num_tasks", 1), count(self.vocab_size, "vocab_size", 1)
        require(structure, TextStructure, f"{name}.text_structure()")
        if structure.delimiter is not None and count(structure.delimiter, "delimiter") >= shape[1]:
            raise ValueError(f"{name}'s delimiter is {structure.delimiter}, which is not a token.")
        if structure.kinds != 1 and not structure.reserved:
            raise ValueError(f"{name} has several kinds of delimiter, so they must be reserved.")
        if structure.lengths and sum(structure.lengths) != structure.every:
            raise ValueError(f"{name}'s lengths of a query and its steps must add up to every.")
        if (limit := self.length_limit()) and limit[0] != structure.max_length:
            raise ValueError(f"{name}.text_structure() must have the max_length of length_limit().")
        before = jax.eval_shape(lambda: small.initial_state())
        after = jax.eval_shape(lambda: small.advance(small.initial_state(), jnp.int32(0)))
        require_same_layout(before, after, f"{name}.advance")
        log_probs = small.next_log_probs(small.initial_state())
        if log_probs.shape != shape:
            raise ValueError(
                f"{name}.next_log_probs must return [task, vocab] = {shape}, not {log_probs.shape}."
            )
        if not is_traced(log_probs):
            laws = np.exp(np.asarray(log_probs, np.float64))
            normalized(laws, f"exp({name}.next_log_probs(start))")

    # The process, in terms of the methods above.

    def next_law(self, state: State, x: Any) -> Categorical:
        return Categorical(self.next_log_probs(state))

    def step_log_probs(self, state: State, step: Steps) -> Float[Array, " task"]:
        return self.token_log_probs(state, step.y)

    def after_step(self, state: State, step: Steps) -> State:
        return self.advance(state, step.y)

    def choose_solver(self, execution: Execution) -> Solver:
        # The default `log_likelihoods` rounds each sum to one float, so only an override is called.
        is_default = type(self).log_likelihoods is AbstractTasks.log_likelihoods
        return (Solver if is_default else _OwnScores)(self, execution)

    @property
    def law_size(self) -> int:
        return self.vocab_size


@dataclass(frozen=True)
class _OwnScores(Solver):
    def solve(self, request: Request) -> Solution:
        if request.want != "scores":
            return super().solve(request)
        scores = self.process.log_likelihoods(request.steps.y)
        return Solution(RunningSum.of(scores.astype(float_dtype())))
