"""The filter of a hidden Markov model, parallel in time.

The weights on the states after t tokens are a vector times the product of t matrices. Products are
associative, so all prefixes of a window take a logarithmic number of steps, at `state` times the
arithmetic. That suits an accelerator, which one long sequence would otherwise leave idle.
"""

from collections.abc import Callable
from typing import TypeVar

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float, Int

from .._numerics.arrays import in_blocks
from .._numerics.logspace import finite_max, log_normalize, logsumexp
from .._numerics.loops import long_scan
from .._numerics.sums import RunningSum, add_up
from .._text.tokens import PAD
from .base import Progress, Stepper
from .forms import Form

T = TypeVar("T")


def in_windows(
    tasks: Stepper,
    form: Form,
    start: Progress,
    text: Int[Array, " time"],
    observe: Callable[[Progress], T],
    window: int,
    batch: int,
) -> tuple[Progress, T]:
    """The progress after one text of a batch, and `observe` before each of its tokens."""

    def step(now: Progress, tokens: Int[Array, " window"]) -> tuple[Progress, T]:
        rows = _prefixes(tasks, form, now, tokens)
        before = jax.tree.map(lambda x: x[:-1], rows)
        return jax.tree.map(lambda x: x[-1], rows), jax.vmap(observe)(before)

    end, seen = long_scan(step, start, in_blocks(text, window, PAD), PAD, batch)
    return end, jax.tree.map(lambda x: lax.collapse(x, 0, 2)[: len(text)], seen)


def _prefixes(tasks: Stepper, form: Form, now: Progress, tokens: Int[Array, " window"]) -> Progress:
    """The progress after 0, 1, ..., `window` of the tokens."""
    real, tokens = tokens != PAD, jnp.maximum(tokens, 0)
    start = form.log_vector(now.state)
    products = lax.associative_scan(_product, jax.vmap(form.log_matrix)(tokens))
    vectors = log_normalize(logsumexp(start[None, :, :, None] + products[:-1], axis=2))
    # A task that is ruled out has weight zero from there on, so any valid state will do.
    vectors = jnp.where(jnp.all(jnp.isneginf(vectors), axis=2, keepdims=True), start[None], vectors)
    before = jax.vmap(form.before_token)(jnp.concatenate([start[None], vectors]))
    after = jax.vmap(tasks.advance)(before, tokens)
    last = jnp.pad(jnp.cumsum(real, dtype=jnp.int32), (1, 0))  # Padding repeats the last real row.
    states = jax.tree.map(
        lambda x, y: jnp.concatenate([x[None], y.astype(x.dtype)])[last], now.state, after
    )

    terms = jnp.where(real[:, None], jax.vmap(tasks.token_log_probs)(before, tokens), 0.0)
    terms = jnp.pad(terms, ((1, 0), (0, 0)))
    log_joint = RunningSum(*(jnp.broadcast_to(x, terms.shape) for x in now.log_joint))
    log_joint = log_joint.plus(add_up(lambda x: jnp.cumsum(x, axis=0), terms, len(tokens)))
    return Progress(states, log_joint)


def _product(
    first: Float[Array, "time task state state"], second: Float[Array, "time task state state"]
) -> Float[Array, "time task state state"]:
    """In log space, so that nothing underflows, and up to a factor, which the filter ignores."""
    product = logsumexp(first[..., None] + second[:, :, None], axis=3)
    return (
        product - finite_max(product.reshape(*product.shape[:2], first.shape[-1] ** 2))[..., None]
    )
