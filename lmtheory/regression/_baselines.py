"""The usual rules that a model is compared with. Each predicts every y from the pairs before it."""

import abc
from typing import Any, final

import equinox as eqx
import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array

from .._arguments.limits import WORKING_ELEMENTS, count, positive, require
from .._arguments.module import Module
from .._arguments.ours import built_in
from .._arguments.points import Points, as_points
from .._arguments.tables import TableLike
from .._execution.compiling import compiled
from .._execution.rows import on_flat
from .._numerics.arrays import in_pieces
from .._numerics.ties import first_maximum
from .._points.predictors import PointEstimate
from .._storage.saving import saved_as
from ._least_squares import least_squares
from ._priors import Gaussian


class _AbstractRule(Module):
    def predict(self, x: TableLike, y: TableLike, mask: Any = None) -> PointEstimate:
        """Guess each y from the pairs before it. With none, the guess is 0.

        Args:
            x: `[..., points, dimension]`.
            y: `[..., points]`.
            mask: False at the points to leave out.

        Returns:
            The guesses, as `.mean`.
        """
        points = as_points(x, y, mask)
        return PointEstimate(on_flat(self._means, points, points.y.shape[:-1]))

    @abc.abstractmethod
    def _one(self, points: Points) -> Array:
        """The guesses for one prompt."""

    @compiled
    def _means(self, points: Points) -> Array:
        if not points.y.size:
            return points.y
        num, time, size = points.x.shape
        width = max(1, WORKING_ELEMENTS // (time * (size + 1) ** 2))
        each = jax.vmap(self._one)
        with jax.default_matmul_precision("highest"):
            return in_pieces(lambda ids: each(Points(*(x[ids] for x in points))), num, width)


@saved_as("least-squares")
@built_in
@final
class LeastSquares(_AbstractRule):
    """The weights of least squared error and, among those, of least norm."""

    def _one(self, points: Points) -> Array:
        return least_squares(points, 0.0)


@saved_as("ridge", settings=["penalty"])
@built_in
@final
class Ridge(_AbstractRule):
    """The weights of least summed squared error plus `penalty` times their squared norm.

    Args:
        penalty: At least 0. For standard normal weights, the best is the variance of the noise.
    """

    penalty: float = eqx.field(static=True)

    def __init__(self, penalty: float) -> None:
        self.penalty = positive(penalty, "penalty", or_zero=True)

    def _one(self, points: Points) -> Array:
        if not self.penalty:
            return least_squares(points, 0.0)
        eps = float(jnp.finfo(points.x.dtype).eps)
        # Ridge is the posterior mean for standard normal weights, with the penalty as the noise
        # variance.
        means = Gaussian(points.x.shape[1], max(self.penalty**0.5, eps)).predict(*points).mean
        if self.penalty > eps**0.5:
            return means
        # Where an x repeats, that quick filter is off by its rounding over the penalty. It still
        # gives the gradient, which a decomposition of deficient rank lacks.
        exact = least_squares(lax.stop_gradient(points), self.penalty)
        return exact + (means - lax.stop_gradient(means))


@saved_as("averaging")
@built_in
@final
class Averaging(_AbstractRule):
    """The weights are the mean of y x, which is right on average for standard normal x."""

    def _one(self, points: Points) -> Array:
        return _descent(points, 1, 1.0)


@saved_as("gradient-descent", settings=["steps", "rate"])
@built_in
@final
class GradientDescent(_AbstractRule):
    """So many steps from weights of 0, on half the mean squared error of the pairs so far.

    Args:
        steps: The number of steps. One linear attention layer can take one.
        rate: The size of each.
    """

    steps: int = eqx.field(static=True)
    rate: float = eqx.field(static=True)

    def __init__(self, steps: int, rate: float = 0.1) -> None:
        self.steps, self.rate = count(steps, "steps"), positive(rate, "rate")

    def _one(self, points: Points) -> Array:
        return _descent(points, self.steps, self.rate)


def _descent(points: Points, steps: int, rate: float) -> Array:
    """The gradient needs only the sums of x x and y x, so no point is read twice."""

    def step(sums: tuple[Array, Array, Array], point: Points) -> tuple[tuple, Array]:
        (squares, products, seen), x = sums, jnp.where(point.mask, point.x, 0.0)
        size = rate / jnp.maximum(seen, 1)
        weights = lax.fori_loop(
            0, steps, lambda _, w: w + size * (products - squares @ w), jnp.zeros_like(x)
        )
        seen = jnp.where(point.mask, seen + 1, seen)
        return (squares + jnp.outer(x, x), products + point.y * x, seen), point.x @ weights

    zeros = jnp.zeros_like(points.x[0])
    return lax.scan(step, (jnp.outer(zeros, zeros), zeros, zeros[0]), points)[1]


@saved_as("nearest-neighbours", settings=["neighbours"])
@built_in
@final
class NearestNeighbours(_AbstractRule):
    """The mean y of the earlier points whose x is nearest, or of all while there are too few.

    Args:
        neighbours: How many. Garg et al. (2022) use 3.
    """

    neighbours: int = eqx.field(static=True)

    def __init__(self, neighbours: int = 3) -> None:
        self.neighbours = count(neighbours, "neighbours", 1)

    def _one(self, points: Points) -> Array:
        places = jnp.arange(len(points.y))

        def guess(place: Array) -> Array:
            usable = points.mask & (places < place)
            nearness = -jnp.sum((points.x - points.x[place][None]) ** 2, axis=1)
            _, nearest = lax.top_k(
                jnp.where(usable, nearness, -jnp.inf), min(self.neighbours, len(places))
            )
            # With too few earlier points, `top_k` fills up with unusable ones.
            used = usable[nearest].astype(points.y.dtype)
            return used @ points.y[nearest] / jnp.maximum(used.sum(), 1)

        return lax.map(guess, places)


@saved_as("greedy-tree", settings=["depth", "signs"])
@built_in
@final
class GreedyTree(_AbstractRule):
    """A regression tree that is grown from its root by the split of least squared error (CART).

    A split compares one coordinate with a threshold, halfway between two points. Of equally good
    splits, it takes the lowest coordinate and threshold. A leaf guesses the mean y of its points.

    Args:
        depth: The most splits from the root to a leaf.
        signs: Whether it sees only which coordinates are above 0, as the tasks of `Trees` do.
    """

    depth: int = eqx.field(static=True)
    signs: bool = eqx.field(static=True)

    def __init__(self, depth: int, *, signs: bool = False) -> None:
        require(signs, bool, "signs")
        self.depth, self.signs = count(depth, "depth"), signs

    def _one(self, points: Points) -> Array:
        x = lax.stop_gradient((points.x > 0).astype(points.x.dtype) if self.signs else points.x).T
        order, places = jnp.argsort(x, axis=1), jnp.arange(len(points.y))
        rising = jnp.take_along_axis(x, order, axis=1)

        def mean(inside: Array) -> Array:
            return jnp.sum(points.y, where=inside) / jnp.maximum(inside.sum(dtype=x.dtype), 1)

        def split(inside: Array, place: Array) -> Array:
            """The points of the child that holds this place. No other branch need be grown."""
            held, centred = inside[order], jnp.where(inside, points.y - mean(inside), 0.0)
            # Whatever the units of y, its squares must stay in range, and ties must stay ties.
            centred /= jnp.maximum(jnp.abs(centred).max(), jnp.finfo(x.dtype).tiny)
            centred = jnp.where(inside, centred - jnp.mean(centred, where=inside), 0.0)
            left, sums = jnp.cumsum(held.astype(x.dtype), 1), jnp.cumsum(centred[order], 1)
            later = jnp.pad(
                jnp.where(held, rising, jnp.inf)[:, 1:], ((0, 0), (0, 1)), constant_values=jnp.inf
            )
            # For each point, the next value in this node. x was sorted once, so other nodes' points
            # lie between.
            following = lax.cummin(later, axis=1, reverse=True)
            allowed = held & (rising < following) & (following < jnp.inf)
            # The share of the squared error that a split removes, whose rounding decides a tie.
            error = jnp.sum(centred**2) * left * (1 - left / left[:, -1:])
            gains = jnp.where(allowed, sums**2 / jnp.where(error > 0, error, 1.0), -jnp.inf)
            best = first_maximum(gains.ravel(), magnitude=left[0, -1])
            low, high = rising.ravel()[best], following.ravel()[best]
            tested = x[best // len(places)]
            above = (tested > (low + high) / 2) | (tested >= high)  # Halfway may round to `high`.
            return inside & ((above == above[place]) | ~allowed.any())

        def guess(place: Array) -> Array:
            earlier = points.mask & (places < place)
            levels = min(self.depth, len(places))
            leaf = lax.fori_loop(0, levels, lambda _, now: split(now, place), earlier)
            read = (earlier | (places == place))[:, None]  # A traced x was not checked.
            return jnp.where(jnp.isfinite(points.x).all(where=read), mean(leaf), jnp.nan)

        return lax.map(guess, places)
