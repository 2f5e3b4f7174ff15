"""From text, prompts and ragged lists to token arrays, and back."""

from collections.abc import Callable, Iterable, Sequence
from typing import Any, TypeAlias

import numpy as np
from jaxtyping import ArrayLike, Int

from .._arguments.containers import as_list, stated_shape
from .._arguments.limits import choice
from .._arguments.tables import is_traced
from .characters import MARKS_OR_CHARACTERS, UNKNOWN, is_character, split, written
from .names import as_names, canonical, in_order, quote, require_distinct, suggest
from .prompt import Joined, Part, Prompt
from .tokens import PAD, Ragged, Tokens, as_tokens, padded, stack

Text: TypeAlias = Int[ArrayLike, "*batch time"] | str | Prompt | Sequence[Any]
"""Token ids, a string, a `Prompt`, or a possibly ragged list of these."""

_ONE_TOKEN = "For no tokens, pass '', and for a single id, [id]."


class Vocabulary(tuple[str, ...]):
    """The names of the tokens, in the order of their ids, and how a text spells them."""

    # A tuple takes its items in `__new__`, which would otherwise be handed `unit` too.
    def __new__(cls, names: Iterable[str], unit: str = "words") -> "Vocabulary":
        return super().__new__(cls, names)

    def __init__(self, names: Iterable[str], unit: str = "words") -> None:
        self.unit = unit
        self.spellings = tuple(map(written, self) if unit == "characters" else self)
        # A character is found as itself and by its visible name, such as <U+0020>.
        self._ids = {name: i for names in (self.spellings, self) for i, name in enumerate(names)}
        # Where no token can stand for white space, it only lays the text out, as between words.
        self.keeps_spaces = unit == "characters" and any(
            name.isspace() or name == UNKNOWN for name in self.spellings
        )

    @classmethod
    def of(cls, names: Iterable[str], unit: str | None = None) -> "Vocabulary":
        """From the user's names. By default they are words, unless they can only be characters."""
        if unit is None and isinstance(names, Vocabulary):
            unit = names.unit
        names = in_order(names, "vocabulary")
        if unit is None:
            spaced = all(map(is_character, names)) and any(name.isspace() for name in names)
            unit = "characters" if spaced else "words"
        if choice(unit, "unit", "words", "characters") == "words":
            return cls(as_names(names, "vocabulary", spaces=False))
        for name in (name for name in names if not is_character(name)):
            raise ValueError(
                f"vocabulary holds {name!r}, which is not one of the text's characters. Write a "
                'special token in angle brackets, as in "<eos>".'
            )
        vocabulary = cls(map(canonical, names), unit)
        require_distinct(vocabulary.spellings, "vocabulary")
        return vocabulary

    def split(self, text: str) -> Sequence[str]:
        """A text's words or characters, whether or not they are tokens."""
        pieces = split(text, self.unit)
        if not isinstance(pieces, str):
            return pieces
        pieces = pieces if self.keeps_spaces else "".join(pieces.split())
        # If "<" is a token, "<eos>" could be five characters, and is read as those.
        if "<" in self._ids or "<" not in pieces:
            return pieces
        found = MARKS_OR_CHARACTERS.findall(pieces)
        return [piece for x in found for piece in ([x] if x in self._ids else x)]

    def read(self, text: Text, join: Callable[[Prompt], Tokens]) -> Tokens | Ragged:
        """Checked tokens. A list of known sequences is not padded. `join` lays out a prompt."""
        texts = self._read(text, join)
        self._require_one_reading(text)
        return texts

    def _read(self, text: Text, join: Callable[[Prompt], Tokens]) -> Tokens | Ragged:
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
                sequences.append(padded(self._read(item, join)))
            except ValueError as error:
                cause = str(error).replace(" of sequence 0", "")
                raise ValueError(f"In sequence {index}: {cause}") from None
        flat = all(isinstance(x, np.ndarray) and x.ndim == 1 for x in sequences)
        return Ragged(sequences) if flat else stack(sequences)

    def _require_one_reading(self, text: Any) -> None:
        text = as_list(text)
        if not isinstance(text, list | tuple) or not text or not _is_sequence(text[0]):
            return
        if len(text) > 1 and all(isinstance(x, str) and len(self.split(x)) == 1 for x in text):
            raise ValueError(
                f"These {len(text):,} strings are each one token, so they could be one text or "
                f"{len(text):,} texts. For one text, pass {self._between!r}.join(strings). For "
                "texts of one token, pass [lt.Prompt(query=x) for x in strings]."
            )
        for item in text:
            self._require_one_reading(item)

    @property
    def _between(self) -> str:
        return " " if self.unit == "words" else ""

    def encode_part(self, part: Part) -> Int[np.ndarray, " time"]:
        """One string, or one tuple of ids."""
        if not isinstance(part, str):
            return np.asarray(as_tokens(part, len(self)))
        texts = part.pieces if isinstance(part, Joined) else [part]
        pieces = [piece for text in texts for piece in self.split(text)]
        return self.look_up(pieces, UNKNOWN if self.unit == "characters" else None)

    def look_up(self, pieces: Sequence[str], other: str | None = None) -> Int[np.ndarray, " time"]:
        """The id of each name. If `other` is a token, it stands for any that is not."""
        ids, unknown = self._ids, self._ids.get(other or "", -1)
        tokens = np.fromiter((ids.get(piece, unknown) for piece in pieces), np.int32, len(pieces))
        for place in np.flatnonzero(tokens < 0)[:1]:
            word = pieces[int(place)]
            hint = suggest(word, self)
            if len(word) > 1 and ids.keys() >= set(word) and all(map(is_character, self)):
                hint = 'Put spaces between the tokens, or read text with unit="characters".'
            elif not word.isdigit() and len(self) > 1 and self == tuple(map(str, range(len(self)))):
                hint = "This language's tokens are only numbered. Name them with vocabulary=."
            raise ValueError(f"Unknown token {quote(word)} at position {place}. {hint}")
        return tokens

    def decode(self, tokens: Tokens) -> Any:
        """A string for one sequence, and nested lists of strings for a batch."""
        if is_traced(tokens):
            raise TypeError("Traced tokens have no values to decode. Call decode outside jit.")
        if tokens.ndim > 1:
            return [self.decode(sequence) for sequence in tokens]
        return self._between.join(
            self.spellings[token] for token in tokens.tolist() if token != PAD
        )


def _is_sequence(item: Any) -> bool:
    return isinstance(item, (str, Prompt, list, tuple, range)) or len(stated_shape(item)) > 0
