"""The threshold of task diversity in linear regression."""

from collections.abc import Sequence
from typing import Literal

import numpy as np
from jax import random

from .. import nn, regression
from .._arguments.limits import choice, counts
from .._drawing.style import Axes
from .._statistics.intervals import with_intervals
from .._text.columns import Columns, cell, combine, distinct, rows_where
from ._report import Experiment, Result, Section, averaged, figure, lines
from ._training import DEFAULTS

_SETTINGS = {  # The dimension and the points, the model, and the batch.
    "small": (3, 8, {"width": 32, "depth": 2, "heads": 4}, 64),
    "published": (8, 16, {"width": 128, "depth": 8, "heads": 2}, 256),
}
_OWN = {"small": ((2, 16, 128), 400), "published": (tuple(2**n for n in range(21)), 500_000)}


def regression_diversity(
    *,
    setting: str = "small",
    pools: Sequence[int] | None = None,
    steps: int | None = None,
    num: int = 1024,
    seed: int = 0,
) -> Columns:
    """Does a model trained on a pool of tasks follow the pool, or ridge? (Raventós et al., 2023)

    The noise has a deviation of 0.5. The pool's Bayes reader is the best on the training data,
    and ridge is the best on fresh tasks.

    Args:
        setting: "small" has 3 dimensions, 8 points and a model of 2 blocks, for a CPU. "published"
            has their 8 dimensions, 16 points, 8 blocks, batches of 256, 500,000 steps on sampled y
            and pools of 1 to 2^20, and needs an accelerator.
        pools: The numbers of tasks, in place of the setting's.
        steps: The training steps, in place of the setting's.
        num: The prompts that are measured.
        seed: Fixes the tasks, the prompts and the training.

    Returns:
        The mean squared `distance`, over the dimension, from each `reader` to the model, for each
        `pool`, on prompts from `tasks` that are "seen" or "fresh".
    """
    dimension, points, shape, batch = _SETTINGS[choice(setting, "setting", *_SETTINGS)]
    pools = counts(_OWN[setting][0] if pools is None else pools, "pools", 1)
    task_key, model_key, data_key, test_key = random.split(random.key(seed), 4)
    ridge, small = regression.Gaussian(dimension, 0.5), setting == "small"
    weights, fresh = (
        ridge.sample(task_key, max(pools), 0).weights,
        ridge.sample(test_key, num, points),
    )
    options = DEFAULTS | {"batch_size": batch, "targets": "exact" if small else "sampled"}
    options |= {"steps": _OWN[setting][1] if steps is None else steps, "key": data_key}
    options |= {} if small else {"learning_rate": 1e-3}
    untrained, tables = regression.Transformer(dimension, points, key=model_key, **shape), {}
    for size in pools:
        # Zeros in the prior let small pools share their compiled programs.
        listed = np.arange(len(weights) if len(weights) <= 1024 else size)
        pool = regression.Pool(np.asarray(weights)[listed], 0.5, (listed < size) / size)
        model, parts = nn.train(untrained, pool, **options).model, {}
        for name, (x, y, _) in {"seen": pool.sample(test_key, num, points), "fresh": fresh}.items():
            own, *others = (np.asarray(each.predict(x, y).mean) for each in (model, pool, ridge))
            errors = np.mean((np.array(others) - own) ** 2, axis=-1) / dimension
            parts[name] = {"reader": np.array(["pool", "ridge"])} | with_intervals(
                "distance", errors
            )
        tables[size] = combine("tasks", parts)
    return combine("pool", tables)


@figure(regression_diversity)
def draw(
    table: Columns, *, tasks: Literal["seen", "fresh"] = "fresh", ax: "Axes | None" = None
) -> "Axes":
    """The distance from each reader to the model, on the pool's tasks or on fresh ones.

    Args:
        table: From `lt.experiments.regression_diversity`.
        tasks: Which prompts to draw.
        ax: Where to draw; a new figure by default.

    Returns:
        The axes.
    """
    rows, label = rows_where(table, tasks=tasks), f"squared distance on {tasks} tasks"
    x = "pool", "tasks in the pool"
    return lines(rows, "distance", label, x, by="reader", log_y=True, ax=ax)


EXPERIMENTS = [
    Experiment(
        regression_diversity,
        draw,
        full={"pools": (2, 4, 8, 16, 32, 64, 128, 256), "steps": 2000, "num": 4096},
        cost=2,
        over_seeds=averaged("pool", "tasks", "reader"),
    )
]


def section(result: Result) -> Section:
    table, pools = result.table, distinct(result.table, "pool")

    def distances(pool: int) -> list[float]:
        rows = rows_where(table, pool=pool, tasks="fresh")
        return [cell(rows, "distance", reader=name) for name in ("pool", "ridge")]

    ridge = [str(pool) for pool in pools if distances(pool)[1] < distances(pool)[0]]
    return Section(
        "Regression: the threshold of task diversity",
        "A model trained on a pool of linear tasks should become that pool's Bayes reader, but "
        "Raventós et al. (2023) find that past a threshold it does ridge regression instead.",
        "On fresh tasks, the model is nearer to ridge than to the pool's reader for "
        + (f"these pool sizes: {', '.join(ridge)}." if ridge else "no pool."),
        "The tasks have 3 dimensions, a prompt has 8 points, and the noise has a deviation of 0.5. "
        "The model has two blocks, and is trained for each pool, on the posterior mean. The "
        "threshold grows with the model and its training: theirs lies between 2^14 and 2^15. "
        f"{result.seeds_note}",
        [
            result.chart(f"The squared distance from each reader, on {x} tasks.", tasks=x)
            for x in ("seen", "fresh")
        ],
        [
            ["Pool", "From the pool's reader", "From ridge"],
            *([str(pool), *(f"{x:.3f}" for x in distances(pool))] for pool in pools),
        ],
    )
