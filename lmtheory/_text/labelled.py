"""Input that carries names, which must never be read by position against them."""

import math
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from .._arguments.containers import labels_of
from .._arguments.tables import Logs
from .axes import Axis, aligned, rank_of
from .names import canonical, find, quote


def by_name(
    values: Any,
    names: Sequence[str] | None,
    size: int,
    what: str,
    name: str,
    rank: int | None = None,
) -> Any:
    """A dict, or a table with labels, in the order of `names`. Anything else comes back as it is.

    A dict, or a Series with an index of strings, may leave zeros out.

    Args:
        values: The user's table.
        names: The name of each entry, or None for "0", "1", ...
        size: The number of entries.
        what: What an entry is, such as "task".
        name: The argument's name.
        rank: How many of the last axes list those entries; by default all.
    """
    is_logs = isinstance(values, Logs)
    table = values.values if is_logs else values
    labels = labels_of(table) or ()
    if not labels and not isinstance(table, Mapping | list | tuple):
        return values
    where = f"the {what} names" if names else f"the {what} names, which are 0, 1, ... by default"
    names = tuple(map(str, range(size))) if names is None else names
    if isinstance(table, Mapping):
        table = _filled(list(table), list(table.values()), names, what, name, is_logs)
    elif len(labels) == 1 and any(isinstance(label, str) for label in labels[0]):
        try:
            table = _filled(list(labels[0]), np.asarray(table), names, what, name, is_logs)
        except ValueError as error:
            raise ValueError(f"{error} To read it by position, pass its .to_numpy().") from None
    else:
        axes = rank_of(table)
        rank = axes if rank is None else min(rank, axes)
        kinds = [None] * (axes - rank) + [what] * rank
        (table,), _ = aligned({name: (table, kinds)}, [Axis(what, tuple(names), where)])
    return type(values)(table) if is_logs else table


def _filled(
    keys: list[Any], values: Any, names: Sequence[str], what: str, name: str, is_logs: bool
) -> list[Any]:
    # A name that is left out has probability zero.
    ids, table = _ids(names), [-math.inf if is_logs else 0.0] * len(names)
    places = [ids[key] if key in ids else find(key, names, f"{what} in {name}") for key in keys]
    if len(set(places)) < len(places):
        raise ValueError(f"{name} gives a {what} twice.")
    for place, value in zip(places, values, strict=True):
        table[place] = value
    return table


def require_same_ids(first: Any, second: Any, what: str, sides: tuple[str, str]) -> None:
    """Refuse two lists of names that give one name two ids. Anything else counts as unnamed."""
    if not isinstance(first, list | tuple) or not isinstance(second, list | tuple):
        return
    ids, others = _ids(first), _ids(second)
    # A pretrained model's words carry a space, and may be the same names in spite of it.
    bare = [{x.removeprefix(" "): index for x, index in own.items()} for own in (ids, others)]
    if bare[0].keys() == bare[1].keys() and len(bare[0]) == len(ids) == len(others):
        ids, others = bare
    for label, index in others.items():
        if ids.get(label, index) != index:
            raise ValueError(
                f"The {what} {quote(label)} has the id {ids[label]} in {sides[0]} and {index} in "
                f"{sides[1]}. They are matched by id, so put their names in the same order."
            )


def require_same_tokens(first: Any, second: Any, *sides: str) -> None:
    """The same for two things that may have a `vocabulary`."""
    require_same_ids(token_names(first), token_names(second), "token", (sides[0], sides[1]))


def token_names(thing: Any) -> Any:
    """A predictor's `vocabulary`, which a user's own need not have."""
    return getattr(thing, "vocabulary", None)


def _ids(labels: Sequence[Any]) -> dict[str, int]:
    return {canonical(x): index for index, x in enumerate(labels) if isinstance(x, str)}
