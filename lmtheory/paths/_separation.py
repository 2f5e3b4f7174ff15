"""How far apart paths are: Definition 23 and Assumption 24 of Jiao et al. (2026)."""

from contextlib import AbstractContextManager, nullcontext
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Int

from .._arguments.limits import require
from .._arguments.tables import TableLike, is_traced
from .._text.tokens import broadcast_batches
from ._arrays import as_paths
from ._distance import least_distance
from ._listed import AbstractListedPrior
from ._prior import AbstractPrior, as_step_tables
from ._solver import Allowed


def hamming(first: Any, second: Any) -> Int[Array, " *batch"]:
    """The number of steps at which two paths differ. Batch axes broadcast.

    Args:
        first: Task ids `[..., steps]`.
        second: The same.

    Returns:
        A count for each pair.
    """
    first = as_paths(first, "first")
    second = as_paths(second, "second", steps=first.shape[-1])
    broadcast_batches(first.shape[:-1], second.shape[:-1])
    return jnp.sum(jnp.not_equal(*jnp.broadcast_arrays(first, second)), axis=-1, dtype=jnp.int32)


def min_distance(paths: Any) -> int:
    """The least Hamming distance between two rows of `[path, steps]`, or of a `Codebook`.

    A single path has no rival and meets Assumption 24 for every K, so its distance is `steps`.

    Args:
        paths: Task ids `[..., steps]`.

    Returns:
        That distance.
    """
    paths = as_paths(paths.paths if isinstance(paths, AbstractListedPrior) else paths, "paths")
    require_values(paths)
    if paths.ndim != 2:
        raise ValueError(f"paths must have shape [path, steps], but has shape {paths.shape}.")
    return least_distance(paths)


def feasible(
    prior: AbstractPrior, step_log_likelihoods: TableLike | None = None
) -> Int[np.ndarray, "path steps"]:
    """The paths with positive prior and positive likelihood, if there are at most 2^20.

    The paper's set S(P) asks for the likelihood alone. If a query's task depends on at most one
    step, that is a product set, so it is one path or has K = 1. Only the prior's support can then
    separate paths further.

    Args:
        prior: A prior over paths.
        step_log_likelihoods: The step table `[steps, task]`: how well each task explains each step
            of the prompt.

    Returns:
        Task ids `[path, steps]`.
    """
    allowed = allowed_entries(prior, step_log_likelihoods)
    with _at_once():
        return prior.choose_solver().support(allowed)


def separation(prior: AbstractPrior, step_log_likelihoods: TableLike | None = None) -> int:
    """K: the least distance between two `feasible` paths, or `steps` if there is no pair.

    Structured priors find it without listing their paths.

    Args:
        prior: A prior over paths.
        step_log_likelihoods: The step table `[steps, task]`: how well each task explains each step
            of the prompt.

    Returns:
        That distance.
    """
    allowed = allowed_entries(prior, step_log_likelihoods)
    with _at_once():
        return prior.choose_solver().separation(allowed)


def _at_once() -> AbstractContextManager[None]:
    """Known values stay known inside a user's `jit`. Elsewhere JAX 0.7's scans fail under this."""
    return jax.ensure_compile_time_eval() if is_traced(jax.device_put(0)) else nullcontext()


def allowed_entries(prior: AbstractPrior, table: TableLike | None) -> Allowed:
    require(prior, AbstractPrior, "prior")
    require_values((prior, table))
    if table is None:
        return np.ones((prior.steps, prior.num_tasks), bool)
    allowed = np.asarray(as_step_tables(prior, table)) > -np.inf
    if allowed.ndim != 2:
        raise ValueError(f"This takes the step table of one prompt, not shape {allowed.shape}.")
    return allowed


def require_values(tree: Any) -> None:
    if is_traced(tree):
        raise TypeError("This depends on which entries are zero, so call it outside jit and vmap.")
