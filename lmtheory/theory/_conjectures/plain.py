"""Trying one case at a time in plain Python."""

import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from .._trial import ROUNDING, ratio
from .choices import Kind, Random
from .code import Recipes
from .draw import Draw

NOISE = 1e-12
"""A difference this small may be float64's rounding."""


class Choice(NamedTuple):
    kind: Kind
    value: np.ndarray


class Tried(NamedTuple):
    """One case, and the tightest of its inequalities."""

    choices: list[Choice]
    case: Any
    recipes: Recipes
    left: float = math.nan
    right: float = math.nan
    error: Exception | None = None

    @property
    def values(self) -> list[np.ndarray]:
        return [choice.value for choice in self.choices]

    @property
    def counts(self) -> bool:
        """Whether it is defined, and meets the hypotheses."""
        return not math.isnan(self.left) and self.right < math.inf

    @property
    def violated(self) -> bool:
        return _exceeds(self.left, self.right)

    @property
    def tightness(self) -> tuple[bool, bool, float, float]:
        return _tightness((self.left, self.right))

    @property
    def cost(self) -> tuple[int, float]:
        """Fewer numbers come first, and then plainer ones."""
        size = sum(value.size for value in self.values)
        return size, math.fsum(kind.cost(value) for kind, value in self.choices)


class Conjecture(NamedTuple):
    generate: Callable[[Draw], Any]
    inequality: Callable[[Any], Any]
    noise: Random

    def attempt(self, values: Sequence[np.ndarray | None] = (), *, plain: bool = False) -> Tried:
        """The case with these values, as far as they fit. The others are `fresh` or `plain`."""
        choices, recipes, case = [], Recipes(), None

        def choose(kind: Kind) -> np.ndarray:
            old = values[len(choices)] if len(choices) < len(values) else None
            fitted = None if old is None else kind.fit(old)
            value = (kind.plain if plain else kind.fresh)(self.noise) if fitted is None else fitted
            choices.append(Choice(kind, np.asarray(value)))
            return choices[-1].value

        try:
            case = self.generate(Draw(choose, recipes))
            pair = self.inequality(case)
        except (ValueError, ArithmeticError) as error:  # Such as an impossible prompt, or 1 / 0.
            return Tried(choices, case, recipes, error=error)
        except Exception as error:
            if case is not None:
                error.add_note(f"The case was:\n\n{recipes.code(case, [x for _, x in choices])}")
            raise
        left, right = (side.tolist() for side in as_sides(pair, np))
        return Tried(choices, case, recipes, *max(zip(left, right, strict=True), key=_tightness))

    def cases(self, cases: int, steps: int) -> Iterator[Tried]:
        """Random cases, and then the tightest so far with one of its choices drawn again."""
        best = None
        for index in range(cases + steps):
            values: list[np.ndarray | None] = []
            if index >= cases and best is not None and best.choices:
                values += best.values
                values[self.noise.rng.integers(len(values))] = None
            tried = self.attempt(values)
            if best is None or tried.tightness > best.tightness:
                best = tried
            yield tried


def as_sides(pair: Any, xp: Any) -> tuple[Any, Any]:
    """What an inequality returned, as two flat arrays of one length."""
    if not isinstance(pair, tuple | list) or len(pair) != 2:
        raise TypeError(
            "The inequality must return the pair (left, right), and not a comparison of them. It "
            f"returned a {type(pair).__name__}."
        )
    if any(side is None for side in pair):
        raise TypeError("A side of the inequality is None. Where a hypothesis fails, return inf.")
    left, right = xp.broadcast_arrays(*(xp.asarray(side, xp.float64) for side in pair))
    if not left.size:
        raise ValueError("The sides of the inequality are empty, so there is nothing to try.")
    return left.ravel(), right.ravel()


def _exceeds(left: float, right: float) -> bool:
    if math.isinf(left) or math.isinf(right):
        return left > right
    return left - right > NOISE + ROUNDING * max(abs(left), abs(right))


def _tightness(sides: tuple[float, float]) -> tuple[bool, bool, float, float]:
    """A violation comes first, and what was not tried comes last."""
    left, right = sides
    if math.isnan(left) or not right < math.inf:
        return False, False, float(right != math.inf), 0.0  # NaN is kept, so that it is counted.
    gap = 0.0 if left == right else left - right
    if _exceeds(left, right):
        return True, True, ratio(left, right), gap
    # Sides that are both lost in rounding would otherwise be the tightest of all.
    return False, True, min(ratio(left, right), 1.0) * (max(abs(left), abs(right)) > NOISE), gap
