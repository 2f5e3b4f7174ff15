"""The layers of Definitions 1 and 2. Tokens are rows here, where the paper has columns."""

import math
from collections.abc import Callable
from typing import Any, NamedTuple, TypeAlias, final

import equinox as eqx
import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float, Int

from ..._arguments.module import Module

Matmul: TypeAlias = Callable[[Array, Array], Array]
"""`jnp.matmul`, or in training one with a faster gradient."""

Hook: TypeAlias = Callable[[str, Array], Array]
"""Is shown the activation at each named site, and gives the one to go on with."""

ROTARY_BASE = 100.0
"""The slowest rotation has a period of several hundred tokens, which suits short documents."""


NORM_EPSILON = 1e-6


def unhooked(_: str, activation: Array) -> Array:
    return activation


class Cache(NamedTuple):
    """One attention layer's keys and values at every position read so far."""

    keys: Float[Array, "*batch head position size"]
    values: Float[Array, "*batch head position size"]


@final
class Attention(Module):
    """Masked multi-head self-attention, without its residual: Definition 1.

    Head h owns columns `h * size` to `(h + 1) * size` of `query`, `key` and `value`, and the same
    rows of `output`. With `scaled`, scores are divided by sqrt(size).
    """

    query: Float[Array, "width inner"]
    key: Float[Array, "width inner"]
    value: Float[Array, "width inner"]
    output: Float[Array, "inner width"]
    heads: int = eqx.field(static=True, default=1)
    scaled: bool = eqx.field(static=True, default=False)
    rotary: bool = eqx.field(static=True, default=False)

    def hidden_matrices(self) -> tuple[Array, ...]:
        """The weights for which the default optimiser of `train` uses Muon.

        Returns:
            All four matrices.
        """
        return self.query, self.key, self.value, self.output


@final
class FeedForward(Module):
    """relu(x @ first + first_bias) @ second + second_bias: Definition 2 without its residual."""

    first: Float[Array, "width hidden"]
    first_bias: Float[Array, " hidden"]
    second: Float[Array, "hidden out"]
    second_bias: Float[Array, " out"]

    def __call__(self, x: Float[Array, "*batch width"]) -> Float[Array, "*batch out"]:
        return _relu_layer(self, x, unhooked, jnp.matmul)

    def hidden_matrices(self) -> tuple[Array, ...]:
        """The weights for which the default optimiser of `train` uses Muon.

        Returns:
            Both matrices.
        """
        return self.first, self.second

    def absorb_residual(self) -> "FeedForward":
        """The layer g with g(x) = x + self(x), which has 2 * width more units (Lemma 37).

        Returns:
            The layer g.
        """
        return self._plus_identity(1)

    def cancel_residual(self) -> "FeedForward":
        """The layer g with x + g(x) = self(x): Lemma 37's converse, which Theorem 42 needs.

        Returns:
            The layer g.
        """
        return self._plus_identity(-1)

    def _plus_identity(self, sign: int) -> "FeedForward":
        """Adds sign * x, as x = relu(x) - relu(-x)."""
        width, out = len(self.first), len(self.second_bias)
        if width != out:
            raise ValueError(f"A residual needs equal widths, but this maps {width} to {out}.")
        identity = jnp.eye(width, dtype=self.first.dtype)
        return FeedForward(
            jnp.concatenate([self.first, identity, -identity], axis=1),
            jnp.pad(self.first_bias, (0, 2 * width)),
            jnp.concatenate([self.second, sign * identity, -sign * identity]),
            self.second_bias,
        )


@final
class Block(Module):
    """Attention, then the feed-forward layer, each added to the residual stream: Definition 3.

    Where a layer has a gain, it reads the stream through RMS normalisation.
    """

    attention: Attention
    feed_forward: FeedForward | None
    """None in an attention-only model."""
    attention_gain: Float[Array, " width"] | None = None
    feed_forward_gain: Float[Array, " width"] | None = None


def attend(
    block: Block,
    x: Float[Array, "*batch time width"],
    hook: Hook = unhooked,
    matmul: Matmul = jnp.matmul,
    cache: Cache | None = None,
    start: Int[Array, ""] | int = 0,
    projected: Float[Array, "*batch time qkv"] | None = None,
) -> tuple[Float[Array, "*batch time width"], Cache]:
    """The first half of a block, for `x` from position `start` on: the stream, and the cache.

    `projected` is `project(block, x)`, from a caller that has a cheaper way to find it.
    """
    x = hook("resid_pre", x)
    projected = project(block, x, matmul) if projected is None else projected
    update, cache = _mix(block.attention, projected, hook, matmul, cache, start)
    return hook("resid_mid", x + hook("attn_out", update)), cache


def feed(
    block: Any,
    x: Float[Array, "*batch width"],
    hook: Hook = unhooked,
    matmul: Matmul = jnp.matmul,
) -> Float[Array, "*batch width"]:
    """The second half of a block of either kind, which treats each position alone."""
    if block.feed_forward is not None:
        read = normalize(x, block.feed_forward_gain)
        x = x + hook("mlp_out", _relu_layer(block.feed_forward, read, hook, matmul))
    return hook("resid_post", x)


def project(
    block: Block, x: Float[Array, "*batch width"], matmul: Matmul
) -> Float[Array, "*batch qkv"]:
    """The queries, keys and values side by side, from one product."""
    layer, read = block.attention, normalize(x, block.attention_gain)
    return matmul(read, jnp.concatenate([layer.query, layer.key, layer.value], axis=1))


def empty_cache(layer: Attention, batch: int, positions: int) -> Cache:
    size = layer.key.shape[-1] // layer.heads
    zeros = jnp.zeros((batch, layer.heads, positions, size), layer.key.dtype)
    return Cache(zeros, zeros)


def _mix(
    layer: Attention,
    projected: Float[Array, "*batch time qkv"],
    hook: Hook,
    matmul: Matmul,
    cache: Cache | None,
    start: Int[Array, ""] | int,
) -> tuple[Float[Array, "*batch time width"], Cache]:
    positions = start + jnp.arange(projected.shape[-2], dtype=jnp.int32)
    inner = layer.key.shape[-1]
    queries, keys, values = (
        hook(name, x.reshape(*x.shape[:-1], layer.heads, inner // layer.heads)).swapaxes(-2, -3)
        for name, x in zip("qkv", jnp.split(projected, 3, axis=-1), strict=True)
    )
    if layer.rotary:
        queries, keys = _rotate(queries, positions), _rotate(keys, positions)
    if layer.scaled:
        queries = queries / math.sqrt(queries.shape[-1])
    if cache is not None:
        keys = lax.dynamic_update_slice_in_dim(cache.keys, keys, start, axis=-2)
        values = lax.dynamic_update_slice_in_dim(cache.values, values, start, axis=-2)
    # jax.nn.dot_product_attention would run its softmax in float32.
    scores = matmul(queries, keys.mT)
    earlier = jnp.arange(keys.shape[-2], dtype=jnp.int32)[None] <= positions[:, None]

    def causal(name: str, x: Array, fill: float) -> Array:
        """No edit lets a position see a later one, or the padding would change the answer."""
        edited = hook(name, x)
        # `is`, so that a pass with no edit here pays for no second mask.
        return x if edited is x else jnp.where(spread(earlier, x), edited, fill)

    scores = causal("scores", jnp.where(spread(earlier, scores), scores, -jnp.inf), -jnp.inf)
    pattern = causal("pattern", jax.nn.softmax(scores), 0.0)
    mixed = hook("z", matmul(pattern, values).swapaxes(-2, -3))
    return matmul(mixed.reshape(*projected.shape[:-1], inner), layer.output), Cache(keys, values)


def _relu_layer(
    layer: FeedForward, x: Float[Array, "*batch width"], hook: Hook, matmul: Matmul
) -> Float[Array, "*batch out"]:
    hidden = hook("mlp_post", jax.nn.relu(matmul(x, layer.first) + spread(layer.first_bias, x)))
    return matmul(hidden, layer.second) + spread(layer.second_bias, x)


def normalize(
    x: Float[Array, "*batch width"], gain: Float[Array, " width"] | None
) -> Float[Array, "*batch width"]:
    if gain is None:
        return x
    return x * inverse_size(x) * spread(gain, x)


def inverse_size(x: Float[Array, "*batch width"]) -> Float[Array, "*batch 1"]:
    return lax.rsqrt(jnp.mean(x * x, axis=-1, keepdims=True) + NORM_EPSILON)


def spread(array: Array, like: Array) -> Array:
    """`array` with as many axes as `like`, so that it broadcasts under strict rank promotion."""
    return lax.broadcast_to_rank(array, like.ndim)


def _rotate(
    x: Float[Array, "*batch time size"], positions: Int[Array, " time"]
) -> Float[Array, "*batch time size"]:
    """Rotary positions (Su et al., 2021), which pair coordinate i with i + size / 2."""
    half = x.shape[-1] // 2
    speeds = ROTARY_BASE ** (-jnp.arange(half, dtype=x.dtype) / half)
    angles = positions.astype(x.dtype)[:, None] * speeds[None]
    cos, sin = jnp.cos(angles), jnp.sin(angles)
    # Without the barrier, XLA takes the sines again for every sequence and head.
    cos, sin = lax.optimization_barrier((jnp.hstack([cos, cos]), jnp.hstack([-sin, sin])))
    partners = jnp.flip(x.reshape(*x.shape[:-1], 2, half), axis=-2).reshape(x.shape)
    return x * spread(cos, x) + partners * spread(sin, x)
