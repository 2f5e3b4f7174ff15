"""The examples that one long text holds."""

import math
from collections.abc import Iterator
from typing import Any, final

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import ArrayLike, Float
from numpy.lib.stride_tricks import sliding_window_view

from .._arguments.limits import check_power, check_size, count
from .._arguments.tables import Table, is_traced
from .._numerics.logspace import float_dtype
from .._text.tokens import PAD, Tokens, as_batch, as_ids, require_no_column
from ._shift import MAX_ENTRIES


@final
@jax.tree_util.register_pytree_node_class
class Windows(np.lib.mixins.NDArrayOperatorsMixin):
    """Ids `[..., window, n + 1]`, marked as windows, since short texts have that shape too.

    It passes through `jit` and `vmap`, and acts as its array does. Indexing and `reshape` keep the
    mark while the last axis holds the tokens of a window.

    Args:
        tokens: Windows that you have cut yourself. `windows` cuts them from texts.
    """

    def __init__(self, tokens: Any) -> None:
        self.tokens = as_ids(tokens, "windows") if isinstance(tokens, list | tuple) else tokens

    def __getitem__(self, index: Any) -> Any:
        return self._marked(self.tokens[index])

    def reshape(self, *shape: Any) -> Any:
        """The same windows in other batches.

        Args:
            *shape: As for an array.

        Returns:
            The reshaped ids.
        """
        tokens = self.tokens.reshape(*shape)
        return self._marked(tokens) if tokens.shape[-1:] == self.shape[-1:] else tokens

    def _marked(self, tokens: Any) -> Any:
        whole = tokens.ndim == self.ndim or tokens.shape[-1:] == self.shape[-1:]
        return Windows(tokens) if whole and tokens.ndim > 1 else tokens

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_") or name == "tokens":  # `copy` and `pickle` ask before it is set.
            raise AttributeError(name)
        return getattr(self.tokens, name)

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> np.ndarray:
        return np.array(self.tokens, dtype, copy=copy)

    def __jax_array__(self) -> jax.Array:
        return jnp.asarray(self.tokens)

    def __array_ufunc__(self, ufunc: Any, method: str, *inputs: Any, **options: Any) -> Any:
        arrays = [x.tokens if isinstance(x, Windows) else x for x in inputs]
        ufunc = getattr(jnp, ufunc.__name__) if is_traced(arrays) else ufunc
        return getattr(ufunc, method)(*arrays, **options)

    def __len__(self) -> int:
        return len(self.tokens)

    def __iter__(self) -> Iterator[Any]:
        return map(self._marked, self.tokens)

    def __repr__(self) -> str:
        return f"Windows({self.tokens!r})"

    def tree_flatten(self) -> tuple[tuple[Any], None]:
        return (self.tokens,), None

    @classmethod
    def tree_unflatten(cls, _: None, leaves: Any) -> "Windows":
        return cls(*leaves)


def windows(texts: ArrayLike, n: int, *, gap: int | None = None) -> Windows:
    """Windows of n + 1 tokens from texts `[..., time]`: a context, and the token that followed.

    Args:
        texts: Token ids. A window that reaches into padding is not counted by any risk.
        n: The length of the context.
        gap: By default every window is taken, as a view that costs no memory. With a gap, such as
            `source.mixing_time(n, xi)`, this is the block subsample that the bounds are about: the
            last n + 1 tokens of each block of gap + n + 1.

    Returns:
        Ids `[..., window, n + 1]`, as `Windows`.
    """
    tokens, size = as_batch(texts, "texts"), count(n, "n") + 1
    require_no_column(tokens, "texts")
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
        return Windows(sliding_window_view(tokens, size, -1)[..., first::stride, :])
    places = np.arange(first, time - size + 1, stride)[:, None] + np.arange(size)
    return Windows(tokens[..., places])


def as_windows(values: Windows) -> Tokens:
    if not isinstance(values, Windows):
        raise ValueError(
            "windows is a plain array, which could hold texts or windows. Cut texts with "
            "lt.markov.windows(texts, n). If these are windows, pass lt.markov.Windows(windows)."
        )
    tokens = as_ids(values.tokens, "windows")
    if tokens.ndim < 2 or 0 in tokens.shape[-2:]:
        raise ValueError(f"windows must have shape [..., window, n + 1], but has {tokens.shape}.")
    if tokens.shape[-1] > 32:
        raise ValueError(f"A window has {tokens.shape[-1]:,} tokens, and the limit is 32.")
    return tokens


def frequencies(tokens: Tokens, vocab_size: int) -> Float[Table, "*batch context token"]:
    """The empirical law of the windows. Under a trace, a bad token makes it NaN."""
    *batch, _, size = tokens.shape
    cells = check_power(vocab_size, size, "possible windows", "Lower n.", MAX_ENTRIES)
    check_size((*batch, cells), "The counts", "Pass fewer texts at a time.", MAX_ENTRIES)
    shape = *batch, cells // vocab_size, vocab_size
    if not isinstance(tokens, np.ndarray):
        real, bad = (tokens != PAD).all(-1), ((tokens < PAD) | (tokens >= vocab_size)).any((-1, -2))
        # A window with padding gets a number past the end, which `jnp.bincount` drops.
        numbers = jnp.where(real, window_numbers(tokens, vocab_size), cells)
        tally = jnp.vectorize(lambda x: jnp.bincount(x, length=cells), signature="(w)->(c)")
        counts = jnp.where(bad[..., None], jnp.nan, tally(numbers).astype(float_dtype()))
        return (counts / counts.sum(axis=-1, keepdims=True)).reshape(shape)
    counts = np.zeros((*batch, cells))
    # A text at a time: the windows are a view, and a copy of them all would be n + 1 times the
    # texts.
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
    # int32 is enough, as callers refuse more than 2^27 possible windows.
    numbers = tokens[..., 0].astype(np.int32)
    for place in range(1, tokens.shape[-1]):
        numbers = numbers * vocab_size + tokens[..., place].astype(np.int32)
    return numbers
