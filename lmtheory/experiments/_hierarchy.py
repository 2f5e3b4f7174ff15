"""A transformer learns a hierarchy level by level (Cagnetta and Wyart, 2024)."""

import numpy as np
from jax import random

from .. import nn, zoo
from .._arguments.limits import count
from .._drawing.style import Axes
from .._predictors.predictor import Predictor, predictions
from .._statistics.intervals import with_intervals
from .._text.columns import Columns, combine, rows_where
from ._report import Experiment, Result, Section, averaged, figure, lines

_MODEL = "transformer"


def hierarchy_levels(
    *,
    symbols: int = 16,
    rules: int = 4,
    levels: int = 3,
    steps: int = 4000,
    num: int = 4000,
    seed: int = 0,
) -> Columns:
    """The loss on the last token of a random hierarchy, over training, beside exact readers.

    The reader of l levels knows the lowest l levels of the grammar, and sees the 2^l tokens under
    the last symbol above them. That of all the levels has the least loss that any model can have.

    Args:
        symbols: The symbols at each level.
        rules: The rules of each symbol, each with two children.
        levels: The levels of rules.
        steps: The training steps, with 64 sentences in each.
        num: The sentences that each point is a mean over.
        seed: Fixes everything that is random.

    Returns:
        A table, which `lt.plot.hierarchy_levels` draws.
    """
    model_key, data_key, text_key = random.split(random.key(seed), 3)
    each = [
        zoo.random_hierarchy(symbols, rules, 2, n + 1, seed=seed)
        for n in range(count(levels, "levels", 1))
    ]
    tokens = np.asarray(each[-1].sample(text_key, num, 2**levels).tokens)
    log_law = np.asarray(each[-1].next_log_probs(tokens[:, :-1]))[:, -1]

    def loss(predictor: Predictor, seen: int) -> Columns:
        """Its mean over the last token is exact, so only the tokens before it are sampled."""
        log_q = np.asarray(predictions(predictor, tokens[:, -seen:-1], symbols + 1))[:, -1]
        losses = -np.sum(np.exp(log_law) * np.where(log_law > -np.inf, log_q, 0), axis=1)
        return with_intervals("loss", losses[None])

    model = nn.Transformer(symbols + 1, 2**levels, width=64, depth=levels, heads=4, key=model_key)
    options = {"records": 1, "snapshots": 20, "progress": False}
    run = nn.train(model, each[-1], steps=steps, key=data_key, targets="exact", **options)
    tables = {_MODEL: {step: loss(x, 2**levels) for step, x in run.snapshots.items()}}
    for n, language in enumerate(each, 1):
        name = f"reader of {n} level{'s' * (n > 1)}"
        tables[name] = dict.fromkeys(run.snapshots, loss(language, 2**n))
    return combine("predictor", {name: combine("step", x) for name, x in tables.items()})


@figure(hierarchy_levels)
def draw(table: Columns, *, ax: "Axes | None" = None) -> "Axes":
    """The model's loss over training, and a flat line for each exact reader.

    Args:
        table: From `lt.experiments.hierarchy_levels`.
        ax: Where to draw; a new figure by default.

    Returns:
        The axes.
    """
    label, axis = "loss on the last token, nats", ("step", "training step")
    return lines(table, "loss", label, axis, by="predictor", log_x=True, ax=ax)


BY_DEFAULT = False
EXPERIMENTS = [
    Experiment(
        hierarchy_levels,
        draw,
        full={"steps": 12_000},
        cost=3,
        over_seeds=averaged("predictor", "step"),
    )
]


def section(result: Result) -> Section:
    model = rows_where(result.table, predictor=_MODEL)
    *partial, whole = (x for x in dict.fromkeys(result.table["predictor"].tolist()) if x != _MODEL)
    losses = {x: rows_where(result.table, predictor=x)["loss"][0] for x in (*partial, whole)}

    def passed(name: str) -> str:
        steps = model["step"][model["loss"] < losses[name]]
        return (
            f"passes the {name} by step {steps[0]:,}" if len(steps) else f"never passes the {name}"
        )

    ending = (
        f"ends at {model['loss'][-1]:.3f} nats, where the least possible is {losses[whole]:.3f}"
    )
    return Section(
        "A hierarchy, level by level",
        "Cagnetta and Wyart (2024) expect a model of a random hierarchy to learn its lowest level "
        "first, and then one more at a time, so that its loss falls in stages.",
        f"The transformer {', '.join(map(passed, partial))}{', and ' * bool(partial)}{ending}.",
        f"Each of {result.settings['symbols']} symbols has {result.settings['rules']} rules of two "
        f"children, at each of {result.settings['levels']} levels. The model is trained on exact "
        "targets. Each flat line is the Bayes reader of the lowest levels alone, which sees only "
        f"the tokens that those levels join to the last one. {result.seeds_note}",
        [result.chart("The loss on a sentence's last token.")],
        figures={f"The loss of the {name}": f"{x:.3f}" for name, x in losses.items()},
    )
