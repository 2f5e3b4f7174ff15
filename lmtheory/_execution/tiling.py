"""Running work on tiles that fit a budget, on one device or on a mesh.

The results of a tile have a leading axis for its rows. `per_task` joins them side by side, and
`merged` combines them two at a time.
"""

from collections.abc import Callable
from typing import Any, NamedTuple, TypeVar

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array

from .._numerics.arrays import in_pieces, size_of
from .._numerics.devices import place
from .options import Execution
from .tile import Tile

T = TypeVar("T")

_LEAST_WIDTH = 512
"""Rows are split before a tile has fewer tasks than this, which vector units need."""


class Footprint(NamedTuple):
    """About how many numbers some work holds at once."""

    table: int | None
    """For each task, or None if the tasks cannot be taken apart."""
    lane: int
    """For each pair of a row and a task."""


def per_task(
    work: Callable[[Tile], tuple[T, Any]], whole: Tile, cost: Footprint, run: Execution, axis: int
) -> tuple[T, Any]:
    """For work that gives results with the tasks on `axis`, and states `[row, task]` or None."""
    if (placement := run.placement) and placement.axes is not None:

        def on_device(own: Tile) -> tuple[T, Any]:
            results, states = per_task(work, own, cost, run._replace(placement=None), axis)
            return placement.everywhere(results, axis), states

        return placement.on_each(on_device, whole, axes=(None, 1))

    def across(tile: Tile, width: int) -> tuple[T, Any]:
        piece = jax.checkpoint(lambda ids: work(tile.of_tasks(ids)))
        return in_pieces(piece, tile.shape[1], width, axis)

    results, states = _by_rows(work, across, whole, cost, run)
    return place(place(results, run.mesh, axis), run.mesh), states


def merged(
    work: Callable[[Tile], T],
    merge: Callable[[T, T, Any], T],
    whole: Tile,
    cost: Footprint,
    run: Execution,
) -> T:
    """For results with no task axis, to which a task of weight zero adds nothing.

    `merge` takes the results of two sets of tasks, and the rows.
    """

    def fold(part: Callable[[Array], T], parts: int, rows: Any) -> T:
        def step(so_far: T | Any, index: Array) -> tuple[T, None]:
            new = part(index)
            both = merge(so_far, new, rows)
            return jax.tree.map(lambda *x: jnp.where(index == 0, *x), new, both), None

        nothing = jax.tree.map(jnp.zeros_like, jax.eval_shape(part, jnp.int32(0)))
        return lax.scan(jax.checkpoint(step), nothing, jnp.arange(parts, dtype=jnp.int32))[0]

    if (placement := run.placement) and placement.axes is not None:

        def on_device(own: Tile) -> T:
            result = merged(work, merge, own, cost, run._replace(placement=None))
            each = lax.all_gather(result, placement.mesh.axis_names)
            return fold(lambda i: jax.tree.map(lambda x: x[i], each), placement.mesh.size, own.rows)

        return placement.on_each(on_device, whole, axes=None)

    def across(tile: Tile, width: int) -> T:
        @jax.jit  # Traced once, for its shape and for the loop.
        def piece(index: Array) -> T:
            return work(tile.of_tasks(index * width + jnp.arange(width, dtype=jnp.int32)))

        return fold(piece, -(-tile.shape[1] // width), tile.rows)

    return place(_by_rows(work, across, whole, cost, run), run.mesh)


def each_row(function: Callable[[Any], T], rows: Any, run: Execution) -> T:
    """A function of each row's own numbers, on as many rows at a time as fit the budget."""
    size = len(jax.tree.leaves(rows)[0])
    width = max(1, run.cache // (8 * size_of(rows) // size))
    if width >= size:
        return function(rows)
    return in_pieces(lambda ids: function(jax.tree.map(lambda x: x[ids], rows)), size, width)


def tile_shape(shape: tuple[int, int], cost: Footprint, run: Execution) -> tuple[int, int]:
    """The rows and the tasks in a tile. The smallest is one of each, whatever the budget."""
    (batch, size), (table, lane), room, cache = shape, cost, run.room, run.cache
    if not batch or (size * ((table or 0) + batch * lane) <= room and size * batch * lane <= cache):
        return shape
    if table is None:
        return _even(batch, cache // (size * lane)), size
    least = min(size, _LEAST_WIDTH, max(1, room // (2 * (table + lane))))
    # Where one table is already too much, few rows would only make it again and again.
    spare = min(max(room // least - table, table), max(cache // least, table))
    rows = _even(batch, spare // lane)
    return rows, _even(size, min(room // (table + rows * lane), max(least, cache // (rows * lane))))


def _even(total: int, most: int) -> int:
    """The size of the fewest equal pieces of at most `most`."""
    return -(-total // -(-total // max(most, 1)))


def _by_rows(
    work: Callable[[Tile], T],
    across: Callable[[Tile, int], T],
    whole: Tile,
    cost: Footprint,
    run: Execution,
) -> T:
    """`across` goes over the tasks of some rows, so many at a time."""
    size, width = tile_shape(whole.shape, cost, run)

    def strip(tile: Tile) -> T:
        # On a mesh, XLA follows this hint to split the work on tasks that it keeps whole.
        log_weights = place(tile.log_weights, run.mesh, tile.log_weights.ndim - 1)
        tile = tile._replace(log_weights=log_weights)
        return work(tile) if width == tile.shape[1] else across(tile, width)

    if size == whole.shape[0]:
        return strip(whole)
    return in_pieces(jax.checkpoint(lambda ids: strip(whole.of_rows(ids))), whole.shape[0], size)
