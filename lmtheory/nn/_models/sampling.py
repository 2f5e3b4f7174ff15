"""Drawing from a model, which keeps its keys and values or its state from token to token."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Float, Int, PRNGKeyArray

from ..._arguments.limits import check_size, count
from ..._arguments.tables import is_traced, namespace, on_device
from ..._execution.compiling import compiled
from ..._execution.options import Execution
from ..._language.writing import Chooser, repeated
from ..._numerics.arrays import size_of
from ..._predictors.generate import Writer, generate, writer_of
from ..._text.tokens import PAD, Tokens, lengths, screen
from .forward import AbstractDecoder, checked_ids, empty_caches, forward, mixing_size, read_out


def sample(
    model: Any,
    key: PRNGKeyArray,
    num: int,
    length: int,
    prompt: Tokens,
    temperature: float,
    eos: int | None,
) -> Int[Array, "num length"]:
    """`generate`, for documents: one that holds `eos` anywhere has ended."""
    num = count(num, "num", 1)
    if prompt.shape[:-1] not in ((), (num,)):
        raise ValueError(f"prompt must be [time] or [{num}, time], but has shape {prompt.shape}.")
    check_size((num, prompt.shape[-1] + count(length, "length")), "The texts", "Draw fewer.")
    prompts = namespace(prompt).broadcast_to(prompt, (num, prompt.shape[-1]))
    tokens = generate(model, key, prompts, length, temperature=temperature, eos=eos)
    if eos is None:
        return tokens
    xp = namespace(tokens, prompts)
    return on_device(xp.where((prompts == eos).any(axis=1, keepdims=True), PAD, tokens))


@writer_of.register
def _(model: AbstractDecoder, prompts: Tokens, length: int, eos: int | None) -> Writer:
    checked_ids(model, ())  # It refuses a stack of models.
    shortest = 0 if is_traced(prompts) else int(lengths(prompts).min())
    total = prompts.shape[1] + length

    def write(prompts: Tokens, chooser: Chooser, numbers: np.ndarray) -> Array:
        return _write(model, chooser, on_device(prompts), on_device(numbers), shortest, length)

    kept = size_of(jax.eval_shape(lambda: empty_caches(model, 1, total)))
    check_size((kept,), "The cache of one text", "Write fewer tokens.")
    first_pass = (shortest + 1) * (model.hidden + 6 * model.width + 2 * mixing_size(model, total))
    return Writer(write, Execution().cache // (kept + first_pass // 4 + model.vocab_size + total))


@compiled
def _write(
    model: AbstractDecoder,
    choose: Chooser,
    prompts: Int[Array, "num time"],
    numbers: Int[Array, "num copy"],
    shortest: int,
    length: int,
) -> Int[Array, "text length"]:
    """One pass over what every prompt has. Then a token at a time: the prompt's, while it lasts."""
    longest = prompts.shape[1]
    prompts, spoilt = screen(prompts, model.vocab_size)
    text = jnp.pad(prompts, ((0, 0), (1, length)), constant_values=PAD)  # With the start token.

    def read(ids: Array, caches: list[Any], start: Array | int) -> tuple[Array, list[Any]]:
        with jax.default_matmul_precision("highest"):
            x, caches = forward(model, model.embedding[ids], caches=caches, start=start)
            return read_out(model, x[:, -1]), caches

    def following(log_probs: Float[Array, "text vocab"], place: Int[Array, ""]) -> Array:
        drawn = choose(log_probs, numbers.ravel(), jnp.full(numbers.size, place))
        return jnp.where(text[:, place + 1] == PAD, drawn, text[:, place + 1])

    def step(carry: tuple[Array, list[Any]], place: Array) -> tuple[tuple, Array]:
        log_probs, caches = read(carry[0][:, None], carry[1], place)
        token = following(log_probs, place)
        return (token, caches), token

    opening = read(text[:, : shortest + 1], empty_caches(model, len(text), longest + length), 0)
    (log_probs, caches), text, spoilt, sizes = repeated(
        (opening, text, spoilt[:, -1:], lengths(prompts)), numbers.shape[1]
    )
    first = following(log_probs, jnp.int32(shortest))
    places = jnp.arange(shortest + 1, longest + length, dtype=jnp.int32)
    tokens = jnp.concatenate([first[:, None], lax.scan(step, (first, caches), places)[1].T], axis=1)
    wanted = sizes[:, None] - shortest + jnp.arange(length, dtype=jnp.int32)[None]
    return jnp.where(spoilt, PAD, jnp.take_along_axis(tokens, wanted, axis=1))
