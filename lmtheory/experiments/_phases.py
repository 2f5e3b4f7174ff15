"""Which algorithm a transformer follows as it trains."""

from collections.abc import Sequence

import numpy as np
from jax import random

from .. import nn, zoo
from .._arguments.limits import count, counts
from .._drawing.maps import phases
from .._drawing.style import Axes
from .._evaluation.strategies import strategy_weights
from .._statistics.seeds import across_seeds
from .._text.columns import Columns, combine, distinct, rows_where
from ._report import Experiment, Result, Section, figure, lines, runs_note, spread
from ._training import DEFAULTS


def strategy_phases(
    *,
    pools: Sequence[int] = (2, 128),
    snapshots: Sequence[int] = (0, 10, 30, 100, 300),
    length: int = 32,
    num: int = 128,
    runs: int = 1,
    seed: int = 0,
) -> Columns:
    """The strategies that a model passes through as it trains on a pool (Park et al., 2025).

    Args:
        pools: The numbers of chains, each on 4 tokens.
        snapshots: The steps at which to measure. Training stops at the last.
        length: The tokens in a text.
        num: The texts that are measured. They come from fresh chains, where the strategies differ.
        runs: The number of models for each pool.
        seed: Fixes the chains, the texts and the training.

    Returns:
        The `weight` of each `strategy` of `zoo.markov_readers`, for each `run`, `pool` and `step`,
        and the `kl` that the mixture leaves.
    """
    steps, tables = sorted(set(counts(snapshots, "snapshots"))), {}
    text_key, *keys = random.split(random.key(seed), count(runs, "runs", 1) + 1)
    most = max(counts(pools, "pools", 1))
    chains, others = (
        zoo.markov_pool(most, 4, seed=2 * seed + i, start="stationary") for i in (0, 1)
    )
    tokens = others.sample(text_key, num, length).tokens
    for run, key in enumerate(keys):
        model, by_pool = nn.Transformer(4, length, width=32, depth=2, heads=4, key=key), {}
        for pool in pools:
            # A prior with zeros, so that every pool runs the same compiled programs.
            language = chains.with_prior((np.arange(most) < pool) / pool)
            options = DEFAULTS | {
                "steps": steps[-1],
                "snapshots": steps,
                "key": random.fold_in(key, 1),
            }
            readers, by_step = zoo.markov_readers(language), {}
            for step, snapshot in nn.train(model, language, **options).snapshots.items():
                fit = strategy_weights(snapshot, readers, tokens)
                weights = np.array(list(fit.weights.values()))
                by_step[step] = {"strategy": np.array(list(readers)), "weight": weights}
                by_step[step]["kl"] = np.full(len(readers), fit.kl)
            by_pool[pool] = combine("step", by_step)
        tables[run] = combine("pool", by_pool)
    return combine("run", tables)


@figure(strategy_phases)
def draw(table: Columns, *, pool: int | None = None, ax: "Axes | None" = None) -> "Axes":
    """The strategies' weights over steps and pools, or for one `pool` with the runs' range.

    Args:
        table: From `lt.experiments.strategy_phases`.
        pool: The one pool to draw.
        ax: Where to draw; a new figure by default.

    Returns:
        The axes.
    """
    mean = across_seeds(table)
    if pool is None:
        ax = phases(mean, ax=ax)
        ax.set(xlabel="training step", ylabel="chains in the pool")
        return ax
    rows, label = rows_where(mean, pool=pool), f"weight, pool of {pool}"
    return lines(rows, "weight", label, ("step", "training step"), by="strategy", log_x=True, ax=ax)


EXPERIMENTS = [
    Experiment(
        strategy_phases,
        draw,
        full={
            "pools": (2, 8, 32, 128),
            "snapshots": (0, 10, 30, 100, 300, 1000),
            "num": 512,
            "runs": 3,
        },
        cost=3,
    )
]


def section(result: Result) -> Section:
    table, settings = across_seeds(result.table), result.settings
    pools, last = distinct(table, "pool"), max(table["step"])
    ends = {pool: rows_where(table, pool=pool, step=last) for pool in pools}

    def leader(pool: int) -> str:
        return ends[pool]["strategy"][np.argmax(ends[pool]["weight"])]

    def weights(pool: int) -> list[str]:
        rows = rows_where(result.table, pool=pool, step=last)
        return [spread(rows_where(rows, strategy=x)["weight"], 2) for x in ends[pool]["strategy"]]

    return Section(
        "The phases of training",
        "Park et al. (2025) find that a model passes through four strategies. It retrieves one of "
        "the pool's chains or infers a new one, from single tokens or from pairs.",
        f"With {pools[0]} chains the model ends nearest to {leader(pools[0])}, and with "
        f"{pools[-1]} to {leader(pools[-1])}.",
        f"The weights are those of the nearest mixture, on {settings['num']:,} texts from fresh "
        f"chains. The KL that it leaves says how far the four fall short. At step 0 the model "
        f"follows none of them. {runs_note(settings['runs'])} The table is for step {last:,}.",
        [
            result.chart("Each cell is divided among the strategies by their weights."),
            result.chart(f"The same for a pool of {pools[-1]}.", pool=pools[-1]),
        ],
        [
            ["Pool", *(name.capitalize() for name in ends[pools[0]]["strategy"]), "KL left"],
            *([str(x), *weights(x), f"{ends[x]['kl'][0]:.3f}"] for x in pools),
        ],
    )
