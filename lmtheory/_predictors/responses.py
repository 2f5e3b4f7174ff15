"""How likely any predictor finds whole responses: all of one length, or given ones."""

import functools
from typing import Any

import numpy as np
from jaxtyping import Float, Int

from .._arguments.limits import WORKING_ELEMENTS
from .._execution.options import Execution
from .._language.language import Language
from .._text.batch import bucket
from .._text.tokens import PAD, concatenate, lengths, longest, pad_to
from .parts import in_parts
from .predictor import Predictor, predictions, require_room, room_of

_AT_ONCE = 1024
_WORTH_A_CACHE = 2**19
"""The tokens that a small model reads while one program is compiled."""


def last_rows(
    predictor: Predictor,
    tokens: np.ndarray,
    vocab_size: int | None = None,
    most: int = _AT_ONCE,
    run: Execution | None = None,
) -> Float[np.ndarray, "num vocab"]:
    """The law after each sequence. Every call has the same batch size, and compiles once.

    A caller that never has more than `most` sequences says so, and no batch is filled beyond that.
    """
    num, time = tokens.shape
    row_size = (time + 1) * max(vocab_size or getattr(predictor, "vocab_size", 1), 64)
    size = min(max(WORKING_ELEMENTS // row_size, 1), most, _AT_ONCE)
    parts = []
    for start in range(0, num, size):
        part = tokens[np.minimum(np.arange(start, start + size), num - 1)]
        rows = np.asarray(predictions(predictor, part, vocab_size, run=run))
        parts.append(rows[np.arange(size), lengths(part)])
    return np.concatenate(parts)[:num].astype(np.float64)


def response_laws(
    predictor: Predictor, language: Language, prompts: Int[np.ndarray, "num time"], length: int
) -> Float[np.ndarray, "num response"]:
    """The log-probability of every response of the language's tokens, in lexicographic order.

    A response that ends early is filled with `eos`. The predictor is shown no prefix that it has
    ruled out, so one that wraps a `Language` never raises.
    """
    size, time = language.vocab_size, longest(prompts)
    require_room(predictor, time, length)
    prompts, ways = prompts[:, :time], size ** (length - 1)
    # A cache saves reading the prompt for each way, but is compiled for each length of prompt.
    cached = ways > 1 and len(prompts) * ways * (time + length) > _WORTH_A_CACHE
    cached = cached and language.eos is None and (prompts != PAD).all()
    if cached and (found := cached_laws(predictor, prompts, length)) is not None:
        return found

    def part(rows: np.ndarray) -> np.ndarray:
        return _level_by_level(predictor, language, prompts[rows], length)

    return in_parts(part, len(prompts), 4 * WORKING_ELEMENTS // (ways * (time + length)))


@functools.singledispatch
def cached_laws(predictor: Any, prompts: np.ndarray, length: int) -> np.ndarray | None:
    """`response_laws` for prompts of one length, from a predictor that can go on from a prefix."""
    return None


def _level_by_level(
    predictor: Predictor, language: Language, prompts: np.ndarray, length: int
) -> Float[np.ndarray, "num response"]:
    size, log_probs = language.vocab_size, np.zeros((len(prompts), 1))
    # Every level is padded to the longest, so all share one compiled program.
    width = min(bucket(prompts.shape[1] + length - 1), room_of(predictor))
    most = len(prompts) * size ** (length - 1)
    for shown in range(length):
        owners, live = np.nonzero(log_probs > -np.inf)
        # A prefix's index, written in base V, is its tokens.
        prefixes = (live[:, None] // size ** np.arange(shown)[::-1] % size).astype(np.int32)
        texts = np.asarray(pad_to(_joined(prompts[owners], prefixes), width))
        rows = np.zeros((*log_probs.shape, size))
        if len(texts):
            laws = last_rows(predictor, texts, size, most, language.execution)
            if language.eos is not None:
                ended = (texts == language.eos).any(axis=1)
                laws[ended] = np.where(np.arange(size) == language.eos, 0.0, -np.inf)
            rows[owners, live] = laws
        log_probs = (log_probs[..., None] + rows).reshape(len(prompts), -1)
    return log_probs


def response_log_probs(
    predictor: Predictor,
    language: Language,
    prompts: Int[np.ndarray, "num time"],
    responses: Int[np.ndarray, "num length"],
) -> Float[np.ndarray, " num"]:
    """The log-probability of each response, which is padded after it has ended."""
    size, time, length = language.vocab_size, longest(prompts), responses.shape[1]
    require_room(predictor, time, length)

    def part(rows: np.ndarray) -> np.ndarray:
        own = responses[rows]
        texts = _joined(prompts[rows, :time], own[:, :-1])
        laws = np.asarray(predictions(predictor, texts, size, run=language.execution))
        places = lengths(prompts[rows])[:, None] + np.arange(length)
        each = np.where(own == PAD, 0, laws[np.arange(len(rows))[:, None], places, own])
        # After a token that the predictor rules out, its rows may be NaN.
        return np.where(np.isneginf(each).any(axis=1), -np.inf, each.sum(axis=1, dtype=np.float64))

    return in_parts(part, len(prompts), language.execution.room // (8 * (time + length) * size))


def _joined(prompts: np.ndarray, more: np.ndarray) -> np.ndarray:
    return np.asarray(concatenate(prompts, more))
