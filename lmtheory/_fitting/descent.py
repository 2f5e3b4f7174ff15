"""Lowering a loss from one start: by EM where its gradient is counts, and otherwise by L-BFGS."""

import math
from collections.abc import Callable
from typing import Any, Literal, NamedTuple, final

import numpy as np

from .._numerics.logspace import float_dtype
from .objective import Objective
from .parameters import Vector

_WINDOW = 10
"""The steps of L-BFGS whose gain is added up. One alone may gain little and the next much."""
_PLAIN_STEPS = 100
"""EM leaps only after these, when it has as a rule settled on the maximum that it will climb."""
_FIRST_REACH = 2.0
_FLOORS = np.log(10) * np.arange(-2, -21, -2)
_STEEP = 1e-3
_LOWEST = -40.0
"""Where L-BFGS takes up the log of an entry that EM has left at 0."""


class FitRules(NamedTuple):
    pseudo_count: float
    tolerance: float
    max_steps: int


@final
class Descent:
    """One run, which is made when this is built.

    Attributes:
        vector: The best point.
        losses: The loss at the start and after each step.
        penalised: The same with the cost of the pseudo-counts. This is what never rises.
        is_stuck: Whether no step gains although the loss has a slope, as at a kink.
    """

    def __init__(
        self,
        objective: Objective,
        start: Vector,
        rules: FitRules,
        watch: Callable[[Vector, float], None],
    ) -> None:
        self._objective, self._own, self._watch = objective, objective.parameters, watch
        # Pseudo-counts are a penalty of -count * log p on each entry, here for each token as the
        # loss is.
        self._prior = rules.pseudo_count / objective.size * self._own.tied
        self._tolerance, self._max_steps = rules.tolerance, rules.max_steps
        self._eps = float(np.finfo(float_dtype()).eps)
        self.vector, self.converged, self.is_stuck = start, False, False
        self.losses: list[float] = []
        self.penalised: list[float] = []
        self.method: Literal["em", "gradient"] = "em"
        loss, penalised, slopes = self._at(start)
        self._accept(start, loss, penalised)
        by_counts = objective.counts
        while math.isfinite(penalised) and self._goes_on:
            if not (by_counts := by_counts and self._by_counts(slopes)):
                self.method = "gradient"
                self._by_gradient()
            if self.converged and len(self.losses) <= rules.max_steps:
                slopes = self._revive()

    def _at(self, vector: Vector) -> tuple[float, float, Vector]:
        loss, slopes = self._objective.with_gradient(vector)
        cost = -float(self._prior @ np.where(self._prior > 0, vector, 0.0))
        return loss, loss + cost, slopes - self._prior

    def _accept(self, vector: Vector, loss: float, penalised: float) -> None:
        self.vector = vector
        self.losses.append(loss)
        self.penalised.append(penalised)
        self._watch(vector, loss)

    @property
    def _goes_on(self) -> bool:
        return not (self.converged or self.is_stuck) and len(self.losses) <= self._max_steps

    @property
    def _rounding(self) -> float:
        return 16 * self._eps * max(abs(self.penalised[-1]), 1.0)

    def _revive(self) -> Vector:
        """Lift the tiny entries that are growing, and go on if that gains. It gives the slopes.

        Both methods move an entry by factors. So one of 1e-20 that should be 0.01 gains nothing
        for many steps, which looks like the end.
        """
        own, slopes = self._own, self._at(self.vector)[2]
        # An entry grows if its share of the row's counts is above its probability.
        growing = own.tied & (slopes < own.probs(self.vector) * own.totals(slopes))
        for floor in _FLOORS:
            if not (lifted := growing & (self.vector < floor - 2)).any():
                break
            vector = own.normalised(np.where(lifted, floor, self.vector))
            loss, penalised, after = self._at(vector)
            if penalised < self.penalised[-1] - self._tolerance - self._rounding:
                self._accept(vector, loss, penalised)
                self.converged = False
                return after
        return slopes

    def _by_counts(self, slopes: Vector) -> bool:
        """EM, and whether it served.

        Where a likelihood is a sum of products of the entries, its log's gradient in their logs is
        their expected counts, and a step cannot lower it. Elsewhere a count comes out negative,
        such as where a family divides by a sum of its entries.
        """
        path, reach, first = [], _FIRST_REACH, len(self.losses) - 1
        while self._goes_on:
            # A count is minus a slope, so a slope above rounding shows that these are no counts.
            if not self._own.tied.all() or not (slopes <= 2**10 * self._eps).all():
                return False
            counts = np.maximum(-slopes, 0.0)
            totals = self._own.totals(counts)
            with np.errstate(divide="ignore", invalid="ignore"):  # A row that no text uses stays.
                vector = np.where(totals > 0, np.log(counts / totals), self.vector)
            loss, penalised, slopes = self._at(vector)
            if not penalised <= self.penalised[-1] + self._rounding:  # Also if it is NaN.
                return False
            if penalised <= self.penalised[-1]:
                self._accept(vector, loss, penalised)
            self.converged = self.vector is not vector or self._has_little_to_gain(first)
            path = [*path, vector] if len(self.losses) > _PLAIN_STEPS else []
            if len(path) == 3 and self._goes_on:
                vector, length = self._leap(path, reach)
                loss, penalised, after = self._at(vector)
                if penalised < self.penalised[-1]:
                    self._accept(vector, loss, penalised)
                    slopes, reach = after, max(reach, 2 * length)
                else:
                    reach = max(length / 4, _FIRST_REACH)
                path = []
        return True

    def _leap(self, path: list[Vector], reach: float) -> tuple[Vector, float]:
        """Where three points of EM are heading, by SQUAREM (Varadhan and Roland, 2008)."""
        first, second, third = (np.where(path[2] > -np.inf, x, 0.0) for x in path)
        step, bend = second - first, third - 2 * second + first
        # Unused entries fall for ever, and would decide the length if all counted alike.
        probs = self._own.probs(path[2])
        moved, bent = math.sqrt(probs @ step**2), math.sqrt(probs @ bend**2)
        length = moved / bent if moved < reach * bent else reach
        change = (first + 2 * length * step + length**2 * bend - third).clip(-2, 2)
        return self._own.normalised(path[2] + change), length

    def _has_little_to_gain(self, first: int) -> bool:
        """EM's gains shrink by a steady factor near a maximum, so their sum can be foreseen.

        The last gain alone would stop a slow run far too early, and any run on a plateau.
        """
        gains = -np.diff(self.penalised[max(first, len(self.losses) - 4) :])
        if gains[-1] <= self._rounding:
            return True
        if len(self.losses) > _PLAIN_STEPS:  # Leaps have no steady factor.
            return self.penalised[-1 - 3 * _WINDOW] - self.penalised[-1] < self._tolerance
        # Of two factors the larger is taken, as the first steps shrink faster than later ones.
        factor = max(gains[1:] / gains[:-1]) if len(gains) == 3 else 1.0
        # The gains from the last one on are a geometric series, with the sum gain / (1 - factor).
        return gains[-1] < (1 - factor) * self._tolerance

    def _by_gradient(self) -> None:
        from scipy import optimize

        own, first, last = self._own, len(self.losses), []

        def function(logits: Vector) -> tuple[float, Vector]:
            loss, penalised, slopes = self._at(vector := own.normalised(logits))
            last[:] = vector, loss, penalised
            if not np.isfinite([penalised, slopes.sum()]).all():  # The line search will step back.
                return self.penalised[-1] + 1, np.zeros_like(slopes)
            # The chain rule through each row's softmax.
            return penalised, slopes - own.probs(vector) * own.totals(slopes)

        def after_step(_: Any) -> None:
            if last[2] < self.penalised[-1]:
                self._accept(*last)
            recent = self.penalised[max(first - 1, len(self.losses) - 1 - _WINDOW) :]
            self.converged = len(recent) > _WINDOW and recent[0] - recent[-1] < self._tolerance
            if not self._goes_on:
                raise StopIteration

        # A line search fails where rounding hides every gain. It also fails after a poor guess at
        # the curvature, so the search begins afresh for as long as that gains anything.
        while self._goes_on:
            before = self.penalised[-1]
            start = np.where(self.vector == -np.inf, _LOWEST, self.vector)
            # SciPy's own stopping rules are all but off, as `after_step` decides.
            options = {"ftol": self._eps, "gtol": 0, "maxcor": 20, "maxiter": 1e9, "maxfun": 1e9}
            optimize.minimize(
                function, start, jac=True, method="L-BFGS-B", callback=after_step, options=options
            )
            if self._goes_on and before - self.penalised[-1] <= self._rounding:
                slope = np.abs(function(start)[1]).max()
                self.is_stuck = slope > max(_STEEP, 30 * math.sqrt(self._rounding))
                self.converged = not self.is_stuck
