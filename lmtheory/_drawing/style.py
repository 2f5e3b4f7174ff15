"""What all figures share."""

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

from .._arguments.limits import require

if TYPE_CHECKING:
    from matplotlib.axes import Axes
else:  # For annotations alone, so that Matplotlib is not imported before a figure is drawn.
    Axes = Any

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
        legend = legend or _below(ax, labels)
        # Labels are set afterwards, as Matplotlib hides those that start with an underscore.
        box = ax.legend(lines, ["-"] * len(lines), frameon=False, handlelength=2.6, **legend)
        for text, label in zip(box.get_texts(), labels, strict=True):
            text.set(text=label, parse_math=False)
    return ax


def _below(ax: "Axes", labels: Sequence[str]) -> dict[str, Any]:
    """A place for the legend under the axis's label, where it can cover no data and no title."""
    from matplotlib.transforms import ScaledTranslation

    figure: Any = ax.figure
    columns = max(1, int(15 * ax.bbox.width / figure.dpi) // (max(map(len, labels)) + 7))
    return {
        "loc": "upper center",
        "bbox_to_anchor": (0.5, 0),
        "bbox_transform": ax.transAxes + ScaledTranslation(0, -0.42, figure.dpi_scale_trans),
        "ncols": -(-len(labels) // -(-len(labels) // columns)),
        "fontsize": "small",
        "columnspacing": 1.2,
    }
