"""Calling a predictor that a user wrote, which need not know about padding or batch axes."""

import math
from typing import Any

import numpy as np
from jaxtyping import Float, Int

from .._arguments.ours import is_foreign
from .._arguments.tables import Table, namespace, on_device
from .._execution.options import Execution
from .._numerics.logspace import float_dtype
from .._reader.errors import ImpossibleEvidence
from .._text.tokens import PAD, Tokens, lengths, screen
from .parts import in_parts


def shape_of(result: Any) -> tuple[int, ...] | str:
    """The shape of what a user's function returned, or in words what it was if it has none."""
    return getattr(result, "shape", f"a {type(result).__name__}")


def call(
    predictor: Any, tokens: Tokens, vocab_size: int | None
) -> Float[Table, "*batch time+1 vocab"]:
    """`next_log_probs`, with the shape of its result checked."""
    try:
        rows = predictor.next_log_probs(on_device(tokens))
    except (IndexError, TypeError, ValueError) as error:
        if is_foreign(predictor) and not isinstance(error, ImpossibleEvidence):
            error.add_note(
                f"{type(predictor).__name__}.next_log_probs was given a batch of ids, of shape "
                f"{tokens.shape}. It must take [batch, time], where time may be 0."
            )
        raise
    return with_shape(rows, predictor, tokens, vocab_size)


def with_shape(rows: Any, predictor: Any, tokens: Tokens, vocab_size: int | None) -> Table:
    rows = namespace(rows).asarray(rows)
    expected = (*tokens.shape[:-1], tokens.shape[-1] + 1, vocab_size or (0, *rows.shape)[-1])
    if rows.shape != expected:
        raise ValueError(
            f"{type(predictor).__name__}.next_log_probs must return [..., time + 1, vocab] = "
            f"{expected}, with row 0 for the first token, but returned {rows.shape}."
        )
    return rows


def call_plainly(
    predictor: Any, tokens: Tokens, vocab_size: int | None, run: Execution
) -> Float[Table, "*batch time+1 vocab"]:
    """The same from 2-D batches of valid ids, no longer than the longest text.

    Padding becomes token 0, which a row that is kept never sees.
    """
    size, time = math.prod(tokens.shape[:-1]), tokens.shape[-1]
    # An empty batch is shown as one empty text, which still reveals the size of the vocabulary.
    flat = tokens.reshape(size, time) if size else np.full((1, time), PAD, np.int32)
    spoilt = None
    if namespace(flat) is np:
        rows = _known_rows(predictor, np.asarray(flat), vocab_size, run)
    else:
        flat, spoilt = screen(on_device(flat), vocab_size or np.iinfo(np.int32).max)
        rows = call(predictor, flat.clip(0), vocab_size)
    xp = namespace(rows, flat)
    # Over padding, the last real row replaces whatever the predictor said.
    last = xp.minimum(np.arange(time + 1, dtype=np.int32)[None], lengths(flat)[:, None])
    rows = xp.asarray(rows)[np.arange(len(flat))[:, None], last]
    if spoilt is not None:
        rows = xp.where(spoilt[..., None], np.nan, rows)
    return rows[:size].reshape(*tokens.shape[:-1], *rows.shape[1:])


def _known_rows(
    predictor: Any, tokens: Int[np.ndarray, "batch time"], vocab_size: int | None, run: Execution
) -> Float[Table, "batch longest+1 vocab"]:
    def read(texts: np.ndarray) -> Table:
        # Its cost is unknown, so it is taken to be a transformer that holds a few layers'
        # activations at width 512, and the attention of 16 heads twice over.
        rows = texts.shape[1] + 1
        most = run.room // (rows * (8 * (vocab_size or 1) + 4096 + 32 * rows))
        return in_parts(lambda part: call(predictor, texts[part], vocab_size), len(texts), most)

    sizes = np.asarray(lengths(tokens))
    try:
        return read(tokens[:, : sizes.max()].clip(0))
    except ImpossibleEvidence:
        if sizes.min() == sizes.max():
            raise
    # It wraps a `Language`, which may have refused what stood for the padding.
    parts = {n: read(tokens[sizes == n, :n]) for n in set(sizes.tolist())}
    rows = np.zeros((len(tokens), *parts[sizes.max()].shape[1:]), float_dtype())
    for length, part in parts.items():
        rows[sizes == length, : length + 1] = part
    return rows
