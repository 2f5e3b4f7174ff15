"""A task that can be replaced at any token."""

import dataclasses
from dataclasses import dataclass
from typing import Any, ClassVar, NamedTuple, final

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax import random
from jaxtyping import Array, ArrayLike, Float, Int, PRNGKeyArray

from .._arguments.module import replaced
from .._arguments.parameters import COINS, LAWS, lawful
from .._arguments.tables import SavedLogs, TableLike, log_coins, log_table, one_each
from .._interface.structure import TextStructure
from .._interface.tasks import AbstractTasks
from .._numerics.arrays import in_dtypes_of, take
from .._numerics.draws import categorical
from .._numerics.fast_log import fast_log
from .._numerics.logspace import HIGHEST, float_dtype, log_normalize, logaddexp, logsumexp
from .._numerics.underflow import Faint, least_finite
from .._text.labelled import by_name
from ..extend import (
    AbstractRowsSolver,
    Categorical,
    Execution,
    Request,
    Solution,
    Solver,
    Steps,
    Trellis,
    saved_as,
    scan_steps,
    trusted,
)
from .built_in import AbstractBuiltInTasks, check_tasks
from .labelled import task_labels


class _Switching(NamedTuple):
    inner: Any
    """Shared by all the rates, since every inner task reads the whole text."""
    log_last: Float[Array, "task inner"]
    """The law of the inner task that emitted the last token."""


def log_inner_prior(tasks: AbstractTasks, prior: Any) -> Float[Array, " inner"]:
    """The checked law from which an inner task is drawn."""
    check_tasks(tasks)
    size = tasks.num_tasks
    prior = by_name(prior, task_labels(tasks), size, "task", "prior")
    prior = np.full(size, 1 / size) if prior is None else prior
    return log_table(prior, "prior", task_=size)


@saved_as("switching", logs=["log_rate", "log_prior"], parts=["tasks"])
@final
class SwitchingTasks(AbstractBuiltInTasks):
    """Before each token but the first, the task in force may be drawn again.

    The new draw may be the same task. Every inner task follows the whole text with its own state,
    also while it is not in force. The hidden state is the inner task that emitted the token.

    A token costs what it does under the inner tasks. Every token ties all the inner tasks together.
    So the work is tiled by texts alone, and when it is sharded, every device keeps all the inner
    tables.

    Args:
        tasks: The inner tasks.
        rate: The probability of a new draw: one number, or a list for a task of each rate.
        prior: The law of each draw, uniform by default.

    Example:
        ```python
        coins = lt.NGramTasks([[0.9, 0.1], [0.1, 0.9]], order=0)
        language = lt.Language(lt.SwitchingTasks(coins, rate=0.05))
        print(language.most_likely_states([0, 0, 1, 0, 0, 1, 1, 1, 1]).states)
        # [0 0 0 0 0 1 1 1 1]
        ```
    """

    sums_out = "inner tasks"

    tasks: AbstractTasks
    log_rate: Float[Array, "task 2"] = eqx.field(metadata=COINS)
    """log(1 - rate) and log(rate)."""
    log_prior: Float[Array, " inner"] = eqx.field(metadata=LAWS)

    def __init__(
        self, tasks: AbstractTasks, rate: ArrayLike | Any, prior: TableLike | None = None
    ) -> None:
        self.tasks, self.log_prior = tasks, log_inner_prior(tasks, prior)
        self.log_rate = log_coins(one_each(rate=rate)[0], "rate")

    @classmethod
    def from_saved(cls, tasks: Any, rate: SavedLogs, prior: SavedLogs) -> "SwitchingTasks":
        return replaced(cls(tasks, 0, prior), log_rate=log_table(rate, "rate", task_=None, side=2))

    @property
    def num_tasks(self) -> int:
        return self.log_rate.shape[0]

    @property
    def vocab_size(self) -> int:
        return self.tasks.vocab_size

    @property
    def rate(self) -> Float[Array, " task"]:
        return jnp.exp(lawful(self).log_rate[:, 1])

    def text_structure(self) -> TextStructure:
        return dataclasses.replace(self.tasks.text_structure(), resets=False)

    def initial_state(self) -> _Switching:
        # A new draw leaves the prior as it is, so the first token needs no rule of its own.
        return _Switching(self.tasks.initial_state(), _log_initial(self))

    def next_log_probs(self, state: _Switching) -> Float[Array, "task vocab"]:
        log_laws = self.tasks.next_log_probs(state.inner).astype(float_dtype())
        return logsumexp(_moved(self, state.log_last)[..., None] + log_laws[None], axis=1)

    def token_log_probs(self, state: _Switching, token: Int[Array, ""]) -> Float[Array, " task"]:
        return logsumexp(_moved(self, state.log_last) + self._emitted(state.inner, token))

    def advance(self, state: _Switching, token: Int[Array, ""]) -> _Switching:
        log_next = _moved(self, state.log_last)
        log_joint = log_next + self._emitted(state.inner, token)
        ruled_out = jnp.all(jnp.isneginf(log_joint), axis=1, keepdims=True)
        log_last = log_normalize(jnp.where(ruled_out, log_next, log_joint))
        return _Switching(
            in_dtypes_of(state.inner, self.tasks.advance(state.inner, token)), log_last
        )

    def log_beliefs(self, state: _Switching) -> Float[Array, "task inner"]:
        return state.log_last

    def sampler_start(self, key: PRNGKeyArray, task: Int[Array, ""]) -> tuple[Any, Array]:
        # The inner tasks' own samplers will not do: each must also read what the others write.
        return self.tasks.initial_state(), categorical(key, self.log_prior)

    def sampler_step(
        self, key: PRNGKeyArray, task: Int[Array, ""], carry: tuple[Any, Array]
    ) -> tuple[Int[Array, ""], tuple[Any, Array]]:
        (inner, which), (switch_key, task_key, token_key) = carry, random.split(key, 3)
        again = categorical(switch_key, self.log_rate[task]) == 1
        which = jnp.where(again, categorical(task_key, self.log_prior), which)
        token = categorical(token_key, self.tasks.next_log_probs(inner)[which])
        after = self.tasks.advance(inner, jnp.maximum(token, 0))
        return token, (in_dtypes_of(inner, after), which)

    def sampler_hidden(self, task: Int[Array, ""], carry: tuple[Any, Array]) -> Int[Array, ""]:
        return carry[1]

    def sized_for(self, length: int) -> AbstractTasks:
        return replaced(self, tasks=self.tasks.sized_for(length))

    def length_limit(self) -> tuple[int, str] | None:
        return self.tasks.length_limit()

    def choose_solver(self, execution: Execution) -> Solver:
        return _Switches(self, execution, inner=self.tasks.choose_solver(execution))

    def _emitted(self, inner: Any, token: Int[Array, ""]) -> Float[Array, "1 inner"]:
        return self.tasks.token_log_probs(inner, token).astype(float_dtype())[None]


def _log_initial(tasks: SwitchingTasks) -> Float[Array, "task inner"]:
    return jnp.tile(lawful(tasks).log_prior.astype(float_dtype()), (tasks.num_tasks, 1))


def _log_moves(tasks: SwitchingTasks, rank: int = 2) -> tuple[Array, Array]:
    """The logs of no new draw, and of drawing each inner task."""
    log_rate = lawful(tasks).log_rate.astype(float_dtype())
    moves = log_rate[:, :1], log_rate[:, 1:] + _log_initial(tasks)
    return jax.tree.map(lambda x: jax.lax.broadcast_to_rank(x, rank), moves)


def _moved(tasks: SwitchingTasks, log_weights: Float[Array, "*batch task inner"]) -> Array:
    log_stay, log_drawn = _log_moves(tasks, log_weights.ndim)
    return logaddexp(log_stay + log_weights, log_drawn + logsumexp(log_weights)[..., None])


@dataclass(frozen=True, kw_only=True)
class _Switches(AbstractRowsSolver):
    """A move is a multiple of the identity plus a matrix of rank 1, so none is ever built."""

    inner: Solver
    serves: ClassVar = ("predictions",)  # A score needs no whole laws.

    def rows(self, request: Request) -> Solution:
        family, linear_laws = self.process.tasks, self.inner.linear_laws()
        log_stay, log_drawn = _log_moves(self.process)
        stay, drawn = jnp.exp(log_stay), jnp.exp(log_drawn)
        log_moves = least_finite(log_stay) + least_finite(log_drawn)

        def step(now: tuple[Any, Faint], token: Array) -> tuple[tuple, tuple[Array, Array]]:
            (state, weights), (laws, log_least) = now, linear_laws(now[0])
            masses = jnp.matmul(weights.values, laws, precision=HIGHEST)
            mass = take(masses, slice(None), token)[:, None]
            taken = weights.values * take(laws, slice(None), token)[None]
            # Dividing by the token's mass makes the weights sum to 1, so `drawn` needs no factor.
            after = Faint(taken * (stay / jnp.where(mass > 0, mass, 1.0)) + drawn, weights.marked)
            state = in_dtypes_of(state, family.advance(state, token))
            ok = weights.harmless(masses, log_least + log_moves)
            return (state, after.lifted()), (masses, ok)

        log_initial = _log_initial(self.process)
        start = family.initial_state(), Faint.of(jnp.exp(log_initial))
        masses, ok = scan_steps(step, start, jnp.maximum(request.steps.y, 0))
        ok = jnp.all(ok, axis=1) & trusted(0.0, least_finite(log_initial))
        return Solution(law=Categorical(fast_log(masses)), ok=ok)

    def memory(self, want: Any, length: int) -> int:
        size, inner = self.process.vocab_size, self.process.tasks.num_tasks
        if want in ("smoothed", "best"):
            return 4 * length * inner
        return 8 + 6 * self.state_size + (want == "predictions") * 2 * size * (inner + length)

    def operations(self, want: Any) -> int:
        return 4 * self.process.num_tasks * self.process.tasks.num_tasks * self.process.vocab_size

    def trellis(self, steps: Steps, restarts: Any = None) -> Trellis:
        emitted = self.inner.at_each_step(self.process.tasks.step_log_probs, steps, restarts)
        log_stay, log_drawn = _log_moves(self.process, 3)
        log_same = logaddexp(log_stay, log_drawn)  # A draw of the same task shows in no state.

        def best(before: Array, emitted: Array) -> Array:
            top = jnp.max(before, axis=2, keepdims=True)
            return jnp.maximum(log_same + before, log_drawn + top) + emitted

        def into(state: Int[Array, "batch task"], _: Array) -> Array:
            same = jax.nn.one_hot(state, log_drawn.shape[2], dtype=bool)
            to = (jnp.take_along_axis(x, state[..., None], axis=2) for x in (log_same, log_drawn))
            return jnp.where(same, *to)

        def total(before: Array, emitted: Array) -> Array:
            return _moved(self.process, before) + emitted

        emitted = emitted.astype(float_dtype())[:, :, None]
        return Trellis(_log_initial(self.process), emitted, total, best, into, lambda x: x)
