"""From a case that breaks an inequality to a smaller one, in simpler fractions."""

import contextlib
from collections.abc import Callable, Sequence

import numpy as np

from .choices import Integers
from .plain import Choice, Conjecture, Tried

_REDRAWN = 32
"""How many new cases to try at a smaller size, if the old case cut down to it is no witness."""
_RESTARTS = 128


class _SpentError(Exception):
    """Shrinking has tried as many cases as it may."""


def shrunk(conjecture: Conjecture, first: Tried, most: int) -> list[Tried]:
    """Ever simpler violations, from `first` on, after trying up to `most` cases."""
    shrinker = _Shrinker(conjecture, first, most)
    with contextlib.suppress(_SpentError):
        for _ in range(2):
            # Sizes first, as a smaller case has fewer numbers to round.
            shrinker.each_choice(shrinker.resize)
            shrinker.restart()
            shrinker.each_choice(shrinker.simplify)
    return shrinker.found


class _Shrinker:
    def __init__(self, conjecture: Conjecture, first: Tried, most: int) -> None:
        self.found, self._most, self._seen = [first], most, set()
        self._conjecture = conjecture
        # Draws a case without running the inequality, to learn its cost first.
        self._only_drawn = conjecture._replace(inequality=lambda _: (0.0, 0.0))

    def each_choice(self, step: Callable[[int], bool]) -> None:
        """Take the step on each choice in turn, for as long as it helps there."""
        index = 0
        while index < len(self.found[-1].choices):
            index += not step(index)

    def resize(self, index: int) -> bool:
        """Lower one integer. If it was a size, what follows it may have to be drawn again."""
        best = self.found[-1]
        (kind, value), values = best.choices[index], best.values
        for lower in kind.simpler(value) if _may_be_a_size(best.choices[index]) else ():
            before = [*values[:index], lower]
            if self._improves(before + values[index + 1 :]):
                return True
            cut = self._drawn(before + values[index + 1 :])
            tries = _REDRAWN if cut and cut.cost[0] < best.cost[0] else 0
            if any(self._improves(before, plain=i % 2 == 0) for i in range(tries)):
                return True
        return False

    def restart(self) -> None:
        """Plain cases of the same size. Rounding alone sticks where extreme numbers balance."""
        sizes = [x.value if _may_be_a_size(x) else None for x in self.found[-1].choices]
        for _ in range(_RESTARTS):
            self._improves(sizes)

    def simplify(self, index: int) -> bool:
        (kind, value), values = self.found[-1].choices[index], self.found[-1].values
        cost = kind.cost(value)
        return any(
            self._improves([*values[:index], plainer, *values[index + 1 :]])
            for plainer in kind.simpler(value)
            if kind.cost(plainer) < cost
        )

    def _improves(self, values: Sequence[np.ndarray | None], plain: bool = True) -> bool:
        """The inequality may be slow, so it meets only cases that are simpler and new."""
        drawn = self._drawn(values, plain)
        if drawn is None or not drawn.cost < self.found[-1].cost:
            return False
        key = tuple((value.shape, value.tobytes()) for value in drawn.values)
        if key in self._seen:
            return False
        if len(self._seen) >= self._most:
            raise _SpentError
        self._seen.add(key)
        with contextlib.suppress(Exception):  # A degenerate case must not cost the witness.
            if (tried := self._conjecture.attempt(drawn.values)).violated:
                self.found.append(tried)
                return True
        return False

    def _drawn(self, values: Sequence[np.ndarray | None], plain: bool = True) -> Tried | None:
        with contextlib.suppress(Exception):
            return self._only_drawn.attempt(values, plain=plain)
        return None


def _may_be_a_size(choice: Choice) -> bool:
    return isinstance(choice.kind, Integers) and not choice.kind.sizes
