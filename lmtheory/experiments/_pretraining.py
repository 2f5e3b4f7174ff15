"""How fast the error of pretraining falls with the number of documents."""

from collections.abc import Sequence
from typing import Literal

import numpy as np
from jax import random

from .. import zoo
from .._arguments.limits import choice, count, counts
from .._drawing.style import Axes
from .._language.language import Language
from .._predictors.counts import CountPredictor
from .._searches.histories import exact_error
from .._tasks.table import TableTasks
from .._text.columns import Columns, cell, combine, distinct, rows_where
from ._report import Experiment, Result, Section, figure, lines
from ._training import trained


def pretraining_error(
    *,
    documents: Sequence[int] = (256, 1024, 4096, 16384),
    repeats: int = 4,
    steps: int = 250,
    seed: int = 0,
) -> Columns:
    """The exact error over all histories against the size of the corpus.

    The language is 3 chains on 3 tokens, and a document has 4 tokens. Each repeat has its own
    corpus. The `_low` and `_high` columns are their range, as they are too few for an interval.
    `sup_exponent` and `tv_exponent` are the slopes of a line through the logs, where
    Theorem 10 of Jiao et al. (2026) has -1/4. That theorem is about the minimiser of Equation 3, so
    the transformer gets exact targets from the corpus's own law: the same loss, with less noise.

    Args:
        documents: The sizes of corpus to try.
        repeats: The corpora of each size.
        steps: The training steps of each model.
        seed: Fixes everything that is random.

    Returns:
        A table, which `lt.plot.pretraining_error` draws.
    """
    if len(set(counts(documents, "documents", 1))) < 2:
        raise ValueError("documents needs at least two different sizes, to fit an exponent.")
    language, length = zoo.markov_pool(3, 3, alpha=2.0), 3
    errors: dict[str, list] = {"count estimator": [], "transformer": []}
    for repeat in range(count(repeats, "repeats", 1)):
        key = random.fold_in(random.key(seed), repeat)
        texts = np.asarray(language.sample(key, max(documents), length + 1).tokens)
        for size in documents:
            counted = CountPredictor(texts[:size], 3)
            model = trained(
                _as_language(counted, length), length, steps, key, depth=1, batch_size=128
            )
            for name, predictor in zip(errors, (counted, model), strict=True):
                errors[name].append(exact_error(language, predictor, length)[:2])
    tables = {}
    for name, rows in errors.items():
        table = tables[name] = {"documents": np.array(documents)}
        for column, values in zip(("sup", "tv"), np.reshape(rows, (repeats, -1, 2)).T, strict=True):
            table[column] = values.mean(axis=1)
            table |= {f"{column}_low": values.min(axis=1), f"{column}_high": values.max(axis=1)}
            slope = np.polyfit(np.log(documents), np.log(table[column]), 1)[0]
            table[f"{column}_exponent"] = np.full(len(documents), slope)
    return combine("predictor", tables)


def _as_language(predictor: CountPredictor, length: int) -> Language:
    texts = np.moveaxis(np.indices((predictor.vocab_size,) * length), 0, -1)
    laws = np.exp(predictor.next_log_probs(texts))
    tables = [laws[(slice(None),) * k + (0,) * (length - k) + (k,)] for k in range(length + 1)]
    return Language(TableTasks([table[None] for table in tables]))


@figure(pretraining_error)
def draw(table: Columns, y: Literal["sup", "tv"] = "sup", *, ax: "Axes | None" = None) -> "Axes":
    """The largest error, or the mean total variation, with a line for each predictor.

    Args:
        table: From `lt.experiments.pretraining_error`.
        y: Which measure to draw.
        ax: Where to draw; a new figure by default.

    Returns:
        The axes.
    """
    label = "largest error" if choice(y, "y", "sup", "tv") == "sup" else "mean total variation"
    return lines(table, y, label, x=("documents", "documents N"), by="predictor", log_y=True, ax=ax)


EXPERIMENTS = [
    Experiment(
        pretraining_error,
        draw,
        quick={"documents": (256, 2048, 16384)},
        full={"documents": tuple(4**power for power in range(4, 10)), "repeats": 8, "steps": 1000},
        cost=1,
    )
]


def section(result: Result) -> Section:
    table, settings = result.table, result.settings
    names, sizes = distinct(table, "predictor"), distinct(table, "documents")

    def slope(name: str, column: str) -> str:
        return f"{rows_where(table, predictor=name)[f'{column}_exponent'][0]:.2f}"

    def sup(name: str) -> str:
        return f"{cell(table, 'sup', predictor=name, documents=sizes[-1]):.3f}"

    return Section(
        "Pretraining error against the number of documents",
        "By Theorem 10, the largest error of a model pretrained on N documents falls at least as "
        "fast as N to the power -1/4, while plain counting is known to reach -1/2.",
        f"A transformer's error falls as N to the power {slope(names[1], 'sup')}, and that of "
        f"counting as N to the power {slope(names[0], 'sup')}.",
        "The language is 3 chains on 3 tokens, a document has 4 tokens, and the bands span "
        f"{settings['repeats']} corpora. A transformer of one block takes {settings['steps']:,} "
        "steps on the corpus's own next-token laws, which brings it near the minimiser that the "
        "theorem is about.",
        [
            result.chart("The largest error in probability, over all histories.", y="sup"),
            result.chart("The total variation distance, averaged over histories.", y="tv"),
        ],
        [
            ["Exponent", "Largest error", "Total variation"],
            *([name, slope(name, "sup"), slope(name, "tv")] for name in names),
            ["Theorem 10", "-0.25", ""],
        ],
        figures={f"Largest error at {sizes[-1]:,} documents, {name}": sup(name) for name in names},
    )
