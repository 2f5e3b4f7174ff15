"""Lemma 40's own weights, whose gaps lie thousands of orders of magnitude below float64."""

import itertools
import math
from collections.abc import Sequence
from typing import Any, Literal, NamedTuple

import numpy as np

from ..._arguments.limits import check_power, choice, count
from ..._arguments.tables import TableLike
from .contextual import ContextualMapping, all_sequences
from .separation import as_points, positioned, separating_direction, separation

MAX_SEQUENCES = 256


class PaperMapping(NamedTuple):
    """Lemma 40's weights, tried on the pairs of contexts that only attention can tell apart.

    Those end in the same token at the same position. The residual separates all other pairs.
    """

    mapping: ContextualMapping
    """The weights, in float64."""
    log10_gamma: float
    """The gap that the lemma promises."""
    log10_least_gap: float
    """The least gap between such a pair, in mpmath."""
    pairs: int
    separated: int
    """How many of the pairs get different ids in mpmath."""
    separated_in_float64: int


def paper_mapping(
    embeddings: TableLike,
    length: int,
    *,
    constants: Literal["printed", "corrected"] = "printed",
    seed: int = 0,
) -> PaperMapping:
    """The scales of Equations 21 and 24 of Jiao et al. (2026), in mpmath and in float64.

    Args:
        embeddings: The tokens, `[token, width]`.
        length: The number of positions, at least 2. There may be up to 256 sequences.
        constants: "printed" takes r_min, r_max and eta from Section F.2.1. "corrected" takes
            `separation`'s, and counts each token at each position in Lemma 35's vocabulary.
        seed: The seed of the search for Lemma 35's direction.

    Returns:
        How many pairs of contexts those scales tell apart, in each precision.
    """
    tokens, length = as_points(embeddings, "embeddings"), count(length, "length", 2)
    size, width = tokens.shape
    check_power(size, length, "sequences", "Lower the length.", MAX_SEQUENCES)
    printed = choice(constants, "constants", "printed", "corrected") == "printed"
    found = separation(tokens, length)
    r_min, r_max, eta = found.printed if printed else found.corrected
    if eta <= 0:
        raise ValueError("The printed eta = 2 alpha - beta is 0 here. Use constants='corrected'.")
    vocabulary = size if printed else size * length
    kappa = 2 * math.log(length) + 3
    temperature = (vocabulary + 1) ** 4 * math.pi * width / 8 * kappa / (eta * r_min)
    gain = eta / (4 * r_max)
    log_gamma = math.log(gain * math.log(length) ** 2 / (temperature * r_max))
    log_gamma -= 2 * temperature * r_max**2

    inputs = positioned(tokens, length)
    direction = separating_direction(inputs.reshape(-1, width), seed=seed).vector
    mapping = ContextualMapping(tokens, length, scales=(direction, temperature, gain * direction))
    x, log_gaps, in_floats = inputs @ direction, [], 0
    for level in all_sequences(size, length)[1:]:
        ids, rows = np.asarray(mapping(level))[:, -1], x[np.arange(level.shape[1]), level].tolist()
        for i, j in itertools.combinations(range(len(level)), 2):
            if level[i, -1] == level[j, -1]:
                log_gaps.append(math.log10(gain) + log10_gap(rows[i], rows[j], temperature))
                in_floats += bool(np.any(ids[i] != ids[j]))
    separated = sum(gap > -math.inf for gap in log_gaps)
    return PaperMapping(
        mapping, log_gamma / math.log(10), min(log_gaps), len(log_gaps), separated, in_floats
    )


def log10_gap(first: Sequence[float], second: Sequence[float], temperature: float) -> float:
    """log10 of the distance between two softmax means that have the same last entry.

    The distance is the sum over i and j of (x_i - y_j) w(x_i) w(y_j), over both normalisers. The
    terms in which both entries are shared cancel in pairs. With those left out, 50 digits and
    mpmath's unbounded exponent do what a plain subtraction would need a million digits for.
    """
    import mpmath

    # A clone, so that the user's own mpmath keeps its precision.
    mp: Any = mpmath.mp.clone()
    mp.dps = 50
    shared = set(first) & set(second)
    weight = {x: mp.exp(mp.mpf(temperature) * first[-1] * x) for x in {*first, *second}}
    total = mp.fsum(
        (mp.mpf(x) - y) * weight[x] * weight[y]
        for x, y in itertools.product(first, second)
        if not {x, y} <= shared
    )
    normaliser = mp.fsum(weight[x] for x in first) * mp.fsum(weight[y] for y in second)
    return float(mp.log10(abs(total) / normaliser))
