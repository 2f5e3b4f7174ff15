"""Settings and results, and the one table that they make."""

import inspect
import itertools
import json
import math
import os
from collections.abc import Callable, Mapping, Sequence
from typing import Any, TypeAlias

import numpy as np

from .._arguments.containers import labels_of
from .._arguments.limits import kind_of
from .._text.columns import Columns

Setting: TypeAlias = dict[str, Any]

MOST_SETTINGS = 100_000


def settings_of(grid: Any, function: Callable[..., Any]) -> list[Setting]:
    """Every setting in the grid's order, checked against what can be stored and what is taken."""
    if isinstance(grid, Mapping):
        axes = [_axis(name, values) for name, values in grid.items()]
        size = math.prod(map(len, axes)) if axes else 0
        # Lazy, so that a grid that is too large is refused before it is built.
        each = (dict(zip(grid, values, strict=True)) for values in itertools.product(*axes))
    elif isinstance(grid, list | tuple) and all(isinstance(x, Mapping) for x in grid):
        size, each = len(grid), grid
    else:
        raise TypeError(f"grid must be a dict of lists or a list of dicts, not {kind_of(grid)}.")
    if not 0 < size <= MOST_SETTINGS:
        raise ValueError(f"The grid has {size:,} settings, and may have 1 to {MOST_SETTINGS:,}.")
    settings = [_plain(setting, "A setting") for setting in each]
    if signature := _signature(function):
        # One setting for each list of names is enough, since binding ignores the values.
        for setting in {tuple(x): x for x in settings}.values():
            try:
                signature.bind(**setting)
            except TypeError as error:
                message = f"The function cannot be called with {spelt(setting)}: {error}."
                raise TypeError(message) from None
    return settings


def spelt(setting: Setting) -> str:
    return ", ".join(f"{name}={value!r}" for name, value in setting.items()) or "no arguments"


def as_json(value: Any) -> str:
    """One text for one setting, in which 1, 1.0 and True differ."""
    return json.dumps(value, sort_keys=True, default=os.fspath)


def as_columns(result: Any, setting: Setting) -> Columns:
    """What a function returned as a table. A single value is repeated beside any columns."""
    where = f"With {spelt(setting)}, the function"
    is_table = isinstance(result, Mapping) or len(labels_of(result) or ()) == 2  # A DataFrame.
    if not is_table or not len(result.keys()):
        found = "nothing" if result is None or isinstance(result, Mapping) else kind_of(result)
        raise TypeError(
            f'{where} returned {found}. It must return a dict of numbers, such as {{"kl": 0.1}}, '
            "or a table, such as run.history."
        )
    table = {name: _column(result[name], name, where) for name in result}
    sizes = {name: len(column) for name, column in table.items() if column.ndim}
    if len(set(sizes.values())) > 1:
        raise ValueError(f"{where} returned columns of unlike lengths: {sizes}.")
    for name in table.keys() & setting.keys():
        if any(x != setting[name] for x in table[name].ravel().tolist()):
            raise ValueError(f"{where} returned other values as {name!r}. Rename that column.")
    rows = max(sizes.values(), default=1)
    return {name: x if x.ndim else np.repeat(x, rows) for name, x in table.items()}


def require_alike(*pair: tuple[Setting, Columns]) -> None:
    """Refuse two results that cannot stand in one table."""
    first, second = (
        {name: "text" if x.dtype.kind == "U" else "numbers" for name, x in table.items()}
        for _, table in pair
    )
    for name in (x for x in first | second if first.get(x) != second.get(x)):
        found = (
            f"{kinds.get(name, 'nothing')} with {spelt(setting)}"
            for kinds, (setting, _) in zip((first, second), pair, strict=True)
        )
        raise ValueError(
            f"The results have unlike columns: {name!r} holds {', and '.join(found)}. Return the "
            "same columns for every setting, with NaN where a number does not apply."
        )


def joined(done: Sequence[tuple[Setting, Columns]], function: Callable[..., Any]) -> Columns:
    """The tables one under another, each beside its setting."""
    if not done:
        return {}
    settings, tables = zip(*done, strict=True)
    sizes, whole = [len(next(iter(table.values()))) for table in tables], {}
    for name in dict.fromkeys(itertools.chain(*settings)):
        absent = _default(function, name)
        whole[name] = _setting_column([x.get(name, absent) for x in settings]).repeat(sizes)
    return whole | {x: np.concatenate([t[x] for t in tables]) for x in tables[0] if x not in whole}


def _axis(name: Any, values: Any) -> Sequence[Any]:
    if isinstance(values, list | tuple | range):
        return values
    if getattr(values, "ndim", 0):
        return values.tolist()
    raise TypeError(
        f"The grid's {name!r} must be a list of the values to try, but is {kind_of(values)}. "
        "For one value, pass a list of one."
    )


def _plain(value: Any, name: str) -> Any:
    """The value with Python's numbers in place of NumPy's and JAX's."""
    if isinstance(value, np.generic) or getattr(value, "shape", None) == ():
        value = value.item() if getattr(value.dtype, "kind", "O") in "biufU" else value
    if value is None or type(value) in (bool, int, float, str) or isinstance(value, os.PathLike):
        return value
    if type(value) in (list, tuple):
        return type(value)(_plain(item, name) for item in value)
    if isinstance(value, Mapping) and all(isinstance(key, str) for key in value):
        return {key: _plain(item, f"The setting {key!r}") for key, item in value.items()}
    raise TypeError(
        f"{name} holds {kind_of(value)}, which cannot be stored. A setting is made of numbers, "
        "strings, None, paths, and lists or dicts of these, with strings for names. Give anything "
        "else a name in the grid, and make it or look it up inside the function."
    )


def _column(values: Any, name: Any, where: str) -> np.ndarray:
    try:
        column = np.asarray(values)
        column = np.array(column.tolist()) if column.dtype.kind in "OTV" else column
    except (TypeError, ValueError, RuntimeError) as error:
        raise TypeError(f"{where} returned {name!r}, which is no column: {error}") from None
    if not isinstance(name, str) or column.dtype.kind not in "biufU" or column.ndim > 1:
        shape = f" of shape {column.shape}" * (column.ndim > 1)
        raise TypeError(
            f"{where} returned {kind_of(values)}{shape} as {name!r}. A table holds numbers, "
            "strings and flat lists of them, each under a string. Keep a model with lt.save."
        )
    return column


def _setting_column(values: list[Any]) -> np.ndarray:
    def cell(value: Any) -> Any:
        """One that can be compared and hashed, as rows are when they are grouped."""
        if isinstance(value, list | tuple):
            return tuple(map(cell, value))
        if isinstance(value, os.PathLike):
            return os.fspath(value)
        return as_json(value) if isinstance(value, dict) else value

    cells = list(map(cell, values))
    kinds = set(map(type, cells))
    is_plain = kinds in ({str}, {bool}) or kinds <= {int, float}
    # `np.array` would turn mixed values into strings, and tuples into a second axis.
    return np.array(cells) if is_plain else np.fromiter(cells, object, len(cells))


def _default(function: Callable[..., Any], name: str) -> Any:
    """What stands in the table for a setting that lacks this name."""
    signature = _signature(function)
    try:
        return _plain(signature.parameters[name].default, name) if signature else None
    except (KeyError, TypeError):
        return None


def _signature(function: Callable[..., Any]) -> inspect.Signature | None:
    try:
        # A decorator may supply or drop arguments, so the signature is that of the outermost.
        return inspect.signature(function, follow_wrapped=False)
    except ValueError:  # Some built-in functions have none.
        return None
