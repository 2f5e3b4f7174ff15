"""The two forms of a hidden Markov model, as the recursions see them.

In both, each token multiplies a law over hidden states by a matrix. A filtered law is that of the
state which emitted the last token, or to which that token led.
"""

from typing import NamedTuple, TypeAlias

import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Bool, Float, Int

from ..._numerics.logspace import log_matmul, logaddexp

Pair: TypeAlias = tuple[Float[Array, "*batch task state"], Float[Array, "*batch task state"]]
"""The log-laws of the state that emitted the last token, and of that which will emit the next."""


class StatesEmit(NamedTuple):
    log_initial: Float[Array, "task state"]
    log_transitions: Float[Array, "task state state"]
    log_emissions: Float[Array, "task state vocab"]
    width: int | None
    """The most states that can emit one token. `eqx.tree_at` can outdate it, so it is checked."""
    restarts: bool = False
    """Whether the last state is the one that `restarting` adds."""

    def emitters(self) -> tuple[Int[Array, "task vocab width"], Bool[Array, ""]]:
        """The `width` states that can emit each token, and whether no more can.

        A token with fewer fills up with states that cannot emit it.
        """
        # `top_k` takes the lowest indices among equals, so the emitters come in the states' order.
        # `ByEmitters.by_state` relies on that.
        emits = (self.log_emissions.swapaxes(1, 2) > -jnp.inf).astype(jnp.float32)
        width = self.width or 0
        return lax.top_k(emits, width)[1], jnp.max(jnp.sum(emits, axis=2)) <= width

    def log_vector(self, state: Pair) -> Float[Array, "..."]:
        """The part of the state that the next matrix multiplies."""
        return _longer(state[1], -1, 0.0) if self.restarts else state[1]

    def before_token(self, log_vector: Float[Array, "task state"]) -> Pair:
        """A state that has this vector, and is good for reading the next token."""
        return (log_vector, log_vector)

    def state(self, log_filtered: Float[Array, "task vector"]) -> Pair:
        """The family's state. With restarts, the vector has one more entry: "just restarted"."""
        log_next = log_matmul(log_filtered, self.log_transitions)
        if not self.restarts:
            return (log_filtered, log_next)
        log_fresh = log_filtered[:, -1:] + self.log_initial[:, :-1]
        return (logaddexp(log_filtered[:, :-1], log_fresh), log_next[:, :-1])

    def beliefs(self, filtered: Float[Array, "batch time task state"]) -> Float[Array, "..."]:
        if not self.restarts:
            return filtered
        initial = jnp.exp(self.log_initial[None, None, :, :-1])
        return filtered[..., :-1] + filtered[..., -1:] * initial

    def restarting(self) -> "StatesEmit":
        """One more state, which every state can enter. It emits the new token, and starts again."""
        log_moves = jnp.concatenate([self.log_transitions, self.log_initial[:, None]], axis=1)
        log_emissions = _longer(_longer(self.log_emissions, 1, -jnp.inf), 2, -jnp.inf)
        return StatesEmit(
            _longer(self.log_initial, 1, 0.0),
            _longer(log_moves, 2, 0.0),
            log_emissions.at[:, -1, -1].set(0.0),
            self.width,
            restarts=True,
        )


class EdgesEmit(NamedTuple):
    log_initial: Float[Array, "task state"]
    log_edges: Float[Array, "task vocab state state"]

    def log_vector(self, state: Float[Array, "..."]) -> Float[Array, "..."]:
        return state

    before_token = state = beliefs = log_vector

    def restarting(self) -> "EdgesEmit":
        log_back = jnp.broadcast_to(self.log_initial[:, None, None], self.log_edges[:, :1].shape)
        return self._replace(log_edges=jnp.concatenate([self.log_edges, log_back], axis=1))


Form: TypeAlias = StatesEmit | EdgesEmit


def _longer(x: Array, axis: int, value: float) -> Array:
    widths = [(0, int(each == axis % x.ndim)) for each in range(x.ndim)]
    return jnp.pad(x, widths, constant_values=value)
