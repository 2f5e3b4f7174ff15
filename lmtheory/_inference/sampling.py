"""Drawing documents: a task from the prior, then its tokens one by one."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax, random
from jaxtyping import Array, Int, PRNGKeyArray

from .._numerics.arrays import in_pieces, size_of
from .._numerics.compiling import compiled
from .._numerics.devices import place
from .._numerics.draws import categorical
from .._numerics.logspace import float_dtype
from .._tasks.base import AbstractTasks
from .._text.tokens import PAD
from .mixture import Mixture


class Sample(NamedTuple):
    """Sampled documents, padded after they end, and the task of each."""

    tokens: Int[Array, "num length"]
    tasks: Int[Array, " num"]


@compiled
def sample(
    mixture: Mixture, key: PRNGKeyArray, num: int, length: int, tasks: Int[Array, " #num"] | None
) -> Sample:
    family = mixture.tasks

    def document(key: PRNGKeyArray, task: Int[Array, ""]) -> Int[Array, " length"]:
        def step(carry: tuple[Any, Array], position: Int[Array, ""]) -> tuple[tuple, Array]:
            state, ended = carry
            token, state = family._draw(random.fold_in(token_key, position), task, state)
            token = jnp.where(ended, PAD, token)
            return (state, (token == PAD) | mixture.is_eos(token)), token

        start_key, token_key = random.split(key)
        unknown = (task < 0) | (task >= family.num_tasks)  # Only a traced id gets here: no tokens.
        task = jnp.where(unknown, 0, task)
        start = family._start_draw(start_key, task), unknown
        return lax.scan(step, start, jnp.arange(length, dtype=jnp.int32))[1]

    task_key, text_key = random.split(key)
    chosen = categorical(task_key, mixture.log_weights, (num,)) if tasks is None else tasks
    tasks = jnp.broadcast_to(chosen, (num,))
    keys, carry = random.split(text_key, num), jax.eval_shape(family._start_draw, key, jnp.int32(0))
    row = (8 * size_of(carry) + 4 * family.vocab_size) * float_dtype().itemsize
    if type(family)._draw is AbstractTasks._draw:  # It finds every task's law to draw from one.
        row += 4 * family.num_tasks * family.vocab_size * float_dtype().itemsize
    width = max(1, mixture.execution.memory_budget // row)
    tokens = in_pieces(lambda ids: jax.vmap(document)(keys[ids], tasks[ids]), num, width)
    return place(Sample(tokens, tasks), getattr(family, "mesh", None))
