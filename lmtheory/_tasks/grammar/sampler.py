"""Drawing a sentence from left to right, with a stack of the symbols that are still to come."""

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


def options(plan: ChartPlan) -> Int[np.ndarray, "symbol option 4"]:
    """Each rule with the children that write: the rule, the first, the second and the empty one."""
    g, none = plan.grammar, plan.grammar.rules.empty
    found: list[list[tuple[int, int, int, int]]] = [[] for _ in range(g.size)]
    writes, nullable = g.writes | (np.arange(g.size) == none), g.nullable
    for rule, (head, left, right) in enumerate(zip(g.head, g.left, g.right, strict=True)):
        ways = {(left, right, none), (left, none, right), (right, none, left)}
        for first, second, silent in sorted(ways):
            if first != none and writes[first] and writes[second] and nullable[silent]:
                # Either of two equal children may be the empty one.
                found[head] += [(rule, first, second, silent)] * (1 + (first == silent))
    table = np.full((g.size, max(map(len, found)), 4), -1, np.int32)
    for row, own in zip(table, found, strict=True):
        row[: len(own)] = np.reshape(own, (-1, 4))
    return table


def option_weights(
    plan: ChartPlan, log_probs: Float[Array, "symbol rule"]
) -> Float[Array, "head option"]:
    """How a symbol is rewritten, given that it writes something."""
    g, tables = plan.grammar, tables_of(plan, log_probs)
    rule, first, second, silent = np.moveaxis(options(plan), -1, 0)
    weights = tables.rules[rule] + tables.empty[silent]
    if g.nullable.sum() > 1:
        # The chance to write something is that of having a first token. 1 - empty would cancel.
        edges = plan.corner_edges
        up = Closure.of(g.head[edges.rule], edges.child)
        tokens = jnp.where(np.arange(g.size) < g.rules.vocab_size, 0.0, -jnp.inf)[:, None]
        paths = up.weights(corner_weights(plan, tables.rules, tables.empty))[:, None]
        writes = up.apply(paths, tokens.astype(paths.dtype))[:, 0].at[g.rules.empty].set(0.0)
        weights += writes[first] + writes[second]
    return jnp.where(rule >= 0, weights, -jnp.inf)


def empty_stack(room: int) -> Stack:
    return Stack(jnp.zeros(room + 1, jnp.int32), jnp.zeros((), jnp.int32))


def draw(
    plan: ChartPlan,
    key: PRNGKeyArray,
    weights: Float[Array, "task head option"],
    task: Int[Array, ""],
    stack: Stack,
) -> tuple[Int[Array, ""], Stack]:
    """Take a symbol off, and rewrite its first child until that is a token."""
    g, table, room = plan.grammar, jnp.asarray(options(plan)), len(stack.symbols)

    def descend(now: tuple[Array, Stack, Array]) -> tuple[Array, Stack, Array]:
        symbol, stack, depth = now
        going, head = symbol >= g.rules.vocab_size, jnp.maximum(symbol, 0)
        choice = categorical(random.fold_in(key, depth), take(weights, task, head))
        _, first, second, _ = take(table, head, jnp.maximum(choice, 0))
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
