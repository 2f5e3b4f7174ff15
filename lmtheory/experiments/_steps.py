"""What showing the steps buys."""

from collections.abc import Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jax import random
from jaxtyping import Int, PRNGKeyArray

from .. import paths, zoo
from .._arguments.limits import count, counts
from .._drawing.style import Axes
from .._evaluation.fewshot import best_answers, most_likely
from .._language.language import Language
from .._numerics.logspace import log_matmul
from .._statistics.intervals import with_intervals
from .._text.columns import Columns, cell, combine, distinct
from ._report import Experiment, Result, Section, accuracy_at, figure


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


def composed_paths(
    key: PRNGKeyArray, num: int
) -> tuple[Int[np.ndarray, "path steps"], Int[np.ndarray, " num"]]:
    """The paths of `zoo.arithmetic`, and uniform draws of those that mix different maps."""
    listed = paths.feasible(zoo.arithmetic_world().prior)
    composed = np.flatnonzero(np.ptp(listed, axis=1) > 0)
    drawn = random.randint(key, (count(num, "num", 1),), 0, len(composed), jnp.int32)
    return listed, composed[drawn]


@figure(arithmetic_accuracy)
def draw(table: Columns, *, leak: float | None = None, ax: "Axes | None" = None) -> "Axes":
    """The accuracy of each kind of prompt at one leak, by default the table's last.

    Args:
        table: From `lt.experiments.arithmetic_accuracy`.
        leak: Which leak to draw.
        ax: Where to draw; a new figure by default.

    Returns:
        The axes.
    """
    return accuracy_at(table, leak, "prompt", ax)


BY_DEFAULT = False
EXPERIMENTS = [
    Experiment(
        arithmetic_accuracy, draw, full={"demonstrations": (0, 1, 2, 4, 8, 16), "num": 40_000}
    )
]


def section(result: Result) -> Section:
    table = result.table
    leaks, shown = distinct(table, "leak"), distinct(table, "demonstrations")

    def at(leak: float, prompt: str, m: int) -> str:
        return f"{cell(table, 'accuracy', leak=leak, prompt=prompt, demonstrations=m):.0%}"

    return Section(
        "What showing the steps buys",
        "By Theorem 26, demonstrations of every step identify a composition of tasks, but nothing "
        "is promised for one that the reader's prior rules out.",
        f"If pretraining has a few compositions, four demonstrations give "
        f"{at(leaks[1], 'every step', 4)} with the steps and {at(leaks[1], 'answer only', 4)} "
        f"without. If it has none, the steps give {at(0, 'every step', 4)}, where chance is "
        f"{1 / 7:.0%}.",
        f"Each of {result.settings['num']:,} prompts composes three maps modulo 7, and the reader "
        "must give the final answer. Pretraining repeats one map, except that with probability "
        "leak it composes any three.",
        [
            result.chart(f"Leak {leak:g}: how often the final answer is right.", leak=leak)
            for leak in leaks
        ],
        [
            ["Demonstrations", *map(str, shown)],
            *(
                [f"Accuracy, leak {leak:g}, {prompt}", *(at(leak, prompt, m) for m in shown)]
                for leak in leaks
                for prompt in ("answer only", "every step")
            ),
        ],
    )
