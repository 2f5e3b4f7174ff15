"""Prompts whose context comes in bursts: the sum over the ways to group its points.

Each burst draws its item alone. So given a grouping, the evidence is a product over its groups.
Many groupings share a group, which is therefore read only once.
"""

import functools
import itertools
import math
from dataclasses import dataclass
from typing import Any, ClassVar, NamedTuple, final

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, Int

from .._numerics.arrays import take
from .._numerics.logspace import finite_max, log_normalize, logsumexp, safe_log
from ..extend import AbstractProcess, Execution, RunningSum, Solver, Steps
from ._items import Items, JointLaw


def count_groupings(pairs: int, burst: int) -> int:
    """The first point that is left picks its companions, until none is left."""
    return math.prod(math.comb(left - 1, burst - 1) for left in range(burst, pairs + 1, burst))


class _Groupings(NamedTuple):
    holds: Bool[np.ndarray, "point group"]
    groups: Int[np.ndarray, "grouping burst"]
    groupings: Int[np.ndarray, "group some"]
    """Those that have each group."""


@functools.lru_cache(8)
def _groupings(pairs: int, burst: int) -> _Groupings:
    orders = np.zeros((1, 0), np.int16)  # Each lists its points, one group after another.
    for size in range(burst, pairs + 1, burst):
        first = np.array([(0, *x) for x in itertools.combinations(range(1, size), burst - 1)])
        free = np.ones((len(first), size), bool)
        np.put_along_axis(free, first, False, axis=1)
        rest = np.nonzero(free)[1].reshape(len(first), size - burst)[:, orders]
        first = np.broadcast_to(first[:, None], (*rest.shape[:2], burst))
        orders = np.concatenate([first, rest], axis=2).reshape(-1, size).astype(np.int16)
    members, ids = np.unique(orders.reshape(-1, burst), axis=0, return_inverse=True)
    holds, ids = np.zeros((pairs, len(members)), bool), ids.ravel().astype(np.int32)
    holds[members.T, np.arange(len(members))] = True
    # By symmetry each group is in equally many groupings, so they fill a rectangle.
    having = np.argsort(ids, kind="stable").reshape(len(members), -1) // (pairs // burst)
    return _Groupings(holds, ids.reshape(len(orders), -1), having.astype(np.int32))


class _Groups(NamedTuple):
    """What each set of `burst` places would say, if it were a burst, from its points so far."""

    label: Int[Array, " group"]
    """-1 while it has no point."""
    log_items: Float[Array, "group place"]
    """The posterior over that label's items."""
    log_evidence: Float[Array, " group"]
    """Up to a term for each point, which every grouping has once."""
    points: Int[Array, ""]


@final
class Bursts(AbstractProcess):
    """Task 0 is a bursty prompt. In task 1 every point draws its own item, the query too."""

    items: Items
    pairs: int = eqx.field(static=True)
    burst: int = eqx.field(static=True)
    num_tasks: ClassVar[int] = 2
    explains_inputs: ClassVar[bool] = True

    def initial_state(self) -> _Groups:
        size, places = math.comb(self.pairs, self.burst), self.items.places.shape[1]
        label, points = jnp.full(size, -1, jnp.int32), jnp.zeros((), jnp.int32)
        return _Groups(label, jnp.zeros((size, places)), jnp.zeros(size), points)

    def next_law(self, state: _Groups, x: Array) -> JointLaw:
        return self.learned(state, x, jnp.zeros((), jnp.int32), False)[1]

    def after_step(self, state: _Groups, step: Steps) -> _Groups:
        return self.learned(state, step.x, step.y, True)[0]

    def learned(self, state: _Groups, x: Array, y: Array, mask: Any) -> tuple[_Groups, JointLaw]:
        """One pass over every group's items, which predicts the label and learns from it."""
        (fits, offset, is_query), tables = self._read(state, x), _groupings(self.pairs, self.burst)
        # A group with points can give only their label. An empty one draws its item afresh.
        is_empty, log_afresh = state.label < 0, self.items.log_shares + fits
        alone, first = logsumexp(log_afresh), log_normalize(log_afresh[y])
        log_items, again = _normalised(state.log_items + fits[state.label])
        has = state.label[None] == jnp.arange(len(alone), dtype=jnp.int32)[:, None]
        terms = jnp.where(is_empty[None], alone[:, None], jnp.where(has, again[None], -jnp.inf))

        # The points are exchangeable, so those that a mask leaves out may be taken to come last.
        holds = jnp.asarray(tables.holds)[state.points]
        log_groupings = log_normalize(jnp.sum(take(state.log_evidence, tables.groups), axis=1))
        # The chance that a group is a burst, and that this point belongs to it.
        joins = jnp.where(holds, 0.0, -jnp.inf)
        joins = jnp.where(is_query, -math.log(self.pairs // self.burst), joins)
        joins += logsumexp(take(log_groupings, tables.groupings))
        law = JointLaw.of(jnp.stack([logsumexp(joins[None] + terms), alone]), offset)

        # A group of another label is ruled out for good, whatever it then believes of its item.
        log_items = jnp.where(is_empty[:, None], first[None], log_items)
        is_context = mask & ~is_query
        gains = holds & is_context
        after = _Groups(
            jnp.where(gains, y, state.label),
            jnp.where(gains[:, None], log_items, state.log_items),
            state.log_evidence + jnp.where(gains, terms[y], 0.0),
            state.points + is_context.astype(jnp.int32),
        )
        return after, law

    def length_limit(self) -> tuple[int, str]:
        return self.pairs + 1, "That is its pairs and a query. Give Bursty more pairs."

    def allows_float64(self) -> bool:
        return True

    def choose_solver(self, execution: Execution) -> Solver:
        return _OverGroupings(self, execution)

    @property
    def law_size(self) -> int:
        return len(self.items.places) + 1

    def _read(self, state: _Groups, x: Array) -> tuple[Array, Array, Array]:
        fits, offset, is_query = self.items.read(x)
        top = finite_max(fits.ravel())[0]  # So that sums of them stay small.
        return fits - top, offset + top, is_query | (state.points >= self.pairs)


def _normalised(x: Float[Array, "group place"]) -> tuple[Array, Float[Array, " group"]]:
    """`log_normalize` and `logsumexp` together, for the price of one."""
    top = finite_max(x)
    total = safe_log(jnp.sum(jnp.exp(x - top), axis=1, keepdims=True))
    return (x - top) - jnp.where(total > -jnp.inf, total, 0.0), (top + total)[:, 0]


@dataclass(frozen=True)
class _OverGroupings(Solver):
    """The plain solver would read each point three times: for its law, its term and the state."""

    def step(self, states: _Groups, step: Steps) -> tuple[_Groups, RunningSum, JointLaw]:
        def one(state: _Groups, step: Steps) -> tuple[_Groups, RunningSum, JointLaw]:
            y = jnp.where(step.mask, step.y, 0)
            after, law = self.process.learned(state, step.x, y, step.mask)
            return after, RunningSum.of(law.log_prob(y)), law

        return jax.vmap(one)(states, step)

    def memory(self, want: Any, length: int) -> int:
        # A law here is small, and costs far more than it holds.
        return super().memory(want, length) + 3 * self._terms // 2

    def operations(self, want: Any) -> int:
        return 8 * self._terms

    @property
    def _terms(self) -> int:
        """The items, the groups of every grouping, and the labels of every group."""
        pairs, burst, places = self.process.pairs, self.process.burst, self.process.items.places
        groupings = count_groupings(pairs, burst) * pairs // burst
        return places.size + groupings + math.comb(pairs, burst) * len(places)
