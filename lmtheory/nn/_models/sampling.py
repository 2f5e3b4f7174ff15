"""Drawing from a model, which keeps its keys and values or its state from token to token."""

from typing import Any

import jax
import jax.numpy as jnp
from jax import lax, random
from jaxtyping import Array, Float, Int, PRNGKeyArray

from ..._arguments.limits import check_size, count, positive
from ..._arguments.tables import is_traced, namespace
from ..._execution.compiling import compiled
from ..._numerics.arrays import size_of
from ..._numerics.draws import as_key, categorical
from ..._text.tokens import PAD, Tokens, lengths, screen
from .forward import AbstractDecoder, empty_caches, forward, read_out


def sample(
    model: AbstractDecoder,
    key: PRNGKeyArray,
    num: int,
    length: int,
    prompt: Tokens,
    temperature: float,
    eos: int | None,
) -> Int[Array, "num length"]:
    key, num, length = as_key(key), count(num, "num", 1), count(length, "length")
    if prompt.shape[:-1] not in ((), (num,)):
        raise ValueError(f"prompt must be [time] or [{num}, time], but has shape {prompt.shape}.")
    if eos is not None and count(eos, "eos") >= model.vocab_size:
        raise ValueError(f"eos is {eos}, but the ids run from 0 to {model.vocab_size - 1}.")
    shortest, longest = 0, prompt.shape[-1]
    if not is_traced(prompt):
        shortest, longest = int(lengths(prompt).min()), int(lengths(prompt).max())
    if longest + length > model.max_length + 1:
        raise ValueError(
            f"A prompt of {longest} tokens and {length} new ones would pass the model's "
            f"max_length, {model.max_length}, by more than the one token that it need not read."
        )
    if length == 0:
        return jnp.zeros((num, 0), jnp.int32)
    kept = size_of(jax.eval_shape(lambda: empty_caches(model, 1, longest + length)))
    check_size((num, max(kept, longest + length)), "The cache", "Draw fewer at a time.")
    prompts = namespace(prompt).broadcast_to(prompt[..., :longest], (num, longest))
    temperature = positive(temperature, "temperature", or_zero=True)
    return _sample(model, key, jnp.asarray(prompts), shortest, length, temperature, eos)


@compiled
def _sample(
    model: AbstractDecoder,
    key: PRNGKeyArray,
    prompts: Int[Array, "num time"],
    shortest: int,
    length: int,
    temperature: float,
    eos: int | None,
) -> Int[Array, "num length"]:
    """One pass over what every prompt has. Then a token at a time: the prompt's, while it lasts."""
    num, longest = prompts.shape
    prompts, spoilt = screen(prompts, model.vocab_size)
    text = jnp.pad(prompts, ((0, 0), (1, length)), constant_values=PAD)  # With the start token.

    def read(ids: Array, caches: list[Any], start: Array | int) -> tuple[Array, list[Any]]:
        with jax.default_matmul_precision("highest"):
            x, caches = forward(model, model.embedding[ids], caches=caches, start=start)
            return read_out(model, x[:, -1]), caches

    def choose(log_probs: Float[Array, "num vocab"], place: Int[Array, ""]) -> Int[Array, " num"]:
        if temperature == 0:
            drawn = lax.argmax(log_probs, 1, jnp.int32)
        else:
            keys = random.split(random.fold_in(key, place), num)
            # The best token stays at 0, or a temperature that rounds to 0 would give NaN.
            below = log_probs - log_probs.max(axis=1, keepdims=True)
            drawn = jax.vmap(categorical)(keys, jnp.where(below == 0, 0.0, below / temperature))
        return jnp.where(text[:, place] == PAD, drawn, text[:, place])

    def step(carry: tuple[Array, list[Any]], place: Array) -> tuple[tuple, Array]:
        log_probs, caches = read(carry[0][:, None], carry[1], place)
        token = choose(log_probs, place + 1)
        return (token, caches), token

    caches = empty_caches(model, num, longest + length)
    log_probs, caches = read(text[:, : shortest + 1], caches, 0)
    first = choose(log_probs, jnp.int32(shortest + 1))
    places = jnp.arange(shortest + 1, longest + length, dtype=jnp.int32)
    tokens = jnp.concatenate([first[:, None], lax.scan(step, (first, caches), places)[1].T], axis=1)
    wanted = lengths(prompts)[:, None] - shortest + jnp.arange(length, dtype=jnp.int32)[None]
    tokens, over = jnp.take_along_axis(tokens, wanted, axis=1), spoilt[:, -1:]
    if eos is not None:
        earlier = jnp.cumsum(tokens == eos, axis=1) > (tokens == eos).astype(int)
        over = over | earlier | jnp.any(prompts == eos, axis=1, keepdims=True)
    return jnp.where(over, PAD, tokens)
