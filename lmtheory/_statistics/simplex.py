"""Mixture weights that minimise a convex loss, with intervals."""

import warnings
from collections.abc import Callable, Sequence
from typing import NamedTuple, final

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
        step = Quadratic(weights, near).pushed() - weights
        # Both ends of the step are on the simplex, so every part of it is too.
        trials = (weights + step / 2**halvings for halvings in range(40))
        better = next(((x, found) for x in trials if (found := loss(x)) < value), None)
        if better is None or np.abs(step).max() < 1e-10:
            break
        weights, value = better
        near = local(weights)
    if len(near.slopes) < FEWEST:
        low = high = np.full(len(names), np.nan)
    else:
        low, high = Quadratic(weights, near).intervals()
        # Any one of the strategies that agree may hold all their weight, or none of it.
        low, high = np.where(alike, 0.0, low), np.where(alike, min(high[alike].sum(), 1), high)
    best, low, high = (dict(zip(names, x.tolist(), strict=True)) for x in (weights, low, high))
    return best, value, low, high


@final
class Quadratic:
    """A loss near some weights, which stay at 0 or above, and keep some weighted sums.

    `sums` has a row for each such sum, and no weight is in two. By default the one sum is of all.
    """

    def __init__(self, weights: Weights, near: Local, sums: np.ndarray | None = None) -> None:
        from scipy import linalg

        self._weights, self._near = weights, near
        self._sums = np.ones((1, len(weights))) if sums is None else sums
        self._sums = self._sums / self._sums.max(axis=1, keepdims=True)
        slope, curvature = (x.sum(axis=0) for x in near)
        self._scale = max(np.diag(curvature).min(), 1e-12 * np.trace(curvature)) or 1.0
        curvature = curvature / self._scale
        # A sum's square changes nothing while it is kept. A ridge settles what the data leave open.
        self._matrix = (
            curvature + self._sums.T @ self._sums + 1e-9 * np.diag(1 + np.diag(curvature))
        )
        self._slope, self._root = slope, linalg.cholesky(self._matrix)

    def pushed(self, push: Weights | float = 0.0) -> Weights:
        """The weights of least loss, once this is added to its slope."""
        from scipy import linalg, optimize

        weights, sums, slope = self._weights, self._sums, self._slope + push
        totals = sums @ weights
        slope = slope - ((sums > 0) @ (slope * weights) / totals) @ sums
        # With the matrix as R'R, the quadratic is |R w - target|^2 / 2 up to a constant, which
        # non-negative least squares solves exactly.
        target = self._root @ weights - linalg.solve_triangular(
            self._root, slope / self._scale, trans=1
        )
        # The sums are held by rows that outweigh all others, and what is left is scaled away.
        heavy = 1e6 * max(np.abs(self._root).max(), np.abs(target).max()) / totals[:, None]
        rows = np.vstack([heavy * sums, self._root])
        found = optimize.nnls(
            rows, np.append(heavy[:, 0] * totals, target), maxiter=100 * len(rows)
        )[0]
        return found / np.where(sums.any(axis=0), (sums @ found / totals) @ (sums > 0), 1.0)

    def intervals(self) -> tuple[Weights, Weights]:
        """How far each weight moves when the slope, a sum over sequences, is off by its margin."""
        weights, near, matrix = self._weights, self._near, self._matrix
        num, everyone = len(near.slopes), np.ones(len(weights), bool)
        # The fit bends to a sequence that weighs much, which hides its pull. So each is measured
        # against a fit without it, as in the jackknife.
        each, response = near.curvatures / self._scale, self._responses(matrix, everyone)
        without = self._responses(matrix - each, everyone)
        pulls = np.einsum("sij,sj->si", without, near.slopes - self._slope / num) @ matrix
        pulls -= pulls.mean(axis=0)
        # If one sequence holds a fifth of the curvature in some direction, they count as five.
        freedom = 1 / max(np.linalg.eigvals(response @ each).real.max(), 1 / (num - 1))
        found = [weights]
        for index, own in enumerate(np.eye(len(weights), dtype=bool)):
            # A weight of 0 may or may not stay there, which changes what moves this one the most.
            free = (weights > 0) | own
            for how in [response] if free.all() else [response, self._responses(matrix, free)]:
                moves = pulls @ how[index]
                if size := moves @ moves:
                    ends = margins(num * moves[None], 0.95, np.array([num]), freedom)[:, 0]
                    found += [self.pushed(margin * (moves @ pulls) / size) for margin in ends]
        # A long tail that shows in one weight drags the others with it.
        return np.min(found, axis=0), np.max(found, axis=0)

    def _responses(
        self, matrix: Float[np.ndarray, "*batch weight weight"], free: Bool[np.ndarray, " weight"]
    ) -> Float[np.ndarray, "*batch weight weight"]:
        """The inverse of a curvature, over the moves of the `free` weights that keep the sums."""
        from scipy import linalg

        moves = np.eye(len(free))[:, free] @ linalg.null_space(self._sums[:, free])
        return moves @ np.linalg.inv(moves.T @ matrix @ moves) @ moves.T


def _alike(names: Sequence[str], curvature: np.ndarray) -> Bool[np.ndarray, " strategy"]:
    """The strategies whose weights the data cannot settle, which a warning names."""
    from scipy import linalg

    # Only moves that keep the sum count. Those that cost almost nothing name the strategies.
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
