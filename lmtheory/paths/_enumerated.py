"""Any function of a path as a prior, by visiting every path in chunks."""

import operator
import sys
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple, TypeVar, final

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax import lax, random
from jax.sharding import Mesh
from jaxtyping import Array, Float, Int, PRNGKeyArray

from .._arguments.limits import check_power, count
from .._arguments.module import replaced
from .._arguments.parameters import lawful, note, noted
from .._arguments.tables import is_traced
from .._execution.compiling import compiled
from .._execution.devices import Devices, as_mesh, place
from .._numerics.arrays import select
from .._numerics.draws import categorical
from .._numerics.logspace import float_dtype, log_normalize, logaddexp, logsumexp
from .._numerics.ties import first_maximum
from .._reader.sharding import split_over
from ._arrays import best, digits, refuse_to_list, score
from ._listed import log_shells_of
from ._prior import AbstractPrior
from ._solver import AbstractPathSolver, Allowed, Ranked, StepTable, Summary

T = TypeVar("T")

MAX_PATHS = 2**32
_CHUNK = 2**17
_QUIET_PATHS = 2**24


class _Sum(NamedTuple):
    """What is noted of a `log_normalizer`, so that no call visits all the paths for it again."""

    leaves: list[Any]
    structure: Any
    """With `leaves`, the `log_weight` that was summed."""
    total: Float[Array, ""] | None
    """None if the array itself is the sum."""


@final
class Enumerated(AbstractPrior):
    """q(path) in proportion to `exp(log_weight(path))`.

    Building it, and each operation, visits all tasks^steps paths (at most 2^32) in chunks, so
    memory stays small. Outside a trace, a pass over more than 2^24 paths shows a progress bar.

    The weights are summed once more after an optimiser has moved their arrays, and at every call
    if the prior is an argument of `jit` or `grad`.

    Args:
        log_weight: A JAX function from one path, int32 `[steps]`, to a number. It may be `-inf`,
            and need not be normalised. A boolean gives the uniform law on the paths it accepts.
        num_tasks: The number of tasks.
        steps: The length of a path.
        progress: Whether to show the bar.
        mesh: Devices to split each chunk over, from the first pass on. See `lt.shard`.
    """

    log_weight: Any
    log_normalizer: Float[Array, ""]
    """The sum over all paths, which is made again if it or `log_weight` has been changed."""
    num_tasks: int = eqx.field(static=True)
    steps: int = eqx.field(static=True)
    progress: bool = eqx.field(static=True)
    mesh: Mesh | None = eqx.field(static=True)

    def __init__(
        self,
        log_weight: Callable[[Int[Array, " steps"]], Any],
        num_tasks: int,
        steps: int,
        *,
        progress: bool = True,
        mesh: Devices = None,
    ) -> None:
        self.num_tasks, self.steps = count(num_tasks, "num_tasks", 1), count(steps, "steps", 1)
        remedy = "Product, Markov, Codebook and Mixture are exact with no enumeration."
        check_power(self.num_tasks, self.steps, "paths", remedy, MAX_PATHS)
        shape = jnp.shape(jax.eval_shape(lambda: log_weight(jnp.zeros(steps, jnp.int32))))
        if shape:
            raise ValueError(f"log_weight must return one number for a path, not shape {shape}.")
        is_pytree = isinstance(log_weight, eqx.Module | jax.tree_util.Partial)
        self.log_weight = log_weight if is_pytree else jax.tree_util.Partial(log_weight)
        self.progress, self.mesh = progress, None if mesh is None else as_mesh(mesh)
        self.log_normalizer = self._summed()
        _vouch(self, None)

    def choose_solver(self) -> AbstractPathSolver:
        return self._solver(lawful(self).log_normalizer)

    def _solver(self, log_normalizer: Float[Array, ""]) -> "Enumeration":
        settings = self.num_tasks, self.steps, self.progress, self.mesh
        return Enumeration(self.log_weight, log_normalizer, *settings)

    def _twin(self) -> "Enumerated":
        leaves, structure = jax.tree.flatten(self.log_weight)
        # The sum visits every path, so it is reused while the leaves are the very same objects. An
        # optimiser or a trace replaces them.
        known = noted(self.log_normalizer)
        if known and known.structure == structure and all(map(operator.is_, known.leaves, leaves)):
            total = self.log_normalizer if known.total is None else known.total
        elif not is_traced(total := self._summed()) and isinstance(self.log_normalizer, jax.Array):
            _vouch(self, total)
        return replaced(self, _is_twin=True, log_normalizer=total)

    def _summed(self) -> Float[Array, ""]:
        bare = self._solver(jnp.zeros((), float_dtype()))
        total = bare.log_total(jnp.zeros((self.steps, self.num_tasks), float_dtype()))
        if not is_traced(total) and not np.isfinite(total):
            cause = "-inf for every path" if total == -np.inf else "NaN or +inf for some path"
            raise ValueError(f"log_weight is {cause}, so it gives no law.")
        return total


def _vouch(prior: Enumerated, total: Float[Array, ""] | None) -> None:
    note(prior.log_normalizer, _Sum(*jax.tree.flatten(prior.log_weight), total))


@split_over.register
def _(prior: Enumerated, mesh: Mesh) -> Enumerated:
    current = replaced(prior, log_normalizer=lawful(prior).log_normalizer)
    placed = replaced(place(current, mesh), mesh=mesh)
    _vouch(placed, None)
    return placed


@final
class Enumeration(AbstractPathSolver):
    """Each operation folds a small result over the chunks, with one program for all of them."""

    log_weight: Any
    log_normalizer: Float[Array, ""]
    num_tasks: int = eqx.field(static=True)
    steps: int = eqx.field(static=True)
    progress: bool = eqx.field(static=True)
    mesh: Mesh | None = eqx.field(static=True)

    @property
    def enumerates(self) -> bool:
        return True

    @property
    def _free_steps(self) -> int:
        """A chunk is every way to end one prefix with this many steps."""
        fitting = (n for n in range(min(self.steps, 32), 1, -1) if self.num_tasks**n <= _CHUNK)
        return next(fitting, 1)

    @property
    def _num_chunks(self) -> int:
        return self.num_tasks ** (self.steps - self._free_steps)

    def log_prob(self, paths: Int[Array, "path steps"]) -> Float[Array, " path"]:
        weights = jax.vmap(lambda path: jnp.asarray(self.log_weight(path)))(paths)
        if weights.dtype == bool:
            weights = jnp.where(weights, 0.0, -jnp.inf)
        known = jnp.all((paths >= 0) & (paths < self.num_tasks), axis=1)
        return jnp.where(known, weights.astype(float_dtype()) - self.log_normalizer, -jnp.inf)

    def chunk(self, table: Any, index: Any) -> tuple[Array, Array]:
        """The weights and the paths of one chunk, in lexicographic order."""
        free, size = self._free_steps, self.num_tasks
        prefix = digits(index, size, self.steps - free)
        suffixes = digits(jnp.arange(size**free, dtype=jnp.int32), size, free)
        paths = jnp.concatenate(
            [jnp.broadcast_to(prefix, (size**free, len(prefix))), suffixes], axis=1
        )
        # An outer sum costs about one addition a path, where a gather would cost one for each step.
        log_likelihoods = score(table[: len(prefix)], prefix)[None]
        for row in table[len(prefix) :]:
            log_likelihoods = (log_likelihoods[:, None] + row[None]).ravel()
        paths = place(paths, self.mesh, 0)
        return place(self.log_prob(paths) + log_likelihoods, self.mesh, 0), paths

    def _fold(self, merge: Callable[..., T], start: T, table: StepTable, *args: Any) -> T:
        """`merge(so_far, index, log_weights, paths, *args)` over all chunks."""
        # The first chunk's result shows whether anything is traced, including what `log_weight`
        # closes over.
        so_far = _merge_chunk(merge, self, start, table, np.zeros((), np.int32), args)
        if is_traced(so_far):  # The checkpoint spares a gradient from keeping every chunk.
            step = jax.checkpoint(lambda x, i: (_merge_chunk(merge, self, x, table, i, args), None))
            return lax.scan(step, so_far, jnp.arange(1, self._num_chunks, dtype=jnp.int32))[0]
        for index in self._with_progress(range(1, self._num_chunks)):
            so_far = _merge_chunk(merge, self, so_far, table, np.array(index, np.int32), args)
            jax.block_until_ready(so_far)  # Or the bar would count the chunks that are queued.
        return so_far

    def _with_progress(self, chunks: range) -> Iterable[int]:
        total = self.num_tasks**self.steps
        if not self.progress or total <= _QUIET_PATHS:
            return chunks
        from rich.console import Console
        from rich.progress import track

        return track(chunks, f"Visiting {total:,} paths", console=Console(file=sys.stderr))

    def log_total(self, table: StepTable) -> Float[Array, ""]:
        return self._fold(_add_total, jnp.array(-jnp.inf, table.dtype), table)

    def summary(self, table: StepTable) -> Summary:
        nothing = jnp.array(-jnp.inf, table.dtype)
        start = Summary(nothing, jnp.zeros_like(table), jnp.zeros(self.steps, jnp.int32))
        return self._fold(_add_summary, (start, nothing), table, self._free_steps)[0]

    def log_shells(self, table: StepTable, reference: Int[Array, " steps"], last: int) -> Array:
        return self._fold(_add_shells, jnp.full(last + 1, -jnp.inf, table.dtype), table, reference)

    def top(self, table: StepTable, k: int) -> Ranked:
        start = jnp.full(k, -jnp.inf, table.dtype), jnp.zeros((k, self.steps), jnp.int32)
        return self._fold(_add_top, start, table)

    def draw(self, table: StepTable, key: PRNGKeyArray, num: int) -> Int[Array, "num steps"]:
        start = jnp.array(-jnp.inf, table.dtype), jnp.zeros((num, self.steps), jnp.int32)
        return self._fold(_add_draws, start, table, key)[1]

    def support(self, allowed: Allowed) -> Int[np.ndarray, "path steps"]:
        table, found = np.where(allowed, 0.0, -np.inf).astype(float_dtype()), []
        for index in self._with_progress(range(self._num_chunks)):
            log_weights, paths = _merge_chunk(
                _alone, self, None, table, np.array(index, np.int32), ()
            )
            found.append(np.asarray(paths)[np.asarray(log_weights) > -np.inf])
            refuse_to_list(sum(map(len, found)))
        return np.concatenate(found)


@compiled
def _merge_chunk(
    merge: Callable[..., T], solver: Enumeration, so_far: T, table: Any, index: Any, args: tuple
) -> T:
    return place(merge(so_far, index, *solver.chunk(table, index), *args), solver.mesh)


def _alone(_: Any, index: Array, log_weights: Array, paths: Array) -> Any:
    return log_weights, paths


def _add_total(log_total: Array, index: Array, log_weights: Array, paths: Array) -> Array:
    return logaddexp(log_total, logsumexp(log_weights))


def _add_shells(
    log_shells: Array, index: Array, log_weights: Array, paths: Array, reference: Array
) -> Array:
    return logaddexp(log_shells, log_shells_of(log_weights, paths, reference, len(log_shells) - 1))


def _add_summary(
    so_far: tuple[Summary, Array], index: Array, log_weights: Array, paths: Array, free: int
) -> tuple[Summary, Array]:
    old, log_best = so_far
    steps, size = old.marginals.shape
    log_parts = jnp.stack([old.log_total, logsumexp(log_weights)])
    shares = jnp.exp(log_normalize(log_parts))

    probs, rows = jnp.exp(log_normalize(log_weights)), []
    for _ in range(free):  # Sum the steps out from the first, which halves the work or better.
        probs = probs.reshape(size, -1)
        rows.append(jnp.sum(probs, axis=1))
        probs = jnp.sum(probs, axis=0)
    prefix = jax.nn.one_hot(paths[0, : steps - free], size, dtype=probs.dtype)
    marginals = shares[0] * old.marginals + shares[1] * jnp.concatenate([prefix, jnp.stack(rows)])

    top = first_maximum(log_weights)
    rivals = jnp.stack([log_best, log_weights[top]])
    # On a tie the earlier chunk keeps its path, which is the first in lexicographic order.
    overtaken = first_maximum(rivals) == 1
    log_best, dominant = select(overtaken, (log_weights[top], paths[top]), (log_best, old.dominant))
    return Summary(logsumexp(log_parts), marginals, dominant), log_best


def _add_top(top: tuple[Array, Array], index: Array, log_weights: Array, paths: Array) -> tuple:
    def merge() -> tuple[Array, Array]:
        values, places = best(jnp.concatenate([top[0], log_weights]), len(top[0]))
        return values, jnp.concatenate([top[1], paths])[places]

    # A chunk that cannot enter the top k is spared the sort.
    return lax.cond(jnp.max(log_weights) > top[0][-1], merge, lambda: top)


def _add_draws(
    so_far: tuple[Array, Array], index: Array, log_weights: Array, paths: Array, key: PRNGKeyArray
) -> tuple[Array, Array]:
    """Each draw moves into this chunk with the chunk's share of the weight seen so far."""
    log_total, draws = so_far
    coin_key, path_key = random.split(random.fold_in(key, index))
    log_parts = jnp.stack([log_total, logsumexp(log_weights)])
    moved = categorical(coin_key, log_parts, (len(draws), 1)) == 1
    fresh = paths[categorical(path_key, log_weights, (len(draws),))]
    return logsumexp(log_parts), jnp.where(moved, fresh, draws)
