"""Which heads of a trained transformer count pairs."""

from typing import Literal

import numpy as np
from jax import random

from .. import nn
from .._arguments.limits import count
from .._drawing.maps import patching
from .._drawing.style import Axes
from .._language.language import Language
from .._predictors.predictor import kl
from .._tasks.dirichlet import DirichletTasks
from .._text.columns import Columns, combine, distinct, numbers_of, rows_where
from ._report import Experiment, Result, Section, figure, runs_note, spread
from ._training import DEFAULTS


def induction_circuit(
    *, length: int = 32, num: int = 256, steps: int = 400, runs: int = 1, seed: int = 0
) -> Columns:
    """Find the heads with which an attention-only model counts pairs, and remove each in turn.

    The model has two blocks of two heads, and reads a new chain on 4 tokens in every text.

    Args:
        length: The tokens in a text.
        num: The texts that are measured.
        steps: The training steps.
        runs: The number of models.
        seed: Fixes the texts and the training.

    Returns:
        A row for each `run`, `block` and `head`, with its `head_scores`, the model's mean `kl` from
        the Bayes reader, and `ablated_kl`, the same with this head's output set to zero.
    """
    language, tables = Language(DirichletTasks(4, 1, 1.0)), {}
    text_key, *keys = random.split(random.key(seed), count(runs, "runs", 1) + 1)
    tokens, (blocks, heads) = language.sample(text_key, num, length).tokens, np.indices((2, 2))
    for run, key in enumerate(keys):
        model = nn.Transformer(4, length, width=32, depth=2, heads=2, hidden=0, key=key)
        model = nn.train(model, language, steps=steps, key=random.fold_in(key, 1), **DEFAULTS).model
        ablations = [nn.ablated(model, block, head) for block, head in np.ndindex(2, 2)]
        whole, *ablated = (float(kl(language, x, tokens).mean()) for x in (model, *ablations))
        columns = {"block": blocks, "head": heads, **nn.head_scores(model, tokens)._asdict()}
        columns |= {"kl": np.full(4, whole), "ablated_kl": ablated}
        tables[run] = {name: np.ravel(column) for name, column in columns.items()}
    return combine("run", tables)


@figure(induction_circuit)
def draw(
    table: Columns,
    y: Literal["previous", "duplicate", "induction", "ablated_kl"] = "ablated_kl",
    *,
    run: int = 0,
    ax: "Axes | None" = None,
) -> "Axes":
    """A score of each head of one run, or the KL from the Bayes reader without that head.

    Args:
        table: From `lt.experiments.induction_circuit`.
        y: Which measure to draw.
        run: Which training run to draw.
        ax: Where to draw; a new figure by default.

    Returns:
        The axes.
    """
    rows = rows_where(table, run=run)
    values = numbers_of(rows, y).reshape(len(distinct(rows, "block")), -1)
    label = "KL without the head (nats)" if y == "ablated_kl" else f"{y} score"
    return patching(values, label=label, ax=ax)


EXPERIMENTS = [
    Experiment(induction_circuit, draw, full={"num": 2048, "steps": 2000, "runs": 4}, cost=2)
]


def section(result: Result) -> Section:
    table, settings = result.table, result.settings

    def best(run: int, block: int, score: str) -> list[float]:
        rows = rows_where(table, run=run, block=block)
        return [rows[name][np.argmax(rows[score])] for name in (score, "kl", "ablated_kl")]

    runs = distinct(table, "run")
    previous, intact, without = np.transpose([best(run, 0, "previous") for run in runs])
    induction, _, without_other = np.transpose([best(run, 1, "induction") for run in runs])
    return Section(
        "The induction circuit, found and broken",
        "To count pairs, a head of the first block should copy each token to the next position, "
        "and a head of the second should attend to what followed the present token (Edelman et "
        "al., 2024).",
        f"One head gives {previous.mean():.0%} of its attention to the previous token. Without it, "
        f"the KL from the Bayes reader goes from {intact.mean():.3f} to {without.mean():.3f} nats.",
        "The model is attention-only, with two blocks of two heads, and takes "
        f"{settings['steps']:,} steps on a new chain of 4 tokens in every text. Uniform attention "
        f"would have an induction score of about 1/4. {runs_note(len(runs))} The figures show the "
        "first.",
        [
            result.chart("Attention to the previous token.", y="previous"),
            result.chart("Attention to what followed the present token.", y="induction"),
            result.chart("The KL from the Bayes reader, with one head's output set to zero."),
        ],
        figures={
            "The best previous-token score of block 0": spread(previous),
            "The best induction score of block 1": spread(induction),
            "KL of the whole model": spread(intact),
            "KL without that previous-token head": spread(without),
            "KL without that induction head": spread(without_other),
        },
    )
