"""Refusing a grammar whose derivations may never end."""

from collections.abc import Callable

import numpy as np
from jaxtyping import Float
from scipy.sparse import csgraph

from .binary import Rules

_SHOWN = 3


def require_finite(
    rules: Rules, probs: Float[np.ndarray, "symbol rule"], name: Callable[[int], str], whose: str
) -> None:
    """`name` spells a token or a symbol. A branching process dies out if its mean is at most 1."""
    first, size = rules.vocab_size, len(rules.bodies)
    used = [
        (head, p, [x - first for x in body if x >= first])
        for head, bodies in enumerate(rules.bodies)
        for p, body in zip(probs[head], bodies, strict=False)
        if p > 0
    ]

    def at(mass: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The chance that each symbol ends if its children do with these, and the derivative."""
        value, slope = np.zeros(size), np.zeros((size, size))
        for head, p, children in used:
            value[head] += p * mass[children].prod()
            for i, child in enumerate(children):
                slope[head, child] += p * np.delete(mass[children], i).prod()
        return value, slope

    means, ends, old = at(np.ones(size))[1], set(), None
    graph = (means > 0).astype(float)
    reached = np.sort(csgraph.breadth_first_order(graph, 0, return_predecessors=False))
    # A symbol can end if all the children of one of its rules can.
    while ends != old:
        old, ends = ends, {head for head, _, children in used if ends.issuperset(children)}
    if stuck := [x for x in reached[::-1] if x not in ends]:
        raise ValueError(
            f"In {whose}, {name(first + stuck[0])} never ends: each of its rules leads to a symbol "
            "that goes on for ever. Give it a rule with only terminals, or an empty one."
        )
    part = csgraph.connected_components(graph, connection="strong")[1]
    cycles = (np.ix_(part == x, part == x) for x in set(part[reached]))
    # The spectral radius of the mean numbers of children, in each group of symbols that write one
    # another. Exactly 1 still ends, so rounding is allowed for.
    if max(abs(np.linalg.eigvals(means[x])).max() for x in cycles) <= 1 + 1e-6:
        return
    mass = np.zeros(size)
    for _ in range(60):  # Newton's method, from below.
        value, slope = at(mass)
        system = (np.eye(size) - slope)[np.ix_(reached, reached)]
        mass[reached] += np.linalg.lstsq(system, (value - mass)[reached], rcond=None)[0]
    # Each rule, given that the derivation ends. That divides every sentence's probability by the
    # same number, and so keeps their odds.
    mass, lines = np.append(np.ones(first), mass), []
    for head in (first + x for x in reached if mass[first + x] < 1 - 1e-9):
        each = [
            " ".join([*map(name, body), f"[{p * mass[list(body)].prod() / mass[head]:.6g}]"])
            for p, body in zip(probs[head - first], rules.bodies[head - first], strict=False)
            if p > 0
        ]
        lines.append(f"{name(head)} -> {' | '.join(each)}")
    more = [f"and so on, for {len(lines) - _SHOWN} more symbols"] * (len(lines) > _SHOWN)
    raise ValueError(
        f"In {whose}, a derivation ends only with probability {mass[first]:.6g}, and the rest is "
        "lost to endless ones. Give the recursive rules less weight. These weights keep the odds "
        "between all sentences:\n  " + "\n  ".join(lines[:_SHOWN] + more)
    )
