"""The report's sections on learning from one long text."""

import numpy as np

from ..._text.columns import cell, distinct, rows_where
from .page import Chart, Section
from .results import Result

_CURVES = "all windows", "block subsample", "corrected bound", "printed bound"


def markov(copying: Result, english: Result) -> Section:
    flips = dict(zip(("fast", "slow"), distinct(copying.table, "flip"), strict=True))
    tables = {name: rows_where(copying.table, flip=flip) for name, flip in flips.items()}
    tables["English"], longest = english.table, max(english.table["tokens"])

    def at_longest(name: str, curve: str, column: str = "deviation") -> float:
        if curve not in tables[name]["curve"]:
            return np.nan
        return cell(tables[name], column, curve=curve, tokens=longest)

    def looseness(curve: str) -> str:
        factors = [at_longest(name, "corrected bound") / at_longest(name, curve) for name in tables]
        return f"{min(factors):.1f} to {max(factors):.1f}"

    return Section(
        "Learning from one long text",
        "By the corrected Theorem 4 of Snoeck (2025), on windows that are a mixing time apart, the "
        "empirical risk of every hypothesis at once stays within a bound of its true risk.",
        f"On three sources, the corrected bound is {looseness('block subsample')} times the real "
        "deviation.",
        f"A measured curve is the deviation that {1 - copying.settings['delta']:.0%} of texts stay "
        f"within, from {copying.settings['num']:,} texts, and {english.settings['num']:,} of "
        "English. The first two sources copy the bit two back, sometimes flipped, and their class "
        "is 25 tables. For English the class is all tables with a context of one character; the "
        "real text is not Markov, and no bound covers it. A bound is drawn where it promises less "
        f"than the loss's range, 2. The table is for {longest:,} tokens.",
        [
            *(Chart(copying, f"A {name} source.", {"flip": x}) for name, x in flips.items()),
            Chart(english, "A source of 32 characters and order 2, fitted to Python's help text."),
        ],
        [
            ["Source", "Gap", *(curve.capitalize() for curve in _CURVES)],
            *(
                [
                    name,
                    f"{at_longest(name, 'block subsample', 'gap'):.0f}",
                    *(f"{at_longest(name, x):#.2g}".replace("nan", "none") for x in _CURVES),
                ]
                for name in tables
            ),
        ],
        figures={"The bound over the deviation of all windows": looseness("all windows")},
    )


def counterexample(result: Result) -> Section:
    table, accuracy, delta = result.table, result.settings["accuracy"], result.settings["delta"]

    def rate(estimate: str, column: str = "rate") -> str:
        return f"{cell(table, column, estimate=estimate, threshold=accuracy):.3f}"

    return Section(
        "Where one reading of the printed bound fails",
        "If its mixing time is read as starting from the stationary law, Theorem 4 of Snoeck "
        f"(2025) says that after {table['tokens'][0]:,} tokens of this source, a share of at most "
        f"{delta} of texts deviate by more than {accuracy}. Read with the worst start, it asks for "
        "far more tokens, and this source does not break it.",
        f"Read with a stationary start, Theorem 4 fails on a share of {rate('any subsample')} of "
        f"the texts, whichever windows are used, where it allows {delta}.",
        f"The source copies the bit {result.settings['order']} back, which is further than a "
        "window sees, so that mixing time is far too short. The proof's subsample keeps to "
        f"one place in that cycle. There are {result.settings['num']:,} texts.",
        [Chart(result, "How often the deviation is above each value.")],
        figures={
            "Constant texts, on which any choice of windows deviates by 1": rate("any subsample"),
            "Its 95% interval": " to ".join(
                rate("any subsample", x) for x in ("rate_low", "rate_high")
            ),
            "Texts on which the proof's subsample fails": rate(table["estimate"][0]),
        },
    )
