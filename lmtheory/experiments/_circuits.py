"""Which algorithm a trained transformer follows, and which of its heads carry it."""

from collections.abc import Sequence

import numpy as np
from jax import random

from .. import nn, zoo
from .._evaluation.predictor import kl
from .._evaluation.strategies import strategy_weights
from .._inference.language import Language
from .._numerics.limits import count, counts
from .._tasks.dirichlet import DirichletTasks
from .._text.columns import Columns, combine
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
