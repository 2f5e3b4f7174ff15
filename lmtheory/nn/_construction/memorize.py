"""Any predictor as a transformer of one block, with no training: Theorem 42."""

import math
from typing import Any, cast

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Float, Int

from ..._arguments.limits import WORKING_ELEMENTS, count, positive, require_float64
from ..._arguments.tables import TableLike
from ..._predictors.predictor import Predictor
from ..._searches.histories import possible_histories
from ..._text.labelled import by_name, labels_of, token_names
from ..._text.tokens import PAD, lengths
from .._models.forward import placed, read_out
from .._models.layers import Block, attend, feed
from .._models.transformer import Transformer
from .heads import Head, free_head, head_for
from .interpolate import along_line
from .separation import as_points, least_gap

MAX_HISTORIES = 2**19
"""Checking the result costs the square of this: minutes."""


class MemorizationError(ValueError):
    """float64 cannot hold these histories far enough apart, or the embeddings are too narrow.

    Attributes:
        error: The largest error in probability that was reached.
    """

    def __init__(self, message: str, error: float = math.inf) -> None:
        super().__init__(message)
        self.error = error


def memorize(
    predictor: Predictor,
    length: int,
    tolerance: float = 1e-6,
    *,
    embeddings: TableLike | None = None,
) -> Transformer:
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
        embeddings: Your own distinct vectors `[token, width]`, which the model keeps. One more row
            at the end is the start token's. The width must be at least the rank of the centred
            log-probabilities, for which `vocab - 1` is always enough. By default the embeddings
            are chosen with the head, and float64 then reaches longer histories.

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

    # A logit cannot be -inf. All the zeros of a law together take under 1% of the tolerance.
    floor = math.log(min(tolerance, 1e-9) / (100 * vocab_size))
    logits = np.maximum(histories.log_probs, floor)
    if embeddings is None:
        head = free_head(levels, vocab_size)
        output = np.eye(head.embedding.shape[1], vocab_size)
    else:
        table = _with_start(embeddings, predictor, vocab_size)
        # A softmax ignores the mean, and without it the rank is at most vocab - 1.
        logits = logits - logits.mean(axis=1, keepdims=True)
        output = _output_map(logits, table.shape[1], tolerance)
        head = head_for(table, levels)
    model = _model(head, output, length)
    # The ids come from the model's own pass, so the ReLU layer is fitted to them as they round.
    ids = np.asarray(_context_ids(model, started, sizes))
    remedy = "Lower the length, or raise the tolerance."
    if embeddings is not None:
        gap = least_gap(head.embedding) / head.radius
        remedy += f" Or spread the embeddings: the nearest two are {gap:.1g} of their size apart."
    try:
        layer = along_line(ids, logits @ output.T, head.readout).cancel_residual()
    except ValueError:
        raise MemorizationError(
            f"Two of the {size:,} histories get the same id in float64, so the error has no bound "
            f"below 1. {remedy}"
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


def _with_start(embeddings: TableLike, predictor: Predictor, vocab_size: int) -> np.ndarray:
    """A start token that is not given goes beyond the token that is furthest from their centre."""
    if any(isinstance(label, str) for label in (labels_of(embeddings) or [()])[0]):
        columns = cast(Any, embeddings).T  # Names are matched on the last axis.
        embeddings = by_name(
            columns, token_names(predictor), vocab_size, "token", "embeddings", 1
        ).T
    table = as_points(embeddings, "embeddings")
    if len(table) not in (vocab_size, vocab_size + 1):
        raise ValueError(
            f"embeddings has {len(table)} rows. It needs one for each of the {vocab_size} tokens, "
            "and may have one more for the start token."
        )
    if len(table) > vocab_size:
        return table
    offsets = table - table.mean(axis=0)
    furthest = np.linalg.norm(offsets, axis=1).argmax()
    return np.vstack([table, table[furthest] + offsets[furthest]])


def _output_map(
    logits: Float[np.ndarray, "history vocab"], width: int, tolerance: float
) -> Float[np.ndarray, "width vocab"]:
    """Orthonormal rows that span the logits, as the corrected Theorem 42 needs."""
    from scipy.special import softmax

    rows = np.linalg.svd(logits, full_matrices=False).Vh

    def error(rank: int) -> float:
        kept = softmax(logits @ rows[:rank].T @ rows[:rank], axis=1)
        return np.abs(kept - softmax(logits, axis=1)).max()

    if error(width) > tolerance / 4:
        rank = next((x for x in range(width, len(rows)) if error(x) <= tolerance / 4), len(rows))
        raise MemorizationError(
            f"The centred log-probabilities have rank {rank}, so no output map gives them from "
            f"embeddings of width {width}. Pad the embeddings with zeros to a width of {rank}.",
            error(width),
        )
    return np.pad(rows[:width], ((0, max(width - len(rows), 0)), (0, 0)))


def _model(head: Head, output: Float[np.ndarray, "width vocab"], length: int) -> Transformer:
    """The model but for its ReLU layer."""
    shell = eqx.filter_eval_shape(
        Transformer,
        output.shape[1],
        length,
        width=len(output),
        depth=1,
        heads=1,
        key=jax.random.key(0),
        variant="paper",
        hidden=1,
        token_radius=head.radius,
        dtype=jnp.float64,
    )
    unfitted = jax.tree.map(jnp.zeros_like, shell.blocks[0].feed_forward)
    return eqx.tree_at(
        lambda model: (model.embedding, model.blocks, model.unembedding),
        shell,
        (jnp.asarray(head.embedding), (Block(head.attention, unfitted),), jnp.asarray(output)),
    )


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
