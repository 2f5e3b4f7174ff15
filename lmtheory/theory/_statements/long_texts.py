"""Observation 2, Lemma 5 and Theorem 4 of Snoeck (2025): learning from one long text."""

import functools
import math
from collections.abc import Sequence
from typing import Any

import jax
import numpy as np
from jaxtyping import Float, Int

from ...markov import (
    Source,
    Windows,
    accuracy_for,
    couple,
    largest_deviation,
    risk,
    tokens_for,
    windows,
)
from ...markov._bounds import Guarantee, printed_blocks
from ...markov._hypotheses import Covers, log_patterns
from ...paths._arrays import all_paths
from .._trial import Evidence, Trial
from . import quoted

_SIGNIFICANCE = 1e-12
"""The chance that one sampled case accuses a true statement. A run has under 1,000 such cases."""

_RISK_ROUNDING = 1e-12
"""What float64 may leave of an identity between risks, which are at most 1 in size."""

_Case = tuple[Source, int, float, float]
"""A source of two tokens, n, epsilon and delta."""


def risk_offset(source: Source) -> float:
    """E[F^2]: how far the paper's first er lies above its second, whatever the hypothesis."""
    return float(np.sum(source.stationary() * source.transitions[..., 1] ** 2))


def printed_mismatch(xi: float) -> float:
    """xi / 2: Lemma 5, which does not say whether xi is the L1 distance or half of it."""
    return xi / 2


def corrected_mismatch(xi: float) -> float:
    """xi, which no coupling improves on."""
    return xi


def printed_length(source: Source, n: int, accuracy: float, delta: float, worst: bool) -> int:
    """Theorem 4's M' for a class of two hypotheses, whose pseudo-dimension is 1.

    With the `worst` start, Definition 3 conditions on the whole context, and T is at least tau.
    """
    method = "printed with tau" if worst else "printed"
    return int(tokens_for(source, n, accuracy, delta, class_size=2, method=method).tokens)


def corrected_accuracy(guarantee: Guarantee) -> float:
    """2 (xi + sqrt(c / (2 M))), for M blocks."""
    return guarantee.accuracy


def observation_2(seed: int) -> Evidence:
    """E (F - G)^2 = E[F^2] + the mean of G^2 - 2 v G over windows, so the minimisers agree."""
    rng = np.random.default_rng(seed)
    trials = []
    for order in rng.integers(0, 5, 200).tolist():
        source, n = _random_source(rng, 2, order), int(rng.integers(order + 1))
        tables = rng.dirichlet([1, 1], (10,) + (2,) * n)
        gaps = risk(source, tables, n, loss="distance") - risk(source, tables, n, loss="shifted")
        right, wrong = gaps - risk_offset(source), gaps - source.window_law(1)[1] ** 2
        mutants = {"with (E F)^2 for E F^2": (np.abs(wrong), _RISK_ROUNDING)}
        numbers = {"transitions": [source.transitions] * len(tables), "hypothesis": tables}
        trials.append(Trial.of(np.abs(right), _RISK_ROUNDING, mutants, **numbers))
    return Evidence([Trial.merge(*trials)])


def lemma_5(seed: int) -> Evidence:
    """Windows within xi of stationary are coupled to independent ones, with few mismatches.

    The least mismatch of any coupling is exact. The coupling that attains it is also sampled.
    """
    rng = np.random.default_rng(seed)
    sticky = Source([[0.6, 0.4], [0.4, 0.6]])
    shapes = rng.integers([2, 1, 0], [4, 3, 3], (600, 3)).tolist()
    drawn = [(_random_source(rng, size, order), gap) for size, order, gap in shapes]
    printed, in_l1, corrected = [], [], []
    for group in [(sticky, 0)], drawn:
        rows = [row for source, gap in group for row in _least_mismatches(source, gap)]
        numbers = {name: [row[name] for row in rows] for name in rows[0]}
        least = np.array(numbers.pop("least"))
        for trials, bound in (
            (printed, printed_mismatch),
            (in_l1, lambda xi: printed_mismatch(2 * xi)),
            (corrected, corrected_mismatch),
        ):
            bounds = np.array([bound(xi) for xi in numbers["xi"]])
            mutants = {"with nine tenths of the bound": (least, 0.9 * bounds)}
            trials.append(Trial.of(least, bounds, mutants, **numbers))
    for source in [sticky, *(_random_source(rng, 2, 1) for _ in range(19))]:
        corrected.append(_sampled_coupling(source, _key(rng)))
    readings = ["d_TV is half the L1 distance", "d_TV is the L1 distance"]
    return Evidence([Trial.merge(*printed), Trial.merge(*in_l1)], Trial.merge(*corrected), readings)


def theorem_4(seed: int) -> Evidence:
    """In a long enough text, no risk is off by more than epsilon, but with probability delta.

    For the class of the constants 0 and 1, probabilities are exact. The corrected bound for the
    class of all tables is sampled.
    """
    rng = np.random.default_rng(seed)
    witness = [(_copying(4, 1e-7), 1, 0.5, 0.1)]
    # No m lies between n + 1 and 2 (n + 1): T is then huge, and found only by trying every t.
    shapes = [(1, 0), (2, 0), (3, 0), (4, 0), (1, 1), (2, 1), (4, 1), (3, 2)] * 10
    copying = [_case(rng, _copying(m, 10 ** rng.uniform(-9, -1)), n) for m, n in shapes]
    shapes = rng.integers([1, 0], [5, 3], (120, 2)).tolist()
    drawn = [_case(rng, _random_source(rng, 2, m), min(n, m)) for m, n in shapes]
    stationary, worst = (
        Trial.merge(*(_constant_texts(cases, start) for cases in (witness, copying)))
        for start in (False, True)
    )
    coins = [(_random_source(rng, 2, 1), 0, rng.uniform(0.25, 0.5), 0.05) for _ in range(8)]
    printed = [stationary, Trial.merge(worst, _printed_deviations(coins))]
    exact = [_corrected_deviations(cases) for cases in (witness, copying + drawn)]
    sampled = _sampled_deviations(rng, [case for case in drawn if case[0].order == 3][:20])
    readings = ["Definition 3 starts from the stationary law", "it takes the worst start"]
    return Evidence(printed, Trial.merge(*exact, sampled), readings)


def pseudo_dimension(seed: int) -> Evidence:
    """Theorem 4 for a class of pseudo-dimension d: its count, its rounding, and the whole bound.

    The functions that are 0 at all but d points attain the count.
    """
    rng, trials = np.random.default_rng(seed), []
    for points, cells, most in rng.integers([1, 2, 1], [4, 5, 3], (60, 3)).tolist():
        patterns = all_paths(cells, points)
        sparse = np.count_nonzero(patterns, axis=1) <= most
        kept = patterns[sparse if rng.random() < 0.5 else rng.random(len(patterns)) < 0.4]
        if dimension := quoted.pseudo_dimension(kept):
            bound, less = (math.exp(log_patterns(points, dimension - x, cells)) for x in (0, 1))
            mutants = {"with d - 1 in the count": (len(kept), less)}
            trials.append(Trial.of(len(kept), bound, mutants, patterns=[kept]))
    return Evidence.ours(*trials, _rounding(rng), *(_sampled_dimension(rng) for _ in range(2)))


def _rounding(rng: np.random.Generator, num: int = 1000) -> Trial:
    """A loss's deviation between two laws, from that of the loss rounded to k cells."""
    losses, cells = rng.beta(0.3, 0.3, (num, 3)), rng.integers(2, 5, (num, 1))
    gaps = np.subtract(*rng.dirichlet([0.1] * 3, (2, num)))
    levels = np.minimum(np.floor(losses * cells), cells - 1) / (cells - 1)
    finite, reached = (np.abs(np.sum(gaps * x, axis=1)) for x in (levels, losses))
    promised = [
        Covers(np.zeros(1), 1 / k).deviation(lambda c, b=b: c + b)
        for k, b in zip(cells, finite, strict=True)
    ]
    return Trial.of(
        reached, np.array(promised), {"without 1 / k": (reached, finite)}, losses=losses
    )


def _key(rng: np.random.Generator) -> jax.Array:
    return jax.random.key(int(rng.integers(2**31)))


def _random_source(rng: np.random.Generator, size: int, order: int) -> Source:
    """Every entry is at least 0.01, so it mixes within a few thousand tokens."""
    laws = rng.dirichlet([10 ** rng.uniform(-0.7, 0.5)] * size, (size,) * order)
    return Source(0.01 + (1 - 0.01 * size) * laws)


def _copying(order: int, flip: float) -> Source:
    """Each token is the one `order` places back, flipped with this probability."""
    rows = np.array([[1 - flip, flip], [flip, 1 - flip]])
    return Source(np.repeat(rows, 2 ** (order - 1), axis=0).reshape((2,) * (order + 1)))


def _case(rng: np.random.Generator, source: Source, n: int) -> _Case:
    return source, n, rng.uniform(0.3, 0.9), rng.uniform(0.05, 0.3)


def _described(cases: Sequence[_Case]) -> dict[str, Any]:
    sources, n, accuracy, delta = zip(*cases, strict=True)
    orders, tables = [x.order for x in sources], [x.transitions[..., 1].ravel() for x in sources]
    return {"m": orders, "n": n, "epsilon": accuracy, "delta": delta, "chance_of_1": tables}


def _least_mismatches(source: Source, gap: int) -> list[dict[str, Any]]:
    """1 - sum min(law of X, pi) after each window of m tokens. Such windows are a Markov chain."""
    laws = np.linalg.matrix_power(source.chain.matrix(), gap + source.order)
    least = 1 - np.minimum(laws, source.stationary().ravel()).sum(axis=1)
    xi = float(source.mixing_curve(source.order - 1, gap))
    if xi < 1e-4:  # Both sides are good to 1e-15, which has to be negligible beside them.
        return []
    case = {"transitions": source.transitions, "gap": gap, "xi": xi}
    return [case | {"start": start, "least": x} for start, x in enumerate(least)]


def _surely_above(hits: Int[np.ndarray, " event"], draws: int) -> Float[np.ndarray, " event"]:
    """The probability below which so many hits would be too rare to be chance."""
    from scipy.special import betaincinv

    # The Clopper-Pearson lower limit.
    return np.where(hits, betaincinv(np.maximum(hits, 1), draws - hits + 1, _SIGNIFICANCE), 0.0)


def _sampled_coupling(source: Source, key: jax.Array, num: int = 2**14, blocks: int = 3) -> Trial:
    """No pair differs too often, and no sequence of Z is more common than independence allows."""
    coupling = couple(source, key, num, blocks, 0, gap=0, start=[1])
    allowed = corrected_mismatch(float(source.mixing_curve(0, 0)))
    counts = np.bincount(coupling.independent[..., 0] @ 2 ** np.arange(blocks), minlength=2**blocks)
    product = functools.reduce(np.kron, [source.stationary()] * blocks)
    claims = ["P(Z differs from X)"] * blocks + ["P(one sequence of Z)"] * len(counts)
    return Trial.of(
        _surely_above(np.append(coupling.mismatch.sum(axis=0), counts), num),
        np.array([*[allowed] * blocks, *product]),
        transitions=[source.transitions] * len(claims),
        claim=claims,
    )


def _constant_texts(cases: Sequence[_Case], worst: bool) -> Trial:
    """The chance of a constant text with no good subsample, from a stationary or worst start."""
    lengths, chances = [printed_length(*case, worst) for case in cases], []
    for (source, n, accuracy, delta), length in zip(cases, lengths, strict=True):
        constants = np.broadcast_to(np.eye(2).reshape(2, *[1] * n, 2), (2,) * (n + 2))
        only = windows(np.repeat([[0], [1]], n + 2, axis=1), n)
        fails = largest_deviation(source, only, constants, loss="shifted") > accuracy
        opening, stay = source.stationary().ravel()[[0, -1]], source.transitions.ravel()[[0, -1]]
        unspaced = max(source.order, n + 1) * printed_blocks(1, accuracy, delta)
        each = fails * stay ** (np.array([[length], [unspaced]]) - source.order)
        chances.append(each.max(axis=1) if worst else each @ opening)
    numbers, (chance, without) = _described(cases), np.transpose(chances)
    mutants = {"without the mixing time": (without, numbers["delta"])}
    return Trial.of(chance, numbers["delta"], mutants, **numbers, tokens=lengths)


def _deviation(source: Source, block: int, blocks: int, delta: float) -> float:
    """The least deviation of the constants 0 and 1 that has probability 1 - delta, from any start.

    The constant 0 has no loss, and the constant 1 has 1 - 2 v. So only the number of blocks that
    end in 1 matters. Its generating function is a power of a matrix, and an FFT gives its law.
    """
    jump = np.linalg.matrix_power(source.chain.matrix(), block)
    jump /= jump.sum(axis=1, keepdims=True)  # A long power compounds the rounding of the sums.
    roots = np.exp(-2j * np.pi * np.fft.rfftfreq(blocks + 1))[:, None, None]
    marked = jump * np.where(np.arange(len(jump)) % 2, roots, 1)
    laws = np.fft.irfft(np.linalg.matrix_power(marked, blocks).sum(axis=2), blocks + 1, axis=0)
    deviations = 2 * np.abs(np.arange(blocks + 1) / blocks - source.window_law(1)[1])
    order = np.argsort(-deviations)
    return float(deviations[order[np.argmax(np.cumsum(laws[order], axis=0).max(axis=1) > delta)]])


def _printed_deviations(cases: Sequence[_Case]) -> Trial:
    """How near the proof's own subsample comes to epsilon, with the worst start in Definition 3."""
    found = []
    for source, n, accuracy, delta in cases:
        block = max(source.order, n + 1 + int(source.mixing_time(n, accuracy * delta / 6)))
        blocks = printed_length(source, n, accuracy, delta, True) // block - 1
        # For two hypotheses, Theorem 4 asks for hundreds of times the tokens that are provably
        # enough. So only a mutant that drops a whole factor can be caught.
        fewer = math.ceil(blocks * accuracy**2 / 256)
        found.append([_deviation(source, block, x, delta) for x in (blocks, fewer)])
    numbers, (reached, without) = _described(cases), np.transpose(found)
    mutants = {"without the factor 256 / eps^2": (without, numbers["epsilon"])}
    return Trial.of(reached, numbers["epsilon"], mutants, **numbers)


def _corrected_deviations(cases: Sequence[_Case]) -> Trial:
    lengths, found = [], []
    for source, n, accuracy, delta in cases:
        guarantee = tokens_for(source, n, accuracy, delta, class_size=2)
        block = int(guarantee.gap or 0) + n + 1
        blocks = int(guarantee.tokens) // block
        lengths.append(guarantee.tokens)
        reached = (_deviation(source, x, blocks, delta) for x in (block, n + 1))
        found.append([*reached, corrected_accuracy(guarantee)])
    reached, unspaced, promised = np.transpose(found)
    mutants = {"with no gap": (unspaced, promised), "without R = 2": (reached, promised / 2)}
    return Trial.of(reached, promised, mutants, **_described(cases), tokens=lengths)


def _sampled_deviations(
    rng: np.random.Generator, cases: Sequence[_Case], num: int = 256, length: int = 4096
) -> Trial:
    """A deviation over all tables that is surely reached more often than delta, as the error."""
    kept, reached, promised = [], [], []
    rates = _surely_above(np.arange(1, num + 1), num)
    for source, n, _, delta in cases:
        guarantee = accuracy_for(source, n, length, delta)
        if guarantee.accuracy == math.inf:
            continue
        texts = np.asarray(source.sample(_key(rng), num, length, [0] * source.order))
        subsample = windows(texts, n, gap=int(guarantee.gap or 0))
        deviations = np.sort(largest_deviation(source, subsample, loss="shifted"))[::-1]
        reached.append(deviations[np.argmax(rates > delta)])
        promised.append(corrected_accuracy(guarantee))
        kept.append((source, n, promised[-1], delta))
    return Trial.of(np.array(reached), np.array(promised), **_described(kept))


def _sampled_dimension(rng: np.random.Generator, num: int = 64, length: int = 2**15) -> Trial:
    """The tables that read only the last 7 of 16 bits, whose losses have pseudo-dimension 2^7."""
    source, n, read, delta = _random_source(rng, 2, 1), 16, 7, 0.1
    texts = np.asarray(source.sample(_key(rng), num, length, [0]))
    rank, trials = np.argmax(_surely_above(np.arange(1, num + 1), num) > delta), []
    for method in "corrected", "all windows":
        promised, single = (
            accuracy_for(source, n, length, delta, method=method, dimension=d) for d in (2**read, 0)
        )
        whole = np.asarray(windows(texts, n, gap=promised.gap))  # pyright: ignore[reportArgumentType]
        reached = np.sort(largest_deviation(source, Windows(whole[..., n - read :])))[::-1][rank]
        mutants = {"with d = 0": (reached, single.accuracy)}
        trials.append(Trial.of(reached, promised.accuracy, mutants, method=[method]))
    return Trial.merge(*trials)
