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
        f"After {most} demonstrations, the ambiguity is {at('measured', 'every step')} with every "
        f"step shown, and {at('measured', 'answer only')} with the answers only.",
        "The first figure composes three maps modulo 7, with every path equally likely. The second "
        f"has 8 chains on 4 tokens, and a model trained for {loss.settings['steps']:,} steps.",
        [
            Chart(ambiguity, "The ambiguity of sampled prompts, and bounds that need no sample."),
            Chart(loss, "The loss beyond that of a reader who is told the task."),
        ],
        figures={
            "Predicted ambiguity with every step, at most": at("upper bound", "every step"),
            "Predicted ambiguity with answers only, at least": at("lower bound", "answer only"),
            "Nats that there are to learn about the task": f"{last['prior_entropy']:.2f}",
            "Nats that any reader loses over the text": f"{last['information']:.2f}",
            "Nats that the transformer loses beyond that": f"{last['own']:.2f}",
        },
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
        f"Of {printed.total()} statements of the two papers, {printed['holds']} hold as printed. "
        f"Of {corrected['holds'] + corrected['violated']} corrected or new forms, "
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
        figures={
            **{
                f"Printed statements that are {x}": str(printed[x])
                for x in ("false", "vacuous", "ambiguous")
            },
            "Error with no demonstration": at("error", "zero-shot"),
            f"Error with {most}, in context": at("error", "in context"),
            **{
                f"Chain of thought with {most}: {x}": at(x, "chain of thought")
                for x in ("error", "printed bound", "corrected bound")
            },
        },
    )
