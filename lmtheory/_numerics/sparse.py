"""Sparse matrices of weights, whose pattern is known on the host."""

import enum
import math
from typing import NamedTuple, TypeAlias

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Float, Int

from .arrays import take
from .fast_log import fast_log
from .logspace import logaddexp

Ids: TypeAlias = Int[np.ndarray, " _"]


def picked(x: Array, *ids: Ids) -> Array:
    """`x[ids]`. JAX remembers int64 ids in one precision, and then fails on them in the other."""
    return take(x, *(own.astype(np.int32) for own in ids))


class Semiring(enum.Enum):
    """How weights are held, and what it means to add them."""

    LOGS = enum.auto()
    BEST = enum.auto()
    """Logs too, but a sum is only its largest term."""
    LINEAR = enum.auto()

    @property
    def zero(self) -> float:
        return 0.0 if self is Semiring.LINEAR else -math.inf

    @property
    def one(self) -> float:
        return 1.0 if self is Semiring.LINEAR else 0.0

    def times(self, x: Array, y: Array) -> Array:
        return x * y if self is Semiring.LINEAR else x + y

    def sums(
        self, terms: Float[Array, " term *rest"], groups: Ids, size: int
    ) -> Float[Array, " group *rest"]:
        """The sum of the terms of each of `size` groups."""
        # With one term in each group, in order, there is nothing to add or to move.
        if np.array_equal(groups, np.arange(size)):
            return terms
        each = {"segment_ids": groups.astype(np.int32), "num_segments": size}
        if self is Semiring.LINEAR:
            return jax.ops.segment_sum(terms, **each, mode="promise_in_bounds")
        top = jax.ops.segment_max(lax.stop_gradient(terms), **each, mode="promise_in_bounds")
        if self is Semiring.BEST:
            return top
        top = jnp.where(jnp.isneginf(top), 0.0, top)
        scaled = jnp.exp(terms - picked(top, groups))
        return top + fast_log(Semiring.LINEAR.sums(scaled, groups, size))


LOGS, BEST, LINEAR = Semiring


def star(
    log_matrix: Float[Array, "n n"], passed: Ids, ring: Semiring = LOGS
) -> Float[Array, "n n"]:
    """I + M + M^2 + ... in logs, by Lehmann's elimination. Unlike an inverse, it keeps zeros.

    `passed` lists the nodes that have edges both in and out. Each of them costs n^2 terms.
    """

    def through(paths: Array, k: Array) -> tuple[Array, None]:
        around = paths[:, k, None] + paths[None, k]
        if ring is BEST:
            return jnp.maximum(paths, around), None
        # A loop of weight 1 is never left, so nothing depends on it. Its sum must only be finite.
        leave = jnp.maximum(-jnp.expm1(paths[k, k]), jnp.finfo(paths.dtype).eps ** 2)
        return logaddexp(paths, around - jnp.log(leave), fast_log), None

    paths = lax.scan(jax.checkpoint(through), log_matrix, passed.astype(np.int32))[0]
    stay = jnp.where(np.eye(len(paths), dtype=bool), 0.0, -jnp.inf).astype(paths.dtype)
    return jnp.maximum(paths, stay) if ring is BEST else logaddexp(paths, stay, fast_log)


class Pattern(NamedTuple):
    """Where a matrix has entries. A place may be listed twice, and its entries then add up."""

    rows: Ids
    columns: Ids
    entries: Ids
    """The index of each entry's weight."""

    def times(
        self, weights: Float[Array, "weight lane"], x: Array, size: int, ring: Semiring = LOGS
    ) -> Array:
        """The `size` rows of the product with `x`, which is `[column, ..., lane]`."""
        own = jnp.expand_dims(picked(weights, self.entries), range(1, x.ndim - 1))
        return ring.sums(ring.times(own, picked(x, self.columns)), self.rows, size)

    def among(self, nodes: Ids) -> "Pattern":
        """The part on these sorted rows and columns, which are numbered anew."""
        kept = np.isin(self.rows, nodes) & np.isin(self.columns, nodes)
        rows, columns = (np.searchsorted(nodes, x[kept]) for x in (self.rows, self.columns))
        return Pattern(rows, columns, self.entries[kept])


class Closure(NamedTuple):
    """All the paths along some edges, each of which carries weight from a column to a row.

    Only nodes with edges both in and out can be passed through, and they are usually few. So the
    paths are found among those alone, with one step into them and one step out.
    """

    edges: Pattern
    """Those between the inner nodes, which are numbered from 0."""
    paths: tuple[Ids, Ids]
    """The pairs of inner nodes that a path joins."""
    steps: tuple[Pattern, ...]

    @classmethod
    def of(cls, rows: Ids, columns: Ids) -> "Closure":
        inner, ids = np.intersect1d(rows, columns), np.arange(len(rows))
        onto, off = np.isin(rows, inner), np.isin(columns, inner)
        inner = np.union1d(rows[onto & off], columns[onto & off])  # The others need no paths.
        edges = Pattern(rows, columns, ids).among(inner)
        joined = np.eye(len(inner), dtype=bool)
        joined[edges.rows, edges.columns] = True
        # Warshall's algorithm, on the pattern alone, so that only entries that can be above 0 are
        # kept.
        for k in range(len(inner)):
            joined[joined[:, k]] |= joined[k]
        i, j = np.nonzero(joined & np.isin(np.arange(len(inner)), edges.rows)[:, None])

        def step(chosen: np.ndarray) -> Pattern:
            kept = np.unique(rows[chosen])  # These keep what they had, by the last weight.
            both = (rows, kept), (columns, kept), (ids, np.full(len(kept), len(ids) + len(i)))
            return Pattern(*(np.concatenate([x[chosen], more]) for x, more in both))

        within = Pattern(inner[i], inner[j], len(ids) + np.arange(len(i)))
        return cls(edges, (i, j), (step(~off), within, step(off & ~onto)))

    @property
    def inner(self) -> int:
        return int(np.max(np.concatenate(self.paths), initial=-1)) + 1

    def weights(
        self, edges: Float[Array, " edge"], ring: Semiring = LOGS
    ) -> Float[Array, " weight"]:
        """What `apply` needs, from the weight of each edge. Both are logs."""
        size, found = self.inner, edges[:0]
        if size:
            places = self.edges.rows * size + self.edges.columns
            matrix = ring.sums(picked(edges, self.edges.entries), places, size**2)
            passed = np.intersect1d(self.edges.rows, self.edges.columns)
            found = picked(star(matrix.reshape(size, size), passed, ring), *self.paths)
        return jnp.concatenate([edges, found, jnp.zeros(1, edges.dtype)])

    def apply(self, weights: Float[Array, "weight lane"], x: Array, ring: Semiring = LOGS) -> Array:
        """What reaches each node from `x`, which is `[node, ..., lane]`, by all paths or none."""
        for step in self.steps:
            changed, rows = np.unique(step.rows, return_inverse=True)
            if len(changed):
                new = step._replace(rows=rows).times(weights, x, len(changed), ring)
                x = x.at[changed.astype(np.int32)].set(
                    new, unique_indices=True, mode="promise_in_bounds"
                )
        return x

    def among(self, nodes: Ids) -> "Closure":
        """For an `x` that is zero but on these sorted nodes, and that lists only them."""
        return self._replace(steps=tuple(step.among(nodes) for step in self.steps))
