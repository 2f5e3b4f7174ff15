"""The Bayes reader on GINC's prompts."""

from collections.abc import Sequence

from jax import random

from .. import zoo
from .._arguments.limits import counts
from .._drawing.style import Axes
from .._evaluation.curves import few_shot_curves
from .._text.columns import Columns, cell, combine, distinct
from ._report import Experiment, Result, Section, figure, lines


def ginc_accuracy(
    *,
    lengths: Sequence[int] = (3, 5),
    demonstrations: Sequence[int] = (0, 1, 2, 4, 8, 16, 32, 64),
    num: int = 1000,
    seed: int = 0,
) -> Columns:
    """`few_shot_curves` of the Bayes reader on GINC's prompts, for each example length k.

    Args:
        lengths: The numbers of tokens in an example.
        demonstrations: The numbers of demonstrations to try.
        num: The prompts or texts that each point is a mean over.
        seed: Fixes everything that is random.

    Returns:
        A table, which `lt.plot.ginc_accuracy` draws.
    """
    tables, shown = {}, counts(demonstrations, "demonstrations")
    for length in counts(lengths, "lengths", 1):
        key = random.fold_in(random.key(seed), length)
        prompts = zoo.ginc_prompts(key, num, max(shown), length)
        tables[length] = few_shot_curves(zoo.ginc(every=length), prompts, demonstrations=shown)
    return combine("k", tables)


@figure(ginc_accuracy)
def draw(table: Columns, *, ax: "Axes | None" = None) -> "Axes":
    """The accuracy, with a line for each length of example.

    Args:
        table: From `lt.experiments.ginc_accuracy`.
        ax: Where to draw; a new figure by default.

    Returns:
        The axes.
    """
    return lines(table, "accuracy", "accuracy", by="k", ax=ax)


EXPERIMENTS = [
    Experiment(
        ginc_accuracy,
        draw,
        quick={"demonstrations": (0, 1, 2, 4, 16), "num": 512},
        full={"lengths": (3, 5, 8, 10), "num": 10_000},
        cost=1,
    )
]


def section(result: Result) -> Section:
    table = result.table
    most, lengths = max(table["demonstrations"]), distinct(table, "k")

    def at(length: int, shown: int) -> str:
        return f"{cell(table, 'accuracy', k=length, demonstrations=shown):.1%}"

    return Section(
        "The Bayes reader on GINC",
        "Xie et al. (2022) argue that a Bayesian reader grows more accurate with both the number "
        "of examples and their length k.",
        f"Examples of only {lengths[0]} tokens take the accuracy from {at(lengths[0], 0)} to "
        f"{at(lengths[0], most)}. With {lengths[1]} tokens, the query alone gives "
        f"{at(lengths[1], 0)}.",
        "GINC mixes five hidden Markov models. A prompt shows examples of k tokens from one of "
        "them, and the label is the query's most likely last token. The reader starts afresh at "
        "each example. It infers the concept, but is not told the start property that the label "
        f"also uses, so it can stay below 100%. Each k has {result.settings['num']:,} prompts.",
        [result.chart("How often the reader's most likely token is the label.")],
        [
            ["Accuracy", *(f"k = {length}" for length in lengths)],
            *([f"m = {shown}", *(at(k, shown) for k in lengths)] for shown in (0, 1, 4, most)),
        ],
    )
