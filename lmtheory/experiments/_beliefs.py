"""Exact beliefs, read from a transformer's residual stream."""

from typing import Literal

import numpy as np
from jax import random

from .. import nn, zoo
from .._drawing.simplex import simplex
from .._drawing.style import Axes
from .._text.columns import Columns, combine, numbers_of, rows_where
from ._report import Experiment, Result, Section, figure, runs_note, spread
from ._training import trained


def belief_probe(*, length: int = 10, num: int = 2000, steps: int = 500, seed: int = 0) -> Columns:
    """Beliefs on `zoo.mess3`, read by `nn.probe` from the last residual stream.

    There is a row for each held-out position, for the model before and after training. It has the
    exact belief `exact_0` to `exact_2`, the one that was read `read_0` to `read_2`, and the
    probe's `r2` and `shuffled_r2`. `next_token_r2` is the score of a probe from the exact
    next-token law, which any good predictor holds whether or not it tracks beliefs.

    Args:
        length: The tokens in a text.
        num: The texts that the probe is fitted and tested on.
        steps: The training steps of the model.
        seed: Fixes everything that is random.

    Returns:
        A table, which `lt.plot.belief_probe` draws.
    """
    language = zoo.mess3()
    model_key, text_key = random.split(random.key(seed))
    tokens = language.sample(text_key, num, length).tokens
    beliefs, tables = language.beliefs(tokens), {}
    control = nn.probe(np.exp(language.next_log_probs(tokens)), beliefs, seed=seed)
    for name, taken in ("untrained", 0), ("trained", steps):
        model = trained(language, length, taken, model_key)
        fit = nn.probe(model.activations(tokens)[:, -1], beliefs, seed=seed)
        columns = {f"exact_{i}": fit.actual[:, i] for i in range(3)}
        columns |= {f"read_{i}": fit.predicted[:, i] for i in range(3)}
        scores = {"r2": fit.r2, "shuffled_r2": fit.shuffled_r2, "next_token_r2": control.r2}
        tables[name] = columns | {k: np.full(len(fit.actual), x) for k, x in scores.items()}
    return combine("model", tables)


@figure(belief_probe)
def draw(
    table: Columns,
    *,
    model: Literal["trained", "untrained"] | None = "trained",
    ax: "Axes | None" = None,
) -> "Axes":
    """The beliefs read from a model, coloured by the exact ones. With None, the exact ones.

    Args:
        table: From `lt.experiments.belief_probe`.
        model: Whose beliefs to draw.
        ax: Where to draw; a new figure by default.

    Returns:
        The axes.
    """
    rows = rows_where(table, model=model or "trained", **({"run": 0} if "run" in table else {}))
    read, exact = (
        np.column_stack([numbers_of(rows, f"{source}_{state}") for state in range(3)])
        for source in ("read", "exact")
    )
    return simplex(exact if model is None else read, colors=exact, ax=ax)


EXPERIMENTS = [
    Experiment(
        belief_probe,
        draw,
        quick={"steps": 300},
        full={"num": 10_000, "steps": 4000},
        cost=1,
        over_seeds=lambda tables: combine("run", dict(enumerate(tables))),
    )
]


def section(result: Result) -> Section:
    def scores(column: str, model: str = "trained") -> np.ndarray:
        """One for each run."""
        rows = rows_where(result.table, model=model)
        return rows[column][np.unique(rows.get("run", [0]), return_index=True)[1]]

    after, before, law = scores("r2"), scores("r2", "untrained"), scores("next_token_r2")
    return Section(
        "Beliefs in the residual stream",
        "The exact beliefs of the Mess3 process form a fractal, which Shai et al. (2024) expect to "
        "be an affine function of a trained transformer's activations.",
        f"An affine map reads {after.mean():.1%} of the beliefs' variance off the trained model, "
        f"but {before.mean():.1%} off an untrained one and "
        f"{law.mean():.1%} off the exact next-token law, which are the baselines.",
        f"The model takes {result.settings['steps']:,} steps. The map reads its last residual "
        f"stream, and is scored on held-out prefixes of {result.settings['num']:,} sequences. "
        "Each point is a position, coloured by its exact belief. The next-token law of Mess3 "
        "determines the belief, so any good predictor must carry it in some form. "
        f"{runs_note(result.runs)} The figures show the first.",
        [
            result.chart("The exact beliefs.", model=None),
            result.chart("Read from the trained model.", model="trained"),
            result.chart("Read from the model before training.", model="untrained"),
        ],
        figures={
            "Share of the variance explained, trained": spread(after, 4),
            "Untrained": spread(before, 4),
            "From the exact next-token law": spread(law, 4),
            "Trained, with the beliefs shuffled": spread(scores("shuffled_r2"), 4),
        },
    )
