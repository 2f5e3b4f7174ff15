"""Long texts, drawn on the device from 63 random bits a token, in integers alone.

So a probability of 1e-13 is honoured, and a key gives the same text in float32 and float64.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax, random
from jaxtyping import Array, Float, Int, PRNGKeyArray, UInt32

from .._arguments.limits import check_size, count
from .._arguments.tables import Table
from .._execution.compiling import compiled
from .._forking import require_threads
from .._numerics.draws import Words, as_key, bisect

_BLOCK = 64


class Edges(NamedTuple):
    """Cumulative probabilities times 2^63, in two words."""

    high: UInt32[Array, "row outcome"]
    low: UInt32[Array, "row outcome"]

    @classmethod
    def of(cls, weights: Float[Table, "row outcome"]) -> "Edges":
        require_threads()  # Every draw starts here, with its first use of the device.
        sums = np.cumsum(np.asarray(weights), axis=1)
        # 63 bits and not 64, so that the last edge, which is exactly 1, fits. JAX may have no
        # 64-bit integers, hence two words.
        edges = (sums / sums[:, -1:] * 2.0**63).astype(np.uint64)
        with jax.ensure_compile_time_eval():  # The result may be kept beyond a trace.
            return cls(*(jnp.asarray(x.astype(np.uint32)) for x in (edges >> 32, edges)))

    def find(self, rows: Int[Array, "*shape"], bits: Words) -> Array:
        """The number of each row's edges at or below its random number, by bisection."""
        return bisect((self.high, self.low), rows, (bits[0] >> 1, bits[1]))


def threefry(key: UInt32[Array, "2"], size: int) -> tuple[Array, Array]:
    """Both words of Threefry-2x32 (Salmon et al., 2011) on the counters 0 to `size - 1`.

    `random.bits` keeps one word of the two, and on CPU runs the rounds as a slower loop.
    """
    keys = key[0], key[1], key[0] ^ key[1] ^ np.uint32(0x1BD11BDA)
    a, b = jnp.full(size, keys[0]), jnp.arange(size, dtype=jnp.uint32) + keys[1]
    for group in range(1, 6):
        for turn in (13, 15, 26, 6) if group % 2 else (17, 29, 16, 24):
            a = a + b
            b = a ^ (b << turn | b >> (32 - turn))
        a, b = a + keys[group % 3], b + keys[(group + 1) % 3] + group
    return a, b


@compiled
def draw(edges: Edges, key: PRNGKeyArray, rows: Int[Table, "*shape"]) -> Int[Array, "*shape"]:
    bits = random.bits(key, (2, *rows.shape), jnp.uint32)
    return edges.find(jnp.asarray(rows), (bits[0], bits[1]))


def texts(
    edges: Edges, start: Float[np.ndarray, " context"], key: PRNGKeyArray, num: int, length: int
) -> tuple[Int[Array, " num"], Int[Array, "num length"]]:
    """The context before each text, drawn from the law `start`, and the texts."""
    num, length = count(num, "num", 1), count(length, "length")
    check_size(
        (num, max(length, _BLOCK)), "The texts", "Draw them in parts, each with its own key."
    )
    return _texts(edges, Edges.of(start[None]), as_key(key), num, length)


@compiled
def _texts(
    edges: Edges, start: Edges, key: PRNGKeyArray, num: int, length: int
) -> tuple[Array, Array]:
    size, vocab_size = edges.high.shape
    start_key, text_key = random.split(key)

    def step(contexts: Array, bits: Words) -> tuple[Array, Array]:
        tokens = edges.find(contexts, bits)
        return lax.rem(contexts * vocab_size + tokens, jnp.int32(size)), tokens

    def block(contexts: Array, number: Array) -> tuple[Array, Array]:
        # Each block has its own key, so a shorter text is the start of a longer one.
        seed = random.bits(random.fold_in(text_key, number), (2,), jnp.uint32)
        high, low = (word.reshape(_BLOCK, num) for word in threefry(seed, _BLOCK * num))
        return lax.scan(step, contexts, (high, low))

    first = draw(start, start_key, jnp.zeros(num, jnp.int32))
    numbers = jnp.arange(-(-length // _BLOCK), dtype=jnp.int32)
    return first, lax.scan(block, first, numbers)[1].reshape(-1, num)[:length].T
