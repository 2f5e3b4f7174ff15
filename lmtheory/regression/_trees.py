"""The sum over all decision trees, kept up to date one point at a time.

A node is reached by tests of the signs of some coordinates, and their order does not matter. So
nodes are shared between trees: each is a *cell*, which is a set of coordinates with a sign for
each, at some depth. Given that a tree has an inner node, what lies below it is independent of the
rest. So the node keeps a posterior over its own test, and predicts the mixture of what its children
do. A point is in one cell of each set, and only those cells learn from it.

A coordinate may be tested twice. The child then has the same cell, one level further down.
"""

import functools
import itertools
import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, ClassVar, NamedTuple, final

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Float, Int

from .._numerics.arrays import take
from .._numerics.backend import runs_in_turn
from .._numerics.fast_log import fast_log
from ..extend import Execution, Moments, RunningSum, Solver, Steps
from ._rounding import SLACK
from ._tasks import AbstractNoisy, log_density

_RULED_OUT = -(2**30)
"""Stands for -inf among counts of hits, with room in int32 to subtract it."""


def count_sets(dimension: int, depth: int, signs: int = 1) -> int:
    """The sets of coordinates that so many tests can name or, with two signs, their cells."""
    return sum(math.comb(dimension, size) * signs**size for size in range(depth + 1))


def count_state(dimension: int, depth: int) -> int:
    inner = sum(count_sets(dimension, level, 2) for level in range(depth))
    return 2 * (count_sets(dimension, depth, 2) + dimension * inner)


class _Sets(NamedTuple):
    """The sets of coordinates, from the smallest, so that each level has the first few."""

    members: Int[np.ndarray, "depth set"]
    """Filled up with a coordinate past the last."""
    first_cell: Int[np.ndarray, " set"]
    child: Int[np.ndarray, "inner dimension"]
    """Each set with one more coordinate."""


@functools.lru_cache(8)
def _sets(dimension: int, depth: int) -> _Sets:
    own = range(dimension)
    sets = [x for size in range(depth + 1) for x in itertools.combinations(own, size)]
    index, inner = {x: i for i, x in enumerate(sets)}, sets[: count_sets(dimension, depth - 1)]
    child = [[index[tuple(sorted({*x, j}))] for j in own] for x in inner]
    members = np.transpose([x + (dimension,) * (depth - len(x)) for x in sets])
    cells = np.array([2 ** len(x) for x in sets])
    return _Sets(*(np.array(x, np.int32) for x in (members, cells.cumsum() - cells, child)))


class _Leaves(NamedTuple):
    points: Array
    mean: Array


class _Tests(NamedTuple):
    """Each node's posterior over its test, `[cell, coordinate]`."""

    log_probs: Array
    lag: Array | None
    """With no noise, how many fewer hits a test has than the best. Those with none sum to 1. The
    others count again if the best are ruled out, as where two leaves have the same value."""


class _Said(NamedTuple):
    """What the nodes of one level that hold x say of y."""

    mean: Array
    variance: Array
    log_density: Array
    hits: Array | None


@final
class AllTrees(AbstractNoisy):
    """One task: a full tree with uniform tests and standard normal leaves."""

    dimension: int = eqx.field(static=True)
    depth: int = eqx.field(static=True)
    num_tasks: ClassVar[int] = 1

    def initial_state(self) -> tuple:
        def tests(level: int) -> _Tests:
            shape = count_sets(self.dimension, level, 2), self.dimension
            lag = jnp.zeros(shape, jnp.int32) if self.noiseless else None
            return _Tests(jnp.full(shape, -math.log(self.dimension), float), lag)

        nothing = jnp.zeros(count_sets(self.dimension, self.depth, 2))
        return *map(tests, range(self.depth)), _Leaves(nothing, nothing)

    def next_law(self, state: tuple, x: Float[Array, " dimension"]) -> Moments:
        return self.learned(state, Steps(x, jnp.zeros(()), False, jnp.zeros(())))[2]

    def after_step(self, state: tuple, step: Steps) -> tuple:
        return self.learned(state, step)[0]

    def step_log_probs(self, state: tuple, step: Steps) -> Float[Array, " task"]:
        return self.learned(state, step)[1].total

    def step_hits(self, state: tuple, step: Steps) -> Array | None:
        return self.learned(state, step)[1].hits

    def allows_float64(self) -> bool:
        return True

    def choose_solver(self, execution: Execution) -> Solver:
        return _InPlace(self, execution)

    def learned(self, state: tuple, step: Steps) -> tuple[tuple, RunningSum, Moments]:
        """One pass from the leaves to the root, which predicts y and learns from it."""
        # The extra False is the sign of the coordinate that fills up a small set, so it adds no
        # bit.
        sets, signs = _sets(self.dimension, self.depth), jnp.append(step.x > 0, False)
        bits = take(signs.astype(jnp.int32), sets.members)
        cells = sets.first_cell + sum(bit << i for i, bit in enumerate(bits))
        after, said = list(state), None
        for level in range(self.depth, -1, -1):
            own = cells[: count_sets(self.dimension, level)]
            old = jax.tree.map(lambda x, own=own: take(x, own), state[level])
            # Or XLA would read the table again after it is written, and so copy it at each point.
            old, table = lax.optimization_barrier((old, state[level]))
            if said is None:
                new, said = self._at_leaves(old, step)
            else:
                child = sets.child[: len(own)].T
                new, said = _at_tests(old, jax.tree.map(lambda x, i=child: take(x, i), said))

            def write(table: Array, old: Array, new: Array, own: Any = own) -> Array:
                new = jnp.where(step.mask, new, old)
                return table.at[own].set(new, unique_indices=True, mode="promise_in_bounds")

            after[level] = jax.tree.map(write, table, old, new)
        assert said is not None
        # A traced x was not checked, and NaN would pass for a number that is not above 0.
        spoilt = jnp.where(jnp.isfinite(step.x).all(), 0.0, jnp.nan)
        said = said._replace(mean=said.mean + spoilt, log_density=said.log_density + spoilt)
        return tuple(after), RunningSum.of(said.log_density, said.hits), Moments(*said[:2])

    def _at_leaves(self, leaves: _Leaves, step: Steps) -> tuple[_Leaves, _Said]:
        (count, mean), noise = leaves, self.noise**2
        # The leaf's posterior has the variance noise / weight. With no points, that is the prior's.
        weight = jnp.where(count > 0, count + noise, 1.0)
        centre = mean * (count / weight)
        variance = noise + jnp.where(count > 0, noise / weight, 1.0)
        hits = None
        if self.noiseless:
            hits = (variance == 0) & (jnp.abs(step.y - mean) <= SLACK * step.eps * jnp.abs(mean))
        # In the limit of a small noise, a leaf's hit has 1 + 1 / count times the noise's variance.
        term = log_density(variance, step.y - centre, hits, 1 + 1 / weight)
        hits = None if hits is None else hits.astype(jnp.int32)
        new = _Leaves(count + 1, mean + (step.y - mean) / (count + 1))
        return new, _Said(centre, variance, term, hits)


def _at_tests(tests: _Tests, below: _Said) -> tuple[_Tests, _Said]:
    """Bayes' rule at each node. `below` is `[coordinate, node]`."""
    log_probs, lag = jax.tree.map(jnp.transpose, tests)
    probs, joint = jnp.exp(log_probs), log_probs + below.log_density
    leading, hits, base = joint, None, jnp.zeros_like(joint[:1])
    if lag is not None:
        assert below.hits is not None
        probs = jnp.where(lag == 0, probs, 0.0)
        # Means are taken about one of their own, so that a certain y has a variance of exactly 0.
        base = _top(jnp.where(probs > 0, below.mean, -jnp.inf))
        gained = jnp.where(joint > -jnp.inf, below.hits - lag, _RULED_OUT)
        most = _fold(jnp.maximum, gained)
        lag, hits = most - gained, jnp.where(most > _RULED_OUT, most, 0)[0]
        leading = jnp.where(lag == 0, joint, -jnp.inf)
    mean = base + _fold(jnp.add, probs * (below.mean - base))
    variance = _fold(jnp.add, probs * (below.variance + (below.mean - mean) ** 2))
    top = _top(leading)
    rest = fast_log(_fold(jnp.add, jnp.exp(leading - top)))
    new = _Tests((joint - top) - jnp.where(rest > -jnp.inf, rest, 0.0), lag)
    return jax.tree.map(jnp.transpose, new), _Said(mean[0], variance[0], (top + rest)[0], hits)


def _fold(join: Callable[[Array, Array], Array], rows: Array) -> Array:
    """The sum or the maximum over the coordinates, which keeps their axis."""
    if not runs_in_turn():
        return rows.sum(0, rows.dtype)[None] if join is jnp.add else rows.max(0)[None]
    # On a CPU, XLA hands those to a library whose tasks pile up while every core is in our loop.
    # That takes 2 MB for each prompt, whatever the budget.
    return lax.scan(lambda so_far, row: (join(so_far, row), None), rows[0], rows[1:])[0][None]


def _top(rows: Array) -> Array:
    top = _fold(jnp.maximum, lax.stop_gradient(rows))
    return jnp.where(top > -jnp.inf, top, 0.0)


@dataclass(frozen=True)
class _InPlace(Solver):
    """The plain solver would copy every cell at each point, to hold a masked prompt still."""

    is_short: ClassVar[bool] = True

    def step(self, states: tuple, step: Steps) -> tuple[tuple, RunningSum, Moments]:
        return jax.vmap(self.process.learned)(states, step)

    def memory(self, want: Any, length: int) -> int:
        return 2 * self.state_size + self.operations(want)

    def operations(self, want: Any) -> int:
        size, depth = self.process.dimension, self.process.depth
        return 16 * size * count_sets(size, depth - 1)
