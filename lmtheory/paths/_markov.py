"""Steps whose task depends on the task of the step before."""

from typing import final

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax import lax, random
from jaxtyping import Array, Bool, Float, Int, PRNGKeyArray

from .._arguments.limits import count
from .._arguments.module import replaced
from .._arguments.parameters import LAWS, as_laws
from .._arguments.tables import TableLike, log_table
from .._numerics.draws import categorical
from .._numerics.logspace import log_matmul, log_normalize, logsumexp
from .._numerics.ties import first_maximum
from .._storage.saving import saved_as
from .._text.axes import AbstractLabelled, Order, aligned
from ._arrays import best, one_further, refuse_to_list, score
from ._prior import AbstractPrior
from ._solver import AbstractPathSolver, Allowed, Ranked, StepTable, Summary


@saved_as(
    "markov", settings=["steps"], logs=["log_initial", "log_transitions"], optional=["_labels"]
)
@final
class Markov(AbstractPrior, AbstractLabelled):
    """q(path) = initial[path[0]] times the product of transitions[path[j - 1], path[j]].

    By dynamic programming, a posterior costs O(steps * tasks^2), its shells O(steps^2 * tasks^2),
    and its top k paths O(steps * tasks^2 * k) and a sort.

    Args:
        initial: `[task]`.
        transitions: `[task, next task]`.
        steps: The length of a path.
    """

    log_initial: Float[Array, " task"] = eqx.field(metadata=LAWS)
    log_transitions: Float[Array, "task task"] = eqx.field(metadata=LAWS)
    steps: int = eqx.field(static=True)

    def __init__(self, initial: TableLike, transitions: TableLike, steps: int) -> None:
        (initial, transitions), self._labels = aligned(
            {"initial": (initial, ["task"]), "transitions": (transitions, ["task", "task"])}
        )
        self.log_initial = log_table(initial, "initial", task_=None)
        tasks = len(self.log_initial)
        self.log_transitions = log_table(transitions, "transitions", task_=tasks, task__=tasks)
        self.steps = count(steps, "steps", 1)

    def permuted(self, kind: str, order: Order) -> "Markov":
        moves = self.log_transitions[order[:, None], order[None]]
        return replaced(self, log_initial=self.log_initial[order], log_transitions=moves)

    @property
    def num_tasks(self) -> int:
        return self.log_initial.shape[-1]

    def choose_solver(self) -> AbstractPathSolver:
        return _Chain(as_laws(self.log_initial), as_laws(self.log_transitions))


@final
class _Chain(AbstractPathSolver):
    log_initial: Float[Array, " task"]
    log_transitions: Float[Array, "task task"]

    def log_prob(self, paths: Int[Array, "path steps"]) -> Float[Array, " path"]:
        start = jnp.zeros((paths.shape[1], len(self.log_initial)), self.log_initial.dtype)
        moves = self.log_transitions[paths[:, :-1], paths[:, 1:]]
        return score(start.at[0].set(self.log_initial), paths) + jnp.sum(moves, axis=1)

    def _log_futures(self, table: StepTable) -> StepTable:
        """The weight of all ways to finish from each entry, its own likelihood included."""

        def step(later: Float[Array, " task"], row: Float[Array, " task"]) -> tuple[Array, Array]:
            here = row + later
            return log_matmul(here, self.log_transitions.T), here

        return lax.scan(step, jnp.zeros_like(table[0]), table, reverse=True)[1]

    def log_total(self, table: StepTable) -> Float[Array, ""]:
        return logsumexp(self.log_initial + self._log_futures(table)[0])

    def summary(self, table: StepTable) -> Summary:
        # Forward-backward and Viterbi share two loops. Viterbi runs backwards, so that ties can be
        # settled from the first step on. `Trellis` would take four, and is slower to compile.
        moves, zeros = lax.stop_gradient(self.log_transitions), jnp.zeros_like(table[0])

        def backward(later: tuple[Array, Array], row: Float[Array, " task"]) -> tuple[tuple, tuple]:
            total, top = row + later[0], lax.stop_gradient(row) + later[1]
            earlier = log_matmul(total, self.log_transitions.T), jnp.max(moves + top[None], axis=1)
            return earlier, (total, top)

        def forward(earlier: tuple[Array, Array], here: tuple[Array, Array]) -> tuple[tuple, tuple]:
            (past, log_next), (row, top) = earlier, here
            task = first_maximum(log_next + top)
            return (log_matmul(past + row, self.log_transitions), moves[task]), (past, task)

        _, (futures, tops) = lax.scan(backward, (zeros, zeros), table, reverse=True)
        _, (pasts, dominant) = lax.scan(
            forward, (self.log_initial, self.log_initial), (table, tops)
        )
        log_joint = pasts + futures
        return Summary(logsumexp(log_joint[0]), jnp.exp(log_normalize(log_joint)), dominant)

    def log_shells(self, table: StepTable, reference: Int[Array, " steps"], last: int) -> Array:
        tasks = jnp.arange(table.shape[1], dtype=jnp.int32)[None]

        def step(log_next: Float[Array, "shell task"], here: tuple[Array, Array]) -> tuple:
            row, task = here
            log_here = jnp.where(tasks == task, log_next, one_further(log_next)) + row[None]
            # Shell 0 is one path. Its tiny moves would send the whole product to log space.
            on_path = log_here[0, task] + self.log_transitions[task]
            off_path = log_matmul(log_here[1:], self.log_transitions[None])
            return jnp.concatenate([on_path[None], off_path]), None

        start = (
            jnp.full((last + 1, table.shape[1]), -jnp.inf, table.dtype).at[0].set(self.log_initial)
        )
        # The move after the last step changes no total, as each row of transitions sums to 1.
        return logsumexp(lax.scan(step, start, (table, reference))[0])

    def top(self, table: StepTable, k: int) -> Ranked:
        # Keep the k best suffixes from each task. An index is `next task * k + its rank`.
        def extend(
            later: Float[Array, "task k"], row: Float[Array, " task"]
        ) -> tuple[Array, Array]:
            values, choices = lax.map(
                lambda moves: best((moves[:, None] + later).ravel(), k), self.log_transitions
            )
            return row[:, None] + values, choices.ravel()

        def follow(index: Int[Array, " k"], choices: Array) -> tuple[Array, Array]:
            return choices[index], index // k

        ends = jnp.full((table.shape[1], k), -jnp.inf, table.dtype).at[:, 0].set(table[-1])
        suffixes, choices = lax.scan(extend, ends, table[:-1], reverse=True)
        log_weights, first = best((self.log_initial[:, None] + suffixes).ravel(), k)
        last, earlier = lax.scan(follow, first, choices)
        return log_weights, jnp.concatenate([earlier, last[None] // k]).T

    def draw(self, table: StepTable, key: PRNGKeyArray, num: int) -> Int[Array, "num steps"]:
        # With the weight of all ways to finish, each step is drawn from its exact law given those
        # before.
        futures = self._log_futures(table)

        def step(log_next: Float[Array, " task"], here: tuple[Array, Array]) -> tuple[Array, Array]:
            task = categorical(here[0], log_next + here[1])
            return self.log_transitions[task], task

        def path(key: PRNGKeyArray) -> Int[Array, " steps"]:
            return lax.scan(step, self.log_initial, (random.split(key, len(table)), futures))[1]

        return jax.vmap(path)(random.split(key, num))

    def support(self, allowed: Allowed) -> Int[np.ndarray, "path steps"]:
        edges, live = self._graph(allowed)
        # The paths are counted first, in Python's integers, which cannot overflow.
        ways = live[0].astype(object) * 1
        for row in live[1:]:
            ways = (ways @ edges.astype(object)) * row
        refuse_to_list(int(ways.sum()))
        paths = np.flatnonzero(live[0])[:, None]
        for row in live[1:]:
            prefixes, tasks = np.nonzero(edges[paths[:, -1]] & row)
            paths = np.column_stack([paths[prefixes], tasks])
        return paths.astype(np.int32)

    def separation(self, allowed: Allowed) -> int:
        # Every live entry lies on a path, so the nearest two paths part once and meet once (or
        # run to an end). `apart` marks the pairs of tasks that `distance` steps apart can reach.
        edges, live = self._graph(allowed)
        # NumPy multiplies floats far faster than booleans, and only whether a sum is 0 matters.
        moves = edges.astype(np.float32)
        both = live[:, :, None] & live[:, None, :]
        differ = ~np.eye(len(edges), dtype=bool)

        def advance(pairs: np.ndarray) -> np.ndarray:
            return moves.T @ pairs[:-1].astype(np.float32) @ moves > 0

        apart = np.concatenate([differ[None], advance(both & ~differ)]) & both & differ
        for distance in range(1, len(allowed)):
            following = advance(apart) & both[1:]
            if apart[-1].any() or (following & ~differ).any():
                return distance
            apart = np.concatenate([np.zeros_like(apart[:1]), following])
        return len(allowed)

    def _graph(self, allowed: Allowed) -> tuple[Bool[np.ndarray, "task task"], Allowed]:
        """The possible moves, and the entries that lie on some allowed path."""
        edges, live = np.asarray(self.log_transitions) > -np.inf, allowed.copy()
        live[0] &= np.asarray(self.log_initial) > -np.inf
        for step in range(1, len(allowed)):
            live[step] &= live[step - 1] @ edges
        for step in reversed(range(len(allowed) - 1)):
            live[step] &= edges @ live[step + 1]
        return edges, live
