"""What running a statement on cases finds, and the verdict that follows from it."""

import math
from collections.abc import Mapping, Sequence
from typing import Any, Literal, NamedTuple, TypeAlias

import numpy as np
from jaxtyping import ArrayLike

ROUNDING = 1e-9
"""The relative excess that float64 arithmetic is allowed before it counts as a violation."""

Word: TypeAlias = Literal["holds", "false", "vacuous", "ambiguous", "untested"]


class Mutant(NamedTuple):
    """A wrong form of a statement, which shows whether a trial's cases could have broken it."""

    change: str
    """How it differs from the statement."""
    caught: bool
    """Whether the trial's own cases violate it."""


class Trial(NamedTuple):
    """One inequality `error <= bound`, tried on cases that meet its hypotheses."""

    cases: int
    ratio: float
    """The largest error / bound."""
    violated: bool
    witness: Mapping[str, Any] | None = None
    """The numbers of a case that violates it, or that shows it to be vacuous."""
    vacuous: bool = False
    """Whether it bounds a probability, and by 1 or more in every case."""
    mutants: tuple[Mutant, ...] = ()

    @property
    def outcome(self) -> Literal["holds", "violated", "untested"]:
        """It is "untested" if it has no cases, or no mutant, or a mutant that it did not catch."""
        if self.violated:
            return "violated"
        has_power = self.mutants and all(mutant.caught for mutant in self.mutants)
        return "holds" if self.cases and has_power else "untested"

    @classmethod
    def of(
        cls,
        errors: ArrayLike,
        bounds: ArrayLike,
        mutants: Mapping[str, tuple[Any, Any]] | None = None,
        **numbers: Any,
    ) -> "Trial":
        """From one entry for each case.

        Args:
            errors: The left side in each case.
            bounds: The right side.
            mutants: The two sides of each wrong form, by its change.
            numbers: What describes the cases, along its first axis.

        Returns:
            The trial.
        """
        error, bound = np.broadcast_arrays(*np.atleast_1d(errors, bounds))
        # NaN fails every comparison, so such a case could pass unseen.
        if np.isnan(error).any() or np.isnan(bound).any():
            raise FloatingPointError("A case of a trial gave NaN.")
        wrong = tuple(Mutant(name, cls.of(*x).violated) for name, x in (mutants or {}).items())
        ratios = [ratio(*pair) for pair in zip(error.tolist(), bound.tolist(), strict=True)]
        if max(ratios, default=0.0) <= 1 + ROUNDING:
            return cls(len(ratios), max(ratios, default=0.0), False, mutants=wrong)
        worst = int(np.argmax(ratios))
        columns = numbers | {"error": error, "bound": bound}
        witness = {name: np.asarray(column[worst]).tolist() for name, column in columns.items()}
        return cls(len(ratios), ratios[worst], True, witness, mutants=wrong)

    @classmethod
    def merge(cls, *trials: "Trial") -> "Trial":
        """All their cases together. The witness is the first violation, or else the first."""
        # A mutant is caught if any of the trials caught it.
        ordered, caught = sorted(trials, key=lambda trial: not trial.violated), {}
        for mutant in (mutant for trial in trials for mutant in trial.mutants):
            caught[mutant.change] = caught.get(mutant.change, False) or mutant.caught
        return cls(
            sum(trial.cases for trial in trials),
            max((trial.ratio for trial in trials), default=0.0),
            any(trial.violated for trial in trials),
            next((trial.witness for trial in ordered if trial.witness), None),
            bool(trials) and all(trial.vacuous for trial in trials),
            tuple(Mutant(*pair) for pair in caught.items()),
        )


class Evidence(NamedTuple):
    """All the trials of one statement."""

    printed: Sequence[Trial]
    """One for each way to read the statement as printed."""
    corrected: Trial | None = None
    readings: Sequence[str] = ("as printed",)
    """What each of those takes the statement to say."""

    @classmethod
    def ours(cls, *trials: Trial) -> "Evidence":
        """For a statement of this library's, whose violation is as grave as a correction's."""
        return cls([Trial.merge(*trials)], Trial.merge(*trials), ["as stated"])

    @property
    def witness(self) -> dict[str, Any] | None:
        """The first witness, with the `reading` that it breaks and those that survived a trial."""
        found = Trial.merge(*self.printed)
        if found.witness is None:
            return None
        if not found.violated:
            return dict(found.witness)
        pairs = list(zip(self.readings, self.printed, strict=True))
        broken = next(reading for reading, trial in pairs if trial.violated)
        unbroken = [reading for reading, trial in pairs if trial.outcome == "holds"]
        return {**found.witness, "reading": broken, "unbroken": unbroken}

    @property
    def verdict(self) -> Word:
        outcomes = {trial.outcome for trial in self.printed}
        if "untested" in outcomes:  # Such a reading neither saves a statement nor condemns it.
            return "untested"
        if "violated" in outcomes:
            return "ambiguous" if "holds" in outcomes else "false"
        return "vacuous" if all(trial.vacuous for trial in self.printed) else "holds"


def ratio(error: float, bound: float) -> float:
    """error / bound, extended so that it is above 1 exactly when `error > bound`."""
    if error == bound:
        return 1.0 if error else 0.0
    if bound > 0:
        return error / bound
    if error > bound:
        return math.inf
    # Neither side is positive here, where the plain ratio would run the wrong way.
    return bound / error
