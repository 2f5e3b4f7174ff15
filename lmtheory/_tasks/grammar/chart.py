"""The prefix parser of Jelinek and Lafferty (1991) and Stolcke (1995), in fixed shapes and in logs.

The *chart* holds the probability that a symbol writes the span of some width that ends at a token.
It is filled a width at a time, for all the ends at once. A second pass goes from token to token,
and finds the weight with which each symbol is *predicted* there: the probability of the text so
far, with that symbol to come next. The predicted tokens are the next token's law.

Every array ends with an axis of *lanes*, each of which is one text under one grammar.
"""

import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Bool, Float, Int

from ..._numerics.arrays import take
from ..._numerics.loops import long_scan
from ..._numerics.sparse import LOGS, Ids, Semiring, picked
from ..._text.tokens import PAD
from .plan import ChartPlan, Tier
from .tables import Tables


class Predicted(NamedTuple):
    heads: Float[Array, "reach head lane"]
    """The weights of the heads that can wait, here and at the places before."""
    tokens: Float[Array, "vocab lane"]
    age: Int[Array, " lane"]
    """The tokens of the present sentence. No span may reach back past them."""


def inside(
    plan: ChartPlan,
    tables: Tables,
    past: Float[Array, "slot past lane"] | None,
    tokens: Int[Array, "time lane"],
    ring: Semiring = LOGS,
) -> Float[Array, "slot end lane"]:
    """The chart, with a column for each token after those of the `past`."""
    time, lanes = tokens.shape
    chart = jnp.full((plan.slots, time, lanes), ring.zero, tables.rules.dtype)
    lexical = plan.tiers[0]
    words = jnp.where(
        lexical.symbols.astype(np.int32)[:, None, None] == tokens[None], ring.one, ring.zero
    )
    words = lexical.unary.apply(tables.unary, words.astype(chart.dtype), ring)
    chart = chart.at[plan.offsets[lexical.symbols] + 1].set(words, unique_indices=True)
    chart = chart if past is None else jnp.concatenate([past, chart], axis=1)
    return _filled(plan, time, ring, chart, (tables.rules, tables.unary))


@functools.partial(jax.custom_jvp, nondiff_argnums=(0, 1, 2))
def _filled(plan: ChartPlan, time: int, ring: Semiring, chart: Array, weights: tuple) -> Array:
    def spans(tier: Tier, chart: Array, width: Array) -> Array:
        return _spans(plan, tier, time, ring, width, chart, weights)

    return _by_width(plan, chart, spans, "set")


@_filled.defjvp
def _filled_jvp(plan: ChartPlan, time: int, ring: Semiring, primals: Any, tangents: Any) -> tuple:
    # Each entry is written once, so the last chart serves every step. JAX would keep one for each.
    chart = _filled(plan, time, ring, *primals)

    def changes(first: Array, weights: tuple) -> Array:
        def spans(tier: Tier, change: Array, width: Array) -> Array:
            step = functools.partial(_spans, plan, tier, time, ring, width)
            return jax.checkpoint(lambda *x: jax.jvp(step, (chart, primals[1]), x)[1])(
                change, weights
            )

        return _by_width(plan, first, spans, "add")

    # A linear map is its own derivative. JAX 0.7 can transpose a loop only if it comes from one.
    return chart, jax.jvp(changes, jax.tree.map(jnp.zeros_like, primals), tangents)[1]


def _by_width(plan: ChartPlan, chart: Array, spans: Any, write: str) -> Array:
    def fill(tier: Tier, chart: Array, width: Array) -> tuple[Array, None]:
        new = spans(tier, chart, width)
        places = chart.at[_slots(plan, tier.symbols, width), chart.shape[1] - new.shape[1] :]
        return (places.set if write == "set" else places.add)(new, mode="promise_in_bounds"), None

    for tier in plan.tiers[1:]:
        widths = jnp.arange(tier.first, min(tier.last, chart.shape[1]) + 1, dtype=jnp.int32)
        if len(widths) and len(tier.splits.pair):
            chart = lax.scan(functools.partial(fill, tier), chart, widths)[0]
    return chart


def _slots(plan: ChartPlan, symbols: Ids, widths: Int[Array, "..."]) -> Int[Array, " _"]:
    fits = (plan.least[symbols] <= widths) & (widths <= plan.most[symbols])
    return jnp.where(fits, plan.offsets[symbols] + widths, 0)


def _spans(
    plan: ChartPlan,
    tier: Tier,
    time: int,
    ring: Semiring,
    width: Array,
    chart: Array,
    weights: tuple,
) -> Float[Array, "symbol end lane"]:
    """The tier's symbols at this width, for the new ends that are far enough from the start."""
    splits, ends, flat = tier.splits, chart.shape[1], lax.collapse(chart, 0, 2)
    first = max(ends - time, tier.first - 1)

    def rows(slots: Array, back: Any) -> Array:
        # A row that starts before the text runs into the slot before it. That is masked below.
        starts = jnp.maximum(slots * ends + first - back, 0)
        cut = functools.partial(lax.dynamic_slice_in_dim, allow_negative_indices=False)
        return jax.vmap(lambda start: cut(flat, start, ends - first))(starts)

    right = jnp.maximum(jnp.where(splits.of_right, splits.width, width - splits.width), 0)
    left = rows(_slots(plan, splits.left, width - right), right)
    terms = ring.times(left, rows(_slots(plan, splits.right, right), 0))
    pairs = ring.sums(terms, splits.pair, int(splits.pair[-1]) + 1)
    found = tier.rules.times(weights[0], pairs, len(tier.symbols), ring)
    fits = jnp.arange(first + 1, ends + 1, dtype=jnp.int32)[None, :, None] >= width
    return tier.unary.apply(weights[1], jnp.where(fits, found, ring.zero), ring)


def opening(plan: ChartPlan, tables: Tables, ring: Semiring = LOGS) -> Predicted:
    """What is predicted at the start of a sentence."""
    seeds = jnp.full((plan.grammar.size, tables.rules.shape[1]), ring.zero, tables.rules.dtype)
    heads, tokens = _predicted(plan, tables, seeds, jnp.ones(seeds.shape[1], bool), ring)
    heads = jnp.pad(heads[None], ((0, plan.reach - 1), (0, 0), (0, 0)), constant_values=ring.zero)
    return Predicted(heads, tokens, jnp.zeros(seeds.shape[1], jnp.int32))


def predict(
    plan: ChartPlan,
    tables: Tables,
    start: Predicted,
    columns: Float[Array, "slot time lane"],
    tokens: Int[Array, "time lane"],
    ring: Semiring = LOGS,
) -> tuple[Predicted, Float[Array, "time+1 vocab lane"], Float[Array, " lane"]]:
    """What is predicted at the end, the tokens' weights at every place, and the least head's."""
    (waiting, spans, rules), reach = plan.waiting, plan.reach
    widths = np.append(0, np.arange(1, plan.slots) - np.repeat(plan.offsets, plan.widths))

    def step(now: Predicted, here: tuple[Array, Array, Array]) -> tuple[Predicted, tuple]:
        # The heads' rows turn in a ring, since moving them all would take longer than the sums.
        column, token, turn = here
        places = spans.entries.astype(np.int32) + turn * len(waiting)
        places -= jnp.where(places < reach * len(waiting), 0, reach * len(waiting))
        # The chart knows nothing of sentences, so spans that start before this one are dropped.
        column = jnp.where(widths.astype(np.int32)[:, None] <= now.age[None] + 1, column, ring.zero)
        terms = ring.times(
            take(lax.collapse(now.heads, 0, 2), places), picked(column, spans.columns)
        )
        pairs = ring.sums(terms, spans.rows, int(spans.rows.max(initial=-1)) + 1)
        seeds = rules.times(tables.rules, pairs, plan.grammar.size, ring)
        weight = jnp.take_along_axis(now.tokens, token[None], axis=0, mode="clip")[0]
        # After the end token, or one that was ruled out, a new sentence starts.
        over, row = (token == plan.grammar.rules.end) | (weight == ring.zero), (turn - 1) % reach
        new = *_predicted(plan, tables, seeds, over, ring), jnp.where(over, 0, now.age + 1)
        old = take(now.heads, row), now.tokens, now.age
        heads, weights, age = (
            jnp.where(lax.broadcast_to_rank(token == PAD, x.ndim), x, y)
            for x, y in zip(old, new, strict=True)
        )
        after = Predicted(lax.dynamic_update_index_in_dim(now.heads, heads, row, 0), weights, age)
        return after, (weights, least(heads, ring))

    turns = -jnp.arange(len(tokens), dtype=jnp.int32) % reach
    steps = columns.swapaxes(0, 1), tokens, turns
    end, (rows, smallest) = long_scan(step, start, steps, (0.0, PAD, 0))
    lengths = jnp.sum(tokens != PAD, axis=0, dtype=jnp.int32)
    heads = jax.vmap(functools.partial(jnp.roll, axis=0), (2, 0), 2)(end.heads, lengths)
    return end._replace(heads=heads), jnp.concatenate([start.tokens[None], rows]), smallest.min(0)


def least(weights: Float[Array, "*shape lane"], ring: Semiring) -> Float[Array, " lane"]:
    """The smallest that is not zero, or one."""
    weights = lax.stop_gradient(jnp.where(weights == ring.zero, ring.one, weights))
    return jnp.min(weights, axis=tuple(range(weights.ndim - 1)), initial=ring.one)


def _predicted(
    plan: ChartPlan, tables: Tables, seeds: Array, afresh: Bool[Array, " lane"], ring: Semiring
) -> tuple[Float[Array, "head lane"], Float[Array, "vocab lane"]]:
    top = jnp.where(np.arange(len(seeds)) == plan.grammar.top, ring.one, ring.zero)
    seeds = jnp.where(afresh[None], top[:, None].astype(seeds.dtype), seeds)
    weights = plan.corners.apply(tables.corners, seeds, ring)
    return picked(weights, plan.waiting[0]), weights[: plan.grammar.rules.vocab_size]
