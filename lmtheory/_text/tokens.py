"""Token arrays: integers `[..., time]`, padded on the right."""

from collections.abc import Iterator, Sequence, Sized
from typing import Any, TypeAlias, final

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Int

from .._arguments.containers import as_list
from .._arguments.limits import check_size
from .._arguments.tables import as_array, is_traced, namespace

PAD = -1
"""The id that fills a sequence on the right."""

Tokens: TypeAlias = Int[np.ndarray, "*batch time"] | Int[Array, "*batch time"]
"""On the host when the ids are known, and a tracer when they are not."""


@final
class Ragged:
    """Known sequences of different lengths, which stand for their padded batch without its cost."""

    def __init__(self, sequences: Sequence[Any]) -> None:
        self._sequences = sequences
        self.lengths = np.array([len(sequence) for sequence in sequences])
        self.shape = len(sequences), int(self.lengths.max())

    def __getitem__(self, index: tuple[int, ...]) -> Int[np.ndarray, " time"]:
        return self._sequences[index[0]]

    def __iter__(self) -> Iterator[Int[np.ndarray, " time"]]:
        return iter(self._sequences)


def padded(texts: "Tokens | Ragged") -> Tokens:
    return stack(list(texts)) if isinstance(texts, Ragged) else texts


def longest(texts: "Tokens | Ragged") -> int:
    """The most real tokens in one sequence, or under a trace the most that there could be."""
    if is_traced(texts):
        return texts.shape[-1]
    rows = texts if isinstance(texts, Ragged) else [texts]
    return max(int(lengths(row).max(initial=0)) for row in rows)


def locate(index: Sequence[int] | np.ndarray) -> str:
    """An index `[*batch, time]` in words."""
    *batch, position = (int(i) for i in index)
    sequence = tuple(batch) if len(batch) > 1 else batch[0] if batch else 0
    return f"position {position} of sequence {sequence}"


def as_ids(values: Any, name: str = "tokens") -> np.ndarray | Array:
    """`values` as integers of any shape, not yet checked against a range. A mask is padding."""
    ids = as_array(values, name, hidden=PAD)
    if ids.size == 0:
        return ids.astype(np.int32)
    if ids.dtype.kind not in "iu":
        hint = " Turn text into ids with encode." if ids.dtype.kind in "UO" else ""
        raise TypeError(f"{name} must be integer ids, but the dtype is {ids.dtype}.{hint}")
    return ids


def as_tokens(values: Any, vocab_size: int) -> Tokens:
    """int32 tokens. Known ids are checked here; traced ones are left to `screen`."""
    ids = as_ids(values)
    if ids.ndim == 0:
        raise ValueError("tokens needs a time axis. For a single token, pass [token].")
    if not isinstance(ids, np.ndarray):
        return narrow(ids, vocab_size)
    if ids.size and (ids.min() < PAD or ids.max() >= vocab_size):
        index = np.argwhere((ids < PAD) | (ids >= vocab_size))[0]
        raise ValueError(
            f"The token id {ids[tuple(index)]} at {locate(index)} is outside the vocabulary, "
            f"whose ids run from 0 to {vocab_size - 1}. Padding is lt.PAD, which is {PAD}."
        )
    tokens = ids.astype(np.int32, copy=False)
    padding = tokens == PAD
    resumed = padding[..., :-1] & ~padding[..., 1:]
    if resumed.any():
        *batch, position = np.argwhere(resumed)[0]
        raise ValueError(
            f"The padding at position {position} is followed by a token at "
            f"{locate([*batch, position + 1])}. Sequences are padded on the right only, "
            "and a masked token counts as padding."
        )
    return tokens


def require_no_column(tokens: Tokens, name: str, one_text: str = "[..., 0]") -> None:
    """For work on which texts of one token are wasted, and so were hardly meant."""
    if tokens.ndim > 1 and tokens.shape[-1] == 1 and (size := tokens.shape[-2]) > 1:
        raise ValueError(
            f"{name} has shape {tokens.shape}, so it could be one text in a column or {size:,} "
            f"texts of one token. Time is the last axis: for one text, pass "
            f"np.asarray({name}){one_text}. For texts of one token, pad them, as with "
            f"np.append({name}, np.full_like({name}, lt.PAD), -1)."
        )


def is_sample(values: Any) -> bool:
    """Whether this is a `Sample`, or another holder of ids in a field `tokens`."""
    # A `PromptSet` has a method of that name, which has no length.
    return isinstance(getattr(values, "tokens", None), Sized)


def as_batch(values: Any, name: str = "tokens") -> np.ndarray | Array:
    """`as_ids`, which also takes a `Sample` or a ragged list."""
    values = as_list(values.tokens if is_sample(values) else values)
    if isinstance(values, list | tuple) and any(np.ndim(row) for row in values[:1]):
        rows = [as_ids(row, name) for row in values]
        if len({row.shape for row in rows}) > 1:
            return stack([as_tokens(row, np.iinfo(np.int32).max) for row in rows])
    return as_ids(values, name)


def as_corpus(values: Any, vocab_size: int) -> Int[np.ndarray, "document time"]:
    """Known documents, as an array, a `Sample` or a ragged list, cut to the longest."""
    documents = as_tokens(as_batch(values, "corpus"), vocab_size)
    if not isinstance(documents, np.ndarray):
        raise TypeError("The corpus is traced, but its values are needed. Call this outside jit.")
    if documents.ndim != 2:
        raise ValueError(f"A corpus has shape [document, time], but this has {documents.shape}.")
    require_no_column(documents, "corpus", ".T")
    if not (documents != PAD).any():
        raise ValueError("The corpus has no tokens.")
    return documents[:, : lengths(documents).max()]


def narrow(ids: Int[Array, "*shape"], size: int) -> Int[Array, "*shape"]:
    """Traced ids as int32, with any id that the cast would change kept out of range."""
    # An id such as 2^32 would wrap round to a valid one, and an unsigned one to `PAD`.
    small = ids.astype(jnp.int32)
    changed = (small.astype(ids.dtype) != ids) | ((small < 0) != (ids < 0))
    return jnp.where(changed, size, small)


def screen(
    tokens: Int[Array, "batch time"], vocab_size: int, eos: int | None = None
) -> tuple[Int[Array, "batch time"], Bool[Array, "batch time+1"]]:
    """Tokens that are safe to index with, and the rows that an invalid token has spoilt.

    A token is invalid if it is out of range, or follows padding or `eos`. It and all that comes
    after it become padding.
    """
    # `vocab_size` is neither padding nor `eos`, so the first token is never closed off.
    previous = jnp.pad(tokens, ((0, 0), (1, 0)), constant_values=vocab_size)[:, :-1]
    closed = previous == PAD if eos is None else (previous == PAD) | (previous == eos)
    invalid = (tokens < PAD) | (tokens >= vocab_size) | (closed & (tokens != PAD))
    rows = jnp.arange(tokens.shape[1] + 1, dtype=jnp.int32)[None]
    places = jnp.where(invalid, rows[:, :-1], rows.size)
    first = jnp.min(places, axis=1, keepdims=True, initial=rows.size)
    return jnp.where(rows[:, :-1] >= first, PAD, tokens), rows > first


def lengths(tokens: Tokens) -> Any:
    """The number of real tokens in each sequence, on the host if they are."""
    return (tokens != PAD).sum(axis=-1, dtype=np.int32)


def repeat_last_row(rows: Array, tokens: Int[Array, "batch time"]) -> Array:
    """Results `[batch, prefix, ...]`, with the row after the last real token over the padding."""
    positions = jnp.arange(rows.shape[1], dtype=jnp.int32)
    return jax.vmap(lambda row, last: row[jnp.minimum(positions, last)])(rows, lengths(tokens))


def stack(sequences: Sequence[Tokens]) -> Tokens:
    """Sequences, or equal batches of them, on a new first axis and padded to the longest."""
    shapes = {sequence.shape[:-1] for sequence in sequences}
    if len(shapes) > 1:
        raise ValueError(
            f"Only the time axis may be ragged, but the batch shapes are {sorted(shapes)}. "
            "In a list, each string is a whole sequence, so join the tokens of a text into one."
        )
    shape = (len(sequences), *shapes.pop(), max(sequence.shape[-1] for sequence in sequences))
    check_size(shape, "The padded batch", "Pass sequences of similar length together.")
    if is_traced(sequences):
        return jnp.stack([pad_to(sequence, shape[-1]) for sequence in sequences])
    stacked = np.full(shape, PAD, np.int32)
    for row, sequence in zip(stacked, sequences, strict=True):
        row[..., : sequence.shape[-1]] = sequence
    return stacked


def pad_to(tokens: Tokens, length: int) -> Tokens:
    if tokens.shape[-1] == length:
        return tokens
    widths = [(0, 0)] * (tokens.ndim - 1) + [(0, length - tokens.shape[-1])]
    return namespace(tokens).pad(tokens, widths, constant_values=PAD)


def broadcast_batches(first: tuple[int, ...], second: tuple[int, ...]) -> tuple[int, ...]:
    try:
        return np.broadcast_shapes(first, second)
    except ValueError:
        raise ValueError(f"The batch shapes {first} and {second} do not broadcast.") from None


def concatenate(head: "Tokens | Ragged", tail: "Tokens | Ragged") -> "Tokens | Ragged":
    """Each `tail` placed after the real tokens of its `head`. Batch axes broadcast."""
    xp = namespace(head, tail)
    batch = broadcast_batches(head.shape[:-1], tail.shape[:-1])
    if xp is np and len(batch) == 1 and batch[0] and Ragged in (type(head), type(tail)):
        each: Any = ([x] if len(x.shape) == 1 else list(x) for x in (head, tail))
        heads, tails = (rows * (batch[0] // len(rows)) for rows in each)
        return Ragged([np.append(x[x != PAD], y) for x, y in zip(heads, tails, strict=True)])
    head, tail = padded(head), padded(tail)
    length = head.shape[-1] + tail.shape[-1]
    head, tail = (xp.broadcast_to(pad_to(part, length), (*batch, length)) for part in (head, tail))
    # Counting from the right keeps padding inside a traced head in place, for `screen` to find.
    positions = xp.arange(length, dtype=np.int32).reshape((1,) * len(batch) + (length,))
    end = xp.max(xp.where(head != PAD, positions + 1, 0), axis=-1, keepdims=True, initial=0)
    shifted = xp.take_along_axis(tail, xp.maximum(positions - end, 0), axis=-1)
    return xp.where(positions < end, head, shifted)
