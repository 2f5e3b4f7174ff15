"""The two forms of a hidden Markov model, as the kernels see them.

In both, the state is a law over hidden states, which each token multiplies by a matrix.
"""

from typing import NamedTuple, TypeAlias

from jaxtyping import Array, Float, Int


class HMMState(NamedTuple):
    log_last: Float[Array, "task state"]
    """The law of the state that emitted the last token; at first, the start law."""
    log_next: Float[Array, "task state"]
    """The law of the state that will emit the next one."""


class StatesEmit(NamedTuple):
    log_initial: Float[Array, "task state"]
    log_transitions: Float[Array, "task state state"]
    log_emissions: Float[Array, "task state vocab"]
    width: int | None
    """What `sparse_width` once found. `eqx.tree_at` can outdate it, so a kernel must check it."""

    def log_matrix(self, token: Int[Array, ""]) -> Float[Array, "task state state"]:
        return self.log_emissions[:, :, token, None] + self.log_transitions

    def log_vector(self, state: HMMState) -> Float[Array, "task state"]:
        """The part of the state that the next matrix multiplies."""
        return state.log_next

    def state(self, log_vector: Float[Array, "task state"]) -> HMMState:
        """A state that has this vector, and is good for reading the next token."""
        return HMMState(log_vector, log_vector)


class EdgesEmit(NamedTuple):
    log_initial: Float[Array, "task state"]
    log_edges: Float[Array, "task vocab state state"]

    def log_matrix(self, token: Int[Array, ""]) -> Float[Array, "task state state"]:
        return self.log_edges[:, token]

    def log_vector(self, state: Float[Array, "task state"]) -> Float[Array, "task state"]:
        return state

    def state(self, log_vector: Float[Array, "task state"]) -> Float[Array, "task state"]:
        return log_vector


Form: TypeAlias = StatesEmit | EdgesEmit
