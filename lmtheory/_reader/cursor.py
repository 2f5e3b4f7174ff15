"""The compiled operations on a history that has already been read."""

import math
from collections.abc import Callable
from typing import Any, TypeVar, final

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, Int

from .._execution.compiling import compiled
from .._execution.tile import Tile
from .._interface.laws import AbstractLaw
from .._interface.steps import State
from .._numerics.arrays import in_pieces, size_of
from .._numerics.logspace import logsumexp
from .._numerics.sums import RunningSum
from .blocks import Ok, TaskBlock, merged, stacked, with_prior
from .core import Core
from .operations import marked
from .posterior import Posterior, summarize
from .running import operation, shape_of

T = TypeVar("T")


@final
class Cursor(eqx.Module):
    """A place in a sequence. Its size does not depend on how much has been read."""

    states: tuple[State, ...]
    """One for each block."""
    log_joint: RunningSum
    """log q(task, history), for the tasks of all the blocks."""
    length: Int[Array, " *batch"]
    ended: Bool[Array, " *batch"]
    """Whether `eos` has been read."""

    @property
    def possible(self) -> Bool[Array, " *batch"]:
        return jnp.any(self.log_joint.total > -jnp.inf, axis=-1)


def flat(function: Callable[..., T], shape: tuple[int, ...], *trees: tuple[Any, int]) -> T:
    """A function of one batch axis, on trees whose so many batch axes broadcast to `shape`."""

    def flatten(tree: Any, rank: int) -> Any:
        def one(leaf: Array) -> Array:
            tail = leaf.shape[rank:]
            return jnp.broadcast_to(leaf, shape + tail).reshape(math.prod(shape), *tail)

        return jax.tree.map(one, tree)

    results = function(*(flatten(*each) for each in trees))
    return jax.tree.map(lambda x: x.reshape(shape + x.shape[1:]), results)


@compiled
def start(core: Core) -> Cursor:
    """Before any step."""
    blocks = core.blocks(None)
    states = tuple(jax.tree.map(jnp.asarray, x.process.initial_state()) for x in blocks)
    log_prior = jnp.concatenate([x.log_prior for x in blocks])
    # Hits are counted from the start, so that a stream keeps one structure in a scan.
    log_joint = RunningSum.of(log_prior, hits=jnp.zeros(len(log_prior)))
    return Cursor(states, log_joint, jnp.int32(0), jnp.bool(False))


@operation("states")
def condition(core: Core, rows: Any) -> tuple[Cursor, Ok]:
    steps, spoilt = core.screened(rows)
    found = core.per_task("states", steps, core.blocks(None))
    log_joint = with_prior(found.log_likelihoods, core.log_prior).only_if(~spoilt[:, -1:])
    length, ended = steps.mask.sum(axis=1, dtype=jnp.int32), core.ends(steps).any(axis=1)
    return Cursor(found.state, log_joint, length, ended), found.ok


@operation("states")
def extend(
    core: Core, cursor: Cursor, rows: Any
) -> tuple[tuple[Cursor, Float[Array, " *batch"]], Ok]:
    """The cursor after more steps, and their log-probability. Batch axes broadcast."""

    def extend_all(now: Cursor, rows: Any) -> tuple[tuple[Cursor, Array], Ok]:
        steps, spoilt = core.screened(rows, now.length[:, None])
        # No step can follow `eos`.
        spoilt = spoilt[:, -1] | (now.ended & steps.mask[:, 0])
        found = core.per_task("states", steps, core.blocks(None), now.states)
        log_joint = now.log_joint.plus(found.log_likelihoods).only_if(~spoilt[:, None])
        length = now.length + steps.mask.sum(axis=1, dtype=jnp.int32)
        after = Cursor(found.state, log_joint, length, now.ended | core.ends(steps).any(axis=1))
        log_prob = log_joint.summed().minus(now.log_joint.summed()).value
        # NaN marks a history that was impossible already, and -inf one that these steps made so.
        return (after, jnp.where(now.possible, log_prob, jnp.nan)), found.ok

    batch = shape_of(rows)[:-1]
    shape = jnp.broadcast_shapes(cursor.length.shape, batch)
    return flat(extend_all, shape, (cursor, cursor.length.ndim), (rows, len(batch)))


@compiled
def possible_rows(
    core: Core, rows: Any, cursor: Cursor | None = None
) -> Bool[Array, "batch prefix"]:
    """Which prefixes some task allows, to name the step at fault. No row is kept for a task."""

    def work(block: TaskBlock, tile: Tile) -> Array:
        def observe(log_joint: RunningSum, *_: Any) -> Array:
            return jnp.any(log_joint.total > -jnp.inf, axis=1)

        return block.solver(tile.tasks).along(tile.rows, observe, tile.log_weights, tile.state)[2]

    steps, spoilt = core.screened(rows, 0 if cursor is None else cursor.length[:, None])
    blocks, history = core.blocks(steps.y.shape[1]), {}
    if cursor is not None:
        blocks, spoilt = core.blocks(None), spoilt.at[:, 1:].max(cursor.ended[:, None])
        history = {"log_weights": cursor.log_joint.total, "states": cursor.states}

    def either(_: Any, *each: Array) -> Array:
        return jnp.stack(each).any(axis=0)

    return merged(blocks, "states", work, either, core.one_longer(steps), **history) & ~spoilt


def ahead(core: Core, cursor: Cursor, law: Callable[..., AbstractLaw], rows: Any) -> Any:
    """The reader's law of what comes next, for a flat batch.

    `law(process, state, log_weights, row)` is that of one sequence, for the tasks of one tile.
    """

    def work(block: TaskBlock, tile: Tile) -> tuple[Array, AbstractLaw]:
        process = block.solver(tile.tasks).process
        each = jax.vmap(lambda *x: law(process, *x))
        return logsumexp(tile.log_weights), each(tile.state, tile.log_weights, tile.rows[1])

    def merge(_: Any, *each: tuple[Array, AbstractLaw]) -> tuple[Array, AbstractLaw]:
        log_masses, laws = jax.tree.map(lambda *x: jnp.stack(x, axis=1), *each)
        return logsumexp(log_masses), laws.mixed(log_masses)

    history = {"log_weights": cursor.log_joint.split()[0], "states": cursor.states}
    # The lengths tell a tile how many rows it has, where there is no other input.
    _, mixed = merged(
        core.blocks(None), "predictions", work, merge, (cursor.length, rows), **history
    )
    return marked(mixed, cursor.possible)


@compiled
def next_law(core: Core, cursor: Cursor, x: Any, batch: tuple[int, ...] = ()) -> Any:
    """The law of the next observation, for inputs with these batch axes."""

    def law(process: Any, state: State, log_weights: Array, x: Any) -> AbstractLaw:
        return process.next_law(state, x).mixed(log_weights)

    shape = jnp.broadcast_shapes(cursor.length.shape, batch)
    rank, size = cursor.length.ndim, cursor.length.size
    each = jax.tree.map(lambda leaf: leaf.reshape(size, *leaf.shape[rank:]), cursor)
    # A history may serve many inputs, each of which then gets a copy of its state.
    width = max(size, core.execution.cache // (4 * size_of(cursor) // max(size, 1) + 1), 1)

    def laws(owners: Int[Array, " row"], x: Any) -> Any:
        def piece(rows: Int[Array, " piece"]) -> Any:
            now = jax.tree.map(lambda leaf: leaf[owners[rows]], each)
            return ahead(core, now, law, jax.tree.map(lambda leaf: leaf[rows], x))

        if len(owners) == size:
            return ahead(core, each, law, x)
        return in_pieces(piece, len(owners), width)

    owners = jnp.arange(size, dtype=jnp.int32).reshape(cursor.length.shape)
    return flat(laws, shape, (owners, rank), (x, len(batch)))


@compiled
def posterior(core: Core, log_joint: RunningSum) -> Posterior:
    if core.is_mixture:
        ends = np.cumsum([0, *(sum(len(x.log_prior) for x in own) for own in core.groups(None))])
        parts = (
            jax.tree.map(lambda x, i=i: x[..., ends[i] : ends[i + 1]], log_joint)
            for i in range(len(ends) - 1)
        )
        log_joint = stacked([part.summed() for part in parts])
    return summarize(log_joint)
