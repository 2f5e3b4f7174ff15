"""Scores whose gradient, the expected counts, comes from the forward-backward algorithm.

That is several times as fast as differentiating a recursion. It has no forward derivative, so only
`lt.fit` asks for it.
"""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Bool, Float, Int

from ..._interface.steps import Solution, Texts
from ..._numerics.arrays import take
from ..._numerics.fast_log import fast_log
from ..._numerics.logspace import HIGHEST
from ..._numerics.sums import RunningSum
from ..._numerics.underflow import least_finite, range_of, trusted
from .forms import StatesEmit


class _Pass(NamedTuple):
    """What the way back needs of the way forward."""

    moves: Float[Array, "task state state"]
    by_token: Float[Array, "task vocab+1 state"]
    ids: Int[Array, "time batch"]
    """One more than each token. Padding is then token 0, which every state emits."""
    filtered: Float[Array, "time task batch state"]
    """The law of each token's state, given the tokens up to it. It is 0 over padding."""
    scales: Float[Array, "time task batch 1"]
    """One over each token's probability. It is 0 over padding, and for a task that is ruled out."""


def scores(form: StatesEmit, tokens: Texts) -> Solution:
    found, ok = _scores(form.log_initial, form.log_transitions, form.log_emissions, tokens)
    return Solution(RunningSum.of(found), ok=ok)


@jax.custom_vjp
def _scores(*arguments: Array) -> tuple[Float[Array, "batch task"], Bool[Array, " batch"]]:
    return _forward(*arguments)[0]


def _forward(
    log_initial: Array, log_moves: Array, log_emissions: Array, tokens: Texts
) -> tuple[tuple[Array, Array], _Pass]:
    moves, ids = jnp.exp(log_moves), tokens.T + 1
    by_token = jnp.pad(jnp.exp(log_emissions).mT, ((0, 0), (1, 0), (0, 0)), constant_values=1)

    def step(ahead: Array, token: Array) -> tuple[Array, tuple]:
        joint = ahead * take(by_token, slice(None), token)
        total = jnp.where(token[None, :, None] > 0, jnp.sum(joint, axis=2, keepdims=True), 1.0)
        filtered = joint * jnp.where((token[None, :, None] > 0) & (total > 0), 1 / total, 0.0)
        return jnp.matmul(filtered, moves, precision=HIGHEST), (filtered, total)

    filtered, totals = lax.scan(step, jnp.exp(log_initial)[:, None].repeat(len(tokens), 1), ids)[1]
    alive = jnp.all(totals > 0, axis=0)
    scales = jnp.where(alive[None] & (ids[:, None, :, None] > 0), 1 / totals, 0.0)
    done = _Pass(moves, by_token, ids, filtered, scales)

    def none_flushed() -> Array:
        log_least = (
            least_finite(log_initial) + least_finite(log_moves) + least_finite(log_emissions)
        )
        least = jnp.min(filtered, (0, 3), where=filtered > 0, initial=1)
        return trusted(0.0, log_least, weight=least)[..., None]

    # A probability of 0 rules a task out only if it did not come from underflow. That test passes
    # over all the filtered laws, so it is skipped while every task is alive.
    ok = jnp.where(alive, _harmless(done), lax.cond(alive.all(), lambda: alive, none_flushed))
    return (fast_log(totals[..., 0]).sum(axis=0).T, ok.all(axis=(0, 2))), done


def _harmless(done: _Pass) -> Bool[Array, "task batch 1"]:
    """Whether all that underflow took from the forward pass is below the likelihood's rounding.

    EM drives unused entries towards 0 without end, so no floor under the terms holds for long. But
    a term that was flushed would have counted only as much as the rest of the text favours its
    state. This bounds that from above, by putting back whatever it may flush itself.
    """
    limits, back = range_of(done.moves.dtype), done.moves.mT
    # The most that flushing can take from one sum over the states.
    lost = back.shape[1] * float(limits.tiny)

    def step(carry: tuple[Array, Array], here: tuple) -> tuple[tuple, None]:
        (rest, most), (token, scale) = carry, here
        later = (rest * take(done.by_token, slice(None), token) + lost) * scale + lost
        before = jnp.where(scale > 0, jnp.matmul(later, back, precision=HIGHEST) + lost, 1.0)
        return (before, jnp.maximum(most, rest * scale)), None

    ones = jnp.ones_like(done.filtered[0])
    most = lax.scan(step, (ones, ones), (done.ids, done.scales), reverse=True)[0][1]
    return jnp.all(most * (lost * len(done.ids)) < float(limits.eps), axis=2, keepdims=True)


def _backward(done: _Pass, cotangents: Any) -> tuple[Array, Array, Array, None]:
    # Each text's cotangent starts its backward pass, so the counts come out weighted and summed.
    weights, back = cotangents[0].T[..., None], done.moves.mT

    def step(carry: tuple, here: tuple) -> tuple[tuple, None]:
        # `later` is the weight of the tokens after this one, given the state of the next.
        (later, _, pairs, emitted), (token, scale, filtered, is_last) = carry, here
        rest = jnp.where(
            is_last[None, :, None], weights, jnp.matmul(later, back, precision=HIGHEST)
        )
        states = jnp.where(scale > 0, filtered * rest, 0.0)
        pairs += jnp.matmul(filtered.mT, later, precision=HIGHEST)
        emitted = emitted.at[:, token].add(states, mode="promise_in_bounds")
        later = rest * take(done.by_token, slice(None), token) * scale
        return (later, states, pairs, emitted), None

    start = *[jnp.zeros_like(done.filtered[0])] * 2, *map(jnp.zeros_like, (back, done.by_token))
    is_last = jnp.pad(done.ids[1:], ((0, 1), (0, 0))) == 0
    steps = done.ids, done.scales, done.filtered, is_last
    _, first, pairs, emitted = lax.scan(step, start, steps, reverse=True)[0]
    # The gradient with respect to the log of an entry is the expected count of its uses.
    return first.sum(axis=1), pairs * done.moves, emitted[:, 1:].mT, None


_scores.defvjp(_forward, _backward)
