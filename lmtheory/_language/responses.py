"""The law of every response of a given length, by walking the tree of their prefixes."""

import math
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float, Int

from .._arguments.limits import WORKING_ELEMENTS, check_power, check_size, count
from .._execution.compiling import compiled
from .._interface.laws import Categorical
from .._numerics.arrays import size_of
from .._numerics.sums import RunningSum
from .._reader.cursor import Cursor, ahead, flat
from .._text.tokens import PAD
from .core import Progress, TextCore

MAX_RESPONSES = 2**24
MAX_RESPONSE_LENGTH = 24


def check_responses(vocab_size: int, length: int, batch_shape: tuple[int, ...]) -> int:
    """`length` as an integer, if that many responses can be listed."""
    length = count(length, "length")
    remedy = "Score the responses that you need with response_log_prob."
    size = check_power(vocab_size, length, "responses", remedy, MAX_RESPONSES)
    # With a vocabulary of one token, the count of responses alone sets no limit.
    if length > MAX_RESPONSE_LENGTH:
        raise ValueError(f"length is {length}, and the limit is {MAX_RESPONSE_LENGTH}. {remedy}")
    check_size((*batch_shape, size), "The law of the responses", "Pass fewer prompts at a time.")
    return length


@compiled
def all_log_probs(
    core: TextCore, cursor: Cursor, length: int
) -> Float[Array, "*batch_then_response"]:
    vocab_size = core.parts.vocab_size
    tokens = jnp.arange(vocab_size, dtype=jnp.int32)

    def below(
        tasks: Any, now: Progress, ended: Array, read: Array, depth: int
    ) -> Float[Array, " response"]:
        if not depth:
            return jnp.zeros(1, now.log_joint.total.dtype)
        # After `eos` all the mass stays on `eos`, so an early ending is listed exactly once.
        stays = jnp.where(core.is_eos(tokens), 0.0, -jnp.inf)
        log_probs = jnp.where(core.is_full(read), -jnp.inf, now.next_log_probs(tasks))
        log_probs = jnp.where(ended, stays, log_probs)
        if depth == 1:
            return log_probs

        def child(token: Int[Array, ""]) -> Float[Array, " response"]:
            later = now.after(tasks, jnp.where(ended, PAD, token))
            return below(tasks, later, ended | core.is_eos(token), read + 1, depth - 1)

        # Subtrees that fit the working memory are expanded at once, and larger ones in turn.
        node_size = cursor.length.size * (size_of(now) + tasks.num_tasks * vocab_size)
        if node_size * math.pow(vocab_size, depth - 1) <= WORKING_ELEMENTS:
            return (log_probs[:, None] + jax.vmap(child)(tokens)).ravel()
        return (log_probs[:, None] + lax.map(child, tokens)).ravel()

    def law(tasks: Any, state: Any, log_weights: Array, place: tuple[Array, Array]) -> Categorical:
        return Categorical(
            below(tasks, Progress(state, RunningSum.of(log_weights)), *place, length)
        )

    def each(now: Cursor) -> Array:
        return ahead(core, now, law, (now.ended, now.length)).log_probs

    log_probs = flat(each, cursor.length.shape, (cursor, cursor.length.ndim))
    return log_probs.reshape(cursor.length.shape + (vocab_size,) * length)
