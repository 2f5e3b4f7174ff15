"""`shard`."""

import functools
from typing import Any, TypeVar

from jax.sharding import Mesh

from .._arguments.tables import is_traced
from .._execution.devices import Devices, as_mesh

T = TypeVar("T")


def shard(language: T, mesh: Devices = None) -> T:
    """The same language with its tasks split over devices, however many there are of each.

    Every method works as before, and returns whole results on every device. Under
    `jax.distributed`, every process must make the same calls with the same arguments.

    Args:
        language: A `Language`, a regression prior or another `extend.Reader`. Or a
            `paths.Enumerated` prior, or a `paths.World` with one, whose enumeration is then split.
        mesh: A mesh, of which all axes are used, or a list of devices. By default all devices.

    Returns:
        The same kind of object, split.
    """
    if is_traced(language):
        raise TypeError("Call shard outside jit and grad, and pass its result in.")
    return split_over(language, as_mesh(mesh))


@functools.singledispatch
def split_over(thing: Any, mesh: Mesh) -> Any:
    """Each kind of thing that can be sharded registers how, as some are in later layers."""
    raise TypeError(
        "shard takes a Language, a regression prior or other Reader, or an Enumerated prior or its "
        f"World, not a {type(thing).__name__}. To split training, pass mesh= to train."
    )
