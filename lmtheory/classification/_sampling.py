"""Drawing prompts, as a prior expects them or as a test of how a model learned."""

from typing import Literal, NamedTuple, TypeAlias

import jax.numpy as jnp
from jax import lax, random
from jaxtyping import Array, Float, Int, PRNGKeyArray

from .._arguments.limits import WORKING_ELEMENTS
from .._execution.compiling import compiled
from .._numerics.draws import categorical, normal
from ._items import Items

Test: TypeAlias = Literal["new items", "swapped labels", "unshown item"] | None


class LabelledPrompts(NamedTuple):
    """Sampled prompts, with the item behind each point. The last point is the query."""

    x: Float[Array, "num points dimension"]
    y: Int[Array, "num points"]
    items: Int[Array, "num points"]
    """Indices into the pool. New items count down from -1, afresh in each prompt."""


@compiled
def drawn(
    pool: Items, log_kinds: Array, key: PRNGKeyArray, shape: tuple[int, int], burst: int, test: Test
) -> LabelledPrompts:
    """`log_kinds` is for a bursty prompt and, if there are such, for an independent one."""
    kind_key, order_key, item_key, test_key, noise_key = random.split(key, 5)
    (num, points), size = shape, pool.dimension
    bursty = categorical(kind_key, log_kinds, (num,)) == 0
    bursty |= test in ("new items", "swapped labels")  # They ask for what only a context can tell.
    # Every place draws an item, and a point shows the one that was drawn at its `source`.
    own, source = jnp.arange(points, dtype=jnp.int32)[None], _sources(order_key, shape, burst)
    source = jnp.where(bursty[:, None], source, own)
    ids = categorical(item_key, pool.log_probs, shape)
    if test == "unshown item":
        ids, source = _without_last(test_key, pool, ids), source.at[:, -1].set(points - 1)
    centres, labels = pool.items[ids], pool.labels[ids]
    used = jnp.any(pool.log_shares > -jnp.inf, axis=1)
    if test == "new items":
        label_key, centre_key = random.split(test_key)
        centres = normal(centre_key, centres.shape) / size**0.5
        labels = categorical(label_key, jnp.where(used, 0.0, -jnp.inf), shape)
        ids = jnp.broadcast_to(-1 - own, shape)
    elif test == "swapped labels":
        labels = _rotated(test_key, labels, used)
    shown, variance = (jnp.arange(num)[:, None], source), abs(pool.variance.astype(float))
    x = centres[shown].astype(float) + jnp.sqrt(variance / size) * normal(noise_key, (*shape, size))
    return LabelledPrompts(x / jnp.sqrt(1 + variance), labels[shown], ids[shown])


def _sources(key: PRNGKeyArray, shape: tuple[int, int], burst: int) -> Int[Array, "num points"]:
    (order_key, query_key), (num, points) = random.split(key), shape
    # Sorting pinned bits gives one shuffle in both precisions.
    order = jnp.argsort(random.bits(order_key, (num, points - 1), jnp.uint32)).astype(jnp.int32)
    query = random.randint(query_key, (num, 1), 0, max((points - 1) // burst, 1), jnp.int32)
    # In a permutation, each quotient by `burst` occurs `burst` times.
    return jnp.hstack([order // burst, query])


def _without_last(key: PRNGKeyArray, pool: Items, ids: Int[Array, "num points"]) -> Array:
    """Each prompt's other items are drawn again, from all but its last."""

    def one(own: tuple[PRNGKeyArray, Array]) -> Array:
        key, row = own
        others = categorical(key, pool.log_probs.at[row[-1]].set(-jnp.inf), row.shape)
        return others.at[-1].set(row[-1])

    at_once = max(1, WORKING_ELEMENTS // (8 * len(pool.labels)))
    return lax.map(one, (random.split(key, len(ids)), ids), batch_size=at_once)


def _rotated(key: PRNGKeyArray, labels: Int[Array, "num points"], used: Array) -> Array:
    """In each prompt, the labels in use all move on by one random number of places."""
    size, rank = used.sum(dtype=jnp.int32), jnp.cumsum(used, dtype=jnp.int32) - 1
    by = random.randint(key, (len(labels), 1), 1, size, jnp.int32)
    return jnp.argsort(~used, stable=True).astype(jnp.int32)[(rank[labels] + by) % size]
