"""Learning in context and in the weights, over training (Reddy, 2024; Singh et al., 2023)."""

from typing import Any, Literal

from jax import random

from .. import classification, nn
from .._drawing.style import Axes
from .._text.columns import Columns, combine, rows_where
from ._report import Experiment, Result, Section, averaged, figure, lines

_MODEL, _READER = "transformer", "exact reader"
_TESTS: dict[str, Any] = {"in context": "new items", "in weights": "unshown item"}


def context_or_weights(
    *,
    items: int = 512,
    burst: int = 4,
    share: float = 0.9,
    zipf: float = 0.0,
    steps: int = 3000,
    num: int = 1024,
    seed: int = 0,
) -> Columns:
    """Does a model label a query from its context, or from what it has memorised?

    It is trained on the query's label in `lt.classification.Bursty` prompts of 8 pairs, with 32
    dimensions, 8 labels and a variance of 0.02. The test "in context" has new items, and the test
    "in weights" a query whose item is not shown.

    Args:
        items: The size of the pool.
        burst: How often a bursty prompt shows each of its items.
        share: The share of the training prompts that are bursty.
        zipf: The exponent of the items' probabilities.
        steps: The training steps, with 64 prompts in each.
        num: The prompts of each test.
        seed: Fixes everything that is random.

    Returns:
        The `accuracy` on the query for each `test`, `predictor` and `step`.
    """
    model_key, data_key, test_key = random.split(random.key(seed), 3)
    pool = classification.Pool.random(items, 32, 0.02, num_labels=8, zipf=zipf, seed=seed)
    prior = classification.Bursty(pool, burst, share=share)
    shape = {"num_labels": 8, "width": 32, "depth": 3, "heads": 1}
    model = classification.Transformer(32, 9, key=model_key, **shape)
    options = {"targets": "exact", "records": 1, "snapshots": 24, "progress": False}
    models, tables = nn.train(model, prior, steps=steps, key=data_key, **options).snapshots, {}
    for name, test in _TESTS.items():
        predictors = {_READER: prior} | {str(step): x for step, x in models.items()}
        table = classification.loss_curves(
            prior, predictors, prior.sample(test_key, num, test=test)
        )

        def accuracy(predictor: object, table: Columns = table) -> Columns:
            row = rows_where(table, predictor=str(predictor), examples=prior.pairs)
            return {column: x for column, x in row.items() if column.startswith("accuracy")}

        each = {
            _MODEL: combine("step", {step: accuracy(step) for step in models}),
            _READER: combine("step", dict.fromkeys(models, accuracy(_READER))),
        }
        tables[name] = combine("predictor", each)
    return combine("test", tables)


@figure(context_or_weights)
def draw(
    table: Columns,
    *,
    test: Literal["in context", "in weights"] = "in context",
    ax: "Axes | None" = None,
) -> "Axes":
    """The model's accuracy on one test over training, and a flat line for the exact reader.

    Args:
        table: From `lt.experiments.context_or_weights`.
        test: Which test to draw.
        ax: Where to draw; a new figure by default.

    Returns:
        The axes.
    """
    rows, axis = rows_where(table, test=test), ("step", "training step")
    ax = lines(rows, "accuracy", f"accuracy {test}", axis, by="predictor", log_x=True, ax=ax)
    ax.set_ylim(0, 1.04)
    return ax


BY_DEFAULT = False
EXPERIMENTS = [
    Experiment(
        context_or_weights,
        draw,
        full={"steps": 10_000, "num": 4096},
        cost=3,
        over_seeds=averaged("test", "predictor", "step"),
    )
]


def section(result: Result) -> Section:
    def accuracy(test: str, predictor: str) -> list[float]:
        return rows_where(result.table, test=test, predictor=predictor)["accuracy"].tolist()

    context, weights = (accuracy(test, _MODEL) for test in _TESTS)
    peak = context.index(max(context))
    step, settings = rows_where(result.table, predictor=_MODEL)["step"][peak], result.settings
    return Section(
        "Learning in context, or in the weights",
        "Singh et al. (2023) find that learning in context can fade with more training. It should, "
        "if the exact reader of the training prompts has no use for it.",
        f"On new items the model peaks at {context[peak]:.0%} at step {step:,}, and ends at "
        f"{context[-1]:.0%}, where the exact reader has {accuracy('in context', _READER)[0]:.0%}. "
        f"On an item that is not shown it ends at {weights[-1]:.0%}, and the reader has "
        f"{accuracy('in weights', _READER)[0]:.0%}.",
        f"The prompts are Reddy's (2024), from {settings['items']:,} items with 8 labels, so "
        f"chance is 12.5%. Of them, {settings['share']:.0%} show each of their items "
        f"{settings['burst']} times and repeat one in the query. The model has three blocks, and "
        f"is trained on exact targets. On new items, picking any label of the context would score "
        f"about {(1 + 7 * settings['burst'] / 8) / 8:.0%}. The two ways of learning race, and with "
        f"some seeds the model never gets past that. {result.seeds_note}",
        [
            result.chart("Learning in context: the accuracy on new items.", test="in context"),
            result.chart(
                "Learning in the weights: the accuracy on an item that is not shown.",
                test="in weights",
            ),
        ],
    )
