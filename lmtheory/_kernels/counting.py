"""How often each token has followed the present context, and the Dirichlet law of such counts."""

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float, Int

from .._numerics.arrays import take
from .._numerics.fast_log import fast_log
from .._numerics.logspace import float_dtype, logaddexp, safe_log
from .._text.tokens import PAD
from .base import Texts

_CELLS_A_TOKEN = 16
"""Up to so many cells for each token of a text, a table of counts is faster than sorting."""


def earlier_counts(tokens: Texts, order: int, size: int) -> Int[Array, "batch time+1 vocab"]:
    """The counts before each position. A position with under `order` tokens before it has none."""
    order = min(order, tokens.shape[1] + 1)
    few = order < 32 and size ** (order + 1) <= max(_CELLS_A_TOKEN * tokens.shape[1], 256)
    return jax.vmap(lambda text: (_by_table if few else _by_sorting)(text, order, size))(tokens)


def dirichlet_log_probs(
    counts: Int[Array, "*batch vocab"], log_alpha: Float[Array, "*#batch"]
) -> Float[Array, "*batch vocab"]:
    """log((count + alpha) / (total + V alpha)), for any alpha whose log is a float."""
    counts, log_alpha = counts.astype(float_dtype()), log_alpha.astype(float_dtype())[..., None]
    log_all = log_alpha + jnp.log(float(counts.shape[-1]))
    log_total = logaddexp(safe_log(counts.sum(axis=-1, keepdims=True)), log_all)
    return _log_plus(counts, log_alpha) - log_total


def _log_plus(counts: Array, log_alpha: Array) -> Array:
    """log(count + alpha), with one log an entry. Dividing by a large alpha keeps it finite."""
    shift = lax.stop_gradient(jnp.maximum(log_alpha, 0))
    scaled = jnp.maximum(counts, 1) * jnp.exp(-shift) + jnp.exp(log_alpha - shift)
    return jnp.where(counts == 0, log_alpha, fast_log(scaled) + shift)


def _by_table(tokens: Int[Array, " time"], order: int, size: int) -> Int[Array, "time+1 vocab"]:
    positions = jnp.arange(len(tokens) + 1, dtype=jnp.int32)
    history, rows = jnp.pad(jnp.maximum(tokens, 0), (order, 1)), jnp.zeros_like(positions)
    for lag in range(order):
        rows = rows * size + history[lag : lag + len(positions)]

    def step(table: Array, here: tuple[Array, Array, Array]) -> tuple[Array, Array]:
        row, token, counted = here
        table = table.at[row, token].add(counted, mode="promise_in_bounds")
        return table, take(table, row)

    # Reading a row after its update, and taking the token off again, spares a copy of the table.
    counted, after = (positions >= order).astype(jnp.int32), history[order:]
    _, counts = lax.scan(step, jnp.zeros((size**order, size), jnp.int32), (rows, after, counted))
    return counts - counted[:, None] * jax.nn.one_hot(after, size, dtype=jnp.int32)


def _by_sorting(tokens: Int[Array, " time"], order: int, size: int) -> Int[Array, "time+1 vocab"]:
    positions = jnp.arange(len(tokens) + 1, dtype=jnp.int32)
    # The first contexts are filled with PAD, so each is unique and has no counts.
    history = jnp.pad(tokens, (order, 1), constant_values=PAD)
    lags = [history[lag : lag + len(positions)] for lag in range(order)]
    *contexts, places = lax.sort([*lags, positions], num_keys=order + 1)
    opens = positions == 0
    for context in contexts:
        opens |= context != jnp.roll(context, 1)
    seen = jax.nn.one_hot(history[order:][places], size, dtype=jnp.int32)
    before = jnp.cumsum(seen, axis=0, dtype=jnp.int32) - seen
    counts = before - before[lax.cummax(jnp.where(opens, positions, 0))]
    return jnp.zeros_like(counts).at[places].set(counts)
