"""The tasks of several families, side by side."""

import dataclasses
import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, final

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int, PRNGKeyArray

from .._execution.options import Execution
from .._kernels.base import Decoded, Kernel, Predictions, Restarts, Smoothed, State, Texts
from .._kernels.merging import SetPrediction, merged_predictions
from .._numerics.logspace import float_dtype
from .._numerics.module import replaced
from .._numerics.sums import RunningSum
from .._storage.saving import saved_as
from .._text.tokens import PAD, lengths
from .base import AbstractTasks, has_hidden_states, kernel_of
from .contract import check_tasks
from .structure import TextStructure


class _Parts(NamedTuple):
    states: tuple[State, ...]
    length: Int[Array, ""]
    """The tokens read, if texts have a greatest length."""


@saved_as("union", parts=["families"])
@final
class UnionTasks(AbstractTasks):
    """The tasks of each family in turn, so that the reader weighs kinds of explanation.

    Texts end where the first of the families would end them. If some have hidden states, the rest
    count as having one, and the beliefs are padded with zeros to the most states.

    Args:
        *families: Families on one vocabulary.

    Example:
        ```python
        tasks = lt.UnionTasks(lt.zoo.markov_pool(3, 4).tasks, lt.DirichletTasks(4, 1, 1.0))
        language = lt.Language(tasks, prior=[0.2, 0.2, 0.2, 0.4])  # Known chains, or a new one.
        print(language.posterior([0, 1, 2, 3] * 16).dominant)
        # 3
        ```
    """

    families: tuple[AbstractTasks, ...]

    def __init__(self, *families: AbstractTasks) -> None:
        if not families:
            raise ValueError("UnionTasks needs at least one family.")
        for family in families:
            check_tasks(family)
        sizes = [family.vocab_size for family in families]
        if len(set(sizes)) > 1:
            raise ValueError(
                f"The families must share one vocabulary, but have {sizes} tokens. Pad the smaller "
                "tables with zeros, and put any Delimited around the whole union."
            )
        self.families = families

    @classmethod
    def _restore(cls, families: Any) -> "UnionTasks":
        return cls(*families)

    @property
    def num_tasks(self) -> int:
        return sum(family.num_tasks for family in self.families)

    @property
    def vocab_size(self) -> int:
        return self.families[0].vocab_size

    def text_structure(self) -> TextStructure:
        each = [family.text_structure() for family in self.families]
        longest = min((x.max_length for x in each if x.max_length is not None), default=None)
        first, *rest = (dataclasses.replace(x, resets=False, max_length=longest) for x in each)
        if any(other != first for other in rest):
            return TextStructure(max_length=longest)
        # The families may give a delimiter different chances, and then it is evidence.
        certain = not rest or (first.every is not None and first.kinds == 1)
        return dataclasses.replace(first, resets=certain and all(x.resets for x in each))

    def initial_state(self) -> _Parts:
        return _Parts(tuple(x.initial_state() for x in self.families), jnp.zeros((), jnp.int32))

    def next_log_probs(self, state: _Parts) -> Float[Array, "task vocab"]:
        return self._joined(state, lambda family, own: family.next_log_probs(own))

    def token_log_probs(self, state: _Parts, token: Int[Array, ""]) -> Float[Array, " task"]:
        return self._joined(state, lambda family, own: family.token_log_probs(own, token))

    def advance(self, state: _Parts, token: Int[Array, ""]) -> _Parts:
        pairs = zip(self.families, state.states, strict=True)
        return _Parts(tuple(x.advance(own, token) for x, own in pairs), state.length + self._counts)

    def log_beliefs(self, state: _Parts) -> Float[Array, "task hidden"]:
        each = [
            x.log_beliefs(own) if hidden else jnp.zeros((x.num_tasks, 1), float_dtype())
            for x, own, hidden in zip(self.families, state.states, self._hidden, strict=True)
        ]
        return _widened(each, 0, -jnp.inf)

    def sampler_start(self, key: PRNGKeyArray, task: Int[Array, ""]) -> _Parts:
        pairs = zip(self.families, self._own(task), strict=True)
        return _Parts(
            tuple(x.sampler_start(key, own) for x, own in pairs), jnp.zeros((), jnp.int32)
        )

    def sampler_step(
        self, key: PRNGKeyArray, task: Int[Array, ""], carry: _Parts
    ) -> tuple[Int[Array, ""], _Parts]:
        each = zip(self.families, self._own(task), carry.states, strict=True)
        tokens, carries = zip(*(x.sampler_step(key, own, at) for x, own, at in each), strict=True)
        token = jnp.where(self._ended(carry.length), PAD, self._chosen(task, tokens))
        return token, _Parts(carries, carry.length + self._counts)

    def sampler_hidden(self, task: Int[Array, ""], carry: _Parts) -> Int[Array, ""]:
        each = zip(self.families, self._own(task), carry.states, self._hidden, strict=True)
        states = [x.sampler_hidden(own, at) if hidden else 0 for x, own, at, hidden in each]
        return self._chosen(task, states)

    def _sized(self, length: int) -> AbstractTasks:
        return replaced(self, families=tuple(family._sized(length) for family in self.families))

    def _how_to_lengthen(self) -> str | None:
        shortest = min(self.families, key=lambda x: x.text_structure().max_length or np.inf)
        return shortest._how_to_lengthen()

    def _as_kernel(self, run: Execution) -> Kernel:
        return _SideBySide(self, run, [kernel_of(family, run) for family in self.families])

    @property
    def _starts(self) -> list[int]:
        return np.cumsum([0, *(family.num_tasks for family in self.families[:-1])]).tolist()

    @property
    def _counts(self) -> int:
        return int(self.text_structure().max_length is not None)

    @property
    def _hidden(self) -> list[bool]:
        found = [has_hidden_states(family) for family in self.families]
        if not any(found):
            raise TypeError("No family of this union has hidden states, so it has no beliefs.")
        return found

    def _ended(self, length: Array) -> Array:
        return length >= (self.text_structure().max_length or np.iinfo(np.int32).max)

    def _joined(self, state: _Parts, law: Callable[[AbstractTasks, State], Array]) -> Array:
        each = [x.astype(float_dtype()) for x in map(law, self.families, state.states)]
        return jnp.where(self._ended(state.length), -jnp.inf, jnp.concatenate(each))

    def _own(self, task: Int[Array, ""]) -> list[Array]:
        """The task's index in each family, or any valid one where it is not."""
        pairs = zip(self.families, self._starts, strict=True)
        return [jnp.clip(task - start, 0, family.num_tasks - 1) for family, start in pairs]

    def _chosen(self, task: Int[Array, ""], values: Sequence[Any]) -> Int[Array, ""]:
        part = jnp.sum(task >= jnp.array(self._starts, jnp.int32)) - 1
        return jnp.stack([jnp.asarray(value, jnp.int32) for value in values])[part]


@dataclass(frozen=True)
class _SideBySide(Kernel):
    """Each family keeps its own kernel."""

    tasks: UnionTasks
    parts: list[Kernel]

    def sums(self, tokens: Texts) -> RunningSum:
        return self._cut([part.sums(tokens) for part in self.parts], lengths(tokens))

    def read(self, tokens: Texts, start: State = None) -> tuple[RunningSum, State]:
        starts = [None] * len(self.parts) if start is None else start.states
        each = [part.read(tokens, own) for part, own in zip(self.parts, starts, strict=True)]
        length = lengths(tokens) * self.tasks._counts + (0 if start is None else start.length)
        return self._cut([x for x, _ in each], length), _Parts(tuple(x for _, x in each), length)

    def trajectory(self, log_prior: Float[Array, " task"], tokens: Texts) -> RunningSum:
        each = [part.trajectory(own, tokens) for part, own in self._with(log_prior)]
        return self._cut(each, _read(tokens))

    def predict(self, log_prior: Float[Array, " task"], tokens: Texts) -> Predictions:
        # A part's NaN could be lost in the merge, so none may leave its slow route out.
        run = self.run._replace(hopeful=False)
        parts = zip(self.tasks.families, self._with(log_prior), strict=True)
        each = [SetPrediction.of(kernel_of(x, run), own, tokens) for x, (_, own) in parts]
        _, log_probs, possible = functools.reduce(
            lambda x, y: merged_predictions(x, y, tokens), each
        )
        log_probs = jnp.where(self.tasks._ended(_read(tokens))[..., None], -jnp.inf, log_probs)
        return log_probs, possible & ~self.tasks._ended(_read(tokens) - 1)

    def smoothed(self, tokens: Texts, restarts: Restarts = None) -> Smoothed:
        def one(part: Kernel, hidden: bool) -> Smoothed:
            if hidden:
                return part.smoothed(tokens, restarts)
            shape = len(tokens), tokens.shape[1] + 1, part.tasks.num_tasks, 1
            return _plain_sums(part, tokens, restarts), jnp.ones(shape, float_dtype())

        sums, laws = zip(*map(one, self.parts, self.tasks._hidden), strict=True)
        return self._cut(sums, lengths(tokens)), _widened(laws, 2, 0.0)

    def decoded(self, tokens: Texts, restarts: Restarts = None) -> Decoded:
        def one(part: Kernel, hidden: bool) -> Decoded:
            if hidden:
                return part.decoded(tokens, restarts)
            unread = tokens == PAD if restarts is None else (tokens == PAD) | restarts
            states = jnp.where(unread, PAD, 0).astype(jnp.int32)[:, None]
            return _plain_sums(part, tokens, restarts), states.repeat(part.tasks.num_tasks, axis=1)

        sums, states = zip(*map(one, self.parts, self.tasks._hidden), strict=True)
        return self._cut(sums, lengths(tokens)), jnp.concatenate(states, axis=1)

    def lane(self, time: int, predicting: bool) -> int:
        return self._mean([part.lane(time, predicting) for part in self.parts])

    def past(self, time: int) -> int:
        pairs = zip(self.parts, self.tasks._hidden, strict=True)
        each = [part.past(time) if hidden else part.lane(time, False) for part, hidden in pairs]
        return super().past(time) + self._mean(each)

    def effort(self, predicting: bool) -> int:
        return sum(part.effort(predicting) for part in self.parts)

    def _mean(self, sizes: list[int]) -> int:
        total = sum(x * part.tasks.num_tasks for x, part in zip(sizes, self.parts, strict=True))
        return -(-total // self.tasks.num_tasks)

    def _with(self, log_prior: Array) -> list[tuple[Kernel, Array]]:
        return list(zip(self.parts, jnp.split(log_prior, self.tasks._starts[1:]), strict=True))

    def _cut(self, each: Sequence[RunningSum], length: Array) -> RunningSum:
        """The parts' sums side by side, with the texts that are too long ruled out."""
        sums = jax.tree.map(lambda *x: jnp.concatenate(x, axis=-1), *each)
        return sums.only_if(~self.tasks._ended(length - 1)[..., None])


def _read(tokens: Texts) -> Int[Array, "batch time+1"]:
    return jnp.minimum(
        jnp.arange(tokens.shape[1] + 1, dtype=jnp.int32)[None], lengths(tokens)[:, None]
    )


def _plain_sums(part: Kernel, tokens: Texts, restarts: Restarts) -> RunningSum:
    if restarts is None:
        return part.sums(tokens)
    return part.restarting().sums(jnp.where(restarts, part.tasks.vocab_size, tokens))


def _widened(each: Sequence[Array], axis: int, fill: float) -> Array:
    """Arrays joined along `axis`, with their last axes filled up to the longest."""
    most = max(x.shape[-1] for x in each)
    widths = ([(0, 0)] * (x.ndim - 1) + [(0, most - x.shape[-1])] for x in each)
    filled = [jnp.pad(x, own, constant_values=fill) for x, own in zip(each, widths, strict=True)]
    return jnp.concatenate(filled, axis=axis)
