"""Mixture weights that minimise a convex loss, with intervals."""

import warnings
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np
from jaxtyping import Bool, Float

from .intervals import FEWEST, margins

Weights = Float[np.ndarray, " strategy"]

_MOST_STEPS = 200
_ALIKE = 1e-3
"""If moving all the weight costs less than this share of a unit of loss, the data cannot say."""


class Local(NamedTuple):
    """A mean loss near some weights."""

    slopes: Float[np.ndarray, "sequence strategy"]
    """Each sequence's part of the gradient."""
    curvatures: Float[np.ndarray, "sequence strategy strategy"]


def fit(
    names: Sequence[str],
    loss: Callable[[Weights], float],
    local: Callable[[Weights], Local],
    unit: float = 1.0,
) -> tuple[dict[str, float], float, dict[str, float], dict[str, float]]:
    """The best weights, their loss, and the two ends of their 95% intervals.

    Newton's method ends in a few steps, and reaches weights of exactly 0, which EM only nears.
    """
    weights = np.full(len(names), 1 / len(names))
    value, near = loss(weights), local(weights)
    alike = _alike(names, near.curvatures.sum(axis=0) / unit)
    for _ in range(_MOST_STEPS):
        step = _newton(weights, *(x.sum(axis=0) for x in near)) - weights
        trials = (weights + step / 2**halvings for halvings in range(40))
        better = next(((x, found) for x in trials if (found := loss(x)) < value), None)
        if better is None or np.abs(step).max() < 1e-10:
            break
        weights, value = better
        near = local(weights)
    if len(near.slopes) < FEWEST:
        low = high = np.full(len(names), np.nan)
    else:
        low, high = _intervals(weights, near)
        # Any one of the strategies that agree may hold all their weight, or none of it.
        low, high = np.where(alike, 0.0, low), np.where(alike, min(high[alike].sum(), 1), high)
    best, low, high = (dict(zip(names, x.tolist(), strict=True)) for x in (weights, low, high))
    return best, value, low, high


def _intervals(weights: Weights, near: Local) -> tuple[Weights, Weights]:
    """How far each weight moves when the gradient, a sum over sequences, is off by its margin."""
    slope, curvature = (x.sum(axis=0) for x in near)
    (matrix, scale), num = _definite(curvature), len(near.slopes)
    # The fit bends to a sequence that weighs much, which hides its pull. So each is measured
    # against a fit without it, as in the jackknife.
    rest, everyone = matrix - near.curvatures / scale, np.ones(len(weights), bool)
    pulls = np.einsum("sij,sj->si", _responses(rest, everyone), near.slopes - slope / num) @ matrix
    pulls -= pulls.mean(axis=0)
    # If one sequence holds a fifth of the curvature in some direction, it is as if there were five.
    shares = np.linalg.eigvals(_responses(matrix, everyone) @ near.curvatures / scale).real
    freedom = 1 / max(shares.max(), 1 / (num - 1))
    found = [weights]
    for index, own in enumerate(np.eye(len(weights), dtype=bool)):
        # A weight of 0 may or may not stay there, which changes what moves this one the most.
        for free in everyone, (weights > 0) | own:
            moves = pulls @ _responses(matrix, free)[index]
            if size := moves @ moves:
                for margin in margins(num * moves[None], 0.95, np.array([num]), freedom)[:, 0]:
                    pulled = slope + margin * (moves @ pulls) / size
                    found.append(_newton(weights, pulled, curvature))
    # A long tail that shows in one weight drags the others with it.
    return np.min(found, axis=0), np.max(found, axis=0)


def _responses(
    matrix: Float[np.ndarray, "*batch strategy strategy"], free: Bool[np.ndarray, " strategy"]
) -> Float[np.ndarray, "*batch strategy strategy"]:
    """The inverse of a curvature, over the moves of the `free` weights that keep their sum."""
    from scipy import linalg

    moves = np.eye(len(free))[:, free] @ linalg.null_space(np.ones((1, free.sum())))
    return moves @ np.linalg.inv(moves.T @ matrix @ moves) @ moves.T


def _definite(curvature: np.ndarray) -> tuple[np.ndarray, float]:
    """The curvature as a positive definite matrix, in units of the number beside it."""
    scale = max(np.diag(curvature).min(), 1e-12 * np.trace(curvature)) or 1.0
    # A constant changes nothing on the simplex, and a ridge settles what the data leave open.
    return curvature / scale + 1 + 1e-9 * np.diag(1 + np.diag(curvature) / scale), scale


def _newton(weights: Weights, slope: Weights, curvature: np.ndarray) -> Weights:
    """The least of the quadratic model on the simplex, as the point of a hull nearest to 0."""
    from scipy import linalg, optimize

    size, (matrix, scale) = len(weights), _definite(curvature)
    root = linalg.cholesky(matrix)
    target = root @ weights - linalg.solve_triangular(
        root, (slope - slope @ weights) / scale, trans=1
    )
    corners = np.vstack([root - target[:, None], np.ones(size)])
    found = optimize.nnls(corners, np.eye(size + 1)[-1], maxiter=100 * size)[0]
    return found / found.sum()


def _alike(names: Sequence[str], curvature: np.ndarray) -> Bool[np.ndarray, " strategy"]:
    """The strategies whose weights the data cannot settle, which a warning names."""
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
    return involved
