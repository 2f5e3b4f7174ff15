"""Hidden Markov models whose states emit the tokens."""

from typing import Any, final

import equinox as eqx
import jax.numpy as jnp
from jax import random
from jaxtyping import Array, Float, Int, PRNGKeyArray

from .._execution.options import Execution
from .._kernels.base import Kernel
from .._kernels.forms import HMMState, StatesEmit
from .._kernels.hidden import Hidden, sparse_width
from .._numerics.arrays import take
from .._numerics.draws import categorical
from .._numerics.laws import LAWS, lawful
from .._numerics.logspace import log_matmul, log_normalize, logsumexp
from .._numerics.module import replaced
from .._numerics.tables import (
    TableLike,
    as_parameter,
    check_shape,
    entries,
    log_laws,
    log_table,
)
from .._storage.saving import saved_as
from .._text.axes import Order, with_saved_labels
from .labelled import AbstractLabelledTasks, lined_up


@saved_as("hmm", logs=["log_initial", "log_transitions", "log_emissions"], optional=["_labels"])
@final
class HMMTasks(AbstractLabelledTasks):
    """One hidden Markov model for each task. The initial state emits the first token.

    Scoring costs O(state^2) a token and task, or O(width^2) when each token has at most `width`
    states that can emit it. The kernel is chosen from the tables; `docs/performance.md` lists them.

    Args:
        initial: `[task, state]`.
        transitions: `[task, state, next state]`.
        emissions: `[task, state, token]`.
    """

    log_initial: Float[Array, "task state"] = eqx.field(metadata=LAWS)
    log_transitions: Float[Array, "task state state"] = eqx.field(metadata=LAWS)
    log_emissions: Float[Array, "task state vocab"] = eqx.field(metadata=LAWS)
    _width: int | None = eqx.field(static=True, repr=False)
    """How sparse the emissions were when this was built: a hint, which the kernel checks."""

    def __init__(self, initial: TableLike, transitions: TableLike, emissions: TableLike) -> None:
        (initial, transitions, emissions), self._labels = lined_up(
            {
                "initial": (initial, ["task", "state"]),
                "transitions": (transitions, ["task", "state", "state"]),
                "emissions": (emissions, ["task", "state", "token"]),
            }
        )
        self.log_initial = log_table(initial, "initial", task=None, state=None)
        tasks, states = self.log_initial.shape
        self.log_transitions = log_table(
            transitions, "transitions", task=tasks, state=states, state_=states
        )
        table = entries(emissions, "emissions")
        check_shape(table, "emissions", task=tasks, state=states, token=None)
        logs = log_laws(table, emissions, "emissions")
        self.log_emissions, self._width = as_parameter(logs), sparse_width(logs)

    @classmethod
    def _restore(cls, labels: Any = (), **tables: TableLike) -> "HMMTasks":
        return with_saved_labels(cls(**tables), labels)

    @property
    def num_tasks(self) -> int:
        return self.log_initial.shape[0]

    @property
    def vocab_size(self) -> int:
        return self.log_emissions.shape[-1]

    @property
    def initial(self) -> Float[Array, "task state"]:
        return jnp.exp(lawful(self).log_initial)

    @property
    def transitions(self) -> Float[Array, "task state state"]:
        return jnp.exp(lawful(self).log_transitions)

    @property
    def emissions(self) -> Float[Array, "task state vocab"]:
        return jnp.exp(lawful(self).log_emissions)

    def initial_state(self) -> HMMState:
        log_initial = lawful(self).log_initial
        return HMMState(log_initial, log_initial)

    def next_log_probs(self, state: HMMState) -> Float[Array, "task vocab"]:
        return log_matmul(state.log_next, lawful(self).log_emissions)

    def token_log_probs(self, state: HMMState, token: Int[Array, ""]) -> Float[Array, " task"]:
        return logsumexp(state.log_next + lawful(self).log_emissions[:, :, token])

    def advance(self, state: HMMState, token: Int[Array, ""]) -> HMMState:
        log_joint = state.log_next + lawful(self).log_emissions[:, :, token]
        ruled_out = jnp.all(jnp.isneginf(log_joint), axis=1, keepdims=True)
        log_last = log_normalize(jnp.where(ruled_out, state.log_next, log_joint))
        return HMMState(log_last, log_matmul(log_last, lawful(self).log_transitions))

    def log_beliefs(self, state: HMMState) -> Float[Array, "task state"]:
        return state.log_last

    def _with_tokens(self, order: Order) -> "HMMTasks":
        return replaced(self, log_emissions=self.log_emissions[:, :, order])

    def sampler_start(self, key: PRNGKeyArray, task: Int[Array, ""]) -> tuple[Array, Array]:
        """The state that emitted the last token, and the one that will emit the next."""
        state = categorical(key, take(self.log_initial, task))
        return state, state

    def sampler_step(
        self, key: PRNGKeyArray, task: Int[Array, ""], carry: tuple[Array, Array]
    ) -> tuple[Int[Array, ""], tuple[Array, Array]]:
        (emit_key, move_key), state = random.split(key), carry[1]
        token = categorical(emit_key, take(self.log_emissions, task, state))
        return token, (state, categorical(move_key, take(self.log_transitions, task, state)))

    def sampler_hidden(self, task: Int[Array, ""], carry: tuple[Array, Array]) -> Int[Array, ""]:
        return carry[0]

    def _as_kernel(self, run: Execution) -> Kernel:
        tables = self.log_initial, self.log_transitions, self.log_emissions
        return Hidden(self, run, StatesEmit(*tables, self._width))
