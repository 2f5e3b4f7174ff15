"""The Boltzmann operator, and the attention head that computes it."""

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, ArrayLike, Bool, Float

from ..._arguments.tables import TableLike, as_table
from ..._numerics.logspace import finite_max
from .layers import Attention


def boltzmann(
    a: TableLike, *, where: Bool[ArrayLike, "..."] | None = None, axis: int = -1
) -> Float[Array, "..."]:
    """a . softmax(a), along `axis`: Section F.1 of Jiao et al. (2026).

    Entries of `-inf`, and those where `where` is false, are left out, as a causal mask leaves them
    out. If none remains, the result is NaN. No finite input overflows.

    Args:
        a: The scores.
        where: Which entries count.
        axis: The axis to reduce.

    Returns:
        A smooth maximum of the entries.
    """
    values = a if isinstance(a, Array) and a.dtype.kind == "f" else jnp.asarray(as_table(a, "a"))
    if values.ndim == 0:
        raise ValueError("a needs at least one axis. For a single number, pass [a].")
    if where is not None:
        values = jnp.where(jnp.broadcast_to(jnp.asarray(where), values.shape), values, -jnp.inf)
    top = finite_max(values, axis)
    # As top + the mean gap below it, so that neither the weights nor their products overflow.
    gaps = values - top
    weights, gaps = jnp.exp(gaps), jnp.where(jnp.isneginf(gaps), 0.0, gaps)
    total = jnp.sum(weights, axis)
    below = jnp.sum(weights * gaps, axis) / jnp.where(total == 0, 1.0, total)
    return jnp.where(total == 0, jnp.nan, jnp.squeeze(top, axis) + below)


def boltzmann_head(
    direction: Float[np.ndarray, " width"], temperature: float, output: Float[np.ndarray, " width"]
) -> Attention:
    """Lemma 40's head: query, key and value all read x = direction . input.

    Column k gets `output * boltzmann(s) / (temperature * x_k)`, where s_l = temperature x_k x_l.
    """
    column = jnp.asarray(direction[:, None])
    return Attention(temperature * column, column, column, jnp.asarray(output[None]))


def attended(x: Float[np.ndarray, "context time"], temperature: float) -> np.ndarray:
    """What that head reads at the last column, in NumPy so that a search compiles nothing."""
    scores = temperature * x[:, -1:] * x
    weights = np.exp(scores - scores.max(axis=1, keepdims=True))
    return np.einsum("ct,ct->c", weights, x) / weights.sum(axis=1)
