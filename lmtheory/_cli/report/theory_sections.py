"""The report's sections on the theorems."""

from collections import Counter

import numpy as np

from ..._text.columns import cell
from .. import verify
from .page import Chart, Section
from .results import Result


def information(ambiguity: Result, loss: Result) -> Section:
    most, last = max(ambiguity.table["demonstrations"]), {x: y[-1] for x, y in loss.table.items()}

    def at(column: str, prompt: str) -> str:
        return f"{cell(ambiguity.table, column, prompt=prompt, demonstrations=most):.2g}"

    return Section(
        "What a text says about its task",
        "Hiding the steps of a demonstration can only raise the ambiguity, and the Bayes reader's "
        "excess loss on a text equals what the text tells it about the task.",
        f"After {most} demonstrations of every step, the path's ambiguity is "
        f"{at('measured', 'every step')}, where at most {at('upper bound', 'every step')} is "
        f"predicted. With answers only it is {at('measured', 'answer only')}, and at least "
        f"{at('lower bound', 'answer only')}, as different paths give the same answers. Over "
        f"{last['tokens']} tokens, any reader loses {last['information']:.2f} nats to the unknown "
        f"task, of the {last['prior_entropy']:.2f} that there are to learn, and a transformer "
        f"loses {last['own']:.2f} more.",
        "The first figure composes three maps modulo 7, with every path equally likely. The second "
        f"has 8 chains on 4 tokens, and a model trained for {loss.settings['steps']:,} steps.",
        [
            Chart(ambiguity, "The ambiguity of sampled prompts, and bounds that need no sample."),
            Chart(loss, "The loss beyond that of a reader who is told the task."),
        ],
    )


def theorems(bounds: Result, verdicts: Result) -> Section:
    found, most = verdicts.table, max(bounds.table["demonstrations"])
    ours = np.strings.startswith(found["id"], "lmtheory/")
    printed, corrected = Counter(found["verdict"][~ours]), Counter(found["corrected"])

    def at(column: str, prompt: str) -> str:
        return f"{cell(bounds.table, column, prompt=prompt, demonstrations=most):.2g}"

    return Section(
        "The theorems, run",
        "Theorems 12, 17 and 26 bound the Bayes reader's error by the query's ambiguity, and then "
        "by terms that fall geometrically with the demonstrations.",
        f"The zero-shot error is {at('error', 'zero-shot')}, and {most} demonstrations bring it to "
        f"{at('error', 'in context')} in context and {at('error', 'chain of thought')} for a chain "
        f"of thought, where the printed bound is {at('printed bound', 'chain of thought')} and the "
        f"corrected one {at('corrected bound', 'chain of thought')}. Of {printed.total()} "
        f"statements of the two papers as printed, {printed['holds']} hold, {printed['false']} are "
        f"false, {printed['vacuous']} are vacuous and {printed['ambiguous']} can be read either "
        f"way; of {corrected['holds'] + corrected['violated']} corrected or new forms, "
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
        [
            [*row, note]
            for row, note in zip(verify.rows(found), ["Note", *found["note"]], strict=True)
        ],
    )
