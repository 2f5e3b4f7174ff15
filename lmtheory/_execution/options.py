"""How inference is run. None of it changes an answer beyond rounding."""

from typing import NamedTuple

import jax

from .._numerics.logspace import float_dtype
from .placement import Placement


class Execution(NamedTuple):
    """The arguments of `Language.with_execution`, and what `shard` decided."""

    memory_budget: int = 2**29
    parallel_in_time: bool | None = None
    placement: Placement | None = None
    hopeful: bool = False
    """Whether a kernel gives NaN for a text that needs its slow route, which is not compiled."""

    @property
    def room(self) -> int:
        """How many numbers fit the budget."""
        return self.memory_budget // float_dtype().itemsize

    @property
    def cache(self) -> int:
        """On a CPU, larger tiles than this leave the cache, and take two or three times as long."""
        return min(self.room, 2**23) if jax.default_backend() == "cpu" else self.room

    @property
    def mesh(self) -> jax.sharding.Mesh | None:
        return self.placement and self.placement.mesh
