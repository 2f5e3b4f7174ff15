"""Hidden Markov models whose edges emit the tokens."""

from typing import final

import equinox as eqx
import jax.numpy as jnp
from jaxtyping import Array, Float, Int, PRNGKeyArray

from .._arguments.digits import rearranged
from .._arguments.module import replaced
from .._arguments.parameters import LAWS, lawful, laws_over
from .._arguments.tables import TableLike, as_parameter, check_shape, entries, log_laws, log_table
from .._numerics.arrays import take
from .._numerics.draws import categorical
from .._numerics.logspace import log_matmul, log_normalize, logsumexp
from .._text.axes import Order
from ..extend import Execution, HMMSolver, Solver, saved_as
from .labelled import AbstractLabelledTasks, lined_up


@saved_as("edge-hmm", logs=["log_initial", "log_edges"], optional=["_labels"])
@final
class EdgeHMMTasks(AbstractLabelledTasks):
    """q(x1 ... xt | task) = initial @ edges[x1] @ ... @ edges[xt] @ 1, for each task.

    This is the form used in computational mechanics. The belief after t tokens is the law of the
    state that token t led to. Scoring costs O(state^2) a token and task.

    Args:
        initial: `[task, state]`.
        edges: `[task, token, state, next state]`, the probability of emitting the token and moving
            to the next state. It sums to 1 over those two axes together.
    """

    log_initial: Float[Array, "task state"] = eqx.field(metadata=LAWS)
    log_edges: Float[Array, "task vocab state state"] = eqx.field(metadata=laws_over(-3, -1))

    def __init__(self, initial: TableLike, edges: TableLike) -> None:
        (initial, edges), self._labels = lined_up(
            {
                "initial": (initial, ["task", "state"]),
                "edges": (edges, ["task", "token", "state", "state"]),
            }
        )
        self.log_initial = log_table(initial, "initial", task=None, state=None)
        tasks, states = self.log_initial.shape
        table = entries(edges, "edges")
        check_shape(table, "edges", task=tasks, token=None, state=states, state_=states)
        # `log_laws` normalises the last axes, so the token is moved beside the next state.
        by_state = log_laws(table.swapaxes(1, 2), edges, "edges.swapaxes(1, 2)", outcome_axes=2)
        self.log_edges = as_parameter(by_state.swapaxes(1, 2))

    @property
    def num_tasks(self) -> int:
        return self.log_edges.shape[0]

    @property
    def vocab_size(self) -> int:
        return self.log_edges.shape[1]

    @property
    def initial(self) -> Float[Array, "task state"]:
        return jnp.exp(lawful(self).log_initial)

    @property
    def edges(self) -> Float[Array, "task vocab state state"]:
        return jnp.exp(lawful(self).log_edges)

    def initial_state(self) -> Float[Array, "task state"]:
        return lawful(self).log_initial

    def next_log_probs(self, state: Float[Array, "task state"]) -> Float[Array, "task vocab"]:
        return log_matmul(state, logsumexp(lawful(self).log_edges).swapaxes(1, 2))

    def token_log_probs(
        self, state: Float[Array, "task state"], token: Int[Array, ""]
    ) -> Float[Array, " task"]:
        return logsumexp(state + logsumexp(lawful(self).log_edges[:, token]))

    def advance(
        self, state: Float[Array, "task state"], token: Int[Array, ""]
    ) -> Float[Array, "task state"]:
        log_edges = lawful(self).log_edges
        log_joint = log_matmul(state, log_edges[:, token])
        log_unseen = log_matmul(state, logsumexp(log_edges, axis=1))
        # A task that is ruled out moves on as if it had not seen the token, as in `HMMTasks`.
        ruled_out = jnp.all(jnp.isneginf(log_joint), axis=1, keepdims=True)
        return log_normalize(jnp.where(ruled_out, log_unseen, log_joint))

    def log_beliefs(self, state: Float[Array, "task state"]) -> Float[Array, "task state"]:
        return state

    def _with_tokens(self, order: Order) -> "EdgeHMMTasks":
        return replaced(self, log_edges=rearranged(self.log_edges, lambda x: x[:, order]))

    def sampler_start(self, key: PRNGKeyArray, task: Int[Array, ""]) -> Int[Array, ""]:
        return categorical(key, take(self.log_initial, task))

    def sampler_step(
        self, key: PRNGKeyArray, task: Int[Array, ""], carry: Int[Array, ""]
    ) -> tuple[Int[Array, ""], Int[Array, ""]]:
        # One draw picks the token and the next state together.
        edge = categorical(key, take(self.log_edges, task, slice(None), carry).ravel())
        return jnp.divmod(edge, self.log_initial.shape[1])

    def sampler_hidden(self, task: Int[Array, ""], carry: Int[Array, ""]) -> Int[Array, ""]:
        return carry

    def choose_solver(self, execution: Execution) -> Solver:
        return HMMSolver.of_edges(self, execution, self.log_initial, self.log_edges)
