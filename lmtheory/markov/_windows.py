"""The examples that one long text holds."""

import math

import jax.numpy as jnp
import numpy as np
from jaxtyping import ArrayLike, Float, Int

from .._numerics.limits import check_power, check_size, count
from .._numerics.logspace import float_dtype
from .._numerics.tables import Table
from .._text.tokens import PAD, Tokens, as_ids
from ._shift import MAX_ENTRIES


def windows(
    texts: ArrayLike, n: int, *, gap: int | None = None
) -> Int[ArrayLike, "*batch window n+1"]:
    """Windows of n + 1 tokens from texts `[..., time]`: a context, and the token that followed.

    Args:
        texts: Token ids. A window that reaches into padding is not counted by any risk.
        n: The length of the context.
        gap: By default every window is taken, as a view that costs no memory. With a gap, such as
            `source.mixing_time(n, xi)`, this is the block subsample that the bounds are about: the
            last n + 1 tokens of each block of gap + n + 1.

    Returns:
        Ids `[..., window, n + 1]`.
    """
    tokens, size = as_ids(texts, "texts"), count(n, "n") + 1
    if gap == math.inf:
        raise ValueError(
            "gap is infinite, so there is no block subsample: the source never mixes, or the "
            "text is too short for a guarantee."
        )
    first, stride = (0, 1) if gap is None else (count(gap, "gap"), gap + size)
    time = tokens.shape[-1] if tokens.ndim else 0
    if time < first + size:
        raise ValueError(f"One window needs {first + size:,} tokens, but the texts have {time:,}.")
    if isinstance(tokens, np.ndarray):
        return np.lib.stride_tricks.sliding_window_view(tokens, size, -1)[..., first::stride, :]
    return tokens[..., np.arange(first, time - size + 1, stride)[:, None] + np.arange(size)]


def as_windows(values: ArrayLike) -> Tokens:
    tokens = as_ids(values, "windows")
    if tokens.ndim < 2 or 0 in tokens.shape[-2:]:
        raise ValueError(
            f"windows must have shape [..., window, n + 1], but has {tokens.shape}. Cut a text "
            "with lt.markov.windows."
        )
    if tokens.shape[-1] > 32:
        raise ValueError(
            f"A window has {tokens.shape[-1]:,} tokens, and the limit is 32. If these are whole "
            "texts, cut them with lt.markov.windows."
        )
    return tokens


def frequencies(tokens: Tokens, vocab_size: int) -> Float[Table, "*batch context token"]:
    """The empirical law of the windows. Under a trace, a bad token makes it NaN."""
    *batch, _, size = tokens.shape
    cells = check_power(vocab_size, size, "possible windows", "Lower n.", MAX_ENTRIES)
    check_size((*batch, cells), "The counts", "Pass fewer texts at a time.", MAX_ENTRIES)
    shape = *batch, cells // vocab_size, vocab_size
    if not isinstance(tokens, np.ndarray):
        real, bad = (tokens != PAD).all(-1), ((tokens < PAD) | (tokens >= vocab_size)).any((-1, -2))
        numbers = jnp.where(real, window_numbers(tokens, vocab_size), cells)
        tally = jnp.vectorize(lambda x: jnp.bincount(x, length=cells), signature="(w)->(c)")
        counts = jnp.where(bad[..., None], jnp.nan, tally(numbers).astype(float_dtype()))
        return (counts / counts.sum(axis=-1, keepdims=True)).reshape(shape)
    counts = np.zeros((*batch, cells))
    for index in np.ndindex(*batch):
        columns = tokens[index].T
        least, most = min(x.min() for x in columns), max(x.max() for x in columns)
        if least < PAD or most >= vocab_size:
            raise ValueError(
                f"The windows hold the id {least if least < PAD else most}, but the ids run from 0 "
                f"to {vocab_size - 1}."
            )
        real = tokens[index] if least > PAD else tokens[index][(columns != PAD).all(axis=0)]
        if not len(real):
            raise ValueError(f"Every window of text {index or 0} reaches into padding.")
        counts[index] = np.bincount(window_numbers(real, vocab_size), minlength=cells) / len(real)
    return counts.reshape(shape)


def window_numbers(tokens: Tokens, vocab_size: int) -> Tokens:
    """Each window's place in lexicographic order."""
    numbers = tokens[..., 0].astype(np.int32)
    for place in range(1, tokens.shape[-1]):
        numbers = numbers * vocab_size + tokens[..., place].astype(np.int32)
    return numbers
