"""A pretrained model as a predictor of a synthetic language's tokens."""

import string
import warnings
from collections.abc import Iterable, Sequence
from typing import Any, final

import numpy as np
from jaxtyping import Array, Float, Int

from .._arguments.limits import require
from .._arguments.ours import built_in
from .._arguments.tables import namespace, on_device
from .._numerics.logspace import float_dtype
from .._text.names import quote
from .._text.tokens import PAD, as_batch, as_tokens
from ._tokens import Ids, Speller, TooLong


@built_in
@final
class ModelPredictor:
    """What `Model.as_predictor` returns. Call it outside `jit`.

    Attributes:
        vocabulary: The text that stands for each of the language's tokens.
        max_length: The most tokens that fit in the model's context after the prefix.
    """

    def __init__(
        self,
        network: Any,
        speller: Speller,
        context: int | None,
        vocabulary: Sequence[str],
        prefix: str,
        separator: str,
    ) -> None:
        if isinstance(vocabulary, str | set | dict) or not isinstance(vocabulary, Iterable):
            raise TypeError('vocabulary must be a list of texts in order, such as [" a", " b"].')
        self.vocabulary = tuple(vocabulary)
        if not self.vocabulary or not all(isinstance(x, str) for x in self.vocabulary):
            raise TypeError("vocabulary must hold at least one text, and nothing else.")
        require(prefix, str, "prefix")
        require(separator, str, "separator")
        prefix, first, self._first = _after(speller, prefix, self.vocabulary)
        separator, word, self._later = _after(speller, separator, self.vocabulary)
        apart = speller.header(prefix)[0], self._first[:1]
        self._network, self._context = network, speller.together((prefix, first), apart)[0]
        self._decode = speller.decode
        self._between: Ids = ()
        if separator:
            apart = self._later[:1], speller.within(separator), self._later[:1]
            self._between = speller.together((word, separator, word), apart)[1]
        self._latest: dict[Ids, Float[np.ndarray, "time+1 vocab"]] = {}
        if not self._context:
            raise ValueError("With no start token, the first token has no law. Give a prefix.")
        room = (context or np.iinfo(np.int32).max) - len(self._context)
        self.max_length: int = room // (1 + len(self._between))
        if self.max_length < 0:
            raise TooLong(f"The prefix is longer than the model's context of {context:,} tokens.")

    def __repr__(self) -> str:
        """With all that the model reads for one of each token."""
        text = self._decode(self._context + self._spelt(tuple(range(self.vocab_size))))
        return f"ModelPredictor({text!r})"

    @property
    def vocab_size(self) -> int:
        """The number of the language's tokens."""
        return len(self.vocabulary)

    def next_log_probs(
        self, tokens: Int[Array, "*batch time"], /
    ) -> Float[Array, "*batch time+1 vocab"]:
        """Row t is the log-law of the token after the first t, among the language's tokens.

        Args:
            tokens: Ids `[..., time]`, padded on the right.

        Returns:
            Log-probabilities `[..., time + 1, vocab]`.
        """
        self._latest = {}  # They are kept for `outside` alone: the network may have changed since.
        rows = self._rows(tokens)
        return on_device(
            (rows - np.logaddexp.reduce(rows, -1, keepdims=True)).astype(float_dtype())
        )

    def outside(self, tokens: Int[Array, "*batch time"], /) -> Float[np.ndarray, "*batch time+1"]:
        """The probability that the model gave to all other tokens, which `next_log_probs` drops.

        Where it is large, the model has not yet taken up the language's alphabet. Straight
        after `next_log_probs` on the same tokens, it needs no further pass of the network.

        Args:
            tokens: Ids `[..., time]`, padded on the right.

        Returns:
            One number for each prefix.
        """
        # Rounding can put the mass inside just above 1, and `expm1` keeps the digits of a small
        # rest.
        return -np.expm1(np.minimum(np.logaddexp.reduce(self._rows(tokens), -1), 0))

    def _rows(self, tokens: Any) -> Float[np.ndarray, "*batch time+1 vocab"]:
        from . import _forward

        tokens = as_tokens(as_batch(tokens), self.vocab_size)
        if namespace(tokens) is not np:
            raise TypeError("A pretrained model runs in torch, so call it outside jit and vmap.")
        tokens = np.asarray(tokens)
        *batch, time = tokens.shape
        texts = [tuple(tokens[i][tokens[i] != PAD].tolist()) for i in np.ndindex(*batch)]
        if (longest := max(map(len, texts), default=0)) > self.max_length:
            raise TooLong(
                f"A text has {longest:,} tokens, and the model's context has room for "
                f"{self.max_length:,} after the prefix."
            )
        found, distinct = self._latest, list(dict.fromkeys(texts))
        if distinct != list(found):
            # A word may be another token after the prefix than after a separator, so both are asked
            # for.
            spelt, among = [self._spelt(text) for text in distinct], self._first + self._later
            rows = _forward.next_log_probs(self._network, self._context, spelt, among)
            found = self._latest = dict(zip(distinct, map(self._own_rows, rows), strict=True))
        # The rows under padding repeat the last real one.
        padded = [found[text][np.minimum(np.arange(time + 1), len(text))] for text in texts]
        return np.array(padded).reshape(*batch, time + 1, self.vocab_size)

    def _spelt(self, text: Ids) -> Ids:
        words = [(self._later if place else self._first)[x] for place, x in enumerate(text)]
        return tuple(x for word in words for x in (word, *self._between))

    def _own_rows(self, rows: Float[np.ndarray, "row among"]) -> Float[np.ndarray, "time+1 vocab"]:
        """The separators are given, so the model is asked only after each of them."""
        first, later = np.split(rows[:: 1 + len(self._between)], 2, axis=1)
        return np.concatenate([first[:1], later[1:]])


def _after(speller: Speller, text: str, words: tuple[str, ...]) -> tuple[str, str, Ids]:
    """A text, the first of the words that may follow it, and the id of each.

    Most tokenizers join a space to the word after it, and a model has hardly seen the two apart.
    Some keep it apart from a digit.
    """
    if text.endswith(" ") and all(word.startswith(" ") for word in words):
        warnings.warn(
            f"{quote(text)} ends in a space and the words start with one, so the model reads two. "
            "That changes its predictions. Drop one of them.",
            stacklevel=4,
        )
    spaced = tuple(f" {word}" for word in words)
    joins = text.endswith(" ") and not any(word[:1].isspace() for word in words)
    if joins and all(len(speller.exactly(word) or ()) == 1 for word in spaced):
        text, words = text[:-1], spaced
    return text, words[0], _one_token_each(speller, words)


def _one_token_each(speller: Speller, texts: tuple[str, ...]) -> tuple[int, ...]:
    ids: dict[int, str] = {}
    for text in texts:
        own = speller.within(text)
        if len(own) != 1:
            others = ", ".join(map(quote, _would_do(speller, text, texts)))
            raise ValueError(
                f"{quote(text)} is {len(own)} tokens of {quote(speller.name)}, and each text must "
                f"be one. These would do: {others or 'none that is like it'}."
            )
        if own[0] in ids:
            raise ValueError(f"{quote(ids[own[0]])} and {quote(text)} are the same token.")
        ids[own[0]] = text
    return tuple(ids)


def _would_do(speller: Speller, text: str, taken: tuple[str, ...]) -> list[str]:
    """Free texts of one token: other forms of this one, then its beginnings, then letters."""
    word = text.strip()[:32]
    stems = [word, word.lower(), word.title(), *(word[:n] for n in range(len(word) - 1, 0, -1))]
    forms = dict.fromkeys(x for stem in (*stems, *string.ascii_letters) for x in (" " + stem, stem))
    free = (x for x in forms if x.strip() and x not in taken)
    return [x for x in free if len(speller.exactly(x) or ()) == 1][:5]
