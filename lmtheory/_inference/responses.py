"""The law of every response of a given length, by walking the tree of their prefixes."""

import math

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float, Int

from .._numerics.compiling import compiled
from .._numerics.limits import WORKING_ELEMENTS, check_power, check_size, count
from .cursor import Cursor, over_batch
from .mixture import Mixture

MAX_RESPONSES = 2**24
MAX_RESPONSE_LENGTH = 24


def check_responses(vocab_size: int, length: int, batch_shape: tuple[int, ...]) -> int:
    """`length` as an integer, if that many responses can be listed."""
    length = count(length, "length")
    remedy = "Score the responses that you need with response_log_prob."
    size = check_power(vocab_size, length, "responses", remedy, MAX_RESPONSES)
    if length > MAX_RESPONSE_LENGTH:
        raise ValueError(f"length is {length}, and the limit is {MAX_RESPONSE_LENGTH}. {remedy}")
    check_size((*batch_shape, size), "The law of the responses", "Pass fewer prompts at a time.")
    return length


@compiled
def all_log_probs(
    mixture: Mixture, cursor: Cursor, length: int
) -> Float[Array, "*batch_then_response"]:
    vocab_size = mixture.tasks.vocab_size
    tokens = jnp.arange(vocab_size, dtype=jnp.int32)
    # Subtrees that fit the working memory are expanded at once, and larger ones in turn.
    node_size = sum(leaf.size for leaf in jax.tree.leaves(cursor))
    node_size += cursor.progress.log_joint.total.size * vocab_size

    def below(now: Cursor, depth: int) -> Float[Array, " response"]:
        log_probs = now.next_log_probs(mixture)
        log_probs = jnp.where(now.ended & mixture.is_eos(tokens), 0.0, log_probs)
        if depth == 1:
            return log_probs

        def child(token: Int[Array, ""]) -> Float[Array, " response"]:
            return below(now.after(mixture, jnp.where(now.ended, -1, token)), depth - 1)

        if node_size * math.pow(vocab_size, depth - 1) <= WORKING_ELEMENTS:
            return (log_probs[:, None] + jax.vmap(child)(tokens)).ravel()
        return (log_probs[:, None] + lax.map(child, tokens)).ravel()

    def law(now: Cursor) -> Float[Array, " *response"]:
        log_probs = (
            below(now, length) if length else jnp.zeros(1, now.progress.log_joint.total.dtype)
        )
        return jnp.where(now.progress.possible, log_probs, jnp.nan)

    return over_batch(law, cursor).reshape(cursor.length.shape + (vocab_size,) * length)
