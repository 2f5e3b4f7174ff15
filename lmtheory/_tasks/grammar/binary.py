"""A grammar rewritten, on the host, so that every rule has two children.

Symbols are numbered: the tokens, then the named symbols, then `empty`, which writes nothing and
fills up short bodies, and then the symbols that are added here.
"""

import functools
from collections.abc import Hashable, Iterator
from dataclasses import dataclass
from typing import NamedTuple, TypeAlias

import numpy as np
from jaxtyping import Bool
from scipy import sparse
from scipy.sparse import csgraph

from ..._numerics.sparse import Ids

Bodies: TypeAlias = tuple[tuple[tuple[int, ...], ...], ...]
"""For each named symbol, the children of each of its rules. The first symbol is the start."""

_MOST_TAILS = 2**11
_NEVER = 2**40


class Rules(NamedTuple):
    bodies: Bodies
    vocab_size: int
    end: int

    @property
    def empty(self) -> int:
        return self.vocab_size + len(self.bodies)

    @property
    def width(self) -> int:
        """The most rules of one symbol."""
        return max(map(len, self.bodies))


@dataclass(frozen=True, eq=False)
class Binary:
    """The rules `head -> left right`. The symbol `top` writes a sentence and the end token."""

    rules: Rules
    size: int
    top: int
    head: Ids
    left: Ids
    right: Ids
    origin: Ids
    """The place of each rule's probability in the flat table. One past its end stands for 1."""

    @functools.cached_property
    def nullable(self) -> Bool[np.ndarray, " symbol"]:
        """The symbols that can write nothing."""
        return self._shortest == 0

    @functools.cached_property
    def least(self) -> Ids:
        """The fewest tokens that each symbol writes when it writes any, or a huge number."""
        least = np.where(np.arange(self.size) < self.rules.vocab_size, 1, _NEVER)
        shortest = self._shortest
        for old in _until_settled(least):
            np.minimum.at(least, self.head, _plus(old[self.left], shortest[self.right]))
            np.minimum.at(least, self.head, _plus(shortest[self.left], old[self.right]))
        return least

    @property
    def writes(self) -> Bool[np.ndarray, " symbol"]:
        return self.least < _NEVER

    @functools.cached_property
    def most(self) -> Ids:
        """At least the most tokens that each symbol writes."""
        most = np.where(np.arange(self.size) < self.rules.vocab_size, 1, 0)
        ends = self._shortest < _NEVER
        usable = ends[self.left] & ends[self.right]
        head, left, right = self.head[usable], self.left[usable], self.right[usable]
        # A symbol that writes itself and something more has no bound.
        part = _cycles(self.size, np.tile(head, 2), np.concatenate([left, right]))
        for child, other in ((left, right), (right, left)):
            most[head[(part[head] == part[child]) & self.writes[other]]] = _NEVER
        for old in _until_settled(most):
            np.maximum.at(most, head, np.minimum(old[left] + old[right], _NEVER))
        return most

    @functools.cached_property
    def charted(self) -> Bool[np.ndarray, " symbol"]:
        """The symbols whose spans are needed: those that something follows, and all below them."""
        found = np.zeros(self.size, bool)
        found[self.left[self.writes[self.right]]] = True
        for old in _until_settled(found):
            found[self.left[old[self.head]]] = found[self.right[old[self.head]]] = True
        return found & self.writes

    @functools.cached_property
    def _shortest(self) -> Ids:
        shortest = np.where(np.arange(self.size) < self.rules.vocab_size, 1, _NEVER)
        shortest[self.rules.empty] = 0
        for old in _until_settled(shortest):
            np.minimum.at(shortest, self.head, _plus(old[self.left], old[self.right]))
        return shortest


def _until_settled(values: np.ndarray) -> Iterator[np.ndarray]:
    """Copies of an array that the caller changes in place, until a pass leaves it as it was."""
    old = None
    while old is None or not np.array_equal(values, old):
        yield (old := values.copy())


def _plus(one: Ids, other: Ids) -> Ids:
    """A length that is only huge must not pass for one that never comes."""
    return np.minimum(one + other, _NEVER - (np.maximum(one, other) < _NEVER))


@functools.lru_cache(64)
def binarised(rules: Rules, opened: frozenset[int] = frozenset()) -> Binary | None:
    """The same language, or None if opening these symbols takes too many new ones.

    A *tail* stands for a symbol and all that follows it, up to the end token. The tail of an opened
    symbol has that symbol's rules written into it. A tail is only ever a last child, so the chart
    holds none of its spans. That spares the widest spans, which cost the most.
    """
    ids: dict[Hashable, int] = {}
    found: list[tuple[int, int, int, int]] = []
    named: set[int] = set()
    tails: list[tuple[int, int, int]] = []
    first, empty, width = rules.vocab_size, rules.empty, rules.width
    one = len(rules.bodies) * width

    def tail(body: tuple[int, ...], rest: int) -> int:
        for symbol in reversed(body):
            if (key := ("tail", symbol, rest)) not in ids:
                ids[key] = empty + 1 + len(ids)
                tails.append((ids[key], symbol, rest))
            rest = ids[key]
        return rest

    def suffix(body: tuple[int, ...]) -> int:
        rest = body[-1] if body else empty
        for symbol in reversed(body[:-1]):
            if (symbol, rest) not in ids:
                ids[symbol, rest] = empty + 1 + len(ids)
                found.append((ids[symbol, rest], symbol, rest, one))
            rest = ids[symbol, rest]
        return rest

    def own(symbol: int) -> Iterator[tuple[int, tuple[int, ...]]]:
        return enumerate(rules.bodies[symbol - first], (symbol - first) * width)

    top, waiting = tail((first,), rules.end), []
    for head, symbol, rest in tails:  # The list grows as it is read.
        if len(tails) > _MOST_TAILS:
            return None
        if symbol in opened:
            found += [(head, tail(body, rest), empty, origin) for origin, body in own(symbol)]
        else:
            found.append((head, symbol, rest, one))
            waiting.append(symbol)
    for symbol in waiting:
        if symbol >= first and symbol not in named:
            named.add(symbol)
            for origin, body in own(symbol):
                found.append((symbol, body[0] if body else empty, suffix(body[1:]), origin))
                waiting += body
    return Binary(rules, empty + 1 + len(ids), top, *np.array(found, np.int32).T)


@functools.lru_cache(16)
def rewritings(rules: Rules) -> tuple[Binary, ...]:
    """The grammar with nothing opened, and then with one more level of symbols each time."""
    first = rules.vocab_size
    head, child, inside = np.array(
        [
            (head, child, place < len(body) - 1)
            for head, bodies in enumerate(rules.bodies, first)
            for body in bodies
            for place, child in enumerate(body)
        ]
        or np.zeros((0, 3)),
        int,
    ).T
    part = _cycles(rules.empty, head, child)
    # Opening a symbol that comes back before the end of its own rule would never stop.
    closed = np.isin(part, part[head[(part[head] == part[child]) & (inside == 1)]])
    closed[:first] = True
    found, opened = [], np.zeros(rules.empty, bool)
    while (grammar := binarised(rules, frozenset(np.flatnonzero(opened).tolist()))) is not None:
        found.append(grammar)
        below = part[child[~opened[head] & (part[head] != part[child])]]
        if not (more := ~opened & ~closed & ~np.isin(part, below)).any():
            break
        opened |= more
    return tuple(found)


def _cycles(size: int, heads: Ids, children: Ids) -> Ids:
    """A label for each symbol, which those share that can write one another."""
    graph = sparse.coo_array((np.ones(len(heads)), (heads, children)), (size, size))
    return csgraph.connected_components(graph, connection="strong")[1]
