"""Drawing documents: a task from the prior, then its tokens one by one."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax, random
from jaxtyping import Array, Int, PRNGKeyArray

from .._execution.compiling import compiled
from .._execution.devices import place
from .._interface.tasks import AbstractTasks
from .._numerics.arrays import in_pieces, size_of
from .._numerics.draws import categorical
from .._text.tokens import PAD
from .core import TextCore


class Sample(NamedTuple):
    """Sampled documents, padded after they end, and the task of each."""

    tokens: Int[Array, "num length"]
    tasks: Int[Array, " num"]


class StateSample(NamedTuple):
    """Sampled documents, the task of each, and the hidden state behind each token."""

    tokens: Int[Array, "num length"]
    tasks: Int[Array, " num"]
    states: Int[Array, "num length"]
    """As in row t + 1 of `beliefs`. Padding and delimiters have -1."""


@compiled
def sample(
    core: TextCore,
    key: PRNGKeyArray,
    num: int,
    length: int,
    tasks: Int[Array, " #num"] | Int[Array, ""] | None,
    with_states: bool = False,
) -> Any:
    family = core.parts.sized_for(length)

    def document(key: PRNGKeyArray, task: Int[Array, ""]) -> tuple[Array, Array | None]:
        def step(carry: tuple[Any, Array], position: Int[Array, ""]) -> tuple[tuple, tuple]:
            state, ended = carry
            # A key for each position, so that a token's draw does not depend on `length`.
            token, state = family.sampler_step(random.fold_in(token_key, position), task, state)
            token, hidden = jnp.where(ended, PAD, token), None
            if with_states:
                hidden = jnp.where(token == PAD, PAD, family.sampler_hidden(task, state))
            ended = (token == PAD) | core.is_eos(token) | core.is_full(position + 1)
            return (state, ended), (token, hidden)

        start_key, token_key = random.split(key)
        unknown = (task < 0) | (task >= len(core.log_prior))  # A bad traced id: no tokens.
        task = jnp.where(unknown, 0, _as_placed(core, task))
        start = family.sampler_start(start_key, task), unknown
        return lax.scan(step, start, jnp.arange(length, dtype=jnp.int32))[1]

    task_key, text_key = random.split(key)
    chosen = categorical(task_key, core.log_prior, (num,)) if tasks is None else tasks
    tasks = jnp.broadcast_to(chosen, (num,))
    # The keys are split before the texts are cut into pieces, so the budget changes no draw.
    keys = random.split(text_key, num)
    width = max(1, core.execution.room // _numbers_held(family, key))
    tokens, states = in_pieces(lambda ids: jax.vmap(document)(keys[ids], tasks[ids]), num, width)
    result = Sample(tokens, tasks) if states is None else StateSample(tokens, tasks, states)
    return place(result, core.execution.mesh)


def _as_placed(core: TextCore, task: Int[Array, ""]) -> Int[Array, ""]:
    """A sharded block ends with copies of its last task, which move the later blocks' ids up."""
    placed, first = task, 0
    for block in core.blocks(None)[:-1]:
        first += len(block.log_prior)
        copies = block.process.num_tasks - len(block.log_prior)
        placed += copies * (task >= first).astype(task.dtype)
    return placed


def _numbers_held(family: AbstractTasks, key: PRNGKeyArray) -> int:
    """For one text. A sampler may find every task's law to draw from one, so its trace is read."""

    def draw(task: Int[Array, ""]) -> Any:
        return family.sampler_step(key, task, family.sampler_start(key, task))

    traced, result = jax.make_jaxpr(draw, return_shape=True)(jnp.int32(0))
    largest = max(size_of([x.aval for x in equation.outvars]) for equation in traced.eqns)
    return 8 * size_of(result) + 4 * largest
