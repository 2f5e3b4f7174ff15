"""What running a statement on cases finds, and the verdict that follows from it."""

import math
from collections.abc import Mapping, Sequence
from typing import Any, Literal, NamedTuple, TypeAlias

import numpy as np
from jaxtyping import ArrayLike

ROUNDING = 1e-9
"""The relative excess that float64 arithmetic is allowed before it counts as a violation."""

Word: TypeAlias = Literal["holds", "false", "vacuous", "ambiguous"]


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

    @classmethod
    def of(cls, errors: ArrayLike, bounds: ArrayLike, **numbers: Any) -> "Trial":
        """From one entry for each case. `numbers` describe the cases, along their first axis."""
        error, bound = np.broadcast_arrays(*np.atleast_1d(errors, bounds))
        if not error.size or np.isnan(error).any() or np.isnan(bound).any():
            raise FloatingPointError("A trial needs at least one case, and none may be NaN.")
        ratios = [ratio(*pair) for pair in zip(error.tolist(), bound.tolist(), strict=True)]
        worst = int(np.argmax(ratios))
        if ratios[worst] <= 1 + ROUNDING:
            return cls(len(ratios), ratios[worst], False)
        columns = numbers | {"error": error, "bound": bound}
        witness = {name: np.asarray(column[worst]).tolist() for name, column in columns.items()}
        return cls(len(ratios), ratios[worst], True, witness)

    @classmethod
    def merge(cls, *trials: "Trial") -> "Trial":
        """All their cases together. The witness is the first violation, or else the first."""
        ordered = sorted(trials, key=lambda trial: not trial.violated)
        return cls(
            sum(trial.cases for trial in trials),
            max(trial.ratio for trial in trials),
            ordered[0].violated,
            next((trial.witness for trial in ordered if trial.witness), None),
            all(trial.vacuous for trial in trials),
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
        """The first witness, with the `reading` that it breaks and those that none broke."""
        found = Trial.merge(*self.printed)
        if found.witness is None:
            return None
        if not found.violated:
            return dict(found.witness)
        pairs = list(zip(self.readings, self.printed, strict=True))
        broken = next(reading for reading, trial in pairs if trial.violated)
        unbroken = [reading for reading, trial in pairs if not trial.violated]
        return {**found.witness, "reading": broken, "unbroken": unbroken}

    @property
    def verdict(self) -> Word:
        violated = [trial.violated for trial in self.printed]
        if any(violated):
            return "false" if all(violated) else "ambiguous"
        return "vacuous" if all(trial.vacuous for trial in self.printed) else "holds"


def ratio(error: float, bound: float) -> float:
    """error / bound, extended so that it is above 1 exactly when `error > bound`."""
    if error == bound:
        return 1.0 if error else 0.0
    if bound > 0:
        return error / bound
    if error > bound:
        return math.inf
    return bound / error
