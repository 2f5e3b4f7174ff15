"""What a text says about its task, beside the bounds that predict it."""

from collections.abc import Sequence

import numpy as np
from jax import random

from .. import theory, zoo
from .._arguments.limits import count, counts
from .._drawing.style import Axes
from .._statistics.intervals import with_intervals
from .._text.columns import Columns, cell, combine
from ._report import Experiment, Result, Section, averaged, figure, lines
from ._training import trained


def steps_and_answers(
    *, demonstrations: Sequence[int] = (0, 1, 2, 3, 4, 6), num: int = 4000, seed: int = 0
) -> Columns:
    """The mean ambiguity over the paths of `zoo.arithmetic`, `measured` and between its two bounds.

    Every path is equally likely. Each `prompt` shows every step or the answers only, and has the
    `exponent` of `theory.ambiguity_bounds`, in which paths with equal laws count as one.

    Args:
        demonstrations: The numbers of demonstrations to try.
        num: The prompts or texts that each point is a mean over.
        seed: Fixes everything that is random.

    Returns:
        A table, which `lt.plot.steps_and_answers` draws.
    """
    shown, tables = counts(demonstrations, "demonstrations"), {}
    for name, show in ("answer only", "answer"), ("every step", "steps"):
        language = zoo.arithmetic(show, leak=1.0)  # pyright: ignore[reportArgumentType]
        bounds = theory.ambiguity_bounds(language, shown)
        width = (language.tasks.text_structure().every or 0) + 1
        texts = language.sample(random.key(seed), count(num, "num", 1), max(shown) * width).tokens
        ambiguity = np.asarray(language.posterior_trajectory(texts).ambiguity)
        tables[name] = {
            "demonstrations": np.array(shown),
            **with_intervals("measured", ambiguity[:, np.array(shown) * width].T, within=(0, 1)),
            "upper bound": bounds.upper,
            "lower bound": bounds.lower,
            "exponent": np.full(
                len(shown), theory.ambiguity_bounds(language, 1, merge=True).exponent
            ),
        }
    return combine("prompt", tables)


def loss_split(*, length: int = 32, num: int = 1000, steps: int = 300, seed: int = 0) -> Columns:
    """`theory.split_loss` for a transformer that is trained on a pool of 8 chains on 4 tokens.

    `prior_entropy` is the most that `information` can reach.

    Args:
        length: The tokens in a text.
        num: The prompts or texts that each point is a mean over.
        steps: The training steps of each model.
        seed: Fixes everything that is random.

    Returns:
        A table, which `lt.plot.loss_split` draws.
    """
    language = zoo.markov_pool(8, 4)
    model = trained(language, count(length, "length", 2) - 1, steps, random.key(seed + 1))
    table = theory.split_loss(language, length, model, num=num, seed=seed)
    return dict(table) | {"prior_entropy": np.full(length, float(language.posterior([]).entropy))}


@figure(steps_and_answers)
def draw_ambiguity(table: Columns, *, ax: "Axes | None" = None) -> "Axes":
    """The measured ambiguity and both of its bounds, with a colour for each kind of prompt.

    Args:
        table: From `lt.experiments.steps_and_answers`.
        ax: Where to draw; a new figure by default.

    Returns:
        The axes.
    """
    names = "measured", "upper bound", "lower bound"
    return lines(table, names, "mean ambiguity of the path", by="prompt", log_y=True, ax=ax)


@figure(loss_split)
def draw_loss(table: Columns, *, ax: "Axes | None" = None) -> "Axes":
    """The loss that no reader can avoid, the entropy that it equals, and the model's own.

    Args:
        table: From `lt.experiments.loss_split`.
        ax: Where to draw; a new figure by default.

    Returns:
        The axes.
    """
    names = "information", "entropy_drop", "own"
    return lines(table, names, "excess loss so far (nats)", x=("tokens", "tokens N"), ax=ax)


BY_DEFAULT = False
EXPERIMENTS = [
    Experiment(
        steps_and_answers,
        draw_ambiguity,
        full={"demonstrations": (0, 1, 2, 3, 4, 6, 8), "num": 40_000},
    ),
    Experiment(
        loss_split,
        draw_loss,
        full={"length": 64, "num": 10_000, "steps": 3000},
        cost=1,
        over_seeds=averaged("tokens"),
    ),
]


def section(ambiguity: Result, loss: Result) -> Section:
    most, last = max(ambiguity.table["demonstrations"]), {x: y[-1] for x, y in loss.table.items()}

    def at(column: str, prompt: str) -> str:
        return f"{cell(ambiguity.table, column, prompt=prompt, demonstrations=most):.2g}"

    return Section(
        "What a text says about its task",
        "Hiding the steps of a demonstration can only raise the ambiguity, and the Bayes reader's "
        "excess loss on a text equals what the text tells it about the task.",
        f"After {most} demonstrations, the ambiguity is {at('measured', 'every step')} with every "
        f"step shown, and {at('measured', 'answer only')} with the answers only.",
        "The first figure composes three maps modulo 7, with every path equally likely. The second "
        f"has 8 chains on 4 tokens, and a model trained for {loss.settings['steps']:,} steps. "
        f"{loss.seeds_note}",
        [
            ambiguity.chart("The ambiguity of sampled prompts, and bounds that need no sample."),
            loss.chart("The loss beyond that of a reader who is told the task."),
        ],
        figures={
            "Predicted ambiguity with every step, at most": at("upper bound", "every step"),
            "Predicted ambiguity with answers only, at least": at("lower bound", "answer only"),
            "Nats that there are to learn about the task": f"{last['prior_entropy']:.2f}",
            "Nats that any reader loses over the text": f"{last['information']:.2f}",
            "Nats that the transformer loses beyond that": f"{last['own']:.2f}",
        },
    )
