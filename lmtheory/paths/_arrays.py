"""Paths `[..., steps]` and step tables `[..., steps, task]`: checking them and combining them."""

from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Float, Int

from .._arguments.limits import spell
from .._numerics.logspace import logaddexp
from .._text.tokens import as_ids, narrow

MAX_LISTED = 2**20
"""The most paths that are ever held in a list."""

_LARGEST_ID = np.iinfo(np.int32).max - 1


def as_paths(values: Any, name: str, steps: int | None = None, num_tasks: int | None = None) -> Any:
    """int32 paths, checked on the host unless they are traced."""
    paths = as_ids(values, name)
    if paths.ndim == 0 or paths.shape[-1] == 0 or steps not in (None, paths.shape[-1]):
        wanted = "steps" if steps is None else f"steps={steps}"
        raise ValueError(f"{name} must have shape [..., {wanted}], but has shape {paths.shape}.")
    if not isinstance(paths, np.ndarray):
        return narrow(paths, -1)
    last = _LARGEST_ID if num_tasks is None else num_tasks - 1
    outside = (paths < 0) | (paths > last)
    if outside.any():
        index = np.argwhere(outside)[0]
        raise ValueError(
            f"The task id {paths[tuple(index)]} at {name}{index.tolist()} is out of range: "
            + ("ids start at 0." if num_tasks is None else f"ids run from 0 to {last}.")
        )
    return paths.astype(np.int32)


def score(
    table: Float[Array, "row task"], paths: Int[Array, "*batch steps"], first_row: Any = 0
) -> Float[Array, " *batch"]:
    """The sum of each path's entries. A task id out of range makes it `-inf`."""
    steps = first_row + lax.broadcasted_iota(jnp.int32, paths.shape, paths.ndim - 1)
    # By default JAX would clamp a large id and wrap a negative one, and score some other path.
    entries = table.at[steps, paths].get(
        mode="fill", fill_value=-jnp.inf, wrap_negative_indices=False
    )
    return jnp.sum(entries, axis=-1)


def one_further(log_shells: Float[Array, " shell *rest"]) -> Float[Array, " shell *rest"]:
    """Each mass moved out by one Hamming step. The last shell keeps all that lies beyond it."""
    nothing = jnp.full_like(log_shells[:1], -jnp.inf)
    beyond = logaddexp(log_shells[-2:-1], log_shells[-1:])
    return jnp.concatenate([nothing, log_shells[:-2], beyond])


def best(log_weights: Float[Array, "*batch option"], k: int) -> tuple[Array, Array]:
    """The k largest weights and their indices, filled up with `-inf`. Ties keep their order."""
    size = log_weights.shape[-1]
    widths = [(0, 0)] * (log_weights.ndim - 1) + [(0, max(k - size, 0))]
    values, indices = lax.top_k(jnp.pad(log_weights, widths, constant_values=-jnp.inf), k)
    # The padding's indices are brought into range, as callers gather with them.
    return values, jnp.minimum(indices, size - 1)


def digits(numbers: Int[Array, "*shape"], base: int, places: int) -> Int[Array, "*shape places"]:
    """Each number in the given base, the highest place first."""
    powers = np.array([base**n for n in reversed(range(places))], np.int32)
    return numbers[..., None] // powers.reshape((1,) * numbers.ndim + (places,)) % base


def counting(base: int, places: int, size: int) -> Int[np.ndarray, "size places"]:
    """The digits of the first `size` numbers, on the host."""
    numbers, result = np.arange(size), np.zeros((size, places), np.int32)
    for place in reversed(range(places)):
        numbers, result[:, place] = np.divmod(numbers, base)
    return result


class TooManyPaths(ValueError):
    """A set of paths is too large to list."""


def all_paths(num_tasks: int, steps: int) -> Int[np.ndarray, "path steps"]:
    """Every path, in lexicographic order."""
    refuse_to_list(num_tasks**steps)
    return counting(num_tasks, steps, num_tasks**steps)


def refuse_to_list(count: int) -> None:
    if count > MAX_LISTED:
        raise TooManyPaths(
            f"This needs a list of {spell(count)} paths or more, and the limit is "
            f"{MAX_LISTED:,}. List fewer in a Codebook. A prior's own posterior needs no list."
        )
