"""The formulas of Appendix G of Jiao et al. (2026), as calculators. Logs are natural."""

import math
from collections.abc import Callable
from fractions import Fraction
from typing import Any, NamedTuple

import numpy as np

from .._arguments.limits import (
    WORKING_ELEMENTS,
    check_size,
    count,
    positive,
    require,
    require_float64,
)

MAX_SAMPLES = 10**300

_NEGLIGIBLE = 72.0
"""A term this many nats below the largest is left out of a sum."""


class Dudley(NamedTuple):
    """Lemma 48's bound on the Rademacher complexity."""

    bound: float
    cutoff: float
    """The u that attains it."""


class Covering(NamedTuple):
    """Lemma 49's two bounds on the log of a uniform covering number."""

    log_sum: float
    """ln of the sum, over i from 1 to D, of binomial(n', i) (B / lambda)^i."""
    log_closed_form: float
    """D ln(e n' B / (lambda D)), or `inf` if n' < D, where it is not a bound."""


class Capacity(NamedTuple):
    """The size of the transformer that memorises, and of its class."""

    log_stated_width: float
    """ln V^(n+1): the width in Theorem 42's statement."""
    log_proof_width: float
    """ln((2 M + d) V): the width that its proof builds."""
    log_pseudo_dimension: float
    """ln(dimension_constant * S), with S = V d^2 (d + M) (n^2 + d n + V d + V M)."""
    log_rademacher: float
    """ln(constant * sqrt(S) ln(N n) / sqrt(N n)). No class in [0, 1] has more than ln(1 / 2)."""


def dudley_bound(
    log_covering: Callable[[float], float], samples: int, *, magnitude: float = 1.0
) -> Dudley:
    """The least 4 u + 12 / sqrt(n') * the integral of sqrt(ln N) from u to B / 2: Lemma 48.

    The derivative in u changes sign where ln N(u) = n' / 9, which bisection finds. The quadrature's
    estimate of its own error is added to the result.

    Args:
        log_covering: ln N(lambda), for lambda up to B / 2. It must not rise with lambda, and may
            be `inf`.
        samples: The number n' of samples.
        magnitude: B, the largest absolute value of a function in the class.

    Returns:
        The bound, and the u that gives it.
    """
    from scipy.integrate import quad

    require_float64("lt.theory")
    if not callable(log_covering):
        raise TypeError(f"log_covering must be a function of the scale, but is {log_covering!r}.")
    root, half = math.sqrt(_samples(samples)), positive(magnitude, "magnitude") / 2

    def slope(log_share: float) -> float:
        """The integrand at lambda = e^log_share * B / 2."""
        scale = half * math.exp(log_share)
        value = float(log_covering(scale))
        if not value >= 0:
            raise ValueError(
                f"log_covering({scale:g}) is {value}, but a cover has at least one member."
            )
        return 12 * math.sqrt(value) / root

    low, high = -math.log(root) - 40, 0.0  # Any lower, and 4 u is lost in rounding.
    for _ in range(64):
        middle = (low + high) / 2
        low, high = (middle, high) if slope(middle) > 4 else (low, middle)
    # `high` never moved, so the bound falls all the way to u = B / 2, where the integral is empty.
    if not high:
        return Dudley(4 * half, half)
    area, error = quad(
        lambda x: slope(x) * math.exp(x), high, 0, epsabs=0, epsrel=1e-10, limit=500, full_output=1
    )[:2]
    cutoff = half * math.exp(high)
    return Dudley(4 * cutoff + half * (area + error), cutoff)


def covering_bound(
    scale: float, samples: int, dimension: int, *, magnitude: float = 1.0, signed: bool = True
) -> Covering:
    """How many functions cover a class on some samples, within a radius: Lemma 49, corrected.

    N(lambda) <= sum_i binomial(n', i) (R / lambda)^i <= (e n' R / (lambda D))^D, where R is the
    length of the range of the values. Only the O(sqrt(n')) terms near the largest are added.

    Args:
        scale: The radius lambda of the cover, at most R.
        samples: The number n' of samples.
        dimension: The pseudo-dimension D of the class.
        magnitude: The paper's B, which no value passes in size.
        signed: Whether the values run from -B to B, so that R = 2 B. If they run from 0 to B, as
            probabilities do, R = B.

    Returns:
        The logs of the sum and of its closed form.
    """
    require_float64("lt.theory")
    scale, magnitude = positive(scale, "scale"), positive(magnitude, "magnitude")
    samples, dimension = _samples(samples), count(dimension, "dimension", 1)
    require(signed, bool, "signed")
    sides = 2 if signed else 1
    if scale > sides * magnitude:
        raise ValueError(
            f"scale is {scale:g}, above the range of the values, {sides * magnitude:g}. One "
            "function covers the class there, and the formula does not apply."
        )
    log_ratio = math.log(sides) + math.log(magnitude) - math.log(scale)
    closed = math.inf
    if dimension <= samples:
        closed = dimension * (1 + math.log(samples / dimension) + log_ratio)
    if dimension >= samples:  # All of (1 + R / lambda)^n' but its first term.
        whole = samples * float(np.logaddexp(0, log_ratio))
        return Covering(whole + math.log1p(-math.exp(-whole)), closed)
    # The largest term is at the binomial's mode. A float would misplace it for a huge n'.
    share = 1 / (1 + Fraction(scale) / (sides * Fraction(magnitude)))
    peak = min(dimension, math.floor((samples + 1) * share))
    return Covering(_log_binomial_sum(samples, dimension, log_ratio, peak), closed)


def vc_bound(parameters: int, operations: int) -> int:
    """4 d (t + 2), for d parameters and t arithmetic operations and comparisons: Lemma 50.

    An exponential is not among those operations, so a softmax is not covered.

    Args:
        parameters: d.
        operations: t.

    Returns:
        A bound on the VC dimension.
    """
    require_float64("lt.theory")
    return 4 * count(parameters, "parameters", 1) * (count(operations, "operations", 1) + 2)


def transformer_capacity(
    vocab_size: int,
    length: int,
    width: int,
    documents: int,
    *,
    histories: int | None = None,
    constant: float = 1.0,
    dimension_constant: float = 1.0,
) -> Capacity:
    """sqrt(V d^2 (d + M) (n^2 + d n + V d + V M)) ln(N n) / sqrt(N n): Theorem 51, as printed.

    The widths of Theorem 42 come with it. The proof applies Lemma 50 to a softmax, which that lemma
    does not cover, so these are the paper's figures and not guarantees.

    Args:
        vocab_size: V.
        length: The number n of tokens in a document.
        width: The size d of an embedding.
        documents: Their number N.
        histories: The number M of histories to memorise, by default V^n.
        constant: The factor that the bound on the Rademacher complexity leaves unstated.
        dimension_constant: The one that the pseudo-dimension leaves unstated.

    Returns:
        The logs of the dimension, the complexity and the widths.
    """
    require_float64("lt.theory")
    vocab_size, length = count(vocab_size, "vocab_size", 1), count(length, "length", 1)
    width, documents = count(width, "width", 1), count(documents, "documents", 1)
    log_samples = math.log(_samples(documents * length, "documents * length", 2))
    log_v, log_d = math.log(vocab_size), math.log(width)
    log_m = length * log_v if histories is None else math.log(count(histories, "histories", 1))
    log_weights = log_v + np.logaddexp(log_d, log_m)
    log_size = log_weights + 2 * log_d
    log_size += np.logaddexp(math.log(length * (length + width)), log_weights)
    log_rate = math.log(log_samples) - log_samples / 2
    return Capacity(
        (length + 1) * log_v,
        float(log_v + np.logaddexp(math.log(2) + log_m, log_d)),
        float(math.log(positive(dimension_constant, "dimension_constant")) + log_size),
        float(math.log(positive(constant, "constant")) + log_size / 2 + log_rate),
    )


def _samples(value: Any, name: str = "samples", least: int = 1) -> int:
    samples = count(value, name, least)
    if samples > MAX_SAMPLES:
        raise ValueError(f"{name} is above the limit of 10^300.")
    return samples


def _log_binomial_sum(samples: int, last: int, log_ratio: float, peak: int) -> float:
    """ln of the sum of binomial(samples, i) e^(i log_ratio) for i from 1 to `last`.

    The log of a term is concave in i, with a second difference below -4 / (samples + 2). That, or
    the first step down from the largest term, which is at `peak`, says how many terms matter.
    """
    import mpmath

    reach = math.sqrt(_NEGLIGIBLE / 2 * (samples + 2)) + 1
    fall = math.log((samples - peak + 1) / peak) + log_ratio
    below = min(peak - 1, math.ceil(min(reach, _NEGLIGIBLE / fall) if fall > 0 else reach))
    above = min(last - peak, math.ceil(reach))
    remedy = "A dimension of `samples` gives a larger sum, at no cost."
    check_size((below + above,), "The sum", remedy, 4 * WORKING_ELEMENTS)
    # Each term is found from its neighbour's ratio, so only the largest needs a binomial itself.
    offsets = np.arange(-below, above, dtype=float)
    steps = np.log((float(samples - peak) - offsets) / (float(peak + 1) + offsets)) + log_ratio
    terms = np.concatenate([-np.cumsum(steps[:below][::-1]), np.cumsum(steps[below:])])

    # The log-gammas are of size n' ln n' and mostly cancel, so the precision grows with n'.
    mp: Any = mpmath.mp.clone()
    mp.prec = samples.bit_length() + 80
    ways = mp.loggamma(samples + 1) - mp.loggamma(peak + 1) - mp.loggamma(samples - peak + 1)
    return float(ways) + peak * log_ratio + math.log1p(np.exp(terms).sum())
