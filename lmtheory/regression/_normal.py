"""The parameters of normal laws, checked, and draws from them."""

from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import random
from jaxtyping import Array, Float, PRNGKeyArray

from .._numerics.limits import check_size
from .._numerics.logspace import float_dtype
from .._numerics.tables import Table, as_parameter, as_table


def normal(key: PRNGKeyArray, shape: tuple[int, ...]) -> Array:
    """Standard normal draws, which one key makes the same in both precisions."""
    return random.normal(key, shape, jnp.float32).astype(float_dtype())


def finite(values: Any, name: str) -> Table:
    table = as_table(values, name)
    if (
        isinstance(table, np.ndarray)
        and (bad := ~(np.abs(table) <= np.finfo(float_dtype()).max)).any()
    ):
        raise ValueError(f"{name} holds {table[bad][0]}, and must be finite in {float_dtype()}.")
    return table


def as_noise(noise: Any) -> Float[Array, ""]:
    value = finite(noise, "noise")
    if value.ndim or (isinstance(value, np.ndarray) and value < 0):
        raise ValueError(f"noise is a standard deviation: one number of at least 0, not {noise}.")
    if isinstance(value, np.ndarray) and 0 < value < (least := np.finfo(float_dtype()).tiny ** 0.4):
        raise ValueError(
            f"noise is {noise}, whose square {float_dtype()} loses. Use 0 or {least:.0e}."
        )
    return as_parameter(value)


def root_of(covariance: Any, size: int, name: str) -> Float[Array, "size size"]:
    """A matrix R with R R^T = the covariance, which is a number, a diagonal or a matrix.

    A traced matrix must be positive definite. A known one may be singular.
    """
    check_size((size, size), name, "Lower the dimension.", 2**26)
    table = finite(covariance, name)
    if table.shape not in ((), (size,), (size, size)):
        raise ValueError(
            f"{name} must be a number, [{size}] or [{size}, {size}], not {table.shape}."
        )
    if not isinstance(table, np.ndarray):
        whole = table.ndim == 2
        return (
            jnp.linalg.cholesky(table) if whole else jnp.diag(jnp.broadcast_to(table, size) ** 0.5)
        )
    variances = np.diag(table) if table.ndim == 2 else np.broadcast_to(table, size)
    if variances.min() < 0:
        raise ValueError(
            f"{name} is not positive semi-definite: it has the variance {variances.min()}."
        )
    if table.ndim < 2:
        return as_parameter(np.diag(np.sqrt(variances)))
    # As correlations, so that a small variance is not taken for the rounding of a large one.
    scales = np.sqrt(np.where(variances > 0, variances, 1))
    table = table / scales / scales[:, None]
    given = np.float32 if getattr(covariance, "dtype", None) == np.float32 else np.float64
    rounding = 4 * size * np.finfo(given).eps
    if np.abs(table - table.T).max() > np.sqrt(rounding):
        raise ValueError(f"{name} is not symmetric, so it is not a covariance.")
    values, vectors = np.linalg.eigh((table + table.T) / 2)
    if values[0] < -rounding * max(values[-1], 1):
        raise ValueError(
            f"{name} is not positive semi-definite: its correlations have the eigenvalue "
            f"{values[0]:.3g}."
        )
    roots = np.sqrt(np.where(values > rounding, values, 0))
    return as_parameter(np.sqrt(variances)[:, None] * vectors * roots)
