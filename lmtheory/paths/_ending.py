"""Responses that end early. As in a `Language`, such a response is filled up with `eos`."""

from typing import Any, NamedTuple, final

import equinox as eqx
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int

from .._arguments.limits import count
from .._arguments.module import replaced
from .._interface.structure import TextStructure
from .._interface.tasks import AbstractTasks
from .._numerics.arrays import select
from .._tasks.built_in import AbstractBuiltInTasks, check_tasks
from ..extend import saved_as


class EndingState(NamedTuple):
    inner: Any
    ended: Bool[Array, " task"]


@saved_as("ending", settings=["eos"], parts=["tasks"], alone=False)
@final
class Ending(AbstractBuiltInTasks):
    """Tasks that write `eos` for ever once it has come, whichever of them wrote the first."""

    tasks: AbstractTasks
    eos: int = eqx.field(static=True)

    def __check_init__(self) -> None:
        check_tasks(self.tasks)
        if count(self.eos, "eos") >= self.vocab_size:
            raise ValueError(f"eos is {self.eos}, which is not a token.")

    @property
    def num_tasks(self) -> int:
        return self.tasks.num_tasks

    @property
    def vocab_size(self) -> int:
        return self.tasks.vocab_size

    def text_structure(self) -> TextStructure:
        return self.tasks.text_structure()  # `Roles` allows no delimiter after the end.

    def initial_state(self) -> EndingState:
        return EndingState(self.tasks.initial_state(), jnp.zeros(self.num_tasks, bool))

    def next_log_probs(self, state: EndingState) -> Float[Array, "task vocab"]:
        certain = jnp.where(jnp.arange(self.vocab_size) == self.eos, 0.0, -jnp.inf)
        return jnp.where(
            state.ended[:, None], certain[None], self.tasks.next_log_probs(state.inner)
        )

    def advance(self, state: EndingState, token: Int[Array, ""]) -> EndingState:
        # All tasks end together, so the first speaks for them.
        inner = select(state.ended[0], state.inner, self.tasks.advance(state.inner, token))
        return EndingState(inner, state.ended | (token == self.eos))

    def sized_for(self, length: int) -> AbstractTasks:
        return replaced(self, tasks=self.tasks.sized_for(length))


def unending(tasks: AbstractTasks) -> AbstractTasks:
    return tasks.tasks if isinstance(tasks, Ending) else tasks
