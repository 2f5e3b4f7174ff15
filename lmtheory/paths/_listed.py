"""Priors that list their paths."""

from typing import Any, final

import equinox as eqx
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Float, Int, PRNGKeyArray

from .._arguments.limits import check_size, count
from .._arguments.module import replaced
from .._arguments.parameters import LAWS, as_laws
from .._arguments.tables import TableLike, is_traced, log_table, on_device
from .._numerics.draws import categorical
from .._numerics.logspace import log_normalize, logsumexp
from .._numerics.ties import first_maximum
from .._storage.saving import saved_as
from .._text.axes import AbstractLabelled, Order, aligned, with_saved_labels
from ._arrays import as_paths, best, score
from ._prior import AbstractPrior
from ._solver import AbstractPathSolver, Allowed, Ranked, StepTable, Summary


def log_shells_of(
    log_weights: Float[Array, " path"], paths: Int[Array, "path steps"], reference: Array, last: int
) -> Float[Array, " shell"]:
    distances = jnp.minimum(jnp.sum(paths != reference[None], axis=1, dtype=jnp.int32), last)
    shells = jnp.arange(last + 1, dtype=jnp.int32)
    return logsumexp(jnp.where(distances[None] == shells[:, None], log_weights[None], -jnp.inf))


@final
class ListSolver(AbstractPathSolver):
    """Every operation costs O(paths * steps). The weights need not sum to 1."""

    paths: Int[Array, "path steps"]
    log_probs: Float[Array, " path"]

    def _log_weights(self, table: StepTable) -> Float[Array, " path"]:
        return self.log_probs + score(table, self.paths)

    def log_prob(self, paths: Int[Array, "path steps"]) -> Float[Array, " path"]:
        # Sorted together, each path comes after its twin in the list, if it has one.
        size, rows = len(self.paths), jnp.concatenate([self.paths, paths])
        places = jnp.arange(len(rows), dtype=jnp.int32)
        order = lax.sort([*rows.T, places], num_keys=rows.shape[1] + 1)[-1]
        nearest = order[lax.cummax(jnp.where(order < size, places, 0))]
        twin = jnp.zeros_like(order).at[order].set(jnp.minimum(nearest, size - 1))[size:]
        return jnp.where(jnp.all(self.paths[twin] == paths, axis=1), self.log_probs[twin], -jnp.inf)

    def log_total(self, table: StepTable) -> Float[Array, ""]:
        return logsumexp(self._log_weights(table))

    def summary(self, table: StepTable) -> Summary:
        log_weights = self._log_weights(table)
        probs = jnp.exp(log_normalize(log_weights))
        marginals = (
            jnp.zeros_like(table).at[jnp.arange(len(table))[None], self.paths].add(probs[:, None])
        )
        dominant = self.paths[first_maximum(log_weights)]
        return Summary(logsumexp(log_weights), marginals, dominant)

    def log_shells(self, table: StepTable, reference: Int[Array, " steps"], last: int) -> Array:
        return log_shells_of(self._log_weights(table), self.paths, reference, last)

    def top(self, table: StepTable, k: int) -> Ranked:
        log_weights, indices = best(self._log_weights(table), k)
        return log_weights, self.paths[indices]

    def draw(self, table: StepTable, key: PRNGKeyArray, num: int) -> Int[Array, "num steps"]:
        return self.paths[categorical(key, self._log_weights(table), (num,))]

    def support(self, allowed: Allowed) -> Int[np.ndarray, "path steps"]:
        paths = np.asarray(self.paths)[np.asarray(self.log_probs) > -np.inf]
        return paths[allowed[np.arange(len(allowed)), paths].all(axis=1)]


class AbstractListedPrior(AbstractPrior):
    paths: eqx.AbstractVar[Int[Array, "path steps"]]
    log_probs: eqx.AbstractVar[Float[Array, " path"]]

    @property
    def steps(self) -> int:
        return self.paths.shape[-1]

    def choose_solver(self) -> ListSolver:
        return ListSolver(self.paths, as_laws(self.log_probs))


@saved_as("codebook", settings={"num_tasks": "max_tasks"}, logs=["log_probs"], arrays=["paths"])
@final
class Codebook(AbstractListedPrior):
    """q(paths[i]) = probs[i], and every other path is impossible.

    Args:
        paths: `[path, steps]`, all different.
        probs: `[path]`, uniform by default.
        num_tasks: By default, any number of tasks that covers the ids. Traced paths need it.
    """

    paths: Int[Array, "path steps"]
    log_probs: Float[Array, " path"] = eqx.field(metadata=LAWS)
    num_tasks: int = eqx.field(static=True)
    _is_open: bool = eqx.field(static=True, repr=False)

    def __init__(
        self, paths: Any, probs: TableLike | None = None, *, num_tasks: int | None = None
    ) -> None:
        if num_tasks is None and is_traced(paths):
            raise ValueError("The ids of traced paths are unknown, so pass num_tasks=.")
        limit = None if num_tasks is None else count(num_tasks, "num_tasks", 1)
        paths = as_paths(paths, "paths", num_tasks=limit)
        if paths.ndim != 2 or not len(paths):
            raise ValueError(f"paths must have shape [path, steps], but has shape {paths.shape}.")
        if not is_traced(paths):
            _refuse_repeats(paths)
        uniform = np.full(len(paths), 1 / len(paths))
        self.log_probs = log_table(uniform if probs is None else probs, "probs", path=len(paths))
        self.paths = on_device(paths)
        self.num_tasks, self._is_open = limit or int(paths.max()) + 1, limit is None

    @property
    def max_tasks(self) -> int | None:
        return None if self._is_open else self.num_tasks


@saved_as("stationary", settings=["steps"], logs=["log_probs"], optional=["_labels"])
@final
class Stationary(AbstractListedPrior, AbstractLabelled):
    """One task for every step, with q(t, ..., t) = probs[t]: the prior of pretraining.

    Args:
        probs: `[task]`, such as `language.prior`.
        steps: The length of a path.
    """

    paths: Int[Array, "task steps"]
    log_probs: Float[Array, " task"] = eqx.field(metadata=LAWS)

    def __init__(self, probs: TableLike, steps: int) -> None:
        (probs,), self._labels = aligned({"probs": (probs, ["task"])})
        self.log_probs = log_table(probs, "probs", task_=None)
        shape = len(self.log_probs), count(steps, "steps", 1)
        check_size(shape, "The stationary paths", "Use fewer steps.")
        self.paths = on_device(np.broadcast_to(np.arange(shape[0], dtype=np.int32)[:, None], shape))

    @classmethod
    def from_saved(cls, labels: Any = (), **saved: Any) -> "Stationary":
        shape = saved["probs"].values.size, count(saved["steps"], "steps", 1)
        check_size(shape, "The stationary paths", "Use fewer steps.", 2**26)
        return with_saved_labels(cls(**saved), labels)

    def permuted(self, kind: str, order: Order) -> "Stationary":
        return replaced(self, log_probs=self.log_probs[order])

    @property
    def num_tasks(self) -> int:
        return self.log_probs.shape[-1]


def _refuse_repeats(paths: Int[np.ndarray, "path steps"]) -> None:
    order = np.lexsort(paths.T)
    repeats = np.flatnonzero((paths[order[1:]] == paths[order[:-1]]).all(axis=1))
    if len(repeats):
        first, second = order[repeats[0] : repeats[0] + 2]
        raise ValueError(
            f"The codeword {paths[first].tolist()} is repeated, in rows {first} and {second}. "
            "List it once, with the sum of its probabilities."
        )
