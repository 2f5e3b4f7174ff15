"""Prompts whose context is drawn independently, and whose query repeats one of its items."""

from dataclasses import dataclass
from typing import Any, ClassVar, NamedTuple, final

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Float, Int

from .._numerics.arrays import select, take
from .._numerics.logspace import log_normalize, logaddexp, logsumexp
from ..extend import (
    AbstractProcess,
    AbstractRowsSolver,
    Execution,
    Request,
    Solution,
    Solver,
    Steps,
)
from ._items import Items, JointLaw


class _Seen(NamedTuple):
    log_counts: Float[Array, "label place"]
    """How often each item is expected to have been behind the context so far."""
    points: Int[Array, ""]


@final
class Repeats(AbstractProcess):
    items: Items
    num_tasks: ClassVar[int] = 1
    explains_inputs: ClassVar[bool] = True

    def initial_state(self) -> _Seen:
        return _Seen(jnp.full(self.items.places.shape, -jnp.inf, float), jnp.zeros((), jnp.int32))

    def next_law(self, state: _Seen, x: Array) -> JointLaw:
        fits, offset, is_query = self.items.read(x)
        # The query repeats a uniformly drawn point, so its item's law is the mean of their
        # posteriors.
        repeated = state.log_counts - jnp.log(jnp.maximum(state.points, 1).astype(float))
        shares = jnp.where(is_query & (state.points > 0), repeated, self.items.log_shares)
        return JointLaw.of(logsumexp(shares + fits)[None], offset)

    def after_step(self, state: _Seen, step: Steps) -> _Seen:
        fits, _, is_query = self.items.read(step.x)
        behind = log_normalize((self.items.log_shares + fits)[step.y])
        counts = state.log_counts.at[step.y].set(logaddexp(state.log_counts[step.y], behind))
        return select(is_query, state, _Seen(counts, state.points + 1))

    def allows_float64(self) -> bool:
        return True

    def choose_solver(self, execution: Execution) -> Solver:
        return _AtOnce(self, execution)

    @property
    def law_size(self) -> int:
        return len(self.items.places) + 1


@dataclass(frozen=True)
class _AtOnce(AbstractRowsSolver):
    """No point of the context depends on another, so a prompt needs no loop. It has one query."""

    def rows(self, request: Request) -> Solution:
        return Solution(law=jax.vmap(self._laws)(request.steps))

    def memory(self, want: Any, length: int) -> int:
        # Four times what is held: a tile is read several times, and half as fast outside the cache.
        return super().memory(want, length) + 8 * length * self.process.items.places.size

    def operations(self, want: Any) -> int:
        return 8 * self.process.items.places.size

    def suits_float32(self, want: Any) -> bool:
        items = self.process.items
        return bool(items.suits_matmul(*jax.device_get((items.items, items.variance)), np.float32))

    def _laws(self, steps: Steps) -> JointLaw:
        items, places = self.process.items, jnp.arange(len(steps.y), dtype=jnp.int32)
        fits, offset, is_query = items.read(steps.x)
        joint = fits + items.log_shares[None]
        alone, query = logsumexp(joint), jnp.argmax(is_query).astype(jnp.int32)
        context, labels = steps.mask & (places < query), jnp.clip(steps.y, 0, alone.shape[1] - 1)
        # For each point of the context, how well the query fits the items that may be behind it.
        own = take(alone, places, labels)
        both = logsumexp(take(joint, places, labels) + take(fits[query], labels))
        fit = jnp.where(context, both - jnp.where(own > -jnp.inf, own, 0.0), -jnp.inf)
        has = labels[None] == jnp.arange(alone.shape[1], dtype=jnp.int32)[:, None]
        repeated = logsumexp(jnp.where(has, fit[None], -jnp.inf))
        repeated -= jnp.log(jnp.maximum(context.sum(dtype=fit.dtype), 1))
        rows = jnp.where((is_query & context.any())[:, None], repeated[None], alone)
        return JointLaw.of(rows[:, None], lax.expand_dims(offset, [1]))
