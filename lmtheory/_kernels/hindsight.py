"""Looking back over a chain of hidden states: their laws given the whole text, and the best path.

A chain says how one token changes weights `[batch, task, state]`. The laws given the whole text are
the gradient of its log-probability with respect to a factor on each state at each position, so
only the forward pass is written here, and JAX derives the backward one.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Bool, Float, Int

from .._numerics.arrays import take
from .._numerics.fast_log import fast_log
from .._numerics.logspace import (
    HIGHEST,
    finite_max,
    least_finite,
    least_safe_log,
    log_matmul_exactly,
    logsumexp,
)
from .._numerics.sums import RunningSum, add_up
from .._numerics.ties import first_maximum
from .._text.tokens import PAD
from .base import Decoded, Restarts, Smoothed, Texts
from .forms import EdgesEmit, Form, StatesEmit

Weights = Float[Array, "batch task state"]

_UNROLLED_STATES = 48


class Trellis(NamedTuple):
    """A chain of hidden states, in logs. Each function takes one position's slice of `inputs`."""

    log_initial: Float[Array, "task state"]
    inputs: Any
    """Arrays `[time, batch, ...]`."""
    total: Callable[[Weights, Any], Weights]
    """The weights after a token, summed over the state before it."""
    best: Callable[[Weights, Any], Weights]
    """The same with the best state before it."""
    into: Callable[[Int[Array, "batch task"], Any], Weights]
    """The weight of going from each state to a given one, up to a factor."""
    emitted: Callable[[Any], Weights] | None
    """If states emit, the token's weight under each. No move then comes before a first token."""


def trellis(form: Form, tokens: Texts) -> Trellis:
    ids, tasks = jnp.maximum(tokens, 0).T, jnp.arange(len(form.log_initial))[None]
    if isinstance(form, EdgesEmit):
        edges = form.log_edges.swapaxes(0, 1)
        return Trellis(
            form.log_initial,
            ids,
            lambda x, token: log_matmul_exactly(x, take(edges, token)),
            lambda x, token: _max_plus(x, take(edges, token)),
            lambda state, token: edges[token[:, None], tasks, :, state],
            None,
        )
    moves, emissions = form.log_transitions, jnp.moveaxis(form.log_emissions, 2, 0)
    back = moves.mT
    return Trellis(
        form.log_initial,
        ids,
        lambda x, token: log_matmul_exactly(x, moves[None]) + take(emissions, token),
        lambda x, token: _max_plus(x, moves[None]) + take(emissions, token),
        lambda state, _: take(back, tasks, state),
        lambda token: take(emissions, token),
    )


def smooth(chain: Trellis, tokens: Texts, restarts: Restarts) -> Smoothed:
    real, again, first = _places(tokens, restarts)
    shape = len(tokens), *chain.log_initial.shape
    log_initial = jnp.broadcast_to(chain.log_initial, shape)

    def step(before: Weights, here: tuple) -> tuple[Weights, Array]:
        inputs, real, again, first, log_factors = here
        after = chain.total(before, inputs)
        if chain.emitted is not None:
            after = jnp.where(first, before + chain.emitted(inputs), after)
        fresh = logsumexp(before)[..., None] + log_initial
        after = jnp.where(real, after, jnp.where(again, fresh, before)) + log_factors
        shift = finite_max(after)
        return after - shift, shift[..., 0]

    def log_rest(log_factors: Array) -> tuple[Array, tuple[Array, Array]]:
        inputs = chain.inputs, real, again, first, log_factors[1:]
        end, shifts = lax.scan(jax.checkpoint(step), log_initial + log_factors[0], inputs)
        rest = logsumexp(end)
        return jnp.sum(jnp.where(rest > -jnp.inf, rest, 0.0)), (rest, shifts)

    nothing = jnp.zeros((tokens.shape[1] + 1, *shape), log_initial.dtype)
    laws, (rest, shifts) = jax.grad(log_rest, has_aux=True)(nothing)
    return _added(shifts).add(rest), laws.swapaxes(0, 1)


def smooth_plainly(form: StatesEmit, tokens: Texts) -> tuple[Smoothed, Bool[Array, " batch"]]:
    """The same by matmuls in linear space, and the texts in which nothing can have underflowed."""
    moves, emissions = jnp.exp(form.log_transitions), jnp.exp(form.log_emissions)
    emissions = jnp.pad(jnp.moveaxis(emissions, 2, 0), ((1, 0), (0, 0), (0, 0)), constant_values=1)
    back, ids = moves.mT, jnp.pad(tokens.T + 1, ((0, 1), (0, 0)))  # Padding is now token 0.
    log_floor = least_safe_log(moves.dtype) - least_finite(form.log_emissions)
    log_floor = log_floor - least_finite(form.log_transitions)

    def through(x: Weights, table: Array) -> Weights:
        return jnp.einsum("bki,kij->bkj", x, table, precision=HIGHEST)

    def forward(carry: tuple[Weights, Weights], token: Array) -> tuple[tuple, tuple]:
        (filtered, ahead), real = carry, token[:, None, None] > 0
        joint = ahead * take(emissions, token)
        total = jnp.where(real, jnp.sum(joint, axis=2, keepdims=True), 1.0)
        after = jnp.where(real, joint * (1 / jnp.where(total > 0, total, 1.0)), filtered)
        return (after, through(after, moves)), (filtered, total)

    start = jnp.broadcast_to(jnp.exp(form.log_initial), (len(tokens), *form.log_initial.shape))
    _, (filtered, totals) = lax.scan(forward, (start, start), ids)

    def backward(later: Weights, here: tuple) -> tuple[Weights, Weights]:
        token, filtered, total, first = here
        later = later * take(emissions, token) * (1 / jnp.where(total > 0, total, 1.0))
        later = jnp.where(first, later, through(later, back))
        later = jnp.where(token[:, None, None] > 0, later, 1.0)
        later = jnp.where(filtered > 0, later, 0.0)  # An unreached state's could overflow.
        return later, filtered * later

    inputs = ids, filtered, totals, jnp.arange(len(ids)) == 0
    laws = lax.scan(backward, jnp.ones_like(start), inputs, reverse=True)[1]

    def checked() -> Array:
        return ~jnp.any((filtered > 0) & (filtered < jnp.exp(log_floor)), axis=(0, 2, 3))

    # Where every state leads to every state, no filtered weight is below one move and one token.
    log_least = jnp.minimum(form.log_transitions.min(), least_finite(form.log_initial))
    dense = log_least + least_finite(form.log_emissions) > log_floor
    safe = lax.cond(dense, lambda: jnp.ones(len(tokens), bool), checked)
    safe &= least_finite(form.log_initial) > log_floor
    return (_added(fast_log(totals[..., 0])), laws.swapaxes(0, 1)), safe


def decode(chain: Trellis, tokens: Texts, restarts: Restarts) -> Decoded:
    """Viterbi's recursion. Each choice is made on the way back, for the one state that needs it."""
    real, _, first = _places(tokens, restarts)
    log_initial = jnp.broadcast_to(chain.log_initial, (len(tokens), *chain.log_initial.shape))

    def forward(before: Weights, here: tuple) -> tuple[Weights, tuple]:
        inputs, real, first = here
        if chain.emitted is None:  # The state before a first token is in no result: sum it out.
            opening = chain.total(log_initial, inputs)
        else:
            opening = log_initial + chain.emitted(inputs)
        after = jnp.where(real, jnp.where(first, opening, chain.best(before, inputs)), before)
        top = jnp.max(after, axis=2, keepdims=True)
        after = after - jnp.where(top > -jnp.inf, top, 0.0)
        return after, (after, top[..., 0])

    _, (weights, tops) = lax.scan(forward, jnp.zeros_like(log_initial), (chain.inputs, real, first))

    def backward(log_onward: Weights, here: tuple) -> tuple[Weights, Array]:
        inputs, real, first, weights = here
        state = first_maximum(weights + log_onward)
        onward = jnp.where(real & ~first, chain.into(state, inputs), 0.0)
        return onward, jnp.where(real[..., 0], state, PAD)

    inputs = lax.stop_gradient((chain.inputs, real, first, weights))
    _, states = lax.scan(backward, jnp.zeros_like(log_initial), inputs, reverse=True)
    return _added(tops), jnp.moveaxis(states, 0, 2)


def _places(tokens: Texts, restarts: Restarts) -> tuple[Array, Array, Array]:
    """`[time, batch, 1, 1]`: the tokens that are read, the restarts, and what follows a start."""
    again = jnp.zeros(tokens.shape, bool) if restarts is None else restarts
    first = jnp.pad(again, ((0, 0), (1, 0)), constant_values=True)[:, :-1]
    real, again, first = (x.T[..., None, None] for x in ((tokens != PAD) & ~again, again, first))
    return real, again, first


def _added(terms: Float[Array, "time batch task"]) -> RunningSum:
    return add_up(lambda x: jnp.sum(x, axis=0), terms, len(terms))


def _max_plus(x: Weights, table: Float[Array, "#batch task state state"]) -> Weights:
    if x.shape[-1] > _UNROLLED_STATES:
        return jnp.max(x[..., None] + table, axis=-2)
    best = x[..., :1] + table[..., 0, :]
    for i in range(1, x.shape[-1]):  # One fused loop. XLA's reduction is several times slower.
        other = x[..., i : i + 1] + table[..., i, :]
        best = jnp.where(other > best, other, best)
    return best
