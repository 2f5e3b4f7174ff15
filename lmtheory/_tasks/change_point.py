"""Texts in segments, each of which starts a newly drawn task afresh."""

from dataclasses import dataclass
from typing import Any, NamedTuple, final

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax import lax, random
from jaxtyping import Array, Float, Int, PRNGKeyArray

from .._execution.options import Execution
from .._kernels import runs
from .._kernels.base import Decoded, Kernel, Predictions, Restarts, Smoothed, State, Texts
from .._kernels.bulk import guarded_mixture, sweep
from .._kernels.faint import Faint, gentle
from .._numerics.arrays import select, size_of, take
from .._numerics.containers import require_no_names
from .._numerics.draws import categorical
from .._numerics.fast_log import fast_log
from .._numerics.laws import LAWS, Lawful, lawful
from .._numerics.limits import MAX_ELEMENTS, check_size, check_work
from .._numerics.logspace import float_dtype, least_finite, log_normalize, logsumexp
from .._numerics.module import replaced
from .._numerics.tables import SavedLogs, TableLike, as_table, is_traced, log_coins, log_table
from .._storage.saving import saved_as
from .._text.tokens import PAD
from .base import AbstractTasks, kernel_of
from .structure import TextStructure
from .switching import log_inner_prior

_MOST_NUMBERS = 2**28
_DECODING_OPERATIONS = 48
"""Measured, for each term of the cube: two sums in log space, over arrays that leave the cache."""


class _Segments(NamedTuple):
    inner: State
    """`[held, ...]`: the inner state after the last 0, 1, ... tokens."""
    log_next: Float[Array, "task held inner"]
    """The law of how many tokens the next token's segment holds already, and of its inner task."""
    log_last: Float[Array, "task inner"]
    """The law of the inner task that emitted the last token."""
    length: Int[Array, ""]


@saved_as("change-point", logs=["log_hazards", "log_prior"], parts=["tasks"])
@final
class ChangePointTasks(AbstractTasks, Lawful):
    """A text is cut into segments, and each draws a task and starts it afresh.

    The reader does not know where the cuts are, and keeps an inner state for each place where the
    present segment may have begun. So a text costs the square of its length, and
    `most_likely_states` the cube. The hidden state is the inner task that emitted the token.

    Args:
        tasks: The inner tasks.
        hazards: A segment that holds n tokens ends with probability `hazards[n - 1]`. Texts have at
            most `len(hazards) + 1` tokens. A table `[task, n]` gives a task for each row.
        prior: The law of each segment's inner task, uniform by default.

    Example:
        ```python
        bits = lt.DirichletTasks(2, order=0, alpha=0.5)  # Each segment has a coin of its own.
        language = lt.Language(lt.ChangePointTasks(bits, hazards=[0.05] * 31))
        print(language.next_log_probs([0] * 20 + [1] * 4)[-1].argmax())
        # 1
        ```
    """

    tasks: AbstractTasks
    log_hazards: Float[Array, "task held 2"] = eqx.field(metadata=LAWS)
    """log(1 - hazard) and log(hazard)."""
    log_prior: Float[Array, " inner"] = eqx.field(metadata=LAWS)
    _room: int = eqx.field(static=True, repr=False)

    def __init__(
        self, tasks: AbstractTasks, hazards: TableLike, prior: TableLike | None = None
    ) -> None:
        self.log_prior = log_inner_prior(tasks, prior)
        require_no_names(hazards, "hazards")
        if isinstance(hazards, SavedLogs):
            self.log_hazards = log_table(hazards, "hazards", task_=None, held=None, side=2)
        elif (table := as_table(hazards, "hazards")).ndim in (1, 2):
            self.log_hazards = log_coins(table.reshape(-1, table.shape[-1]), "hazards")
        else:
            raise ValueError(
                f"hazards must have an entry for each length of segment, but has shape "
                f"{table.shape}. For one hazard h and texts of n tokens, pass [h] * (n - 1)."
            )
        self.tasks, self._room = tasks, self.max_length
        longest = tasks.text_structure().max_length or self.max_length
        if longest < self.max_length and not is_traced(self.log_hazards):
            log_goes_on = np.asarray(self.log_hazards)[:, :longest, 0]
            if not np.isneginf(log_goes_on).any(axis=1).all():
                raise ValueError(
                    f"These tasks end after {longest} tokens, and a segment may be longer. Set "
                    f"hazards[{longest - 1}] to 1, or give the tasks a max_length of {self._room}."
                )

    @property
    def num_tasks(self) -> int:
        return self.log_hazards.shape[0]

    @property
    def vocab_size(self) -> int:
        return self.tasks.vocab_size

    @property
    def max_length(self) -> int:
        return self.log_hazards.shape[1] + 1

    @property
    def hazards(self) -> Float[Array, "task held"]:
        return jnp.exp(lawful(self).log_hazards[..., 1])

    def text_structure(self) -> TextStructure:
        return TextStructure(max_length=self.max_length)

    def initial_state(self) -> _Segments:
        log_last = jnp.tile(self._log_prior, (self.num_tasks, 1))
        log_next = runs.opening(log_last, self._room)
        return _Segments(self._inner_start(), log_next, log_last, jnp.zeros((), jnp.int32))

    def next_log_probs(self, state: _Segments) -> Float[Array, "task vocab"]:
        log_laws = jax.vmap(self._inner.next_log_probs)(state.inner).astype(float_dtype())
        log_joint = lax.collapse(state.log_next[..., None] + log_laws[None], 1, 3)
        return jnp.where(state.length < self.max_length, logsumexp(log_joint, axis=1), -jnp.inf)

    def token_log_probs(self, state: _Segments, token: Int[Array, ""]) -> Float[Array, " task"]:
        log_joint = lax.collapse(state.log_next + self._emitted(state.inner, token)[None], 1, 3)
        return jnp.where(state.length < self.max_length, logsumexp(log_joint), -jnp.inf)

    def advance(self, state: _Segments, token: Int[Array, ""]) -> _Segments:
        log_joint = state.log_next + self._emitted(state.inner, token)[None]
        ruled_out = jnp.all(jnp.isneginf(log_joint), axis=(1, 2), keepdims=True)
        log_joint = lax.collapse(jnp.where(ruled_out, state.log_next, log_joint), 1, 3)
        log_joint = log_normalize(log_joint).reshape(state.log_next.shape)
        log_next = runs.aged(log_joint, self._log_hazards, self._log_prior)
        inner = self._shifted(state.inner, token)
        return _Segments(inner, log_next, logsumexp(log_joint, axis=1), state.length + 1)

    def log_beliefs(self, state: _Segments) -> Float[Array, "task inner"]:
        return state.log_last

    def sampler_start(self, key: PRNGKeyArray, task: Int[Array, ""]) -> tuple:
        """The inner task and its carry, and the tokens in the segment and in the text."""
        return *self._drawn(key), jnp.zeros((), jnp.int32), jnp.zeros((), jnp.int32)

    def sampler_step(
        self, key: PRNGKeyArray, task: Int[Array, ""], carry: tuple
    ) -> tuple[Int[Array, ""], tuple]:
        (*now, held, length), (end_key, start_key, token_key) = carry, random.split(key, 3)
        ends = (held > 0) & (categorical(end_key, self.log_hazards[task, held - 1]) == 1)
        which, inner = select(ends, self._drawn(start_key), tuple(now))
        token, inner = self._inner.sampler_step(token_key, which, inner)
        after = which, inner, jnp.where(ends, 1, held + 1), length + 1
        return jnp.where(length < self.max_length, token, PAD), after

    def sampler_hidden(self, task: Int[Array, ""], carry: tuple) -> Int[Array, ""]:
        return carry[0]

    def _sized(self, length: int) -> AbstractTasks:
        return replaced(self, _room=min(length + 1, self._room))

    def _how_to_lengthen(self) -> str:
        return "Give ChangePointTasks more hazards: n tokens need n - 1."

    def _built(self) -> AbstractTasks:
        return replaced(self, tasks=self.tasks._built())

    def _as_kernel(self, run: Execution) -> Kernel:
        return _Changes(self, run)

    @property
    def _inner(self) -> AbstractTasks:
        return self.tasks._sized(self._room)

    @property
    def _log_prior(self) -> Float[Array, " inner"]:
        return lawful(self).log_prior.astype(float_dtype())

    @property
    def _log_hazards(self) -> Float[Array, "task held 2"]:
        """One for each state. A segment that has filled the room ends, so no weight is lost."""
        last = jnp.tile(jnp.array([-jnp.inf, 0.0], float_dtype()), (self.num_tasks, 1, 1))
        known = lawful(self).log_hazards[:, : self._room - 1].astype(float_dtype())
        return jnp.concatenate([known, last], axis=1)

    def _drawn(self, key: PRNGKeyArray) -> tuple[Array, Any]:
        task_key, start_key = random.split(key)
        which = categorical(task_key, self.log_prior)
        return which, self._inner.sampler_start(start_key, which)

    def _inner_start(self) -> State:
        size = size_of(jax.eval_shape(self._inner.initial_state)) + len(self.log_prior)
        remedy = "It has an inner state for each hazard: use fewer hazards, or smaller inner tasks."
        check_size((self._room, size), "The state of one text", remedy, _MOST_NUMBERS)
        start = self._inner.initial_state()
        return jax.tree.map(lambda x: jnp.broadcast_to(x, (self._room, *jnp.shape(x))), start)

    def _shifted(self, inner: State, token: Int[Array, ""], axis: int = 0) -> State:
        def join(old: Array, first: Any, later: Array) -> Array:
            first = jnp.expand_dims(jnp.asarray(first, old.dtype), axis)
            return jnp.concatenate([first, later.astype(old.dtype)], axis)

        older = jax.tree.map(lambda x: lax.slice_in_dim(x, 0, -1, axis=axis % x.ndim), inner)
        later = jax.vmap(self._inner.advance, (axis, None), axis)(older, token)
        return jax.tree.map(join, inner, self._inner.initial_state(), later)

    def _emitted(self, inner: State, token: Int[Array, ""]) -> Float[Array, "held inner"]:
        return jax.vmap(self._inner.token_log_probs, (0, None))(inner, token).astype(float_dtype())


@dataclass(frozen=True)
class _Changes(Kernel):
    tasks: ChangePointTasks

    def predict(self, log_prior: Float[Array, " task"], tokens: Texts) -> Predictions:
        what = "Predicting along a text of this length"
        remedy = "With change points the cost is the square of the length. Cut the text shorter."
        check_work(tokens.shape[1] * self.tasks.num_tasks * self._size, what, remedy)
        tasks, log_inner = self.tasks, self.tasks._log_prior
        # The long axis goes last here, where a CPU's vector units want it.
        plain_laws = jax.vmap(kernel_of(tasks._inner, self.run).plain_laws(), -1, -1)
        stays, ends = jnp.exp(jnp.moveaxis(tasks._log_hazards, 2, 0))[:, :, None]
        prior = jnp.exp(log_inner)[None, :, None]
        log_moves = least_finite(tasks._log_hazards) + least_finite(log_inner)

        def step(now: tuple[State, Faint], token: Array) -> tuple[tuple, tuple[Array, Array]]:
            (inner, weights), (laws, log_least) = now, plain_laws(now[0])
            terms = weights.values[:, :, None] * laws[None]
            masses = jnp.sum(jnp.sum(terms, axis=3), axis=1)
            mass = take(masses, slice(None), token)[:, None, None]
            taken = take(terms, slice(None), slice(None), token) * (
                1 / jnp.where(mass > 0, mass, 1.0)
            )
            ended = jnp.sum(taken * ends, axis=(1, 2), keepdims=True)
            values = jnp.concatenate([ended * prior, (taken * stays)[..., :-1]], axis=2)
            marked = jnp.pad(weights.marked[..., :-1], ((0, 0), (0, 0), (1, 0)))
            # New segments are not marked, so what they come from must be sound too.
            safe = weights.harmless(jnp.hstack([masses, (ended * mass)[:, 0]]))
            after = tasks._shifted(inner, token, -1), Faint(values, marked).lifted()
            return after, (masses, safe & gentle(log_least.min() + log_moves))

        start = tasks.initial_state()
        inner = jax.tree.map(lambda x: jnp.moveaxis(x, 0, -1), start.inner)
        masses, safe = sweep(step, (inner, Faint.of(jnp.exp(start.log_next.mT))), tokens)
        ended = jnp.arange(masses.shape[1])[None, :, None, None] >= tasks.max_length
        log_laws = jnp.where(ended, -jnp.inf, fast_log(masses))
        return guarded_mixture(self, log_prior, log_laws, jnp.all(safe, axis=1), tokens)

    def smoothed(self, tokens: Texts, restarts: Restarts = None) -> Smoothed:
        return runs.smooth(*self._evidence(tokens), tokens)

    def decoded(self, tokens: Texts, restarts: Restarts = None) -> Decoded:
        tasks, time = self.tasks, tokens.shape[1]
        remedy = "With change points the cost is the cube of the length. Cut the text shorter."
        if self._kept(time) <= MAX_ELEMENTS:
            remedy += " Or read each token's task off smoothed_beliefs, which costs the square."
        check_work(
            _DECODING_OPERATIONS * time**2 * tasks._room * tasks.num_tasks * len(tasks.log_prior),
            "Decoding a text of this length",
            remedy,
        )
        return runs.decode(*self._evidence(tokens), tokens)

    def lane(self, time: int, predicting: bool) -> int:
        return self._state_lane() + predicting * 2 * (self._size + time * self.tasks.vocab_size)

    def past(self, time: int) -> int:
        return self._state_lane() + self._kept(time)

    def effort(self, predicting: bool) -> int:
        return 4 * self.tasks.num_tasks * self._size

    def _step_operations(self) -> int:
        return 4 * self._state_size() * self.tasks.num_tasks

    @property
    def _size(self) -> int:
        return self.tasks._room * len(self.tasks.log_prior) * self.tasks.vocab_size

    def _kept(self, time: int) -> int:
        return 6 * (time + 1) ** 2 * len(self.tasks.log_prior)

    def _evidence(self, tokens: Texts) -> tuple[Array, Array, Array]:
        tasks, remedy = self.tasks, "Cut it shorter: the cost is quadratic."
        check_size((self._kept(tokens.shape[1]),), "Looking back over one text", remedy)

        def step(inner: State, token: Array) -> tuple[State, Array]:
            return tasks._shifted(inner, token), tasks._emitted(inner, token)

        emitted = sweep(step, tasks._inner_start(), tokens)[:, :-1]
        too_long = jnp.arange(tokens.shape[1])[None, :, None, None] >= tasks.max_length
        return jnp.where(too_long, -jnp.inf, emitted), tasks._log_hazards, tasks._log_prior
