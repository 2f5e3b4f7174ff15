"""Small array idioms that the solvers share."""

from collections.abc import Callable
from types import ModuleType
from typing import Any, TypeAlias, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.core import Tracer
from jaxtyping import Array, Bool, Int, Shaped

T = TypeVar("T")

Table: TypeAlias = np.ndarray | Array
"""float64 on the host when the values are known, and a tracer when they are not."""


def is_traced(tree: Any) -> bool:
    return any(isinstance(leaf, Tracer) for leaf in jax.tree.leaves(tree))


def namespace(*arrays: Any) -> ModuleType:
    """NumPy for known values, which then compile nothing, and `jax.numpy` under a trace."""
    return jnp if is_traced(arrays) else np


def take(table: Array, *index: Int[Array | np.ndarray, "..."] | int | slice) -> Array:
    """`table[index]` for indices known to be in range, which lets XLA fuse the gather."""
    return table.at[index].get(mode="promise_in_bounds", wrap_negative_indices=False)


def select(condition: Bool[Array, ""], if_true: T, if_false: T) -> T:
    """One of two pytrees of the same structure, in the dtypes of the second."""
    return jax.tree.map(
        lambda new, old: jnp.where(condition, jnp.asarray(new, jnp.result_type(old)), old),
        if_true,
        if_false,
    )


def in_dtypes_of(old: T, new: T) -> T:
    """A new state that a loop can carry in place of the old one."""
    return jax.tree.map(lambda x, y: jnp.asarray(y, jnp.result_type(x)), old, new)


def in_blocks(
    x: Shaped[Array, " time *rest"], size: int, fill: int | float
) -> Shaped[Array, "..."]:
    """`x` cut along its first axis into `[block, size, *rest]`, the last block filled up."""
    blocks = -(-len(x) // size)
    widths = [(0, blocks * size - len(x))] + [(0, 0)] * (x.ndim - 1)
    return jnp.pad(x, widths, constant_values=fill).reshape(blocks, size, *x.shape[1:])


def from_blocks(tree: T, time: int) -> T:
    """Undoes `in_blocks`: from `[block, size, batch, ...]` to `[batch, time, ...]`."""
    return jax.tree.map(lambda x: lax.collapse(x, 0, 2)[:time].swapaxes(0, 1), tree)


def in_pieces(
    function: Callable[[Int[Array, " piece"]], T], size: int, width: int, axis: int = 0
) -> T:
    """`function(arange(size))`, for one that treats each index alone, from `width` at a time.

    Each piece is written in place, along `axis`. The last overlaps the one before it.
    """
    # Under `jit`, the function is traced once for both its shape and the loop.
    ids, once = jnp.arange(min(width, size), dtype=jnp.int32), jax.jit(function)
    if width >= size:
        return function(ids)

    def write(whole: T, first: Int[Array, ""]) -> tuple[T, None]:
        piece = once(first + ids)
        return jax.tree.map(
            lambda x, y: lax.dynamic_update_slice_in_dim(x, y, first, axis), whole, piece
        ), None

    def empty(piece: Any) -> Array:
        return jnp.zeros((*piece.shape[:axis], size, *piece.shape[axis + 1 :]), piece.dtype)

    # The overlap gives every piece one shape, with no index out of range.
    firsts = jnp.minimum(jnp.arange(0, size, width, dtype=jnp.int32), size - width)
    return lax.scan(write, jax.tree.map(empty, jax.eval_shape(once, ids)), firsts)[0]


def size_of(tree: Any) -> int:
    """The numbers in a pytree of arrays or of their shapes."""
    return sum(getattr(leaf, "size", 0) for leaf in jax.tree.leaves(tree))
