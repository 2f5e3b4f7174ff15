"""The law of the response under any predictor, and its distance from a reader's."""

import numpy as np
from jaxtyping import Float, Int

from .._arguments.limits import check_size, count
from .._language.language import Language
from .._language.responses import check_responses
from .._predictors.predictor import Predictor
from .._predictors.responses import response_laws
from .._reader.errors import no_marking
from .._text.labelled import require_same_tokens
from .._text.tokens import PAD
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
    """Any predictor's, in the same order."""
    require_same_tokens(language, predictor, "the language", "the predictor")
    shape = language.vocab_size ** (length - 1), len(tokens) + length - 1
    check_size(shape, "The predictor's input", "Use a shorter response.", MAX_TOKENS)
    if isinstance(predictor, Language):
        with no_marking("That is in the predictor, which so has no law of the response."):
            predictor.posterior(tokens)
    probs = np.exp(response_laws(predictor, language, tokens[None], length)[0])
    # Looser than in `require_whole`, as a model may work in float32. `not <` also catches NaN.
    if not abs(probs.sum() - 1) < 1e-3:
        raise ValueError(
            f"Over the responses to this prompt, the probabilities of {type(predictor).__name__} "
            f"sum to {probs.sum():.6g}, not 1."
        )
    return probs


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
