"""Weights on how many tokens the present segment holds and on its task, and looking back on them.

`emitted[t, n, k]` is log q(token t | inner task k, started n tokens earlier).
"""

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Bool, Float, Int

from .._numerics.arrays import select
from .._numerics.logspace import finite_max, logsumexp
from .._numerics.sums import RunningSum, add_up
from .._numerics.ties import first_maximum
from .._text.tokens import PAD, repeat_last_row
from .base import Decoded, Smoothed, Texts

Emitted = Float[Array, "batch time held inner"]
Hazards = Float[Array, "task held 2"]


def opening(log_prior: Float[Array, "task inner"], room: int) -> Float[Array, "task held inner"]:
    return jnp.pad(log_prior[:, None], ((0, 0), (0, room - 1), (0, 0)), constant_values=-jnp.inf)


def aged(
    log_weights: Float[Array, "task held inner"], log_hazards: Hazards, log_prior: Array
) -> Float[Array, "task held inner"]:
    """The weights for the next token, from those of the one that was just read."""
    log_ended = logsumexp(lax.collapse(log_weights + log_hazards[..., 1:], 1, 3))
    log_new = log_ended[:, None, None] + log_prior[None, None]
    return jnp.concatenate([log_new, (log_weights + log_hazards[..., :1])[:, :-1]], axis=1)


def smooth(emitted: Emitted, log_hazards: Hazards, log_prior: Array, tokens: Texts) -> Smoothed:
    """As in `hindsight`, the laws are a gradient with respect to a factor on each inner task."""
    log_initial = jnp.tile(log_prior, (len(log_hazards), 1))

    def step(before: Array, here: tuple[Array, Array, Array]) -> tuple[Array, Array]:
        emitted, real, log_factors = here
        after = before + jnp.where(real, emitted[None], 0.0) + log_factors[:, None]
        shift = finite_max(lax.collapse(after, 1, 3))
        return aged(after - shift[..., None], log_hazards, log_prior), shift[:, 0]

    def log_rest(log_factors: Array, emitted: Array, real: Array) -> tuple[Array, tuple]:
        start = opening(log_initial, log_hazards.shape[1])
        end, shifts = lax.scan(jax.checkpoint(step), start, (emitted, real, log_factors))
        rest = logsumexp(lax.collapse(end, 1, 3))
        return jnp.sum(jnp.where(rest > -jnp.inf, rest, 0.0)), (rest, shifts)

    nothing = jnp.zeros((tokens.shape[1], *log_initial.shape), log_prior.dtype)
    each = jax.vmap(jax.grad(log_rest, has_aux=True), (None, 0, 0))
    laws, (rest, shifts) = each(nothing, emitted, tokens != PAD)
    sums = add_up(lambda x: jnp.sum(x, axis=1), shifts, tokens.shape[1]).add(rest)
    return sums, repeat_last_row(jnp.concatenate([laws[:, :1], laws], axis=1), tokens)


def decode(emitted: Emitted, log_hazards: Hazards, log_prior: Array, tokens: Texts) -> Decoded:
    one = jax.vmap(jax.vmap(_decode, (None, 0, None, None)), (0, None, None, 0))
    log_best, states = one(emitted, log_hazards, log_prior, tokens != PAD)
    return RunningSum.of(log_best), states


def _decode(
    emitted: Array, log_hazards: Array, log_prior: Array, real: Bool[Array, " time"]
) -> tuple[Float[Array, ""], Int[Array, " time"]]:
    """The best sequence of inner tasks, for one text and one row of hazards.

    A new segment may draw the same task, which no state shows. So the cuts within a run of one task
    are summed over, for each place where the run may have begun, and only the runs are maximised.
    That takes the cube of the length.
    """
    time, room, size = emitted.shape
    places, others = jnp.arange(time, dtype=jnp.int32), ~jnp.eye(size, dtype=bool)
    log_ends, log_goes_on = log_hazards[None, :, 1:], log_hazards[None, :, :1]

    def forward(carry: tuple, here: tuple) -> tuple[tuple, tuple]:
        (runs, entry), (place, emitted) = carry, here  # `runs` is `[first place, held, inner]`.
        begins = (places == place)[:, None, None] & (jnp.arange(room) == 0)[None, :, None]
        runs = jnp.where(begins, entry[None, None], runs) + emitted[None]
        ended, open_ = logsumexp(runs + log_ends, axis=1), logsumexp(runs, axis=1)
        later = [(ended + log_prior[None])[:, None], (runs + log_goes_on)[:, :-1]]
        best = jnp.max(ended, axis=0)
        before = jnp.where(others, best[None], -jnp.inf)
        carry = jnp.concatenate(later, axis=1), jnp.max(before, axis=1) + log_prior
        closed = first_maximum(ended.T), first_maximum(before)
        return carry, (closed, jnp.max(open_, axis=0), first_maximum(open_.T))

    start = jnp.full((time, room, size), -jnp.inf, emitted.dtype), log_prior
    _, ((begun, earlier), log_open, open_since) = lax.scan(forward, start, (places, emitted))
    last = jnp.maximum(jnp.sum(real, dtype=jnp.int32) - 1, 0)
    final = first_maximum(log_open[last])

    def backward(run: tuple[Array, Array], place: Array) -> tuple[tuple, Array]:
        state, since = run
        other = earlier[place, state]
        state, since = select(place < since, (other, begun[place, other]), run)
        return (state, since), state

    _, states = lax.scan(backward, (final, open_since[last, final]), places, reverse=True)
    return jnp.where(real[0], log_open[last, final], 0.0), jnp.where(real, states, PAD)
