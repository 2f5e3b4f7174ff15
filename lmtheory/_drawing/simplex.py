"""Laws over three outcomes, as points in a triangle."""

from collections.abc import Sequence

import numpy as np

from .._arguments.tables import TableLike, as_known_table, check_shape
from .style import Axes, axes

_CORNERS = np.array([[0, 0], [1, 0], [0.5, 0.75**0.5]])
_COLOURS = np.array([[0, 114, 178], [213, 94, 0], [40, 40, 40]]) / 255


def simplex(
    points: TableLike,
    *,
    colors: TableLike | None = None,
    labels: Sequence[str] = ("state 0", "state 1", "state 2"),
    ax: "Axes | None" = None,
) -> "Axes":
    """Draw beliefs `[point, 3]`, such as a probe's `predicted`.

    Args:
        points: The laws. A probe's estimates may fall outside the triangle.
        colors: The laws that mix the three corners' colours; by default the points themselves.
        labels: The names of the corners.
        ax: Where to draw; a new figure by default.

    Returns:
        The axes.
    """
    laws = _laws(points, "points", None)
    shades = laws if colors is None else _laws(colors, "colors", len(laws))
    if len(labels) != 3:
        raise ValueError(f"labels must name the 3 corners, but has {len(labels)} entries.")
    ax = axes(ax, (4.2, 3.8))
    ax.fill(*_CORNERS.T, facecolor="none", edgecolor="#999999", linewidth=0.8)
    mixed = np.clip(np.nan_to_num(shades) @ _COLOURS, 0, 1)
    drawn = laws @ _CORNERS
    ax.scatter(*drawn.T, s=3, c=mixed, linewidths=0, rasterized=True)
    heights = np.append(drawn[np.isfinite(drawn[:, 1]), 1], _CORNERS[:, 1])
    below, above = heights.min() - 0.08, heights.max() + 0.08  # Clear of every point.
    places = np.column_stack([_CORNERS[:, 0], [below, below, above]])
    for label, (x, y) in zip(labels, places, strict=True):
        ax.text(x, y, label, ha="center", va="center", parse_math=False)
    ax.update_datalim(places)
    ax.set_aspect("equal")
    ax.set_axis_off()
    return ax


def _laws(values: TableLike, name: str, num: int | None) -> np.ndarray:
    """Rows that add up to 1. NaN, as after impossible evidence, is allowed and not drawn."""
    laws = as_known_table(values, name)
    check_shape(laws, name, point=num, outcome=3)
    for row in np.flatnonzero(np.abs(laws.sum(axis=1) - 1) > 0.01)[:1]:
        raise ValueError(
            f"Row {row} of {name} adds up to {laws[row].sum():.3g}, not 1. "
            "Pass probabilities, not their logs or counts."
        )
    return laws
