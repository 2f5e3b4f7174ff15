"""Reading a text piece by piece."""

import functools
import math
from collections.abc import Callable
from typing import Any, Generic, Protocol, TypeVar, cast, final, runtime_checkable

import numpy as np
from jaxtyping import Array, ArrayLike, Bool, Float, Int

from .._arguments.module import Module
from .._arguments.precision import warn_of_evidence
from .._arguments.tables import Table, is_traced
from .._execution.compiling import compiled
from .._execution.rows import joined, on_rows, row_bucket, rows_of, stays_on_devices
from .._interface.process import require_length
from .._numerics.logspace import float_dtype
from .._reader import cursor
from .._reader.bayes import core_of
from .._reader.cursor import Cursor
from .._reader.errors import raise_if_impossible
from .._reader.posterior import Posterior, summarize
from .._reader.widening import may_drift, warn_of_stream
from .._text.batch import Batch, bucket, by_length, warn_of_length
from .._text.names import find
from .._text.tokens import (
    Ragged,
    Tokens,
    as_ids,
    as_tokens,
    broadcast_batches,
    lengths,
    pad_to,
    padded,
)
from .._text.vocabulary import Text, Vocabulary
from . import naming, responses
from .core import TextCore, log_probs_ahead

_summarize = compiled(summarize)


@runtime_checkable
class _Names(Protocol):
    """What a stream needs of its `Language`, beside the core."""

    @property
    def vocabulary(self) -> Vocabulary: ...
    @property
    def delimiter(self) -> int | None: ...


L = TypeVar("L", bound=_Names)


@final
class Stream(Module, Generic[L]):
    """The Bayes reader part-way through a text, or a batch of texts. See `Language.condition`.

    A stream is an immutable pytree of fixed size, so it can be branched, or carried by `lax.scan`,
    and each further token costs the same however many came before.
    """

    language: L
    """The `Language` that reads."""
    _cursor: Cursor

    @property
    def length(self) -> Int[Array, " *batch"]:
        """The number of tokens read."""
        return self._cursor.length

    @property
    def posterior(self) -> Posterior:
        """q(task | the text so far)."""
        warn_of_stream(self._core, self.length)
        return on_rows(_summarize, self._cursor.log_joint, self.length.shape)

    @property
    def log_probs(self) -> Float[Array, "*batch vocab"]:
        """log q(next token | the text so far)."""
        return self._each(log_probs_ahead)

    def advance(self, token: Int[ArrayLike, " *batch"] | str, *, throw: bool = True) -> "Stream":
        """The stream after one more token for each sequence. `PAD` leaves a sequence as it is.

        Args:
            token: An id for each sequence, or one name.
            throw: Whether impossible input is an error, or is marked with NaN.

        Returns:
            A new stream.
        """
        vocabulary = self.language.vocabulary
        ids = as_ids(find(token, vocabulary, "token") if isinstance(token, str) else token)
        return self._after(as_tokens(ids[..., None], len(vocabulary)), throw)

    def extend(self, tokens: Text, *, throw: bool = True) -> "Stream":
        """The stream after more tokens `[..., time]`. Batch axes broadcast.

        Args:
            tokens: Texts, in any form that `Language.encode` takes.
            throw: Whether impossible input is an error, or is marked with NaN.

        Returns:
            A new stream.
        """
        return self._after(self._texts(tokens), throw)

    def response_log_prob(self, response: Text) -> Float[Array, " *batch"]:
        """How likely a response is after the text so far, as a log. Batch axes broadcast.

        Args:
            response: The tokens that follow, in any form that `Language.encode` takes.

        Returns:
            One number for each sequence.
        """
        return self._read(self._texts(response))[1]

    def all_response_log_probs(self, length: int) -> Float[Array, "*batch_then_response"]:
        """log q(y | the text so far) for every y of `length` tokens, one axis for each token.

        A response that ends early is listed with `eos` in its remaining places, so that the law
        sums to 1. Costs O(V^(length - 1)) steps of every task, for at most 2^24 responses.

        Args:
            length: The tokens in a response.

        Returns:
            Log-probabilities `[..., V, ..., V]`.
        """
        length = responses.check_responses(len(self.language.vocabulary), length, self.length.shape)
        self._require_room(self._core, length)
        return self._each(functools.partial(responses.all_log_probs, length=length))

    @property
    def _core(self) -> TextCore:
        return core_of(cast(Any, self.language))

    def _texts(self, text: Text) -> Tokens | Ragged:
        return naming.read(
            text, self._core.parts, self.language.vocabulary, self.language.delimiter
        )

    def _require_room(self, core: TextCore, more: int | Tokens | Ragged) -> None:
        """Refuse to go past `max_length`, as a whole text is refused."""
        if not core.parts.length_limit() or is_traced((self.length, more)):
            return
        if isinstance(more, int):  # A response that has ended is only filled up.
            added = np.where(np.asarray(self._cursor.ended), 0, more)
        else:
            added = more.lengths if isinstance(more, Ragged) else lengths(more)
        require_length(core.parts, int((np.asarray(self.length) + added).max(initial=0)))

    def _each(self, function: Callable[[TextCore, Cursor], Array]) -> Array:
        return on_rows(functools.partial(function, self._core), self._cursor, self.length.shape)

    def _read(self, texts: Tokens | Ragged) -> tuple[Cursor, Array]:
        """What `cursor.extend` gives, from one of a few programs."""
        core, own, time = self._core, self.length.shape, texts.shape[-1]
        shape = broadcast_batches(own, texts.shape[:-1])
        self._require_room(core, texts)
        warn_of_length(texts, lambda: may_drift(core, self._cursor, texts))
        size = math.prod(shape)
        # A token at a time, the state of a batch that needs no filling up stays on the device.
        as_it_is = time <= 1 and shape == (row_bucket(size),)
        if as_it_is or not shape or not size or stays_on_devices((self._cursor, texts)):
            length = max(time, 1) if time <= 1 or is_traced(texts) else bucket(time)
            return cursor.extend(core, self._cursor, pad_to(padded(texts), length))  # pyright: ignore[reportArgumentType]
        if texts.shape[:-1] != shape:
            texts = np.broadcast_to(padded(texts), (*shape, time))
        # For each row of the broadcast batch, the row of this stream that it goes on from.
        places = np.broadcast_to(np.arange(math.prod(own)).reshape(own), shape).ravel()
        groups, batches = by_length(texts, exact_length=time <= 1)
        results = [
            cursor.extend(core, rows_of(self._cursor, own, places[np.resize(rows, len(x))]), x)
            for rows, x in zip(groups, batches, strict=True)
        ]
        return joined(results, groups, shape)

    def _after(self, texts: Tokens | Ragged, throw: bool) -> "Stream":
        after, _ = self._read(texts)
        # The checks below wait for the device. They are skipped if they can neither raise nor warn.
        if is_traced(after) or not (throw or float_dtype() == np.float32):
            return Stream(self.language, after)
        log_before, log_after = (
            np.asarray(x.log_joint.total).max(axis=-1) for x in (self._cursor, after)
        )
        warn_of_stream(self._core, after.length)
        warn_of_evidence(log_after, lambda: may_drift(self._core))

        def culprit(sequence: tuple[int, ...]) -> tuple[int, int, bool]:
            own, shape = self.length.shape, after.length.shape
            row = np.broadcast_to(np.arange(math.prod(own)).reshape(own), shape)[sequence]
            text = np.broadcast_to(padded(texts), (*shape, texts.shape[-1]))[sequence]
            start = rows_of(self._cursor, own, np.array([row]))
            rows = cursor.possible_rows(self._core, Batch(text).tokens, start)
            offset, token, ended = first_impossible(np.asarray(rows)[0], text, self._core.eos)
            return int(start.length[0]) + offset, token, ended

        if throw:  # A sequence that was let through as impossible before is not this call's fault.
            blameless = np.asarray(~np.isneginf(log_after) | np.isneginf(log_before))
            raise_if_impossible(blameless, culprit, self.language.vocabulary)
        return Stream(self.language, after)


def first_impossible(
    possible: Bool[Table, " row"], text: Tokens, eos: int | None
) -> tuple[int, int, bool]:
    """The position and the token that rule a text out, and whether `eos` came just before."""
    position = int(np.argmin(possible)) - 1
    return position, int(text[position]), position > 0 and int(text[position - 1]) == eos
