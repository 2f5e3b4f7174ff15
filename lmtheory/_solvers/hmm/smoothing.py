"""Forward-backward by matmuls in linear space. `Trellis.smooth`, in log space, is its fallback."""

import jax.numpy as jnp
from jax import lax
from jaxtyping import Array

from ..._interface.steps import Solution, Texts
from ..._interface.trellis import Weights, added
from ..._numerics.arrays import take
from ..._numerics.fast_log import fast_log
from ..._numerics.logspace import HIGHEST
from ..._numerics.underflow import least_finite, trusted
from .forms import StatesEmit


def smooth(form: StatesEmit, tokens: Texts) -> Solution:
    moves, emissions = jnp.exp(form.log_transitions), jnp.exp(form.log_emissions)
    emissions = jnp.pad(jnp.moveaxis(emissions, 2, 0), ((1, 0), (0, 0), (0, 0)), constant_values=1)
    back, ids = moves.mT, tokens.T + 1  # Padding is now token 0, which every state emits.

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
        # No move comes before the first token: the start state is the one that emits it.
        later = jnp.where(first, later, through(later, back))
        later = jnp.where(token[:, None, None] > 0, later, 1.0)
        later = jnp.where(filtered > 0, later, 0.0)  # An unreached state's could overflow.
        return later, filtered * later

    inputs = ids, filtered, totals, jnp.arange(len(ids)) == 0
    laws = lax.scan(backward, jnp.ones_like(start), inputs, reverse=True)[1]

    log_start, log_token = least_finite(form.log_initial), least_finite(form.log_emissions)
    log_step = log_token + least_finite(form.log_transitions)

    def checked() -> Array:
        return trusted(
            0.0, log_step, weight=jnp.min(filtered, (0, 2, 3), where=filtered > 0, initial=1)
        )

    # Where every state leads to every state, no filtered weight is below one move and one token.
    dense = trusted(0.0, jnp.minimum(form.log_transitions.min(), log_start) + log_token + log_step)
    ok = lax.cond(dense, lambda: jnp.ones(len(tokens), bool), checked)
    # The first token's terms start from the initial law, and not from a filtered one.
    ok &= trusted(0.0, log_start + log_step)
    return Solution(added(fast_log(totals[..., 0])), hidden=laws.swapaxes(0, 1), ok=ok)
