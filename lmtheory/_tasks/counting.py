"""How often each token has followed the present context, and the Dirichlet law of such counts."""

import math

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float, Int

from .._numerics.arrays import take
from .._numerics.fast_log import fast_log
from .._numerics.logspace import float_dtype
from .._text.tokens import PAD
from ..extend import Execution

Texts = Int[Array, "batch time"]

_CELLS_A_TOKEN = 16
"""Up to so many cells for each token of a text, a table of counts is faster than sorting."""
_FEW_TOKENS = 16
"""Up to such a vocabulary, counting all of it is faster than sorting twice."""
_MOST_LOG_ALPHA = 60.0
"""From here on no count changes a float64, and V alpha still fits a float32."""


def earlier_counts(
    tokens: Texts, order: int, size: int, execution: Execution
) -> Int[Array, "batch time+1 vocab"]:
    """The counts before each position. A position with under `order` tokens before it has none."""
    order = min(order, tokens.shape[1] + 1)
    # The first test keeps the power from being a huge integer.
    few = order < 32 and size ** (order + 1) <= max(_CELLS_A_TOKEN * tokens.shape[1], 256)
    count = _by_table if few and not execution.avoids_loops else _by_sorting
    return jax.vmap(lambda text: count(text, order, size))(tokens)


def own_counts(
    tokens: Texts, order: int, size: int, execution: Execution
) -> tuple[Int[Array, "batch time"], Int[Array, "batch time"]]:
    """Of the `earlier_counts` at each token: its own, and their total. No vocabulary is held."""
    if size <= _FEW_TOKENS:
        counts = earlier_counts(tokens, order, size, execution)[:, :-1]
        own = jnp.take_along_axis(counts, jnp.maximum(tokens, 0)[..., None], axis=2)
        return own[..., 0], counts.sum(axis=2, dtype=jnp.int32)

    def one(text: Int[Array, " time"]) -> tuple[Array, Array]:
        contexts = [lag[:-1] for lag in _contexts(text, min(order, len(text)))]
        return _repeats([*contexts, text], len(text)), _repeats(contexts, len(text))

    return jax.vmap(one)(tokens)


def dirichlet_log_probs(
    counts: Int[Array, "*batch vocab"], log_alpha: Float[Array, "*#batch"]
) -> Float[Array, "*batch vocab"]:
    """The whole law that follows these counts."""
    totals = counts.sum(axis=-1, keepdims=True)
    return dirichlet_log_prob(counts, totals, log_alpha[..., None], counts.shape[-1])


def dirichlet_log_prob(
    counts: Int[Array, "*#shape"],
    totals: Int[Array, "*#shape"],
    log_alpha: Float[Array, "*#shape"],
    size: int,
) -> Float[Array, "*shape"]:
    """log((count + alpha) / (total + V alpha)), for any alpha whose log is a float."""
    counts, totals, log_alpha = (x.astype(float_dtype()) for x in (counts, totals, log_alpha))
    alpha = jnp.exp(jnp.minimum(log_alpha, _MOST_LOG_ALPHA))
    by_counts, change = _split(counts, totals, alpha, size)
    log_share = fast_log(jnp.maximum(counts, 1) / jnp.maximum(totals, 1))
    log_share += jnp.where(counts == 0, log_alpha, 0.0)  # alpha may be too small for a float.
    log_factor = jnp.log1p(change) if change.dtype == jnp.float32 else fast_log(1 + change)
    return jnp.where(by_counts, log_share, -math.log(size)) + log_factor


def dirichlet_probs(
    counts: Float[Array, "node vocab"], alpha: Float[Array, ""]
) -> Float[Array, "node vocab"]:
    """The same laws in linear space."""
    totals, size = counts.sum(axis=1, keepdims=True), counts.shape[1]
    by_counts, change = _split(counts, totals, alpha, size)
    share = jnp.where(counts == 0, alpha, counts) / jnp.maximum(totals, 1)
    rough = jnp.where(by_counts, share, 1 / size)
    return rough + rough * change


def _split(counts: Array, totals: Array, alpha: Array, size: int) -> tuple[Array, Array]:
    """(count + alpha) / (total + V alpha) as a rough law times 1 + a change of at least -1 / 2.

    Adding alpha to a count would round it the same way at every token, and over a long text that
    favours one alpha. The rough law is what the larger side predicts alone: count / total, with
    alpha in place of a count of 0, or else 1 / V. Returns which side that is, and the change.
    """
    by_counts, whole = totals > size * alpha, jnp.where(totals > 0, totals + size * alpha, 1.0)
    excess = (size * counts - totals) / whole
    of_counts = -alpha * jnp.where(counts == 0, size / whole, excess / jnp.maximum(counts, 1))
    return by_counts, jnp.where(by_counts, of_counts, excess)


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
    places, firsts = grouped(_contexts(tokens, order), len(tokens) + 1)
    seen = jax.nn.one_hot(jnp.append(tokens, PAD)[places], size, dtype=jnp.int32)
    # One running count serves all contexts, as each subtracts the count at its own start.
    before = jnp.cumsum(seen, axis=0, dtype=jnp.int32) - seen
    return jnp.zeros_like(seen).at[places].set(before - before[firsts])


def _contexts(tokens: Int[Array, " time"], order: int) -> list[Int[Array, " time+1"]]:
    """The tokens before each position. The first contexts hold PAD, so each of them is unique."""
    history = jnp.pad(tokens, (order, 0), constant_values=PAD)
    return [history[lag : lag + len(tokens) + 1] for lag in range(order)]


def grouped(keys: list[Int[Array, " place"]], size: int) -> tuple[Array, Array]:
    """The places in the order of their keys, and where in that order each one's equals begin."""
    ranks = jnp.arange(size, dtype=jnp.int32)
    # The place is the last key, so equal contexts stay in the order of the text.
    *keys, places = lax.sort([*keys, ranks], num_keys=len(keys) + 1)
    opens = ranks == 0
    for key in keys:
        opens |= key != jnp.roll(key, 1)
    return places, lax.cummax(jnp.where(opens, ranks, 0))


def _repeats(keys: list[Int[Array, " place"]], size: int) -> Int[Array, " place"]:
    """How many earlier places have the same keys."""
    places, firsts = grouped(keys, size)
    return jnp.zeros_like(places).at[places].set(jnp.arange(size, dtype=jnp.int32) - firsts)
