"""Mixture weights that minimise a convex loss, with intervals."""

import warnings
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np
from jaxtyping import Float

from .intervals import resamples

Weights = Float[np.ndarray, " strategy"]

_MOST_STEPS = 200
_ALIKE = 1e-3
"""If moving all the weight costs less than this share of a unit of loss, the data cannot say."""


class Local(NamedTuple):
    """A mean loss near some weights."""

    slopes: Float[np.ndarray, "sequence strategy"]
    """Each sequence's part of the gradient."""
    curvature: Float[np.ndarray, "strategy strategy"]


def fit(
    names: Sequence[str],
    loss: Callable[[Weights], float],
    local: Callable[[Weights], Local],
    unit: float = 1.0,
) -> tuple[dict[str, float], float, dict[str, float], dict[str, float]]:
    """The best weights, their loss, and the two ends of their 95% intervals.

    Newton's method ends in a few steps, and reaches weights of exactly 0, which EM only nears. The
    intervals resample whole sequences, and take one such step for each resample.
    """
    weights = np.full(len(names), 1 / len(names))
    value, near = loss(weights), local(weights)
    _warn_if_alike(names, near.curvature / unit)
    for _ in range(_MOST_STEPS):
        step = _newton(weights, near.slopes.sum(axis=0), near.curvature) - weights
        trials = (weights + step / 2**halvings for halvings in range(40))
        better = next(((x, found) for x in trials if (found := loss(x)) < value), None)
        if better is None or np.abs(step).max() < 1e-10:
            break
        weights, value = better
        near = local(weights)
    rounds = resamples(len(near.slopes), 400)
    again = [_newton(weights, times @ near.slopes, near.curvature) for times in rounds]
    low, high = np.quantile(again, [0.025, 0.975], axis=0)
    ends = weights, np.minimum(low, weights), np.maximum(high, weights)
    best, low, high = (dict(zip(names, x.tolist(), strict=True)) for x in ends)
    return best, value, low, high


def _newton(weights: Weights, slope: Weights, curvature: np.ndarray) -> Weights:
    """The least of the quadratic model on the simplex, as the point of a hull nearest to 0."""
    from scipy import linalg, optimize

    size, scale = len(weights), max(np.diag(curvature).min(), 1e-12 * np.trace(curvature)) or 1.0
    # A constant changes nothing on the simplex, and a ridge settles what the data leave open.
    matrix = curvature / scale + 1 + 1e-9 * np.diag(1 + np.diag(curvature) / scale)
    root = linalg.cholesky(matrix)
    target = root @ weights - linalg.solve_triangular(
        root, (slope - slope @ weights) / scale, trans=1
    )
    corners = np.vstack([root - target[:, None], np.ones(size)])
    found = optimize.nnls(corners, np.eye(size + 1)[-1], maxiter=100 * size)[0]
    return found / found.sum()


def _warn_if_alike(names: Sequence[str], curvature: np.ndarray) -> None:
    from scipy import linalg

    moves = linalg.null_space(np.ones((1, len(names))))
    costs, directions = np.linalg.eigh(moves.T @ curvature @ moves)
    involved = np.abs(moves @ directions[:, costs < _ALIKE]).max(axis=1, initial=0) > 0.1
    if involved.any():
        alike = ", ".join(repr(name) for name, x in zip(names, involved, strict=True) if x)
        warnings.warn(
            f"The strategies {alike} cannot be told apart on these sequences, so only the sum of "
            "their weights means anything. Drop one, or use sequences on which they disagree.",
            stacklevel=4,
        )
