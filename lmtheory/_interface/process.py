"""What a process states: each task's law of the next observation, given an input."""

import abc
from collections.abc import Callable
from typing import Any, ClassVar, TypeVar

import equinox as eqx
import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int, Shaped

from .._arguments.module import Module
from .._execution.options import Execution
from .._numerics.logspace import float_dtype
from .laws import AbstractLaw
from .solver import Solver
from .steps import State, Steps

P = TypeVar("P", bound="AbstractProcess")


class AbstractProcess(Module):
    """A family of laws q(y | x, the steps so far, task), for one sequence and all tasks at once.

    A subclass gives `num_tasks` and the three abstract methods, and every operation of `Reader`
    follows. The other methods are optional. For text, subclass `lt.AbstractTasks`, which has them
    all too.
    """

    num_tasks: eqx.AbstractVar[int]
    explains_inputs: ClassVar[bool] = False
    """Whether the inputs are evidence too. A law is then of x and y, and need not sum to 1."""

    @abc.abstractmethod
    def initial_state(self) -> State:
        """The state of every task before any step.

        Returns:
            Any pytree of arrays. It keeps its shapes and dtypes, so start a real number at `0.0`.
        """

    @abc.abstractmethod
    def next_law(self, state: State, x: Any) -> AbstractLaw:
        """What each task predicts of the next observation.

        Args:
            state: The state of every task.
            x: The next input, or None if there are none.

        Returns:
            A law with the leading axis `[task]`.
        """

    @abc.abstractmethod
    def after_step(self, state: State, step: Steps) -> State:
        """The state after one more step. A task that the step rules out must keep a valid one.

        Args:
            state: The state of every task.
            step: The input `.x` and the observation `.y`.

        Returns:
            A state of the same structure, with no NaN in it.
        """

    def step_log_probs(self, state: State, step: Steps) -> Float[Array, " task"]:
        """The log-probability or log-density of one observation. By default `next_law` gives it.

        Args:
            state: The state of every task.
            step: The input `.x` and the observation `.y`.

        Returns:
            One number for each task.
        """
        return self.next_law(state, step.x).log_prob(step.y)

    def step_hits(self, state: State, step: Steps) -> Shaped[Array, " task"] | None:
        """Which tasks gave a real observation a probability, where the others gave it a density.

        Such a task rules those others out. By default no law has a point mass.

        Args:
            state: The state of every task.
            step: The input `.x` and the observation `.y`.

        Returns:
            A flag for each task, or None. A task that is itself a mixture gives the change in the
            most hits that any of its live parts has had, which may be negative.
        """
        return None

    def check_steps(self, steps: Steps) -> None:
        """Raise an error for known input that makes no sense, such as an id that JAX would clamp.

        Args:
            steps: NumPy arrays `[..., time]`, as the user gave them to a `Reader`.
        """

    def log_beliefs(self, state: State) -> Float[Array, "task hidden"]:
        """The law of each task's hidden state, in a process that has one.

        Args:
            state: The state of every task.

        Returns:
            Log-probabilities `[task, hidden state]`, of the state behind the last observation.
        """
        raise TypeError(f"{type(self).__name__} has no hidden states, so it has no beliefs.")

    def belief_vectors(self, state: State) -> Float[Array, "task hidden"]:
        """What a reader's `beliefs` are made of. Override it if they may be negative, with no log.

        Args:
            state: The state of every task.

        Returns:
            A vector for each task. By default it is the law that `log_beliefs` gives.
        """
        return jnp.exp(self.log_beliefs(state).astype(float_dtype()))

    def has_hidden_states(self) -> bool:
        """Whether `belief_vectors` gives any. There is no need to override this.

        Returns:
            False if it raises `TypeError`.
        """
        try:
            count_beliefs(self)
        except TypeError:
            return False
        return True

    def hidden_moves(self, state: State, step: Steps) -> Float[Array, "task hidden hidden"]:
        """How one step moves the hidden state. With this, a reader can smooth and decode.

        Row 0 of the beliefs is the hidden state before any step, and `most_likely_states` sums that
        state out. If your first hidden state makes no move, keep a flag in the state, and give the
        first step a diagonal matrix.

        Args:
            state: The state of every task. Its beliefs must not be used, but the rest of it may.
            step: The input `.x` and the observation `.y`.

        Returns:
            Entry `[task, i, j]` is log q(y, the new hidden state j | the last one i).
        """
        raise TypeError(
            f"{type(self).__name__} does not say how its hidden states follow one another, so only "
            "beliefs, which look at the past alone, are known. Give it hidden_moves."
        )

    def subfamily(self, indices: Int[Array, " part"] | Any) -> Any:
        """These tasks alone, in this order, so that a reader can tile and shard the tasks.

        If every array has a leading task axis, return `jax.tree.map(lambda x: x[indices], self)`.
        The state must have such an axis too.

        Args:
            indices: Which tasks to keep. They may repeat, or be traced.

        Returns:
            A process with one task for each index. The default, None, keeps the tasks together.
        """
        return None

    def task_blocks(self) -> tuple[Any, ...]:
        """These tasks as several processes in a row, each of which is tiled and solved alone.

        The blocks' tasks must be held by the processes in this one's fields, in the same order.

        Returns:
            The blocks. By default there is one, this process.
        """
        return (self,)

    def sized_for(self, length: int) -> Any:
        """The same law on at most so many steps, for a state that grows with the sequence.

        A stream is not sized, since its length is unknown. See `length_limit`.

        Args:
            length: An upper bound, which may count padding.

        Returns:
            A process whose state has just enough room. By default, this one.
        """
        return self

    def length_limit(self) -> tuple[int, str] | None:
        """How many steps the state has room for, if that is limited. More are refused.

        Returns:
            That number and a sentence that says how to raise it, or None.
        """
        return None

    def with_tables(self) -> Any:
        """The same law and state, with whatever can be made before a loop over the steps.

        A reader calls this once for each tile, inside the compiled program, so gradients pass
        through it. The other methods must work without it too.

        Returns:
            By default this process, with the same done to every process in its fields.
        """
        return map_parts(self, lambda part: part.with_tables())

    def allows_float64(self) -> bool:
        """Whether a reader may run this code in float64 where JAX is set to float32.

        That is often faster, and keeps the digits of a long sequence. The results are rounded back.
        Code that draws random numbers should not allow it, as a key gives others in float64.

        Returns:
            By default, False.
        """
        return False

    def choose_solver(self, execution: Execution) -> Solver:
        """How a batch is read. Override it to name a faster solver.

        Args:
            execution: The reader's settings, to be passed on.

        Returns:
            By default the plain `Solver`, which reads a step at a time.
        """
        return Solver(self, execution)

    @property
    def law_size(self) -> int:
        """About how many numbers one task's `next_law` holds, for the memory budget."""
        return 4


def map_parts(process: P, function: Callable[[Any], Any]) -> P:
    """The process with a function applied to each of the processes that it holds."""

    # The root is a process too, and as a leaf it would end the walk at once.
    def is_part(node: Any) -> bool:
        return node is not process and isinstance(node, AbstractProcess)

    return jax.tree.map(lambda x: function(x) if is_part(x) else x, process, is_leaf=is_part)


def map_blocks(process: Any, function: Callable[[Any], Any]) -> Any:
    """The process with a function applied to what holds the tasks of each of its blocks."""
    if process.task_blocks()[0] is process:
        return function(process)
    return map_parts(process, lambda part: map_blocks(part, function))


def count_beliefs(process: AbstractProcess) -> int:
    """The pairs of a task and a hidden state. Without hidden states it raises `TypeError`."""
    process = process.sized_for(1)
    # The beliefs do not grow with the sequence, so the smallest state gives their shape.
    return jax.eval_shape(lambda: process.belief_vectors(process.initial_state())).size


def has_log_beliefs(process: AbstractProcess) -> bool:
    """Whether it has hidden states, and its beliefs are laws over them."""
    process = process.sized_for(1)
    try:
        jax.eval_shape(lambda: process.log_beliefs(process.initial_state()))
    except TypeError:
        return False
    return True


def require_same_layout(before: State, after: State, method: str) -> None:
    """Refuse a step that a loop could not carry, or would round to the first state's integers."""

    def layout(state: State) -> tuple:
        leaves, structure = jax.tree.flatten(state)
        return structure, [(x.shape, jnp.issubdtype(x.dtype, jnp.inexact)) for x in leaves]

    if layout(before) != layout(after):
        raise ValueError(
            f"{method} must keep the state's structure, shapes and kinds of number, "
            f"but turned {before} into {after}."
        )


def require_length(
    process: AbstractProcess, length: int, has: str = "A text has {:,} tokens"
) -> None:
    most, remedy = process.length_limit() or (length, "")
    if length > most:
        raise ValueError(f"{has.format(length)}, and these tasks allow {most:,}. {remedy}")
