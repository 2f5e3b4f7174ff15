"""Lines with confidence bands."""

import itertools
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, cast

import numpy as np

from .._text.columns import Columns, column_of, numbers_of
from .style import DASHES, STYLES, Axes, axes, finish

_MOST_MARKERS = 16
_AXIS_CHARACTERS = 48
"""About how many fit along the axis of a small figure. Beyond it, some ticks go unlabelled."""


def curves(
    table: Mapping[str, Any],
    y: str | Sequence[str] = "accuracy",
    *,
    x: str = "demonstrations",
    by: str | Sequence[str] | None = None,
    log_y: bool = False,
    ax: "Axes | None" = None,
    log_x: bool = False,
) -> "Axes":
    """Draw columns of a table, such as that of `few_shot_curves`, with their intervals.

    Args:
        table: A dict of columns. `<y>_low` and `<y>_high`, if present, are drawn as a band.
        y: The column to draw, or several.
        x: The column on the horizontal axis. Counts that double are spaced evenly.
        by: A column whose values each get their own line, or a list of such columns.
        log_y: Whether the vertical axis is logarithmic.
        ax: Where to draw; a new figure by default.
        log_x: Whether the horizontal axis is logarithmic. A 0, such as step 0, is still drawn.

    Returns:
        The axes.

    Example:
        ```python
        table = {"step": [1, 10, 100], "kl": [0.5, 0.2, 0.01]}
        print(lt.plot.curves(table, "kl", x="step", log_x=True).get_xscale())
        # log
        ```
    """
    if not isinstance(y, Iterable):
        raise TypeError(f"y must name columns, not be a {type(y).__name__}. Pass axes as ax=.")
    names = [y] if isinstance(y, str) else list(y)
    by = list(by) if isinstance(by, list | tuple) else [] if by is None else [cast(str, by)]
    columns, groups = _columns(table, x, names, by)
    rows_of = {
        group: _line(columns, x, names, groups == group) for group in dict.fromkeys(groups.tolist())
    }
    ax = axes(ax)
    lines, labels = [], []
    crossed = bool(by) and len(names) > 1  # A colour for each group, a dash for each column.
    series = itertools.product(enumerate(rows_of), enumerate(names))
    for (first, group), (second, name) in series:
        index = first if by else second
        colour, marker = STYLES[index % len(STYLES)]
        dashes = DASHES[(second if crossed else index) % len(DASHES)]
        rows, plain = rows_of[group], crossed and second > 0
        at = columns[x][rows]
        style: dict = {"color": colour, "marker": "" if plain else marker, "linestyle": dashes}
        style["markevery"] = -(-len(rows) // _MOST_MARKERS)
        (line,) = ax.plot(at, columns[name][rows], fillstyle="none", **style)
        if f"{name}_low" in columns and f"{name}_high" in columns:
            low, high = columns[f"{name}_low"][rows], columns[f"{name}_high"][rows]
            ax.fill_between(at, low, high, color=colour, alpha=0.18, linewidth=0)
        if not plain:
            lines.append(line)
            labels.append(group if by else name)
    if crossed:
        from matplotlib.lines import Line2D

        styles = zip(names, itertools.cycle(DASHES))
        lines += [Line2D([], [], color="0.35", linestyle=dashes) for _, dashes in styles]
        labels += names

    (_log_x if log_x else _tick)(ax, np.unique(columns[x]))
    if log_y:
        _log_scale(ax)
    return finish(ax, x, ", ".join(names), lines, labels)


def _label(column: str, value: Any) -> str:
    return value if isinstance(value, str) else f"{column} = {value}"


def _columns(
    table: Mapping[str, Any], x: str, names: list[str], by: list[str]
) -> tuple[Columns, np.ndarray]:
    """The columns that are drawn, and the label of each row's line."""
    columns = {name: numbers_of(table, name) for name in [x, *names]}
    ends = [f"{name}_{end}" for name in names for end in ("low", "high")]
    columns |= {name: numbers_of(table, name) for name in ends if name in table}
    keys = {name: column_of(table, name) for name in by}
    shapes = {name: each.shape for name, each in (columns | keys).items()}
    if len(set(shapes.values())) > 1 or columns[x].ndim != 1 or not columns[x].size:
        raise ValueError(f"Columns must be flat, equally long and not empty, but are {shapes}.")
    rows = range(len(columns[x]))
    labels = [", ".join(_label(name, key.item(row)) for name, key in keys.items()) for row in rows]
    return columns, np.array(labels, object)


def _line(columns: Columns, x: str, names: list[str], chosen: np.ndarray) -> np.ndarray:
    """The chosen rows from left to right. They may repeat a point, but not differ at one."""
    rows = np.flatnonzero(chosen)[np.argsort(columns[x][chosen], kind="stable")]
    at = columns[x][rows]
    for name in names:
        values = columns[name][rows]
        clashes = at[1:][(at[1:] == at[:-1]) & (values[1:] != values[:-1]) & ~np.isnan(values[1:])]
        if clashes.size:
            raise ValueError(
                f"One line would have several values of {name!r} at {x} = {clashes[0]}. "
                "Name the columns that tell them apart with by=, or pass fewer rows."
            )
    return rows


def _log_x(ax: "Axes", values: np.ndarray) -> None:
    if values[0] > 0:
        ax.set_xscale("log")
    else:
        least = min(np.abs(values[values != 0]), default=1)
        ax.set_xscale("symlog", linthresh=10 ** np.floor(np.log10(least)), linscale=0.4)


def _log_scale(ax: "Axes") -> None:
    """Over a narrow range, 0.2 and 0.5 are labelled too, and as plain numbers."""
    from matplotlib import ticker

    ax.set_yscale("log")
    low, high = ax.get_ylim()
    if 4 * low < high < 100 * low:
        ax.yaxis.set_major_locator(ticker.LogLocator(subs=(1, 2, 5)))
        ax.yaxis.set_major_formatter("{x:g}")
        ax.yaxis.set_minor_formatter(ticker.NullFormatter())


def _tick(ax: "Axes", values: np.ndarray) -> None:
    if values.dtype.kind not in "iu" or len(values) > 13 or values[0] < 0:
        return
    if len(set(np.diff(values))) > 1 and values[-1] > 2 * len(values) - 3:
        ax.set_xscale("symlog", base=2, linthresh=1, linscale=0.5)
        ax.minorticks_off()
    labels = [f"{value:,}" for value in values]
    stride = -(-len(labels) * (len(labels[-1]) + 1) // _AXIS_CHARACTERS)
    ax.set_xticks(values, ["" if index % stride else x for index, x in enumerate(labels)])
