"""Probability tables as people write them: by name, with zeros left out, or as nested lists."""

from collections.abc import Iterable, Mapping, Sequence
from fractions import Fraction
from typing import Any

import numpy as np

from .._numerics.limits import check_size
from .._numerics.tables import normalized
from .._text.names import canonical, quote, suggest

MAX_ENTRIES = 2**26
"""The most probabilities in one hand-written language, counting the zeros that it leaves out."""

Axes = Sequence[Sequence[str]]


def check_keys(node: Any, key: str, known: Iterable[str], required: Iterable[str] = ()) -> None:
    """Require a table of known keys at `key`, which is empty at the top of the file."""
    where, known = f"in {key}" if key else "at the top level", list(known)
    if not isinstance(node, dict):
        raise ValueError(f"Expected a table of keys {where}, but found {_show(node)}.")
    for name in node:
        if name not in known:
            raise ValueError(f"Unknown key {quote(name)} {where}. {suggest(name, known)}")
    for name in required:
        if name not in node:
            raise ValueError(f"The key {name!r} is missing {where}.")


def number(node: Any, key: str) -> float:
    """A number, or a fraction in quotes such as "1/3"."""
    try:
        if isinstance(node, str):
            return float(Fraction(node) if "/" in node else node)
        if isinstance(node, int | float) and not isinstance(node, bool):
            return float(node)
    except (ValueError, ArithmeticError):
        pass
    raise ValueError(f'{key} must be a number such as 0.25 or "1/4", but is {_show(node)}.')


def whole_number(node: Any, key: str) -> int:
    value = number(node, key)
    if not value.is_integer() or value < 0:
        raise ValueError(f"{key} must be a whole number, but is {_show(node)}.")
    return int(value)


def read_table(
    node: Any, key: str, axes: Axes, outcome_axes: int = 1, end: str | None = None
) -> np.ndarray:
    """A checked table with one axis for each list of names. Rows after `end` may be left out."""
    shape = tuple(len(names) for names in axes)
    check_size(shape, key, "Build it in Python and use lt.save.", MAX_ENTRIES)
    table = np.zeros(shape)
    ids = [{name: i for i, name in enumerate(names)} for names in axes]
    _fill(table, np.zeros(shape, bool), (), node, key, ids)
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
    ids: Sequence[Mapping[str, int]],
) -> None:
    if len(index) == table.ndim:
        if given[index]:
            raise ValueError(f"{key} is given twice.")
        table[index], given[index] = number(node, key), True
    elif isinstance(node, dict):
        for names, child in node.items():
            _fill(table, given, _descend(index, names, key, ids), child, f"{key}.{names}", ids)
    elif isinstance(node, list) and len(node) == table.shape[len(index)]:
        for i, child in enumerate(node):
            _fill(table, given, (*index, i), child, f"{key}[{i}]", ids)
    else:
        raise ValueError(
            f"{key} must be a table of names or a list of {table.shape[len(index)]} entries, "
            f"but is {_show(node)}. The whole table has {table.ndim} levels."
        )


def _descend(
    index: tuple[int, ...], names: str, key: str, ids: Sequence[Mapping[str, int]]
) -> tuple[int, ...]:
    """The index after a key, which may name several axes at once: "heads tails"."""
    words = canonical(names).split()
    if not 0 < len(words) <= len(ids) - len(index):
        raise ValueError(f"The key {quote(names)} in {key} has the wrong number of names.")
    for word, known in zip(words, ids[len(index) :], strict=False):
        if word not in known:
            raise ValueError(f"Unknown name {quote(word)} in {key}. {suggest(word, known)}")
        index = (*index, known[word])
    return index


def _show(node: Any) -> str:
    if isinstance(node, list | dict):
        return f"a {'list' if isinstance(node, list) else 'table'} of {len(node)}"
    return quote(node) if isinstance(node, str) else repr(node)
