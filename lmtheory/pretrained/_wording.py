"""The texts that a spec's demonstrations, query and answers are written as."""

import re
from collections.abc import Mapping, Sequence

from ._spec import Demonstration, Spec
from ._tokens import Pieces


def pieces(spec: Spec, demonstration: Demonstration) -> Pieces:
    """A demonstration's input and outputs, or its one text."""
    if isinstance(demonstration, Mapping):
        x, y = _pair(spec, demonstration["input"], demonstration["output"])
        ending = _around(spec)[2]
        return x, y + ending + ("" if spec.chat or ending.endswith("\n") else "\n")
    *first, last = [demonstration] if isinstance(demonstration, str) else demonstration
    return *first, last + "\n"


def written(spec: Spec, demonstration: Demonstration) -> str:
    """A demonstration as one text, for a table."""
    if spec.chat:
        return " -> ".join(pieces(spec, demonstration))
    return "".join(pieces(spec, demonstration))[:-1]


def query(spec: Spec) -> str:
    return _pair(spec, spec.query, "a")[0] if spec.template and spec.query else spec.query


def answers(spec: Spec) -> list[str]:
    paired = spec.template or spec.chat
    return [_pair(spec, spec.query, x)[1] if paired else x for x in spec.answers]


def joined(examples: Sequence[Pieces], *last: str) -> Pieces:
    return (*(piece for text in examples for piece in text), *last)


def mistakes(spec: Spec) -> list[str]:
    """A warning if an answer may lack its space. It could also be meant to finish a word."""
    if not spec.chat and query(spec)[-1:].isalnum() and any(x[0].isalnum() for x in answers(spec)):
        return ["An answer joins the query's last word. Start it with a space."]
    return []


def _around(spec: Spec) -> list[str]:
    """What the template has before the input, before the output, and after that."""
    return re.split(r"\{input\}|\{output\}", spec.template or "{input}{output}")


def _pair(spec: Spec, x: str, y: str) -> tuple[str, str]:
    before, between, _ = _around(spec)
    if spec.chat:  # A turn follows no word, so it needs no space. Deeper indents are meant.
        return before + x + between.rstrip(), re.sub(r"^ (?=\S)", "", y)
    x = before + x + between
    if spec.template is None and not (x[-1:].isspace() or y[:1].isspace()):
        x += " "
    # Tokenizers join a space to the word after it, so the cut goes before the space.
    return (x[:-1], y if y.startswith(" ") else " " + y) if x.endswith(" ") else (x, y)
