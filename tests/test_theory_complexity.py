"""The calculators of Appendix G and the measured Rademacher complexity, against slow oracles."""

import itertools
import math
from collections import Counter
from fractions import Fraction

import mpmath
import numpy as np
import pytest

from lmtheory.theory import _rademacher
from lmtheory.theory._complexity import covering_bound, dudley_bound, transformer_capacity, vc_bound
from lmtheory.theory._rademacher import memorizing_rademacher, rademacher


def log_of(fraction):
    return math.log(fraction.numerator) - math.log(fraction.denominator)


def enumerated(vectors):
    """The mean and the standard deviation of the supremum, over all signs."""
    size = len(vectors[0])
    suprema = [
        max(sum(s * x for s, x in zip(signs, vector, strict=True)) for vector in vectors) / size
        for signs in itertools.product([-1, 1], repeat=size)
    ]
    return np.mean(suprema), np.std(suprema)


def histories_of(corpus):
    return [tuple(document[:k]) for document in corpus for k in range(len(document))]


@pytest.mark.parametrize("scale", [Fraction(1), Fraction(3, 4), Fraction(1, 64)])
@pytest.mark.parametrize(
    ("samples", "dimension"),
    [(1, 1), (2, 1), (5, 3), (5, 5), (5, 9), (600, 1), (600, 40), (600, 310), (600, 599)],
)
def test_the_covering_sum_is_exact(scale, samples, dimension):
    found = covering_bound(float(2 * scale), samples, dimension, magnitude=2, signed=False)
    assert covering_bound(float(2 * scale), samples, dimension) == pytest.approx(found, abs=1e-13)
    exact = sum(math.comb(samples, i) / scale**i for i in range(1, dimension + 1))
    assert found.log_sum == pytest.approx(log_of(exact), rel=1e-13, abs=1e-13)
    assert found.log_sum < found.log_closed_form
    if dimension > samples:
        assert found.log_closed_form == math.inf
    else:
        closed = mpmath.log((mpmath.e * samples / (float(scale) * dimension)) ** dimension)
        assert found.log_closed_form == pytest.approx(float(closed))


def test_a_cover_allows_for_values_below_zero():
    """The constants -1, 0 and 1 need three centres within 0.4."""
    assert math.exp(covering_bound(0.4, 1, 1, magnitude=1).log_sum) >= 3


def test_the_covering_sum_at_sizes_that_overflow():
    samples = 10**40
    exact = sum(math.comb(samples, i) * 4**i for i in range(1, 51))
    assert covering_bound(0.5, samples, 50).log_sum == pytest.approx(math.log(exact), rel=1e-14)
    half = covering_bound(2, 10**9 + 1, 10**9 // 2).log_sum  # Half of all the subsets.
    assert half == pytest.approx(10**9 * math.log(2), rel=1e-14)
    vast = covering_bound(1e-300, 10**300, 10**200, magnitude=1e300)
    assert vast.log_sum == pytest.approx(vast.log_closed_form)


def test_dudleys_bound_for_a_power_law():
    """With ln N = 1 / lambda, the best u is 9 / n' and the integral is 2 sqrt(lambda)."""
    for samples, magnitude in (100, 1), (10**6, 3), (10**24, 1):
        found = dudley_bound(lambda scale: 1 / scale, samples, magnitude=magnitude)
        exact = 24 * math.sqrt(magnitude / 2 / samples) - 36 / samples
        assert found.bound == pytest.approx(exact, rel=1e-8, abs=0)
        assert found.cutoff == pytest.approx(9 / samples, rel=1e-9, abs=1e-29)


def test_dudleys_bound_at_its_ends():
    assert dudley_bound(lambda scale: 0.0, 10).bound == pytest.approx(0, abs=1e-15)
    assert dudley_bound(lambda scale: math.log(8), 400).bound == pytest.approx(
        6 * math.sqrt(math.log(8) / 400)
    )
    assert dudley_bound(lambda scale: math.inf, 10, magnitude=3) == (6, 1.5)
    cliff = dudley_bound(lambda scale: math.inf if scale < 0.1 else 1.0, 10_000)
    assert cliff == pytest.approx((0.4 + 0.12 * 0.4, 0.1))


def test_dudleys_bound_for_whole_covering_numbers():
    """N = k from 1 / (2 k) to 1 / (2 k - 2), so the best u is one of those ends."""
    area, values = 0.0, []
    for k in range(2, 200):
        area += math.sqrt(math.log(k)) * (1 / (2 * k - 2) - 1 / (2 * k))
        values.append(4 / (2 * k) + 12 / math.sqrt(25) * area)
    found = dudley_bound(lambda scale: math.log(math.ceil(1 / (2 * scale))), 25)
    assert found.bound == pytest.approx(min(values), rel=1e-4)


def test_dudleys_bound_lies_above_a_measured_complexity():
    vectors = np.random.default_rng(0).uniform(-1, 1, (50, 2000))
    bound = dudley_bound(lambda scale: math.log(50), 2000).bound
    assert bound / 20 < rademacher(vectors, draws=100).mean < bound


def test_the_vc_bound_is_a_whole_number():
    assert vc_bound(3, 5) == 84
    assert vc_bound(np.int32(2**30), 10**30) == 2**32 * (10**30 + 2)


@pytest.mark.parametrize(
    ("v", "n", "d", "documents", "histories"),
    [
        (1, 2, 1, 1, None),
        (4, 8, 3, 1000, None),
        (4, 8, 3, 1000, 17),
        (50_000, 512, 768, 10**9, None),
    ],
)
def test_the_transformers_capacity(v, n, d, documents, histories):
    m, samples = histories or v**n, documents * n
    size = v * d**2 * (d + m) * (n**2 + d * n + v * d + v * m)
    rate = 3 * mpmath.sqrt(size) * mpmath.log(samples) / mpmath.sqrt(samples)
    exact = [float(mpmath.log(x)) for x in (v ** (n + 1), (2 * m + d) * v, 5 * size, rate)]
    found = transformer_capacity(
        v, n, d, documents, histories=histories, constant=3, dimension_constant=5
    )
    assert found == pytest.approx(exact, rel=1e-13)


def test_the_complexity_of_a_finite_set():
    vectors = np.random.default_rng(0).normal(size=(5, 8))
    mean, deviation = enumerated(vectors.tolist())
    found = rademacher(vectors, draws=20_000)
    assert abs(found.mean - mean) < 5 * found.standard_error
    assert found.standard_error == pytest.approx(deviation / math.sqrt(20_000), rel=0.05)
    assert rademacher(list(itertools.product([-1, 1], repeat=4))) == (1, 0, 4)


def test_the_complexity_of_memorising_is_that_of_every_table():
    corpus = [[0, 1, 1], [0, 1, 0], [1, 1], [], [0]]
    histories = histories_of(corpus)
    distinct = sorted(set(histories))
    tables = itertools.product([0, 1], repeat=len(distinct))
    mean, deviation = enumerated([[x[distinct.index(h)] for h in histories] for x in tables])
    found = memorizing_rademacher(corpus, draws=20_000)
    assert found.samples == 9
    assert abs(found.mean - mean) < 5 * found.standard_error
    assert found.standard_error == pytest.approx(deviation / math.sqrt(20_000), rel=0.05)


def test_the_complexity_of_memorising_a_larger_corpus(monkeypatch):
    """k signs have a mean positive part of ceil(k / 2) binomial(k, floor(k / 2)) / 2^k."""
    monkeypatch.setattr(_rademacher, "WORKING_ELEMENTS", 1000)
    corpus = np.random.default_rng(0).choice([0, 1, 2**31 - 2], (300, 8))
    visits = Counter(histories_of(corpus.tolist())).values()
    exact = sum((k + 1) // 2 * math.comb(k, k // 2) / 2**k for k in visits) / corpus.size
    found = memorizing_rademacher(corpus, draws=2001)
    assert abs(found.mean - exact) < 5 * found.standard_error < 0.01 * exact
    assert exact < math.sqrt(len(visits) / corpus.size) / 2


def test_a_seed_fixes_the_estimate():
    for estimate in rademacher, memorizing_rademacher:
        first, again, other = (estimate([[0, 1], [1, 1]], seed=seed) for seed in (3, 3, 4))
        assert first == again != other


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda: dudley_bound(3.0, 10), TypeError, "function of the scale"),
        (lambda: dudley_bound(lambda scale: -1, 10), ValueError, "at least one member"),
        (lambda: dudley_bound(lambda scale: math.nan, 10), ValueError, "is nan"),
        (lambda: dudley_bound(abs, 0), ValueError, "samples must be at least 1"),
        (lambda: dudley_bound(abs, 10**301), ValueError, "limit"),
        (lambda: dudley_bound(abs, 5, magnitude=0), ValueError, "magnitude"),
        (lambda: covering_bound(0, 5, 2), ValueError, "scale"),
        (lambda: covering_bound(2.5, 5, 2), ValueError, "above the range"),
        (lambda: covering_bound(0.5, 5.0, 2), TypeError, "whole number"),
        (lambda: covering_bound(0.5, 5, 0), ValueError, "dimension"),
        (lambda: covering_bound(2, 10**20, 6 * 10**19), ValueError, "The sum would hold"),
        (lambda: vc_bound(0, 5), ValueError, "parameters"),
        (lambda: vc_bound(2, True), TypeError, "operations"),
        (lambda: transformer_capacity(4, 1, 2, 1), ValueError, "length must be at least 2"),
        (lambda: transformer_capacity(4, 2, 2, 9, histories=0), ValueError, "histories"),
        (lambda: transformer_capacity(4, 2, 2, 9, constant=-1), ValueError, "constant"),
        (lambda: rademacher([1.0, 2.0]), ValueError, r"\[vector, sample\]"),
        (lambda: rademacher([[1.0], [math.inf]]), ValueError, r"vectors\[1\] is not finite"),
        (lambda: rademacher([[1.0]], draws=1), ValueError, "draws"),
        (lambda: rademacher([[1.0]], draws=10**12), ValueError, "Lower draws"),
        (lambda: rademacher([[1.0]], seed=-1), ValueError, "seed"),
        (lambda: memorizing_rademacher([[0.5]]), TypeError, "integer ids"),
        (lambda: memorizing_rademacher([[-1, -1]]), ValueError, "no tokens"),
        (lambda: memorizing_rademacher([0, 1]), ValueError, "document, time"),
        (lambda: memorizing_rademacher([[0, -1, 1]]), ValueError, "padded on the right"),
    ],
)
def test_bad_input(call, error, message):
    with pytest.raises(error, match=message):
        call()
