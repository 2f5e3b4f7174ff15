"""A source on which one reading of the printed bound for a long text fails."""

import math

import numpy as np

from .. import markov
from .._drawing.style import Axes
from .._statistics.intervals import with_intervals
from .._text.columns import Columns, cell, combine, numbers_of
from ._markov import copying_source, sampled_texts
from ._report import Experiment, Result, Section, figure, lines


def printed_bound_failures(
    *,
    order: int = 4,
    flip: float = 1e-7,
    accuracy: float = 0.5,
    delta: float = 0.1,
    num: int = 4096,
    seed: int = 0,
) -> Columns:
    """The `rate` of texts that deviate by more than each `threshold`, at Theorem 4's length.

    The source copies the bit `order` back, n is 1, and the class is the constants 0 and 1. The
    theorem of Snoeck (2025) says that the rate at `accuracy` is at most delta, which is the column
    `promised`. The estimate "any subsample" counts only the constant texts, on which every choice
    of windows deviates by 1.

    Args:
        order: The tokens of context that the source has.
        flip: The probability of flipping the copied bit.
        accuracy: The deviation that the theorem is asked for.
        delta: The share of texts that may deviate by more.
        num: The prompts or texts that each point is a mean over.
        seed: Fixes everything that is random.

    Returns:
        A table, which `lt.plot.printed_bound_failures` draws.
    """
    source, constants = copying_source(order, flip), np.eye(2)[:, None].repeat(2, axis=1)
    printed = markov.tokens_for(source, 1, accuracy, delta, class_size=2, method="printed")
    if printed.tokens == math.inf:
        raise ValueError(f"With a flip of {flip}, the source never mixes.")
    chunk = max(order, 2 + int(printed.gap or 0))

    def deviations(texts: np.ndarray) -> np.ndarray:
        every = markov.windows(texts, 1)
        measured = (
            markov.largest_deviation(source, chosen, constants, loss="shifted")
            for chosen in (every[:, chunk::chunk], every)
        )
        return np.stack([*measured, (texts == texts[:, :1]).all(axis=1)])

    found = np.hstack(
        [deviations(x) for x in sampled_texts(source, seed, num, int(printed.tokens))]
    )
    thresholds = np.union1d([0.1, 0.25, 0.4, 0.6, 0.75, 0.9], [accuracy])
    columns = {"tokens": np.full(len(thresholds), printed.tokens), "threshold": thresholds}
    columns["promised"] = np.where(thresholds >= accuracy, delta, 1.0)
    names = "the proof's subsample", "all windows", "any subsample"
    return combine(
        "estimate",
        {
            name: columns | with_intervals("rate", values > thresholds[:, None])
            for name, values in zip(names, found, strict=True)
        },
    )


@figure(printed_bound_failures)
def draw(table: Columns, *, ax: "Axes | None" = None) -> "Axes":
    """The share of texts that exceed each deviation, with a line for each choice of windows.

    Args:
        table: From `lt.experiments.printed_bound_failures`.
        ax: Where to draw; a new figure by default.

    Returns:
        The axes.
    """
    ax = lines(
        table, "rate", "share of texts", x=("threshold", "deviation exceeded"), by="estimate", ax=ax
    )
    at, promised = numbers_of(table, "threshold"), numbers_of(table, "promised")
    left, right, most = at[promised < 1].min(), at.max(), promised.min()
    ax.fill_between([left, right], 0, most, color="0.88", linewidth=0)
    ax.text(
        (left + right) / 2, most / 2, "what Theorem 4 allows", ha="center", va="center_baseline"
    )
    ax.set_ylim(0, 1.04)
    return ax


EXPERIMENTS = [Experiment(printed_bound_failures, draw, full={"num": 32_768})]


def section(result: Result) -> Section:
    table, accuracy, delta = result.table, result.settings["accuracy"], result.settings["delta"]

    def rate(estimate: str, column: str = "rate") -> str:
        return f"{cell(table, column, estimate=estimate, threshold=accuracy):.3f}"

    return Section(
        "Where one reading of the printed bound fails",
        "If its mixing time is read as starting from the stationary law, Theorem 4 of Snoeck "
        f"(2025) says that after {table['tokens'][0]:,} tokens of this source, a share of at most "
        f"{delta} of texts deviate by more than {accuracy}. Read with the worst start, it asks for "
        "far more tokens, and this source does not break it.",
        f"Read with a stationary start, Theorem 4 fails on a share of {rate('any subsample')} of "
        f"the texts, whichever windows are used, where it allows {delta}.",
        f"The source copies the bit {result.settings['order']} back, which is further than a "
        "window sees, so that mixing time is far too short. The proof's subsample keeps to "
        f"one place in that cycle. There are {result.settings['num']:,} texts.",
        [result.chart("How often the deviation is above each value.")],
        figures={
            "Constant texts, on which any choice of windows deviates by 1": rate("any subsample"),
            "Its 95% interval": " to ".join(
                rate("any subsample", x) for x in ("rate_low", "rate_high")
            ),
            "Texts on which the proof's subsample fails": rate(table["estimate"][0]),
        },
    )
