"""`generate`: any predictor continues a batch of prompts."""

import functools
import math
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import numpy as np
from jax import lax
from jaxtyping import Array, Int, PRNGKeyArray

from .._arguments.limits import check_size, count, positive
from .._arguments.module import replaced
from .._arguments.tables import is_traced, namespace, on_device
from .._execution.compiling import compiled, is_tracing
from .._execution.options import Execution
from .._execution.rows import filled
from .._interface.process import require_length
from .._language.language import Language, require_possible
from .._language.writing import UNDEFINED, Chooser, write_on
from .._numerics.arrays import size_of
from .._numerics.draws import as_key
from .._numerics.logspace import float_dtype
from .._reader import cursor
from .._reader.bayes import core_of
from .._reader.errors import no_marking
from .._text.batch import bucket
from .._text.labelled import token_names
from .._text.names import find
from .._text.tokens import PAD, Tokens, as_tokens, lengths, locate, longest, pad_to
from .._text.vocabulary import Text
from .parts import in_parts
from .predictor import (
    Predictor,
    ids_for,
    predictions,
    require_predictor,
    require_room,
    vocab_size_of,
)


def generate(
    predictor: Predictor,
    key: PRNGKeyArray,
    prompts: Text,
    length: int,
    *,
    temperature: float | int = 1.0,
    eos: int | str | None = None,
) -> Int[Array, "*batch length"]:
    """Let a predictor continue each prompt, one token after another.

    A `Language` writes as its Bayes reader predicts. It and our models read each token once. Any
    other predictor reads the whole text again for each new token.

    Args:
        predictor: A `Language`, a model, or any other object with `next_log_probs`.
        key: A JAX random key.
        prompts: Ids `[..., time]` padded on the right, or a ragged list of them. For a `Language`,
            anything that it encodes.
        length: The number of new tokens after each prompt.
        temperature: What the log-probabilities are divided by. 0 takes the most likely token, and
            of several that tie, the lowest id.
        eos: A token, by id or by name, after which there is only padding. A prompt that ends with
            it is not continued. A `Language` also stops at its own `eos`.

    Returns:
        The new tokens alone, `[..., length]`.

    Example:
        ```python
        language = lt.zoo.einstein()
        prompts = ["Curie was Polish ; Einstein was", "Curie was chemist ; Einstein"]
        print(language.decode(lt.generate(language, jax.random.key(0), prompts, 2, temperature=0)))
        # ['German ;', 'was physicist']
        ```
    """
    require_predictor(predictor)
    chooser, ids = chooser_of(key, temperature), ids_for(predictor, prompts)
    stop = None if eos is None else _id_of(eos, predictor, ids)
    return on_device(continued(predictor, chooser, ids, length, eos=stop)[..., 0, :])


def chooser_of(
    key: PRNGKeyArray, temperature: float | int, fair: bool = False, banned: tuple[int, ...] = ()
) -> Chooser:
    temperature = positive(temperature, "temperature", or_zero=True)
    return Chooser(as_key(key), np.array(temperature, float_dtype()), np.array(fair), banned)


class Writer(NamedTuple):
    """How one kind of predictor continues prompts."""

    write: Callable[[Tokens, Chooser, Int[np.ndarray, "num copy"]], Any]
    """From prompts `[num, time]` and the numbers of their texts, to `[num * copy, length]`."""
    at_once: int
    """How many texts fit the memory budget."""


def continued(
    predictor: Predictor,
    chooser: Chooser,
    prompts: Tokens,
    length: int,
    copies: int = 1,
    eos: int | None = None,
    first: int = 0,
) -> Int[Any, "*batch copy length"]:
    """Several continuations of each prompt, on the host unless they are traced.

    `first` is the number of the first prompt, for a caller that passes its prompts in parts.
    """
    length, batch = count(length, "length"), prompts.shape[:-1]
    num, time = math.prod(batch), longest(prompts)
    require_room(predictor, time, length)
    remedy = "Continue fewer prompts at a time, or write fewer tokens."
    check_size((num, copies, time + length), "The texts", remedy)
    if not num or not length:
        return np.zeros((*batch, copies, length), np.int32)
    flat = prompts.reshape(num, prompts.shape[-1])[:, :time]
    # A text's number fixes its draws, however the texts are cut into parts below.
    numbers = (first * copies + np.arange(num * copies, dtype=np.int32)).reshape(num, copies)
    writer = writer_of(predictor, flat, length, eos)

    def part(rows: np.ndarray) -> Any:
        # Known prompts are filled up to one of a few numbers, since each is compiled anew.
        some = rows if is_traced(flat) else filled(rows)

        def copied(columns: np.ndarray) -> Any:
            tokens = writer.write(flat[some], chooser, numbers[some][:, columns])
            tokens = namespace(tokens).asarray(tokens).reshape(len(some), len(columns), length)
            return tokens[: len(rows)].swapaxes(0, 1)

        return in_parts(copied, copies, writer.at_once).swapaxes(0, 1)

    tokens = _ended(in_parts(part, num, writer.at_once // copies), eos)
    if not is_traced(tokens):
        _require_laws(predictor, (tokens == UNDEFINED).any(axis=(1, 2)).reshape(batch), prompts)
    over = (tokens < 0) | _closed(flat, eos)[:, None, None]
    return namespace(over).where(over, PAD, tokens).reshape(*batch, copies, length)


@functools.singledispatch
def writer_of(predictor: Any, prompts: Tokens, length: int, eos: int | None) -> Writer:
    """By default a predictor is shown the whole text again for each token."""
    total, size = prompts.shape[1] + length, vocab_size_of(predictor, prompts)
    as_tokens(prompts, size)  # Only now are the ids known to be its own.

    def write(prompts: Tokens, chooser: Chooser, numbers: np.ndarray) -> Any:
        def step(carry: tuple[Any, Any], _: None) -> tuple[tuple[Any, Any], Any]:
            texts, live = carry
            laws, places = predictions(predictor, texts, size)[:, -1], lengths(texts)
            xp = namespace(tokens := _choose(chooser, laws, numbers.ravel(), places))
            tokens = xp.where(live, xp.asarray(tokens), PAD)
            here = np.arange(total - 1, dtype=np.int32)[None] == places[:, None]
            texts = xp.where(here, xp.maximum(tokens, PAD)[:, None], texts)
            return (texts, (tokens >= 0) & (tokens != (PAD if eos is None else eos))), tokens

        texts = pad_to(prompts, total - 1).repeat(numbers.shape[1], axis=0)
        carry = texts, ~_closed(texts, eos)
        # A user's predictor may not be traceable, so outside a trace the loop is Python's.
        if is_tracing(predictor, prompts, chooser):
            return lax.scan(step, carry, length=length)[1].T
        written = np.full((len(texts), length), PAD, np.int32)
        for column in written.T:
            carry, column[:] = step(carry, None)
            if not carry[1].any():
                break
        return written

    return Writer(write, Execution().room // (4 * total * size))


@writer_of.register
def _(language: Language, prompts: Tokens, length: int, eos: int | None) -> Writer:
    core, total = core_of(language), prompts.shape[1] + length
    require_length(core.parts, total, "A prompt and its new tokens would have {:,}")
    core = replaced(core, parts=core.parts.sized_for(bucket(total)))
    width = max(1, prompts.shape[1] if is_traced(prompts) else bucket(prompts.shape[1]))

    def write(prompts: Tokens, chooser: Chooser, numbers: np.ndarray) -> Array:
        start = cursor.condition(core, pad_to(prompts, width))
        return write_on(core, start, chooser, on_device(numbers), length)

    # A step copies the state and the sums a few times, and tiles all else itself.
    held = size_of(jax.eval_shape(core.parts.initial_state)) + 2 * language.num_tasks
    return Writer(write, language.execution.cache // (8 * (held + language.vocab_size) + total))


@compiled
def _choose(chooser: Chooser, log_probs: Any, numbers: Any, places: Any) -> Array:
    return chooser(log_probs, numbers, places)


def _id_of(eos: int | str, predictor: Predictor, prompts: Tokens) -> int:
    if (names := token_names(predictor)) is not None:
        return find(eos, tuple(names), "eos")
    if isinstance(eos, str):
        raise TypeError(f"{type(predictor).__name__} has no vocabulary, so give eos as an id.")
    flat = prompts.reshape(math.prod(prompts.shape[:-1]), prompts.shape[-1])
    return find(eos, list(map(str, range(vocab_size_of(predictor, flat)))), "eos")


def _closed(prompts: Tokens, eos: int | None) -> Any:
    """Which prompts end with `eos`."""
    last = np.arange(prompts.shape[1], dtype=np.int32)[None] == lengths(prompts)[:, None] - 1
    # No prompt holds `UNDEFINED`, so without an `eos` none is closed.
    return (last & (prompts == (UNDEFINED if eos is None else eos))).any(axis=1)


def _ended(tokens: Any, eos: int | None) -> Any:
    """With padding after each text's end, which a compiled loop has written past."""
    xp, ends = namespace(tokens), (tokens < 0) | (tokens == (PAD if eos is None else eos))
    over = xp.cumsum(ends, axis=-1, dtype=np.int32) > ends.astype(np.int32)
    return xp.where(over, PAD, tokens)


def _require_laws(predictor: Any, undefined: np.ndarray, prompts: Tokens) -> None:
    if not undefined.any():
        return
    if isinstance(predictor, Language):
        advice = "So the reader cannot continue it. Change that prompt, or add noise to the tasks."
        with no_marking(advice):
            possible = np.asarray(predictor.log_prob(prompts)) != -np.inf
            require_possible(predictor, possible, prompts)
    place = locate([*np.argwhere(undefined)[0], 0]).partition(" of ")[2]
    raise ValueError(f"The law of {type(predictor).__name__} holds NaN as it continues {place}.")
