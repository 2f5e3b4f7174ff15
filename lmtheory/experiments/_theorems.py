"""The Bayes reader's error beside the bounds on it, and the verdict on each statement."""

from collections import Counter
from collections.abc import Sequence

import numpy as np

from .. import theory
from .._arguments.limits import counts
from .._drawing.style import Axes
from .._language.language import Language
from .._tasks.delimited import Delimited
from .._tasks.ngram import NGramTasks
from .._text.columns import Columns, cell, combine
from .._text.prompt import Prompt
from ..paths import Product, World
from ..theory._verify import Verdict
from ._report import Experiment, Result, Section, figure, lines


def bounds_by_prompt(
    *, reliability: float = 0.9, demonstrations: Sequence[int] = (0, 1, 2, 3, 4)
) -> Columns:
    """The exact `error`, `printed bound` and `corrected bound` for each `prompt` and each m.

    Each of two tasks emits its own token with probability `reliability`, queries are empty, and a
    response has two tokens. In-context demonstrations show the first task twice (Theorem 17).
    Chains of thought show the first and then the second, to a reader whose prior is uniform over
    paths (Theorem 26 with no shift). The zero-shot prompt shows nothing (Theorem 12).

    Args:
        reliability: How often a task emits its own token.
        demonstrations: The numbers of demonstrations to try.

    Returns:
        A table, which `lt.plot.bounds_by_prompt` draws.
    """
    coins = [[reliability, 1 - reliability], [1 - reliability, reliability]]
    language = Language(Delimited(NGramTasks(coins, order=0), every=2))
    world = World(language, Product(np.full((2, 2), 0.5)))
    shown = counts(demonstrations, "demonstrations")
    checks = {
        "zero-shot": [theory.check_zero_shot(language, [], 2)] * len(shown),
        "in context": [theory.check_icl(language, Prompt([((), (0, 0))] * m), 2) for m in shown],
        "chain of thought": [
            theory.check_cot(world, Prompt([((), 0, 1)] * m), pretraining=world, path=[0, 1])
            for m in shown
        ],
    }
    return combine(
        "prompt",
        {
            name: {
                "demonstrations": np.array(shown),
                "error": np.array([check.error for check in each]),
                "printed bound": np.array([check.printed_bound for check in each]),
                "corrected bound": np.array([check.bound for check in each]),
            }
            for name, each in checks.items()
        },
    )


def verdicts(*, seed: int = 0) -> Columns:
    """`theory.verify` as a table, with a row for each statement.

    It has the `verdict`, `cases` and `ratio` of the statement as printed. `corrected` is "holds",
    "violated" or "untested". It is empty, with a `corrected_ratio` of NaN, where none is needed.
    `mutants` counts the wrong forms that were tried, and `caught` those that failed.
    `note` says which reading a witness breaks, and what a trial leaves out.

    Args:
        seed: Fixes everything that is random.

    Returns:
        A table.
    """
    return verdict_table(theory.verify(seed=seed))


def verdict_table(found: Sequence[Verdict]) -> Columns:
    trials = [x.corrected for x in found]
    words = ["" if x is None else x.outcome for x in trials]
    return {
        "id": np.array([x.id for x in found]),
        "title": np.array([x.title for x in found]),
        "verdict": np.array([x.verdict for x in found]),
        "cases": np.array([x.cases for x in found]),
        "ratio": np.array([x.ratio for x in found]),
        "note": np.array([x.note for x in found]),
        "corrected": np.array(words),
        "corrected_ratio": np.array([np.nan if x is None else x.ratio for x in trials]),
        "mutants": np.array([len(x.mutants) for x in found]),
        "caught": np.array([sum(mutant.caught for mutant in x.mutants) for x in found]),
    }


@figure(bounds_by_prompt)
def draw(table: Columns, *, ax: "Axes | None" = None) -> "Axes":
    """The exact error and both of its bounds, with a colour for each kind of prompt.

    Args:
        table: From `lt.experiments.bounds_by_prompt`.
        ax: Where to draw; a new figure by default.

    Returns:
        The axes.
    """
    names = "error", "printed bound", "corrected bound"
    return lines(table, names, "error in probability", by="prompt", log_y=True, ax=ax)


MEANING = (
    "“Holds” means that no violation was found, not that the statement is proved. "
    "The ratio is the largest error / bound. A mutant is a wrong form of a statement, such as its "
    "bound with a factor dropped, and the same cases must catch it."
)
EXPERIMENTS = [
    Experiment(bounds_by_prompt, draw, full={"demonstrations": tuple(range(8))}),
    Experiment(verdicts, None, cost=4),
]


def section(bounds: Result, verdicts: Result) -> Section:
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
        f"Of {corrected.total() - corrected['']} corrected or new forms, "
        f"{corrected['holds']} hold.",
        f"In the figure, two tasks emit their own token {bounds.settings['reliability']:.0%} of "
        "the time, and pretraining has every path, which leaves Theorem 26 with the bound of "
        f"Lemma 32. The table has {found['cases'].sum():,} cases in all. {MEANING}",
        [
            bounds.chart(
                "The largest error over all responses, and its bounds. Each is exact, with no "
                "sampling. The two zero-shot bounds are the same.",
            )
        ],
        [
            [*row, note]
            for row, note in zip(verdict_rows(found), ["Note", *found["note"]], strict=True)
        ],
        figures={
            **{
                f"Printed statements that are {x}": str(printed[x])
                for x in ("false", "vacuous", "ambiguous")
            },
            "Mutants caught": f"{found['caught'].sum()} of {found['mutants'].sum()}",
            "Error with no demonstration": at("error", "zero-shot"),
            f"Error with {most}, in context": at("error", "in context"),
            **{
                f"Chain of thought with {most}: {x}": at(x, "chain of thought")
                for x in ("error", "printed bound", "corrected bound")
            },
        },
    )


def verdict_rows(table: Columns) -> list[list[str]]:
    rows = [["Statement", "As printed", "Cases", "Ratio", "Corrected", "Mutants"]]
    for values in zip(*table.values(), strict=True):
        row = dict(zip(table, values, strict=True))
        word = row["corrected"].replace("violated", "VIOLATED")
        figures = f"{row['cases']:,}", f"{row['ratio']:.2g}"
        corrected = word and f"{word}, {row['corrected_ratio']:.2g}"
        rows.append(
            [row["id"], row["verdict"], *figures, corrected, f"{row['caught']} of {row['mutants']}"]
        )
    return rows
