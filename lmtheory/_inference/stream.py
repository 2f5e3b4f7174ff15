"""Reading a text piece by piece."""

from typing import TYPE_CHECKING, final

import equinox as eqx
import numpy as np
from jaxtyping import Array, ArrayLike, Float, Int

from .._numerics.module import Module
from .._numerics.tables import is_traced
from .._text.batch import bucket
from .._text.names import find
from .._text.tokens import Tokens, as_ids, as_tokens, broadcast_batches, pad_to
from .._text.vocabulary import Text
from . import cursor, responses
from .cursor import Cursor
from .errors import raise_if_impossible
from .posterior import Posterior, summarize

if TYPE_CHECKING:
    from .language import Language

_summarize = eqx.filter_jit(summarize)


@final
class Stream(Module):
    """The Bayes reader part-way through a text, or a batch of texts. See `Language.condition`.

    A stream is an immutable pytree of fixed size, so it can be branched, or carried by `lax.scan`,
    and each further token costs the same however many came before.
    """

    language: "Language"
    _cursor: Cursor

    @property
    def length(self) -> Int[Array, " *batch"]:
        """The number of tokens read."""
        return self._cursor.length

    @property
    def posterior(self) -> Posterior:
        """q(task | the text so far)."""
        return _summarize(self._cursor.progress.log_joint)

    @property
    def log_probs(self) -> Float[Array, "*batch vocab"]:
        """log q(next token | the text so far)."""
        return cursor.next_log_probs(self.language._mixture, self._cursor)

    def advance(self, token: Int[ArrayLike, " *batch"] | str, *, throw: bool = True) -> "Stream":
        """The stream after one more token for each sequence. `PAD` leaves a sequence as it is."""
        vocabulary = self.language.vocabulary
        ids = as_ids(find(token, vocabulary, "token") if isinstance(token, str) else token)
        return self._after(as_tokens(ids[..., None], len(vocabulary)), throw)

    def extend(self, tokens: Text, *, throw: bool = True) -> "Stream":
        """The stream after more tokens `[..., time]`. Batch axes broadcast."""
        return self._after(self.language.encode(tokens), throw)

    def response_log_prob(self, response: Text) -> Float[Array, " *batch"]:
        """log q(response | the text so far). Batch axes broadcast."""
        return self._read(self.language.encode(response))[2]

    def all_response_log_probs(self, length: int) -> Float[Array, "*batch_then_response"]:
        """log q(y | the text so far) for every y of `length` tokens, one axis for each token.

        A response that ends early is listed with `eos` in its remaining places, so that the law
        sums to 1. Costs O(V^(length - 1)) steps of every task, for at most 2^24 responses.
        """
        length = responses.check_responses(self.language.vocab_size, length, self.length.shape)
        return responses.all_log_probs(self.language._mixture, self._cursor, length)

    def _read(self, tokens: Tokens) -> tuple[Cursor, Array, Array]:
        broadcast_batches(self.length.shape, tokens.shape[:-1])
        length = tokens.shape[-1]
        padded = pad_to(
            tokens, max(length, 1) if length <= 1 or is_traced(tokens) else bucket(length)
        )
        return cursor.extend(self.language._mixture, self._cursor, padded)  # pyright: ignore[reportArgumentType]

    def _after(self, tokens: Tokens, throw: bool) -> "Stream":
        after, possible, _ = self._read(tokens)
        if throw and not is_traced((possible, after)):
            possible = np.asarray(possible)
            shape = possible.shape[:-1]

            def culprit(sequence: tuple[int, ...]) -> tuple[int, int]:
                offset = int(np.argmin(possible[sequence]))
                start = np.broadcast_to(self.length, shape)[sequence]
                token = np.broadcast_to(tokens, (*shape, tokens.shape[-1]))[sequence][offset]
                return int(start) + offset, int(token)

            # A sequence that was let through as impossible before is not this call's fault.
            already = np.isneginf(np.asarray(self._cursor.progress.log_joint.total)).all(axis=-1)
            raise_if_impossible(possible[..., -1] | already, culprit, self.language.vocabulary)
        return Stream(self.language, after)
