"""Running work on tiles that fit a budget, on one device or on a mesh."""

from collections.abc import Callable
from typing import Any, NamedTuple, TypeVar

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array

from .._numerics.arrays import in_pieces, size_of
from .devices import place
from .options import Execution
from .placement import Placement
from .tile import Tile

T = TypeVar("T")

_LEAST_WIDTH = 512
"""Rows are split before a tile has fewer tasks than this, which vector units need."""


class Tiling(NamedTuple):
    """What some work holds at once, in numbers, and the room that there is for it.

    The results of a tile have a leading axis for its rows.
    """

    table: int | None
    """For each task, or None if the tasks cannot be taken apart."""
    lane: int
    """For each pair of a row and a task."""
    execution: Execution
    placement: Placement | None

    def per_task(
        self, work: Callable[[Tile], tuple[T, Any]], whole: Tile, axis: int
    ) -> tuple[T, Any]:
        """For work that gives results with the tasks on `axis`, and states `[row, task]`."""
        if placement := self.placement:

            def on_device(own: Tile) -> tuple[T, Any]:
                results, states = self._local.per_task(work, own, axis)
                return placement.everywhere(results, axis), states

            return placement.on_each(on_device, whole, axes=(None, 1))

        def across(tile: Tile, width: int) -> tuple[T, Any]:
            # Without this, a gradient would keep the work of every tile, and break the budget.
            piece = jax.checkpoint(lambda ids: work(tile.of_tasks(ids)))
            return in_pieces(piece, tile.shape[1], width, axis)

        if self._is_one_tile(whole):
            return work(whole)
        (results, states), mesh = self._by_rows(work, across, whole), self.execution.mesh
        return place(place(results, mesh, axis), mesh), states

    def merged(self, work: Callable[[Tile], T], merge: Callable[..., T], whole: Tile) -> T:
        """For results with no task axis, to which a task of weight zero adds nothing.

        `merge` takes the rows, and the results of two sets of tasks.
        """

        def fold(part: Callable[[Array], T], parts: int, rows: Any) -> T:
            def step(so_far: T | Any, index: Array) -> tuple[T, None]:
                new = part(index)
                both = merge(rows, so_far, new)
                # `merge` has no neutral element, so the first part replaces the zeros that start
                # the loop.
                return jax.tree.map(lambda *x: jnp.where(index == 0, *x), new, both), None

            nothing = jax.tree.map(jnp.zeros_like, jax.eval_shape(part, jnp.int32(0)))
            return lax.scan(jax.checkpoint(step), nothing, jnp.arange(parts, dtype=jnp.int32))[0]

        if placement := self.placement:

            def on_device(own: Tile) -> T:
                result = self._local.merged(work, merge, own)
                # `merge` is not a plain sum, so every device gathers all the results and merges
                # them itself, in the same order.
                each = lax.all_gather(result, placement.mesh.axis_names)
                return fold(
                    lambda i: jax.tree.map(lambda x: x[i], each), placement.mesh.size, own.rows
                )

            return placement.on_each(on_device, whole, axes=None)

        def across(tile: Tile, width: int) -> T:
            @jax.jit  # Traced once, for its shape and for the loop.
            def piece(index: Array) -> T:
                return work(tile.of_tasks(index * width + jnp.arange(width, dtype=jnp.int32)))

            return fold(piece, -(-tile.shape[1] // width), tile.rows)

        if self._is_one_tile(whole):
            return work(whole)
        return place(self._by_rows(work, across, whole), self.execution.mesh)

    def tile_shape(self, shape: tuple[int, int]) -> tuple[int, int]:
        """The rows and the tasks in a tile. The smallest is one of each, whatever the budget."""
        (batch, size), table, lane = shape, self.table, self.lane
        room, cache = self.execution.room, self.execution.cache
        if size * ((table or 0) + batch * lane) <= room and size * batch * lane <= cache:
            return shape
        # The tasks must stay together, so only the rows can be cut.
        if table is None:
            return _even(batch, cache // (size * lane)), size
        # Choose the rows that fit beside the narrowest useful tile, and then widen it.
        least = min(size, _LEAST_WIDTH, max(1, room // (2 * (table + lane))))
        # Where one table is already too much, few rows would only make it again and again.
        spare = min(max(room // least - table, table), max(cache // least, table))
        rows = _even(batch, spare // lane)
        width = min(room // (table + rows * lane), max(least, cache // (rows * lane)))
        return rows, _even(size, width)

    @property
    def _local(self) -> "Tiling":
        return self._replace(execution=self.execution._replace(mesh=None), placement=None)

    def _is_one_tile(self, whole: Tile) -> bool:
        shape = whole.shape
        return not shape[0] or (self.execution.mesh is None and self.tile_shape(shape) == shape)

    def _by_rows(
        self, work: Callable[[Tile], T], across: Callable[[Tile, int], T], whole: Tile
    ) -> T:
        """`across` goes over the tasks of some rows, so many at a time."""
        size, width = self.tile_shape(whole.shape)

        def strip(tile: Tile) -> T:
            # On a mesh, XLA follows this hint to split the work on tasks that it keeps whole.
            log_weights = place(tile.log_weights, self.execution.mesh, tile.log_weights.ndim - 1)
            tile = tile._replace(log_weights=log_weights)
            return work(tile) if width == tile.shape[1] else across(tile, width)

        if size == whole.shape[0]:
            return strip(whole)
        piece = jax.checkpoint(lambda ids: strip(whole.of_rows(ids)))
        return in_pieces(piece, whole.shape[0], size)


def each_row(function: Callable[[Any], T], rows: Any, execution: Execution) -> T:
    """A function of each row's own numbers, on as many rows at a time as fit the budget."""
    size = len(jax.tree.leaves(rows)[0])
    width = max(1, execution.cache // (8 * size_of(rows) // size))
    if width >= size:
        return function(rows)
    return in_pieces(lambda ids: function(jax.tree.map(lambda x: x[ids], rows)), size, width)


def _even(total: int, most: int) -> int:
    """The size of the fewest equal pieces of at most `most`."""
    return -(-total // -(-total // max(most, 1)))
