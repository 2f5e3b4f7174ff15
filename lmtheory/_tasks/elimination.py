"""Variable elimination in a Bayes net of bits, as a few gathers that are planned on the host.

Unrolled, a net of 100 nodes would be hundreds of operations on arrays of many axes, which compile
slowly. So all the factors lie in one flat buffer, and the sums that do not wait for each other are
made together: one gather, and one addition in log space, for each level of the elimination tree.
"""

import functools
import itertools
from typing import NamedTuple, TypeAlias

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int

from .._numerics.logspace import logaddexp

Parents: TypeAlias = tuple[tuple[int, ...], ...]

MOST_ENTRIES = 2**18


class _Factor(NamedTuple):
    nodes: tuple[int, ...]
    """The last is the lowest bit of an entry's index."""
    level: int
    first: int
    """Where its entries start among those of its level."""


class _Plan(NamedTuple):
    levels: tuple[Int[np.ndarray, "factor value entry"], ...]
    """Where each term of a new entry lies in the buffer. Place 0 holds log 1, to fill up with."""
    totals: Int[np.ndarray, " component"]


def log_total(parents: Parents, log_factors: Float[Array, "node row 2"]) -> Float[Array, ""]:
    """The log of the sum, over all values of the nodes, of the product of their factors."""
    levels, totals = plan(parents)
    buffer = jnp.pad(log_factors.ravel(), (1, 0))
    for places in levels:
        buffer = jnp.append(buffer, logaddexp(*buffer[places].sum(axis=0)))
    return buffer[totals].sum()


@functools.lru_cache(16)
def plan(parents: Parents) -> _Plan:
    """The next node to go leaves the smallest factor, and of several it is the soonest ready."""
    stride = 2 ** (max(map(len, parents)) + 1)
    factors = [_Factor((*own, node), 0, 1 + node * stride) for node, own in enumerate(parents)]
    sizes, sums = [1 + len(parents) * stride], []

    def touching(node: int) -> list[_Factor]:
        return [x for x in factors if node in x.nodes]

    def cost(node: int) -> tuple[int, int, int]:
        own = touching(node)
        return len({x for each in own for x in each.nodes}), max(x.level for x in own), node

    costs = {node: cost(node) for node in range(len(parents))}
    while costs:
        _, level, node = min(costs.values())
        own, level = touching(node), level + 1
        rest = tuple(sorted({x for each in own for x in each.nodes} - {node}))
        if sum(sizes) + 2 ** len(rest) > MOST_ENTRIES:
            raise ValueError(
                f"Exact inference in this net needs more than {MOST_ENTRIES:,} numbers for each "
                "token. Use fewer edges."
            )
        sizes += [0] * (level == len(sizes))
        factors = [*(x for x in factors if x not in own), _Factor(rest, level, sizes[level])]
        sizes[level] += 2 ** len(rest)
        sums.append((level, (node, *rest), own))
        del costs[node]
        costs |= {x: cost(x) for x in rest}

    starts = [0, *itertools.accumulate(sizes)]

    def places(nodes: tuple[int, ...], own: list[_Factor], most: int) -> np.ndarray:
        values = dict(
            zip(nodes, np.indices((2,) * len(nodes)).reshape(len(nodes), 2, -1), strict=True)
        )
        each = [
            starts[x.level]
            + x.first
            + np.ravel_multi_index([values[y] for y in x.nodes], [2] * len(x.nodes))
            for x in own
        ]
        return np.pad(each, ((0, most - len(each)), (0, 0), (0, 0))).astype(np.int32)

    levels = []
    for level in range(1, len(sizes)):
        here = [(nodes, own) for at, nodes, own in sums if at == level]
        most = max(len(own) for _, own in here)
        levels.append(np.concatenate([places(*x, most) for x in here], axis=2))
    return _Plan(tuple(levels), np.array([starts[x.level] + x.first for x in factors], np.int32))
