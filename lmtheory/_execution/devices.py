"""Placing arrays on a mesh of devices, which may belong to several processes."""

from collections.abc import Sequence
from typing import Any, TypeAlias, TypeVar

import equinox as eqx
import jax
import numpy as np
from jax import lax
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from .._arguments.tables import is_traced

T = TypeVar("T")

Devices: TypeAlias = Mesh | Sequence[Any] | None
"""A mesh, or a list of devices."""


def as_mesh(mesh: Devices) -> Mesh:
    """A mesh that XLA lays out itself, by default of all devices. Its axes are used as one."""
    if isinstance(mesh, Mesh):
        # Made anew to drop its axis types, since `jax.make_mesh` may have made them explicit.
        return in_force(Mesh(mesh.devices, mesh.axis_names))
    devices = jax.devices() if mesh is None else mesh
    flat = np.ravel(np.asarray(devices, object))
    if not len(flat) or not all(isinstance(device, jax.Device) for device in flat):
        raise TypeError(f"mesh must be a jax.sharding.Mesh or a list of devices, but is {mesh!r}.")
    if len(set(flat)) < len(flat):
        raise ValueError("mesh lists a device twice.")
    return in_force(Mesh(flat, ("devices",)))


def in_force(mesh: Mesh) -> Mesh:
    """The mesh, unless `jax.set_mesh` has set another, with which JAX would not mix it."""
    current = jax.sharding.get_abstract_mesh()
    if not current.empty and current != mesh.abstract_mesh:
        raise ValueError(
            "jax.set_mesh has set another mesh, or one with explicit axes. Call this outside it, "
            "or set and pass one mesh made with axis_types=(jax.sharding.AxisType.Auto, ...)."
        )
    return mesh


def along(mesh: Mesh, axis: int | None) -> PartitionSpec:
    """Split along this axis, or for None whole on each device."""
    return PartitionSpec() if axis is None else PartitionSpec(*[None] * axis, mesh.axis_names)


def place(tree: T, mesh: Mesh | None, axis: int | None = None) -> T:
    """The arrays of a tree, split along an axis or whole on each device. No mesh, no change.

    Only under a trace may the size be uneven. Every process must pass the same values.
    """
    if mesh is None:
        return tree
    sharding = NamedSharding(mesh, along(mesh, axis))

    def put(leaf: Any) -> Any:
        if not eqx.is_array(leaf):
            return leaf
        if is_traced(leaf):
            return lax.with_sharding_constraint(leaf, sharding)
        host = np.asarray(leaf)
        # A known array stays known, even inside a caller's `jit`. With the callback, each process
        # supplies only the parts that are on its own devices.
        with jax.ensure_compile_time_eval():
            return jax.make_array_from_callback(host.shape, sharding, host.__getitem__)

    return jax.tree.map(put, tree)


def wait_for_all(mesh: Mesh | None) -> None:
    """Return once every process of the mesh has come here."""
    if mesh is not None and mesh.is_multi_process:
        # A sum over every device cannot finish until every process has started it.
        _total(place(np.zeros(mesh.size, np.int32), mesh, 0)).block_until_ready()


_total = jax.jit(lambda x: x.sum())
