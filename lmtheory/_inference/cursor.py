"""The compiled operations on a history that has already been read."""

import math
from collections.abc import Callable
from functools import partial
from typing import TypeVar, final

import equinox as eqx
import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int

from .._execution.tile import Tile
from .._kernels.base import Kernel, Progress, Stepper
from .._numerics.compiling import compiled
from .._numerics.logspace import finite_max, logsumexp
from .._numerics.sums import RunningSum
from .._text.tokens import PAD, lengths
from .reader import Reader, added, operation, ruled_out, scores

T = TypeVar("T")


@final
class Cursor(eqx.Module):
    """A place in a text. Its size does not depend on how much has been read."""

    progress: Progress
    length: Int[Array, " *batch"]
    ended: Bool[Array, " *batch"]
    """Whether `eos` has been read."""

    def broadcast(self, shape: tuple[int, ...]) -> "Cursor":
        rank = self.length.ndim
        return jax.tree.map(lambda leaf: jnp.broadcast_to(leaf, shape + leaf.shape[rank:]), self)


def flat(function: Callable[..., T], cursor: Cursor, *others: Array) -> T:
    """A function of cursors with one batch axis, on any number."""
    shape = cursor.length.shape
    size, rank = math.prod(shape), len(shape)
    inputs = jax.tree.map(lambda x: x.reshape(size, *x.shape[rank:]), (cursor, *others))
    return jax.tree.map(lambda x: x.reshape(shape + x.shape[1:]), function(*inputs))


@operation(lambda cursor: jnp.isnan(cursor.progress.log_joint.total), streams=True)
def condition(reader: Reader, tokens: Int[Array, "batch time"]) -> Cursor:
    clean, spoilt = reader.screen(tokens)
    log_likelihoods, state = scores(reader, clean, states=True)
    log_joint = log_likelihoods.add(reader.log_weights[None])
    progress = Progress(state, ruled_out(log_joint, spoilt[:, -1]))
    return Cursor(progress, lengths(clean), jnp.any(reader.is_eos(clean), axis=1))


@operation(lambda result: jnp.isnan(result[0].progress.log_joint.total), streams=True)
def extend(
    reader: Reader, cursor: Cursor, tokens: Int[Array, "*batch time"]
) -> tuple[Cursor, Float[Array, " *batch"]]:
    """The cursor after the tokens, and their log-probability."""

    def extend_all(now: Cursor, tokens: Int[Array, "batch time"]) -> tuple[Cursor, Array]:
        clean, spoilt = reader.screen(tokens)
        spoilt = spoilt[:, -1] | (now.ended & (tokens[:, 0] != PAD))
        sums, state = scores(reader, clean, now.progress.state, states=True)
        old = now.progress.log_joint
        new = ruled_out(old.plus(sums), spoilt)
        # Both evidences are measured from one shift, so a long history costs no digits.
        before, after = (logsumexp((x.total - finite_max(old.total)) + x.error) for x in (old, new))
        ended = now.ended | jnp.any(reader.is_eos(tokens), axis=1)
        return Cursor(Progress(state, new), now.length + lengths(tokens), ended), after - before

    shape = jnp.broadcast_shapes(cursor.length.shape, tokens.shape[:-1])
    tokens = jnp.broadcast_to(tokens, (*shape, tokens.shape[-1]))
    return flat(extend_all, cursor.broadcast(shape), tokens)


@compiled
def possible_tokens(reader: Reader, cursor: Cursor, tokens: Int[Array, "1 time"]) -> Int[Array, ""]:
    """How many of these tokens leave a batch of one cursor possible."""

    def work(kernel: Kernel, tile: Tile) -> Bool[Array, "1 time"]:
        return kernel.along(tile.log_weights, tile.rows, lambda x: x.possible, tile.state)[1]

    clean, spoilt = reader.screen(tokens)
    clean = jnp.pad(clean, ((0, 0), (0, 1)), constant_values=PAD)
    tile = Tile(reader.tasks, cursor.progress.log_joint.total[0], clean, cursor.progress.state)
    possible = reader.merged(work, lambda x, y, _: x | y, tile) & ~spoilt & ~cursor.ended[:, None]
    return jnp.sum(possible[:, 1:], dtype=jnp.int32)


def mixed(
    reader: Reader, law: Callable[[Stepper, Progress, Array], Array], cursor: Cursor
) -> Array:
    """The law of what comes next, where `law(tasks, progress, ended)` is that of a tile."""

    def work(kernel: Kernel, tile: Tile) -> Array:
        ended, log_total = tile.rows
        progress = Progress(tile.state, RunningSum.of(tile.log_weights))
        log_probs = jax.vmap(partial(law, kernel.tasks))(progress, ended)
        return log_probs + (logsumexp(tile.log_weights) - log_total)[:, None]

    def all_rows(now: Cursor) -> Array:
        (log_weights, _), possible = now.progress.log_joint.split(), now.progress.possible
        rows = now.ended, jnp.where(possible, logsumexp(log_weights), 0.0)
        tile = Tile(reader.tasks, log_weights, rows, now.progress.state)
        return jnp.where(
            possible[:, None], reader.merged(work, added, tile, predicting=True), jnp.nan
        )

    return flat(all_rows, cursor)


@compiled
def next_log_probs(reader: Reader, cursor: Cursor) -> Float[Array, "*batch vocab"]:
    def law(tasks: Stepper, now: Progress, ended: Bool[Array, ""]) -> Float[Array, " vocab"]:
        return jnp.where(ended, -jnp.inf, now.next_log_probs(tasks))

    return mixed(reader, law, cursor)
