"""How far apart tokens are: Assumption 9, Definition 38 and Lemma 35 of Jiao et al. (2026)."""

import math
from typing import NamedTuple

import numpy as np
from jaxtyping import Float

from ..._arguments.limits import check_size, count
from ..._arguments.tables import TableLike, as_known_table, check_shape

MAX_DIFFERENCES = 2**26


class Tokenwise(NamedTuple):
    """Definition 38's constants for all pairs of a token and a position."""

    least_norm: float
    """r_min."""
    greatest_norm: float
    """r_max."""
    least_gap: float
    """eta."""


class Separation(NamedTuple):
    """The constants of a vocabulary, alone and after the positional encoder."""

    token_radius: float
    """alpha: the largest norm of a token."""
    token_gap: float
    """beta: the least distance between two tokens."""
    measured: Tokenwise
    printed: Tokenwise
    """What Section F.2.1 claims. It takes the encoder's columns to be sqrt(d) times too short."""
    corrected: Tokenwise
    """What holds for every vocabulary with this alpha, beta and d."""


class Direction(NamedTuple):
    """A line on which distinct points stay distinct."""

    vector: Float[np.ndarray, " width"]
    """The unit vector v."""
    ratio: float
    """The least |v . (x - y)| / |x - y| over the points and the origin."""
    promised: float
    """Lemma 35's sqrt(8 / (pi d)) / (points + 1)^2, which some direction reaches."""


def separation(embeddings: TableLike, length: int) -> Separation:
    """The separation constants of `embeddings` `[token, width]` at `length` positions.

    In one dimension, Equation 4 can make two tokens collide, so positions are 2 alpha + beta apart.

    Args:
        embeddings: `[token, width]`.
        length: The number of positions.

    Returns:
        The greatest norms and the least gaps: measured, printed and corrected.
    """
    tokens, length = as_points(embeddings, "embeddings"), count(length, "length", 1)
    radius, gap, root = greatest_norm(tokens), least_gap(tokens), math.sqrt(tokens.shape[1])
    points = positioned(tokens, length).reshape(-1, tokens.shape[1])
    least_norm = float(np.linalg.norm(points, axis=1).min())
    step = root * _position_step(tokens)
    return Separation(
        radius,
        gap,
        Tokenwise(least_norm, greatest_norm(points), least_gap(points)),
        Tokenwise(radius, (2 * length + 1) * radius, 2 * radius - gap),
        Tokenwise(step - radius, length * step + radius, min(gap, step - 2 * radius)),
    )


def separating_direction(points: TableLike, *, tries: int = 256, seed: int = 0) -> Direction:
    """The best of `tries` random directions for Lemma 35. It costs O(tries * points^2 * width).

    Args:
        points: `[point, width]`.
        tries: How many random directions to try.
        seed: Fixes everything that is random.

    Returns:
        A direction along which the points stay apart.
    """
    cloud = as_points(points, "points")
    size, width = cloud.shape
    remedy = "Pass fewer points."
    check_size((size * (size + 1) // 2, width), "The differences", remedy, MAX_DIFFERENCES)
    cloud = np.unique(np.concatenate([np.zeros((1, width)), cloud]), axis=0)
    first, second = np.triu_indices(len(cloud), 1)
    differences = unit(cloud[first] - cloud[second])
    vectors = random_directions(width, tries, seed)
    ratios = [np.abs(differences @ vector).min() for vector in vectors]
    promised = math.sqrt(8 / (math.pi * width)) / (size + 1) ** 2
    return Direction(vectors[np.argmax(ratios)], float(max(ratios)), promised)


def as_points(values: TableLike, name: str) -> Float[np.ndarray, "point width"]:
    """At least two finite, distinct vectors."""
    points = as_known_table(values, name)
    check_shape(points, name, point=None, width=None)
    if not np.isfinite(points).all():
        raise ValueError(f"{name}[{np.argwhere(~np.isfinite(points))[0, 0]}] is not finite.")
    if len(points) < 2:
        raise ValueError(f"{name} must have at least two rows.")
    _, first, group = np.unique(points, axis=0, return_index=True, return_inverse=True)
    group = group.ravel()  # NumPy 2.0.0 gives it a second axis.
    for row in np.flatnonzero(first[group] != np.arange(len(points)))[:1]:
        raise ValueError(f"Rows {first[group[row]]} and {row} of {name} are equal.")
    return points


def positioned(
    tokens: Float[np.ndarray, "token width"], length: int
) -> Float[np.ndarray, "position token width"]:
    """Every token at every position, by Equation 4."""
    check_size((length, *tokens.shape), "The positioned tokens", "Use fewer.", MAX_DIFFERENCES)
    return tokens + _position_step(tokens) * np.arange(1, length + 1)[:, None, None]


def greatest_norm(points: Float[np.ndarray, "point width"]) -> float:
    return float(np.linalg.norm(points, axis=1).max())


def least_gap(points: Float[np.ndarray, "point width"]) -> float:
    from scipy.spatial import KDTree

    if len(np.unique(points, axis=0)) < len(points):  # A tree cannot split equal points.
        return 0.0
    return float(np.asarray(KDTree(points).query(points, k=2)[0])[:, 1].min())


def unit(vectors: Float[np.ndarray, "*batch width"]) -> Float[np.ndarray, "*batch width"]:
    return vectors / np.linalg.norm(vectors, axis=-1, keepdims=True)


def random_directions(width: int, tries: int, seed: int) -> Float[np.ndarray, "tries width"]:
    rng = np.random.default_rng(count(seed, "seed"))
    return unit(rng.normal(size=(count(tries, "tries", 1), width)))


def _position_step(tokens: Float[np.ndarray, "token width"]) -> float:
    return 2 * greatest_norm(tokens) + (least_gap(tokens) if tokens.shape[1] == 1 else 0.0)
