"""Lemmas 33 and 34 of Jiao et al. (2026): how far apart the Boltzmann operator keeps vectors."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import numpy as np

from ...nn import boltzmann
from .._trial import Evidence, Trial

_CASES = 2000


class _Pair(NamedTuple):
    """Two different vectors that meet Lemma 33's hypotheses."""

    a: list[float]
    b: list[float]
    d: int
    rho: float


def printed_gap(d: int, rho: float) -> float:
    """(ln d)^2 e^(-2 rho): Lemma 33."""
    return math.log(d) ** 2 * math.exp(-2 * rho)


def corrected_gap(d: int, rho: float) -> float:
    """1.8 rho e^(-2 rho), for every d and for vectors of any two lengths."""
    return 1.8 * rho * math.exp(-2 * rho)


def last_entry_gap(a: Sequence[float], b: Sequence[float], varrho: float) -> float:
    """(a_u - b_u) (varrho + a_u - b_u - ln u - 1) softmax(b)_u: Lemma 34, with varrho for its t."""
    drop = a[-1] - b[-1]
    weight = 1 / math.fsum(math.exp(x - b[-1]) for x in b)
    return drop * (varrho + drop - math.log(len(a)) - 1) * weight


def lemma_33(seed: int) -> Evidence:
    """|boltz(a)| <= rho, and |boltz(a) - boltz(b)| is at least the promised gap."""
    rng = np.random.default_rng(seed)
    witness = [_Pair([4.5455, -4.5455], [4.5455], 21, 4.5455)]
    pairs = [_random_pair(rng) for _ in range(_CASES)]
    printed, corrected = [], []
    for group in (witness, pairs):
        numbers = dict(zip(_Pair._fields, zip(*group, strict=True), strict=True))
        gaps = np.abs(_differences(numbers["a"], numbers["b"]))
        for trials, promise in ((printed, printed_gap), (corrected, corrected_gap)):
            promised = np.array([promise(pair.d, pair.rho) for pair in group])
            mutants = {"with a gap that is a ninth wider": (promised * 10 / 9, gaps)}
            trials.append(Trial.of(promised, gaps, mutants, **numbers))
    return Evidence([Trial.merge(*printed, _boundedness(pairs))], Trial.merge(*corrected))


def lemma_34(seed: int) -> Evidence:
    """Lowering an entry that is far below the largest raises boltz by the promised gap."""
    rng = np.random.default_rng(seed)
    a, b, varrho = zip(*(_random_lowering(rng) for _ in range(_CASES)), strict=True)
    promised = np.array([last_entry_gap(*case) for case in zip(a, b, varrho, strict=True)])
    wider = [last_entry_gap(x, y, z + 1) for x, y, z in zip(a, b, varrho, strict=True)]
    gaps = _differences(b, a)
    mutants = {"without the term -1": (np.array(wider), gaps)}
    return Evidence([Trial.of(promised, gaps, mutants, a=a, b=b, varrho=varrho)])


def _random_pair(rng: np.random.Generator) -> _Pair:
    """Two subsets of a ladder whose rungs are more than 2 ln d + 3 apart, often only just."""
    d, rungs = int(2 ** rng.uniform(0, 8)), int(rng.integers(2, 8))
    slack = 10 ** rng.uniform(-6, -0.3, rungs)
    ladder = np.cumsum((2 * math.log(d) + 3) * (1 + slack))[::-1]
    ladder -= (ladder[0] + ladder[-1]) / 2
    while True:
        chosen = rng.random(rungs) < 0.6
        a, b = ladder[chosen][:d], ladder[chosen ^ (rng.random(rungs) < 0.3)][:d]
        if len(a) and len(b) and not np.array_equal(a, b):
            return _Pair(a.tolist(), b.tolist(), d, float(np.abs([*a, *b]).max()))


def _random_lowering(rng: np.random.Generator) -> tuple[list[float], list[float], float]:
    """Lemma 34's a, b and varrho. The shared entries may be as close together as they like."""
    size = int(rng.integers(2, 13))
    shared = (10 ** rng.uniform(-2, 1) * rng.normal(size=size - 1)).tolist()
    varrho = math.log(size) + 3 + 10 ** rng.uniform(-6, 1.5)
    high = max(shared) - varrho - 10 ** rng.uniform(-6, 0.5)
    return [*shared, high], [*shared, high - 10 ** rng.uniform(-6, 1)], varrho


def _boundedness(pairs: Sequence[_Pair]) -> Trial:
    vectors = [pair.a for pair in pairs]
    size = max(map(len, vectors))
    padded = np.array([[*a, *[-math.inf] * (size - len(a))] for a in vectors])
    rho = np.array([pair.rho for pair in pairs])
    return Trial.of(np.abs(jax.jit(boltzmann)(padded)), rho, a=vectors, rho=rho)


def _differences(firsts: Sequence[list[float]], seconds: Sequence[list[float]]) -> np.ndarray:
    """boltz(first) - boltz(second), with 30 digits beyond those that the subtraction cancels."""
    import mpmath

    mp: Any = mpmath.mp.clone()
    differences = []
    for first, second in zip(firsts, seconds, strict=True):
        entries = {*first, *second}
        mp.dps = 30 + math.ceil((max(entries) - min(entries)) / math.log(10))
        weight = {x: mp.exp(x) for x in entries}
        one, other = (
            mp.fsum(weight[x] * x for x in vector) / mp.fsum(weight[x] for x in vector)
            for vector in (first, second)
        )
        differences.append(float(one - other))
    return np.array(differences)
