"""What a pretrained language model believes about a coin (Falck et al., 2024)."""

from collections.abc import Sequence

import numpy as np
from jax import random

from .. import pretrained
from .._drawing.style import Axes
from .._evaluation.coherence import coherence
from .._fitting.fit import fit
from .._language.language import Language
from .._tasks.dirichlet import DirichletTasks
from .._tasks.ngram import NGramTasks
from .._text.columns import Columns
from ._report import Experiment, Result, Section, figure, lines

_MODEL, _SIDES = "distilbert/distilgpt2", ("H", "T")
_BIASES = np.linspace(0.1, 0.9, 5)


def _flips(model: str, sides: Sequence[str], length: int, num: int, seed: int) -> tuple:
    """The model as a predictor, and flips of coins whose biases are uniform."""
    prefix = f"Each flip of this coin is {' or '.join(sides)}. The flips were "
    predictor = pretrained.Model(model).as_predictor(sides, prefix=prefix, separator=", ")
    return predictor, Language(DirichletTasks(2, 0, 1.0)).sample(
        random.key(seed), num, length
    ).tokens


def coin_prior(
    *,
    model: str = _MODEL,
    sides: Sequence[str] = _SIDES,
    length: int = 16,
    num: int = 64,
    seed: int = 0,
) -> Columns:
    """Which prior over a coin's bias best explains a pretrained model's guesses at its flips?

    It needs the extra `pretrained`, and downloads the model.

    Args:
        model: A name on the Hub, or a local folder.
        sides: The words for heads and tails.
        length: The flips in a text.
        num: The number of texts. Each is from a coin with a uniform bias.
        seed: Fixes the texts.

    Returns:
        The `prior` of each of five values of the `bias` to heads, with its interval. Each row also
        has the KL that the fit leaves, as `unexplained`, and the model's mass on other words.
    """
    predictor, tokens = _flips(model, sides, length, num, seed)
    coins = Language(NGramTasks(np.c_[_BIASES, 1 - _BIASES], order=0))
    found = fit(coins, tokens, to=predictor, free="prior", progress=False)
    ends = {"prior_low": found.low["prior"], "prior_high": found.high["prior"]}
    same = {"unexplained": found.kl, "outside": found.outside}
    table = {"bias": _BIASES.round(2), "prior": found.values["prior"], **ends}
    return table | {name: np.full(len(_BIASES), x) for name, x in same.items()}


def coin_coherence(
    *,
    model: str = _MODEL,
    sides: Sequence[str] = _SIDES,
    length: int = 16,
    num: int = 64,
    seed: int = 0,
) -> Columns:
    """Could a pretrained model's guesses at a coin's flips come from any prior at all?

    It needs the extra `pretrained`, and downloads the model.

    Args:
        model: A name on the Hub, or a local folder.
        sides: The words for heads and tails.
        length: The flips in a text.
        num: The number of texts. Each is from a coin with a uniform bias.
        seed: Fixes the texts.

    Returns:
        The table of `lt.coherence`, at every second position.
    """
    return coherence(*_flips(model, sides, length, num, seed), positions=range(0, length + 1, 2))


@figure(coin_prior)
def draw_prior(table: Columns, *, ax: "Axes | None" = None) -> "Axes":
    """The fitted prior over a coin's bias.

    Args:
        table: From `lt.experiments.coin_prior`.
        ax: Where to draw; a new figure by default.

    Returns:
        The axes.
    """
    return lines(table, "prior", "fitted prior", ("bias", "chance of heads"), ax=ax)


@figure(coin_coherence)
def draw_coherence(table: Columns, *, ax: "Axes | None" = None) -> "Axes":
    """How far a model's law of the next flip is from its law of the flip after it.

    Args:
        table: From `lt.experiments.coin_coherence`.
        ax: Where to draw; a new figure by default.

    Returns:
        The axes.
    """
    ax = lines(table, "martingale", "martingale gap", ("position", "flips read"), ax=ax)
    ax.set_ylim(bottom=0)
    return ax


BY_DEFAULT, DOWNLOADS = False, True
EXPERIMENTS = [
    Experiment(coin_prior, draw_prior, full={"length": 32, "num": 512}, cost=1),
    Experiment(coin_coherence, draw_coherence, full={"length": 32, "num": 256}, cost=2),
]


def section(prior: Result, gaps: Result) -> Section:
    weights, last = prior.table["prior"], {name: x[-1] for name, x in gaps.table.items()}
    return Section(
        "A pretrained model's prior over a coin",
        "If learning in context is Bayesian, one prior explains a model's guesses, and its guess "
        "at the flip after next is its guess at the next (Falck et al., 2024).",
        f"The nearest prior puts {weights.max():.0%} on a chance of heads of "
        f"{prior.table['bias'][weights.argmax()]:g}, and leaves a KL of "
        f"{prior.table['unexplained'][0]:.2f} nats. After {last['position']} flips the two guesses "
        f"differ by {last['martingale']:.2f}, where under any prior they would be equal.",
        f"The model is {prior.settings['model']}. It reads flips of coins of uniform bias, "
        f"with commas between them. On average it gives {prior.table['outside'][0]:.0%} of its "
        f"probability to other words, and {last['outside']:.0%} after the last flip. The figures "
        "are for the rest, scaled up, and they depend on the wording of the prompt.",
        [
            prior.chart("The prior over five biases that best explains the model."),
            gaps.chart("The gap between its guesses at the next flip and the one after it."),
        ],
    )
