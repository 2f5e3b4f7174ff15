"""Hidden Markov models whose states emit the tokens."""

from functools import partial
from typing import NamedTuple, final

import equinox as eqx
import jax.numpy as jnp
from jax import random
from jaxtyping import Array, Float, Int, PRNGKeyArray

from .._numerics.arrays import take
from .._numerics.draws import categorical
from .._numerics.logspace import log_matmul, log_normalize, logsumexp
from .._numerics.sums import RunningSum
from .._numerics.tables import TableLike, as_table, is_traced, log_table
from . import hmm_kernels
from .forward import MAX_UNROLLED_STATES, Scores, guarded
from .hidden import AbstractHiddenTasks

_FEW_STATES = 6
_LEAST_SPARSE_LANES = 512
"""With fewer pairs of a text and a task, a step of the sparse kernel is mostly overhead."""


class HMMState(NamedTuple):
    log_last: Float[Array, "task state"]
    """The law of the state that emitted the last token; at first, the start law."""
    log_next: Float[Array, "task state"]
    """The law of the state that will emit the next one."""


@final
class HMMTasks(AbstractHiddenTasks):
    """One hidden Markov model for each task. The initial state emits the first token.

    Scoring costs O(state^2) a token and task, or O(width^2) when each token has at most `width`
    states that can emit it. The kernel is chosen from the tables; `docs/performance.md` lists them.

    Args:
        initial: `[task, state]`.
        transitions: `[task, state, next state]`.
        emissions: `[task, state, token]`.
    """

    log_initial: Float[Array, "task state"]
    log_transitions: Float[Array, "task state state"]
    log_emissions: Float[Array, "task state vocab"]
    _width: int | None = eqx.field(static=True, repr=False)
    """The most states that can emit one token, if that is known and small."""

    def __init__(self, initial: TableLike, transitions: TableLike, emissions: TableLike) -> None:
        self.log_initial = log_table(initial, "initial", task=None, state=None)
        tasks, states = self.log_initial.shape
        self.log_transitions = log_table(
            transitions, "transitions", task=tasks, state=states, state_=states
        )
        emissions = as_table(emissions, "emissions")
        self.log_emissions = log_table(emissions, "emissions", task=tasks, state=states, token=None)
        width = states
        if not is_traced(emissions):
            width = int((emissions > 0).sum(axis=1).max())
        sparse = states > _FEW_STATES and width <= min(states // 3, MAX_UNROLLED_STATES)
        self._width = width if sparse else None

    @property
    def num_tasks(self) -> int:
        return self.log_initial.shape[0]

    @property
    def vocab_size(self) -> int:
        return self.log_emissions.shape[-1]

    @property
    def initial(self) -> Float[Array, "task state"]:
        return jnp.exp(self.log_initial)

    @property
    def transitions(self) -> Float[Array, "task state state"]:
        return jnp.exp(self.log_transitions)

    @property
    def emissions(self) -> Float[Array, "task state vocab"]:
        return jnp.exp(self.log_emissions)

    def initial_state(self) -> HMMState:
        return HMMState(self.log_initial, self.log_initial)

    def next_log_probs(self, state: HMMState) -> Float[Array, "task vocab"]:
        return log_matmul(state.log_next, self.log_emissions)

    def token_log_probs(self, state: HMMState, token: Int[Array, ""]) -> Float[Array, " task"]:
        return logsumexp(state.log_next + self.log_emissions[:, :, token])

    def advance(self, state: HMMState, token: Int[Array, ""]) -> HMMState:
        log_joint = state.log_next + self.log_emissions[:, :, token]
        ruled_out = jnp.all(jnp.isneginf(log_joint), axis=1, keepdims=True)
        log_last = log_normalize(jnp.where(ruled_out, state.log_next, log_joint))
        return HMMState(log_last, log_matmul(log_last, self.log_transitions))

    def log_beliefs(self, state: HMMState) -> Float[Array, "task state"]:
        return state.log_last

    def _sums(self, tokens: Int[Array, "batch time"]) -> RunningSum:
        least = 0 if self._width is None else _LEAST_SPARSE_LANES // self.num_tasks
        return guarded(self._kernel(tokens.size), tokens, least)

    def _kernel(self, num_tokens: int) -> "partial[Scores]":
        tables = self.log_initial, self.log_transitions, self.log_emissions
        tasks, states, vocab_size = self.log_emissions.shape
        if self._width is not None:
            # The packed table must fit, and cost less to make than the matmuls that it saves.
            packed = vocab_size * self._width
            fits = tasks * states * packed <= hmm_kernels.MAX_OPERATOR_ELEMENTS
            if fits and packed <= num_tokens * states:
                return partial(hmm_kernels.by_emitters_if_sparse, *tables, self._width)
        fits = tasks * vocab_size * states**2 <= hmm_kernels.MAX_OPERATOR_ELEMENTS
        if states <= _FEW_STATES and fits:
            log_edges = self.log_emissions.swapaxes(1, 2)[..., None] + self.log_transitions[:, None]
            return partial(hmm_kernels.by_words, self.log_initial, log_edges)
        return partial(hmm_kernels.by_matmul, *tables)

    def _start_draw(self, key: PRNGKeyArray, task: Int[Array, ""]) -> Int[Array, ""]:
        return categorical(key, take(self.log_initial, task))

    def _draw(
        self, key: PRNGKeyArray, task: Int[Array, ""], carry: Int[Array, ""]
    ) -> tuple[Int[Array, ""], Int[Array, ""]]:
        emit_key, move_key = random.split(key)
        token = categorical(emit_key, take(self.log_emissions, task, carry))
        return token, categorical(move_key, take(self.log_transitions, task, carry))

    def _log_matrix(self, token: Int[Array, ""]) -> Float[Array, "task state state"]:
        return self.log_emissions[:, :, token, None] + self.log_transitions

    def _log_vector(self, state: HMMState) -> Float[Array, "task state"]:
        return state.log_next

    def _with_vector(self, log_vector: Float[Array, "task state"]) -> HMMState:
        return HMMState(log_vector, log_vector)
