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

Axes = Sequence[Sequence[str]]


def read_table(
    node: Any, key: str, axes: Axes, outcome_axes: int = 1, end: str | None = None
) -> np.ndarray:
    """A checked table with one axis for each list of names. Rows after `end` may be left out."""
    shape = tuple(len(names) for names in axes)
    check_size(shape, key, "Build it in Python and use lt.save.", MAX_ENTRIES)
    table = np.zeros(shape)
    ids = [{name: i for i, name in enumerate(names)} for names in axes]
    _fill(table, np.zeros(shape, bool), (), node, key, axes, ids)
    for axis, known in enumerate(ids[: len(ids) - outcome_axes]):
        if end in known:
            unused = table[(slice(None),) * axis + (known[end],)]
            unused += (unused.sum(axis=-1, keepdims=True) == 0) / shape[-1]
    return np.asarray(normalized(table, key, outcome_axes, labels=axes))


def _fill(
    table: np.ndarray,
    given: np.ndarray,
    index: tuple[int, ...],
    node: Any,
    key: str,
    axes: Axes,
    ids: Sequence[Mapping[str, int]],
) -> None:
    if len(index) == table.ndim:
        if given[index]:
            raise ValueError(f"{key} is given twice.")
        table[index], given[index] = number(node, key), True
    elif isinstance(node, dict):
        for names, child in node.items():
            below = _descend(index, names, axes[len(index)], key, ids)
            _fill(table, given, below, child, f"{key}.{names}", axes, ids)
    elif isinstance(node, list) and len(node) == table.shape[len(index)]:
        for i, child in enumerate(node):
            _fill(table, given, (*index, i), child, f"{key}[{i}]", axes, ids)
    else:
        raise ValueError(
            f"{key} must be a table of names or a list of {table.shape[len(index)]} entries, "
            f"but is {show(node)}. The whole table has {table.ndim} levels."
        )


def _descend(
    index: tuple[int, ...],
    names: str,
    axis: Sequence[str],
    key: str,
    ids: Sequence[Mapping[str, int]],
) -> tuple[int, ...]:
    """The index after a key, which may name several axes at once: "heads tails"."""
    if canonical(names) in ids[len(index)]:
        words = [canonical(names)]
    else:  # Tokens are spelt as in a text.
        words = axis.split(names) if isinstance(axis, Vocabulary) else canonical(names).split()
    if not 0 < len(words) <= len(ids) - len(index):
        raise ValueError(f"The key {quote(names)} in {key} has the wrong number of names.")
    for word, known in zip(words, ids[len(index) :], strict=False):
        if word not in known:
            raise ValueError(f"Unknown name {quote(word)} in {key}. {suggest(word, known)}")
        index = (*index, known[word])
    return index
