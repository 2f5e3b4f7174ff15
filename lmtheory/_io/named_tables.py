"""Probability tables as people write them: by name, with zeros left out, or as nested lists."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from .._arguments.limits import check_size
from .._arguments.tables import normalized
from .._text.documents import number, show
from .._text.names import canonical, quote, suggest
from .._text.vocabulary import Vocabulary

MAX_ENTRIES = 2**24
"""The most probabilities in one hand-written language, counting the zeros that it leaves out."""
REMEDY = "Build it in Python and use lt.save."

Axes = Sequence[Sequence[str]]


def read_table(
    node: Any, key: str, axes: Axes, outcome_axes: int = 1, end: str | None = None
) -> np.ndarray:
    """A checked table with one axis for each list of names. Rows after `end` may be left out.

    With no outcome axes it holds any numbers, and not laws.
    """
    shape = tuple(len(names) for names in axes)
    check_size(shape, key, REMEDY, MAX_ENTRIES)
    table, given = np.zeros(shape), np.zeros(shape, bool)
    ids = [{name: i for i, name in enumerate(names)} for names in axes]

    def fill(index: tuple[int, ...], node: Any, key: str) -> None:
        if len(index) == table.ndim:
            if given[index]:  # As "a b" and again as a.b, which no parser sees as one key.
                raise ValueError(f"{key} is given twice.")
            table[index], given[index] = number(node, key), True
        elif isinstance(node, dict):
            for names, child in node.items():
                below = _places(names, axes[len(index)], key, ids[len(index) :])
                fill((*index, *below), child, f"{key}.{names}")
        elif isinstance(node, list) and len(node) == shape[len(index)]:
            for i, child in enumerate(node):
                fill((*index, i), child, f"{key}[{i}]")
        else:
            raise ValueError(
                f"{key} must be a table of names or a list of {shape[len(index)]} entries, "
                f"but is {show(node)}. The whole table has {table.ndim} levels."
            )

    fill((), node, key)
    if not outcome_axes:
        return table
    # No token follows the end, so any law will do for the rows that were left out there.
    for axis, known in enumerate(ids[: len(ids) - outcome_axes]):
        if end in known:
            unused = table[(slice(None),) * axis + (known[end],)]
            unused += (unused.sum(axis=-1, keepdims=True) == 0) / shape[-1]
    return np.asarray(normalized(table, key, outcome_axes, labels=axes))


def _places(
    names: str, axis: Sequence[str], key: str, ids: Sequence[Mapping[str, int]]
) -> list[int]:
    """A key's place on the next axis, or on several at once, as in "heads tails"."""
    if canonical(names) in ids[0]:
        words = [canonical(names)]
    else:  # Tokens are spelt as in a text.
        words = axis.split(names) if isinstance(axis, Vocabulary) else canonical(names).split()
    if not 0 < len(words) <= len(ids):
        raise ValueError(f"The key {quote(names)} in {key} has the wrong number of names.")
    for word, known in zip(words, ids, strict=False):
        if word not in known:
            raise ValueError(f"Unknown name {quote(word)} in {key}. {suggest(word, known)}")
    return [known[word] for word, known in zip(words, ids, strict=False)]
