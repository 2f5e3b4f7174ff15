"""The filter of a hidden Markov model, parallel in time.

The weights on the states after t tokens are a vector times the product of t matrices. Products are
associative, so all prefixes of a window take a logarithmic number of steps, at `state` times the
arithmetic. That suits an accelerator, which one long sequence would otherwise leave idle.
"""

from collections.abc import Callable
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float, Int

from ..._interface.steps import State, Texts
from ..._numerics.arrays import in_blocks
from ..._numerics.logspace import finite_max, log_normalize, logsumexp
from ..._numerics.loops import long_scan
from ..._numerics.sums import RunningSum, add_up
from ..._text.tokens import PAD
from .forms import Form

T = TypeVar("T")


def in_windows(
    tasks: Any,
    form: Form,
    start: tuple[RunningSum, State],
    tokens: Texts,
    observe: Callable[[RunningSum, State, Any], T],
    window: int,
) -> tuple[RunningSum, State, T]:
    """What `Solver.along` gives."""
    prefixes = jax.vmap(lambda *x: _prefixes(tasks, form, *x), (0, 0, 1), 1)

    def step(now: tuple, tokens: Int[Array, "window batch"]) -> tuple[tuple, T]:
        rows = prefixes(*now, tokens)
        (sums, states), after = (
            jax.tree.map(lambda x, at=at: x[at], rows) for at in (slice(-1), -1)
        )
        laws = jax.vmap(jax.vmap(lambda state: tasks.next_law(state, None)))(states)
        return after, jax.vmap(observe)(sums, states, laws)

    end, seen = long_scan(step, start, in_blocks(tokens.T, window, PAD), PAD)
    time = tokens.shape[1]
    return *end, jax.tree.map(lambda x: lax.collapse(x, 0, 2)[:time].swapaxes(0, 1), seen)


def _prefixes(
    tasks: Any, form: Form, sums: RunningSum, state: State, tokens: Int[Array, " window"]
) -> tuple[RunningSum, State]:
    """One text's sums and states after 0, 1, ..., `window` of the tokens."""
    real, tokens = tokens != PAD, jnp.maximum(tokens, 0)
    start = form.log_vector(state)
    products = lax.associative_scan(_product, jax.vmap(form.log_matrix)(tokens))
    vectors = log_normalize(logsumexp(start[None, :, :, None] + products[:-1], axis=2))
    # A task that is ruled out has weight zero from there on, so any valid state will do.
    vectors = jnp.where(jnp.all(jnp.isneginf(vectors), axis=2, keepdims=True), start[None], vectors)
    before = jax.vmap(form.before_token)(jnp.concatenate([start[None], vectors]))
    after = jax.vmap(tasks.advance)(before, tokens)
    last = jnp.pad(jnp.cumsum(real, dtype=jnp.int32), (1, 0))  # Padding repeats the last real row.
    states = jax.tree.map(
        lambda x, y: jnp.concatenate([x[None], y.astype(x.dtype)])[last], state, after
    )

    terms = jnp.where(real[:, None], jax.vmap(tasks.token_log_probs)(before, tokens), 0.0)
    terms = jnp.pad(terms, ((1, 0), (0, 0)))
    sums = jax.tree.map(lambda x: jnp.broadcast_to(x, terms.shape), sums)
    return sums.plus(add_up(lambda x: jnp.cumsum(x, axis=0), terms, len(tokens))), states


def _product(
    first: Float[Array, "time task state state"], second: Float[Array, "time task state state"]
) -> Float[Array, "time task state state"]:
    """In log space, so that nothing underflows, and up to a factor, which the filter ignores."""
    product = logsumexp(first[..., None] + second[:, :, None], axis=3)
    return (
        product - finite_max(product.reshape(*product.shape[:2], first.shape[-1] ** 2))[..., None]
    )
