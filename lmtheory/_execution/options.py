"""How inference is run. None of it changes an answer beyond rounding."""

from typing import NamedTuple

import jax

from .._numerics.backend import runs_in_turn
from .._numerics.logspace import float_dtype


class Execution(NamedTuple):
    """How a reader is run, as `with_execution` and `lt.shard` have set it."""

    memory_budget: int = 2**29
    """The bytes on each device for work on pairs of a sequence and a task."""
    parallel_in_time: bool | None = None
    """Whether to read many steps at once where a solver can. None leaves it to the solver."""
    mesh: jax.sharding.Mesh | None = None
    """The devices over which the tasks are split."""
    counting: bool = False
    """Whether `lt.fit` will read the reverse gradient of the "scores" as expected counts. They are
    counts if the solver adds up products of the tables' entries, and normalises none of them."""

    @property
    def room(self) -> int:
        """How many numbers fit the budget."""
        return self.memory_budget // float_dtype().itemsize

    @property
    def avoids_loops(self) -> bool:
        """Whether to take the form with no loop over the steps, where that costs little more."""
        return not runs_in_turn() if self.parallel_in_time is None else self.parallel_in_time

    @property
    def cache(self) -> int:
        """On a CPU, larger tiles than this leave the cache, and take two or three times as long."""
        return min(self.room, 2**23) if jax.default_backend() == "cpu" else self.room
