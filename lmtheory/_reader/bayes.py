"""What `Language` and `Reader` share: tasks, a prior over them, and how they are run."""

from types import EllipsisType
from typing import Any, TypeVar

import equinox as eqx
import jax
import jax.numpy as jnp
from jax.sharding import Mesh, NamedSharding
from jaxtyping import Array, Float

from .._arguments.limits import count, require
from .._arguments.module import replaced
from .._arguments.parameters import LAWS, Lawful, as_laws, lawful
from .._arguments.tables import log_table
from .._execution.compiling import compiled
from .._execution.devices import in_force, place
from .._execution.options import Execution
from .._execution.placement import Placement, placement_of, split
from .._forking import require_threads
from .._interface.process import map_blocks
from .core import Core
from .sharding import split_over

B = TypeVar("B", bound="AbstractBayes")


class AbstractBayes(Lawful):
    _tasks: Any
    """A process, as it lies on the devices. Or a tuple of readers, for a mixture of them."""
    log_prior: Float[Array, " task"] = eqx.field(metadata=LAWS)
    """The parameter behind `prior`. It is normalised when read, so an optimiser may move it."""
    # Static, because the budget and the mesh decide the shapes inside a compiled program.
    execution: Execution = eqx.field(static=True, repr=False, default=Execution(), kw_only=True)
    """What `with_execution` and `lt.shard` have set."""
    _placements: tuple[Placement | None, ...] = eqx.field(
        static=True, repr=False, default=(), kw_only=True
    )

    @property
    def num_tasks(self) -> int:
        return self.log_prior.shape[-1]

    @property
    def prior(self) -> Float[Array, " task"]:
        """q(task)."""
        return jnp.exp(as_laws(self.log_prior))

    @property
    def mesh(self) -> Mesh | None:
        """The devices over which `lt.shard` split the tasks."""
        return self.execution.mesh

    def with_prior(self: B, prior: Any) -> B:
        """The same reader under another prior over its tasks.

        Args:
            prior: A probability for each task. It may be traced.

        Returns:
            A reader with the same tasks, budget and devices.
        """
        return replaced(
            self, log_prior=place(log_table(prior, "prior", task_=self.num_tasks), self.mesh)
        )

    def with_execution(
        self: B,
        *,
        memory_budget: int | EllipsisType = ...,
        parallel_in_time: bool | EllipsisType | None = ...,
    ) -> B:
        """The same reader, run in another way. The answers are the same, and files omit this.

        A setting that is not given stays as it is.

        Args:
            memory_budget: The bytes on each device for work on pairs of a sequence and a task,
                512 MiB at first. The tables, the input and the result come on top.
            parallel_in_time: Whether solvers read many steps at once, by gathers, sorts and
                associative scans. With None, as at first, they do on a GPU or a TPU.

        Returns:
            A reader with the same tasks and names.
        """
        changes, tasks = {}, self._tasks
        if memory_budget is not ...:
            changes["memory_budget"] = count(memory_budget, "memory_budget", 1)
        if parallel_in_time is not ...:
            if parallel_in_time is not None:
                require(parallel_in_time, bool, "parallel_in_time")
            changes["parallel_in_time"] = parallel_in_time
        if isinstance(tasks, tuple):
            tasks = tuple(part.with_execution(**changes) for part in tasks)
        return replaced(self, _tasks=tasks, execution=self.execution._replace(**changes))

    @property
    def _whole(self) -> Any:
        """The tasks as they were given. If they are sharded, this gathers them on every device."""
        return _gathered(self._tasks, self._placements) if any(self._placements) else self._tasks

    def _core(self) -> Core:
        return Core(*self._core_fields())

    def _core_fields(self) -> tuple[Any, Array, Execution, tuple]:
        require_threads()
        if self.mesh is not None:
            in_force(self.mesh)
        # The tables are examined once, here, so that no compiled program passes over them.
        tasks = self._tasks
        parts = tuple(map(core_of, tasks)) if isinstance(tasks, tuple) else lawful(tasks)
        return parts, as_laws(self.log_prior), self.execution, self._placements

    def _sharded(self: B, mesh: Mesh) -> B:
        if isinstance(whole := self._whole, tuple):
            tasks, placements = tuple(split_over(part, mesh) for part in whole), ()
        else:
            placements = tuple(placement_of(block, mesh) for block in whole.task_blocks())
            tasks = map_blocks(whole, lambda block: split(block, mesh))
            # What a wrapper holds beside its blocks, such as a rate, goes on every device.
            tasks = jax.tree.map(lambda x: x if _is_on(x, mesh) else place(x, mesh), tasks)
        execution, log_prior = self.execution._replace(mesh=mesh), place(self.log_prior, mesh)
        return replaced(
            self, _tasks=tasks, log_prior=log_prior, execution=execution, _placements=placements
        )


# These two methods are private, as `Language` and `Reader` would show them to users.
split_over.register(AbstractBayes, AbstractBayes._sharded)  # noqa: SLF001


def core_of(reader: AbstractBayes) -> Any:
    """What the compiled operations take, for the library's own streams and evaluations."""
    return reader._core()  # noqa: SLF001


def unsharded(reader: B) -> B:
    """The reader with all its arrays on the default device."""
    if reader.mesh is None:
        return reader
    execution = reader.execution._replace(mesh=None)
    whole = replaced(reader, _tasks=reader._whole, execution=execution, _placements=())  # noqa: SLF001
    return jax.tree.map(
        lambda x: jax.device_put(jax.device_get(x)) if eqx.is_array(x) else x, whole
    )


def _is_on(leaf: Any, mesh: Mesh) -> bool:
    return (
        isinstance(leaf, jax.Array)
        and isinstance(leaf.sharding, NamedSharding)
        and leaf.sharding.mesh == mesh
    )


@compiled
def _gathered(tasks: Any, placements: tuple[Placement | None, ...]) -> Any:
    # `map_blocks` visits the blocks in the order of `task_blocks`, which is that of `placements`.
    each = iter(placements)

    def whole(block: Any) -> Any:
        if (where := next(each)) is None:
            return block
        return place(block.subfamily(jnp.arange(where.num_tasks, dtype=jnp.int32)), where.mesh)

    return map_blocks(tasks, whole)
