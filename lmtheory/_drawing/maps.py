"""Heat maps: attention, patching, and the phases of training."""

from collections.abc import Mapping, Sequence
from typing import Any, Literal

import numpy as np

from .._arguments.limits import choice
from .._arguments.tables import TableLike, as_known_table, check_shape
from .._text.columns import column_of, distinct, numbers_of
from .style import STYLES, Axes, axes, finish

_MOST_NAMED = 40


def attention(
    pattern: TableLike, *, tokens: Sequence[Any] | str | None = None, ax: "Axes | None" = None
) -> "Axes":
    """Draw where one head looks, in one sequence.

    Args:
        pattern: `[time + 1, time + 1]`, such as `cache["blocks.0.pattern"][head]`.
        tokens: The sequence, as names or ids. Up to 40 are written along the axes.
        ax: Where to draw; a new figure by default.

    Returns:
        The axes.
    """
    values = as_known_table(pattern, "pattern")
    check_shape(values, "pattern", reader=values.shape[-1] if values.ndim else None, position=None)
    words = _words(tokens, len(values))
    ax = _heat(axes(ax, (4.8, 4.0)), values, "attention", vmin=0, vmax=1, cmap="Blues")
    ax.set(xlabel="position attended to", ylabel="position that reads")
    if words:
        ax.set_xticks(range(len(words)), words, parse_math=False, rotation=90)
        ax.set_yticks(range(len(words)), words, parse_math=False)
    return ax


def patching(
    result: TableLike,
    *,
    by: Literal["head", "position"] = "head",
    tokens: Sequence[Any] | str | None = None,
    label: str = "metric",
    ax: "Axes | None" = None,
) -> "Axes":
    """Draw a number for each block and each head or position, from `patch` or `head_scores`.

    Args:
        result: `[depth, head]` or `[depth, time + 1]`.
        by: What its columns are. With `tokens` they are positions.
        tokens: The sequence, as names or ids. Up to 40 are written along the axis.
        label: What the colours measure.
        ax: Where to draw; a new figure by default.

    Returns:
        The axes.
    """
    values = as_known_table(result, "result")
    check_shape(values, "result", block=None, place=None)
    columns = choice(by, "by", "head", "position") if tokens is None else "position"
    words = _words(tokens, values.shape[1])
    ax = _heat(axes(ax, (5.2, 2.8)), values, label, cmap="viridis", aspect="auto")
    ax.set(xlabel=columns, ylabel="block")
    if words:
        ax.set_xticks(range(len(words)), words, parse_math=False, rotation=90)
    return ax


def phases(
    table: Mapping[str, Any], *, x: str = "step", y: str = "pool", ax: "Axes | None" = None
) -> "Axes":
    """Draw which strategy a model follows, over training and pool size, as Park et al. (2025) do.

    Each cell is divided among the strategies in proportion to their weights.

    Args:
        table: With the columns `strategy` and `weight`, and one row for each strategy in each cell.
        x: The column on the horizontal axis.
        y: The one on the vertical axis.
        ax: Where to draw; a new figure by default.

    Returns:
        The axes.
    """
    names, weights = distinct(table, "strategy"), numbers_of(table, "weight")
    (xs, across), (ys, up) = (np.unique(numbers_of(table, c), return_inverse=True) for c in (x, y))
    which = [names.index(name) for name in column_of(table, "strategy").tolist()]
    if len(set(zip(across, up, which, strict=True))) < len(which) or len(names) > len(STYLES):
        raise ValueError(
            f"Give one weight for each {x}, {y} and strategy, and at most {len(STYLES)} "
            "strategies. lt.across_seeds averages several runs."
        )
    grid = np.zeros((len(names), len(ys), len(xs)))
    grid[which, up, across] = weights
    ax, (rows, columns) = axes(ax), np.indices(grid.shape[1:]).reshape(2, -1)
    heights, bars = 0.9 * grid.reshape(len(names), -1), []
    for height, top, (colour, _) in zip(heights, np.cumsum(heights, axis=0), STYLES, strict=False):
        bars.append(ax.bar(columns, height, 0.92, rows - 0.45 + top - height, color=colour))
    ax.set_xticks(range(len(xs)), [f"{value:,}" for value in xs.tolist()])
    ax.set_yticks(range(len(ys)), [f"{value:,}" for value in ys.tolist()])
    finish(ax, x, y, bars, list(map(str, names))).grid(False)
    return ax


def _words(tokens: Sequence[Any] | str | None, size: int) -> list[str]:
    if tokens is None:
        return []
    words = ["(start)", *map(str, tokens.split() if isinstance(tokens, str) else tokens)]
    if len(words) != size:
        raise ValueError(f"The figure is for {size - 1} tokens, but tokens has {len(words) - 1}.")
    return words if size <= _MOST_NAMED + 1 else []


def _heat(ax: "Axes", values: np.ndarray, label: str, **options: Any) -> "Axes":
    bar = ax.figure.colorbar(ax.imshow(values, interpolation="nearest", **options), ax=ax)
    bar.set_label(label, parse_math=False)
    ax.locator_params(integer=True, min_n_ticks=1)
    return ax
