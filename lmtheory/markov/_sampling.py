"""Long texts, drawn on the device from 63 random bits a token, in integers alone.

So a probability of 1e-13 is honoured, and a key gives the same text in float32 and float64.
"""

from typing import NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax import lax, random
from jaxtyping import Array, Float, Int, PRNGKeyArray, UInt32

from .._numerics.arrays import take
from .._numerics.tables import Table

_BLOCK = 64


class Edges(NamedTuple):
    """Cumulative probabilities times 2^63, in two words."""

    high: UInt32[Array, "row outcome"]
    low: UInt32[Array, "row outcome"]

    @classmethod
    def of(cls, weights: Float[Table, "row outcome"]) -> "Edges":
        sums = np.cumsum(np.asarray(weights), axis=1)
        edges = (sums / sums[:, -1:] * 2.0**63).astype(np.uint64)
        with jax.ensure_compile_time_eval():  # The result may be kept beyond a trace.
            return cls(*(jnp.asarray(x.astype(np.uint32)) for x in (edges >> 32, edges)))

    def find(self, rows: Int[Array, "*shape"], bits: UInt32[Array, " word *shape"]) -> Array:
        """The number of each row's edges at or below its random number, by bisection."""
        size, high, low = self.high.shape[1], bits[0] >> 1, bits[1]
        found = jnp.zeros_like(rows)
        for bit in reversed(range((size - 1).bit_length())):
            place = rows * size + jnp.minimum(found + (1 << bit) - 1, size - 1)
            edge_high, edge_low = take(self.high.ravel(), place), take(self.low.ravel(), place)
            passed = (high > edge_high) | ((high == edge_high) & (low >= edge_low))
            found = jnp.where(passed, found + (1 << bit), found)
        return found


@jax.jit
def draw(edges: Edges, key: PRNGKeyArray, rows: Int[Array, "*shape"]) -> Int[Array, "*shape"]:
    return edges.find(rows, random.bits(key, (2, *rows.shape), jnp.uint32))


@eqx.filter_jit
def texts(
    edges: Edges, start: Edges, key: PRNGKeyArray, num: int, length: int
) -> tuple[Int[Array, " num"], Int[Array, "num length"]]:
    """The context before each text, and the texts."""
    size, vocab_size = edges.high.shape
    start_key, text_key = random.split(key)

    def step(contexts: Array, bits: Array) -> tuple[Array, Array]:
        tokens = edges.find(contexts, bits)
        return lax.rem(contexts * vocab_size + tokens, jnp.int32(size)), tokens

    def block(contexts: Array, number: Array) -> tuple[Array, Array]:
        bits = random.bits(random.fold_in(text_key, number), (_BLOCK, 2, num), jnp.uint32)
        return lax.scan(step, contexts, bits)

    first = draw(start, start_key, jnp.zeros(num, jnp.int32))
    numbers = jnp.arange(-(-length // _BLOCK), dtype=jnp.int32)
    return first, lax.scan(block, first, numbers)[1].reshape(-1, num)[:length].T
