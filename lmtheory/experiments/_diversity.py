"""Whether a model memorises its pool of chains, or learns to count."""

from collections.abc import Sequence
from typing import Literal

import numpy as np
from jax import random

from .. import zoo
from .._arguments.limits import counts
from .._drawing.style import Axes
from .._language.language import Language
from .._predictors.dirichlet import DirichletPredictor
from .._predictors.predictor import kl
from .._statistics.intervals import with_intervals
from .._text.columns import Columns, cell, combine, distinct, rows_where
from ._report import Experiment, Result, Section, averaged, figure, lines
from ._training import trained


def task_diversity(
    *,
    pools: Sequence[int] = (2, 8, 32, 128),
    vocab_size: int = 6,
    length: int = 24,
    num: int = 512,
    steps: int = 500,
    seed: int = 0,
) -> Columns:
    """KL from two ideal readers to a model trained on a pool of chains (Park et al., 2025).

    One reader has memorised the pool, and the other is `DirichletPredictor`. Both are compared with
    the model on chains that it has seen and on fresh ones.

    Args:
        pools: The numbers of chains to try.
        vocab_size: The number of tokens.
        length: The tokens in a text.
        num: The prompts or texts that each point is a mean over.
        steps: The training steps of each model.
        seed: Fixes everything that is random.

    Returns:
        A table, which `lt.plot.task_diversity` draws.
    """
    model_key, text_key = random.split(random.key(seed))
    chains = zoo.markov_pool(max(counts(pools, "pools", 1)), vocab_size, seed=2 * seed).tasks
    others = zoo.markov_pool(num, vocab_size, seed=2 * seed + 1)
    fresh = others.sample(text_key, num, length, np.arange(num)).tokens
    tables = {}
    for pool in pools:
        # A prior with zeros, so that every pool runs the same compiled programs.
        language = Language(chains, (np.arange(chains.num_tasks) < pool) / pool)
        model = trained(language, length, steps, model_key)
        texts = {"seen": language.sample(text_key, num, length).tokens, "fresh": fresh}
        readers = {"pool": language, "Dirichlet": DirichletPredictor(vocab_size, 1, 1.0)}
        parts = {}
        for name, tokens in texts.items():
            nats = [np.asarray(kl(reader, model, tokens).nats) for reader in readers.values()]
            parts[name] = {"reader": np.array(list(readers))}
            parts[name] |= with_intervals("kl", np.mean(nats, axis=-1))
        tables[pool] = combine("chains", parts)
    return combine("pool", tables)


@figure(task_diversity)
def draw(
    table: Columns, *, chains: Literal["seen", "fresh"] = "seen", ax: "Axes | None" = None
) -> "Axes":
    """The KL from each reader to the model, on the pool's chains or on fresh ones.

    Args:
        table: From `lt.experiments.task_diversity`.
        chains: Which texts to draw.
        ax: Where to draw; a new figure by default.

    Returns:
        The axes.
    """
    rows, label = rows_where(table, chains=chains), f"mean KL on {chains} chains (nats)"
    return lines(
        rows, "kl", label, x=("pool", "chains in the pool"), by="reader", log_y=True, ax=ax
    )


EXPERIMENTS = [
    Experiment(
        task_diversity,
        draw,
        quick={"pools": (2, 8, 128), "steps": 300},
        full={"pools": (2, 4, 8, 16, 32, 64, 128, 256), "num": 4096, "steps": 3000},
        cost=1,
        over_seeds=averaged("pool", "chains", "reader"),
    )
]


def section(result: Result) -> Section:
    table, settings = result.table, result.settings
    pools = distinct(table, "pool")

    def nats(pool: int, chains: str) -> list[float]:
        rows = rows_where(table, pool=pool, chains=chains)
        return [cell(rows, "kl", reader=name) for name in ("pool", "Dirichlet")]

    def pair(pool: int) -> str:
        return "{:.2g} and {:.2g}".format(*nats(pool, "seen"))

    def counting(chains: str) -> str:
        nearer = [str(x) for x in pools if nats(x, chains)[1] < nats(x, chains)[0]]
        if len(nearer) < 2:
            return f"a pool of {nearer[0]}" if nearer else "no pool"
        return f"pools of {', '.join(nearer[:-1])} and {nearer[-1]}"

    return Section(
        "Task diversity: memorise the pool, or learn to count",
        "A model trained on a pool of Markov chains should become that pool's Bayes reader, but "
        "Park et al. (2025) find that a large pool makes it act like the Dirichlet reader, which "
        "counts transitions and knows no pool.",
        "On fresh chains, the model is nearer to counting than to the pool's reader for "
        f"{counting('fresh')}.",
        f"The chains have {settings['vocab_size']} tokens, and each point is a mean over "
        f"{settings['num']:,} texts of {settings['length']}. Every model has the same size and "
        f"{settings['steps']:,} steps, so the crossing also depends on that budget. "
        f"{result.seeds_note}",
        [
            result.chart(f"KL from each reader to the model, on {x} chains.", chains=x)
            for x in ("seen", "fresh")
        ],
        figures={
            f"KL from the pool's and the Dirichlet reader, {x} seen chains": pair(x) for x in pools
        },
    )
