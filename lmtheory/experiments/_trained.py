"""A trained transformer beside the Bayes reader, on few-shot prompts and chains of thought."""

from collections.abc import Sequence
from typing import Literal

import numpy as np
from jax import random

from .. import zoo
from .._arguments.limits import choice, counts
from .._drawing.style import Axes
from .._evaluation.curves import few_shot_curves
from .._evaluation.fewshot import sample_prompts
from .._predictors.generate import generate
from .._statistics.intervals import with_intervals
from .._text.columns import Columns, cell, combine, rows_where
from .._text.tokens import stack
from ._report import ERROR, Experiment, Result, Section, accuracy_at, averaged, figure, lines
from ._steps import composed_paths
from ._training import trained


def trained_few_shot(
    *,
    demonstrations: Sequence[int] = (0, 1, 2, 3, 4),
    num: int = 1000,
    steps: int = 500,
    seed: int = 0,
) -> Columns:
    """`few_shot_curves` on `zoo.einstein`, for its Bayes reader and a transformer trained on it.

    Args:
        demonstrations: The numbers of demonstrations to try.
        num: The prompts or texts that each point is a mean over.
        steps: The training steps of each model.
        seed: Fixes everything that is random.

    Returns:
        A table, which `lt.plot.trained_few_shot` draws.
    """
    language, shown = zoo.einstein(), counts(demonstrations, "demonstrations")
    model_key, prompt_key = random.split(random.key(seed))
    prompts = sample_prompts(language, prompt_key, num, max(shown))
    model = trained(language, prompts.tokens().shape[1], steps, model_key)
    return combine(
        "predictor",
        {
            name: few_shot_curves(language, prompts, predictor, demonstrations=shown)
            for name, predictor in (("Bayes reader", None), ("transformer", model))
        },
    )


def trained_chain_of_thought(
    *,
    leaks: Sequence[float] = (0.0, 1.0),
    demonstrations: Sequence[int] = (0, 1, 2, 3),
    num: int = 1000,
    steps: int = 1000,
    seed: int = 0,
) -> Columns:
    """Accuracy on `zoo.arithmetic` prompts whose path composes different maps.

    With leak 0, pretraining has no such path. Each predictor writes the query's steps, taking its
    most likely token each time, and is right if the last is the true path's.

    Args:
        leaks: The shares of pretraining in which tasks are composed.
        demonstrations: The numbers of demonstrations to try.
        num: The prompts or texts that each point is a mean over.
        steps: The training steps of each model.
        seed: Fixes everything that is random.

    Returns:
        A table, which `lt.plot.trained_chain_of_thought` draws.
    """
    model_key, path_key, text_key = random.split(random.key(seed), 3)
    listed, truth = composed_paths(path_key, num)
    width, shown = listed.shape[1] + 2, counts(demonstrations, "demonstrations")
    text = np.asarray(zoo.arithmetic().sample(text_key, num, width * max(shown) + 1, truth)[0])
    length = text.shape[1] + width - 3

    def right_answers(queries: np.ndarray) -> np.ndarray:
        atomic = zoo.arithmetic_world().language
        pairs = np.moveaxis(np.indices((atomic.vocab_size - 1,) * 2), 0, -1)
        images = np.asarray(atomic.task_log_likelihoods(pairs)).argmax(axis=1)
        for tasks in listed[truth].T:
            queries = images[queries, tasks]
        return queries

    answers, queries = right_answers(text[:, -1]), text[:, -1:]
    prompts = stack([np.hstack([text[:, : m * width], queries]) for m in shown])
    tables = {}
    for leak in leaks:
        language = zoo.arithmetic(leak=leak)
        model = trained(language, length, steps, model_key, width=48)
        curves = {}
        for name, predictor in ("Bayes reader", language), ("transformer", model):
            written = np.asarray(generate(predictor, text_key, prompts, width - 2, temperature=0))
            curves[name] = {"demonstrations": np.array(shown)}
            curves[name] |= with_intervals("accuracy", written[..., -1] == answers)
        tables[leak] = combine("predictor", curves)
    return combine("leak", tables)


@figure(trained_few_shot)
def draw_few_shot(
    table: Columns, y: Literal["error", "kl"] = "error", *, ax: "Axes | None" = None
) -> "Axes":
    """The error of both predictors, or the KL from the Bayes reader to the transformer.

    Args:
        table: From `lt.experiments.trained_few_shot`.
        y: Which measure to draw.
        ax: Where to draw; a new figure by default.

    Returns:
        The axes.
    """
    if choice(y, "y", "error", "kl") == "error":
        return lines(table, y, ERROR, by="predictor", log_y=True, ax=ax)
    ax = lines(rows_where(table, predictor="transformer"), y, "mean KL (nats)", ax=ax)
    ax.set_ylim(bottom=0)
    return ax


@figure(trained_chain_of_thought)
def draw_chain(table: Columns, *, leak: float | None = None, ax: "Axes | None" = None) -> "Axes":
    """The accuracy of both predictors at one leak, by default the table's last.

    Args:
        table: From `lt.experiments.trained_chain_of_thought`.
        leak: Which leak to draw.
        ax: Where to draw; a new figure by default.

    Returns:
        The axes.
    """
    return accuracy_at(table, leak, "predictor", ax)


_BOTH = "Bayes reader", "transformer"
_FULL = {"num": 10_000, "steps": 4000}
BY_DEFAULT = False
EXPERIMENTS = [
    Experiment(
        trained_few_shot,
        draw_few_shot,
        quick={"steps": 300},
        full=_FULL,
        cost=1,
        over_seeds=averaged("predictor", "demonstrations"),
    ),
    Experiment(
        trained_chain_of_thought,
        draw_chain,
        full=_FULL,
        cost=3,
        over_seeds=averaged("leak", "predictor", "demonstrations"),
    ),
]


def section(few: Result, chain: Result) -> Section:
    most, longest = max(few.table["demonstrations"]), max(chain.table["demonstrations"])
    errors = [cell(few.table, "error", predictor=name, demonstrations=most) for name in _BOTH]

    def accuracy(leak: float) -> str:
        rows = rows_where(chain.table, leak=leak, demonstrations=longest)
        return " and ".join(f"{cell(rows, 'accuracy', predictor=name):.0%}" for name in _BOTH)

    return Section(
        "A trained transformer beside the Bayes reader",
        "The theorems treat a pretrained model as the Bayes reader plus a pretraining error, so it "
        "should succeed and fail where the reader does.",
        f"On chains of thought, the reader and the transformer are right {accuracy(1)} of the time "
        f"if pretraining has compositions, and {accuracy(0)} if it has none.",
        "Transformers of two blocks are trained on the reader's own laws, with "
        f"{few.settings['steps']:,} updates for the {few.settings['num']:,} few-shot prompts and "
        f"{chain.settings['steps']:,} for the {chain.settings['num']:,} chains, whose steps each "
        f"predictor writes greedily. {few.seeds_note}",
        [
            few.chart("Few-shot prompts: the largest gap from the true task's law.", y="error"),
            few.chart("Few-shot prompts: KL from the reader to the transformer.", y="kl"),
            chain.chart("Chain of thought, with compositions in pretraining.", leak=1),
            chain.chart("Chain of thought, without compositions in pretraining.", leak=0),
        ],
        figures={
            f"Mean error after {most} Einstein demonstrations, {name}": f"{error:.3f}"
            for name, error in zip(_BOTH, errors, strict=True)
        },
    )
