"""What demonstrations do for the Bayes reader."""

from collections.abc import Sequence

from jax import random

from .. import zoo
from .._evaluation.curves import few_shot_curves
from .._evaluation.fewshot import sample_prompts
from .._numerics.limits import counts
from .._text.columns import Columns, combine


def einstein_demonstrations(
    *,
    carries: Sequence[float] = (0.0, 0.1),
    demonstrations: Sequence[int] = (0, 1, 2, 3, 4, 5, 6),
    num: int = 20_000,
    seed: int = 0,
) -> Columns:
    """`few_shot_curves` of the Bayes reader on `zoo.einstein`, for each `carry`.

    Theorem 17 of Jiao et al. (2026) bounds the error by a term that falls geometrically with the
    demonstrations, plus r * phi, which is zero only when nothing is carried past a delimiter.
    As in the theorem, every example is drawn afresh.

    Args:
        carries: The shares of the history that survive a delimiter.
        demonstrations: The numbers of demonstrations to try.
        num: The prompts or texts that each point is a mean over.
        seed: Fixes everything that is random.

    Returns:
        A table, which `lt.plot.einstein_demonstrations` draws.
    """
    tables, shown = {}, counts(demonstrations, "demonstrations")
    for carry in carries:
        language = zoo.einstein(carry=carry)
        prompts = sample_prompts(language, random.key(seed), num, max(shown), afresh=True)
        tables[carry] = few_shot_curves(language, prompts, demonstrations=shown)
    return combine("carry", tables)


def ginc_accuracy(
    *,
    lengths: Sequence[int] = (3, 5),
    demonstrations: Sequence[int] = (0, 1, 2, 4, 8, 16, 32, 64),
    num: int = 1000,
    seed: int = 0,
) -> Columns:
    """`few_shot_curves` of the Bayes reader on GINC's prompts, for each example length k.

    Args:
        lengths: The numbers of tokens in an example.
        demonstrations: The numbers of demonstrations to try.
        num: The prompts or texts that each point is a mean over.
        seed: Fixes everything that is random.

    Returns:
        A table, which `lt.plot.ginc_accuracy` draws.
    """
    tables, shown = {}, counts(demonstrations, "demonstrations")
    for length in counts(lengths, "lengths", 1):
        key = random.fold_in(random.key(seed), length)
        prompts = zoo.ginc_prompts(key, num, max(shown), length)
        tables[length] = few_shot_curves(zoo.ginc(every=length), prompts, demonstrations=shown)
    return combine("k", tables)
