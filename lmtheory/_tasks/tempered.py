"""A reader that weighs its evidence wrongly, or forgets it."""

import dataclasses
import math
from typing import Any, NamedTuple, final

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax.scipy.special import gammaln
from jaxtyping import Array, ArrayLike, Float, Int

from .._arguments.limits import check_power
from .._arguments.module import replaced
from .._arguments.parameters import COINS, LAWS, lawful
from .._arguments.tables import (
    SavedLogs,
    TableLike,
    as_parameter,
    log_coins,
    log_positives,
    log_table,
    one_each,
)
from .._interface.structure import TextStructure
from .._interface.tasks import AbstractTasks
from .._numerics.arrays import in_dtypes_of
from .._numerics.logspace import finite_max, float_dtype, log_normalize, logsumexp
from ..extend import saved_as
from .built_in import AbstractBuiltInTasks
from .dirichlet import DirichletTasks
from .switching import log_inner_prior

_MOST_COUNTS = 2**16
"""Every count fades at every token, so the whole table is passed over each time."""


class _Evidence(NamedTuple):
    blocks: tuple[Any, ...]
    """The state of each block of inner tasks."""
    log_weights: Float[Array, "task inner"]
    """The weighted log-likelihoods, up to a constant. Those of counts are not among them."""
    length: Int[Array, ""]
    """The tokens read, if texts have a greatest length."""


@saved_as("tempered", logs=["log_temperature", "log_forgetting", "log_prior"], parts=["tasks"])
@final
class TemperedTasks(AbstractBuiltInTasks):
    """A reader of the inner tasks that is not quite Bayesian, as a law of texts in its own right.

    In its posterior, the log-likelihood of the token k places before the last counts
    (1 - forgetting)^k / temperature times. It predicts by that posterior as the Bayes reader would.
    The counts of `DirichletTasks` are weighted in the same way. Any other state of an inner task,
    such as an HMM's belief, takes every token in full.

    A token costs what it does under the inner tasks.

    Args:
        tasks: The inner tasks.
        temperature: Above 1 the reader learns too slowly, and below 1 too fast. One number, or a
            list for a task of each setting.
        forgetting: The share of its evidence that it loses at each token. Likewise.
        prior: Its prior over the inner tasks, uniform by default.

    Example:
        ```python
        coin = lt.DirichletTasks(2, order=0, alpha=1.0)
        language = lt.Language(lt.TemperedTasks(coin, forgetting=0.5))
        print(f"{jax.numpy.exp(language.next_log_probs([0] * 100)[-1, 0]):.2f}")
        # 0.75
        ```
    """

    sums_out = "inner tasks"

    tasks: AbstractTasks
    log_temperature: Float[Array, " task"]
    log_forgetting: Float[Array, "task 2"] = eqx.field(metadata=COINS)
    """log(1 - forgetting) and log(forgetting)."""
    log_prior: Float[Array, " inner"] = eqx.field(metadata=LAWS)

    def __init__(
        self,
        tasks: AbstractTasks,
        temperature: ArrayLike | Any = 1.0,
        forgetting: ArrayLike | Any = 0.0,
        prior: TableLike | None = None,
    ) -> None:
        self.tasks, self.log_prior = tasks, log_inner_prior(tasks, prior)
        temperatures, rates = one_each(temperature=temperature, forgetting=forgetting)
        self.log_temperature = log_positives(temperatures, "temperature")
        self.log_forgetting = log_coins(rates, "forgetting")
        _readers(self)  # It refuses too many counts.

    @classmethod
    def from_saved(
        cls, tasks: Any, temperature: SavedLogs, forgetting: SavedLogs, prior: SavedLogs
    ) -> "TemperedTasks":
        own = cls(tasks, np.exp(temperature.values, dtype=np.float64), 0, prior)
        return replaced(
            own,
            log_temperature=as_parameter(temperature.values.reshape(own.num_tasks)),
            log_forgetting=log_table(forgetting, "forgetting", task_=own.num_tasks, side=2),
        )

    @property
    def num_tasks(self) -> int:
        return self.log_temperature.shape[0]

    @property
    def vocab_size(self) -> int:
        return self.tasks.vocab_size

    @property
    def temperature(self) -> Float[Array, " task"]:
        return jnp.exp(self.log_temperature)

    @property
    def forgetting(self) -> Float[Array, " task"]:
        return jnp.exp(lawful(self).log_forgetting[:, 1])

    def text_structure(self) -> TextStructure:
        return dataclasses.replace(self.tasks.text_structure(), resets=False)

    def initial_state(self) -> _Evidence:
        zeros = jnp.zeros((self.num_tasks, self.tasks.num_tasks), float_dtype())
        return _Evidence(tuple(x.start() for x in _readers(self)), zeros, jnp.zeros((), jnp.int32))

    def next_log_probs(self, state: _Evidence) -> Float[Array, "task vocab"]:
        pairs = list(zip(_readers(self), state.blocks, strict=True))
        log_laws = jnp.concatenate([x.log_laws(own) for x, own in pairs], axis=1)
        log_weights = state.log_weights + jnp.concatenate([x.held(own) for x, own in pairs], axis=1)
        log_weights += lawful(self).log_prior.astype(log_weights.dtype)[None]
        log_probs = logsumexp(log_normalize(log_weights)[..., None] + log_laws, axis=1)
        ended = state.length >= (self.text_structure().max_length or np.iinfo(np.int32).max)
        return jnp.where(ended, -jnp.inf, log_probs)

    def advance(self, state: _Evidence, token: Int[Array, ""]) -> _Evidence:
        readers = _readers(self)
        each = (x.read(own, token) for x, own in zip(readers, state.blocks, strict=True))
        blocks, terms = zip(*each, strict=True)
        old, new, (keep, gain) = state.log_weights, jnp.concatenate(terms, axis=1), readers[0].rates
        # A task that is ruled out stays so, at any weight.
        alive = (old > -jnp.inf) & (new > -jnp.inf)
        after = keep * jnp.where(alive, old, 0.0) + gain * jnp.where(alive, new, 0.0)
        after = jnp.where(alive, after, -jnp.inf)
        possible = jnp.any(alive & (self.log_prior[None] > -jnp.inf), axis=1, keepdims=True)
        return _Evidence(
            in_dtypes_of(state.blocks, blocks),
            # A token that no inner task allows leaves the weights as they were, and still a law.
            jnp.where(possible, after - finite_max(after), old),
            state.length + int(self.text_structure().max_length is not None),
        )

    def sized_for(self, length: int) -> AbstractTasks:
        return replaced(self, tasks=self.tasks.sized_for(length))

    def length_limit(self) -> tuple[int, str] | None:
        return self.tasks.length_limit()

    @property
    def law_size(self) -> int:
        return self.tasks.num_tasks * self.vocab_size


@dataclasses.dataclass(frozen=True)
class _Block:
    """How the reader follows some inner tasks. Their state is the same under all its settings."""

    tasks: Any
    rates: tuple[Float[Array, "task 1"], Float[Array, "task 1"]]
    """What the old evidence is multiplied by at each token, and what the new is."""

    def start(self) -> Any:
        return self.tasks.initial_state()

    def log_laws(self, state: Any) -> Float[Array, "task inner vocab"]:
        return self._for_each(self.tasks.next_log_probs(state))

    def read(self, state: Any, token: Int[Array, ""]) -> tuple[Any, Float[Array, "task inner"]]:
        """The next state, and the token's log-likelihood if the state does not hold that."""
        terms = self._for_each(self.tasks.token_log_probs(state, token))
        return self.tasks.advance(state, token), terms

    def held(self, state: Any) -> Float[Array, "task inner"]:
        """The weighted log-likelihood that the state holds."""
        return self._for_each(jnp.zeros(self.tasks.num_tasks))

    def _for_each(self, values: Array) -> Array:
        return jnp.broadcast_to(values.astype(float_dtype()), (len(self.rates[0]), *values.shape))


class _Counts(_Block):
    """A table that is drawn for each text is part of what the reader has evidence about.

    The state is the weighted counts `[task, inner, context, vocab]`, each inner task's context, and
    the tokens read, up to its order.
    """

    def start(self) -> Any:
        tasks, zeros = self.tasks, jnp.zeros(self.tasks.num_tasks, jnp.int32)
        shape = tasks.num_tasks, tasks.vocab_size**tasks.longest_context, tasks.vocab_size
        return self._for_each(jnp.zeros(shape)), zeros, zeros

    def log_laws(self, state: Any) -> Float[Array, "task inner vocab"]:
        weights = state[0][:, jnp.arange(self.tasks.num_tasks), state[1]] + self._alpha[..., 0]
        return jnp.log(weights / weights.sum(axis=2, keepdims=True))

    def read(self, state: Any, token: Int[Array, ""]) -> tuple[Any, Float[Array, "task inner"]]:
        (counts, context, length), (keep, gain) = state, self.rates
        size, order = self.tasks.vocab_size, self.tasks.order
        cell, counted = context * size + jnp.asarray(token, jnp.int32), length >= order
        hits = jax.nn.one_hot(jnp.where(counted, cell, -1), counts[0, 0].size, dtype=counts.dtype)
        hits = hits.reshape(1, *counts.shape[1:])
        counts = keep[..., None, None] * counts + gain[..., None, None] * hits
        terms = self._for_each(jnp.where(counted, 0.0, -math.log(size)))
        return (counts, cell % size**order, jnp.minimum(length + 1, order)), terms

    def held(self, state: Any) -> Float[Array, "task inner"]:
        # The Dirichlet-multinomial likelihood, which holds for counts that are not whole too.
        counts, alpha = state[0], self._alpha
        whole = self.tasks.vocab_size * alpha[..., 0]
        rows = (gammaln(counts + alpha) - gammaln(alpha)).sum(axis=3)
        return (rows - (gammaln(counts.sum(axis=3) + whole) - gammaln(whole))).sum(axis=2)

    @property
    def _alpha(self) -> Float[Array, "1 inner 1 1"]:
        return jnp.exp(self.tasks.log_alpha.astype(float_dtype()))[None, :, None, None]


def _readers(tasks: TemperedTasks) -> list[_Block]:
    own = lawful(tasks)
    log_rates = own.log_forgetting[:, :1], -own.log_temperature[:, None]
    rates: Any = tuple(jnp.exp(x.astype(float_dtype())) for x in log_rates)
    blocks = own.tasks.task_blocks()
    for x in (x for x in blocks if isinstance(x, DirichletTasks)):
        remedy = "Use a lower order."
        check_power(x.vocab_size, x.longest_context + 1, "counts to weigh", remedy, _MOST_COUNTS)
    return [(_Counts if isinstance(x, DirichletTasks) else _Block)(x, rates) for x in blocks]
