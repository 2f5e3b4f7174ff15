"""A task that can be replaced at any token."""

import dataclasses
from dataclasses import dataclass
from typing import Any, NamedTuple, final

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax import random
from jaxtyping import Array, ArrayLike, Float, Int, PRNGKeyArray

from .._execution.options import Execution
from .._kernels import hindsight
from .._kernels.base import Decoded, Kernel, Predictions, Restarts, Smoothed, State, Texts
from .._kernels.bulk import guarded_mixture, sweep
from .._kernels.faint import Faint, gentle
from .._numerics.arrays import in_dtypes_of, take
from .._numerics.draws import categorical
from .._numerics.fast_log import fast_log
from .._numerics.laws import LAWS, Lawful, lawful
from .._numerics.logspace import (
    HIGHEST,
    float_dtype,
    least_finite,
    log_normalize,
    logaddexp,
    logsumexp,
)
from .._numerics.module import replaced
from .._numerics.tables import SavedLogs, TableLike, log_coins, log_table, one_each
from .._storage.saving import saved_as
from .._text.labelled import by_name
from .base import AbstractTasks, kernel_of
from .contract import check_tasks
from .labelled import task_labels
from .structure import TextStructure


class _Switching(NamedTuple):
    inner: State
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
class SwitchingTasks(AbstractTasks, Lawful):
    """Before each token but the first, the task in force may be drawn again.

    The new draw may be the same task. Every inner task follows the whole text with its own state,
    also while it is not in force. The hidden state is the inner task that emitted the token.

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

    tasks: AbstractTasks
    log_rate: Float[Array, "task 2"] = eqx.field(metadata=LAWS)
    """log(1 - rate) and log(rate)."""
    log_prior: Float[Array, " inner"] = eqx.field(metadata=LAWS)

    def __init__(
        self, tasks: AbstractTasks, rate: ArrayLike | Any, prior: TableLike | None = None
    ) -> None:
        self.tasks, self.log_prior = tasks, log_inner_prior(tasks, prior)
        self.log_rate = log_coins(one_each(rate=rate)[0], "rate")

    @classmethod
    def _restore(cls, tasks: Any, rate: SavedLogs, prior: SavedLogs) -> "SwitchingTasks":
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
        return _Switching(self.tasks.initial_state(), self._log_initial)

    def next_log_probs(self, state: _Switching) -> Float[Array, "task vocab"]:
        log_laws = self.tasks.next_log_probs(state.inner).astype(float_dtype())
        return logsumexp(self._moved(state.log_last)[..., None] + log_laws[None], axis=1)

    def token_log_probs(self, state: _Switching, token: Int[Array, ""]) -> Float[Array, " task"]:
        return logsumexp(self._moved(state.log_last) + self._emitted(state.inner, token))

    def advance(self, state: _Switching, token: Int[Array, ""]) -> _Switching:
        log_next = self._moved(state.log_last)
        log_joint = log_next + self._emitted(state.inner, token)
        ruled_out = jnp.all(jnp.isneginf(log_joint), axis=1, keepdims=True)
        log_last = log_normalize(jnp.where(ruled_out, log_next, log_joint))
        return _Switching(
            in_dtypes_of(state.inner, self.tasks.advance(state.inner, token)), log_last
        )

    def log_beliefs(self, state: _Switching) -> Float[Array, "task inner"]:
        return state.log_last

    def sampler_start(self, key: PRNGKeyArray, task: Int[Array, ""]) -> tuple[State, Array]:
        return self.tasks.initial_state(), categorical(key, self.log_prior)

    def sampler_step(
        self, key: PRNGKeyArray, task: Int[Array, ""], carry: tuple[State, Array]
    ) -> tuple[Int[Array, ""], tuple[State, Array]]:
        (inner, which), (switch_key, task_key, token_key) = carry, random.split(key, 3)
        again = categorical(switch_key, self.log_rate[task]) == 1
        which = jnp.where(again, categorical(task_key, self.log_prior), which)
        token = categorical(token_key, self.tasks.next_log_probs(inner)[which])
        after = self.tasks.advance(inner, jnp.maximum(token, 0))
        return token, (in_dtypes_of(inner, after), which)

    def sampler_hidden(self, task: Int[Array, ""], carry: tuple[State, Array]) -> Int[Array, ""]:
        return carry[1]

    def _sized(self, length: int) -> AbstractTasks:
        return replaced(self, tasks=self.tasks._sized(length))

    def _how_to_lengthen(self) -> str | None:
        return self.tasks._how_to_lengthen()

    def _built(self) -> AbstractTasks:
        return replaced(self, tasks=self.tasks._built())

    def _as_kernel(self, run: Execution) -> Kernel:
        return _Switches(self, run, kernel_of(self.tasks, run))

    @property
    def _log_initial(self) -> Float[Array, "task inner"]:
        return jnp.tile(lawful(self).log_prior.astype(float_dtype()), (self.num_tasks, 1))

    def _log_moves(self, like: Array) -> tuple[Array, Array]:
        """The logs of no new draw, and of drawing each inner task, with the rank of `like`."""
        log_rate = lawful(self).log_rate.astype(float_dtype())
        moves = log_rate[:, :1], log_rate[:, 1:] + self._log_initial
        return jax.tree.map(lambda x: jax.lax.broadcast_to_rank(x, like.ndim), moves)

    def _moved(self, log_weights: Float[Array, "*batch task inner"]) -> Array:
        log_stay, log_drawn = self._log_moves(log_weights)
        return logaddexp(log_stay + log_weights, log_drawn + logsumexp(log_weights)[..., None])

    def _emitted(self, inner: State, token: Int[Array, ""]) -> Float[Array, "1 inner"]:
        return self.tasks.token_log_probs(inner, token).astype(float_dtype())[None]


@dataclass(frozen=True)
class _Switches(Kernel):
    tasks: SwitchingTasks
    inner: Kernel

    def predict(self, log_prior: Float[Array, " task"], tokens: Texts) -> Predictions:
        family, plain_laws = self.tasks.tasks, self.inner.plain_laws()
        log_stay, log_drawn = self.tasks._log_moves(self.tasks._log_initial)
        stay, drawn = jnp.exp(log_stay), jnp.exp(log_drawn)
        log_moves = least_finite(log_stay) + least_finite(log_drawn)

        def step(now: tuple[State, Faint], token: Array) -> tuple[tuple, tuple[Array, Array]]:
            (state, weights), (laws, log_least) = now, plain_laws(now[0])
            masses = jnp.matmul(weights.values, laws, precision=HIGHEST)
            mass = take(masses, slice(None), token)[:, None]
            taken = weights.values * take(laws, slice(None), token)[None]
            after = Faint(taken * (stay / jnp.where(mass > 0, mass, 1.0)) + drawn, weights.marked)
            state = in_dtypes_of(state, family.advance(state, token))
            return (state, after.lifted()), (
                masses,
                weights.harmless(masses) & gentle(log_least + log_moves),
            )

        start = family.initial_state(), Faint.of(jnp.exp(self.tasks._log_initial))
        masses, safe = sweep(step, start, tokens)
        safe = jnp.all(safe, axis=1) & gentle(least_finite(self.tasks._log_initial))
        return guarded_mixture(self, log_prior, fast_log(masses), safe, tokens)

    def smoothed(self, tokens: Texts, restarts: Restarts = None) -> Smoothed:
        return hindsight.smooth(self._trellis(tokens, restarts), tokens, restarts)

    def decoded(self, tokens: Texts, restarts: Restarts = None) -> Decoded:
        return hindsight.decode(self._trellis(tokens, restarts), tokens, restarts)

    def lane(self, time: int, predicting: bool) -> int:
        size, inner = self.tasks.vocab_size, self.inner.tasks.num_tasks
        return self._state_lane() + predicting * size * (2 * inner + 2 * time)

    def effort(self, predicting: bool) -> int:
        return 4 * self.tasks.num_tasks * self.inner.tasks.num_tasks * self.tasks.vocab_size

    def _trellis(self, tokens: Texts, restarts: Restarts) -> hindsight.Trellis:
        tasks, inner, ids = self.tasks, self.inner.tasks, tokens
        if restarts is not None:
            inner, ids = (
                self.inner.restarting().tasks,
                jnp.where(restarts, inner.vocab_size, tokens),
            )

        def step(state: State, token: Array) -> tuple[State, Array]:
            after = in_dtypes_of(state, inner.advance(state, token))
            return after, inner.token_log_probs(state, token).astype(float_dtype())[None]

        emitted = sweep(step, inner.initial_state(), ids)[:, :-1].swapaxes(0, 1)
        log_stay, log_drawn = tasks._log_moves(emitted[0])
        log_same = logaddexp(log_stay, log_drawn)

        def best(before: Array, emitted: Array) -> Array:
            top = jnp.max(before, axis=2, keepdims=True)
            return jnp.maximum(log_same + before, log_drawn + top) + emitted

        def into(state: Int[Array, "batch task"], _: Array) -> Array:
            same = jax.nn.one_hot(state, log_drawn.shape[2], dtype=bool)
            to = (jnp.take_along_axis(x, state[..., None], axis=2) for x in (log_same, log_drawn))
            return jnp.where(same, *to)

        return hindsight.Trellis(
            tasks._log_initial, emitted, lambda x, y: tasks._moved(x) + y, best, into, lambda y: y
        )
