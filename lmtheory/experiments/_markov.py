"""Uniform convergence on one long text, measured beside the bounds."""

import itertools
import math
from collections.abc import Iterator, Sequence

import numpy as np
from jax import random
from jaxtyping import Float, Int

from .. import markov
from .._arguments.limits import count, counts
from .._drawing.style import Axes
from .._statistics.intervals import quantile_with_intervals
from .._text.columns import Columns, cell, combine, distinct, numbers_of, rows_where
from ._report import Experiment, Result, Section, figure, lines

_LENGTHS = tuple(4**power for power in range(4, 10))
_TOKENS_AT_ONCE = 2**25


def copying_deviations(
    *,
    flips: Sequence[float] = (0.3, 0.03),
    lengths: Sequence[int] = _LENGTHS,
    delta: float = 0.1,
    num: int = 128,
    seed: int = 0,
) -> Columns:
    """The largest deviation of the paper's loss against the length of the text, for each flip.

    A source copies the bit two back, and flips it with that probability. The class is the 25
    tables with a context of one token and probabilities in quarters. A measured `curve` is the
    deviation that a share 1 - delta of the texts stay within, which is what the bounds are about.
    It is NaN where a bound promises nothing, and the block subsample is the corrected bound's.

    Args:
        flips: The probabilities of flipping the copied bit.
        lengths: The numbers of tokens to try.
        delta: The share of texts that may deviate by more.
        num: The prompts or texts that each point is a mean over.
        seed: Fixes everything that is random.

    Returns:
        A table, which `lt.plot.copying_deviations` draws.
    """
    ones = np.array(list(itertools.product(np.linspace(0, 1, 5), repeat=2)))
    tables = np.stack([1 - ones, ones], axis=-1)
    return combine(
        "flip",
        {
            flip: _curves(copying_source(2, flip), tables, lengths, delta, num, seed)
            for flip in flips
        },
    )


def english_deviations(
    *,
    order: int = 2,
    lengths: Sequence[int] = _LENGTHS,
    delta: float = 0.1,
    num: int = 128,
    seed: int = 0,
) -> Columns:
    """`copying_deviations` for a source fitted to Python's help text, and all tables of context 1.

    The text is in lower case with single spaces, and has 32 tokens; the loss is the Brier loss.
    One more curve is for the start of the real text, which is not Markov.

    Args:
        order: The tokens of context that the source has.
        lengths: The numbers of tokens to try.
        delta: The share of texts that may deviate by more.
        num: The prompts or texts that each point is a mean over.
        seed: Fixes everything that is random.

    Returns:
        A table, which `lt.plot.english_deviations` draws.
    """
    from pydoc_data.topics import topics

    text = " ".join(" ".join(topics[name] for name in sorted(topics)).lower().split())
    source = markov.Source.from_text(text, order, max_vocab=32)
    table, real = _curves(source, None, lengths, delta, num, seed), source.encode(text)
    own = [
        markov.largest_deviation(source, markov.windows(real[:length], 1))
        if length <= len(real)
        else np.nan
        for length in lengths
    ]
    last = _curve(lengths, own, [0] * len(lengths))
    last["curve"] = np.full(len(lengths), "the real text")
    return {name: np.concatenate([column, last[name]]) for name, column in table.items()}


def copying_source(order: int, flip: float) -> markov.Source:
    after = np.array([[1 - flip, flip], [flip, 1 - flip]])
    rows = after.repeat(2 ** (count(order, "order", 1) - 1), axis=0)
    return markov.Source(rows.reshape((2,) * (order + 1)))


def sampled_texts(
    source: markov.Source, seed: int, num: int, length: int
) -> Iterator[Int[np.ndarray, "text time"]]:
    size = min(max(_TOKENS_AT_ONCE // length, 1), count(num, "num", 1))
    for first in range(0, num, size):
        key = random.fold_in(random.key(seed), first)
        yield np.asarray(source.sample(key, size, length))[: num - first]


def _curves(
    source: markov.Source,
    tables: Float[np.ndarray, "hypothesis context token"] | None,
    lengths: Sequence[int],
    delta: float,
    num: int,
    seed: int,
) -> Columns:
    """Measured and promised deviations for n = 1. Each length reads the start of the same texts."""
    size, loss = (None, "brier") if tables is None else (len(tables), "shifted")
    methods = ("corrected",) if tables is None else ("corrected", "printed")
    promises = {  # The longest text first, as its mixing curve serves all the others.
        (method, length): markov.accuracy_for(
            source, 1, length, delta, class_size=size, method=method
        )
        for length in sorted(counts(lengths, "lengths", 2), reverse=True)
        for method in methods
    }
    bounds = {f"{method} bound": [promises[method, x] for x in lengths] for method in methods}
    gaps = [bound.gap for bound in bounds["corrected bound"]]

    def deviation(texts: np.ndarray, gap: float | None) -> np.ndarray:
        if gap == math.inf:
            return np.full(len(texts), np.nan)
        chosen = markov.windows(texts, 1, gap=None if gap is None else int(gap))
        return np.asarray(markov.largest_deviation(source, chosen, tables, loss=loss))

    parts = [
        [
            [deviation(texts[:, :length], gap), deviation(texts[:, :length], None)]
            for length, gap in zip(lengths, gaps, strict=True)
        ]
        for texts in sampled_texts(source, seed, num, max(lengths))
    ]
    blocks, every = (
        quantile_with_intervals("deviation", values, 1 - delta)
        for values in np.concatenate(parts, axis=-1).swapaxes(0, 1)
    )
    curves = {
        "all windows": _curve(lengths, every["deviation"], [0] * len(lengths)) | every,
        "block subsample": _curve(lengths, blocks["deviation"], gaps) | blocks,
    }
    for name, each in bounds.items():
        curves[name] = _curve(lengths, [x.accuracy for x in each], [x.gap for x in each])
    return combine("curve", curves)


def _curve(lengths: Sequence[int], deviations: Sequence | np.ndarray, gaps: Sequence) -> Columns:
    values = np.array(deviations, float)
    values = np.where(np.isfinite(values), values, np.nan)
    return {
        "tokens": np.array(lengths),
        **dict.fromkeys(["deviation", "deviation_low", "deviation_high"], values),
        "gap": np.array(gaps, float),
    }


@figure(copying_deviations)
def draw_copying(table: Columns, *, flip: float | None = None, ax: "Axes | None" = None) -> "Axes":
    """The measured and the promised deviations at one flip, by default the table's last.

    Args:
        table: From `lt.experiments.copying_deviations`.
        flip: Which source to draw.
        ax: Where to draw; a new figure by default.

    Returns:
        The axes.
    """
    flip = numbers_of(table, "flip")[-1] if flip is None else flip
    return _deviations(rows_where(table, flip=flip), f"largest deviation, flip {flip:g}", ax)


@figure(english_deviations)
def draw_english(table: Columns, *, ax: "Axes | None" = None) -> "Axes":
    """The measured and the promised deviations, and that of the real text.

    Args:
        table: From `lt.experiments.english_deviations`.
        ax: Where to draw; a new figure by default.

    Returns:
        The axes.
    """
    return _deviations(table, "largest deviation", ax)


_CURVES = "all windows", "block subsample", "corrected bound", "printed bound"
_LONGER = (*_LENGTHS, 4**10)
EXPERIMENTS = [
    Experiment(copying_deviations, draw_copying, full={"lengths": _LONGER, "num": 1024}),
    Experiment(english_deviations, draw_english, full={"lengths": _LONGER, "num": 512}),
]


def section(copying: Result, english: Result) -> Section:
    flips = dict(zip(("fast", "slow"), distinct(copying.table, "flip"), strict=True))
    tables = {name: rows_where(copying.table, flip=flip) for name, flip in flips.items()}
    tables["English"], longest = english.table, max(english.table["tokens"])

    def at_longest(name: str, curve: str, column: str = "deviation") -> float:
        if curve not in tables[name]["curve"]:
            return np.nan
        return cell(tables[name], column, curve=curve, tokens=longest)

    def looseness(curve: str) -> str:
        factors = [at_longest(name, "corrected bound") / at_longest(name, curve) for name in tables]
        return f"{min(factors):.1f} to {max(factors):.1f}"

    return Section(
        "Learning from one long text",
        "By the corrected Theorem 4 of Snoeck (2025), on windows that are a mixing time apart, the "
        "empirical risk of every hypothesis at once stays within a bound of its true risk.",
        f"On three sources, the corrected bound is {looseness('block subsample')} times the real "
        "deviation.",
        f"A measured curve is the deviation that {1 - copying.settings['delta']:.0%} of texts stay "
        f"within, from {copying.settings['num']:,} texts, and {english.settings['num']:,} of "
        "English. The first two sources copy the bit two back, sometimes flipped, and their class "
        "is 25 tables. For English the class is all tables with a context of one character; the "
        "real text is not Markov, and no bound covers it. A bound is drawn where it promises less "
        f"than the loss's range, 2. The table is for {longest:,} tokens.",
        [
            *(copying.chart(f"A {name} source.", flip=x) for name, x in flips.items()),
            english.chart("A source of 32 characters and order 2, fitted to Python's help text."),
        ],
        [
            ["Source", "Gap", *(curve.capitalize() for curve in _CURVES)],
            *(
                [
                    name,
                    f"{at_longest(name, 'block subsample', 'gap'):.0f}",
                    *(f"{at_longest(name, x):#.2g}".replace("nan", "none") for x in _CURVES),
                ]
                for name in tables
            ),
        ],
        figures={"The bound over the deviation of all windows": looseness("all windows")},
    )


def _deviations(table: Columns, label: str, ax: "Axes | None") -> "Axes":
    return lines(table, "deviation", label, x=("tokens", "tokens N"), by="curve", log_y=True, ax=ax)
