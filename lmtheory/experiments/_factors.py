"""Whether a transformer keeps the beliefs of a product's factors, or the joint belief."""

import numpy as np
from jax import random

from .. import nn, zoo
from .._drawing.style import Axes
from .._language.language import Language
from .._tasks.product import ProductTasks
from .._text.columns import Columns
from ._report import Experiment, Result, Section, averaged, figure, lines

_LENGTH, _WIDTH = 8, 64


def factors_or_joint(*, steps: int = 3000, num: int = 2000, seed: int = 0) -> Columns:
    """What a probe reads from a model of two Mess3 factors and a Tom quantum one, over training.

    `factors` is the probe's R^2 for the three factors' beliefs, which have 6 dimensions in all.
    The joint belief has 26, and much of it is an affine function of the factors' beliefs.
    `interactions` is the R^2 for the rest of it, which only a model of the joint belief needs.

    Args:
        steps: The training steps of the model.
        num: The texts that each probe is fitted and tested on.
        seed: Fixes everything that is random.

    Returns:
        A table, which `lt.plot.factors_or_joint` draws.
    """
    model_key, data_key, text_key = random.split(random.key(seed), 3)
    mess3 = zoo.mess3(0.15, 0.6).tasks
    language = Language(ProductTasks(mess3, mess3, zoo.tom_quantum().tasks))
    tokens = language.sample(text_key, num, _LENGTH).tokens
    own = np.concatenate([language.beliefs(tokens, factor=i)[:, :, 0] for i in range(3)], axis=2)
    joint = np.asarray(language.beliefs(tokens))[:, :, 0]
    affine = nn.probe(own, joint, tokens=tokens, seed=seed)
    targets = {"factors": own, "interactions": joint - own @ affine.weights - affine.bias}
    model = nn.Transformer(
        language.vocab_size, _LENGTH, width=_WIDTH, depth=2, heads=4, key=model_key
    )
    options = {"records": 1, "snapshots": 10, "progress": False}
    run = nn.train(model, language, steps=steps, key=data_key, targets="exact", **options)
    models = {0: model, **run.snapshots}
    streams = [np.asarray(x.activations(tokens))[:, -1] for x in models.values()]
    return {"step": np.array(list(models))} | {
        name: np.array([nn.probe(x, y, tokens=tokens, seed=seed).r2 for x in streams])
        for name, y in targets.items()
    }


@figure(factors_or_joint)
def draw(table: Columns, *, ax: "Axes | None" = None) -> "Axes":
    """Both probes' scores over training.

    Args:
        table: From `lt.experiments.factors_or_joint`.
        ax: Where to draw; a new figure by default.

    Returns:
        The axes.
    """
    label, axis = "variance explained", ("step", "training step")
    return lines(table, ["factors", "interactions"], label, axis, log_x=True, ax=ax)


BY_DEFAULT = False
EXPERIMENTS = [
    Experiment(
        factors_or_joint,
        draw,
        full={"steps": 10_000, "num": 8000},
        cost=3,
        over_seeds=averaged("step"),
    )
]


def section(result: Result) -> Section:
    own, rest = result.table["factors"], result.table["interactions"]
    return Section(
        "The factors, or the joint belief",
        "If the hidden state is a product of independent factors, a model needs only their "
        "separate beliefs, which have far fewer dimensions than the joint one.",
        f"A probe reads {own[-1]:.0%} of the factors' beliefs off the trained model, and "
        f"{rest[-1]:.0%} of what the joint belief adds. Before training it reads {own[0]:.0%} and "
        f"{rest[0]:.0%}.",
        "Two Mess3 factors and one of Tom quantum write 36 tokens. Their own beliefs have 6 "
        f"dimensions, and the joint belief has 26. A residual stream of {_WIDTH} has room for "
        "either. The interactions are the joint belief, less its best affine fit from the factors' "
        f"beliefs. {result.seeds_note}",
        [result.chart("What an affine map reads from the last residual stream.")],
    )
