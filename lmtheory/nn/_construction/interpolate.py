"""A ReLU layer through any finite set of points: Lemma 41 of Jiao et al. (2026)."""

import jax.numpy as jnp
import numpy as np
from jaxtyping import Float

from ..._arguments.limits import require_float64
from ..._arguments.tables import TableLike, as_known_table, check_shape
from .._models.layers import FeedForward
from .separation import as_points, random_directions


def interpolate(
    points: TableLike, values: TableLike, *, tries: int = 64, seed: int = 0
) -> FeedForward:
    """A layer with one unit for each point, that maps `points[i]` to `values[i]`.

    The points `[point, width]` are projected on the best of `tries` random lines, along which the
    values `[point, out]` are joined by straight pieces. Its rounding error is about 1e-16 times
    the line's length over its least gap. It needs float64.

    Args:
        points: `[point, width]`, all distinct.
        values: `[point, out]`.
        tries: How many random directions to try.
        seed: Fixes everything that is random.

    Returns:
        The layer.
    """
    require_float64("interpolate")
    inputs, outputs = as_points(points, "points"), as_known_table(values, "values")
    check_shape(outputs, "values", point=len(inputs), out=None)
    if not np.isfinite(outputs).all():
        raise ValueError(f"values[{np.argwhere(~np.isfinite(outputs))[0, 0]}] is not finite.")
    directions = random_directions(inputs.shape[1], tries, seed)
    best = max(directions, key=lambda direction: np.diff(np.sort(inputs @ direction)).min())
    return along_line(inputs, outputs, best)


def along_line(
    points: Float[np.ndarray, "point width"],
    values: Float[np.ndarray, "point out"],
    direction: Float[np.ndarray, " width"],
) -> FeedForward:
    """Unit i bends the line at point i, by the change of slope there."""
    places = points @ direction
    order = np.argsort(places)
    knots, heights = places[order], values[order]
    gaps = np.diff(knots)
    if (gaps == 0).any():
        raise ValueError("Two of the points are too close to be told apart in float64.")
    slopes = np.pad(np.diff(heights, axis=0) / gaps[:, None], ((1, 1), (0, 0)))
    first = np.repeat(direction[:, None], len(knots), axis=1)
    return FeedForward(*map(jnp.asarray, (first, -knots, np.diff(slopes, axis=0), heights[0])))
