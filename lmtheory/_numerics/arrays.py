"""Small array idioms that the kernels share."""

from typing import TypeVar

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Int, Shaped

T = TypeVar("T")


def take(table: Array, *index: Int[Array, "..."] | int | slice) -> Array:
    """`table[index]` for indices known to be in range, which lets XLA fuse the gather."""
    return table.at[index].get(mode="promise_in_bounds", wrap_negative_indices=False)


def select(condition: Bool[Array, ""], if_true: T, if_false: T) -> T:
    """One of two pytrees of the same structure, in the dtypes of the second."""
    return jax.tree.map(
        lambda new, old: jnp.where(condition, jnp.asarray(new, jnp.result_type(old)), old),
        if_true,
        if_false,
    )


def in_blocks(x: Shaped[Array, " time *rest"], size: int, fill: float) -> Shaped[Array, "..."]:
    """`x` cut along its first axis into `[block, size, *rest]`, the last block filled up."""
    blocks = -(-len(x) // size)
    widths = [(0, blocks * size - len(x))] + [(0, 0)] * (x.ndim - 1)
    return jnp.pad(x, widths, constant_values=fill).reshape(blocks, size, *x.shape[1:])
