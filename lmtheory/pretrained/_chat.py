"""A conversation as the ids of a model's chat template, with the place of each turn in them."""

import bisect
import re

import jinja2

from .._storage.text import one_line
from .._text.names import quote
from ._tokens import Pieces, Speller, Spelling

_MARK = "\ue000{}\ue001"
"""Stands for a turn, to find out what the template writes around it."""


def lay_out(speller: Speller, header: str, turns: Pieces, *, ends: bool) -> Spelling:
    """The header as the system message, then turns of the user and the assistant by turns.

    A turn's span is its text and the token that ends it. What else the template writes is the
    same for every task, so it is read and not scored. Without `ends`, the last turn may go on.
    """
    text = _render(speller, header, turns)
    marked = _render(speller, header, tuple(map(_MARK.format, range(len(turns)))))
    around = re.split(_MARK.format(r"\d+"), marked)
    places = _places(text, around, turns)
    if places is None:
        raise ValueError(
            f"The chat template of {quote(speller.name)} rewrites or drops turns, so they cannot "
            "be scored. Write the template's text into the headers instead."
        )
    found = speller.encode(text, return_offsets_mapping=True)
    ids, (starts, stops) = tuple(found["input_ids"]), zip(*found["offset_mapping"], strict=True)
    spans = []
    for index, (start, stop) in enumerate(places):
        first, after = bisect.bisect_right(stops, start), bisect.bisect_left(starts, stop)
        closed = after < len(ids) and (ends or index < len(turns) - 1)
        spans.append(slice(first, after + closed if stop > start else first))
    return Spelling(ids[: spans[-1].stop], spans)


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


def _render(speller: Speller, header: str, turns: Pieces) -> str:
    if not speller.tokenizer.chat_template:
        raise ValueError(
            f"{quote(speller.name)} has no chat template. Use a model that was tuned for chat, "
            "such as HuggingFaceTB/SmolLM2-135M-Instruct, or turn chat off."
        )

    def render(system: list[dict[str, str]], turns: Pieces) -> str:
        said = [{"role": ("user", "assistant")[i % 2], "content": x} for i, x in enumerate(turns)]
        return speller.tokenizer.apply_chat_template(
            system + said, tokenize=False, add_generation_prompt=len(turns) % 2 == 1
        )

    try:
        text = render([{"role": "system", "content": header}] if header else [], turns)
        if header.strip() in text:
            return text
    except jinja2.TemplateError:
        pass
    try:  # Gemma's has no system role. Its makers put such text first in the user's turn.
        return render([], (f"{header.rstrip()}\n\n{turns[0]}", *turns[1:]))
    except jinja2.TemplateError as error:
        raise ValueError(
            f"The chat template of {quote(speller.name)} refuses the prompt: {one_line(error)}"
        ) from None
