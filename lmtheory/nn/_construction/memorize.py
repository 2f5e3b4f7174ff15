"""Any predictor as a transformer of one block, with no training: Theorem 42."""

import math
from typing import NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Float, Int

from ..._arguments.limits import WORKING_ELEMENTS, count, positive, require_float64
from ..._predictors.predictor import Predictor
from ..._searches.histories import possible_histories
from ..._text.tokens import PAD, lengths
from .._models.boltzmann import attended, boltzmann_head
from .._models.forward import placed, read_out
from .._models.layers import Block, attend, feed
from .._models.transformer import Transformer
from .interpolate import along_line
from .separation import greatest_norm, unit

MAX_HISTORIES = 2**19
"""Checking the result costs the square of this: minutes."""

_TRIES = 64


class MemorizationError(ValueError):
    """float64 cannot hold these histories far enough apart.

    Attributes:
        error: The largest error in probability that was reached.
    """

    def __init__(self, message: str, error: float = math.inf) -> None:
        super().__init__(message)
        self.error = error


class _Line(NamedTuple):
    """Where the head sees each token: x = places[token] + spacing * position."""

    places: Float[np.ndarray, " vocab+1"]
    spacing: float
    temperature: float


def memorize(predictor: Predictor, length: int, tolerance: float = 1e-6) -> Transformer:
    """A transformer that matches `predictor` on every possible history of 0 to `length` tokens.

    It is the architecture of Definitions 1 to 3 of Jiao et al. (2026), with one block. One
    Boltzmann head gives each history its own id, and a ReLU unit for each history maps the ids to
    the logits. The scales are chosen for float64, which it needs, and are not Lemma 40's. A
    softmax has no zeros, so a zero becomes a probability far below `tolerance`.

    Every history is run through the result, at a cost of O(histories^2 * vocab). The limit is 2^19
    histories.

    Args:
        predictor: What to copy, such as a language.
        length: The most tokens in a history.
        tolerance: The largest error in a probability that is accepted.

    Returns:
        The model, which needed no training.

    Raises:
        MemorizationError: If some probability is off by more than half of `tolerance`. The other
            half is left for rounding, which differs between batch shapes and devices.
    """
    require_float64("memorize")
    length, tolerance = count(length, "length"), positive(tolerance, "tolerance")
    histories = possible_histories(predictor, length, MAX_HISTORIES)
    size, vocab_size = histories.log_probs.shape
    # The start token is -1, as in the model.
    sizes = np.asarray(lengths(histories.tokens))
    started = np.pad(histories.tokens, ((0, 0), (1, 0)), constant_values=PAD)
    levels = [started[sizes == k, : k + 1] for k in range(sizes.max() + 1)]

    model, readout = _reader(_search(levels, vocab_size), levels, length)
    ids = np.asarray(_context_ids(model, started, sizes))
    floor = math.log(min(tolerance, 1e-9) / (100 * vocab_size))
    logits = np.zeros((size, model.width))
    logits[:, :vocab_size] = np.maximum(histories.log_probs, floor)
    remedy = "Lower the length, or raise the tolerance."
    try:
        layer = along_line(ids, logits, readout).cancel_residual()
    except ValueError:
        raise MemorizationError(
            f"Two of the {size:,} histories get the same id in float64, so the error has no bound "
            "below 1. Lower the length."
        ) from None
    model = eqx.tree_at(lambda model: model.blocks[0].feed_forward, model, layer)
    error = float(np.abs(np.exp(_finish(model, ids)) - np.exp(histories.log_probs)).max())
    if not error <= tolerance / 2:
        raise MemorizationError(
            f"On {size:,} histories, the largest error reached is {error:.2g}, which is more than "
            f"half the tolerance of {tolerance:g}. {remedy}",
            error,
        )
    return model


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


def _means(line: _Line, levels: list[np.ndarray]) -> Float[np.ndarray, " history"]:
    places = (line.places[x] + line.spacing * np.arange(1, x.shape[1] + 1) for x in levels)
    return np.concatenate([attended(x, line.temperature) for x in places])


def _search(levels: list[np.ndarray], vocab_size: int) -> _Line:
    """The line with the least estimated rounding error: random tries, then steps from the best."""
    groups = np.concatenate([(vocab_size + 1) * x.shape[1] + x[:, -1] for x in levels])

    def error(settings: np.ndarray) -> float:
        means = _means(_line(settings, vocab_size, len(levels) - 1), levels)
        unit_range = 2 * np.ptp(means) or 1.0
        ids = np.sort(groups + means / unit_range)
        with np.errstate(divide="ignore", invalid="ignore", over="ignore"):
            slopes = 1 / np.diff(ids)
            in_ids = (1 / unit_range + len(levels) * vocab_size) * slopes.max(initial=0)
            return np.nan_to_num(in_ids + np.linalg.norm((ids[-1] - ids[:-1]) * slopes), nan=np.inf)

    # Where few of the histories are possible, a digit needs less room than the vocabulary.
    rng = np.random.default_rng(0)
    growth = max(math.log(len(groups)) / len(levels), 0.01)
    centre = np.array([math.log(1.7 * growth), 0.0, 0.7, 0.8])
    spread = np.array([0.3, 0.8, 0.6, 0.8])
    tried = [centre + spread * rng.normal(size=4) for _ in range(_TRIES)]
    least, best = min(((error(settings), settings) for settings in tried), key=lambda x: x[0])
    for _ in range(_TRIES):
        settings = best + spread / 4 * rng.normal(size=4)
        if (found := error(settings)) < least:
            least, best = found, settings
    return _line(best, vocab_size, len(levels) - 1)


def _reader(
    line: _Line, levels: list[np.ndarray], length: int
) -> tuple[Transformer, Float[np.ndarray, " width"]]:
    """The model but for its ReLU layer, and the direction along which its ids differ.

    Three orthogonal axes carry the position, the token as the head sees it, and the id. Along the
    readout, ids are ordered by length, then by last token, then by the head's output.
    """
    vocab_size = len(line.places) - 1
    width = max(vocab_size, 3)
    seen, written = (unit(np.pad(axis, (0, width - 3))) for axis in ([1, -1, 0], [1, 1, -2]))
    last_token = np.roll(np.arange(vocab_size + 1), -1) / (vocab_size + 1)
    embedding = np.outer(line.places, seen) + np.outer(last_token, written)
    radius = greatest_norm(embedding)
    position = np.ones(width) / (2 * radius * width)  # Reads k from Equation 4.
    gain = 1 / (2 * (vocab_size + 1) * (np.ptp(_means(line, levels)) or 1.0))
    head = boltzmann_head(seen + line.spacing * position, line.temperature, gain * written)
    shell = eqx.filter_eval_shape(
        Transformer,
        vocab_size,
        length,
        width=width,
        depth=1,
        heads=1,
        key=jax.random.key(0),
        variant="paper",
        hidden=1,
        token_radius=radius,
        dtype=jnp.float64,
    )
    unfitted = jax.tree.map(jnp.zeros_like, shell.blocks[0].feed_forward)
    model = eqx.tree_at(
        lambda model: (model.embedding, model.blocks, model.unembedding),
        shell,
        (jnp.asarray(embedding), (Block(head, unfitted),), jnp.eye(width, vocab_size)),
    )
    return model, written + position


@jax.jit
def _context_ids(
    model: Transformer, started: Int[Array, "history time"], sizes: Int[Array, " history"]
) -> Float[Array, "history width"]:
    def last(history: tuple[Array, Array]) -> Array:
        return attend(model.blocks[0], placed(model, model.embedding[history[0]]))[0][history[1]]

    row = started.shape[1] * max(started.shape[1], model.width)
    return lax.map(last, (started, sizes), batch_size=max(1, WORKING_ELEMENTS // row))


@jax.jit
def _finish(
    model: Transformer, ids: Float[Array, "history width"]
) -> Float[Array, "history vocab"]:
    size = max(1, WORKING_ELEMENTS // len(ids))
    return lax.map(lambda x: read_out(model, feed(model.blocks[0], x)), ids, batch_size=size)
