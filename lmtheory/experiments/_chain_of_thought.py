"""What showing the steps buys, and what separating the paths buys."""

from collections.abc import Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jax import random
from jaxtyping import Float, Int, PRNGKeyArray

from .. import paths, zoo
from .._evaluation.fewshot import best_answers, most_likely
from .._evaluation.intervals import with_intervals
from .._inference.language import Language
from .._numerics.limits import count, counts
from .._numerics.logspace import log_matmul
from .._tasks.delimited import Delimited
from .._tasks.ngram import NGramTasks
from .._text.columns import Columns, combine

_TASKS, _STEPS, _OWN = 5, 4, 0.6
"""In the toy language, each task emits its own token with probability `_OWN`."""


def arithmetic_accuracy(
    *,
    leaks: Sequence[float] = (0.0, 0.01, 1.0),
    demonstrations: Sequence[int] = (0, 1, 2, 4, 8),
    num: int = 4000,
    seed: int = 0,
) -> Columns:
    """How often the Bayes reader of `zoo.arithmetic` gives the true path's final answer.

    The true path is uniform over the non-stationary ones. The same prompts are read with no
    demonstration, with the answers only, and with every step; the query's steps are summed out.

    Args:
        leaks: The shares of pretraining in which tasks are composed.
        demonstrations: The numbers of demonstrations to try.
        num: The prompts or texts that each point is a mean over.
        seed: Fixes everything that is random.

    Returns:
        A table, which `lt.plot.arithmetic_accuracy` draws.
    """
    demonstrations = counts(demonstrations, "demonstrations")
    by_steps, by_answer = zoo.arithmetic("steps"), zoo.arithmetic("answer")
    path_key, text_key = random.split(random.key(seed))
    listed, truth = composed_paths(path_key, num)
    width, most = listed.shape[1] + 2, max(demonstrations)
    text = np.asarray(by_steps.sample(text_key, num, (most + 1) * width, truth).tokens)
    text = text.reshape(num, most + 1, width)
    queries, examples = text[:, 0, :1], text[:, 1:]

    # log q(answer | query, path), as the likelihood of each `query answer` over that of the query.
    inputs, size = np.arange(by_answer.vocab_size - 1), by_answer.vocab_size - 1
    pairs = np.stack(np.meshgrid(inputs, inputs, indexing="ij"), axis=-1)
    log_laws = np.asarray(by_answer.task_log_likelihoods(pairs)).swapaxes(1, 2) + np.log(size)
    log_laws = log_laws[queries[:, 0]].astype(by_answer.log_prior.dtype)
    answers = best_answers(log_laws[np.arange(num), truth])

    def evidence(language: Language, examples: np.ndarray) -> np.ndarray:
        each = np.asarray(language.task_log_likelihoods(examples))
        totals = np.cumsum(np.pad(each, ((0, 0), (1, 0), (0, 0))), axis=1)
        return totals[:, list(demonstrations)].swapaxes(0, 1)

    shown = {
        "answer only": evidence(by_answer, examples[..., [0, -2, -1]]),
        "every step": evidence(by_steps, examples),
    }
    shown = {"zero-shot": np.zeros_like(shown["every step"]), **shown}
    guess = jax.jit(lambda log_joint, log_laws: most_likely(log_matmul(log_joint, log_laws)))
    tables = {}
    for leak in leaks:
        log_prior = np.asarray(zoo.arithmetic_world(leak=leak).prior.log_prob(listed))
        curves = {}
        for name, points in shown.items():
            hits = np.array([guess(point + log_prior, log_laws) == answers for point in points])
            curves[name] = {"demonstrations": np.array(demonstrations)} | with_intervals(
                "accuracy", hits
            )
        tables[leak] = combine("prompt", curves)
    return combine("leak", tables)


def separated_paths(
    *,
    distances: Sequence[int] = (1, 2, 3, 4),
    demonstrations: Sequence[int] = (0, 20, 40, 60, 80, 100),
    num: int = 400,
    seed: int = 0,
) -> Columns:
    """The mean log-ambiguity under codebooks whose paths are K apart.

    A rival pays for each step at which it differs, so the slope should be proportional to K.

    Args:
        distances: The values of K to try.
        demonstrations: The numbers of demonstrations to try.
        num: The prompts or texts that each point is a mean over.
        seed: Fixes everything that is random.

    Returns:
        A table, which `lt.plot.separated_paths` draws.
    """
    tables = _noisy_step_tables(random.key(seed), num, demonstrations)
    results = {}
    for distance in distances:
        prior = paths.separated_codebook(_TASKS, _STEPS, distance)
        values = np.asarray(prior.posterior(tables).log_ambiguity)
        results[distance] = {"demonstrations": np.array(demonstrations)} | with_intervals(
            "log_ambiguity", values
        )
    return combine("K", results)


def hamming_shells(
    *, demonstrations: Sequence[int] = (0, 1, 2, 4, 8, 16), num: int = 2000, seed: int = 0
) -> Columns:
    """The mean mass at each Hamming distance from the true path, under a uniform prior.

    Args:
        demonstrations: The numbers of demonstrations to try.
        num: The prompts or texts that each point is a mean over.
        seed: Fixes everything that is random.

    Returns:
        A table, which `lt.plot.hamming_shells` draws.
    """
    tables = _noisy_step_tables(random.key(seed), num, demonstrations)
    prior = paths.Product(np.full((_STEPS, _TASKS), 1 / _TASKS))
    masses = np.exp(prior.posterior(tables).log_shells([0] * _STEPS))
    return combine(
        "distance",
        {
            distance: {"demonstrations": np.array(demonstrations)}
            | with_intervals("mass", masses[..., distance], within=(0, 1))
            for distance in range(_STEPS + 1)
        },
    )


def composed_paths(
    key: PRNGKeyArray, num: int
) -> tuple[Int[np.ndarray, "path steps"], Int[np.ndarray, " num"]]:
    """The paths of `zoo.arithmetic`, and uniform draws of those that mix different maps."""
    listed = paths.feasible(zoo.arithmetic_world().prior)
    composed = np.flatnonzero(np.ptp(listed, axis=1) > 0)
    drawn = random.randint(key, (count(num, "num", 1),), 0, len(composed), jnp.int32)
    return listed, composed[drawn]


def _noisy_step_tables(
    key: PRNGKeyArray, num: int, demonstrations: Sequence[int]
) -> Float[np.ndarray, "point num steps task"]:
    """Step tables of the toy language, from demonstrations of the path (0, 0, 0, 0).

    The tasks are symmetric and the codebooks linear, so any other true path would do the same.
    """
    rows = np.where(np.eye(_TASKS), _OWN, (1 - _OWN) / (_TASKS - 1))
    atomic = Language(Delimited(NGramTasks(rows, order=0), every=_STEPS))
    language = paths.World(atomic, paths.Codebook([[0] * _STEPS])).as_language(query_length=0)
    most, num = max(counts(demonstrations, "demonstrations")), count(num, "num", 1)
    examples = language.sample(key, num * most, _STEPS + 1).tokens
    each = np.asarray(paths.step_log_likelihoods(language, examples)).reshape(
        most, num, _STEPS, _TASKS
    )
    return np.cumsum(np.pad(each, [(1, 0)] + [(0, 0)] * 3), axis=0)[list(demonstrations)]
