"""Drawing a sentence from left to right, with a stack of the symbols that are still to come."""

import functools
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from equinox.internal import unvmap_any
from jax import lax, random
from jaxtyping import Array, Float, Int, PRNGKeyArray

from ..._numerics.arrays import take
from ..._numerics.draws import categorical
from ..._numerics.sparse import Closure
from ..._text.tokens import PAD
from .plan import ChartPlan
from .tables import corner_weights, tables_of

_MOST_DESCENTS = 2**24
"""Traced probabilities are not checked, so they may never reach a token."""


class Stack(NamedTuple):
    """Every symbol on it writes a token at least, so only as many as the text has can matter."""

    symbols: Int[Array, " room"]
    """A ring, in which the oldest are written over."""
    height: Int[Array, ""]


@functools.lru_cache(16)
def options(plan: ChartPlan) -> tuple[Int[np.ndarray, "option 4"], Int[np.ndarray, " symbol+1"]]:
    """Each rule with the children that write, and where each head's options start.

    An option is the rule, the first child, the second and the empty one.
    """
    g, none, found = plan.grammar, plan.grammar.rules.empty, []
    writes, nullable = g.writes | (np.arange(g.size) == none), g.nullable
    for rule in np.argsort(g.head, kind="stable").tolist():
        left, right = int(g.left[rule]), int(g.right[rule])
        ways = {(left, right, none), (left, none, right), (right, none, left)}
        for first, second, silent in sorted(ways):
            if first != none and writes[first] and writes[second] and nullable[silent]:
                # Either of two equal children may be the empty one.
                found += [(rule, first, second, silent)] * (1 + (first == silent))
    table = np.array(found, np.int32)
    return table, np.searchsorted(g.head[table[:, 0]], np.arange(g.size + 1)).astype(np.int32)


def option_weights(
    plan: ChartPlan, log_probs: Float[Array, "symbol rule"]
) -> Float[Array, " option"]:
    """How a symbol is rewritten, given that it writes something."""
    g, tables = plan.grammar, tables_of(plan, log_probs)
    rule, first, second, silent = options(plan)[0].T
    weights = tables.rules[rule] + tables.empty[silent]
    if g.nullable.sum() > 1:
        # The chance to write something is that of having a first token. 1 - empty would cancel.
        edges = plan.corner_edges
        up = Closure.of(g.head[edges.rule], edges.child)
        tokens = jnp.where(np.arange(g.size) < g.rules.vocab_size, 0.0, -jnp.inf)[:, None]
        paths = up.weights(corner_weights(plan, tables.rules, tables.empty))[:, None]
        writes = up.apply(paths, tokens.astype(paths.dtype))[:, 0].at[g.rules.empty].set(0.0)
        weights += writes[first] + writes[second]
    return weights


def empty_stack(room: int) -> Stack:
    return Stack(jnp.zeros(room + 1, jnp.int32), jnp.zeros((), jnp.int32))


def draw(
    plan: ChartPlan,
    key: PRNGKeyArray,
    weights: Float[Array, "task option"],
    task: Int[Array, ""],
    stack: Stack,
) -> tuple[Int[Array, ""], Stack]:
    """Take a symbol off, and rewrite its first child until that is a token."""
    g, room, most = plan.grammar, len(stack.symbols), np.diff(options(plan)[1]).max()
    table, starts = map(jnp.asarray, options(plan))

    def descend(now: tuple[Array, Stack, Array]) -> tuple[Array, Stack, Array]:
        symbol, stack, depth = now
        going, head = symbol >= g.rules.vocab_size, jnp.maximum(symbol, 0)
        places = take(starts, head) + jnp.arange(most, dtype=jnp.int32)
        own = take(weights, task, jnp.minimum(places, len(table) - 1))
        own = jnp.where(places < take(starts, head + 1), own, -jnp.inf)
        choice = categorical(random.fold_in(key, depth), own)
        _, first, second, _ = table[places[0] + jnp.maximum(choice, 0)]
        symbols = stack.symbols.at[stack.height % room].set(second)  # It is above the top as yet.
        height = stack.height + (going & (second != g.rules.empty)).astype(jnp.int32)
        first = jnp.where(choice < 0, PAD, first)
        return jnp.where(going, first, symbol), Stack(symbols, height), depth + 1

    def unfinished(now: tuple[Array, Stack, Array]) -> Array:
        # One flag for a whole batch, or `vmap` would copy every stack at each turn.
        return unvmap_any(now[0] >= g.rules.vocab_size) & (now[2] < _MOST_DESCENTS)

    symbol = jnp.where(stack.height > 0, stack.symbols[(stack.height - 1) % room], g.top)
    stack = stack._replace(height=jnp.maximum(stack.height - 1, 0))
    token, stack, _ = lax.while_loop(unfinished, descend, (symbol, stack, jnp.int32(0)))
    return jnp.where(token < g.rules.vocab_size, token, PAD), stack
