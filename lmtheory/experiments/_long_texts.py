"""Uniform convergence on one long text, measured beside the bounds."""

import itertools
import math
from collections.abc import Iterator, Sequence

import numpy as np
from jax import random
from jaxtyping import Float, Int

from .. import markov
from .._evaluation.intervals import quantile_with_intervals, with_intervals
from .._numerics.limits import count, counts
from .._text.columns import Columns, combine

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
        {flip: _curves(_copying(2, flip), tables, lengths, delta, num, seed) for flip in flips},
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


def printed_bound_failures(
    *,
    order: int = 4,
    flip: float = 1e-7,
    accuracy: float = 0.5,
    delta: float = 0.1,
    num: int = 4096,
    seed: int = 0,
) -> Columns:
    """The `rate` of texts that deviate by more than each `threshold`, at Theorem 4's length.

    The source copies the bit `order` back, n is 1, and the class is the constants 0 and 1. The
    theorem of Snoeck (2025) says that the rate at `accuracy` is at most delta, which is the column
    `promised`. The estimate "any subsample" counts only the constant texts, on which every choice
    of windows deviates by 1.

    Args:
        order: The tokens of context that the source has.
        flip: The probability of flipping the copied bit.
        accuracy: The deviation that the theorem is asked for.
        delta: The share of texts that may deviate by more.
        num: The prompts or texts that each point is a mean over.
        seed: Fixes everything that is random.

    Returns:
        A table, which `lt.plot.printed_bound_failures` draws.
    """
    source, constants = _copying(order, flip), np.eye(2)[:, None].repeat(2, axis=1)
    printed = markov.tokens_for(source, 1, accuracy, delta, class_size=2, method="printed")
    if printed.tokens == math.inf:
        raise ValueError(f"With a flip of {flip}, the source never mixes.")
    chunk = max(order, 2 + int(printed.gap or 0))

    def deviations(texts: np.ndarray) -> np.ndarray:
        every = markov.windows(texts, 1)
        measured = (
            markov.largest_deviation(source, chosen, constants, loss="shifted")
            for chosen in (every[:, chunk::chunk], every)
        )
        return np.stack([*measured, (texts == texts[:, :1]).all(axis=1)])

    found = np.hstack([deviations(x) for x in _texts(source, seed, num, int(printed.tokens))])
    thresholds = np.union1d([0.1, 0.25, 0.4, 0.6, 0.75, 0.9], [accuracy])
    columns = {"tokens": np.full(len(thresholds), printed.tokens), "threshold": thresholds}
    columns["promised"] = np.where(thresholds >= accuracy, delta, 1.0)
    names = "the proof's subsample", "all windows", "any subsample"
    return combine(
        "estimate",
        {
            name: columns | with_intervals("rate", values > thresholds[:, None])
            for name, values in zip(names, found, strict=True)
        },
    )


def _copying(order: int, flip: float) -> markov.Source:
    after = np.array([[1 - flip, flip], [flip, 1 - flip]])
    rows = after.repeat(2 ** (count(order, "order", 1) - 1), axis=0)
    return markov.Source(rows.reshape((2,) * (order + 1)))


def _texts(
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
        for texts in _texts(source, seed, num, max(lengths))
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
