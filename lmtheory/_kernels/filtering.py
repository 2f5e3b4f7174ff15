"""What is read off a forward recursion: scores, predictions, trajectories and beliefs.

Each function also says for which texts its result can be trusted. For rows, the recursion must be
in linear space, and its tokens must end in one more place of padding.
"""

import math
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Bool, Float

from .._numerics.fast_log import fast_log
from .._numerics.logspace import (
    HIGHEST,
    finite_max,
    least_safe_log,
    log_matmul_exactly,
    log_normalize,
    logsumexp,
    safe_log,
    trusted_floor,
)
from .._numerics.sums import RunningSum
from .._text.tokens import PAD, lengths
from .forms import EdgesEmit, StatesEmit
from .forward import Filter
from .recursions import ByEmitters, Recursion


def scores(
    recursion: Recursion, log_start: Float[Array, "batch task state"], ends: bool
) -> tuple[RunningSum, Any, Bool[Array, " batch"]]:
    """log q(text | task) and, with `ends`, the logs of the last filtered laws, up to a factor."""
    tokens, space = recursion.tokens, recursion.space
    end, _ = recursion.run(recursion.start(log_start))
    sums = jax.tree.map(
        lambda x: jnp.where(tokens[:, :1] == PAD, 0.0, recursion.by_text(x)),
        end.finish(space, recursion.axis)[0],
    )
    log_ends = None
    if ends:
        last = jnp.take_along_axis(tokens, jnp.maximum(lengths(tokens) - 1, 0)[:, None], axis=1)
        log_ends = recursion.by_state(end.vectors, last[:, 0])
        log_ends = log_ends if space.is_log else safe_log(log_ends)
    return sums, log_ends, _safe(recursion, end)


def predictions(
    recursion: Recursion, log_prior: Float[Array, " task"]
) -> tuple[Float[Array, "batch time vocab"], Bool[Array, "batch time"], Bool[Array, " batch"]]:
    """The mixture's law at each position, and whether that position is reached.

    The tasks' weights are made afresh from their logs for each block, so one that underflows can
    come back. A mass is trusted if no term of it can have underflowed, or if it is so large that
    the lost terms are below its rounding error.
    """
    form = recursion.form
    if isinstance(form, EdgesEmit):
        laws = jnp.sum(jnp.exp(form.log_edges), axis=3).swapaxes(1, 2)
        allowed = jnp.any(form.log_edges > -jnp.inf, axis=(0, 2, 3))
    else:
        laws = jnp.matmul(jnp.exp(form[1]), jnp.exp(form.log_emissions), precision=HIGHEST)
        allowed = jnp.any(form.log_emissions > -jnp.inf, axis=(0, 1))
    floor, has_zeros = trusted_floor(laws.dtype), jnp.any(laws == 0, where=allowed[None, None])

    def finish(masses: Array, log_units: Any = None, *, intact: Array, enough: Array) -> tuple:
        plain = masses if log_units is None else masses * jnp.exp(log_units)
        right = (plain >= enough[None, :, None]) | (intact[None, :, None] & (masses == 0))
        if log_units is not None:  # The heaviest task may have been ruled out in this block.
            log_units = log_units - finite_max(log_units)
            plain = masses * jnp.exp(log_units)
        totals = jnp.sum(plain, axis=2, keepdims=True)
        scale = lax.stop_gradient(jnp.where(totals > 0, totals, 1.0))
        log_probs = fast_log(masses / scale) - fast_log(jnp.where(totals > 0, totals / scale, 1.0))
        log_probs = log_probs if log_units is None else log_probs + log_units
        return log_probs, totals[..., 0] > 0, jnp.all(right | ~allowed[None, None], axis=(0, 2))

    def watch(before: Filter) -> tuple[Any, Any]:
        least, sums = jax.tree.map(recursion.by_text, (before.least, before.log_likelihoods))
        log_weights, _ = sums.only_if(least < jnp.inf).add(log_prior[None]).split()
        log_weights = log_weights - finite_max(log_weights)
        # No term of a lane's masses in this block is below its weight times this.
        log_terms = fast_log(jnp.minimum(least, 1.0)) + (recursion.block + 1) * recursion.log_least
        if isinstance(recursion, ByEmitters):
            intact = jnp.all((log_terms > math.log(floor)) | jnp.isneginf(log_weights), axis=1)
            enough = jnp.where(intact, 0.0, floor)
            masses = partial(recursion.masses, laws, log_weights)
            return (
                lambda vectors, pair: (vectors, pair[0]),
                lambda seen: finish(*masses(*seen), intact=intact, enough=enough),
            )
        weights, intact, added = _lifted(log_weights, log_terms, has_zeros)
        enough = (
            jnp.where(intact, 0.0, floor) + added * recursion.states / jnp.finfo(laws.dtype).eps
        )
        return (
            lambda vectors, _: recursion.mix(laws, weights, vectors),
            partial(finish, intact=intact, enough=enough),
        )

    end, (*rows, safe) = recursion.run(recursion.start(form.log_initial[None]), watch)
    log_probs, possible = (_by_position(recursion, x) for x in rows)
    if isinstance(form, StatesEmit):
        log_first = log_matmul_exactly(form.log_initial, form.log_emissions)
        log_first = logsumexp(log_normalize(log_prior)[:, None] + log_first, axis=0)
        log_probs = jnp.where(_unread(recursion)[..., None], log_first[None, None], log_probs)
        possible = jnp.where(_unread(recursion), jnp.any(log_prior > -jnp.inf), possible)
    return log_probs, possible, jnp.all(safe, axis=0) & _safe(recursion, end)


def _lifted(
    log_weights: Float[Array, "batch task"], log_terms: Array, has_zeros: Bool[Array, ""]
) -> tuple[Float[Array, "batch task"], Bool[Array, " batch"], Float[Array, " batch"]]:
    """The weights, whether no term can underflow, and how much weight was added to that end.

    Where laws have zeros, a mass of zero must be trusted too. So there a task that is far too light
    to matter is lifted to where it cannot underflow.
    """
    log_floor = least_safe_log(log_weights.dtype) - log_terms
    light = (log_weights > -jnp.inf) & (log_weights < log_floor)
    lifted = light & has_zeros & (log_floor < least_safe_log(log_weights.dtype) / 4)
    weights = jnp.exp(jnp.where(lifted, log_floor, log_weights))
    added = jnp.sum(jnp.where(lifted, lax.stop_gradient(weights), 0.0), axis=1)
    return weights, ~jnp.any(light & ~lifted, axis=1), added


def trajectories(
    recursion: Recursion, log_prior: Float[Array, " task"], with_beliefs: bool
) -> tuple[RunningSum, Any, Bool[Array, " batch"]]:
    """log q(task, prefix) at each position and, if asked, each task's law of its hidden state."""
    form, axis = recursion.form, recursion.axis

    def look(vectors: Array, pair: Array) -> tuple[Array, Any]:
        totals = jnp.sum(vectors, axis, keepdims=True)
        laws = None
        if with_beliefs:
            laws = recursion.by_state(vectors / jnp.where(totals > 0, totals, 1.0), pair[0])
        return recursion.by_text(jnp.squeeze(totals, axis)), laws

    def watch(before: Filter) -> tuple[Any, Any]:
        shifts = jax.tree.map(lambda x: recursion.by_text(x)[None], before.log_likelihoods)
        return look, lambda seen: (
            shifts.add(log_prior[None, None]).add(fast_log(seen[0])),
            seen[1],
        )

    end, seen = recursion.run(recursion.start(form.log_initial[None]), watch)
    log_joint, laws = jax.tree.map(lambda x: _by_position(recursion, x), seen)
    laws = form.beliefs(laws) if with_beliefs else None
    if isinstance(form, StatesEmit):
        unread = _unread(recursion)[..., None]
        start = RunningSum.of(log_prior[None, None])
        log_joint = jax.tree.map(lambda x, y: jnp.where(unread, x, y), start, log_joint)
        if laws is not None:
            initial = jnp.exp(form.log_initial[None, None, :, : laws.shape[-1]])
            laws = jnp.where(unread[..., None], initial, laws)
    return log_joint, laws, _safe(recursion, end)


def _safe(recursion: Recursion, end: Filter) -> Bool[Array, " batch"]:
    return jnp.all(recursion.by_text(end.safe), axis=1) & recursion.suits


def _by_position(recursion: Recursion, seen: Array) -> Array:
    """From `[block, symbol, batch, ...]` to `[batch, time, ...]`."""
    return lax.collapse(seen, 0, 2)[: recursion.tokens.shape[1]].swapaxes(0, 1)


def _unread(recursion: Recursion) -> Bool[Array, "batch time"]:
    """The positions before any token, where the recursion has nothing yet if states emit."""
    tokens = recursion.tokens
    return (jnp.arange(tokens.shape[1]) == 0)[None] | (tokens[:, :1] == PAD)
