"""Lemmas 30, 35, 41 and 48 to 50, which Jiao et al. (2026) quote from other work."""

import functools
import itertools
import math
from collections.abc import Sequence
from fractions import Fraction

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Int

from ..._predictors.predictor import relative_entropy
from ...nn import interpolate, separating_direction
from .._complexity import covering_bound, dudley_bound, vc_bound
from .._conjectures.draw import Draw
from .._conjectures.traced import Sides, search_trials
from .._trial import Evidence, Trial

_CASES = 100
_REPEATS = 256
_FIT = 1e-7
"""What float64 may leave of an exact fit to values of size 1."""

Functions = Int[np.ndarray, "function sample"]
"""A finite class, by its values on the samples. Integers keep every comparison exact."""


def pinsker(divergence: Array) -> Array:
    return jnp.sqrt(jnp.maximum(divergence, 0.0) / 2)


def key_scale(size: int, width: int, gap: float, least_norm: float) -> float:
    """|u . u'| of Lemma 35, for kappa = 1."""
    return (size + 1) ** 4 * math.pi * width / 8 / (gap * least_norm)


def enough_weights(samples: int, width: int) -> int:
    return 2 * samples + width


def lemma_30(seed: int) -> Evidence:
    def generate(draw: Draw) -> tuple[Array, Array]:
        return draw.log_law(4), draw.log_law(4)

    def inequalities(logs: tuple[Array, Array]) -> dict[str, Sides]:
        distance = jnp.abs(jnp.exp(logs[0]) - jnp.exp(logs[1])).sum() / 2
        divergence = jnp.asarray(relative_entropy(*logs))
        return {
            "30": (distance, pinsker(divergence)),
            "30: with nine tenths of the KL": (distance, pinsker(0.9 * divergence)),
        }

    return Evidence([search_trials(generate, inequalities, 4096, 50, seed)["30"]])


def lemma_35(seed: int) -> Evidence:
    """Some direction keeps every token's scores for two different tokens more than kappa apart."""
    rng, trials = np.random.default_rng(seed), []
    for size, width in rng.integers([2, 1], [8, 5], (_CASES, 2)).tolist():
        points = _lattice(rng, size, width)
        along = points @ separating_direction(points, tries=64, seed=seed).vector
        norms, (first, second) = np.linalg.norm(points, axis=1), np.triu_indices(size, 1)
        gap = np.linalg.norm(points[first] - points[second], axis=1).min()
        least = np.abs(along[first] - along[second]).min() * np.abs(along).min()
        share = math.sqrt(8 / (math.pi * width)) / (size + 1) ** 2
        promised = np.array([1.0, share])
        found = key_scale(size, width, gap, norms.min()) * least, np.abs(along / norms).min()
        mutants = {
            "without the powers of |V| + 1": (promised * [(size + 1) ** 4, (size + 1) ** 2], found)
        }
        trials.append(Trial.of(promised, np.array(found), mutants, tokens=[points] * 2))
    return Evidence([Trial.merge(*trials)])


def lemma_41(seed: int) -> Evidence:
    """A ReLU layer fits any values. Its units share one direction, which is counted once."""
    rng, trials = np.random.default_rng(seed), []
    for size, width in rng.integers([2, 1], [9, 5], (_CASES, 2)).tolist():
        points, values = _lattice(rng, size, width), rng.normal(size=(size, 1))
        layer = interpolate(points, values, seed=seed)
        first, bias, second = map(np.asarray, (layer.first, layer.first_bias, layer.second))
        # The last unit bends the line beyond the last point, so the fit must not need it.
        units = np.maximum(points @ first + bias[None], 0)[:, :-1]
        fitted = units @ second[:-1] + float(np.asarray(layer.second_bias)[0])
        error = np.abs(fitted - values).max()
        weights = np.unique(first, axis=1).size + 2 * units.shape[1] + 1
        sides = np.array([[error, weights], [_FIT, enough_weights(size, width)]])
        fewer = np.abs(fitted - units[:, -1:] @ second[-2:-1] - values).max()
        mutants = {
            "with M + d weights": (weights, size + width),
            "with one unit fewer": (fewer, _FIT),
        }
        trials.append(Trial.of(sides[0], sides[1], mutants, points=[points] * 2))
    return Evidence([Trial.merge(*trials)])


def lemma_48(seed: int) -> Evidence:
    """The Rademacher complexity of small classes, over all signs, against their exact covers.

    Each of two points is sampled many times, so its sum of signs is binomial. With fewer samples
    the bound is above half the range of the values, which always holds. Such cases do not count.
    """
    from scipy.stats import binom

    rng, trials, samples = np.random.default_rng(seed), [], 2 * _REPEATS
    heads = np.arange(_REPEATS + 1)
    sums, chances = 2 * heads - _REPEATS, binom.pmf(heads, _REPEATS, 0.5)
    for size in rng.integers(2, 6, _CASES).tolist():
        functions = rng.integers(-4, 5, (size, 2))
        first, second = functions.T[..., None] * sums
        complexity = chances @ (first[:, :, None] + second[:, None]).max(axis=0) @ chances / samples
        # Values are whole numbers, so a cover of radius x depends only on the whole part of 2 x.
        logs = [math.log(cover(functions, spread)) for spread in range(5)]
        bound, without = (
            dudley_bound(lambda x, logs=logs, by=by: logs[int(2 * x)] / by**2, samples, magnitude=4)
            for by in (1, 12)
        )
        if bound.bound < np.ptp(functions, axis=0).mean() / 2:
            mutants = {"without the factor 12": (complexity, without.bound)}
            trials.append(Trial.of(complexity, bound.bound, mutants, functions=[functions]))
    return Evidence([Trial.merge(*trials)])


def lemma_49(seed: int) -> Evidence:
    """Exact covers and pseudo-dimensions of small classes, with B = 5 and scales up to B."""
    rng = np.random.default_rng(seed)

    def trial(functions: Functions, scale: int, corrected: bool) -> Trial:
        size = functions.shape[1], max(pseudo_dimension(functions), 1)
        bound = math.exp(covering_bound(scale, *size, magnitude=5, signed=corrected).log_sum)
        fewest = cover(functions, 2 * scale)
        mutants = {"with n' = D = 1": (fewest, 5 * (1 + corrected) / scale)}
        return Trial.of(fewest, bound, mutants, functions=[functions], scale=[scale])

    shapes = rng.integers([2, 1, 1], [8, 4, 6], (_CASES, 3)).tolist()
    square = np.array([[0, 0], [0, 5], [5, 0], [5, 5]])  # Its cover needs the power D.
    signed = [(np.array([[-5], [0], [5]]), 2), (2 * square - 5, 4)]
    signed += [(rng.integers(-5, 6, shape), scale) for *shape, scale in shapes]
    positive = [(square, 2)] + [(rng.integers(6, size=shape), scale) for *shape, scale in shapes]
    printed, narrow, corrected = (
        Trial.merge(*(trial(*case, corrected) for case in cases))
        for cases, corrected in ((signed, False), (positive, False), (signed, True))
    )
    return Evidence([printed, narrow], corrected, ["values from -B to B", "values from 0 to B"])


def lemma_50(seed: int) -> Evidence:
    """Programs that read a label off the binary digits of their parameters, and so shatter much.

    Their operations are counted as they run. Nothing here is random.
    """
    trials = []
    for parameters, digits in itertools.product(range(1, 10), repeat=2):
        if parameters * digits <= 9:
            inputs = list(itertools.product(range(parameters), range(digits)))
            grid = [Fraction(x, 2**digits) for x in range(2**digits)]
            runs = [
                [_digit(weights, *x) for x in inputs]
                for weights in itertools.product(grid, repeat=parameters)
            ]
            labels, operations = np.moveaxis(np.array(runs), 2, 0)
            shattered = len(inputs) * (len(np.unique(labels, axis=0)) == 2 ** len(inputs))
            bound = vc_bound(parameters, int(operations.max()))
            mutants = {"without the factor t + 2": (shattered, 4 * parameters)}
            numbers = {"parameters": [parameters], "digits": [digits]}
            trials.append(Trial.of(shattered, bound, mutants, **numbers))
    return Evidence([Trial.merge(*trials)])


def cover(functions: Functions, spread: int) -> int:
    """The fewest balls of diameter `spread` that hold the class. Their centres may be anywhere."""

    @functools.cache
    def fewest(left: tuple[int, ...]) -> int:
        if not left:
            return 0
        return 1 + min(
            fewest(tuple(x for x in left[1:] if x not in group))
            for group in _subsets(left[1:])
            if np.ptp(functions[[left[0], *group]], axis=0).max() <= spread
        )

    return fewest(tuple(range(len(functions))))


def pseudo_dimension(functions: Functions) -> int:
    def shatters(values: Functions) -> bool:
        return 2 ** values.shape[1] <= len(values) and any(
            len(set(map(bytes, values > np.array([levels])))) == 2 ** len(levels)
            for levels in itertools.product(*map(set, values.T.tolist()))
        )

    samples = _subsets(range(functions.shape[1]))[1:]
    return max((len(x) for x in samples if shatters(functions[:, x])), default=0)


def _subsets(items: Sequence[int]) -> list[tuple[int, ...]]:
    return [x for size in range(len(items) + 1) for x in itertools.combinations(items, size)]


def _digit(weights: Sequence[Fraction], which: int, place: int) -> tuple[int, int]:
    """A binary digit of one parameter, and the arithmetic, comparisons and output that it took."""
    value, digit, operations = weights[which], 0, which + 2  # To find the parameter, and to answer.
    for _ in range(place + 1):
        digit = int(2 * value >= 1)
        value, operations = 2 * value - digit, operations + 3 + digit
    return digit, operations


def _lattice(rng: np.random.Generator, size: int, width: int) -> np.ndarray:
    """Distinct points, none of them 0."""
    points = np.unravel_index(rng.choice(8**width, size, replace=False), (8,) * width)
    return np.stack(points, axis=1) - 3.5
