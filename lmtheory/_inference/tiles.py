"""Running a kernel on tiles of sequences by tasks that fit a budget, on one device or on a mesh.

A kernel takes some of the tasks, their part of the prior and some of the sequences. Its results
have a leading batch axis. `per_task` joins the tiles' results side by side, and `merged` combines
them two at a time.
"""

from collections.abc import Callable
from typing import Any, TypeAlias, TypeVar

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float, Int

from .._numerics.arrays import in_pieces
from .._numerics.devices import place
from .._numerics.logspace import float_dtype
from .._tasks.base import AbstractTasks
from .._tasks.sharded import Split, Spread

T = TypeVar("T")

Kernel: TypeAlias = Callable[[AbstractTasks, Float[Array, " task"], Int[Array, "batch time"]], T]

_LEAST_WIDTH = 512
"""Sequences are split before a tile has fewer tasks than this, which vector units need."""


def per_task(
    kernel: Kernel[tuple[Any, Any]],
    tasks: AbstractTasks,
    log_prior: Float[Array, " task"],
    tokens: Int[Array, "batch time"],
    budget: int,
    axis: int,
) -> tuple[Any, Any]:
    """For a kernel that gives results with the tasks on `axis`, and a batch of states or None."""
    if isinstance(tasks, Split):

        def on_device(own: AbstractTasks, log_prior: Array, tokens: Array) -> tuple[Any, Any]:
            results, states = per_task(kernel, own, log_prior, tokens, budget, axis)
            return tasks.everywhere(results, axis), states

        return tasks.on_each(on_device, _padded(tasks, log_prior), axes=(None, 1), whole=(tokens,))

    def rows(tokens: Array, width: int) -> tuple[Any, Any]:
        if width == tasks.num_tasks:
            return kernel(tasks._built(), log_prior, tokens)
        tile = jax.checkpoint(lambda ids: kernel(tasks._part(ids)._built(), log_prior[ids], tokens))
        return in_pieces(tile, tasks.num_tasks, width, axis)

    results, states = _by_sequences(rows, tasks, tokens, budget, predicting=False)
    return place(results, _mesh(tasks)), states


def merged(
    kernel: Kernel[T],
    merge: Callable[[T, T, Int[Array, "batch time"]], T],
    tasks: AbstractTasks,
    log_prior: Float[Array, " task"],
    tokens: Int[Array, "batch time"],
    budget: int,
    *,
    predicting: bool = False,
) -> T:
    """For a kernel whose results have no task axis, and ignore tasks with prior zero."""

    def fold(part: Callable[[Array], T], parts: int, tokens: Array) -> T:
        def step(so_far: T | Any, index: Array) -> tuple[T, None]:
            new = part(index)
            return jax.tree.map(
                lambda *x: jnp.where(index == 0, *x), new, merge(so_far, new, tokens)
            ), None

        nothing = jax.tree.map(jnp.zeros_like, jax.eval_shape(part, jnp.int32(0)))
        return lax.scan(jax.checkpoint(step), nothing, jnp.arange(parts, dtype=jnp.int32))[0]

    if isinstance(tasks, Split):

        def on_device(own: AbstractTasks, log_prior: Array, tokens: Array) -> T:
            result = merged(kernel, merge, own, log_prior, tokens, budget, predicting=predicting)
            each = lax.all_gather(result, tasks.mesh.axis_names)
            return fold(lambda i: jax.tree.map(lambda x: x[i], each), tasks.mesh.size, tokens)

        return tasks.on_each(on_device, _padded(tasks, log_prior), axes=None, whole=(tokens,))

    def rows(tokens: Array, width: int) -> T:
        size = tasks.num_tasks
        if width == size:
            return kernel(tasks._built(), log_prior, tokens)

        @jax.jit  # Traced once, for its shape and for the loop.
        def tile(index: Array) -> T:
            ids = index * width + jnp.arange(width, dtype=jnp.int32)
            real, ids = ids < size, jnp.minimum(ids, size - 1)
            return kernel(
                tasks._part(ids)._built(), jnp.where(real, log_prior[ids], -jnp.inf), tokens
            )

        return fold(tile, -(-size // width), tokens)

    return place(_by_sequences(rows, tasks, tokens, budget, predicting), _mesh(tasks))


def tile_shape(
    tasks: AbstractTasks, batch: int, time: int, budget: int, predicting: bool
) -> tuple[int, int]:
    """The sequences and the tasks in a tile. The smallest is one of each, whatever the budget."""
    size, room = tasks.num_tasks, budget // float_dtype().itemsize
    table, lane = tasks._footprint(time, predicting)
    cache = cached(room)
    if size * (table + batch * lane) <= room and size * batch * lane <= cache:
        return batch, size
    if not tasks._splits():
        return _even(batch, cache // (size * lane)), size
    least = min(size, _LEAST_WIDTH, max(1, room // (2 * (table + lane))))
    # Where one table is already too much, few sequences would only make it again and again.
    spare = min(max(room // least - table, table), max(cache // least, table))
    rows = _even(batch, spare // lane)
    return rows, _even(size, min(room // (table + rows * lane), max(least, cache // (rows * lane))))


def cached(room: int) -> int:
    """On a CPU, larger tiles than this leave the cache, and take two or three times as long."""
    return min(room, 2**23) if jax.default_backend() == "cpu" else room


def _even(total: int, most: int) -> int:
    """The size of the fewest equal pieces of at most `most`."""
    return -(-total // -(-total // max(most, 1)))


def _by_sequences(
    rows: Callable[[Array, int], T],
    tasks: AbstractTasks,
    tokens: Array,
    budget: int,
    predicting: bool,
) -> T:
    size, width = tile_shape(tasks, len(tokens), tokens.shape[1], budget, predicting)
    if size == len(tokens):
        return rows(tokens, width)
    return in_pieces(
        jax.checkpoint(lambda ids: rows(jnp.asarray(tokens)[ids], width)), len(tokens), size
    )


def _padded(tasks: Split, log_prior: Float[Array, " task"]) -> Float[Array, " padded"]:
    return jnp.pad(
        log_prior, (0, tasks.padded.num_tasks - len(log_prior)), constant_values=-jnp.inf
    )


def _mesh(tasks: AbstractTasks) -> Any:
    return tasks.mesh if isinstance(tasks, Spread) else None
