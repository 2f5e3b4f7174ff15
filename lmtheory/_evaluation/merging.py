"""The law of a token after more steps than can be listed, by merging chains that reach one state.

A chain of 100 steps has countless values, but a task with few states is only ever in one of those.
"""

from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Bool, Float, Int, UInt32

from .._interface.steps import State
from .._numerics.arrays import in_dtypes_of
from .._numerics.logspace import log_normalize, logsumexp, safe_log

WIDTH = 128
"""The pairs of a state and a next token that are followed at each step."""

_GOLDEN = (5**0.5 - 1) / 2


def merged_law(
    law: Callable[[State], Float[Array, " vocab"]],
    advance: Callable[[State, Int[Array, ""]], State],
    start: State,
    steps: int,
) -> tuple[Float[Array, " vocab"], Bool[Array, ""]]:
    """The law, and whether it is exact. Past `WIDTH` possible pairs, it is an estimate."""

    def pairs(states: State, weights: Array) -> Float[Array, "state vocab"]:
        log_probs = jax.vmap(law, axis_size=WIDTH)(states)
        return jnp.where(weights[:, None] > 0, safe_log(weights)[:, None] + log_probs, -jnp.inf)

    def step(carry: tuple[State, Array], offset: Array) -> tuple[tuple[State, Array], Array]:
        # The pairs are ordered by their latest tokens, so a sample is even in what matters most.
        chosen, weights, fits = _thinned(jnp.exp(log_normalize(pairs(*carry).T.ravel())), offset)
        tokens, owners = jnp.divmod(chosen, WIDTH)
        before = jax.tree.map(lambda x: x[owners], carry[0])
        states = in_dtypes_of(before, jax.vmap(advance)(before, tokens))
        first, second = jax.vmap(_digest, axis_size=WIDTH)(states).T
        same = (first[:, None] == first[None]) & (second[:, None] == second[None])
        # Shapes are fixed, so a merge moves weight to the first equal state, and leaves 0 in the
        # others.
        leaders = jnp.min(jnp.where(same, jnp.arange(WIDTH, dtype=jnp.int32)[None], WIDTH), axis=1)
        return (states, jnp.zeros_like(weights).at[leaders].add(weights)), fits

    states = jax.tree.map(lambda x: jnp.broadcast_to(x, (WIDTH, *jnp.shape(x))), start)
    weights = jnp.zeros(WIDTH, jax.eval_shape(law, start).dtype).at[0].set(1)
    # Offsets that are spread evenly serve as well as random ones, and need no key.
    offsets = jnp.asarray((np.arange(1, steps + 1) * _GOLDEN) % 1, weights.dtype)
    last, fitted = lax.scan(step, (states, weights), offsets)
    return logsumexp(pairs(*last), axis=0), fitted.all()


def _thinned(
    weights: Float[Array, " pair"], offset: Float[Array, ""]
) -> tuple[Int[Array, " width"], Float[Array, " width"], Bool[Array, ""]]:
    """All the possible pairs with their weights, or if they are too many, a systematic sample."""
    slots, possible = jnp.arange(WIDTH, dtype=weights.dtype), (weights > 0).astype(weights.dtype)
    fits = possible.sum() <= WIDTH
    # One search serves both cases. If the pairs fit, each has a width of 1 and is hit exactly once.
    edges = jnp.cumsum(jnp.where(fits, possible, weights * WIDTH))
    places = slots + jnp.where(fits, 0.5, offset)
    chosen = jnp.minimum(jnp.searchsorted(edges, places, side="right"), len(weights) - 1)
    kept = jnp.where(fits, weights[chosen], possible[chosen] / WIDTH)
    return chosen.astype(jnp.int32), jnp.where(places < edges[-1], kept, 0.0), fits


def _digest(state: State) -> UInt32[Array, " 2"]:
    """64 bits that tell states apart, as comparing each with each would take too long."""
    words = [jnp.zeros(1, jnp.uint32)]
    for leaf in map(jnp.asarray, jax.tree.leaves(state)):
        # A bitcast to 32 bits needs at least as many. float32 holds the narrower types exactly.
        if leaf.dtype.itemsize < 4:
            leaf = leaf.astype(jnp.float32)
        words.append(lax.bitcast_convert_type(leaf, jnp.uint32).ravel())
    joined = jnp.concatenate(words)
    salts = np.random.default_rng(0).integers(2**32, size=(2, len(joined)), dtype=np.uint32)
    mixed = joined[None] ^ salts
    for shift, factor in (16, 0x7FEB352D), (15, 0x846CA68B):  # Each bit moves all the others.
        mixed = (mixed ^ (mixed >> shift)) * np.uint32(factor)
    return jnp.sum(mixed ^ (mixed >> 16), axis=1, dtype=jnp.uint32)
