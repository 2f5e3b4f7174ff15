"""Text to ids that decode to exactly that text, whatever kind of tokenizer a model has."""

import itertools
import re
import warnings
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple, TypeAlias

from .._arguments.limits import count
from .._text.names import canonical, quote

Ids: TypeAlias = tuple[int, ...]

Pieces: TypeAlias = tuple[str, ...]
"""A text in parts that are scored one by one."""

_ANCHORS = ("\n", "0", ".", "a")
"""Texts to tokenise a piece after. A newline comes first, as it seldom merges with what follows."""

_LONGEST_TOKEN = 256
"""In characters. A text that is too long even so is refused without being tokenised."""

_DRIFTS = sorted(range(-8, 9), key=abs)
"""How many tokens a piece may gain or lose beside its neighbours. Only its edges can change."""


class TooLong(ValueError):
    """A header and a text do not fit in the model's context."""


class Spelling(NamedTuple):
    """All that a model reads for one header and one text, and where each piece lies in it."""

    ids: Ids
    spans: list[slice]


class Speller:
    """A tokenizer, with the token that opens every text.

    A SentencePiece tokenizer puts a space before whatever it is given, and takes one away when it
    decodes. That is right at the opening of a text, and wrong anywhere else. So each candidate
    spelling is decoded, and the first that gives the user's text back is taken.
    """

    def __init__(
        self, tokenizer: Any, name: str, size: int, context: int | None, start: str | int | None
    ) -> None:
        self.tokenizer, self.name, self.size, self.context = tokenizer, name, size, context
        added = tokenizer.added_tokens_decoder
        self._special = {*tokenizer.all_special_ids, *(i for i in added if added[i].special)}
        # The longest first, because a regular expression takes the first alternative that matches.
        names = sorted((token.content for token in added.values()), key=len, reverse=True)
        self._added = re.compile(f"({'|'.join(map(re.escape, names))})" if names else "(?!)")
        self._before = self._plainly("a")  # Ids decode after these as they do inside a text.
        self._chosen, first = start is not None, tokenizer("a")["input_ids"][0]
        self._adds_start = first != self._before[0]
        self.start = self._usual_start(first) if start is None else self._given_start(start)

    def _given_start(self, start: str | int) -> Ids:
        if not isinstance(start, str):
            if count(start, "start") >= self.size:
                raise ValueError(f"start is {start}, but the ids run from 0 to {self.size - 1}.")
            return (int(start),)
        if len(ids := self.within(start)) > 1:
            raise ValueError(
                f"start must be one token, and {quote(start)} is {len(ids)}. The special tokens "
                f"include {self.tokenizer.all_special_tokens[:8]}."
            )
        return ids

    def _usual_start(self, first: int) -> Ids:
        ends = self.tokenizer.eos_token_id, self.tokenizer.bos_token_id
        for token in (first,) if self._adds_start else ends:
            if token is not None:
                return (token,)
        raise ValueError(
            f"The tokenizer of {quote(self.name)} has no start or end-of-text token. Pass "
            'start=, with a token to read first or with "" for none.'
        )

    def header(self, text: str) -> tuple[Ids, bool]:
        """The start token and `text`, and whether the next piece still opens the user's text."""
        own = self._plainly(text)
        if not own or not self._needs_no_start(own[0]):
            return (*self.start, *self.opening(text)), not text
        rest = text.removeprefix(self.decode(own[:1]))
        # A chat template's ids are what the model was tuned on, however they decode.
        if self.tokenizer.chat_template or self._spells(own[1:], rest, ()):
            return own, not rest
        return (own[0], *self.opening(rest)), not rest

    def opening(self, text: str) -> Ids:
        """The ids of a piece that nothing but the start token comes before."""
        own = self._plainly(text)
        if self._spells(own, text, ()):
            return own
        for ids in itertools.chain(self._candidates(text), self._candidates(" " + text)):
            if self._spells(ids, text, ()):
                return ids
        return self._inexact(text, own)

    def within(self, text: str) -> Ids:
        """The ids of a piece that follows other text."""
        ids = self.exactly(text)
        return self._inexact(text, self._plainly(text)) if ids is None else ids

    def exactly(self, text: str) -> Ids | None:
        """The same, or None if no ids decode to it."""
        return next(
            (x for x in self._candidates(text) if self._spells(x, text, self._before)), None
        )

    def together(self, texts: Pieces, apart: Sequence[Ids]) -> list[Ids]:
        """The ids that each of `texts` has in their whole text, from those that it has alone.

        GPT-2 has one token for a blank line at the end of a text, and two before a word. Where a
        token of the whole text would straddle two pieces, the text is cut there.
        """
        done: list[Ids] = []
        while (start := len(done)) < len(texts):
            found = self._cut(texts[start:], apart[start:])
            if (stop := start + len(found) + 1) <= len(texts):
                # A token straddles the end of piece `stop - 1`, so spell the text as if it ended
                # there.
                found = self._cut(texts[start:stop], apart[start:stop])
                found = found if start + len(found) == stop else apart[start:stop]
            done += found
        return done

    def decode(self, ids: Ids) -> str:
        # The clean-up would drop a space before punctuation, and no spelling of that would match.
        return self.tokenizer.decode(list(ids), clean_up_tokenization_spaces=False)

    def encode(self, text: str, **options: Any) -> Any:
        """What the tokenizer makes of `text`, with no token added, and checked."""
        if self.context is not None and len(text) > _LONGEST_TOKEN * self.context:
            raise TooLong(
                f"{quote(text)} has {len(text):,} characters, far more than the model's context of "
                f"{self.context:,} tokens."
            )
        found = self.tokenizer(
            text, add_special_tokens=False, truncation=False, verbose=False, **options
        )
        ids = found["input_ids"]
        if (text.strip() and not ids) or max(ids, default=0) >= self.size:
            raise ValueError(
                f"The tokenizer of {quote(self.name)} does not fit its model: it turns "
                f"{quote(text)} into the ids {ids[:8]}. Are its files missing?"
            )
        return found

    def _plainly(self, text: str) -> Ids:
        return tuple(self.encode(text)["input_ids"])

    def _candidates(self, text: str) -> Iterator[Ids]:
        yield self._plainly(text)
        # After an anchor, the piece gets no opening space. The anchor serves only if its own ids
        # stay.
        for anchor in _ANCHORS:
            before, both = self._plainly(anchor), self._plainly(anchor + text)
            if both[: len(before)] == before:
                yield both[len(before) :]
        # Some tokenizers add a space after each special token, or drop those beside it.
        if len(parts := [part for part in self._added.split(text) if part]) > 1:
            yield tuple(token for part in parts for token in self.within(part))

    def _cut(self, texts: Pieces, apart: Sequence[Ids]) -> list[Ids]:
        """The whole text's ids by piece, as far as the first piece that ends inside a token."""

        def same(one: Ids, other: Ids) -> bool:
            return one == other or self.decode(before + one) == self.decode(before + other)

        before, joined = self._before, tuple(itertools.chain(*apart))
        options = (lead + x for x in self._candidates("".join(texts)) for lead in (self.start, ()))
        rest = next((ids for ids in options if same(ids, joined)), joined)
        found = []
        for own in apart[:-1]:
            sizes = (len(own) + drift for drift in _DRIFTS if len(own) + drift >= 0)
            size = next((size for size in sizes if same(rest[:size], own)), None)
            if size is None:
                return found
            found.append(rest[:size])
            rest = rest[size:]
        return [*found, rest]

    def _spells(self, ids: Ids, text: str, before: Ids) -> bool:
        return canonical(self.decode(before + ids)) == canonical(self.decode(before) + text)

    def _needs_no_start(self, first: int) -> bool:
        """Whether a header with this first token opens itself, as a chat template does."""
        if (first,) == self.start:
            return True
        if self._chosen or first not in self._special:
            return False
        template = str(self.tokenizer.chat_template or "bos_token")
        has_start = "bos_token" in template or self.decode(self.start) in template
        return not (self._adds_start and has_start)

    def _inexact(self, text: str, ids: Ids) -> Ids:
        """For a tokenizer that drops case or spacing, or that lacks a character."""
        found = f"{quote(self.name)} reads {quote(text)} as {quote(self.decode(ids))}"
        if self.tokenizer.unk_token_id in ids and self.tokenizer.unk_token not in text:
            raise ValueError(f"{found}: its tokenizer has no token for a part of it.")
        warnings.warn(f"{found}: its tokenizer cannot spell it exactly.", stacklevel=2)
        return ids
