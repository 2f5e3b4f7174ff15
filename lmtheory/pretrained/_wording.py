"""The texts that a spec's demonstrations, query and answers are written as."""

import itertools
import re
from collections.abc import Mapping, Sequence

from ._model import trailing_space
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
    return [_pair(spec, spec.query, x)[1] if spec.template else x for x in spec.answers]


def joined(examples: Sequence[Pieces], *last: str) -> Pieces:
    return (*(piece for text in examples for piece in text), *last)


def mistakes(spec: Spec) -> list[str]:
    """Warnings about spaces in the wrong place, which change a score by orders of magnitude."""
    if spec.chat:
        return []
    asked, examples = query(spec), [pieces(spec, x) for x in spec.demonstrations]
    steps = [pair for text in examples for pair in itertools.pairwise(text)]
    notes = [
        trailing_space("query", [asked], answers(spec)),
        trailing_space("header", list(spec.tasks.values()), [asked, *(x[0] for x in examples)]),
        next(filter(None, (trailing_space("step", [x], [y]) for x, y in steps)), None),
    ]
    if any(asked[-1:].isalnum() and answer[0].isalnum() for answer in answers(spec)):
        notes.append("An answer joins the query's last word. Start it with a space.")
    return list(filter(None, notes))


def _around(spec: Spec) -> list[str]:
    """What the template has before the input, before the output, and after that."""
    return re.split(r"\{input\}|\{output\}", spec.template or "{input}{output}")


def _pair(spec: Spec, x: str, y: str) -> tuple[str, str]:
    before, between, _ = _around(spec)
    if spec.chat:
        return before + x + between.rstrip(), y
    x = before + x + between
    if spec.template is None and not (x[-1:].isspace() or y[:1].isspace()):
        x += " "
    # Tokenizers join a space to the word after it, so the cut goes before the space.
    return (x[:-1], y if y.startswith(" ") else " " + y) if x.endswith(" ") else (x, y)
