"""One Boltzmann head that gives every history its own id, with scales that float64 can hold."""

import math
from collections.abc import Callable
from typing import NamedTuple

import numpy as np
from jaxtyping import Float, Int

from .._models.boltzmann import attended, boltzmann_head
from .._models.layers import Attention
from .separation import greatest_norm, least_gap, random_directions, unit

_TRIES = 64

Levels = list[Int[np.ndarray, "history time"]]
"""The histories of each length, with the start token, -1, before them."""


class Head(NamedTuple):
    embedding: Float[np.ndarray, "vocab+1 width"]
    radius: float
    """alpha of Equation 4."""
    attention: Attention
    readout: Float[np.ndarray, " width"]
    """The direction along which the ids differ."""


class _Line(NamedTuple):
    """Where the head sees each token: x = places[token] + spacing * position."""

    places: Float[np.ndarray, " vocab+1"]
    spacing: float
    temperature: float


def free_head(levels: Levels, vocab_size: int) -> Head:
    """With embeddings that are chosen for it.

    Three orthogonal axes carry the position, the token as the head sees it, and the id. Along the
    readout, ids are ordered by length, then by last token, then by the head's output.
    """
    line = _search(
        levels, vocab_size, lambda settings: _line(settings, vocab_size, len(levels) - 1)
    )
    width = max(vocab_size, 3)
    # Both are orthogonal to (1, 1, ...), along which Equation 4 puts the position.
    seen, written = (unit(np.pad(axis, (0, width - 3))) for axis in ([1, -1, 0], [1, 1, -2]))
    last_token = np.roll(np.arange(vocab_size + 1), -1) / (vocab_size + 1)
    embedding = np.outer(line.places, seen) + np.outer(last_token, written)
    radius = greatest_norm(embedding)
    position = np.ones(width) / (2 * radius * width)  # Reads k from Equation 4.
    # The head's outputs span half the gap between two last tokens, so it cannot reorder those.
    gain = 1 / (2 * (vocab_size + 1) * (np.ptp(_means(line, levels)) or 1.0))
    attention = boltzmann_head(seen + line.spacing * position, line.temperature, gain * written)
    return Head(embedding, radius, attention, written + position)


def head_for(embedding: Float[np.ndarray, "vocab+1 width"], levels: Levels) -> Head:
    """For embeddings that are given.

    The head reads the direction on which the tokens come nearest to the places that `free_head`
    would give them. The readout is the best of some random ones at keeping apart the pairs of a
    last token and a position, and the head's output moves an id by less than their least gap.
    """
    vocab_size, width = len(embedding) - 1, embedding.shape[1]
    # In one dimension, Equation 4 with the largest norm as alpha can make two tokens collide.
    radius = greatest_norm(embedding) + (least_gap(embedding) / 2 if width == 1 else 0.0)
    position = np.ones(width) / (2 * radius * width)
    across = np.eye(width) - 1 / width  # These directions do not see the position.
    inverse = across @ np.linalg.pinv(embedding @ across / radius, rtol=1e-6) / radius
    if not np.abs(embedding @ across).max() > 1e-9 * radius:  # Only rounding is left to invert.
        inverse = np.zeros_like(inverse)

    def direction(places: np.ndarray, spacing: float) -> np.ndarray:
        return spacing * position + inverse @ (places - spacing * embedding @ position)

    def attainable(settings: np.ndarray) -> _Line:
        line = _line(settings[:4], vocab_size, len(levels) - 1)
        # A narrow embedding may map the wanted places to ties, which the other settings break.
        wanted = line.places + np.ptp(line.places) * settings[4:]
        return line._replace(places=embedding @ direction(wanted, line.spacing))

    line = _search(levels, vocab_size, attainable, vocab_size + 1)

    def least(readout: np.ndarray) -> float:
        places = embedding @ readout + np.arange(len(levels))[:, None]
        return np.diff(np.sort(places, axis=None)).min() / np.ptp(places)

    others = random_directions(width, _TRIES, 0) @ across / (2 * radius)
    evenly = direction(np.arange(vocab_size + 1) / (vocab_size + 1), 1.0)
    readout = max([evenly, *(position + others)], key=least)
    gap = least(readout) * (len(levels) - 1 + np.ptp(embedding @ readout))
    output = gap / (2 * (np.ptp(_means(line, levels)) or 1.0)) * readout / (readout @ readout)
    attention = boltzmann_head(direction(line.places, line.spacing), line.temperature, output)
    return Head(embedding, radius, attention, readout)


def _line(settings: np.ndarray, vocab_size: int, length: int) -> _Line:
    """A head whose output spells the history as a number, with one digit for each token.

    Attention falls by a fixed ratio with each position, and within a position it is in proportion
    to `lowest_digit + token`. An offset keeps the query nearly the same in every history.
    """
    spacing, lowest_digit, start_gap, offset = np.exp(settings)
    digits = lowest_digit + np.arange(vocab_size)
    places = np.append(start_gap + np.log(digits[-1] / digits), 0.0)
    span = start_gap + spacing * (length + 1)
    scale = (1 + offset) * span
    return _Line((places + offset * span) / scale, spacing / scale, -scale)


def _means(line: _Line, levels: Levels) -> Float[np.ndarray, " history"]:
    places = (line.places[x] + line.spacing * np.arange(1, x.shape[1] + 1) for x in levels)
    return np.concatenate([attended(x, line.temperature) for x in places])


def _search(
    levels: Levels, vocab_size: int, line: Callable[[np.ndarray], _Line], more: int = 0
) -> _Line:
    """The line with the least estimated rounding error: random tries, then steps from the best."""
    groups = np.concatenate([(vocab_size + 1) * x.shape[1] + x[:, -1] for x in levels])

    def error(settings: np.ndarray) -> float:
        means = _means(line(settings), levels)
        unit_range = 2 * np.ptp(means) or 1.0
        ids = np.sort(groups + means / unit_range)
        with np.errstate(divide="ignore", invalid="ignore", over="ignore"):
            slopes = 1 / np.diff(ids)
            in_ids = (1 / unit_range + len(levels) * vocab_size) * slopes.max(initial=0)
            return np.nan_to_num(in_ids + np.linalg.norm((ids[-1] - ids[:-1]) * slopes), nan=np.inf)

    # Where few of the histories are possible, a digit needs less room than the vocabulary.
    rng = np.random.default_rng(0)
    growth = max(math.log(len(groups)) / len(levels), 0.01)
    centre = np.array([math.log(1.7 * growth), 0.0, 0.7, 0.8, *[0.0] * more])
    spread = np.array([0.3, 0.8, 0.6, 0.8, *[0.1] * more])
    tried = [centre + spread * rng.normal(size=len(centre)) for _ in range(_TRIES)]
    least, best = min(((error(settings), settings) for settings in tried), key=lambda x: x[0])
    for _ in range(_TRIES):
        settings = best + spread / 4 * rng.normal(size=len(centre))
        if (found := error(settings)) < least:
            least, best = found, settings
    return line(best)
