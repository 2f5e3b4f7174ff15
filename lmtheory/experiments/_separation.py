"""What separating the paths buys."""

from collections.abc import Sequence

import numpy as np
from jax import random
from jaxtyping import Float, PRNGKeyArray

from .. import paths
from .._arguments.limits import count, counts
from .._drawing.style import Axes
from .._language.language import Language
from .._statistics.intervals import with_intervals
from .._tasks.delimited import Delimited
from .._tasks.ngram import NGramTasks
from .._text.columns import Columns, combine, distinct, rows_where
from ._report import Experiment, Result, Section, figure, lines

_TASKS, _STEPS, _OWN = 5, 4, 0.6
"""In the toy language, each task emits its own token with probability `_OWN`."""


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


@figure(separated_paths)
def draw_paths(table: Columns, *, ax: "Axes | None" = None) -> "Axes":
    """The log-ambiguity, with a line for each distance K.

    Args:
        table: From `lt.experiments.separated_paths`.
        ax: Where to draw; a new figure by default.

    Returns:
        The axes.
    """
    return lines(table, "log_ambiguity", "mean log ambiguity (nats)", by="K", ax=ax)


@figure(hamming_shells)
def draw_shells(table: Columns, *, ax: "Axes | None" = None) -> "Axes":
    """The posterior mass, with a line for each distance from the true path.

    Args:
        table: From `lt.experiments.hamming_shells`.
        ax: Where to draw; a new figure by default.

    Returns:
        The axes.
    """
    return lines(table, "mass", "mean posterior mass", by="distance", ax=ax)


EXPERIMENTS = [
    Experiment(separated_paths, draw_paths, full={"num": 4000}),
    Experiment(
        hamming_shells, draw_shells, full={"demonstrations": (0, 1, 2, 4, 8, 16, 32), "num": 20_000}
    ),
]


def section(codebooks: Result, shells: Result) -> Section:
    distances = distinct(codebooks.table, "K")
    curves = [rows_where(codebooks.table, K=distance) for distance in distances]
    slopes = [np.polyfit(x["demonstrations"][1:], x["log_ambiguity"][1:], 1)[0] for x in curves]
    true_path = rows_where(shells.table, distance=0)
    return Section(
        "Paths that are further apart are told apart faster",
        "If paths differ in at least K steps, the error of Theorem 26 falls with the exponent mK, "
        "so the slope of the log ambiguity should grow in proportion to K.",
        f"Paths {distances[-1] / distances[0]:g} times as far apart are told apart "
        f"{slopes[-1] / slopes[0]:.1f} times as fast.",
        "Each of five tasks emits its own token 60% of the time, and a path has four steps. The "
        f"first figure has {codebooks.settings['num']:,} prompts under a codebook for each K, and "
        f"the slopes are fitted from m = {curves[0]['demonstrations'][1]} on. The second has "
        f"{shells.settings['num']:,} prompts under a uniform prior.",
        [
            codebooks.chart("The log of the posterior mass off the dominant path."),
            shells.chart("The posterior mass at each Hamming distance from the true path."),
        ],
        [
            ["", *(f"K = {distance}" for distance in distances)],
            ["Slope", *(f"{slope:.2f}" for slope in slopes)],
            ["Slope / K", *(f"{s / k:.2f}" for s, k in zip(slopes, distances, strict=True))],
        ],
        figures={
            f"The true path's posterior with all paths allowed, m = {m}": f"{mass:.3g}"
            for m, mass in zip(
                true_path["demonstrations"][1::2], true_path["mass"][1::2], strict=True
            )
        },
    )
