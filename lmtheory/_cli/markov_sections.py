"""The report's section on learning from one long text."""

import numpy as np

from .. import experiments
from .page import Chart, Section, cell, rows_where

_CURVES = "all windows", "block subsample", "corrected bound", "printed bound"


def markov(seed: int) -> Section:
    flips, delta = {"fast": 0.3, "slow": 0.03}, 0.1
    copying = experiments.copying_deviations(flips=list(flips.values()), delta=delta, seed=seed)
    tables = {name: rows_where(copying, flip=flip) for name, flip in flips.items()}
    tables["English"] = experiments.english_deviations(delta=delta, seed=seed)
    failures = experiments.printed_bound_failures(accuracy=0.5, delta=delta, seed=seed)

    def at_longest(name: str, curve: str, column: str = "deviation") -> float:
        table = tables[name]
        if curve not in table["curve"]:
            return np.nan
        return cell(table, column, curve=curve, tokens=table["tokens"].max())

    def looseness(curve: str) -> str:
        factors = (at_longest(name, "corrected bound") / at_longest(name, curve) for name in tables)
        return "{:.1f}, {:.1f} and {:.1f}".format(*factors)

    def rate(estimate: str, column: str = "rate") -> str:
        return f"{cell(failures, column, estimate=estimate, threshold=0.5):.3f}"

    captions = {
        name: f"A {name} source, with flip probability {flip}." for name, flip in flips.items()
    } | {"English": "A source of 32 characters and order 2, fitted to Python's help text."}
    return Section(
        "Learning from one long text",
        [
            "Empirical risk can be trusted once it is near the true risk for every hypothesis at "
            f"once. The measured curves are the largest deviation that {1 - delta:.0%} of sampled "
            "texts stay within. The first two sources copy the bit two back, sometimes flipped, "
            "and their class is 25 tables. For English the class is all tables with a context of "
            "one character. A bound is drawn where it promises less than the loss's range, 2.",
            "On the longest texts of the fast, the slow and the English source, the corrected "
            f"bound is {looseness('block subsample')} times the deviation of its own subsample, "
            f"and {looseness('all windows')} times that of all windows. The real text is not "
            "Markov, and no bound covers it.",
            "Theorem 4 of Snoeck (2025), as printed, fails when the source looks further back than "
            "a window. For a source that copies the bit four back, it says that after "
            f"{failures['tokens'][0]:,} tokens a share of at most {delta} of texts deviate by more "
            f"than 0.5. A share of {rate('any subsample')} ({rate('any subsample', 'rate_low')} to "
            f"{rate('any subsample', 'rate_high')}) are constant, so that any choice of windows "
            "deviates by 1. The subsample in the theorem's proof keeps to one place in the cycle "
            f"of four, and fails on a share of {rate(failures['estimate'][0])}.",
        ],
        [
            *(
                Chart(
                    f"markov_{name.lower()}",
                    captions[name],
                    table,
                    "deviation",
                    "largest deviation",
                    by="curve",
                    x="tokens",
                    x_label="tokens N",
                    log_y=True,
                )
                for name, table in tables.items()
            ),
            Chart(
                "markov_failures",
                f"Where Theorem 4 fails: it promises at most {delta} from 0.5 on.",
                failures,
                "rate",
                "share of texts",
                by="estimate",
                x="threshold",
                x_label="deviation exceeded",
                y_range=(0, 1.05),
            ),
        ],
        [
            ["Source", "Tokens", "Gap", *(curve.capitalize() for curve in _CURVES)],
            *(
                [
                    name,
                    f"{table['tokens'].max():,}",
                    f"{at_longest(name, 'block subsample', 'gap'):.0f}",
                    *(
                        f"{at_longest(name, curve):#.2g}".replace("nan", "none")
                        for curve in _CURVES
                    ),
                ]
                for name, table in tables.items()
            ),
        ],
    )
