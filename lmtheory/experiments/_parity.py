"""Parity is learned with its steps, and not without them (Kim and Suzuki, 2025)."""

from collections.abc import Sequence

import numpy as np
from jax import random

from .. import nn, zoo
from .._arguments.limits import count, counts
from .._drawing.style import Axes
from .._evaluation.curves import few_shot_curves
from .._evaluation.fewshot import sample_prompts
from .._text.columns import Columns, combine, rows_where
from ._report import Experiment, Result, Section, averaged, figure, lines

_BATCH = 32
_SHOWN = {"steps": "with steps", "answer": "answers alone"}


def parity_learning(
    *,
    bits: int = 18,
    size: int = 9,
    demonstrations: Sequence[int] = (1, 2, 4, 8, 12, 16, 24),
    steps: int = 2000,
    num: int = 256,
    seed: int = 0,
) -> Columns:
    """How many examples of a parity a transformer and the Bayes reader need, with steps or not.

    The transformer is trained on fresh examples of one subset, and learns it in its weights. The
    reader starts from all subsets, and reads the examples as demonstrations. Both write greedily.

    Args:
        bits: The bits in a query.
        size: The positions in the subset.
        demonstrations: The numbers of examples to give the reader.
        steps: The training steps of each model, with 32 examples in each.
        num: The queries that each point is a mean over.
        seed: Fixes everything that is random.

    Returns:
        A table, which `lt.plot.parity_learning` draws.
    """
    model_key, data_key, prompt_key = random.split(random.key(seed), 3)
    subset = np.random.default_rng(seed).choice(bits, size, replace=False).tolist()
    shown, steps, tables = counts(demonstrations, "demonstrations"), count(steps, "steps", 1), {}
    for show in "steps", "answer":
        language, reader = (zoo.parity(bits, size, show=show, subsets=x) for x in ([subset], None))
        prompts = sample_prompts(language, prompt_key, num, max(shown), query_length=bits)
        length = prompts.demonstrations.shape[2] - 1
        model = nn.Transformer(3, length, width=32, depth=2, heads=4, key=model_key)
        options = {"batch_size": _BATCH, "records": 1, "snapshots": 8, "progress": False}
        run = nn.train(model, language, steps=steps, key=data_key, where="responses", **options)
        read = few_shot_curves(reader, prompts, demonstrations=shown, answer_by="greedy")
        learned = {
            _BATCH * step: few_shot_curves(language, prompts.first(0), x, answer_by="greedy")
            for step, x in run.snapshots.items()
        }
        both = {
            "Bayes reader": {"examples": read["demonstrations"]} | read,
            "transformer": combine("examples", learned),
        }
        table = combine("predictor", both)
        kept = "predictor", "examples", "accuracy", "accuracy_low", "accuracy_high"
        tables[_SHOWN[show]] = {name: table[name] for name in kept}
    return combine("shown", tables)


@figure(parity_learning)
def draw(table: Columns, *, ax: "Axes | None" = None) -> "Axes":
    """The accuracy of both predictors, against the examples that they have seen.

    Args:
        table: From `lt.experiments.parity_learning`.
        ax: Where to draw; a new figure by default.

    Returns:
        The axes.
    """
    axis, by = ("examples", "examples seen"), ["predictor", "shown"]
    return lines(table, "accuracy", "accuracy", axis, by=by, log_x=True, ax=ax)


BY_DEFAULT = False
EXPERIMENTS = [
    Experiment(
        parity_learning,
        draw,
        full={"steps": 6000},
        cost=4,
        over_seeds=averaged("shown", "predictor", "examples"),
    )
]


def section(result: Result) -> Section:
    def reached(predictor: str, shown: str) -> str:
        rows = rows_where(result.table, predictor=predictor, shown=shown)
        first = min(np.flatnonzero(rows["accuracy"] >= 0.95), default=-1)
        return f"{rows['accuracy'][first]:.0%} after {rows['examples'][first]:,} examples"

    def last(shown: str) -> float:
        return rows_where(result.table, predictor="transformer", shown=shown)["accuracy"][-1]

    def both(predictor: str) -> str:
        steps, answers = (reached(predictor, shown) for shown in _SHOWN.values())
        return f"{steps} with steps, and {answers} without"

    return Section(
        "Parity, with and without its steps",
        "Kim and Suzuki (2025) prove that gradient descent learns a parity from its steps, and "
        "stays at chance on the answers alone.",
        f"The transformer scores {both('transformer')}. The reader scores {both('Bayes reader')}.",
        f"The answer is the XOR of {result.settings['size']} hidden positions among "
        f"{result.settings['bits']} bits, and chance is 50%. A transformer of two blocks is "
        "trained on the responses of one subset. The reader is not told the subset, so its curve "
        f"shows how few examples are enough. {result.seeds_note}",
        [result.chart("How often the greedy answer is right.")],
        figures={
            f"The transformer's last accuracy, {shown}": f"{last(shown):.0%}"
            for shown in _SHOWN.values()
        },
    )
