"""What a parser needs of one grammar's probabilities, before it has read anything."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from equinox.internal import unvmap_all
from jax import lax
from jaxtyping import Array, Float

from ..._numerics.logspace import float_dtype, logaddexp
from ..._numerics.sparse import BEST, LOGS, Closure, Semiring, picked
from .binary import Binary
from .plan import ChartPlan

_MOST_ITERATIONS = 64
"""Each gains a bit at worst, and they usually double the bits."""


class Tables(NamedTuple):
    """Logs. In a family their first axis lists tasks, and in a parser their last lists lanes."""

    rules: Array
    empty: Array
    """The probability that each symbol writes nothing."""
    unary: Array
    corners: Array


def tables_of(
    plan: ChartPlan, log_probs: Float[Array, "symbol rule"], ring: Semiring = LOGS
) -> Tables:
    # The appended log 1 is the probability of the rules that binarising added.
    rules = picked(jnp.append(log_probs.ravel(), 0.0), plan.grammar.origin).astype(float_dtype())
    empty, edges = _empty(plan.grammar, rules, ring), plan.unary_edges
    unary = plan.unary.weights(picked(rules, edges.rule) + picked(empty, edges.other), ring)
    return Tables(rules, empty, unary, plan.corners.weights(corner_weights(plan, rules, empty)))


def corner_weights(
    plan: ChartPlan, rules: Float[Array, " rule"], empty: Float[Array, " symbol"]
) -> Float[Array, " edge"]:
    return picked(rules, plan.corner_edges.rule) + picked(empty, plan.corner_edges.other)


def _empty(g: Binary, rules: Float[Array, " rule"], ring: Semiring) -> Float[Array, " symbol"]:
    """The least solution of a quadratic system, by Newton's method.

    After a step d, what is left of such a system is its quadratic part at d. So nothing is ever
    subtracted, and the method works on logs, and with maxima too.
    """
    nothing = jnp.full(g.size, -jnp.inf, rules.dtype)
    start, used = nothing.at[g.rules.empty].set(0.0), g.nullable[g.left] & g.nullable[g.right]
    if not used.any():
        return start
    head, left, right, weights = g.head[used], g.left[used], g.right[used], rules[used]
    slope = Closure.of(np.tile(head, 2), np.concatenate([left, right]))

    def improve(value: Array, rest: Array, _: Array) -> tuple[Array, Array, Array]:
        edges = jnp.concatenate([weights + value[right], weights + value[left]])
        step = slope.apply(slope.weights(edges, ring)[:, None], rest[:, None], ring)[:, 0]
        rest = ring.sums(weights + step[left] + step[right], head, g.size)
        if ring is BEST:
            return jnp.maximum(value, step), rest, jnp.all(step <= value)
        done = jnp.all(step <= value + jnp.log(jnp.finfo(value.dtype).eps))
        new = logaddexp(value, step)
        return jnp.where(new > 0, 0.0, new), rest, done

    # Not a `while_loop`, through which no gradient passes.
    def iterate(now: tuple, _: None) -> tuple[tuple, None]:
        return lax.cond(unvmap_all(now[2]), lambda *x: x, improve, *now), None

    first = nothing, start, jnp.zeros((), bool)
    return lax.scan(jax.checkpoint(iterate), first, length=_MOST_ITERATIONS)[0][0]
