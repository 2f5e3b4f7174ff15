"""A conversation as the ids of a model's chat template, with the place of each turn in them."""

import bisect
import datetime
import functools
import re
from collections.abc import Mapping
from typing import Any

import jinja2

from .._storage.text import one_line
from .._text.names import quote, suggest
from ._tokens import Pieces, Speller, Spelling

_MARK = "\ue000{}\ue001"
"""Stands for a turn, to find out what the template writes around it."""

_TODAY = datetime.datetime(2024, 7, 26)
"""For a template that asks for the date. Llama 3.2's writes this one when it has no clock."""

_CLOCK = (
    "{% macro strftime_now(format) %}{{ format | replace('%-', '%')"
    + "".join(f" | replace('%{x}', '{_TODAY:%{x}}')" for x in "aAbBcdDeFHIjmMpSTxXyY")
    + " }}{% endmacro %}\n"
)
"""Goes before a template, in place of the real clock. transformers lets no function be passed."""

_OURS = {"messages", "add_generation_prompt", "strftime_now", "tokenize", "chat_template"}


class Chat:
    """A model's chat template with its options.

    With `answers`, the last turn is an answer that may go on, and no other turn is wanted.
    """

    def __init__(self, speller: Speller, options: Mapping[str, Any], *, answers: bool) -> None:
        if not speller.tokenizer.chat_template:
            raise ValueError(
                f"{quote(speller.name)} has no chat template. Use a model that was tuned for chat, "
                "such as HuggingFaceTB/SmolLM2-135M-Instruct, or turn chat off."
            )
        template = speller.tokenizer.get_chat_template(tools=options.get("tools"))
        # Jinja ignores a variable that it does not use, so a misspelt option would pass in silence.
        known = sorted(set(re.findall(r"[^\W\d]\w*", template)) - _OURS)
        for name in (name for name in options if name not in known):
            raise ValueError(
                f"The chat template of {quote(speller.name)} has no option {quote(name)}. "
                + suggest(name, known)
            )
        self._speller, self._options, self._answers = speller, options, answers
        self._template = _CLOCK + template
        self._exchange = functools.cache(self._last_exchange)
        self._has_system = self._opens_with_system()

    def lay_out(self, header: str, turns: Pieces) -> list[Spelling]:
        """The header as the system message, then turns of the user and the assistant by turns.

        Each exchange is read as the conversation stood when it was the last, which is where a
        model writes. Qwen3's template puts a thinking block there alone. Under most templates one
        exchange's ids open the next one's, and so a single pass serves them all.
        """
        if self._answers:
            return [self._exchange(header, turns)]
        passes: list[Spelling] = []
        for stop in range(2, len(turns) + 2, 2):
            ids, spans = self._exchange(header, turns[:stop])
            if passes and ids[: len(passes[-1].ids)] == passes[-1].ids:
                spans = passes.pop().spans + spans
            passes.append(Spelling(ids, spans))
        return passes

    def _last_exchange(self, header: str, turns: Pieces) -> Spelling:
        """The conversation, with spans for the user's last turn and for any reply to it.

        A turn's span is its text and the token that ends it. What else the template writes is the
        same for every task, so it is read and not scored.
        """
        text = self._written(header, turns)
        # A search for a turn's own text could find it in the header or in another turn.
        marked = self._written(header, tuple(map(_MARK.format, range(len(turns)))))
        places = _places(text, re.split(_MARK.format(r"\d+"), marked), turns)
        if places is None:
            raise ValueError(
                f"The chat template of {quote(self._speller.name)} rewrites or drops turns, so "
                "they cannot be scored. Write the template's text into the headers instead."
            )
        found = self._speller.encode(text, return_offsets_mapping=True)
        ids, (starts, stops) = tuple(found["input_ids"]), zip(*found["offset_mapping"], strict=True)
        spans = []
        for index in range((len(turns) - 1) // 2 * 2, len(turns)):
            start, stop = places[index]
            first, after = bisect.bisect_right(stops, start), bisect.bisect_left(starts, stop)
            closed = after < len(ids) and not (self._answers and index == len(turns) - 1)
            spans.append(slice(first, after + closed if stop > start else first))
        return Spelling(ids[: spans[-1].stop], spans)

    def _opens_with_system(self) -> bool:
        """Whether a system message comes before every turn.

        Gemma's template refuses one. Mistral's moves it to the user's last turn, where the
        demonstrations would not see it, and drops it if the assistant speaks last.
        """
        system, *turns = map(_MARK.format, range(4))
        try:
            texts = [self._render(system, tuple(turns[:stop])) for stop in (1, 2, 3)]
        except jinja2.TemplateError:
            return False
        return all(system in text.partition(turns[0])[0] for text in texts)

    def _written(self, header: str, turns: Pieces) -> str:
        if header and not self._has_system:  # As Gemma's makers advise, and Mistral's do.
            header, turns = "", (f"{header.rstrip()}\n\n{turns[0]}", *turns[1:])
        try:
            return self._render(header, turns)
        except jinja2.TemplateError as error:
            raise ValueError(
                f"The chat template of {quote(self._speller.name)} refuses the prompt: "
                + one_line(error)
            ) from None

    def _render(self, system: str, turns: Pieces) -> str:
        said = [{"role": ("user", "assistant")[i % 2], "content": x} for i, x in enumerate(turns)]
        return self._speller.tokenizer.apply_chat_template(
            [{"role": "system", "content": system}] * bool(system) + said,
            tokenize=False,
            add_generation_prompt=len(turns) % 2 == 1,
            chat_template=self._template,
            **self._options,
        )


def _places(text: str, around: list[str], turns: Pieces) -> list[tuple[int, int]] | None:
    """Where each turn is in `text`. Many templates trim them."""
    if len(around) != len(turns) + 1:
        return None
    places, at = [], len(around[0])
    for turn, after in zip(turns, around[1:], strict=True):
        forms = (turn, turn.strip(), turn.rstrip(), turn.lstrip())
        form = next((form for form in forms if text.startswith(form + after, at)), None)
        if form is None:
            return None
        places.append((at, at + len(form)))
        at += len(form) + len(after)
    return places
