"""What demonstrations do for the Bayes reader."""

from collections.abc import Sequence
from typing import Literal

from jax import random

from .. import zoo
from .._arguments.limits import choice, counts
from .._drawing.style import Axes
from .._evaluation.curves import few_shot_curves
from .._evaluation.fewshot import sample_prompts
from .._text.columns import Columns, cell, combine
from ._report import ERROR, Experiment, Result, Section, figure, lines


def einstein_demonstrations(
    *,
    carries: Sequence[float] = (0.0, 0.1),
    demonstrations: Sequence[int] = (0, 1, 2, 3, 4, 5, 6),
    num: int = 20_000,
    seed: int = 0,
) -> Columns:
    """`few_shot_curves` of the Bayes reader on `zoo.einstein`, for each `carry`.

    Theorem 17 of Jiao et al. (2026) bounds the error by a term that falls geometrically with the
    demonstrations, plus r * phi, which is zero only when nothing is carried past a delimiter.
    As in the theorem, every example is drawn afresh.

    Args:
        carries: The shares of the history that survive a delimiter.
        demonstrations: The numbers of demonstrations to try.
        num: The prompts or texts that each point is a mean over.
        seed: Fixes everything that is random.

    Returns:
        A table, which `lt.plot.einstein_demonstrations` draws.
    """
    tables, shown = {}, counts(demonstrations, "demonstrations")
    for carry in carries:
        language = zoo.einstein(carry=carry)
        prompts = sample_prompts(language, random.key(seed), num, max(shown), afresh=True)
        tables[carry] = few_shot_curves(language, prompts, demonstrations=shown)
    return combine("carry", tables)


@figure(einstein_demonstrations)
def draw(
    table: Columns, y: Literal["ambiguity", "error"] = "ambiguity", *, ax: "Axes | None" = None
) -> "Axes":
    """The mean ambiguity, or the error, with a line for each carry.

    Args:
        table: From `lt.experiments.einstein_demonstrations`.
        y: Which measure to draw.
        ax: Where to draw; a new figure by default.

    Returns:
        The axes.
    """
    label = ERROR if choice(y, "y", "ambiguity", "error") == "error" else "mean ambiguity"
    return lines(table, y, label, by="carry", log_y=True, ax=ax)


EXPERIMENTS = [
    Experiment(
        einstein_demonstrations, draw, full={"demonstrations": tuple(range(9)), "num": 200_000}
    )
]


def section(result: Result) -> Section:
    table = result.table
    most, carry = max(table["demonstrations"]), max(table["carry"])

    def at(column: str, carry: float, shown: int) -> str:
        return f"{cell(table, column, carry=carry, demonstrations=shown):.2g}"

    return Section(
        "Demonstrations remove ambiguity",
        "By Theorem 17, the error of a few-shot prediction falls geometrically with the number of "
        "demonstrations, down to a floor set by the history that is carried past each delimiter.",
        f"{most} demonstrations take the mean error from {at('error', 0, 0)} to "
        f"{at('error', 0, most)}, but only to {at('error', carry, most)} if some history is "
        "carried.",
        "“Einstein was” may ask for a profession, a nationality or a trait. Each point is a mean "
        f"over the same {result.settings['num']:,} queries.",
        [
            result.chart("The posterior mass off the dominant task.", y="ambiguity"),
            result.chart(
                "The largest gap between the reader's law of the answer and the true task's.",
                y="error",
            ),
        ],
        figures={
            f"Mean {column}, {shown} demonstrations, carry {each:g}": at(column, each, shown)
            for column in ("ambiguity", "error")
            for each, shown in ((0, 0), (0, most), (carry, most))
        },
    )
