"""Small transformers, trained and then held against the exact answer."""

from collections.abc import Sequence

import jax.numpy as jnp
import numpy as np
from jax import random
from jaxtyping import Int

from .. import nn, theory, zoo
from .._evaluation.counts import CountPredictor
from .._evaluation.curves import few_shot_curves
from .._evaluation.dirichlet import DirichletPredictor
from .._evaluation.fewshot import most_likely, sample_prompts
from .._evaluation.histories import exact_error
from .._evaluation.intervals import with_intervals
from .._evaluation.predictor import Predictor, kl
from .._inference.language import Language
from .._numerics.limits import count, counts
from .._tasks.table import TableTasks
from .._text.columns import Columns, combine
from .._text.tokens import pad_to
from ._chain_of_thought import composed_paths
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


def trained_few_shot(
    *,
    demonstrations: Sequence[int] = (0, 1, 2, 3, 4),
    num: int = 1000,
    steps: int = 500,
    seed: int = 0,
) -> Columns:
    """`few_shot_curves` on `zoo.einstein`, for its Bayes reader and a transformer trained on it.

    Args:
        demonstrations: The numbers of demonstrations to try.
        num: The prompts or texts that each point is a mean over.
        steps: The training steps of each model.
        seed: Fixes everything that is random.

    Returns:
        A table, which `lt.plot.trained_few_shot` draws.
    """
    language, shown = zoo.einstein(), counts(demonstrations, "demonstrations")
    model_key, prompt_key = random.split(random.key(seed))
    prompts = sample_prompts(language, prompt_key, num, max(shown))
    model = trained(language, prompts.tokens().shape[1], steps, model_key)
    return combine(
        "predictor",
        {
            name: few_shot_curves(language, prompts, predictor, demonstrations=shown)
            for name, predictor in (("Bayes reader", None), ("transformer", model))
        },
    )


def trained_chain_of_thought(
    *,
    leaks: Sequence[float] = (0.0, 1.0),
    demonstrations: Sequence[int] = (0, 1, 2, 3),
    num: int = 1000,
    steps: int = 1000,
    seed: int = 0,
) -> Columns:
    """Accuracy on `zoo.arithmetic` prompts whose path composes different maps.

    With leak 0, pretraining has no such path. Each predictor writes the query's steps, taking its
    most likely token each time, and is right if the last is the true path's.

    Args:
        leaks: The shares of pretraining in which tasks are composed.
        demonstrations: The numbers of demonstrations to try.
        num: The prompts or texts that each point is a mean over.
        steps: The training steps of each model.
        seed: Fixes everything that is random.

    Returns:
        A table, which `lt.plot.trained_chain_of_thought` draws.
    """
    model_key, path_key, text_key = random.split(random.key(seed), 3)
    listed, truth = composed_paths(path_key, num)
    width, shown = listed.shape[1] + 2, counts(demonstrations, "demonstrations")
    text = np.asarray(zoo.arithmetic().sample(text_key, num, width * max(shown) + 1, truth)[0])
    length = text.shape[1] + width - 3

    def right_answers(queries: np.ndarray) -> np.ndarray:
        atomic = zoo.arithmetic_world().language
        pairs = np.moveaxis(np.indices((atomic.vocab_size - 1,) * 2), 0, -1)
        images = np.asarray(atomic.task_log_likelihoods(pairs)).argmax(axis=1)
        for tasks in listed[truth].T:
            queries = images[queries, tasks]
        return queries

    answers, queries = right_answers(text[:, -1]), text[:, -1:]
    prompts = [np.hstack([text[:, : m * width], queries]) for m in shown]
    tables = {}
    for leak in leaks:
        language = zoo.arithmetic(leak=leak)
        model = trained(language, length, steps, model_key, width=48)
        curves = {}
        for name, predictor in ("Bayes reader", language), ("transformer", model):
            hits = [_last_step(predictor, x, width - 2, length) == answers for x in prompts]
            curves[name] = {"demonstrations": np.array(shown)}
            curves[name] |= with_intervals("accuracy", np.array(hits))
        tables[leak] = combine("predictor", curves)
    return combine("leak", tables)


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


def loss_split(*, length: int = 32, num: int = 1000, steps: int = 300, seed: int = 0) -> Columns:
    """`theory.split_loss` for a transformer that is trained on a pool of 8 chains on 4 tokens.

    `prior_entropy` is the most that `information` can reach.

    Args:
        length: The tokens in a text.
        num: The prompts or texts that each point is a mean over.
        steps: The training steps of each model.
        seed: Fixes everything that is random.

    Returns:
        A table, which `lt.plot.loss_split` draws.
    """
    language = zoo.markov_pool(8, 4)
    model = trained(language, count(length, "length", 2) - 1, steps, random.key(seed + 1))
    table = theory.split_loss(language, length, model, num=num, seed=seed)
    return dict(table) | {"prior_entropy": np.full(length, float(language.posterior([]).entropy))}


def _as_language(predictor: CountPredictor, length: int) -> Language:
    texts = np.moveaxis(np.indices((predictor.vocab_size,) * length), 0, -1)
    laws = np.exp(predictor.next_log_probs(texts))
    tables = [laws[(slice(None),) * k + (0,) * (length - k) + (k,)] for k in range(length + 1)]
    return Language(TableTasks([table[None] for table in tables]))


def _last_step(
    predictor: Predictor, prompts: np.ndarray, steps: int, length: int
) -> Int[np.ndarray, " num"]:
    """The last of `steps` greedy tokens. Padding to one length lets every call share a program."""
    for _ in range(steps):
        rows = np.asarray(predictor.next_log_probs(jnp.asarray(pad_to(prompts, length))))
        prompts = np.column_stack([prompts, most_likely(rows[:, -1])])
    return prompts[:, -1]
