"""Arithmetic on log-probabilities. Zero is `-inf`, and gradients stay finite around it."""

from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Any, TypeVar

import jax
import jax.experimental
import jax.numpy as jnp
import numpy as np
from equinox.internal import unvmap_all
from jax import lax
from jaxtyping import Array, Bool, Float

from .backend import runs_in_turn
from .underflow import least_finite, trusted

HIGHEST = lax.Precision.HIGHEST
"""For every inference matmul: the default is TF32 on a GPU and bfloat16 on a TPU."""

T = TypeVar("T")


def float_dtype() -> np.dtype:
    """float64 under `jax_enable_x64`, float32 otherwise."""
    return jax.dtypes.canonicalize_dtype(np.float64)


def with_x64(on: bool) -> AbstractContextManager[Any]:
    """`jax.enable_x64`, which before JAX 0.8 was experimental."""
    home: Any = jax if hasattr(jax, "enable_x64") else jax.experimental
    return home.enable_x64(on)


def safe_log(x: Float[Array, "*shape"]) -> Float[Array, "*shape"]:
    """`log(x)`, with gradient 0 where `x` is 0, and finite higher derivatives where it is tiny."""
    return _log_or_minus_infinity(x, _log)


def _log_or_minus_infinity(x: Array, log: Callable[[Array], Array] = jnp.log) -> Array:
    zero = x == 0
    # The inner `where` is for the gradient. The outer one alone would give 0 * inf, which is NaN.
    return jnp.where(zero, -jnp.inf, log(jnp.where(zero, 1.0, x)))


# JAX's second derivative of log forms 1 / x^2, which overflows float32 below x = 5e-20. A change
# in so small an x is itself small, so these rules multiply it by 1 / x twice instead.
_log, reciprocal = jax.custom_jvp(lambda x: jnp.log(x)), jax.custom_jvp(lambda x: 1 / x)
_log.defjvps(lambda change, _, x: change * reciprocal(x))
reciprocal.defjvps(lambda change, inverse, _: -(change * inverse) * inverse)


def finite_max(x: Float[Array, "..."], axis: int = -1) -> Float[Array, "..."]:
    """The shift that makes `exp(x)` safe: the maximum, or 0 if all is `-inf`. Keeps the axis."""
    top = jnp.max(lax.stop_gradient(x), axis=axis, keepdims=True)
    return jnp.where(jnp.isneginf(top), 0.0, top)


def logsumexp(x: Float[Array, "..."], axis: int = -1) -> Float[Array, "..."]:
    """`log(sum(exp(x)))`. Unlike JAX's own, its gradient is finite where all of `x` is `-inf`."""
    shift = finite_max(x, axis)
    return _log_or_minus_infinity(jnp.sum(jnp.exp(x - shift), axis=axis)) + jnp.squeeze(shift, axis)


def logaddexp(
    x: Float[Array, "..."], y: Float[Array, "..."], log: Callable[[Array], Array] = jnp.log
) -> Float[Array, "..."]:
    """`log(exp(x) + exp(y))`, with a finite gradient where both are `-inf`."""
    top = lax.stop_gradient(jnp.maximum(x, y))
    shift = jnp.where(jnp.isneginf(top), 0.0, top)
    return _log_or_minus_infinity(jnp.exp(x - shift) + jnp.exp(y - shift), log) + shift


def log_normalize(x: Float[Array, "*batch outcome"]) -> Float[Array, "*batch outcome"]:
    """Log-weights scaled to sum to 1. A row of `-inf` stays so."""
    # The shift comes off first. Added back to the total, a large one would round it.
    x = x - finite_max(x)
    total = logsumexp(x)[..., None]
    return x - jnp.where(jnp.isneginf(total), 0.0, total)


def unless_unsafe(safe: Bool[Array, "..."], fast: T, exact: Callable[[], T]) -> T:
    """`fast` if all of `safe` holds, and otherwise `exact()`.

    The choice is made once for a whole `vmap` batch, so that `exact` is really skipped, and
    `exact` is rematerialised, so that a gradient stores nothing for it.
    """
    return lax.cond(unvmap_all(safe), lambda: fast, jax.checkpoint(lambda: exact()))


def _is_small(log_x: Array, log_table: Array) -> bool:
    """Whether a product in log space costs no more than the guard on one in linear space."""
    most = 2**10 if runs_in_turn() else 2**20  # The guard's branch waits for the host.
    return log_x.shape[-1] <= 4 or log_x.size * log_table.shape[-1] <= most


def log_matmul_exactly(
    log_x: Float[Array, "*batch row"], log_table: Float[Array, "*#batch row column"]
) -> Float[Array, "*batch column"]:
    """`log(exp(log_x) @ exp(log_table))` in log space, a row at a time to keep the memory small."""
    if _is_small(log_x, log_table):
        return logsumexp(log_x[..., None] + log_table, axis=-2)
    rows = jnp.moveaxis(log_x, -1, 0)[..., None], jnp.moveaxis(log_table, -2, 0)
    nothing = jnp.full_like(rows[0][0] + rows[1][0], -jnp.inf)
    # Two passes over the rows: one for each column's largest term, and one for the sum.
    top, _ = lax.scan(
        lambda top, row: (jnp.maximum(top, row[0] + row[1]), None), nothing, lax.stop_gradient(rows)
    )
    shift = jnp.where(jnp.isneginf(top), 0.0, top)
    add = jax.checkpoint(lambda total, row: (total + jnp.exp(row[0] + row[1] - shift), None))
    return safe_log(lax.scan(add, jnp.zeros_like(shift), rows)[0]) + shift


def log_matmul(
    log_x: Float[Array, "*batch row"], log_table: Float[Array, "*#batch row column"]
) -> Float[Array, "*batch column"]:
    """`log(exp(log_x) @ exp(log_table))`: one matmul, or log space if a term could underflow."""
    if _is_small(log_x, log_table):
        return log_matmul_exactly(log_x, log_table)
    shift = finite_max(log_x)
    log_scaled = log_x - shift
    sums = jnp.einsum(
        "...i,...ij->...j", jnp.exp(log_scaled), jnp.exp(log_table), precision=HIGHEST
    )
    # Only the rows that have weight count, so a vector of zeros is safe under any table.
    log_least = least_finite(log_scaled + least_finite(log_table, axis=-1), axis=-1)
    safe = trusted(sums, log_least[..., None])
    return unless_unsafe(safe, safe_log(sums) + shift, lambda: log_matmul_exactly(log_x, log_table))
