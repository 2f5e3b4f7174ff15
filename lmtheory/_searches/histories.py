"""Every history that a predictor can produce, and exact errors over all of them."""

from typing import NamedTuple

import numpy as np
from jaxtyping import Float, Int

from .._arguments.limits import check_size, count
from .._language.language import Language
from .._predictors.predictor import Predictor, mass_outside, predictions, relative_entropy, room_of
from .._predictors.responses import last_rows
from .._text.batch import bucket
from .._text.labelled import require_same_tokens
from .._text.tokens import PAD, lengths, pad_to

MAX_HISTORIES = 2**22
MAX_LENGTH = 256
MAX_ENTRIES = 2**27


class Histories(NamedTuple):
    """The histories that have a next token, by length and then in lexicographic order."""

    tokens: Int[np.ndarray, "history length"]
    log_weights: Float[np.ndarray, " history"]
    """The log-probability that a document starts with the history."""
    log_probs: Float[np.ndarray, "history vocab"]


class ExactError(NamedTuple):
    """How far a predictor's next-token laws are from a reference's.

    The means are over the positions of the reference's documents, as in `kl(...).mean()`.
    """

    sup: float
    """The largest absolute difference in probability: the left side of Theorem 10."""
    tv: float
    """The mean total variation distance."""
    kl: float
    """The mean of KL(reference || predictor), in nats."""
    max_tv: float
    max_kl: float
    worst: Int[np.ndarray, " time"]
    """The first history at which `sup` is reached."""
    histories: int
    outside: float | None
    """The mean probability that a pretrained model gave to tokens that are not the language's. The
    errors are for what is left, scaled up. For others it is None."""


def exact_error(reference: Predictor, predictor: Predictor, length: int) -> ExactError:
    """The error over every history of 0 to `length` tokens that `reference` can produce.

    Call it outside `jit`. The limit is 2^22 histories. Where `predictor` is a `Language` that
    rules a history out, it gives every next token probability zero.

    Args:
        reference: The predictor that is taken as right, usually a `Language`.
        predictor: The one that is measured.
        length: The most tokens in a history.

    Returns:
        The largest and the mean errors, and the history where the largest is.

    Example:
        ```python
        pool = lt.zoo.markov_pool(2, 2)
        print(lt.exact_error(pool, lt.DirichletPredictor(2, 1, 1.0), 4).histories)
        # 31
        ```
    """
    check_length(predictor, count(length, "length"))
    require_same_tokens(reference, predictor, "the reference", "the predictor")
    empty = np.zeros((1, 0), np.int32)
    sizes = [predictions(each, empty, None).shape[-1] for each in (reference, predictor)]
    if sizes[0] != sizes[1]:
        raise ValueError(f"The reference has {sizes[0]} tokens, and the predictor has {sizes[1]}.")
    tokens, log_weights, log_p = possible_histories(reference, length)
    log_q = last_rows(predictor, tokens, log_p.shape[1])
    if isinstance(predictor, Language):
        log_q = np.where(np.isnan(log_q), -np.inf, log_q)
    gaps, kl = np.abs(np.exp(log_p) - np.exp(log_q)), np.asarray(relative_entropy(log_p, log_q))
    tv, weights = gaps.sum(axis=1) / 2, np.exp(log_weights)
    worst = tokens[np.argmax(gaps.max(axis=1))]
    outside = mass_outside(tokens, reference, predictor)
    if outside is not None:
        outside = float(
            np.average(outside[np.arange(len(tokens)), lengths(tokens)], weights=weights)
        )
    return ExactError(
        float(gaps.max()),
        float(np.average(tv, weights=weights)),
        # A weight may have underflowed, and 0 times inf would be NaN.
        float(np.inf if np.isposinf(kl).any() else np.average(kl, weights=weights)),
        float(tv.max()),
        float(kl.max()),
        worst[worst != PAD],
        len(tokens),
        outside,
    )


def possible_histories(predictor: Predictor, length: int, limit: int = MAX_HISTORIES) -> Histories:
    """Grown a token at a time, so that only histories of positive probability are counted."""
    check_length(predictor, length)
    tokens, log_weights = np.zeros((1, 0), np.int32), np.zeros(1)
    levels, total = [], 1
    while len(tokens):
        shown = tokens.shape[1]
        # Padded to a bucket, several lengths share one compiled program.
        log_probs = last_rows(predictor, np.asarray(pad_to(tokens, min(bucket(shown), length))))
        alive = _has_law(log_probs, tokens, type(predictor).__name__)
        levels.append((pad_to(tokens, length)[alive], log_weights[alive], log_probs[alive]))
        if shown == length:
            break
        parents, added = np.nonzero(log_probs > -np.inf)
        total += len(parents)
        if total > limit:
            raise ValueError(
                f"There are {total:,} possible histories of up to {shown + 1} tokens, and the "
                f"limit is {limit:,}. Use a length of at most {shown}."
            )
        shape = total, length + log_probs.shape[1]
        check_size(shape, "The histories and their laws", "Lower the length.", MAX_ENTRIES)
        tokens = np.column_stack([tokens[parents], added.astype(np.int32)])
        log_weights = log_weights[parents] + log_probs[parents, added]
    return Histories(*map(np.concatenate, zip(*levels, strict=True)))


def _has_law(log_probs: np.ndarray, tokens: np.ndarray, name: str) -> np.ndarray:
    """Which rows are laws. The others must be all `-inf`: the document has ended."""
    ended = np.isneginf(log_probs).all(axis=1) & (tokens.shape[1] > 0)
    with np.errstate(over="ignore"):
        sums = np.exp(log_probs).sum(axis=1)
    for row in np.flatnonzero(~ended & ~(np.abs(sums - 1) < 1e-3))[:1]:
        raise ValueError(
            f"After the history {tokens[row].tolist()}, the probabilities of {name} sum to "
            f"{sums[row]:.6g}, not 1. next_log_probs must return normalised logs."
        )
    return ~ended


def check_length(predictor: Predictor, length: int) -> None:
    if length > (most := room_of(predictor)):
        raise ValueError(f"length is {length}, and the model's max_length is {most}.")
    if length > MAX_LENGTH:
        raise ValueError(f"length is {length}, and the limit is {MAX_LENGTH}.")
