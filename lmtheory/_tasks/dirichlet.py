"""Markov chains that are drawn afresh for every text, with their tables integrated out."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple, final

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, ArrayLike, Bool, Float, Int, PRNGKeyArray

from .._arguments.limits import check_size, check_work, count, counts
from .._arguments.module import replaced
from .._arguments.tables import SavedLogs, as_parameter, log_positives, one_each
from .._interface.tasks import AbstractTasks
from .._numerics.arrays import take
from .._numerics.draws import categorical
from .._numerics.logspace import float_dtype
from ..extend import (
    AbstractRowsSolver,
    Categorical,
    Execution,
    Request,
    RunningSum,
    Solution,
    Solver,
    saved_as,
)
from .built_in import AbstractBuiltInTasks
from .counting import dirichlet_log_prob, dirichlet_log_probs, earlier_counts, own_counts

MAX_ORDER = 256
_MOST_CELLS = 2**22
_FEW_CELLS = 2**10


class _Table(NamedTuple):
    counts: Int[Array, "task context vocab"]
    context: Int[Array, " task"]
    length: Int[Array, " task"]
    """The tokens read. If texts have no greatest length, it stops at the order."""


class _History(NamedTuple):
    tokens: Int[Array, "task room"]
    matched: Int[Array, "task room"]
    """How many of the tokens before each place are the same as the last ones read."""
    length: Int[Array, " task"]


@saved_as(
    "dirichlet-tasks", settings=["vocab_size", "max_length"], logs=["log_alpha"], arrays=["order"]
)
@final
class DirichletTasks(AbstractBuiltInTasks):
    """Each text comes from a new Markov chain, whose rows are drawn from Dirichlet(alpha).

    Its reader counts what has followed the last `order` tokens so far, and predicts
    (count + alpha) / (total + V alpha). The first `order` tokens are uniform. Several orders give
    a posterior over the order.

    A token costs V to predict, and about the order to score. Only a stream builds a large table of
    contexts.

    Args:
        vocab_size: The number V of tokens.
        order: The tokens of context: one number, or one for each task.
        alpha: The pseudo-count of every token: one number, or one for each task.
        max_length: The most tokens in a text. Only a stream needs it, and only if V^(order + 1) is
            above 2^22: it then keeps the text in place of a table of counts.

    Example:
        ```python
        language = lt.Language(lt.DirichletTasks(2, order=[0, 1], alpha=1.0))
        print(language.posterior([0, 1] * 8).dominant)
        # 1
        ```
    """

    sums_out = "table"

    _order: Int[Array, " task"]
    log_alpha: Float[Array, " task"]
    vocab_size: int = eqx.field(static=True)
    max_length: int | None = eqx.field(static=True)
    _orders: tuple[int, ...] = eqx.field(static=True, repr=False)
    _room: int | None = eqx.field(static=True, repr=False)

    def __init__(
        self, vocab_size: int, order: Any, alpha: ArrayLike | Any, *, max_length: int | None = None
    ) -> None:
        self.vocab_size = count(vocab_size, "vocab_size", 1)
        listed = counts(order, "order") if np.ndim(order) else [count(order, "order")]
        if max(listed) > MAX_ORDER:
            raise ValueError(f"order is {max(listed):,}, and the limit is {MAX_ORDER}.")
        orders, alphas = one_each(order=listed, alpha=alpha)
        self._order = jax.device_put(np.asarray(orders, np.int32))
        self.log_alpha, self._orders = log_positives(alphas, "alpha"), tuple(sorted(set(listed)))
        self.max_length = None if max_length is None else count(max_length, "max_length", 1)
        self._room = self.max_length

    @classmethod
    def from_saved(cls, alpha: SavedLogs, **rest: Any) -> "DirichletTasks":
        with np.errstate(over="ignore"):
            tasks = cls(alpha=np.exp(alpha.values, dtype=np.float64), **rest)
        return replaced(tasks, log_alpha=as_parameter(alpha.values.reshape(tasks.num_tasks)))

    @property
    def num_tasks(self) -> int:
        return self.log_alpha.shape[0]

    @property
    def order(self) -> Int[Array, " task"]:
        return self._order

    @property
    def longest_context(self) -> int:
        """The greatest `order`, which is known under a trace too."""
        return self._orders[-1]

    @property
    def alpha(self) -> Float[Array, " task"]:
        return jnp.exp(self.log_alpha)

    def initial_state(self) -> _Table | _History:
        zeros, cells = jnp.zeros(self.num_tasks, jnp.int32), self._cells
        # The state is a table of counts or the text itself, whichever is smaller. A tiny table is
        # always kept, and so is any that fits when the length is unknown.
        if cells <= (_MOST_CELLS if self._room is None else max(self._room, _FEW_CELLS)):
            shape = self.num_tasks, cells // self.vocab_size, self.vocab_size
            check_size(shape, "The counts of one text", "Pass max_length=, or use fewer tasks.")
            return _Table(jnp.zeros(shape, jnp.int32), zeros, zeros)
        if self._room is None:
            raise ValueError(
                f"A stream would need a table of {self.vocab_size}^{self._orders[-1] + 1} counts. "
                "Pass max_length= to DirichletTasks, and it will keep the text instead."
            )
        check_size((self.num_tasks, self._room), "The state of one text", "Lower max_length.")
        empty = jnp.zeros((self.num_tasks, self._room), jnp.int32)
        return _History(empty, empty, zeros)

    def next_log_probs(self, state: _Table | _History) -> Float[Array, "task vocab"]:
        return self._finished(dirichlet_log_probs(self._counts(state), self.log_alpha), state)

    def token_log_probs(
        self, state: _Table | _History, token: Int[Array, ""]
    ) -> Float[Array, " task"]:
        if isinstance(state, _Table):
            counts = self._counts(state)
            own, totals = counts[:, token], counts.sum(axis=1)
        else:
            same = self._same_context(state)
            own, totals = jnp.sum(same & (state.tokens == token), axis=1), jnp.sum(same, axis=1)
        log_probs = dirichlet_log_prob(own, totals, self.log_alpha, self.vocab_size)
        return self._finished(log_probs, state)

    def advance(self, state: _Table | _History, token: Int[Array, ""]) -> _Table | _History:
        token, length = jnp.asarray(token, jnp.int32), state.length + 1
        if isinstance(state, _History):
            places, now = jnp.arange(state.tokens.shape[1], dtype=jnp.int32), state.length[:, None]
            tokens = jnp.where(places[None] == now, token, state.tokens)
            # A match at one place grows by this token, and becomes the match of the next place.
            longer = jnp.where(tokens == token, state.matched + 1, 0)
            return _History(tokens, jnp.pad(longer[:, :-1], ((0, 0), (1, 0))), length)
        # The first `order` tokens have no whole context, and are not counted.
        added = (state.length >= self._order).astype(jnp.int32)
        if not self._orders[-1]:
            table = (
                state.counts + jax.nn.one_hot(token, self.vocab_size, dtype=jnp.int32)[None, None]
            )
        elif state.counts.size <= 64:  # A scatter costs more than a pass over so small a table.
            cells = jnp.arange(self._cells, dtype=jnp.int32).reshape(1, -1, self.vocab_size)
            hit = cells == (state.context * self.vocab_size + token)[:, None, None]
            table = state.counts + jnp.where(hit, added[:, None, None], 0)
        else:
            table = state.counts.at[jnp.arange(self.num_tasks), state.context, token].add(added)
        context = state.context
        if self._orders[-1]:
            context = (context * self.vocab_size + token) % self.vocab_size**self._order
        return _Table(
            table, context, length if self.max_length else jnp.minimum(length, self._order)
        )

    def concentration(self, state: _Table | _History) -> Float[Array, " task"]:
        """How sure the reader is of the next token's row: its counts and pseudo-counts in all.

        Args:
            state: The state of every task.

        Returns:
            One number for each task. It is `inf` for the first tokens, whose law is known.
        """
        total = (
            self._counts(state).sum(axis=1).astype(self.alpha.dtype) + self.vocab_size * self.alpha
        )
        return jnp.where(state.length < self._order, jnp.inf, total)

    def subfamily(self, indices: Int[Array, " part"] | Any) -> "DirichletTasks":
        return jax.tree.map(lambda table: table[indices], self)

    def sampler_start(self, key: PRNGKeyArray, task: Int[Array, ""]) -> Any:
        start = self.subfamily(task[None]).initial_state()
        if isinstance(start, _History):  # Each token is counted by a pass over the text.
            remedy = "With so many contexts the cost is the square of the length. Draw less."
            check_work(4 * start.tokens.size**2, "Sampling a text of this length", remedy)
        return start

    def sampler_step(
        self, key: PRNGKeyArray, task: Int[Array, ""], carry: Any
    ) -> tuple[Int[Array, ""], Any]:
        # Drawing from the reader's own prediction (a Polya urn) gives the law of a new chain, with
        # no table drawn.
        one = self.subfamily(task[None])
        token = categorical(key, one.next_log_probs(carry)[0])
        return token, one.advance(carry, jnp.maximum(token, 0))

    def sized_for(self, length: int) -> AbstractTasks:
        return replaced(self, _room=max(min(length, self._room or length), 1))

    def length_limit(self) -> tuple[int, str] | None:
        remedy = "Raise max_length in DirichletTasks."
        return None if self.max_length is None else (self.max_length, remedy)

    def choose_solver(self, execution: Execution) -> Solver:
        return _Counting(self, execution, orders=self._orders, counts=self._counts, room=self._room)

    @property
    def _cells(self) -> int:
        return self.vocab_size ** (self._orders[-1] + 1)

    def _counts(self, state: _Table | _History) -> Int[Array, "task vocab"]:
        if isinstance(state, _Table):
            if state.counts.shape[1] == 1:
                return state.counts[:, 0]
            return take(state.counts, jnp.arange(self.num_tasks), state.context)
        tally = jax.vmap(lambda x, y: jnp.bincount(x, y, length=self.vocab_size))
        return tally(state.tokens, self._same_context(state).astype(jnp.int32))

    def _same_context(self, state: _History) -> Bool[Array, "task room"]:
        places = jnp.arange(state.tokens.shape[1], dtype=jnp.int32)[None]
        return (state.matched >= self._order[:, None]) & (places < state.length[:, None])

    def _finished(self, log_probs: Array, state: _Table | _History) -> Array:
        length = jnp.expand_dims(state.length, range(1, log_probs.ndim))
        if isinstance(state, _History):  # A wrapper has fed it more than it was sized for.
            log_probs = jnp.where(length > state.tokens.shape[1], jnp.nan, log_probs)
        return jnp.where(_ended(self, length), -jnp.inf, log_probs)


def _ended(tasks: DirichletTasks, length: Array) -> Array:
    return length >= (tasks.max_length or np.iinfo(np.int32).max)


@dataclass(frozen=True, kw_only=True)
class _Counting(AbstractRowsSolver):
    """Counts by sorting or in one table, with no loop over the whole state."""

    orders: tuple[int, ...]
    counts: Callable[[Any], Int[Array, "task vocab"]]
    room: int | None

    def rows(self, request: Request) -> Solution:
        tasks, tokens, size = self.process, request.steps.y, self.process.vocab_size
        ended = _ended(tasks, jnp.arange(tokens.shape[1], dtype=jnp.int32))[None, :, None]
        log_alpha, run = tasks.log_alpha[None, None], self.execution
        if request.want == "predictions":
            found = self._by_order(lambda order: earlier_counts(tokens[:, :-1], order, size, run))
            log_laws = dirichlet_log_probs(found, log_alpha)
            return Solution(law=Categorical(jnp.where(ended[..., None], -jnp.inf, log_laws)))
        found = self._by_order(lambda order: jnp.stack(own_counts(tokens, order, size, run), 2))
        terms = dirichlet_log_prob(found[..., 0], found[..., 1], log_alpha, size)
        return Solution(log_probs=RunningSum.of(jnp.where(ended, -jnp.inf, terms)))

    def memory(self, want: Any, length: int) -> int:
        whole = 4 * length * self.process.vocab_size
        if want == "states":
            return Solver.memory(self, want, length)
        return whole if want == "predictions" else min(whole, length * (64 + 2 * self.orders[-1]))

    def operations(self, want: Any) -> int:
        each = 48 * self.process.vocab_size
        return self.process.num_tasks * (each if want == "predictions" else min(each, 1024))

    def linear_laws(self) -> Callable[[Any], tuple[Array, Array]]:
        tasks, log_alpha = self.process, self.process.log_alpha.astype(float_dtype())
        alpha = jnp.exp(log_alpha)[:, None]
        # No probability is below alpha / (all the counts + V alpha), and the counts are int32.
        most = (self.room or 2.0**31) + tasks.vocab_size * alpha.max()
        log_least = jax.lax.stop_gradient(log_alpha.min() - jnp.log(most))

        def laws(state: _Table | _History) -> tuple[Array, Array]:
            weights = self.counts(state).astype(alpha.dtype) + alpha
            # A short reduction would end a fused loop.
            columns = jnp.split(weights, tasks.vocab_size, axis=1) if tasks.vocab_size <= 4 else []
            weights = weights / (sum(columns) if columns else weights.sum(axis=1, keepdims=True))
            return jnp.where(_ended(tasks, state.length)[:, None], 0.0, weights), log_least

        return laws

    def _by_order(self, counted: Callable[[int], Array]) -> Array:
        """For each task the counts `[batch, time, ...]` of its order, on a new third axis."""
        found = counted(self.orders[0])[:, :, None]
        for order in self.orders[1:]:
            own = jnp.expand_dims(self.process.order == order, (0, 1, *range(3, found.ndim)))
            found = jnp.where(own, counted(order)[:, :, None], found)
        return found
