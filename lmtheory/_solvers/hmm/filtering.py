"""What is read off a forward recursion: scores, predictions, trajectories and beliefs.

Each function also says for which texts its result can be trusted. For rows, the recursion must be
in linear space.
"""

from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Bool, Float

from ..._interface.laws import Categorical
from ..._interface.steps import Solution
from ..._numerics.arrays import from_blocks
from ..._numerics.fast_log import fast_log
from ..._numerics.logspace import finite_max, safe_log
from ..._numerics.underflow import least_safe_log, trusted
from ..._text.tokens import PAD, lengths
from .forms import EdgesEmit
from .forward import Filter
from .recursions import ByEmitters, Recursion


def scores(
    recursion: Recursion, log_start: Float[Array, "batch task state"], ends: bool
) -> Solution:
    """With `ends`, the state is the logs of the last filtered laws, up to a factor."""
    tokens, space = recursion.tokens, recursion.space
    end, _ = recursion.run(recursion.start(log_start))
    sums = jax.tree.map(
        lambda x: jnp.where(tokens[:, :1] == PAD, 0.0, recursion.by_text(x)),
        end.finish(space, recursion.axis),
    )
    log_ends = None
    if ends:
        last = jnp.take_along_axis(tokens, jnp.maximum(lengths(tokens) - 1, 0)[:, None], axis=1)
        log_ends = recursion.by_state(end.vectors, last[:, 0])
        log_ends = log_ends if space.is_log else safe_log(log_ends)
    return Solution(sums, log_ends, ok=_safe(recursion, end))


def predictions(recursion: Recursion, log_prior: Float[Array, " task"]) -> Solution:
    """For a recursion that opens.

    The tasks' weights are made afresh from their logs for each block, so one that underflows can
    come back.
    """
    form, laws = recursion.form, recursion.laws()
    if isinstance(form, EdgesEmit):
        allowed = jnp.any(form.log_edges > -jnp.inf, axis=(0, 2, 3))[None, None]
    else:
        allowed = jnp.any(form.log_emissions > -jnp.inf, axis=(0, 1))[None, None]

    def of_sparse(log_weights: Array, log_terms: Array, seen: tuple) -> tuple[Array, Array]:
        log_probs, log_mass = recursion.log_laws(laws, log_weights, *seen)  # pyright: ignore[reportAttributeAccessIssue]
        # Each task is summed alone, so nothing that counts is lost if its own terms are intact.
        log_least = jnp.min(log_terms, axis=1, where=log_weights > -jnp.inf, initial=0.0)
        smallest = jnp.min(log_probs + log_mass[..., None], (0, 2), where=allowed, initial=0.0)
        return log_probs, trusted(jnp.exp(smallest), log_least)

    def of_dense(log_least: Array, added: Array, masses: Array) -> tuple[Array, Array]:
        # The tasks' weights may be 1e-400 apart, so each token's mixed mass needs the guard too.
        right = trusted(masses, log_least[None, :, None], added=added[None, :, None])
        totals = jnp.sum(masses, axis=2, keepdims=True)
        # As in `lookup.predict`: the second log is 0, and carries the frozen divisor's gradient.
        scale = lax.stop_gradient(jnp.where(totals > 0, totals, 1.0))
        log_probs = fast_log(masses / scale) - fast_log(jnp.where(totals > 0, totals / scale, 1.0))
        return log_probs, jnp.all(right | ~allowed, axis=(0, 2))

    def watch(before: Filter) -> tuple[Any, Any]:
        least, sums = jax.tree.map(recursion.by_text, (before.least, before.log_likelihoods))
        # A lane with no live state keeps a finite sum of scales, so it is ruled out by hand.
        log_weights, _ = sums.only_if(least < jnp.inf).add(log_prior[None]).split()
        log_weights = log_weights - finite_max(log_weights)
        # No term of a lane's masses in this block is below its weight times this.
        log_terms = fast_log(jnp.minimum(least, 1.0)) + (recursion.block + 1) * recursion.log_least
        if isinstance(recursion, ByEmitters):
            return lambda x, pair: (x, pair[0]), partial(of_sparse, log_weights, log_terms)
        has_zeros = jnp.any(laws == 0, where=allowed)
        weights, log_least, added = _lifted(log_weights, log_terms, has_zeros)
        return (
            lambda vectors, _: recursion.mix(laws, weights, vectors),
            partial(of_dense, log_least, added * recursion.states),
        )

    end, (log_probs, safe) = recursion.run(recursion.start(form.log_initial[None]), watch)
    ok = jnp.all(safe, axis=0) & _safe(recursion, end)
    return Solution(law=Categorical(from_blocks(log_probs, recursion.tokens.shape[1])), ok=ok)


def _lifted(
    log_weights: Float[Array, "batch task"], log_terms: Array, has_zeros: Bool[Array, ""]
) -> tuple[Float[Array, "batch task"], Float[Array, " batch"], Float[Array, " batch"]]:
    """The weights, a floor under the logs of their terms, and how much weight was added.

    Where laws have zeros, a mass of zero must be trusted too. So there a task that is far too light
    to matter is lifted to where it cannot underflow.
    """
    log_floor = least_safe_log(log_weights.dtype) + 1 - log_terms
    light = (log_weights > -jnp.inf) & (log_weights < log_floor)
    # A floor that is not itself tiny would add more weight than the guard could accept.
    lifted = light & has_zeros & (log_floor < least_safe_log(log_weights.dtype) / 4)
    log_weights = jnp.where(lifted, log_floor, log_weights)
    weights = jnp.exp(log_weights)
    added = jnp.sum(jnp.where(lifted, lax.stop_gradient(weights), 0.0), axis=1)
    log_least = jnp.min(log_weights + log_terms, axis=1, where=log_weights > -jnp.inf, initial=0.0)
    return weights, log_least, added


def trajectories(recursion: Recursion, with_beliefs: bool) -> Solution:
    form, axis = recursion.form, recursion.axis

    def look(vectors: Array, pair: Array) -> tuple[Array, Any]:
        totals = jnp.sum(vectors, axis, keepdims=True)
        laws = None
        if with_beliefs:
            laws = recursion.by_state(vectors / jnp.where(totals > 0, totals, 1.0), pair[0])
        return recursion.by_text(jnp.squeeze(totals, axis)), laws

    def watch(before: Filter) -> tuple[Any, Any]:
        shifts = jax.tree.map(lambda x: recursion.by_text(x)[None], before.log_likelihoods)
        return look, lambda seen: (shifts.add(fast_log(seen[0])), seen[1])

    end, seen = recursion.run(recursion.start(form.log_initial[None]), watch)
    sums, laws = from_blocks(seen, recursion.tokens.shape[1])
    laws = form.beliefs(laws) if with_beliefs else None
    if recursion.lags:
        unread = _unread(recursion)[..., None]
        sums = sums.where(~unread)
        if laws is not None:
            initial = jnp.exp(form.log_initial[None, None, :, : laws.shape[-1]])
            laws = jnp.where(unread[..., None], initial, laws)
    return Solution(sums, hidden=laws, ok=_safe(recursion, end))


def _safe(recursion: Recursion, end: Filter) -> Bool[Array, " batch"]:
    return jnp.all(recursion.by_text(end.safe), axis=1) & recursion.suits


def _unread(recursion: Recursion) -> Bool[Array, "batch time"]:
    """The positions before any token, where a recursion that lags has nothing yet."""
    tokens = recursion.tokens
    return (jnp.arange(tokens.shape[1]) == 0)[None] | (tokens[:, :1] == PAD)
