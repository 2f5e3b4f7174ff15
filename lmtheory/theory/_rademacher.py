"""Rademacher complexity, measured: Definition 43 of Jiao et al. (2026)."""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
from jaxtyping import Float, Int

from .._arguments.limits import WORKING_ELEMENTS, check_size, count, require_float64
from .._arguments.tables import TableLike, as_known_table, check_shape
from .._text.tokens import PAD, as_corpus


class Estimate(NamedTuple):
    """A mean over independent draws of the signs. The supremum of each draw is exact."""

    mean: float
    standard_error: float
    samples: int
    """The number n' of signs in a draw."""


def rademacher(vectors: TableLike, *, draws: int = 1000, seed: int = 0) -> Estimate:
    """How well a finite class can match random signs: its Rademacher complexity.

    This is E max over a of (1 / n') sum_i sign_i a_i, for vectors a of n' samples.

    It costs O(draws * vectors * n').

    Args:
        vectors: The values of each function on the samples.
        draws: How many sets of random signs to average over.
        seed: Fixes everything that is random.

    Returns:
        The mean, with its standard error.
    """
    require_float64("lt.theory")
    table = as_known_table(vectors, "vectors")
    check_shape(table, "vectors", vector=None, sample=None)
    if not np.isfinite(table).all():
        raise ValueError(f"vectors[{np.argwhere(~np.isfinite(table))[0, 0]}] is not finite.")
    samples = table.shape[1]

    def suprema(rng: np.random.Generator, size: int) -> np.ndarray:
        return (rng.choice([-1.0, 1.0], (size, samples)) @ table.T).max(axis=1)

    return _estimate(suprema, samples, max(table.shape), draws, seed)


def memorizing_rademacher(corpus: Any, *, draws: int = 1000, seed: int = 0) -> Estimate:
    """E (1 / n') sum over histories h of max(0, the sum of the signs of the visits to h).

    This is the complexity of Theorem 51's class on a corpus. A class that memorises can give one
    token any probability after each distinct history, so its best member goes to 1 where the signs
    add up to more than 0, and to 0 elsewhere. It is 1/2 if no history is visited twice, and at most
    sqrt(histories / n') / 2. It costs O(n' log n' + draws * the histories that repeat).

    Args:
        corpus: Token ids `[document, time]`, a ragged list of them, or a `Sample`. Each token is
            one of the n' samples, and its history is all that precedes it in its document.
        draws: The number of draws of the signs, at least 2.
        seed: Their seed.

    Returns:
        The mean, with its standard error.
    """
    require_float64("lt.theory")
    visits = _visits(as_corpus(corpus, np.iinfo(np.int32).max))
    repeated, once = visits[visits > 1], int((visits == 1).sum())

    def suprema(rng: np.random.Generator, size: int) -> np.ndarray:
        # Only a history's sum of signs matters. The histories with one visit each add 0 or 1, so
        # one binomial serves them all.
        sums = 2 * rng.binomial(repeated, 0.5, (size, len(repeated))) - repeated
        return np.maximum(sums, 0).sum(axis=1) + rng.binomial(once, 0.5, size)

    return _estimate(suprema, int(visits.sum()), len(repeated) + 1, draws, seed)


def _visits(documents: Int[np.ndarray, "document time"]) -> Int[np.ndarray, " history"]:
    """How many tokens follow each distinct history."""
    visits, history = [], np.zeros(len(documents), np.int64)
    for tokens in documents.T:
        real = tokens != PAD
        _, history[real], counts = np.unique(history[real], return_inverse=True, return_counts=True)
        visits.append(counts)
        # `unique` has just renumbered the histories, so the id and a token always fit in 64 bits.
        history[real] = history[real] << 32 | tokens[real]
    return np.concatenate(visits)


def _estimate(
    suprema: Callable[[np.random.Generator, int], Float[np.ndarray, " draw"]],
    samples: int,
    row: int,
    draws: int,
    seed: int,
) -> Estimate:
    """Draws are made in chunks, where one draw holds `row` numbers."""
    draws, rng = count(draws, "draws", 2), np.random.default_rng(count(seed, "seed"))
    check_size((draws,), "The draws", "Lower draws.")
    chunk = max(1, WORKING_ELEMENTS // row)
    parts = [suprema(rng, min(chunk, draws - done)) for done in range(0, draws, chunk)]
    values = np.concatenate(parts) / samples
    return Estimate(float(values.mean()), float(values.std(ddof=1)) / math.sqrt(draws), samples)
