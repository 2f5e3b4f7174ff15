"""What an experiment's file describes its figure, its sizes and its section with.

Such a file has, in this order, the runs with their helpers, a `@figure` for each, a list called
`EXPERIMENTS`, and a function `section` that takes their results. With `BY_DEFAULT = False` the
section is left to `--full` and `--only`, and with `DOWNLOADS = True` as well to `--only` alone. The
report keeps its results across edits from the first `@figure` on, so a run must use nothing that
stands there.
"""

import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple, ParamSpec

import numpy as np

from .._drawing.curves import curves
from .._drawing.style import Axes
from .._statistics.seeds import across_seeds
from .._text.columns import Columns, MissingColumn, numbers_of, rows_where

ERROR = "mean error in probability"

P = ParamSpec("P")


class Experiment(NamedTuple):
    run: Callable[..., Columns]
    draw: Callable[..., "Axes"] | None
    quick: Mapping[str, Any] = {}
    """What a report changes in the run's defaults, so that it takes minutes on 2 cores."""
    full: Mapping[str, Any] = {}
    """What `--full` changes in them instead."""
    cost: int = 0
    """From 0 for the shortest to 4. The longest start first, so that workers finish together."""
    over_seeds: Callable[[list[Columns]], Columns] | None = None
    """For a run that trains each model once: how `--full` joins the tables of several seeds."""


def averaged(*settings: str) -> Callable[[list[Columns]], Columns]:
    """The mean over the seeds with their range, for rows that these columns name."""
    return functools.partial(across_seeds, by=settings)


class Result(NamedTuple):
    experiment: str
    settings: dict[str, Any]
    table: Columns
    seconds: float
    runs: int = 1
    """The number of seeds behind the table, which count up from that of the settings."""

    @property
    def seeds_note(self) -> str:
        if self.runs == 1:
            return (
                "Each model is trained once, so the bands leave out the spread over training runs."
            )
        return f"Where a model is trained, a band is the range of {self.runs} seeds round the mean."

    @property
    def call(self) -> str:
        arguments = ", ".join(f"{name}={value!r}" for name, value in self.settings.items())
        return f"lt.experiments.{self.experiment}({arguments})"

    def chart(self, caption: str, **options: Any) -> "Chart":
        """This table, drawn by the experiment's figure with these options."""
        return Chart(self, caption, options)


class Chart(NamedTuple):
    result: Result
    caption: str
    options: Mapping[str, Any]


class Section(NamedTuple):
    title: str
    predicted: str
    """What the theory says, in a sentence."""
    measured: str
    """What the run found, as a conclusion short enough for the table of findings."""
    setup: str
    charts: Sequence[Chart]
    rows: Sequence[Sequence[str]] = ()
    """A small table of figures, its headings first."""
    figures: Mapping[str, str] = {}
    """Single measurements, each by what it is."""


def figure(run: Callable[..., Columns]) -> Callable[[Callable[P, "Axes"]], Callable[P, "Axes"]]:
    """Name a figure after its run, and say so at a missing column, which its caller never typed."""

    def decorate(draw: Callable[P, "Axes"]) -> Callable[P, "Axes"]:
        @functools.wraps(draw)
        def explained(*args: P.args, **kwargs: P.kwargs) -> "Axes":
            try:
                return draw(*args, **kwargs)
            except MissingColumn as error:
                raise ValueError(
                    f"This figure needs the table of lt.experiments.{run.__name__}, and "
                    f"lt.plot.curves draws any other. {error}"
                ) from None

        # Python's own error for a wrong argument names `draw`. Pickle finds the wrapper by the
        # qualified name that it already has.
        explained.__name__ = draw.__qualname__ = run.__name__
        return explained

    return decorate


def lines(
    table: Columns,
    y: str | Sequence[str],
    label: str,
    x: tuple[str, str] = ("demonstrations", "demonstrations m"),
    **options: Any,
) -> "Axes":
    """`curves` with labelled axes. `x` is a column and its label."""
    ax = curves(table, y, x=x[0], **options)
    ax.set(xlabel=x[1], ylabel=label)
    return ax


def accuracy_at(table: Columns, leak: float | None, by: str, ax: "Axes | None") -> "Axes":
    leak = numbers_of(table, "leak")[-1] if leak is None else leak
    ax = lines(rows_where(table, leak=leak), "accuracy", f"accuracy, leak {leak:g}", by=by, ax=ax)
    ax.set_ylim(0, 1.04)
    return ax


def runs_note(runs: int) -> str:
    return "It is trained once." if runs == 1 else f"Ranges are over {runs} training runs."


def spread(values: np.ndarray, digits: int = 3) -> str:
    mean, low, high = (f"{x:.{digits}f}" for x in (values.mean(), values.min(), values.max()))
    return mean if len(values) == 1 else f"{mean} ({low} to {high})"
