"""Families that are made from one other family."""

import dataclasses
from typing import Any

import jax
from jaxtyping import Array, Float, Int, PRNGKeyArray

from .._arguments.module import replaced
from .._execution.options import Execution
from .solver import Solver
from .steps import State
from .structure import TextStructure
from .tasks import AbstractTasks

# A wrapper that overrides any of these may have another law than the family inside it.
_LAW = {
    *("num_tasks", "vocab_size", "text_structure", "initial_state", "advance", "next_log_probs"),
    *("token_log_probs", "log_likelihoods", "log_beliefs", "belief_vectors", "hidden_moves"),
}


class AbstractWrappedTasks(AbstractTasks):
    """A family that does whatever its field `tasks` does, but for the methods that you override.

    With none overridden it has the inner family's answers, draws and speed. Once you override one,
    the inner family's fast solver would give the old law, so the plain one is used. Its
    `text_structure()` is then the inner one, but no longer claims that the delimiter `resets`. To
    be tiled and sharded, such a wrapper must also give `subfamily`.

    The inner `advance` takes each token as if the inner law had written it. So a wrapper that
    overrides `next_log_probs` has no hidden states, unless it gives its own `log_beliefs`.

    An override might feed the inner family more tokens than the text has. So a wrapper with one
    passes `sized_for` on only if the inner family has no state until it is sized. To size any other
    family, give the wrapper a `sized_for` that sizes `self.tasks`.

    For example, to sharpen every task's law:

        class Sharpened(lt.AbstractWrappedTasks):
            def next_log_probs(self, state):
                return jax.nn.log_softmax(2 * self.tasks.next_log_probs(state))


        language = lt.Language(Sharpened(lt.zoo.markov_pool().tasks))
    """

    tasks: AbstractTasks
    """The inner family."""

    @property
    def num_tasks(self) -> int:
        return self.tasks.num_tasks

    @property
    def vocab_size(self) -> int:
        return self.tasks.vocab_size

    def text_structure(self) -> TextStructure:
        inner = self.tasks.text_structure()
        return inner if _only_forwards(self) else dataclasses.replace(inner, resets=False)

    def initial_state(self) -> State:
        return self.tasks.initial_state()

    def next_log_probs(self, state: State) -> Float[Array, "task vocab"]:
        return self.tasks.next_log_probs(state)

    def advance(self, state: State, token: Int[Array, ""]) -> State:
        return self.tasks.advance(state, token)

    def log_beliefs(self, state: State) -> Float[Array, "task hidden"]:
        if type(self).next_log_probs is not AbstractWrappedTasks.next_log_probs:
            raise TypeError(
                f"{type(self).__name__} changes the law of the tokens, so the beliefs of the "
                "inner family would be wrong. To change what hidden states emit, build lt.HMMTasks "
                "with those emissions. Or give the wrapper its own advance and log_beliefs."
            )
        return self.tasks.log_beliefs(state)

    def belief_vectors(self, state: State) -> Float[Array, "task hidden"]:
        own, base = type(self), AbstractWrappedTasks
        if (own.next_log_probs, own.log_beliefs) == (base.next_log_probs, base.log_beliefs):
            return self.tasks.belief_vectors(state)
        return super().belief_vectors(state)

    def token_log_probs(self, state: State, token: Int[Array, ""]) -> Float[Array, " task"]:
        return self._delegate.token_log_probs(state, token)

    def subfamily(self, indices: Int[Array, " part"] | Any) -> AbstractTasks | None:
        # An override may tell the tasks apart by their index, or by arrays of its own.
        part = self.tasks.subfamily(indices) if _only_forwards(self) else None
        return None if part is None else replaced(self, tasks=part)

    def sampler_start(self, key: PRNGKeyArray, task: Int[Array, ""]) -> Any:
        return self._delegate.sampler_start(key, task)

    def sampler_step(
        self, key: PRNGKeyArray, task: Int[Array, ""], carry: Any
    ) -> tuple[Int[Array, ""], Any]:
        return self._delegate.sampler_step(key, task, carry)

    def sampler_hidden(self, task: Int[Array, ""], carry: Any) -> Int[Array, ""]:
        return self._delegate.sampler_hidden(task, carry)

    def task_blocks(self) -> tuple[Any, ...]:
        # The inner blocks would choose their own solvers, and pass over one that is named here.
        chooses = type(self).choose_solver is not AbstractWrappedTasks.choose_solver
        return self.tasks.task_blocks() if _only_forwards(self) and not chooses else (self,)

    def sized_for(self, length: int) -> Any:
        if _only_forwards(self) or not _has_a_state(self.tasks):
            return replaced(self, tasks=self.tasks.sized_for(length))
        return self

    def length_limit(self) -> tuple[int, str] | None:
        most, limit = self.text_structure().max_length, self.tasks.length_limit()
        return None if most is None or limit is None else (most, limit[1])

    def allows_float64(self) -> bool:
        return _only_forwards(self) and self.tasks.allows_float64()

    def choose_solver(self, execution: Execution) -> Solver:
        return self._delegate.choose_solver(execution)

    @property
    def _delegate(self) -> Any:
        return self.tasks if _only_forwards(self) else super()


def bare(tasks: AbstractTasks) -> AbstractTasks:
    """The family inside any wrappers that only forward, for code that needs its tables."""
    while isinstance(tasks, AbstractWrappedTasks) and _only_forwards(tasks):
        tasks = tasks.tasks
    return tasks


def _only_forwards(wrapper: AbstractWrappedTasks) -> bool:
    classes = type(wrapper).__mro__
    # Every class between the wrapper and this base counts, since an override may be inherited.
    return all(_LAW.isdisjoint(vars(x)) for x in classes[: classes.index(AbstractWrappedTasks)])


def _has_a_state(tasks: AbstractTasks) -> bool:
    try:
        jax.eval_shape(lambda: tasks.initial_state())
    except ValueError:
        return False
    return True
