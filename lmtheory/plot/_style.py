"""What all figures share."""

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

from .._numerics.limits import require

if TYPE_CHECKING:
    from matplotlib.axes import Axes

# Okabe and Ito's colours, each with its own marker, so that no line is told by colour alone.
STYLES = list(
    zip(["#0072B2", "#D55E00", "#009E73", "#CC79A7", "#E69F00", "#000000"], "os^Dv*", strict=True)
)
DASHES: Any = "-", "--", ":", "-."


def axes(ax: "Axes | None", size: tuple[float, float] = (5.2, 3.6)) -> "Axes":
    if ax is not None:
        from matplotlib.axes import Axes

        require(ax, Axes, "ax")
        return ax
    from matplotlib import pyplot

    return pyplot.subplots(figsize=size, layout="constrained")[1]


def finish(
    ax: "Axes", x_label: str, y_label: str, lines: Sequence, labels: Sequence[str], **legend: Any
) -> "Axes":
    """Label the axes and the lines. No label is read as mathematics."""
    ax.set_xlabel(x_label, parse_math=False)
    ax.set_ylabel(y_label, parse_math=False)
    ax.grid(alpha=0.25)
    ax.spines[["top", "right"]].set_visible(False)
    if len(lines) > 1:
        # Labels are set afterwards, as Matplotlib hides those that start with an underscore.
        box = ax.legend(lines, ["-"] * len(lines), frameon=False, handlelength=2.6, **legend)
        for text, label in zip(box.get_texts(), labels, strict=True):
            text.set(text=label, parse_math=False)
    return ax
