"""The law of the path given a prompt."""

import math
from collections.abc import Callable
from typing import Any, NamedTuple, final

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax import lax, random
from jaxtyping import Array, ArrayLike, Bool, Float, Int, PRNGKeyArray

from .._arguments.limits import check_size, count
from .._arguments.module import Module
from .._arguments.tables import is_traced
from .._execution.compiling import compiled
from .._execution.rows import on_rows
from .._numerics.draws import as_key
from .._numerics.logspace import finite_max, float_dtype, logsumexp
from .._numerics.odds import Doubt
from .._text.tokens import broadcast_batches
from ._arrays import as_paths, score
from ._solver import AbstractPathSolver

_FEW_STEPS = 16
_MANY_STEPS = 64


class TopPaths(NamedTuple):
    """The most probable paths, in order. Where they run out, a path is -1 and its log `-inf`."""

    paths: Int[Array, "*batch k steps"]
    log_probs: Float[Array, "*batch k"]


@final
class PathPosterior(Module):
    """q(path | prompt).

    Where `possible` is False, `log_evidence` is `-inf`, paths are -1 and the rest is NaN.
    """

    dominant: Int[Array, "*batch steps"]
    """The most probable path. Ties go to the first in a codebook, or in lexicographic order."""
    marginals: Float[Array, "*batch steps task"]
    """q(the task of each step | prompt)."""
    log_evidence: Float[Array, " *batch"]
    """The log of the sum over paths of q(path) times the likelihood."""
    ambiguity: Float[Array, " *batch"]
    """The mass off the dominant path, summed over the losers and never `1 - max`."""
    log_ambiguity: Float[Array, " *batch"]
    possible: Bool[Array, " *batch"]
    _solver: AbstractPathSolver = eqx.field(repr=False)
    _tables: Float[Array, "*batch steps task"] = eqx.field(repr=False)
    """The step tables, with each step's largest entry moved to about 0."""
    _log_total: Float[Array, " *batch"] = eqx.field(repr=False)
    _shells: Float[Array, "*batch steps+1"] | None = eqx.field(repr=False)
    """Those of the dominant path, if finding the ambiguity gave them at little extra cost."""
    _mapped: Float[Array, "*mapped"] = eqx.field(repr=False)
    """A scalar, until `vmap` returns it: its axes are those that the prior has gained too."""

    def __repr__(self) -> str:
        return eqx.tree_pformat(self, short_arrays=False)

    def log_shells(
        self, reference: Int[ArrayLike, "*batch steps"] | Any = None
    ) -> Float[Array, "*batch steps+1"]:
        """The log-mass at each Hamming distance from a path, by default the dominant one.

        Args:
            reference: The path to measure from.

        Returns:
            One number for each distance from 0 to `steps`.
        """
        if reference is None and self._shells is not None:
            return self._shells
        if reference is None:
            return self._each(_log_shells, (), self.dominant)
        return self._each(_log_shells, (), self._as_paths(reference, "reference"))

    def log_prob(self, paths: Int[ArrayLike, "*batch steps"] | Any) -> Float[Array, " *batch"]:
        """The log of the posterior probability of each path. Batch axes broadcast.

        Args:
            paths: Task ids `[..., steps]`.

        Returns:
            One number for each path.
        """
        checked = self._as_paths(paths, "paths")
        if self._mapped.ndim:
            return self._each(_log_prob, (), checked)
        broadcast_batches(self.possible.shape, checked.shape[:-1])
        if self.possible.shape:
            return _log_prob(self._solver, self._tables, self._log_total, checked)
        fixed = self._solver, self._tables, self._log_total
        return on_rows(lambda some: _log_prob(*fixed, some), checked, checked.shape[:-1])

    def top(self, k: int) -> TopPaths:
        """The k most probable paths.

        Args:
            k: How many.

        Returns:
            The paths and their log-probabilities, the best first.
        """
        k = count(k, "k", 1)
        check_size((*self._tables.shape, k), f"The search for {k:,} paths", "Ask for fewer.", 2**26)
        return self._each(_top, (k,), self.dominant)

    def sample(self, key: PRNGKeyArray, num: int) -> Int[Array, "*batch num steps"]:
        """Independent draws from the posterior.

        Args:
            key: A JAX random key.
            num: How many to draw.

        Returns:
            Task ids `[..., num, steps]`.
        """
        key, num = as_key(key), count(num, "num")
        check_size((*self.dominant.shape, num), "The sample", "Draw it in parts.")
        # As plain bits, each table's key is a vector that `_each` can batch like a path.
        keys = random.key_data(random.split(key, self.possible.shape))
        return self._each(_draw, (num, str(random.key_impl(key))), keys)

    def _as_paths(self, paths: Any, name: str) -> Any:
        return as_paths(paths, name, *self._tables.shape[-2:])

    def _each(self, kernel: Callable[..., Any], static: tuple, vectors: Array) -> Any:
        """`kernel(solver, table, log_total, vector, *static)` for every table of the batch."""
        shape = broadcast_batches(self.possible.shape, vectors.shape[:-1])
        if self._mapped.ndim:
            if shape != self.possible.shape:
                raise ValueError("A posterior that vmap returned takes one path for each prompt.")
            vectors = jnp.broadcast_to(vectors, shape + vectors.shape[-1:])
            # Inside `vmap` it is a posterior of this class again, with one prior.
            return jax.vmap(lambda one, x: one._each(kernel, static, x))(self, vectors)  # noqa: SLF001
        arrays = self._tables, self._log_total, vectors
        if shape != self.possible.shape or shape != vectors.shape[:-1]:
            tails = self._tables.shape[-2:], (), vectors.shape[-1:]
            arrays = [
                jnp.broadcast_to(x, shape + tail) for x, tail in zip(arrays, tails, strict=True)
            ]
        return _over_tables(kernel, static, self._solver, *arrays)


def infer(solver: AbstractPathSolver, tables: Any) -> PathPosterior:
    offsets = np.zeros(tables.shape[:-2], float_dtype())
    if tables.dtype != offsets.dtype:  # Known values are centred before they lose digits.
        shifts = np.nan_to_num(tables.max(axis=-1, keepdims=True), neginf=0)
        offsets, tables = offsets + shifts.sum(axis=(-2, -1)), tables - shifts
        offsets, tables = (np.asarray(x, float_dtype()) for x in (offsets, tables))
    *fields, centred, log_total, shells = _over_tables(_infer, (), solver, tables, offsets)
    return PathPosterior(*fields, solver, centred, log_total, shells, np.zeros((), np.float32))  # pyright: ignore[reportCallIssue]


def _over_tables(
    kernel: Callable[..., Any], static: tuple, solver: AbstractPathSolver, *arrays: Any
) -> Any:
    """A kernel of one step table, over the batch axes that all the arrays share."""
    if not solver.enumerates:
        return on_rows(lambda x: _vmapped(kernel, static, solver, *x), arrays, arrays[0].shape[:-2])
    shape = arrays[0].shape[:-2]
    flat = [jnp.asarray(x).reshape(math.prod(shape), *x.shape[len(shape) :]) for x in arrays]
    # One table at a time, as a `vmap` would multiply the memory of a chunk. Known input stays in
    # Python, where the solver can show its progress.
    if is_traced((solver, arrays)) or not math.prod(shape):
        results = lax.map(lambda one: kernel(solver, *one, *static), flat)
    else:
        each = [kernel(solver, *one, *static) for one in zip(*flat, strict=True)]
        results = jax.tree.map(lambda *leaves: jnp.stack(leaves), *each)
    return jax.tree.map(lambda leaf: leaf.reshape(shape + leaf.shape[1:]), results)


@compiled
def _vmapped(
    kernel: Callable[..., Any], static: tuple, solver: AbstractPathSolver, *arrays: Any
) -> Any:
    def function(*one: Array) -> Any:
        return kernel(solver, *one, *static)

    mapped = function
    for _ in arrays[0].shape[:-2]:
        mapped = jax.vmap(mapped)
    return mapped(*arrays)


def _infer(
    solver: AbstractPathSolver, table: Float[Array, "steps task"], offset: Array
) -> tuple[Any, ...]:
    # Every path takes one entry of each row, so a row's shift changes only the evidence.
    shifts = finite_max(table)
    if len(table) > _MANY_STEPS and table.dtype == jnp.float32:
        # Sums that fall by a nat a step would lose the digits in which paths differ.
        log_total = lax.stop_gradient(solver.log_total(table - shifts))
        shifts += jnp.where(jnp.isfinite(log_total), log_total / len(table), 0.0)
    table = table - shifts
    _, marginals, dominant = solver.summary(table)
    # The ambiguity needs only the shells 0 and "1 or more". All are kept where they cost little
    # more, or where asking for them later would visit every path again.
    all_shells = len(table) <= _FEW_STEPS or solver.enumerates
    log_shells = solver.log_shells(table, dominant, len(table) if all_shells else 1)
    # Shell 0 is the dominant path alone, so the rest is a sum of the losers, with no `1 - max`.
    log_top, log_rest = log_shells[0], logsumexp(log_shells[1:])
    possible = ~jnp.isneginf(log_top)
    doubt = Doubt.of(log_rest - jnp.where(possible, log_top, 0.0), possible)
    log_norm = doubt.log_total
    return (
        jnp.where(possible, dominant, -1),
        jnp.where(possible, marginals, jnp.nan),
        log_top + log_norm + (jnp.sum(shifts) + offset),
        doubt.ambiguity,
        doubt.log_ambiguity,
        possible,
        table,
        log_top + log_norm,
        _normalized(log_shells, log_top) - log_norm if all_shells else None,
    )


def _normalized(log_weights: Array, log_total: Float[Array, ""]) -> Array:
    impossible = jnp.isneginf(log_total)
    return jnp.where(impossible, jnp.nan, log_weights - jnp.where(impossible, 0.0, log_total))


def _log_shells(
    solver: AbstractPathSolver, table: Array, log_total: Array, reference: Array
) -> Array:
    log_shells = solver.log_shells(table, reference, len(table))
    # A traced reference cannot be checked on the host, so a bad id gives NaN.
    known = jnp.all((reference >= 0) & (reference < table.shape[1]))
    return _normalized(log_shells, jnp.where(known, logsumexp(log_shells), -jnp.inf))


@compiled
def _log_prob(solver: AbstractPathSolver, tables: Array, log_totals: Array, paths: Array) -> Array:
    """The prior is asked once for all paths, and each path reads its own table in place."""
    shape, steps = jnp.broadcast_shapes(log_totals.shape, paths.shape[:-1]), paths.shape[-1]
    log_prior = solver.log_prob(paths.reshape(-1, steps)).reshape(paths.shape[:-1])
    places = jnp.arange(log_totals.size, dtype=jnp.int32).reshape(log_totals.shape)
    first_rows = jnp.broadcast_to(places * steps, shape)[..., None]
    rows = tables.reshape(-1, tables.shape[-1])
    log_likelihoods = score(rows, jnp.broadcast_to(paths, (*shape, steps)), first_rows)
    log_prior, log_totals = (jnp.broadcast_to(x, shape) for x in (log_prior, log_totals))
    return _normalized(log_prior + log_likelihoods, log_totals)


def _top(
    solver: AbstractPathSolver, table: Array, log_total: Array, dominant: Array, k: int
) -> TopPaths:
    log_weights, paths = solver.top(table, k)
    # Paths that are equal up to rounding are a tie, which `dominant` has already settled.
    ranks = jnp.arange(k, dtype=jnp.int32)
    place = jnp.min(jnp.where(jnp.all(paths == dominant[None], axis=1), ranks, k))
    paths = (
        jnp.where((ranks <= place)[:, None], jnp.roll(paths, 1, axis=0), paths).at[0].set(dominant)
    )
    paths = jnp.where(jnp.isneginf(log_weights)[:, None], -1, paths)
    return TopPaths(paths, _normalized(log_weights, log_total))


def _draw(
    solver: AbstractPathSolver, table: Array, log_total: Array, bits: Array, num: int, impl: str
) -> Array:
    paths = solver.draw(table, random.wrap_key_data(bits, impl=impl), num)
    return jnp.where(jnp.isneginf(log_total), -1, paths)
