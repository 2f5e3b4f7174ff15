"""The report's section on the theorems."""

from collections import Counter

from ..._text.columns import cell
from .. import verify
from .page import Chart, Section
from .results import Result


def theorems(bounds: Result, verdicts: Result) -> Section:
    found, most = verdicts.table, max(bounds.table["demonstrations"])
    printed, corrected = Counter(found["verdict"]), Counter(found["corrected"])

    def at(column: str, prompt: str) -> str:
        return f"{cell(bounds.table, column, prompt=prompt, demonstrations=most):.2g}"

    return Section(
        "The theorems, run",
        "Theorems 12, 17 and 26 bound the Bayes reader's error by the query's ambiguity, and then "
        "by terms that fall geometrically with the demonstrations.",
        f"The zero-shot error is {at('error', 'zero-shot')}, and {most} demonstrations bring it to "
        f"{at('error', 'in context')} in context and {at('error', 'chain of thought')} for a chain "
        f"of thought, where the printed bound is {at('printed bound', 'chain of thought')} and the "
        f"corrected one {at('corrected bound', 'chain of thought')}. Of {len(found['id'])} "
        f"statements of the two papers as printed, {printed['holds']} hold, {printed['false']} are "
        f"false, {printed['vacuous']} are vacuous and {printed['ambiguous']} can be read either "
        f"way; of {corrected['holds'] + corrected['violated']} corrected forms, "
        f"{corrected['holds']} hold.",
        f"In the figure, two tasks emit their own token {bounds.settings['reliability']:.0%} of "
        "the time, and pretraining has every path, which leaves Theorem 26 with the bound of "
        f"Lemma 32. The table has {found['cases'].sum():,} cases in all. {verify.MEANING}",
        [
            Chart(
                bounds,
                "The largest error over all responses, and its bounds. Each is exact, with no "
                "sampling. The two zero-shot bounds are the same.",
            )
        ],
        verify.rows(found),
    )
