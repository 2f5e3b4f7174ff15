"""The law of the response under any predictor, and its distance from a reader's."""

import contextlib
from collections.abc import Iterator

import numpy as np
from jaxtyping import Float, Int

from .._arguments.limits import check_size, count
from .._language.language import Language
from .._language.responses import check_responses
from .._predictors.predictor import Predictor
from .._reader.errors import ImpossibleEvidence
from .._searches.histories import last_rows, room_of
from .._text.batch import bucket
from .._text.labelled import require_same_tokens
from .._text.tokens import PAD, pad_to
from .._text.vocabulary import Text
from ._check import Term

MAX_TOKENS = 2**28

Law = Float[np.ndarray, " response"]


def one_text(language: Language, prompt: Text) -> Int[np.ndarray, " time"]:
    tokens = language.encode(prompt)
    if not isinstance(tokens, np.ndarray):
        raise TypeError("The prompt is traced, but a check needs its values. Call it outside jit.")
    if tokens.ndim != 1:
        raise ValueError(f"A check takes one prompt, but got a batch of shape {tokens.shape[:-1]}.")
    return tokens[tokens != PAD]


@contextlib.contextmanager
def no_marking(advice: str = "") -> Iterator[None]:
    """A check has no `throw=False` to offer for impossible evidence, so it gives this advice."""
    try:
        yield
    except ImpossibleEvidence as error:
        cause = str(error).partition(" With throw=False")[0]
        where = error.sequence, error.position, error.token
        raise ImpossibleEvidence(f"{cause} {advice}".rstrip(), *where) from None


def require_possible(language: Language, documents: Int[np.ndarray, "document time"]) -> None:
    for row in np.flatnonzero(np.isneginf(language.log_prob(documents)))[:1]:
        with no_marking():
            language.posterior(documents[: row + 1])  # Raises, with the position and the token.


def response_length(language: Language, length: int) -> int:
    return check_responses(language.vocab_size, count(length, "response_length", 1), ())


def law(language: Language, tokens: np.ndarray, length: int, task: int | None = None) -> Law:
    """The Bayes reader's, in lexicographic order."""
    probs = np.exp(np.asarray(language.all_response_log_probs(tokens, length, task=task))).ravel()
    require_whole(probs, len(tokens) + length)
    return probs


def require_whole(laws: Float[np.ndarray, "*batch response"], length: int) -> None:
    if not (np.abs(laws.sum(axis=-1) - 1) < 1e-6).all():
        raise ValueError(f"This language's documents end before {length} tokens.")


def predicted(predictor: Predictor, language: Language, tokens: np.ndarray, length: int) -> Law:
    """One pass for each prefix of a response. A response that ends early is filled with `eos`."""
    require_same_tokens(language, predictor, "the language", "the predictor")
    size, longest = language.vocab_size, len(tokens) + length - 1
    if longest > (most := room_of(predictor)):
        raise ValueError(
            f"The prompt and all but the last token of a response take {longest} tokens, and the "
            f"predictor's max_length is {most}."
        )
    shape = size ** (length - 1), longest
    check_size(shape, "The predictor's input", "Use a shorter response.", MAX_TOKENS)
    log_probs = np.zeros(1)
    for shown in range(length):
        (live,) = np.nonzero(log_probs > -np.inf)
        prefixes = (live[:, None] // size ** np.arange(shown)[::-1] % size).astype(np.int32)
        texts = np.column_stack([np.tile(tokens, (len(live), 1)), prefixes])
        padded = np.asarray(pad_to(texts, min(bucket(longest), most)))
        found = last_rows(predictor, padded, size, shape[0])
        if isinstance(predictor, Language) and not shown and np.isnan(found).any():
            with no_marking("That is in the predictor, which so has no law of the response."):
                predictor.posterior(tokens)
        if language.eos is not None:
            ended = (texts == language.eos).any(axis=1)
            found[ended] = np.where(np.arange(size) == language.eos, 0.0, -np.inf)
        for row in np.flatnonzero(~(found > -np.inf).any(axis=1))[:1]:
            raise ValueError(
                f"After the prompt and the tokens {prefixes[row].tolist()}, the probabilities of "
                f"{type(predictor).__name__} sum to {np.exp(found[row]).sum():.6g}, not 1."
            )
        rows = np.full((len(log_probs), size), -np.inf)
        rows[live] = found
        log_probs = (log_probs[:, None] + rows).ravel()
    return np.exp(log_probs)


def distance(
    predictor: Predictor | None, language: Language, tokens: np.ndarray, length: int, reader: Law
) -> tuple[Law, dict[str, Term]]:
    """The predictor's law less the reader's, and the term that both bounds gain for it."""
    gaps = np.zeros_like(reader)
    if predictor is not None:
        gaps = predicted(predictor, language, tokens, length) - reader
    return gaps, {"pretraining": Term.measured(largest(gaps))}


def largest(gaps: Law) -> float:
    return float(np.abs(gaps).max())
