"""The parameters of normal laws, checked."""

from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Float

from .._arguments.limits import check_size
from .._arguments.tables import as_parameter, finite
from .._numerics.logspace import HIGHEST, float_dtype
from .._numerics.underflow import range_of


def as_noise(noise: Any) -> Float[Array, ""]:
    value = finite(noise, "noise")
    if value.ndim or (isinstance(value, np.ndarray) and value < 0):
        raise ValueError(f"noise is a standard deviation: one number of at least 0, not {noise}.")
    if isinstance(value, np.ndarray) and 0 < value < (least := range_of(float_dtype()).tiny ** 0.4):
        raise ValueError(
            f"noise is {noise}, whose square {float_dtype()} loses. Use 0 or {least:.0e}."
        )
    return as_parameter(value)


def root_of(covariance: Any, size: int, name: str) -> Float[Array, "size size"]:
    """A matrix R with R R^T = the covariance, which is a number, a diagonal or a matrix.

    The matrix may be singular. A traced one cannot be checked, and gives NaN if it is indefinite.
    """
    check_size((size, size), name, "Lower the dimension.", 2**26)
    table = finite(covariance, name)
    if table.shape not in ((), (size,), (size, size)):
        raise ValueError(
            f"{name} must be a number, [{size}] or [{size}, {size}], not {table.shape}."
        )
    # A float32 table keeps float32's rounding, though it may have been widened since.
    coarse = getattr(covariance, "dtype", None) == np.float32 or table.dtype == np.float32
    rounding = 4 * size * float(np.finfo(np.float32 if coarse else np.float64).eps)
    if not isinstance(table, np.ndarray):
        if table.ndim == 2:
            return _traced_root(table, rounding)
        return jnp.diag(_deviations(jnp.broadcast_to(table, size)))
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


def _deviations(variances: Float[Array, " size"]) -> Float[Array, " size"]:
    """As in a table of probabilities, a 0 is structure, and its gradient is 0."""
    return jnp.where(variances == 0, 0.0, jnp.sqrt(jnp.where(variances == 0, 1.0, variances)))


def _traced_root(table: Float[Array, "size size"], rounding: float) -> Float[Array, "size size"]:
    """Cholesky's root if that is safe, and else one from the eigenvectors, as on the host."""
    deviations, identity = _deviations(jnp.diag(table)), jnp.eye(len(table), dtype=table.dtype)
    scales = jnp.where(deviations > 0, deviations, 1.0)
    table = table / scales[None] / scales[:, None]
    values, vectors = jnp.linalg.eigh(lax.stop_gradient(table))
    definite = values[0] > rounding
    # A column of zeros could carry no derivative, so an empty direction keeps a trace of doubt,
    # which is far under what any reader can notice.
    roots = jnp.sqrt(jnp.where(values > rounding, values, jnp.finfo(table.dtype).eps ** 3))
    roots = jnp.where(values[0] < -rounding * jnp.maximum(values[-1], 1), jnp.nan, roots)
    # The derivative of an eigenvector is infinite where values repeat. So they stay fixed, and the
    # change of the table, whose value is 0, is factored in their frame.
    inverse, change = vectors / roots[None], table - lax.stop_gradient(table)
    change = jnp.linalg.multi_dot([inverse.T, change, inverse], precision=HIGHEST)
    frame = jnp.where(definite, identity, vectors * roots[None])
    factor = jnp.linalg.cholesky(jnp.where(definite, table, identity + change))
    return deviations[:, None] * jnp.matmul(frame, factor, precision=HIGHEST)
