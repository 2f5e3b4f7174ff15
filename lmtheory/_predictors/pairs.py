"""The law of the next two tokens, after many prefixes of the same texts."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import numpy as np
from jaxtyping import Float, Int

from .._execution.options import Execution
from .._language.language import Language, with_room
from .._numerics.arrays import size_of
from .._text.batch import bucket
from .._text.tokens import PAD, lengths, pad_to
from .parts import in_parts
from .predictor import predictions, room_of
from .responses import last_rows


class Pairs(NamedTuple):
    """What is wanted of those laws. They are too large to keep for every prefix."""

    positions: Int[np.ndarray, " position"]
    """The lengths of the prefixes, in rising order."""
    summary: Callable[[Float[np.ndarray, "text vocab vocab"]], np.ndarray]
    """It is given logs. Those of a text that is shorter than the prefix mean nothing."""
    vocab_size: int
    run: Execution

    def at_once(self, held: int) -> int:
        """How many texts fit the budget, if the predictor holds so many numbers for each."""
        return self.run.room // (held + 8 * self.vocab_size**2)


@functools.singledispatch
def pair_summaries(
    predictor: Any, texts: Int[np.ndarray, "text time"], wanted: Pairs
) -> Float[np.ndarray, "text position ..."]:
    """By default each prefix is read again with each token after it, at a cost of time^2."""
    size = wanted.vocab_size

    def part(rows: np.ndarray) -> np.ndarray:
        own = np.pad(texts[rows], ((0, 0), (0, 1)), constant_values=PAD)
        along = np.asarray(predictions(predictor, own[:, :-1], size, run=wanted.run), np.float64)

        def at(place: int) -> np.ndarray:
            second, is_next = np.zeros((len(own), size, size)), own[:, [place]] == np.arange(size)
            if is_next.any():  # The text itself has been read.
                second[is_next] = along[is_next.any(axis=1), place + 1]
            asked = (along[:, place] > -np.inf) & (lengths(own) >= place)[:, None] & ~is_next
            if asked.any():
                owners, tokens = np.nonzero(asked)
                longer = np.column_stack([own[owners, :place], tokens]).astype(np.int32)
                # Short prefixes are shared by many texts, and each is read once.
                distinct, back = np.unique(longer, axis=0, return_inverse=True)
                distinct = np.asarray(pad_to(distinct, min(bucket(place + 1), room_of(predictor))))
                laws = last_rows(predictor, distinct, size, asked.size, wanted.run)
                second[asked] = laws[back.ravel()]
            return wanted.summary(along[:, place, :, None] + second)

        return np.stack([at(place) for place in wanted.positions.tolist()], axis=1)

    return in_parts(part, len(texts), wanted.at_once(4 * size * (texts.shape[1] + 1)))


@pair_summaries.register
def _(language: Language, texts: np.ndarray, wanted: Pairs) -> np.ndarray:
    language = with_room(language, texts.shape[1] + 2)

    def part(rows: np.ndarray) -> np.ndarray:
        stream, read, found = language.condition(texts[rows, :0]), 0, []
        for place in wanted.positions.tolist():
            stream, read = stream.extend(texts[rows, read:place]), place
            found.append(wanted.summary(np.asarray(stream.all_response_log_probs(2), np.float64)))
        return np.stack(found, axis=1)

    state = size_of(jax.eval_shape(language.tasks.initial_state)) + 2 * language.num_tasks
    return in_parts(part, len(texts), wanted.at_once(4 * state))
