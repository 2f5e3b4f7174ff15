"""Markov chains that are drawn afresh for every text, with their tables integrated out."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple, final

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, ArrayLike, Bool, Float, Int, PRNGKeyArray

from .._execution.options import Execution
from .._kernels.base import Kernel, PlainLaws, Texts
from .._kernels.bulk import Bulk, Laws
from .._kernels.counting import dirichlet_log_prob, dirichlet_log_probs, earlier_counts, own_counts
from .._numerics.arrays import take
from .._numerics.draws import categorical
from .._numerics.limits import check_size, check_work, count, counts
from .._numerics.logspace import float_dtype
from .._numerics.module import replaced
from .._numerics.tables import SavedLogs, as_parameter, log_positives, one_each
from .._storage.saving import saved_as
from .._text.tokens import PAD
from .base import AbstractTasks
from .structure import TextStructure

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
class DirichletTasks(AbstractTasks):
    """Each text comes from a new Markov chain, whose rows are drawn from Dirichlet(alpha).

    Its reader counts what has followed the last `order` tokens so far, and predicts
    (count + alpha) / (total + V alpha). The first `order` tokens are uniform. Several orders give
    a posterior over the order.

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
    def _restore(cls, alpha: SavedLogs, **rest: Any) -> "DirichletTasks":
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
    def alpha(self) -> Float[Array, " task"]:
        return jnp.exp(self.log_alpha)

    def text_structure(self) -> TextStructure:
        return TextStructure(max_length=self.max_length)

    def initial_state(self) -> _Table | _History:
        zeros, cells = jnp.zeros(self.num_tasks, jnp.int32), self._cells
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
        log_probs = dirichlet_log_probs(self._counts(state), self.log_alpha)
        return jnp.where(self._ended(state.length)[:, None], -jnp.inf, log_probs)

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
        return jnp.where(self._ended(state.length), -jnp.inf, log_probs)

    def advance(self, state: _Table | _History, token: Int[Array, ""]) -> _Table | _History:
        token, length = jnp.asarray(token, jnp.int32), state.length + 1
        if isinstance(state, _History):
            places, now = jnp.arange(state.tokens.shape[1], dtype=jnp.int32), state.length[:, None]
            tokens = jnp.where(places[None] == now, token, state.tokens)
            longer = jnp.where(tokens == token, state.matched + 1, 0)
            return _History(tokens, jnp.pad(longer[:, :-1], ((0, 0), (1, 0))), length)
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
        one = self.subfamily(task[None])
        token = categorical(key, one.next_log_probs(carry)[0])
        return token, one.advance(carry, jnp.maximum(token, 0))

    def _sized(self, length: int) -> AbstractTasks:
        return replaced(self, _room=max(min(length, self._room or length), 1))

    def _how_to_lengthen(self) -> str | None:
        return None if self.max_length is None else "Raise max_length in DirichletTasks."

    def _as_kernel(self, run: Execution) -> Kernel:
        return _Counting(self, run, self._log_laws, lambda time: 2 * time * self.vocab_size)

    @property
    def _cells(self) -> int:
        return self.vocab_size ** (self._orders[-1] + 1)

    def _ended(self, length: Array) -> Array:
        return length >= (self.max_length or np.iinfo(np.int32).max)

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

    def _by_order(self, counted: Callable[[int], Array]) -> Array:
        """For each task the counts `[batch, time, ...]` of its order, on a new third axis."""
        found = counted(self._orders[0])[:, :, None]
        for order in self._orders[1:]:
            own = jnp.expand_dims(self._order == order, (0, 1, *range(3, found.ndim)))
            found = jnp.where(own, counted(order)[:, :, None], found)
        return found

    def _log_laws(self, tokens: Texts) -> Laws:
        found = self._by_order(lambda order: earlier_counts(tokens, order, self.vocab_size))
        ended = self._ended(jnp.arange(tokens.shape[1] + 1, dtype=jnp.int32))[None, :, None, None]
        return jnp.where(ended, -jnp.inf, dirichlet_log_probs(found, self.log_alpha[None, None]))


@dataclass(frozen=True)
class _Counting(Bulk):
    tasks: DirichletTasks

    def terms(self, tokens: Texts) -> Float[Array, "batch time task"]:
        tasks, size = self.tasks, self.tasks.vocab_size
        found = tasks._by_order(lambda order: jnp.stack(own_counts(tokens, order, size), axis=2))
        terms = dirichlet_log_prob(found[..., 0], found[..., 1], tasks.log_alpha[None, None], size)
        ended = tasks._ended(jnp.arange(tokens.shape[1], dtype=jnp.int32))[None, :, None]
        return jnp.where(tokens[..., None] == PAD, 0.0, jnp.where(ended, -jnp.inf, terms))

    def lane(self, time: int, predicting: bool) -> int:
        whole = super().lane(time, predicting)
        return whole if predicting else min(whole, time * (64 + 2 * self.tasks._orders[-1]))

    def effort(self, predicting: bool) -> int:
        whole = super().effort(predicting)
        return whole if predicting else min(whole, 1024 * self.tasks.num_tasks)

    def plain_laws(self) -> PlainLaws:
        tasks, log_alpha = self.tasks, self.tasks.log_alpha.astype(float_dtype())
        alpha = jnp.exp(log_alpha)[:, None]
        most = (tasks._room or 2.0**31) + tasks.vocab_size * alpha.max()
        log_least = jax.lax.stop_gradient(log_alpha.min() - jnp.log(most))

        def laws(state: _Table | _History) -> tuple[Array, Array]:
            weights = tasks._counts(state).astype(alpha.dtype) + alpha
            # A short reduction would end a fused loop.
            columns = jnp.split(weights, tasks.vocab_size, axis=1) if tasks.vocab_size <= 4 else []
            weights = weights / (sum(columns) if columns else weights.sum(axis=1, keepdims=True))
            return jnp.where(tasks._ended(state.length)[:, None], 0.0, weights), log_least

        return laws
