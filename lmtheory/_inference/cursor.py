"""The compiled operations on a history that has already been read."""

import math
from collections.abc import Callable
from typing import Any, final

import equinox as eqx
import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int

from .._numerics.compiling import compiled
from .._numerics.logspace import finite_max, logsumexp
from .._numerics.loops import long_scan
from .._tasks.base import Progress
from .._text.tokens import PAD, lengths
from .mixture import Mixture, ruled_out, scores


@final
class Cursor(eqx.Module):
    """A place in a text. Its size does not depend on how much has been read."""

    progress: Progress
    length: Int[Array, " *batch"]
    ended: Bool[Array, " *batch"]
    """Whether `eos` has been read."""

    def after(self, mixture: Mixture, token: Int[Array, ""]) -> "Cursor":
        """One token on. Padding changes nothing, and an invalid token rules every task out."""
        real = token != PAD
        invalid = (token < PAD) | (token >= mixture.tasks.vocab_size) | (real & self.ended)
        progress = self.progress.after(mixture.tasks, jnp.where(invalid, PAD, token))
        return Cursor(
            Progress(progress.state, ruled_out(progress.log_joint, invalid)),
            self.length + real.astype(jnp.int32),
            self.ended | mixture.is_eos(token),
        )

    def next_log_probs(self, mixture: Mixture) -> Float[Array, " vocab"]:
        """All `-inf` where the text has ended or is impossible."""
        return jnp.where(self.ended, -jnp.inf, self.progress.next_log_probs(mixture.tasks))

    def broadcast(self, shape: tuple[int, ...]) -> "Cursor":
        rank = self.length.ndim
        return jax.tree.map(lambda leaf: jnp.broadcast_to(leaf, shape + leaf.shape[rank:]), self)


def over_batch(function: Callable[..., Any], cursor: Cursor, *args: Array) -> Any:
    """A function of one cursor, mapped over all its batch axes."""
    for _ in cursor.length.shape:
        function = jax.vmap(function)
    return function(cursor, *args)


@compiled
def condition(mixture: Mixture, tokens: Int[Array, "batch time"]) -> Cursor:
    clean, spoilt = mixture.screen(tokens)
    log_likelihoods, state = scores(mixture, clean, states=True)
    log_joint = log_likelihoods.add(mixture.log_weights[None])
    progress = Progress(state, ruled_out(log_joint, spoilt[:, -1]))
    return Cursor(progress, lengths(clean), jnp.any(mixture.is_eos(clean), axis=1))


@compiled
def extend(
    mixture: Mixture, cursor: Cursor, tokens: Int[Array, "*batch time"]
) -> tuple[Cursor, Int[Array, " *batch"], Float[Array, " *batch"]]:
    """The cursor after the tokens, how many left it possible, and their log-probability."""

    def extend_one(cursor: Cursor, tokens: Int[Array, " time"]) -> tuple[Cursor, Array, Array]:
        def step(now: Cursor, token: Int[Array, ""]) -> tuple[Cursor, Array]:
            now = now.after(mixture, token)
            return now, now.progress.possible

        resumed = jnp.pad((tokens[:-1] == PAD) & (tokens[1:] != PAD), (1, 0))
        tokens = jnp.where(resumed, mixture.tasks.vocab_size, tokens)
        end, possible = long_scan(step, cursor, tokens, PAD, math.prod(shape))
        # Both evidences are measured from one shift, so a long history costs no digits.
        before, after = (
            logsumexp((joint.total - finite_max(cursor.progress.log_joint.total)) + joint.error)
            for joint in (cursor.progress.log_joint, end.progress.log_joint)
        )
        return end, jnp.sum(possible, dtype=jnp.int32), after - before

    shape = jnp.broadcast_shapes(cursor.length.shape, tokens.shape[:-1])
    tokens = jnp.broadcast_to(tokens, (*shape, tokens.shape[-1]))
    return over_batch(extend_one, cursor.broadcast(shape), tokens)


@compiled
def next_log_probs(mixture: Mixture, cursor: Cursor) -> Float[Array, "*batch vocab"]:
    log_probs = over_batch(lambda now: now.next_log_probs(mixture), cursor)
    return jnp.where(cursor.progress.possible[..., None], log_probs, jnp.nan)
