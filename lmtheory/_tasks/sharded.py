"""A family whose tasks are split over the devices of a mesh."""

from collections.abc import Callable
from typing import Any, final

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.sharding import Mesh
from jaxtyping import Array, Float, Int, PRNGKeyArray

from .._numerics.compiling import compiled
from .._numerics.devices import along, place
from .._numerics.sums import RunningSum
from .base import AbstractTasks, Footprint, State, sums_of
from .structure import TextStructure


@final
class Split(AbstractTasks):
    """Each device keeps the tables and the state of its own tasks, and runs their kernels.

    Copies of the last task make the shares equal. They are in the state, and in no result.
    """

    padded: AbstractTasks
    mesh: Mesh = eqx.field(static=True)
    num_tasks: int = eqx.field(static=True)
    axes: tuple[int | None, ...] = eqx.field(static=True)
    """For each array of the family, 0 if it has a task axis."""

    def __init__(self, tasks: AbstractTasks, mesh: Mesh) -> None:
        self.mesh, self.num_tasks = mesh, tasks.num_tasks
        one, two = (
            jax.tree.leaves(eqx.filter_eval_shape(tasks._part, np.zeros(n, np.int32)))
            for n in (1, 2)
        )
        self.axes = tuple(
            0 if np.shape(a) != np.shape(b) else None for a, b in zip(one, two, strict=True)
        )
        size = -(-self.num_tasks // mesh.size) * mesh.size
        if size > self.num_tasks:
            tasks = tasks._part(np.minimum(np.arange(size, dtype=np.int32), self.num_tasks - 1))
        leaves, structure = jax.tree.flatten(tasks)
        self.padded = jax.tree.unflatten(
            structure, map(place, leaves, [mesh] * len(leaves), self.axes)
        )

    @property
    def vocab_size(self) -> int:
        return self.padded.vocab_size

    def whole(self) -> AbstractTasks:
        """The family as it was, gathered on every device."""
        return _gather(self)

    def text_structure(self) -> TextStructure:
        return self.padded.text_structure()

    def on_each(
        self, function: Callable[..., Any], *shares: Any, axes: Any, whole: tuple = ()
    ) -> Any:
        """`function(own tasks, *own shares, *whole)` on each device, joined along `axes`.

        `shares` have a leading axis over the padded tasks. Other arrays go in `whole`, since JAX
        cannot index one that is on the mesh if the function merely closes over it.
        """
        leaves, structure = jax.tree.flatten(self.padded)
        arrays, rest = eqx.partition(leaves, eqx.is_array)

        def local(arrays: list[Array], shares: tuple, whole: tuple) -> Any:
            own = jax.tree.unflatten(structure, eqx.combine(arrays, rest))
            return function(own, *shares, *whole)

        specs = (
            [along(self.mesh, axis) for axis in self.axes],
            along(self.mesh, 0),
            along(self.mesh, None),
        )
        out_specs = jax.tree.map(lambda x: along(self.mesh, x), axes, is_leaf=lambda x: x is None)
        mapped = jax.shard_map(
            local, mesh=self.mesh, in_specs=specs, out_specs=out_specs, check_vma=False
        )
        return mapped(arrays, shares, whole)

    def everywhere(self, results: Any, axis: int) -> Any:
        """Inside `on_each`: the results for all the real tasks."""

        def gather(leaf: Array) -> Array:
            whole = lax.all_gather(leaf, self.mesh.axis_names, axis=axis, tiled=True)
            return lax.slice_in_dim(whole, 0, self.num_tasks, axis=axis)

        return jax.tree.map(gather, results)

    def initial_state(self) -> State:
        return self.on_each(lambda own: own.initial_state(), axes=0)

    def advance(self, state: State, token: Int[Array, ""]) -> State:
        return self.on_each(lambda own, *x: own.advance(*x), state, axes=0, whole=(token,))

    def next_log_probs(self, state: State) -> Float[Array, "task vocab"]:
        return self._of_state(lambda own, now: own.next_log_probs(now), state)

    def token_log_probs(self, state: State, token: Int[Array, ""]) -> Float[Array, " task"]:
        return self._of_state(lambda own, *x: own.token_log_probs(*x), state, token)

    def log_beliefs(self, state: State) -> Float[Array, "task hidden"]:
        return self._of_state(lambda own, now: own.log_beliefs(now), state)

    def _start_draw(self, key: PRNGKeyArray, task: Int[Array, ""]) -> Any:
        return self.padded._start_draw(key, task)

    def _draw(self, key: PRNGKeyArray, task: Int[Array, ""], carry: Any) -> tuple[Array, Any]:
        return self.padded._draw(key, task, carry)

    def _of_state(self, function: Callable[..., Array], state: State, *whole: Array) -> Array:
        return self.on_each(
            lambda *x: self.everywhere(function(*x), 0), state, axes=None, whole=whole
        )


@compiled
def _gather(split: Split) -> AbstractTasks:
    return place(split.padded._part(jnp.arange(split.num_tasks, dtype=jnp.int32)), split.mesh)


@final
class Spread(AbstractTasks):
    """For a family that cannot say which of its arrays belong to which task.

    Every device keeps all of them, and XLA splits the state and the work on it.
    """

    tasks: AbstractTasks
    mesh: Mesh = eqx.field(static=True)

    def __init__(self, tasks: AbstractTasks, mesh: Mesh) -> None:
        self.tasks, self.mesh = place(tasks, mesh), mesh

    @property
    def num_tasks(self) -> int:
        return self.tasks.num_tasks

    @property
    def vocab_size(self) -> int:
        return self.tasks.vocab_size

    def whole(self) -> AbstractTasks:
        return self.tasks

    def text_structure(self) -> TextStructure:
        return self.tasks.text_structure()

    def initial_state(self) -> State:
        return self.tasks.initial_state()

    def advance(self, state: State, token: Int[Array, ""]) -> State:
        def spread(leaf: Array) -> Array:
            return place(leaf, self.mesh, 0) if leaf.shape[:1] == (self.num_tasks,) else leaf

        return jax.tree.map(spread, self.tasks.advance(state, token))

    def next_log_probs(self, state: State) -> Float[Array, "task vocab"]:
        return self._joined(self.tasks.next_log_probs(state), 0)

    def token_log_probs(self, state: State, token: Int[Array, ""]) -> Float[Array, " task"]:
        return self._joined(self.tasks.token_log_probs(state, token), 0)

    def log_beliefs(self, state: State) -> Float[Array, "task hidden"]:
        return self._joined(self.tasks.log_beliefs(state), 0)

    def _sums(self, tokens: Int[Array, "batch time"]) -> RunningSum:
        return self._joined(sums_of(self.tasks, tokens), 1)

    def _start_draw(self, key: PRNGKeyArray, task: Int[Array, ""]) -> Any:
        return self.tasks._start_draw(key, task)

    def _draw(self, key: PRNGKeyArray, task: Int[Array, ""], carry: Any) -> tuple[Array, Any]:
        return self.tasks._draw(key, task, carry)

    def _footprint(self, time: int, predicting: bool) -> Footprint:
        return self.tasks._footprint(time, predicting)

    def _joined(self, result: Any, axis: int) -> Any:
        return place(place(result, self.mesh, axis), self.mesh)


Sharded = Split | Spread
