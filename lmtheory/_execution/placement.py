"""Splitting tasks over the devices of a mesh."""

from collections.abc import Callable
from typing import Any, NamedTuple, TypeVar, cast

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.sharding import Mesh

from .devices import along, place
from .tile import Tile

T = TypeVar("T")


class Placement(NamedTuple):
    """Where the tasks are. Each device keeps the tables and the state of its own.

    Copies of the last task make the shares equal. They are in the state, and in no result.
    """

    mesh: Mesh
    num_tasks: int
    """Without the copies."""
    axes: tuple[int | None, ...]
    """For each array of the process, 0 if it has a task axis."""

    def on_each(self, work: Callable[[Tile], T], tile: Tile, axes: Any) -> T:
        """`work` on each device's own tasks. `axes` says where its results have a task axis."""
        leaves, structure = jax.tree.flatten(tile.tasks)
        arrays, rest = eqx.partition(leaves, eqx.is_array)
        last = tile.log_weights.ndim - 1
        copies = [(0, 0)] * last + [(0, -self.num_tasks % self.mesh.size)]
        log_weights = jnp.pad(tile.log_weights, copies, constant_values=-jnp.inf)

        def local(arrays: list[Any], *others: Any) -> T:
            return work(Tile(jax.tree.unflatten(structure, eqx.combine(arrays, rest)), *others))

        in_specs, out_specs = jax.tree.map(
            lambda axis: along(self.mesh, axis),
            ((list(self.axes), last, None, 1), axes),
            is_leaf=lambda axis: axis is None,
        )
        # Results that were gathered are the same on every device. `check_vma` would have every loop
        # in every solver declare which of its arrays vary.
        mapped = jax.shard_map(
            local, mesh=self.mesh, in_specs=in_specs, out_specs=out_specs, check_vma=False
        )
        return mapped(arrays, log_weights, tile.rows, tile.state)

    def everywhere(self, results: T, axis: int) -> T:
        """Inside `on_each`: the results for all the real tasks."""
        whole = lax.all_gather(results, self.mesh.axis_names, axis=axis, tiled=True)
        return jax.tree.map(lambda x: lax.slice_in_dim(x, 0, self.num_tasks, axis=axis), whole)


def placement_of(tasks: Any, mesh: Mesh) -> Placement | None:
    """None if the tasks cannot be taken apart. XLA then splits the work, with the tables whole."""
    # No process declares which of its arrays have a task axis. They are those whose shape differs
    # between a subfamily of one task and one of two.
    one, two = (eqx.filter_eval_shape(tasks.subfamily, np.zeros(n, np.int32)) for n in (1, 2))
    if one is None:
        return None
    pairs = zip(jax.tree.leaves(one), jax.tree.leaves(two), strict=True)
    axes = tuple(0 if np.shape(x) != np.shape(y) else None for x, y in pairs)
    return Placement(mesh, tasks.num_tasks, axes)


def split(tasks: T, mesh: Mesh) -> T:
    """The tasks as their `placement_of` lays them out."""
    if (placement := placement_of(tasks, mesh)) is None:
        return place(tasks, mesh)
    size, some = placement.num_tasks, cast(Any, tasks)
    if copies := -size % mesh.size:
        some = some.subfamily(np.minimum(np.arange(size + copies, dtype=np.int32), size - 1))
    leaves, structure = jax.tree.flatten(some)
    placed = [place(leaf, mesh, axis) for leaf, axis in zip(leaves, placement.axes, strict=True)]
    return jax.tree.unflatten(structure, placed)
