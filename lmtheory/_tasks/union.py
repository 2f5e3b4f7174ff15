"""The tasks of several families, side by side."""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, final

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int, PRNGKeyArray

from .._arguments.module import replaced
from .._interface.structure import TextStructure
from .._interface.tasks import AbstractTasks
from .._numerics.logspace import float_dtype
from .._text.tokens import PAD
from ..extend import saved_as
from .built_in import AbstractBuiltInTasks, check_tasks


class _Parts(NamedTuple):
    states: tuple[Any, ...]
    length: Int[Array, ""]
    """The tokens read, if texts have a greatest length."""


@saved_as("union", parts=["families"])
@final
class UnionTasks(AbstractBuiltInTasks):
    """The tasks of each family in turn, so that the reader weighs kinds of explanation.

    Texts end where the first of the families would end them. If some have hidden states, the rest
    count as having one, and the beliefs are padded with zeros to the most states.

    Each family costs what it would alone, and is tiled and sharded as it would be alone.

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
    def from_saved(cls, families: Any) -> "UnionTasks":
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
        lengths = each[0].lengths if len({x.lengths for x in each}) == 1 else ()
        shared = {"resets": False, "max_length": longest, "lengths": lengths}
        first, *rest = (dataclasses.replace(x, **shared) for x in each)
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
        return self._beliefs(state, lambda x, own: x.log_beliefs(own), -jnp.inf, 0.0)

    def belief_vectors(self, state: _Parts) -> Float[Array, "task hidden"]:
        return self._beliefs(state, lambda x, own: x.belief_vectors(own), 0.0, 1.0)

    def sampler_start(self, key: PRNGKeyArray, task: Int[Array, ""]) -> _Parts:
        pairs = zip(self.families, self._own(task), strict=True)
        return _Parts(
            tuple(x.sampler_start(key, own) for x, own in pairs), jnp.zeros((), jnp.int32)
        )

    def sampler_step(
        self, key: PRNGKeyArray, task: Int[Array, ""], carry: _Parts
    ) -> tuple[Int[Array, ""], _Parts]:
        # The task is traced, so every family draws a token, and the task's own is then picked.
        each = zip(self.families, self._own(task), carry.states, strict=True)
        tokens, carries = zip(*(x.sampler_step(key, own, at) for x, own, at in each), strict=True)
        token = jnp.where(self._ended(carry.length), PAD, self._chosen(task, tokens))
        return token, _Parts(carries, carry.length + self._counts)

    def sampler_hidden(self, task: Int[Array, ""], carry: _Parts) -> Int[Array, ""]:
        each = zip(self.families, self._own(task), carry.states, self._hidden, strict=True)
        states = [x.sampler_hidden(own, at) if hidden else 0 for x, own, at, hidden in each]
        return self._chosen(task, states)

    def sized_for(self, length: int) -> AbstractTasks:
        return replaced(self, families=tuple(family.sized_for(length) for family in self.families))

    def length_limit(self) -> tuple[int, str] | None:
        shortest = min(self.families, key=lambda x: x.text_structure().max_length or np.inf)
        return shortest.length_limit()

    def task_blocks(self) -> tuple[AbstractTasks, ...]:
        # The reader ends every block's texts at the union's max_length, and widens their beliefs.
        return tuple(block for family in self.families for block in family.task_blocks())

    @property
    def _starts(self) -> list[int]:
        return np.cumsum([0, *(family.num_tasks for family in self.families[:-1])]).tolist()

    @property
    def _counts(self) -> int:
        # With no greatest length the count stays 0, so that searches can merge equal states.
        return int(self.text_structure().max_length is not None)

    @property
    def _hidden(self) -> list[bool]:
        found = [family.has_hidden_states() for family in self.families]
        if not any(found):
            raise TypeError("No family of this union has hidden states, so it has no beliefs.")
        return found

    def _beliefs(self, state: _Parts, read: Callable, zero: float, one: float) -> Array:
        each = [
            read(x, own) if hidden else jnp.full((x.num_tasks, 1), one, float_dtype())
            for x, own, hidden in zip(self.families, state.states, self._hidden, strict=True)
        ]
        most = max(x.shape[1] for x in each)
        wide = [jnp.pad(x, ((0, 0), (0, most - x.shape[1])), constant_values=zero) for x in each]
        return jnp.concatenate(wide)

    def _ended(self, length: Array) -> Array:
        return length >= (self.text_structure().max_length or np.iinfo(np.int32).max)

    def _joined(self, state: _Parts, law: Callable[[AbstractTasks, Any], Array]) -> Array:
        each = [x.astype(float_dtype()) for x in map(law, self.families, state.states)]
        return jnp.where(self._ended(state.length), -jnp.inf, jnp.concatenate(each))

    def _own(self, task: Int[Array, ""]) -> list[Array]:
        """The task's index in each family, or any valid one where it is not."""
        pairs = zip(self.families, self._starts, strict=True)
        return [jnp.clip(task - start, 0, family.num_tasks - 1) for family, start in pairs]

    def _chosen(self, task: Int[Array, ""], values: Sequence[Any]) -> Int[Array, ""]:
        part = jnp.sum(task >= jnp.array(self._starts, jnp.int32)) - 1
        return jnp.stack([jnp.asarray(value, jnp.int32) for value in values])[part]
