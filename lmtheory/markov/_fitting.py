"""A table of next-token laws, from real text or from a predictor."""

from collections import Counter
from collections.abc import Sequence

import numpy as np
from jaxtyping import Float, Int

from .._arguments.limits import check_power
from .._predictors.predictor import Predictor
from .._predictors.responses import last_rows
from .._searches.histories import check_length
from .._text.characters import UNKNOWN
from ._shift import MAX_ENTRIES


def check_table(vocab_size: int, order: int, remedy: str = "Lower the order.") -> None:
    check_power(vocab_size, order + 1, "entries in the table", remedy, MAX_ENTRIES)


def commonest(pieces: Sequence[str], most: int | None) -> tuple[str, ...]:
    """The tokens in sorted order. If there are too many, the last stands for all the rare ones."""
    counts = Counter(pieces)
    if most is None or len(counts) <= most:
        return tuple(sorted(counts))
    # The text may hold that token itself, which must not be listed twice.
    counts.pop(UNKNOWN, None)
    kept = sorted(counts, key=lambda piece: (-counts[piece], piece))[: most - 1]
    return (*sorted(kept), UNKNOWN)


def smoothed_counts(
    tokens: Int[np.ndarray, " time"], vocab_size: int, order: int, smoothing: float
) -> Float[np.ndarray, "*context token"]:
    """(counts + smoothing * the law with one token less of context) / (total + smoothing)."""
    table, cells = np.full(vocab_size, 1 / vocab_size), tokens.astype(np.int64)
    for k in range(order + 1):
        cells = cells[:-1] * vocab_size + tokens[k:] if k else cells
        counts = np.bincount(cells, minlength=vocab_size ** (k + 1)).astype(np.float64)
        counts = counts.reshape((vocab_size,) * (k + 1))
        # The shorter table broadcasts over the oldest token. An unseen context takes it even with
        # no smoothing.
        counts += np.where(counts.any(axis=-1, keepdims=True), smoothing, 1.0) * table
        table = np.divide(counts, counts.sum(axis=-1, keepdims=True), out=counts)
    return table


def all_contexts(vocab_size: int, order: int) -> Int[np.ndarray, "context order"]:
    return np.indices((vocab_size,) * order, np.int32).reshape(order, vocab_size**order).T


def cut(predictor: Predictor, order: int) -> Float[np.ndarray, "*context token"]:
    """The law after each history of `order` tokens, or else after its longest suffix with one."""
    check_length(predictor, order)
    first = np.exp(last_rows(predictor, np.zeros((1, 0), np.int32)))
    vocab_size = first.shape[1]
    check_table(vocab_size, order)
    contexts, table = all_contexts(vocab_size, order), np.zeros((vocab_size**order, vocab_size))
    missing = np.arange(len(table))
    for dropped in range(order):
        table[missing] = np.exp(last_rows(predictor, contexts[missing, dropped:], vocab_size))
        # `~(> 0)` catches the NaN of an impossible context, as well as the zeros of one that has
        # ended.
        missing = missing[~(table[missing].sum(axis=1) > 0)]
        if not len(missing):
            break
    table[missing] = first
    return table.reshape((vocab_size,) * (order + 1))
