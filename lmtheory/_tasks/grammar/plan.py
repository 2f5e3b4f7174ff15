"""Which spans a chart holds and which products fill it. All of this is found on the host."""

import functools
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from ..._numerics.sparse import Closure, Ids, Pattern
from .binary import Binary, Rules, rewritings

_TIER_SHARE, _TIER_TERMS = 0.06, 2**19
"""A tier takes half a second to compile. It must spare this share of a text's terms, and more."""
_TOKENS = 2**12
"""About how many a call reads."""


class Splits(NamedTuple):
    """The terms of sums over the place where two children meet."""

    pair: Ids
    left: Ids
    right: Ids
    width: Ids
    """That of the child which has fewer widths. The other one takes the rest of the span."""
    of_right: np.ndarray


class Tier(NamedTuple):
    """A run of widths that one loop fills, with only the symbols and splits that they can have."""

    first: int
    last: int
    symbols: Ids
    splits: Splits
    rules: Pattern
    """From the pairs to the symbols."""
    unary: Closure


class Links(NamedTuple):
    """A relation between a head and one child, which may need the other child to be empty."""

    rule: Ids
    child: Ids
    other: Ids


@dataclass(frozen=True, eq=False)
class ChartPlan:
    """For texts of at most `room` tokens. A *slot* of the chart is a symbol with a width."""

    grammar: Binary
    room: int

    @functools.cached_property
    def widths(self) -> Ids:
        """How many slots each symbol has, for the widths from `grammar.least` up."""
        g = self.grammar
        return np.maximum(np.minimum(g.most, self.room) - g.least + 1, 0) * g.charted

    @functools.cached_property
    def least(self) -> Ids:
        return np.minimum(self.grammar.least, self.room + 1).astype(np.int32)

    @functools.cached_property
    def most(self) -> Ids:
        return (self.least + self.widths - 1).astype(np.int32)

    @functools.cached_property
    def offsets(self) -> Ids:
        """A symbol's slot less its width. Slot 0 stays empty, and stands for all that cannot be."""
        return (1 + np.cumsum(self.widths) - self.widths - self.least).astype(np.int32)

    @property
    def slots(self) -> int:
        return 1 + int(self.widths.sum())

    @property
    def reach(self) -> int:
        """The widest span, and so how far back a parser looks."""
        return int(self.most[self.widths > 0].max(initial=1))

    @functools.cached_property
    def unary_edges(self) -> Links:
        """A head has the span of one child if the other is empty."""
        g = self.grammar
        return self._edges(g.charted[g.head] & g.nullable[g.right], g.charted[g.head], g.right)

    @functools.cached_property
    def corner_edges(self) -> Links:
        """A head starts as its left child does, or as its right one if the left is empty."""
        g, every = self.grammar, np.ones(len(self.grammar.head), bool)
        return self._edges(every, every, np.full_like(g.right, g.rules.empty))

    @functools.cached_property
    def unary(self) -> Closure:
        return Closure.of(self.grammar.head[self.unary_edges.rule], self.unary_edges.child)

    @functools.cached_property
    def corners(self) -> Closure:
        return Closure.of(self.corner_edges.child, self.grammar.head[self.corner_edges.rule])

    @functools.cached_property
    def waiting(self) -> tuple[Ids, Pattern, Pattern]:
        """The heads that can wait for a right child, and how a new column moves them on to it.

        The first matrix takes slots to pairs of a head and a left child. Its weights are what was
        predicted of the heads, `[width, head]`. The second takes those pairs to the right children.
        """
        rule, pairs, pair = self._waiting
        heads, head = np.unique(pairs[0], return_inverse=True)
        each, width = _ranges(self.least[pairs[1]], self.most[pairs[1]])
        slot, then = self.offsets[pairs[1, each]] + width, (width - 1) * len(heads) + head[each]
        return heads, Pattern(each, slot, then), Pattern(self.grammar.right[rule], pair, rule)

    @functools.cached_property
    def tiers(self) -> tuple[Tier, ...]:
        """The cheapest way to cut the widths from 2 up, among cuts that grow by a fifth."""
        cuts = np.unique(np.ceil(np.geomspace(1, self.reach, 1 + 4 * self.reach.bit_length())))
        cuts = np.minimum(cuts, self.reach).astype(int).tolist()

        def cost(after: int, last: int) -> float:
            rules, _, low, high, _ = self._live(after + 1, last)
            terms = np.maximum(high - low + 1, 0).sum() + 4 * len(rules)
            return float(terms) * (last - after) * (self.room - after)

        extra = _TIER_TERMS + _TIER_SHARE * sum(map(cost, cuts, cuts[1:]))
        # For each cut, the least cost of the widths up to it, and the cuts that give that cost.
        best = {1: (0.0, [1])}
        for last in cuts[1:]:
            options = [(x + cost(at, last) + extra, [*y, last]) for at, (x, y) in best.items()]
            best[last] = min(options)
        cuts = best[self.reach][1]
        return tuple(self._tier(a + 1, b) for a, b in zip([0, *cuts], cuts, strict=False))

    @functools.cached_property
    def cost(self) -> int:
        """About how many terms are summed for each token."""
        rules, pairs, *_ = self._live(2, self.reach)
        left, right = self.widths[pairs].astype(float)
        inside = np.minimum(left * right, 0.3 * self.room**2).sum()
        inside += 4.0 * self.widths[self.grammar.head[rules]].sum()
        # These terms are read a token at a time, which is slower.
        ahead = self.widths[self._waiting[1][1]].sum() + 8 * len(self.grammar.head)
        return int(inside + 2 * ahead)

    @functools.cached_property
    def closing(self) -> int:
        """About how many terms each call sums, once, to close the left corners."""
        heads, children = self.grammar.head[self.corner_edges.rule], self.corner_edges.child
        inner = np.isin(heads, children) & np.isin(children, heads)
        ends = heads[inner], children[inner]
        return 2 * len(np.union1d(*ends)) ** 2 * (1 + len(np.intersect1d(*ends)))

    def held(self, length: int) -> int:
        """About the most numbers that a parser holds for one text."""
        _, _, low, high, _ = self._live(2, self.reach)
        return 2 * (self.slots + int(np.maximum(high - low + 1, 0).sum())) * length

    def _edges(self, by_left: np.ndarray, by_right: np.ndarray, beside_left: Ids) -> Links:
        g = self.grammar
        i = np.flatnonzero(by_left & g.writes[g.left])
        j = np.flatnonzero(by_right & g.writes[g.right] & g.nullable[g.left])
        columns = (i, j), (g.left[i], g.right[j]), (beside_left[i], g.left[j])
        return Links(*map(np.concatenate, columns))

    @functools.cached_property
    def _waiting(self) -> tuple[Ids, np.ndarray, Ids]:
        g = self.grammar
        rule = np.flatnonzero((self.widths[g.left] > 0) & g.writes[g.right])
        return rule, *self._pairs(g.head[rule], g.left[rule])

    def _pairs(self, one: Ids, other: Ids) -> tuple[np.ndarray, Ids]:
        """The distinct pairs `[2, pair]`, and which of them each is."""
        codes, each = np.unique(one.astype(int) * self.grammar.size + other, return_inverse=True)
        return np.stack(np.divmod(codes, self.grammar.size)), each

    def _live(self, first: int, last: int) -> tuple[Ids, np.ndarray, Ids, Ids, Ids]:
        """The rules that give such widths, their pairs, and the range of each pair's splits."""
        g, least, most, has = self.grammar, self.least, self.most, self.widths > 0
        fits = (least[g.left] + least[g.right] <= last) & (most[g.left] + most[g.right] >= first)
        rules = np.flatnonzero(fits & has[g.head] & has[g.left] & has[g.right])
        pairs, pair = self._pairs(g.left[rules], g.right[rules])
        few, many = np.where(self.widths[pairs[1]] <= self.widths[pairs[0]], pairs[::-1], pairs)
        low = np.maximum(least[few], first - most[many])
        return rules, pairs, low, np.minimum(most[few], last - least[many]), pair

    def _tier(self, first: int, last: int) -> Tier:
        symbols = np.flatnonzero((self.widths > 0) & (self.least <= last) & (self.most >= first))
        rules, pairs, low, high, pair = self._live(first, last)
        each, width = _ranges(low, high)
        left, right = pairs[:, each]
        splits = Splits(each, left, right, width, self.widths[right] <= self.widths[left])
        heads = np.searchsorted(symbols, self.grammar.head[rules])
        unary = self.unary.among(symbols)
        return Tier(first, last, symbols, splits, Pattern(heads, pair, rules), unary)


@functools.lru_cache(64)
def planned(rules: Rules, room: int, *, opened: bool = True) -> ChartPlan:
    """The cheapest plan, or the one in which every symbol has all its spans."""
    options = rewritings(rules)[: None if opened else 1]
    plans = (ChartPlan(grammar, room) for grammar in options)
    return min(plans, key=lambda plan: plan.cost * _TOKENS + plan.closing)


def _ranges(low: Ids, high: Ids) -> tuple[Ids, Ids]:
    """Every number from each `low` to its `high`, after the index of that range."""
    sizes = np.maximum(high - low + 1, 0)
    each = np.repeat(np.arange(len(sizes)), sizes)
    return each, (np.arange(len(each)) + (low + sizes - np.cumsum(sizes))[each]).astype(np.int32)
