"""The error of the Bayes reader beside the bounds on it."""

from collections.abc import Sequence

import numpy as np

from .. import theory
from .._inference.language import Language
from .._numerics.limits import counts
from .._tasks.delimited import Delimited
from .._tasks.ngram import NGramTasks
from .._text.columns import Columns, combine
from .._text.prompt import Prompt
from ..paths import Product, World
from ..theory import Verdict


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
    "violated" or, with a `corrected_ratio` of NaN, empty where the statement needs no correction.
    `note` says which reading a witness breaks, and what a trial leaves out.

    Args:
        seed: Fixes everything that is random.

    Returns:
        A table.
    """
    return verdict_table(theory.verify(seed=seed))


def verdict_table(found: Sequence[Verdict]) -> Columns:
    fields = "id", "title", "verdict", "cases", "ratio", "note"
    trials = [x.corrected for x in found]
    words = ["" if x is None else "violated" if x.violated else "holds" for x in trials]
    return {name: np.array([getattr(x, name) for x in found]) for name in fields} | {
        "corrected": np.array(words),
        "corrected_ratio": np.array([np.nan if x is None else x.ratio for x in trials]),
    }
