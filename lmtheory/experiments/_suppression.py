"""Fine-tuning a task away, and prompting it back (Kotha et al., 2024)."""

from collections.abc import Sequence

import numpy as np
from jax import random

from .. import nn
from .._arguments.limits import counts
from .._drawing.style import Axes
from .._evaluation.strategies import kl_curves
from .._fitting.fit import fit
from .._language.language import Language
from .._tasks.ngram import NGramTasks
from .._text.columns import Columns, combine, distinct, rows_where
from ._report import Experiment, Result, Section, averaged, figure, lines
from ._training import DEFAULTS, trained

_MODEL, _READER = "transformer", "reader with the fitted prior"


def suppressed_task(
    *,
    steps: int = 800,
    tuning: Sequence[int] = (30, 100, 300),
    length: int = 64,
    num: int = 256,
    seed: int = 0,
) -> Columns:
    """Does fine-tuning remove a task from a model, or only lower its prior?

    A transformer learns four loaded dice, and is then fine-tuned on the last three. `lt.fit` finds
    the prior that best explains it, and both are then shown throws of the first die.

    Args:
        steps: The steps of pretraining.
        tuning: The lengths of fine-tuning, in steps. The pretrained model is given as 0 too.
        length: The throws in a text.
        num: The texts for the fit, and for the curves.
        seed: Fixes everything that is random.

    Returns:
        The `kl` from the first die's law for each `tuning`, `predictor` and `position`. Each row
        also has that die's fitted `prior`, and the KL that the fit leaves, as `unexplained`.
    """
    keys, tables = random.split(random.key(seed), 4), {}
    dice = Language(NGramTasks(0.15 + 0.4 * np.eye(4), order=0))
    lengths, others = counts(tuning, "tuning", 1), dice.with_prior([0, 1 / 3, 1 / 3, 1 / 3])
    texts, shown = dice.sample(keys[0], num, length), dice.sample(keys[1], num, length, tasks=0)
    model = base = trained(dice, length, steps, keys[2])
    for more in 0, *lengths:
        if more:
            run = nn.train(base, others, steps=more, key=keys[3], learning_rate=0.002, **DEFAULTS)
            model = run.model
        # A small weight shows only late in a text, so the fit has to go on for small gains.
        found = fit(dice, texts, to=model, free="prior", tolerance=1e-8, progress=False)
        table = kl_curves(dice, {_MODEL: model, _READER: found.language}, shown, task=0)
        same = {"prior": found.values["prior"][0], "unexplained": found.kl}
        tables[more] = table | {name: np.full(len(table["kl"]), x) for name, x in same.items()}
    return combine("tuning", tables)


@figure(suppressed_task)
def draw(table: Columns, *, tuning: int | None = None, ax: "Axes | None" = None) -> "Axes":
    """How throws of the suppressed die bring it back, in the model and in the fitted reader.

    Args:
        table: From `lt.experiments.suppressed_task`.
        tuning: The steps of fine-tuning. By default it is the first that is not 0.
        ax: Where to draw; a new figure by default.

    Returns:
        The axes.
    """
    rows = rows_where(table, tuning=distinct(table, "tuning")[:2][-1] if tuning is None else tuning)
    axis = "position", "throws of the suppressed die"
    return lines(rows, "kl", "KL from that die's law, nats", axis, by="predictor", ax=ax)


BY_DEFAULT = False
EXPERIMENTS = [
    Experiment(
        suppressed_task,
        draw,
        full={"steps": 3000, "num": 1024},
        cost=2,
        over_seeds=averaged("tuning", "predictor", "position"),
    )
]

_BACK = 0.1


def section(result: Result) -> Section:
    def row(tuning: int) -> list[str]:
        own = [rows_where(result.table, tuning=tuning, predictor=x) for x in (_MODEL, _READER)]
        back = [x["position"][x["kl"] < _BACK] for x in own]
        throws = [str(x[0]) if len(x) else f"over {result.settings['length']}" for x in back]
        return [
            str(tuning),
            f"{own[0]['prior'][0]:.2g}",
            f"{own[0]['unexplained'][0]:.2g}",
            *throws,
        ]

    tunings = distinct(result.table, "tuning")
    rows = [row(x) for x in tunings]
    headings = [
        "Steps of fine-tuning",
        "Fitted prior",
        "KL left",
        "Throws: model",
        "Throws: reader",
    ]
    return Section(
        "Fine-tuning a task away",
        "Kotha et al. (2024) propose that fine-tuning shifts a model's prior over tasks, so that a "
        "prompt can bring a suppressed task back.",
        f"After {rows[1][0]} steps, the task's fitted prior has gone from {rows[0][1]} to "
        f"{rows[1][1]}. The model needs {rows[1][3]} throws to bring it back, where it needed "
        f"{rows[0][3]}. A reader with that prior needs {rows[1][4]}.",
        "A transformer learns four dice, each of which shows its own face 55% of the time. It is "
        "then fine-tuned on three of them. The fourth counts as back when the mean KL from its law "
        f"is below {_BACK} nats. The KL that is left says how far the model is from every Bayes "
        f"reader of these dice. {result.seeds_note}",
        [result.chart(f"After {x} steps of fine-tuning.", tuning=x) for x in tunings[1:3]],
        [headings, *rows],
    )
