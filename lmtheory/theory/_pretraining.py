"""What N documents teach: Theorem 10 and Corollary 11 of Jiao et al. (2026)."""

import math
from typing import Any

import numpy as np
from jaxtyping import ArrayLike

from .._arguments.limits import positive, require, require_float64, spell
from .._arguments.tables import TableLike, as_known_table, check_shape
from .._language.language import Language
from .._predictors.counts import CountPredictor
from .._predictors.predictor import Predictor, room_of
from .._predictors.responses import last_rows
from .._reader.errors import no_marking
from .._searches.histories import (
    MAX_ENTRIES,
    MAX_HISTORIES,
    check_length,
    possible_histories,
)
from .._text.batch import bucket
from .._text.labelled import require_same_tokens
from .._text.tokens import as_corpus, lengths, pad_to
from .._text.vocabulary import Text
from ..nn import Transformer
from ..nn._construction.separation import greatest_norm, least_gap
from . import _responses
from ._check import Assumption, Check, Term, make_check
from ._responses import largest

_LOOKUPS = 2**14
_WALKS = 256


def check_pretraining(
    language: Language,
    corpus: Any,
    predictor: Predictor | None = None,
    *,
    prompt: Text | None = None,
    response_length: int | None = None,
    delta: float = 0.05,
    constant: float = 1.0,
    embeddings: TableLike | None = None,
) -> Check:
    """Check Theorem 10: a model that fits enough documents is near the language everywhere.

    The error is the largest |p(t | h) - q(t | h)| over the tokens t and possible histories h.

    With probability 1 - delta over N documents of n tokens, the printed bound is `constant` times
    V^(n+2) / (N n)^(1/4) + sqrt(ln(1 / delta) / (N n)). The corrected one is that of the count
    estimator, sqrt(ln(2 H V / delta) / (2 N_h)), at the least visited of the H histories.

    With a `prompt` and a `response_length` r it is Corollary 11: the error is over all responses,
    and both bounds are r times as large. The limit is 2^22 histories.

    Args:
        language: The law q of the documents.
        corpus: Independent draws from it, as a `Sample`, padded ids or a ragged list of ids.
        predictor: p, by default the count estimator, which minimises the loss of Equation 3. Both
            bounds add its distance from that estimator.
        prompt: A text, which with the response may have at most n tokens.
        response_length: The number of tokens in a response.
        delta: The probability that a bound fails.
        constant: The factor that the theorem's O(.) hides.
        embeddings: `[token, width]`, for Assumption 9. By default a `Transformer`'s own, or else
            unit vectors.

    Returns:
        The error, both bounds, and whether each applies.
    """
    require_float64("lt.theory")
    require(language, Language, "language")
    require_same_tokens(language, predictor, "the language", "the predictor")
    constant, size = positive(constant, "constant"), language.vocab_size
    if positive(delta, "delta") >= 1:
        raise ValueError(f"delta must lie between 0 and 1, but is {delta}.")
    if (prompt is None) != (response_length is None):
        raise ValueError("Give both of prompt= and response_length=, or neither.")
    documents = as_corpus(corpus, size)
    num, length = documents.shape
    radius, gap = _separation(embeddings, predictor, size)
    _responses.require_possible(language, documents)
    _refuse_a_large_tree(language, length - 1)

    counts = CountPredictor(documents, size)
    histories = possible_histories(language, length - 1)
    truth, estimate = np.exp(histories.log_probs), np.exp(last_rows(counts, histories.tokens, size))
    visits = np.concatenate(
        [
            np.asarray(counts.visits(part))[:, -1]
            for part in np.array_split(histories.tokens, -(-len(truth) // _LOOKUPS))
        ]
    )
    each = count_bound(visits, len(truth), size, delta)
    log_bounds = np.array(
        [log_printed_bound(size, length, num, delta, constant), np.log(each.max())]
    )
    log_floor = float((histories.log_weights[:, None] + histories.log_probs).min())
    constants = {
        "documents": num,
        "length": length,
        "histories": len(truth),
        "least_visits": int(visits.min()),
        "token_error": largest(estimate - truth),
        "tightest_ratio": float((np.abs(estimate - truth).max(axis=1) / each).max()),
        "log_floor": log_floor,
        "token_radius": radius,
        "token_gap": gap,
    }

    title = "Pretraining (Theorem 10)"
    if prompt is None or response_length is None:
        laws = estimate if predictor is None else _next_laws(predictor, histories.tokens, size)
    else:
        title = "Pretraining, for whole responses (Corollary 11)"
        tokens = _responses.one_text(language, prompt)
        constants["response_length"] = r = _responses.response_length(language, response_length)
        if len(tokens) + r > length:
            raise ValueError(
                f"The prompt and the response take {len(tokens) + r} tokens, but the documents "
                f"have at most {length}."
            )
        with no_marking():
            truth = _responses.law(language, tokens, r)
        estimate = _responses.predicted(counts, language, tokens, r)
        laws = (
            estimate if predictor is None else _responses.predicted(predictor, language, tokens, r)
        )
        log_bounds += math.log(r)
    return make_check(
        title,
        laws - truth,
        {
            "optimisation": Term.measured(largest(laws - estimate)),
            "estimation": Term(largest(estimate - truth), *log_bounds),
        },
        constants,
        {
            "separable tokens (9)": Assumption(
                gap > 0,
                "two tokens have the same embedding.",
                printed_only=True,
                by_construction=embeddings is None and not isinstance(predictor, Transformer),
            ),
            "floor b > 0": Assumption(
                log_floor > -math.inf,
                "some token is impossible after some history. Only the printed bound needs this.",
                printed_only=True,
            ),
        },
        confidence=f"each bound may fail for a share {delta:g} of corpora.",
    )


def log_printed_bound(
    vocab_size: int, length: int, documents: int, delta: float, constant: float = 1.0
) -> float:
    """Theorem 10."""
    log_tokens = math.log(documents * length)
    capacity = (length + 2) * math.log(vocab_size) - log_tokens / 4
    luck = (math.log(-math.log(delta)) - log_tokens) / 2
    return math.log(constant) + float(np.logaddexp(capacity, luck))


def count_bound(visits: ArrayLike, histories: int, vocab_size: int, delta: float) -> np.ndarray:
    """Hoeffding's inequality for each history, which is `inf` where there is no visit."""
    with np.errstate(divide="ignore"):
        return np.sqrt(math.log(2 * histories * vocab_size / delta) / (2.0 * np.asarray(visits)))


def _refuse_a_large_tree(language: Language, length: int) -> None:
    """Listing the histories finds their limit only after scoring many, so estimate them first.

    On a walk that picks among the possible tokens evenly, the product of their numbers has the
    number of histories as its mean. By Markov's inequality, a tree within the limit lets three
    quarters of the walks pass twice the limit less than once in 10^14.
    """
    check_length(language, length)
    size, rng = language.vocab_size, np.random.default_rng(0)
    limit = min(MAX_HISTORIES, MAX_ENTRIES // (length + size))
    if size**length <= 2 * limit:
        return
    tokens, products = np.zeros((_WALKS, 0), np.int32), np.ones(_WALKS)
    for shown in range(length):
        padded = np.asarray(pad_to(tokens, min(bucket(shown), length)))
        possible = last_rows(language, padded) > -np.inf
        # The cap keeps a long walk's product finite, and is far above any limit.
        products = np.minimum(products * possible.sum(axis=1), 1e100)
        if (estimate := np.sort(products)[_WALKS // 4]) > 2 * limit:
            raise ValueError(
                f"The possible histories of {shown + 1} tokens are estimated at "
                f"{spell(int(estimate))}, and the limit is {limit:,}. Use shorter documents."
            )
        picked = np.argmax(np.where(possible, rng.random(possible.shape), -1.0), axis=1)
        tokens = np.column_stack([tokens, picked.astype(np.int32)])


def _next_laws(predictor: Predictor, tokens: np.ndarray, size: int) -> np.ndarray:
    if tokens.shape[1] > (most := room_of(predictor)):
        raise ValueError(
            f"The histories have up to {tokens.shape[1]} tokens, and the predictor's max_length is "
            f"{most}."
        )
    laws = np.exp(last_rows(predictor, tokens, size))
    if isinstance(predictor, Language):  # It gives nothing to what follows a text it rules out.
        return np.nan_to_num(laws)
    for row in np.flatnonzero(np.isnan(laws).any(axis=1))[:1]:
        history = tokens[row, : lengths(tokens[row])].tolist()
        raise ValueError(f"After the history {history}, {type(predictor).__name__} returned NaN.")
    return laws


def _separation(
    embeddings: TableLike | None, predictor: Predictor | None, size: int
) -> tuple[float, float]:
    """alpha and beta."""
    if embeddings is None and isinstance(predictor, Transformer):
        # The last row is the start token's, which is not in the vocabulary.
        embeddings = np.asarray(predictor.embedding)[:-1]
    if embeddings is None:
        return 1.0, math.sqrt(2)
    points = as_known_table(embeddings, "embeddings")
    check_shape(points, "embeddings", token=size, width=None)
    if not np.isfinite(points).all():
        raise ValueError("embeddings must be finite.")
    return greatest_norm(points), least_gap(points)
