"""Bounds on a reader's error that hold for any prompt, because they use its exact posterior."""

import numpy as np
from jaxtyping import Float

from .._arguments.tables import Table, namespace
from .._language.language import Language
from . import _responses
from ._check import RESOLUTION
from ._responses import Law

_MOST_TASKS = 256
_MOST_WORK = 2**28


def total_variation(gaps: Float[Table, "*batch response"]) -> Float[Table, " *batch"]:
    return namespace(gaps).abs(gaps).sum(axis=-1) / 2


def mixture(
    weights: Float[Table, " option"], laws: Float[Table, "option response"], target: Table
) -> Float[Table, ""]:
    """A mixture is no further from a target than its parts are on average."""
    return weights @ total_variation(laws - target[None])


def two_mixtures(
    weights: Float[Table, "2 option"], laws: Float[Table, "2 option response"]
) -> Float[Table, ""]:
    """The chance that two readers draw different options, or then different responses."""
    xp = namespace(weights, laws)
    # The heaviest option's difference is that of the others, whose digits do not cancel.
    gaps = xp.where(xp.arange(weights.shape[1]) == weights[0].argmax(), 0, weights[0] - weights[1])
    apart = (xp.abs(gaps).sum() + xp.abs(gaps.sum())) / 2
    return apart + weights.min(axis=0) @ total_variation(laws[0] - laws[1])


def over_tasks(
    language: Language, tokens: np.ndarray, length: int, task: int, own: Law, target: Law
) -> float:
    """`mixture` for the reader of a text, where `task` has the law `own`.

    Only the heaviest rivals' laws are listed. The others count as being as far as can be.
    """
    weights = np.exp(np.asarray(language.posterior(tokens).log_probs))
    total = float(mixture(weights[task, None], own[None], target))
    weights[task] = 0
    rivals = np.argsort(-weights, kind="stable")
    # The mass that is not yet listed, summed from the lightest rival so that it keeps its digits.
    left = np.concatenate([np.cumsum(weights[rivals[::-1]])[::-1], [0.0]])
    # Each rival costs another reading of the text, so a large language lists fewer.
    most = min(_MOST_TASKS, max(4, _MOST_WORK // (len(weights) * (len(tokens) + len(own)))))
    listed = 0
    while listed < most and left[listed] > RESOLUTION * total:
        law = _responses.law(language, tokens, length, int(rivals[listed]))
        total += float(mixture(weights[rivals[listed], None], law[None], target))
        listed += 1
    return total + float(left[listed] + RESOLUTION * left[0])  # Equal laws differ by rounding.
