"""Loops that bound the memory of a gradient, or that skip the rows which do not need them."""

import functools
import math
from collections.abc import Callable
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
from equinox.internal import unvmap_any
from jax import lax
from jaxtyping import Array, Bool, Int

from .arrays import in_blocks, size_of, take

C = TypeVar("C")
T = TypeVar("T")

_KEPT = 2**24
"""About how many numbers a gradient may keep of a loop's past before it recomputes them."""


def long_scan(
    step: Callable[[C, Any], tuple[C, T]], start: C, xs: Any, idle: Any, copies: int = 1
) -> tuple[C, T]:
    """`lax.scan`, whose gradient keeps about the square or cube root of the number of carries.

    The steps are nested in blocks, and each block is run again when the gradient reaches it.

    Args:
        step: As for `lax.scan`.
        start: The first carry.
        xs: The inputs.
        idle: For each array of `xs`, a value that fills the last block and changes no carry.
        copies: How many of these loops a `vmap` runs side by side.
    """
    time, size = len(jax.tree.leaves(xs)[0]), copies * size_of(start)
    levels = 1
    # Each level costs a gradient one more forward pass, so one is added only if the carries that it
    # would keep are too many.
    while levels < 3 and time > 32**levels and levels * time ** (1 / levels) * size > _KEPT:
        levels += 1
    width = math.ceil(time ** (1 / levels))
    # Inside a scan, XLA cannot merge the two passes anyway, so the barrier against it is spared.
    body: Any = jax.checkpoint(step, prevent_cse=False)
    for _ in range(levels - 1):
        xs = jax.tree.map(lambda x, fill: in_blocks(x, width, fill), xs, idle)
        body = jax.checkpoint(functools.partial(lax.scan, body), prevent_cse=False)
    end, ys = lax.scan(body, start, xs)
    return end, jax.tree.map(lambda y: lax.collapse(y, 0, levels)[:time], ys)


def on_chosen(
    update: Callable[[T, Int[Array, " piece"]], T], rows: T, chosen: Bool[Array, " row"], size: int
) -> T:
    """`update(some rows, their indices)` on pieces of `size` rows, until the chosen ones are done.

    The chosen rows come first, and the last of their pieces is filled up with others.
    """
    order = jnp.argsort(~chosen, stable=True).astype(jnp.int32)

    def piece(indices: Int[Array, " piece"]) -> T:
        part = jax.tree.map(lambda leaf: take(leaf, indices), rows)
        # The chosen rows come first, so a piece has one only if it starts with one. Under `vmap`, a
        # condition for each member would make `cond` run both branches.
        needed = unvmap_any(take(chosen, indices[0]))
        return lax.cond(needed, update, lambda part, _: part, part, indices)

    done = lax.map(jax.checkpoint(piece, prevent_cse=False), in_blocks(order, size, 0))
    places = jnp.zeros_like(order).at[order].set(jnp.arange(len(order), dtype=jnp.int32))
    return jax.tree.map(lambda leaf: take(lax.collapse(leaf, 0, 2), places), done)
