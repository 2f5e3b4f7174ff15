"""Hidden Markov models whose states emit the tokens."""

from typing import final

import equinox as eqx
import jax.numpy as jnp
import numpy as np
from jax import random
from jaxtyping import Array, Float, Int, PRNGKeyArray

from .._arguments.digits import rearranged
from .._arguments.module import replaced
from .._arguments.parameters import LAWS, lawful
from .._arguments.tables import (
    Table,
    TableLike,
    as_parameter,
    check_shape,
    entries,
    is_traced,
    log_laws,
    log_table,
)
from .._numerics.arrays import take
from .._numerics.draws import categorical
from .._numerics.logspace import log_matmul, log_normalize, logsumexp
from .._text.axes import Order
from ..extend import Execution, HMMSolver, Solver, saved_as
from .labelled import AbstractLabelledTasks, lined_up

_Pair = tuple[Float[Array, "task state"], Float[Array, "task state"]]
"""The log-laws of the state that emitted the last token, and of that which will emit the next."""


@saved_as("hmm", logs=["log_initial", "log_transitions", "log_emissions"], optional=["_labels"])
@final
class HMMTasks(AbstractLabelledTasks):
    """One hidden Markov model for each task. The initial state emits the first token.

    Scoring costs O(state^2) a token and task, or O(width^2) when each token has at most `width`
    states that can emit it. The tables decide which algorithm runs.

    Args:
        initial: `[task, state]`.
        transitions: `[task, state, next state]`.
        emissions: `[task, state, token]`.
    """

    log_initial: Float[Array, "task state"] = eqx.field(metadata=LAWS)
    log_transitions: Float[Array, "task state state"] = eqx.field(metadata=LAWS)
    log_emissions: Float[Array, "task state vocab"] = eqx.field(metadata=LAWS)
    _width: int | None = eqx.field(static=True, repr=False)
    """How sparse the emissions were when this was built: a hint, which the solver checks."""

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

    def initial_state(self) -> _Pair:
        log_initial = lawful(self).log_initial
        return (log_initial, log_initial)

    def next_log_probs(self, state: _Pair) -> Float[Array, "task vocab"]:
        return log_matmul(state[1], lawful(self).log_emissions)

    def token_log_probs(self, state: _Pair, token: Int[Array, ""]) -> Float[Array, " task"]:
        return logsumexp(state[1] + lawful(self).log_emissions[:, :, token])

    def advance(self, state: _Pair, token: Int[Array, ""]) -> _Pair:
        log_joint = state[1] + lawful(self).log_emissions[:, :, token]
        # A task that is ruled out moves on as if it had not seen the token. Its state must stay a
        # law, since `Delimited(carry=)` goes on reading it.
        ruled_out = jnp.all(jnp.isneginf(log_joint), axis=1, keepdims=True)
        log_last = log_normalize(jnp.where(ruled_out, state[1], log_joint))
        return (log_last, log_matmul(log_last, lawful(self).log_transitions))

    def log_beliefs(self, state: _Pair) -> Float[Array, "task state"]:
        return state[0]

    def _with_tokens(self, order: Order) -> "HMMTasks":
        return replaced(
            self, log_emissions=rearranged(self.log_emissions, lambda x: x[:, :, order])
        )

    def sampler_start(self, key: PRNGKeyArray, task: Int[Array, ""]) -> tuple[Array, Array]:
        """The state that emitted the last token, and the one that will emit the next."""
        # `categorical` takes weights that need not sum to 1, so the sampler can skip `lawful`.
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

    def choose_solver(self, execution: Execution) -> Solver:
        tables = self.log_initial, self.log_transitions, self.log_emissions
        return HMMSolver.of_states(self, execution, *tables, self._width)


def sparse_width(log_emissions: Float[Table, "task state vocab"]) -> int | None:
    """The most states that can emit one token, if that is known and at most a third of them.

    Dense tables all get None, so that they share their compiled programs.
    """
    if is_traced(log_emissions):
        return None
    width = int((np.asarray(log_emissions) > -np.inf).sum(axis=1).max())
    # Up to 6 states, the solver applies each token's matrix, and has no use for the width.
    return width if log_emissions.shape[1] > 6 and width <= log_emissions.shape[1] // 3 else None
