"""Writing and listing responses with a model, which keeps its keys and values or its state."""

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
from ..._predictors.pairs import Pairs, pair_summaries
from ..._predictors.parts import in_parts
from ..._predictors.responses import cached_laws
from ..._text.tokens import PAD, Tokens, lengths, screen
from .forward import AbstractDecoder, checked_ids, empty_caches, forward, mixing_size, read_out
from .layers import Block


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

    return Writer(write, _at_once(model, shortest, total))


@cached_laws.register
def _(model: AbstractDecoder, prompts: np.ndarray, length: int) -> np.ndarray:
    size, time = model.vocab_size, prompts.shape[1]
    # Sorted, each prefix comes straight before those that extend it.
    prefixes = sorted(x for n in range(1, length) for x in np.ndindex((size,) * n))
    depths, tokens = np.array([(len(x), x[-1]) for x in prefixes], np.int32).T

    def part(rows: np.ndarray) -> np.ndarray:
        first, later = map(np.asarray, _walk(model, prompts[rows], depths, tokens, length))
        log_probs = first.astype(np.float64)
        for depth in range(1, length):
            log_probs = log_probs[..., None] + later[depths == depth].swapaxes(0, 1)
            log_probs = log_probs.reshape(len(rows), -1)
        return log_probs

    return in_parts(part, len(prompts), _at_once(model, time, time + length))


@pair_summaries.register
def _(model: AbstractDecoder, texts: np.ndarray, wanted: Pairs) -> np.ndarray:
    last, places = int(wanted.positions[-1]), set(wanted.positions.tolist())
    # The start token, and then padding that no row which counts will see.
    ids = np.pad(texts[:, :last].clip(0), ((0, 0), (1, 0)), constant_values=PAD)

    def part(rows: np.ndarray) -> np.ndarray:
        caches, found = empty_caches(model, len(rows), last + 2), []
        for place, tokens in enumerate(ids[rows].T):
            pairs, caches = _step(model, caches, tokens, np.int32(place), place in places)
            if pairs is not None:
                found.append(wanted.summary(np.asarray(pairs, np.float64)))
        return np.stack(found, axis=1)

    return in_parts(part, len(texts), min(_at_once(model, 0, last + 2), wanted.at_once(0)))


def _at_once(model: AbstractDecoder, prompt: int, total: int) -> int:
    kept = size_of(jax.eval_shape(lambda: empty_caches(model, 1, total)))
    check_size((kept,), "The cache of one text", "Write fewer tokens.")
    first_pass = (prompt + 1) * (model.hidden + 6 * model.width + 2 * mixing_size(model, total))
    return Execution().cache // (kept + first_pass // 4 + model.vocab_size + total)


def _read(
    model: AbstractDecoder, ids: Int[Array, "num time"], caches: list[Any], start: Array | int
) -> tuple[Float[Array, "num vocab"], list[Any]]:
    with jax.default_matmul_precision("highest"):
        x, caches = forward(model, model.embedding[ids], caches=caches, start=start)
        return read_out(model, x[:, -1]), caches


@compiled
def _step(
    model: AbstractDecoder, caches: list[Any], tokens: Any, place: Any, with_pairs: bool
) -> tuple[Float[Array, "num vocab vocab"] | None, list[Any]]:
    """Read one token, and give the law of the two after it."""
    first, caches = _read(model, tokens[:, None], caches, place)

    def branch(kept: list[Any], token: Array) -> tuple[list[Any], Array]:
        log_probs, after = _read(model, jnp.full((len(tokens), 1), token), kept, place + 1)
        # Keys and values are written over, which spares a copy for each token.
        return after if isinstance(model.blocks[0], Block) else kept, log_probs

    if not with_pairs:
        return None, caches
    caches, second = lax.scan(branch, caches, jnp.arange(model.vocab_size, dtype=jnp.int32))
    return first[..., None] + second.swapaxes(0, 1), caches


@compiled
def _walk(
    model: AbstractDecoder,
    prompts: Int[Array | np.ndarray, "num time"],
    depths: Int[Array | np.ndarray, " prefix"],
    tokens: Int[Array | np.ndarray, " prefix"],
    length: int,
) -> tuple[Float[Array, "num vocab"], Float[Array, "prefix num vocab"]]:
    """The law after the prompts, and after every prefix of a response, depth first.

    Keys and values are then simply written over. A recurrent state is kept for each depth.
    """
    (num, time), attends = prompts.shape, isinstance(model.blocks[0], Block)
    text = jnp.pad(prompts, ((0, 0), (1, 0)), constant_values=PAD)
    first, caches = _read(model, text, empty_caches(model, num, time + length), 0)

    def visit(kept: Any, prefix: tuple[Array, Array]) -> tuple[Any, Array]:
        depth, ids = prefix[0], jnp.full((num, 1), prefix[1])
        before = kept if attends else jax.tree.map(lambda x: x[depth - 1], kept)
        log_probs, after = _read(model, ids, before, time + depth)
        if attends:
            return after, log_probs
        return jax.tree.map(lambda x, y: x.at[depth].set(y), kept, after), log_probs

    kept = caches if attends else jax.tree.map(lambda x: jnp.stack([x] * length), caches)
    return first, lax.scan(visit, kept, (jnp.asarray(depths), jnp.asarray(tokens)))[1]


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

    def following(log_probs: Float[Array, "text vocab"], place: Int[Array, ""]) -> Array:
        drawn = choose(log_probs, numbers.ravel(), jnp.full(numbers.size, place))
        return jnp.where(text[:, place + 1] == PAD, drawn, text[:, place + 1])

    def step(carry: tuple[Array, list[Any]], place: Array) -> tuple[tuple, Array]:
        log_probs, caches = _read(model, carry[0][:, None], carry[1], place)
        token = following(log_probs, place)
        return (token, caches), token

    opening = _read(
        model, text[:, : shortest + 1], empty_caches(model, len(text), longest + length), 0
    )
    # A prompt is read once, and only then copied for each of its continuations.
    (log_probs, caches), text, spoilt, sizes = repeated(
        (opening, text, spoilt[:, -1:], lengths(prompts)), numbers.shape[1]
    )
    first = following(log_probs, jnp.int32(shortest))
    places = jnp.arange(shortest + 1, longest + length, dtype=jnp.int32)
    tokens = jnp.concatenate([first[:, None], lax.scan(step, (first, caches), places)[1].T], axis=1)
    # All texts move in step, so the response to a longer prompt starts in a later column.
    wanted = sizes[:, None] - shortest + jnp.arange(length, dtype=jnp.int32)[None]
    return jnp.where(spoilt, PAD, jnp.take_along_axis(tokens, wanted, axis=1))
