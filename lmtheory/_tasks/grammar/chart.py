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

from ..._numerics.loops import long_scan
from ..._numerics.sparse import Ids, log_sums, picked
from ..._text.tokens import PAD
from .plan import Plan, Tier
from .tables import Tables


class Predicted(NamedTuple):
    heads: Float[Array, "reach head lane"]
    """The weights of the heads that can wait, here and at the places before."""
    tokens: Float[Array, "vocab lane"]


def inside(
    plan: Plan,
    tables: Tables,
    past: Float[Array, "slot past lane"] | None,
    tokens: Int[Array, "time lane"],
    best: bool = False,
) -> Float[Array, "slot end lane"]:
    """The chart, with a column for each token after those of the `past`."""
    time, lanes = tokens.shape
    chart = jnp.full((plan.slots, time, lanes), -jnp.inf, tables.rules.dtype)
    lexical = plan.tiers[0]
    words = jnp.where(
        lexical.symbols.astype(np.int32)[:, None, None] == tokens[None], 0.0, -jnp.inf
    )
    words = lexical.unary.apply(tables.unary, words.astype(chart.dtype), best)
    chart = chart.at[plan.offsets[lexical.symbols] + 1].set(words, unique_indices=True)
    chart = chart if past is None else jnp.concatenate([past, chart], axis=1)
    return _filled(plan, time, best, chart, (tables.rules, tables.unary))


@functools.partial(jax.custom_jvp, nondiff_argnums=(0, 1, 2))
def _filled(plan: Plan, time: int, best: bool, chart: Array, weights: tuple) -> Array:
    def spans(tier: Tier, chart: Array, width: Array) -> Array:
        return _spans(plan, tier, time, best, width, chart, weights)

    return _by_width(plan, chart, spans, "set")


@_filled.defjvp
def _filled_jvp(plan: Plan, time: int, best: bool, primals: Any, tangents: Any) -> tuple:
    # Each entry is written once, so the last chart serves every step. JAX would keep one for each.
    chart = _filled(plan, time, best, *primals)

    def spans(tier: Tier, change: Array, width: Array) -> Array:
        step = functools.partial(_spans, plan, tier, time, best, width)
        linear = jax.checkpoint(lambda *x: jax.jvp(step, (chart, primals[1]), x)[1])
        return linear(change, tangents[1])

    return chart, _by_width(plan, tangents[0], spans, "add")


def _by_width(plan: Plan, chart: Array, spans: Any, write: str) -> Array:
    def fill(tier: Tier, chart: Array, width: Array) -> tuple[Array, None]:
        new = spans(tier, chart, width)
        places = chart.at[_slots(plan, tier.symbols, width), chart.shape[1] - new.shape[1] :]
        return (places.set if write == "set" else places.add)(new, mode="promise_in_bounds"), None

    for tier in plan.tiers[1:]:
        widths = jnp.arange(tier.first, min(tier.last, chart.shape[1]) + 1, dtype=jnp.int32)
        if len(widths) and len(tier.splits.pair):
            chart = lax.scan(functools.partial(fill, tier), chart, widths)[0]
    return chart


def _slots(plan: Plan, symbols: Ids, widths: Int[Array, "..."]) -> Int[Array, " _"]:
    fits = (plan.least[symbols] <= widths) & (widths <= plan.most[symbols])
    return jnp.where(fits, plan.offsets[symbols] + widths, 0)


def _spans(
    plan: Plan, tier: Tier, time: int, best: bool, width: Array, chart: Array, weights: tuple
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
    terms = rows(_slots(plan, splits.left, width - right), right)
    terms += rows(_slots(plan, splits.right, right), 0)
    pairs = log_sums(terms, splits.pair, int(splits.pair[-1]) + 1, best)
    found = tier.rules.times(weights[0], pairs, len(tier.symbols), best)
    fits = jnp.arange(first + 1, ends + 1, dtype=jnp.int32)[None, :, None] >= width
    return tier.unary.apply(weights[1], jnp.where(fits, found, -jnp.inf), best)


def opening(plan: Plan, tables: Tables) -> Predicted:
    """What is predicted at the start of a sentence."""
    lanes, dtype = tables.rules.shape[1], tables.rules.dtype
    before = jnp.full((plan.reach, len(plan.waiting[0]), lanes), -jnp.inf, dtype)
    seeds = jnp.full((plan.grammar.size, lanes), -jnp.inf, dtype)
    return _predicted(plan, tables, before, seeds, jnp.ones(lanes, bool))


def predict(
    plan: Plan,
    tables: Tables,
    start: Predicted,
    columns: Float[Array, "slot time lane"],
    tokens: Int[Array, "time lane"],
) -> tuple[Predicted, Float[Array, "time+1 vocab lane"]]:
    """What is predicted after all these tokens, and the tokens' weights at every place."""
    _, spans, rules = plan.waiting

    def step(now: Predicted, here: tuple[Array, Array]) -> tuple[Predicted, Array]:
        column, token = here
        pairs = spans.times(lax.collapse(now.heads, 0, 2), column, spans.rows.max(initial=-1) + 1)
        seeds = rules.times(tables.rules, pairs, plan.grammar.size)
        weight = jnp.take_along_axis(now.tokens, token[None], axis=0, mode="clip")[0]
        over = (token == plan.grammar.rules.end) | jnp.isneginf(weight)
        new = _predicted(plan, tables, now.heads, seeds, over)
        new = jax.tree.map(lambda x, y: jnp.where(_like(token == PAD, x), x, y), now, new)
        return new, new.tokens

    end, rows = long_scan(step, start, (columns.swapaxes(0, 1), tokens), (0.0, PAD))
    return end, jnp.concatenate([start.tokens[None], rows])


def _predicted(
    plan: Plan, tables: Tables, before: Array, seeds: Array, afresh: Bool[Array, " lane"]
) -> Predicted:
    top = jnp.where(np.arange(len(seeds)) == plan.grammar.top, 0.0, -jnp.inf).astype(seeds.dtype)
    weights = plan.corners.apply(tables.corners, jnp.where(afresh[None], top[:, None], seeds))
    before = jnp.where(afresh[None, None], -jnp.inf, before[:-1])
    heads = jnp.concatenate([picked(weights, plan.waiting[0])[None], before])
    return Predicted(heads, weights[: plan.grammar.rules.vocab_size])


def _like(flags: Bool[Array, " lane"], x: Array) -> Array:
    return lax.broadcast_to_rank(flags, x.ndim)
