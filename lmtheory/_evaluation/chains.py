"""From the steps that a predictor writes to a score: exactly from a list, or from samples."""

from typing import Literal, NamedTuple, TypeAlias

import numpy as np
from jaxtyping import Bool, Float, Int

from .._numerics.logspace import float_dtype
from .._numerics.ties import tied_for_best
from .votes import majority

AnswerBy: TypeAlias = Literal["sum", "greedy", "sample", "vote", "any"]

FEWEST_FOR_A_SUM = 64
"""The majority of so many chains stands for the most likely answer, and misses only near ties."""


class ChainScores(NamedTuple):
    accuracy: Float[np.ndarray, " num"]
    right_so_far: Float[np.ndarray, "num response"]
    """The chance that a chain has no wrong token up to and including each."""
    undecided: Bool[np.ndarray, " num"]
    """Where the samples cannot tell whether the right answer is the most likely one."""


def most_likely_tokens(log_probs: Float[np.ndarray, "*batch vocab"], terms: int = 1) -> np.ndarray:
    """Which tokens tie for the best, where each number is a sum of so many rounded `terms`."""
    magnitude = terms * (1 + np.abs(log_probs.max(axis=-1))) - 1
    # The numbers are float64 by now, but were rounded in JAX's precision.
    return tied_for_best(log_probs, magnitude, float_dtype()) & (log_probs > -np.inf)


def greedy_law(log_joint: np.ndarray) -> np.ndarray:
    """The chance of each chain `[num, *response]` for a greedy writer who breaks ties at random.

    So a uniform law scores chance, however the tokens are numbered.
    """
    length, chances = log_joint.ndim - 1, np.ones(log_joint.shape)
    for later in range(length):
        best = most_likely_tokens(log_joint, length)
        shares = best / np.maximum(best.sum(axis=-1, keepdims=True), 1)
        chances *= shares.reshape(shares.shape + (1,) * later)
        log_joint = np.logaddexp.reduce(log_joint, axis=-1)
    return chances


def of_answers(log_joint: np.ndarray) -> Float[np.ndarray, "num vocab"]:
    """The log-law of the last token of `[num, *response]`."""
    return np.logaddexp.reduce(log_joint.reshape(len(log_joint), -1, log_joint.shape[-1]), axis=1)


def listed_scores(
    log_joint: np.ndarray,
    answers: Int[np.ndarray, " num"],
    right: np.ndarray,
    answer_by: AnswerBy,
    samples: int,
) -> ChainScores:
    """Exact expectations, from the law of all responses and which of those are `right`."""
    num, size, length = len(log_joint), log_joint.shape[-1], log_joint.ndim - 1
    chains = greedy_law(log_joint) if answer_by == "greedy" else np.exp(log_joint)
    probs = chains.reshape(num, -1, size).sum(axis=1)
    if answer_by == "sum":
        probs = greedy_law(of_answers(log_joint))
    accuracy = probs[np.arange(num), answers].clip(0, 1)
    if answer_by == "vote":
        accuracy = majority(probs, answers, samples)
    elif answer_by == "any":
        accuracy = 1 - (1 - accuracy) ** samples

    def so_far(tokens: int) -> np.ndarray:
        shape = num, size**tokens, -1
        return (chains.reshape(shape).sum(axis=2) * right.reshape(shape).any(axis=2)).sum(axis=1)

    survival = np.stack([so_far(n + 1) for n in range(length)], axis=1).clip(0, 1)
    return ChainScores(accuracy, survival, np.zeros(num, bool))


def sampled_scores(
    written: Int[np.ndarray, "num sample"],
    answers: Int[np.ndarray, " num"],
    right: Bool[np.ndarray, "num response"],
    answer_by: AnswerBy,
) -> ChainScores:
    """From the answers that were `written`, and which tokens of one chain are `right`."""
    hits, rows = written == answers[:, None], np.arange(len(written))
    accuracy, undecided = hits.mean(axis=1), np.zeros(len(rows), bool)
    if answer_by == "any":
        accuracy = hits.any(axis=1) * 1.0
    elif answer_by in ("sum", "vote"):
        tallies = np.zeros((len(rows), max(written.max(), answers.max()) + 1), int)
        # A chain that ended early has PAD for an answer, and casts no vote.
        np.add.at(tallies, (rows[:, None], written), written >= 0)
        own, tallies[rows, answers] = tallies[rows, answers], 0
        rival, level = tallies.max(axis=1), (tallies == own[:, None]).sum(axis=1)
        accuracy = ((own >= rival) & (own > 0)) / (1 + level)
        if answer_by == "sum":  # The lead is within two standard deviations of a tie.
            undecided = np.abs(own - rival) < 2 * np.sqrt(own + rival)
    return ChainScores(accuracy, np.logical_and.accumulate(right, axis=1) * 1.0, undecided)
