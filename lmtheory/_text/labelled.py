"""Input that carries names, which must never be read by position against them."""

import math
from collections.abc import Mapping, Sequence
from typing import Any

from .._numerics.containers import labels_of
from .._numerics.tables import Logs
from .names import canonical, find, quote


def by_name(values: Any, names: Sequence[str] | None, size: int, what: str, name: str) -> Any:
    """A dict, a pandas Series or a square DataFrame in the order of `names`. Else `values`.

    A dict may leave zeros out. Labels that are not the names go by position.

    Args:
        values: The user's table.
        names: The name of each entry, or None for "0", "1", ...
        size: The number of entries.
        what: What an entry is, such as "task".
        name: The argument's name.
    """
    if isinstance(values, Logs):
        return type(values)(_in_order(values.values, names, size, what, name, -math.inf))
    return _in_order(values, names, size, what, name, 0.0)


def _in_order(
    values: Any, names: Sequence[str] | None, size: int, what: str, name: str, zero: float
) -> Any:
    labels = labels_of(values)
    if labels is None and not isinstance(values, Mapping):
        return values
    names = tuple(map(str, range(size))) if names is None else names
    if labels is None:
        ids, table = _ids(names), [zero] * size
        places = [
            ids[key] if key in ids else find(key, names, f"{what} in {name}") for key in values
        ]
        if len(set(places)) < len(places):
            raise ValueError(f"{name} gives a {what} twice.")
        for place, value in zip(places, values.values(), strict=True):
            table[place] = value
        return table
    frame: Any = values
    values = frame.iloc[_order(labels, names, what, name)]
    if values.ndim == 2:
        values = values.iloc[:, _order(list(values.columns), names, what, name)]
    return values


def require_same_ids(first: Any, second: Any, what: str, sides: tuple[str, str]) -> None:
    """Refuse two lists of names that give one name two ids. Anything else counts as unnamed."""
    if not isinstance(first, list | tuple) or not isinstance(second, list | tuple):
        return
    ids = _ids(first)
    for label, index in _ids(second).items():
        if ids.get(label, index) != index:
            raise ValueError(
                f"The {what} {quote(label)} has the id {ids[label]} in {sides[0]} and {index} in "
                f"{sides[1]}. They are matched by id, so put their names in the same order."
            )


def require_same_tokens(first: Any, second: Any, *sides: str) -> None:
    """The same for two things that may have a `vocabulary`."""
    one, other = (getattr(thing, "vocabulary", None) for thing in (first, second))
    require_same_ids(one, other, "token", (sides[0], sides[1]))


def _ids(labels: Sequence[Any]) -> dict[str, int]:
    return {canonical(x): index for index, x in enumerate(labels) if isinstance(x, str)}


def _order(labels: Sequence[Any], names: Sequence[str], what: str, name: str) -> list[int]:
    ids = _ids(labels)
    if len(labels) == len(names) and ids.keys() == set(names):
        return [ids[each] for each in names]
    require_same_ids(names, labels, what, (f"the {what} names", name))
    return list(range(len(labels)))
