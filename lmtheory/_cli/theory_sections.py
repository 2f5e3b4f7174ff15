"""The report's section on the theorems."""

from collections import Counter

from .. import experiments, theory
from . import verify
from .page import Chart, Section, cell


def theorems(seed: int) -> Section:
    most = 6
    table, found = experiments.bounds_by_prompt(demonstrations=most), theory.verify(seed=seed)
    tally = Counter(verdict.verdict for verdict in found)
    corrected = [verdict.corrected for verdict in found if verdict.corrected]

    def at(column: str, prompt: str) -> str:
        return f"{cell(table, column, prompt=prompt, demonstrations=most):.2g}"

    return Section(
        "The theorems, run",
        [
            "Theorems 12, 17 and 26 of Jiao et al. (2026) bound the Bayes reader's error by the "
            "query's ambiguity, and then by terms that fall geometrically with the demonstrations. "
            "For two tasks that emit their own token 90% of the time, the zero-shot error is "
            f"{at('error', 'zero-shot')}; {most} demonstrations bring it to "
            f"{at('error', 'in context')} in context and to {at('error', 'chain of thought')} for "
            f"a chain of thought, where the printed bound is "
            f"{at('printed bound', 'chain of thought')} and the corrected one "
            f"{at('corrected bound', 'chain of thought')}.",
            f"Of {len(found)} statements of the two papers, tried as printed on "
            f"{sum(verdict.cases for verdict in found):,} cases, {tally['holds']} hold, "
            f"{tally['false']} are false, {tally['vacuous']} are vacuous and {tally['ambiguous']} "
            f"can be read either way. Of {len(corrected)} corrected forms, "
            f"{sum(not trial.violated for trial in corrected)} hold. {verify.MEANING}",
        ],
        [
            Chart(
                "theorem_bounds",
                "The largest error over all responses, and its bounds. Each is exact, with no "
                "sampling. The two zero-shot bounds are the same.",
                table,
                ("error", "printed bound", "corrected bound"),
                "error in probability",
                by="prompt",
                log_y=True,
            )
        ],
        verify.rows(found),
    )
