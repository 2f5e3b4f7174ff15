"""The filter of a hidden Markov model, parallel in time.

The weights on the states after t tokens are a vector times the product of t matrices. Products are
associative, so all prefixes of a window take a logarithmic number of steps, at `state` times the
arithmetic. That suits an accelerator, which one long sequence would otherwise leave idle.
"""

import abc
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
from .base import AbstractTasks, Progress, State

T = TypeVar("T")


class AbstractHiddenTasks(AbstractTasks):
    """A family whose state is a law over hidden states, which each token multiplies by a matrix."""

    @abc.abstractmethod
    def _log_matrix(self, token: Int[Array, ""]) -> Float[Array, "task state state"]: ...

    @abc.abstractmethod
    def _log_vector(self, state: State) -> Float[Array, "task state"]:
        """The part of the state that the next matrix multiplies."""

    @abc.abstractmethod
    def _with_vector(self, log_vector: Float[Array, "task state"]) -> State:
        """A state that has this vector, and is good for reading the next token."""

    @property
    def _num_states(self) -> int:
        return self._log_vector(self.initial_state()).shape[1]

    def _splits(self) -> bool:
        return True


def in_windows(
    tasks: AbstractHiddenTasks,
    log_prior: Float[Array, " task"],
    tokens: Int[Array, "batch time"],
    observe: Callable[[Progress], T],
    window: int,
) -> tuple[Progress, T]:
    """The progress after each sequence, and what `along` gives."""

    def step(now: Progress, tokens: Int[Array, " window"]) -> tuple[Progress, T]:
        rows = _prefixes(tasks, now, tokens)
        return jax.tree.map(lambda x: x[-1], rows), jax.vmap(observe)(
            jax.tree.map(lambda x: x[:-1], rows)
        )

    def sequence(text: Int[Array, " time"]) -> tuple[Progress, T]:
        windows = in_blocks(jnp.append(text, jnp.int32(PAD)), window, PAD)
        end, seen = long_scan(step, Progress.start(tasks, log_prior), windows, PAD, len(tokens))
        return end, jax.tree.map(lambda x: x.reshape(-1, *x.shape[2:])[: len(text) + 1], seen)

    return jax.vmap(sequence)(tokens)


def _prefixes(tasks: AbstractHiddenTasks, now: Progress, tokens: Int[Array, " window"]) -> Progress:
    """The progress after 0, 1, ..., `window` of the tokens."""
    real, tokens = tokens != PAD, jnp.maximum(tokens, 0)
    start = tasks._log_vector(now.state)
    products = lax.associative_scan(_product, jax.vmap(tasks._log_matrix)(tokens))
    vectors = log_normalize(logsumexp(start[None, :, :, None] + products[:-1], axis=2))
    # A task that is ruled out has weight zero from there on, so any valid state will do.
    vectors = jnp.where(jnp.all(jnp.isneginf(vectors), axis=2, keepdims=True), start[None], vectors)
    before = jax.vmap(tasks._with_vector)(jnp.concatenate([start[None], vectors]))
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
