"""Texts in segments, each of which starts a newly drawn task afresh."""

from typing import Any, NamedTuple, final

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax import lax, random
from jaxtyping import Array, Float, Int, PRNGKeyArray

from .._arguments.containers import require_no_names
from .._arguments.module import replaced
from .._arguments.parameters import COINS, LAWS, lawful
from .._arguments.tables import SavedLogs, TableLike, as_table, is_traced, log_coins, log_table
from .._interface.tasks import AbstractTasks
from .._numerics.arrays import select
from .._numerics.draws import categorical
from .._numerics.logspace import float_dtype, log_normalize, logsumexp
from .._text.tokens import PAD
from ..extend import Execution, Solver, saved_as
from .built_in import AbstractBuiltInTasks
from .runs import ChangeSolver, Runs
from .switching import log_inner_prior


class _Segments(NamedTuple):
    inner: Any
    """`[held, ...]`: the inner state after the last 0, 1, ... tokens."""
    log_next: Float[Array, "task held inner"]
    """The law of how many tokens the next token's segment holds already, and of its inner task."""
    log_last: Float[Array, "task inner"]
    """The law of the inner task that emitted the last token."""
    length: Int[Array, ""]


@saved_as("change-point", logs=["log_hazards", "log_prior"], parts=["tasks"])
@final
class ChangePointTasks(AbstractBuiltInTasks):
    """A text is cut into segments, and each draws a task and starts it afresh.

    The reader does not know where the cuts are, and keeps an inner state for each place where the
    present segment may have begun. So a text costs the square of its length, and
    `most_likely_states` the cube. The hidden state is the inner task that emitted the token.

    `smoothed_beliefs` costs the square too. `most_likely_states` sums over the cuts that keep the
    same task. With two inner tasks, it can decode 2,048 tokens within the limit on work.

    Every token ties all the inner tasks together. So the work is tiled by texts alone, and when it
    is sharded, every device keeps all the inner tables.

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

    sums_out = "inner tasks"

    tasks: AbstractTasks
    log_hazards: Float[Array, "task held 2"] = eqx.field(metadata=COINS)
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
            # Inner tasks with short texts are fine if a hazard of 1 ends every segment in time.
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

    def initial_state(self) -> _Segments:
        runs, length = self._runs, jnp.zeros((), jnp.int32)
        return _Segments(runs.inner_start(), runs.opening, runs.opening[:, 0], length)

    def next_log_probs(self, state: _Segments) -> Float[Array, "task vocab"]:
        log_laws = jax.vmap(self._runs.tasks.next_log_probs)(state.inner).astype(float_dtype())
        log_joint = lax.collapse(state.log_next[..., None] + log_laws[None], 1, 3)
        return jnp.where(state.length < self.max_length, logsumexp(log_joint, axis=1), -jnp.inf)

    def token_log_probs(self, state: _Segments, token: Int[Array, ""]) -> Float[Array, " task"]:
        log_joint = state.log_next + self._runs.emitted(state.inner, token)[None]
        log_probs = logsumexp(lax.collapse(log_joint, 1, 3))
        return jnp.where(state.length < self.max_length, log_probs, -jnp.inf)

    def advance(self, state: _Segments, token: Int[Array, ""]) -> _Segments:
        runs = self._runs
        log_joint = state.log_next + runs.emitted(state.inner, token)[None]
        ruled_out = jnp.all(jnp.isneginf(log_joint), axis=(1, 2), keepdims=True)
        log_joint = lax.collapse(jnp.where(ruled_out, state.log_next, log_joint), 1, 3)
        log_joint = log_normalize(log_joint).reshape(state.log_next.shape)
        inner, log_last = runs.shifted(state.inner, token), logsumexp(log_joint, axis=1)
        return _Segments(inner, runs.aged(log_joint), log_last, state.length + 1)

    def log_beliefs(self, state: _Segments) -> Float[Array, "task inner"]:
        return state.log_last

    def sampler_start(self, key: PRNGKeyArray, task: Int[Array, ""]) -> tuple:
        """The inner task and its carry, and the tokens in the segment and in the text."""
        return *self._drawn(key), jnp.zeros((), jnp.int32), jnp.zeros((), jnp.int32)

    def sampler_step(
        self, key: PRNGKeyArray, task: Int[Array, ""], carry: tuple
    ) -> tuple[Int[Array, ""], tuple]:
        (*now, held, length), (end_key, start_key, token_key) = carry, random.split(key, 3)
        # Before the first token no segment can end, and the index `held - 1` means nothing.
        ends = (held > 0) & (categorical(end_key, self.log_hazards[task, held - 1]) == 1)
        which, inner = select(ends, self._drawn(start_key), tuple(now))
        token, inner = self._inner.sampler_step(token_key, which, inner)
        after = which, inner, jnp.where(ends, 1, held + 1), length + 1
        return jnp.where(length < self.max_length, token, PAD), after

    def sampler_hidden(self, task: Int[Array, ""], carry: tuple) -> Int[Array, ""]:
        return carry[0]

    def sized_for(self, length: int) -> AbstractTasks:
        return replaced(self, _room=min(length + 1, self._room))

    def length_limit(self) -> tuple[int, str]:
        return self.max_length, "Give ChangePointTasks more hazards: n tokens need n - 1."

    def choose_solver(self, execution: Execution) -> Solver:
        return ChangeSolver(self, execution, room=self._room, runs=lambda: self._runs)

    @property
    def _inner(self) -> AbstractTasks:
        return self.tasks.sized_for(self._room)

    @property
    def _runs(self) -> Runs:
        own = lawful(self)
        # A segment that has filled the room ends, so no weight is lost.
        last = jnp.tile(jnp.array([-jnp.inf, 0.0], float_dtype()), (self.num_tasks, 1, 1))
        known = own.log_hazards[:, : self._room - 1].astype(float_dtype())
        log_hazards = jnp.concatenate([known, last], axis=1)
        return Runs(self._inner, log_hazards, own.log_prior.astype(float_dtype()))

    def _drawn(self, key: PRNGKeyArray) -> tuple[Array, Any]:
        task_key, start_key = random.split(key)
        which = categorical(task_key, self.log_prior)
        return which, self._inner.sampler_start(start_key, which)
