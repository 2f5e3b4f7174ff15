"""Looking for a counterexample to an inequality."""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import numpy as np

from ..._arguments.limits import count, require_float64
from ..._execution.progress import progress_display
from .choices import Random
from .draw import Draw
from .plain import Conjecture, Tried
from .shrinking import shrunk
from .traced import Sides, Tape, UntraceableError, confirms, search_each

_TRACED_CASES, _PLAIN_CASES = 4096, 256
_REPEATED = 6
_PATIENCE = 48
"""If so many cases in a row raise an error from the start, the fault is not in the cases."""


class Witness(NamedTuple):
    """A counterexample, made as small and as plain as the search could make it."""

    case: Any
    """What the generator returned."""
    left: float
    right: float
    code: str
    """Python that sets `case` to it."""


class Finding(NamedTuple):
    """The case that comes nearest to breaking `left <= right`, or that breaks it most.

    Printing it gives the outcome in a sentence, and any witness as code.
    """

    violated: bool
    """Whether `left > right`, by more than rounding could explain."""
    left: float
    right: float
    ratio: float
    """`left / right` where both are positive. In any case it is above 1 just if `left > right`."""
    case: Any
    """What the generator returned."""
    cases: int
    """How many of the drawn cases met the hypotheses."""
    undefined: int
    """How many gave NaN, or raised a `ValueError` or an `ArithmeticError`, and were left out."""
    climbed: bool
    """Whether the inequality had a gradient to follow."""
    witness: Witness | None
    """The violation, shrunk. It is None if there was none."""
    traced: bool
    """Whether the search ran in JAX and was rechecked in mpmath, or ran as plain Python."""
    first_error: str
    """The message of the first such error that a case raised, if any did."""
    skipped: int
    """How many cases had `inf` on the right, and so were not tried."""

    def __str__(self) -> str:
        how = "rechecked in mpmath" if self.traced else "run as plain Python in float64"
        lines = [f"No violation in {self.cases:,} cases, {how}. That is no proof."]
        lines += [f"The closest has left = {self.left:.6g} and right = {self.right:.6g}."]
        if self.witness:
            left, right = self.witness.left, self.witness.right
            lines = [
                f"Violated, {how}: the case below has left = {left:.6g} > right = {right:.6g}."
            ]
        if self.skipped and not self.violated:
            lines += [f"Cases with inf on the right, which were not tried: {self.skipped:,}."]
        if self.undefined:
            cause = (
                f"The first error was: {self.first_error}" if self.first_error else "All gave NaN."
            )
            lines += [f"Cases that were left out as undefined: {self.undefined:,}. {cause}"]
        return "\n".join([*lines, *(["", self.witness.code.rstrip()] if self.witness else [])])


def search(
    generate: Callable[[Draw], Any],
    inequality: Callable[[Any], Sides],
    *,
    cases: int | None = None,
    steps: int = 150,
    shrink: int = 1000,
    seed: int = 0,
    progress: bool = True,
) -> Finding:
    """Try `left <= right` on random cases, and shrink a violation to a small case in fractions.

    Both functions are for one case. If JAX can trace them, thousands of cases are tried at once,
    the tightest are climbed by gradient, and the result is rechecked in mpmath with 60 digits.
    Otherwise they run as plain Python, one case at a time, until the first violation. That must
    then exceed a relative 1e-9 and an absolute 1e-12. Finding no violation proves nothing.

    In the recheck, an excess must survive more digits, and be 1,000 times what one rounding error
    in each inexact constant does to it. Comparisons ignore their last 12 digits, so rounding breaks
    no tie. A shrunk witness is rechecked with its fractions exact.

    Args:
        generate: From a `Draw` to a case, which may be anything. All its randomness must come from
            the `Draw`.
        inequality: From a case to `(left, right)`. Arrays stand for one inequality an entry.
            Where a hypothesis fails, let `right` be `inf`.
        cases: How many to draw: by default 4,096 in JAX, and 256 in plain Python.
        steps: The steps of gradient ascent from each of 48 cases. In plain Python, it is how often
            the tightest case is tried again with one of its draws changed.
        shrink: The most cases to try while shrinking a violation.
        seed: The seed of the draws.
        progress: Whether to show a bar for a search in plain Python.

    Returns:
        The worst case, its two sides, whether it is a violation, and if so a small `witness`.
    """
    require_float64("lt.theory")
    if not (callable(generate) and callable(inequality)):
        raise TypeError(
            "search takes two functions: one draws a case, and one gives its two sides."
        )
    cases = None if cases is None else count(cases, "cases", 1)
    steps, shrink, seed = count(steps, "steps"), count(shrink, "shrink"), count(seed, "seed")
    conjecture = Conjecture(generate, inequality, Random(np.random.default_rng(seed)))
    # It has noise of its own, so that the search's draws do not depend on this check.
    _require_repeatable(conjecture._replace(noise=Random(np.random.default_rng(seed))))
    try:
        return _traced(conjecture, cases or _TRACED_CASES, steps, shrink, seed)
    except UntraceableError:
        pass  # The errors of plain Python should not come chained to that of the trace.
    return _plain(conjecture, cases or _PLAIN_CASES, steps, shrink, progress)


def _require_repeatable(conjecture: Conjecture) -> None:
    """A trace would freeze a random number of the user's own, and try one case many times."""
    for _ in range(_REPEATED):
        first = conjecture.attempt()
        again = conjecture.attempt(first.values)
        sides = [first.left, first.right], [again.left, again.right]
        if not np.allclose(*sides, rtol=1e-9, atol=0, equal_nan=True):
            raise ValueError(
                f"The same draws gave the sides {sides[0]} and then {sides[1]}. Take every random "
                "number from the Draw, so that a case can be tried again."
            )


def _traced(conjecture: Conjecture, cases: int, steps: int, shrink: int, seed: int) -> Finding:
    generate, inequality, _ = conjecture
    worst = search_each(generate, lambda case: {"": inequality(case)}, cases, steps, seed)[""]
    _require_cases(worst.cases, cases)
    witness = None
    if worst.violated:
        # Shrinking works on the drawn values, so the noise is played back to get those.
        tape = Tape(jax.device_put(worst.noise))
        generate(tape.draw())
        first = conjecture.attempt(jax.device_get(tape.values))
        if first.error:  # A trace only marks an impossible text, and a mark is no counterexample.
            raise UntraceableError
        # Fractions have ties that float64 may break, so each must stand in mpmath too.
        simpler = reversed(shrunk(conjecture, first, shrink)[1:])
        first = first._replace(left=worst.left, right=worst.right)
        witness = _witness(
            next((x for x in simpler if confirms(generate, inequality, x.values)), first)
        )
    return Finding(
        violated=worst.violated,
        left=worst.left,
        right=worst.right,
        ratio=worst.ratio,
        case=worst.case,
        cases=worst.cases,
        undefined=worst.undefined,
        climbed=worst.climbed,
        witness=witness,
        traced=True,
        first_error="",
        skipped=cases - worst.cases - worst.undefined,
    )


def _plain(conjecture: Conjecture, cases: int, steps: int, shrink: int, progress: bool) -> Finding:
    worst, errors, met, undefined, done = None, [], 0, 0, 0
    with progress_display(cases + steps, "cases", progress) as show:
        for done, tried in enumerate(conjecture.cases(cases, steps), 1):
            met += tried.counts
            undefined += not tried.counts and tried.right != math.inf
            errors += [tried.error] if tried.error else []
            if len(errors) == done == min(_PATIENCE, cases):
                raise errors[0]
            if worst is None or tried.tightness > worst.tightness:
                worst = tried
            if tried.violated:
                break
            show(done, f"none of the first {done // 100}00 violates it" if done >= 100 else "")
        message = str(errors[0]) if errors else ""
        _require_cases(met, cases + steps, message)
        assert worst is not None
        witness = _witness(shrunk(conjecture, worst, shrink)[-1]) if worst.violated else None
    return Finding(
        violated=worst.violated,
        left=worst.left,
        right=worst.right,
        ratio=worst.tightness[2],
        case=worst.case,
        cases=met,
        undefined=undefined,
        climbed=False,
        witness=witness,
        traced=False,
        first_error=message,
        skipped=done - met - undefined,
    )


def _witness(tried: Tried) -> Witness:
    return Witness(
        tried.case, tried.left, tried.right, tried.recipes.code(tried.case, tried.values)
    )


def _require_cases(met: int, drawn: int, message: str = "") -> None:
    if not met:
        raise ValueError(
            f"In all {drawn:,} cases the right side is inf or a side is undefined, so nothing was "
            f"tried. Draw cases that meet the hypotheses. {message}".strip()
        )
