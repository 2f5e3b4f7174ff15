"""From text, prompts and ragged lists to token arrays, and back."""

from collections.abc import Callable, Iterable, Sequence
from typing import Any, TypeAlias

import numpy as np
from jaxtyping import ArrayLike, Int

from .._numerics.containers import as_list
from .._numerics.tables import is_traced
from .names import as_names, canonical, quote, suggest
from .prompt import Part, Prompt
from .tokens import PAD, Ragged, Tokens, as_tokens, padded, stack

Text: TypeAlias = Int[ArrayLike, "*batch time"] | str | Prompt | Sequence[Any]
"""Token ids, a string, a `Prompt`, or a possibly ragged list of these."""

_ONE_TOKEN = "For no tokens, pass '', and for a single id, [id]."


class Vocabulary(tuple[str, ...]):
    """The names of the tokens, in the order of their ids."""

    def __init__(self, names: Iterable[str]) -> None:
        self._ids = {name: i for i, name in enumerate(self)}

    @classmethod
    def of_words(cls, names: Iterable[str]) -> "Vocabulary":
        """From the user's names for tokens that white space separates."""
        return cls(as_names(names, "vocabulary", spaces=False))

    def encode(self, text: Text, join: Callable[[Prompt], Tokens]) -> Tokens:
        """Checked tokens `[..., time]`. `join` lays out a prompt."""
        return padded(self.read(text, join))

    def read(self, text: Text, join: Callable[[Prompt], Tokens]) -> Tokens | Ragged:
        """`encode`, without padding a list of known sequences."""
        if isinstance(text, str):
            return self.encode_part(text)
        if isinstance(text, Prompt):
            return join(text)
        text = as_list(text)
        if not isinstance(text, list | tuple) or not any(map(_is_sequence, text)):
            return as_tokens(text, len(self))
        sequences = []
        for index, item in enumerate(text):
            if not _is_sequence(item):  # Such as the NaN that pandas has for an empty cell.
                raise ValueError(f"In sequence {index}: {item!r} is not a sequence. " + _ONE_TOKEN)
            try:
                sequences.append(self.encode(item, join))
            except ValueError as error:
                cause = str(error).replace(" of sequence 0", "")
                raise ValueError(f"In sequence {index}: {cause}") from None
        flat = all(isinstance(x, np.ndarray) and x.ndim == 1 for x in sequences)
        return Ragged(sequences) if flat else stack(sequences)

    def encode_part(self, part: Part) -> Int[np.ndarray, " time"]:
        """One string, split at white space, or one tuple of ids."""
        if not isinstance(part, str):
            return np.asarray(as_tokens(part, len(self)))
        return self.look_up(canonical(part).split())

    def look_up(self, pieces: Sequence[str], other: str | None = None) -> Int[np.ndarray, " time"]:
        """The id of each name. If `other` is a token, it stands for any that is not."""
        ids, unknown = self._ids, self._ids.get(other or "", -1)
        tokens = np.fromiter((ids.get(piece, unknown) for piece in pieces), np.int32, len(pieces))
        for place in np.flatnonzero(tokens < 0)[:1]:
            word = pieces[int(place)]
            raise ValueError(
                f"Unknown token {quote(word)} at position {place}. {suggest(word, self)}"
            )
        return tokens

    def decode(self, tokens: Tokens, between: str = " ") -> Any:
        """A string for one sequence, and nested lists of strings for a batch."""
        if is_traced(tokens):
            raise TypeError("Traced tokens have no values to decode. Call decode outside jit.")
        if tokens.ndim > 1:
            return [self.decode(sequence, between) for sequence in tokens]
        return between.join(self[token] for token in tokens.tolist() if token != PAD)


def _is_sequence(item: Any) -> bool:
    return isinstance(item, str | Prompt | list | tuple | range) or getattr(item, "ndim", 0) > 0
