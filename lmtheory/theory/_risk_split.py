"""Equation 8 of Jiao et al. (2026): whether a model's corpus, training or size is to blame."""

import math
from typing import Any, NamedTuple

import jax
import numpy as np

from .._arguments.limits import count, require, require_float64
from .._language.language import Language
from .._predictors.counts import CountPredictor
from .._predictors.predictor import Predictor, predictions
from .._searches.histories import exact_error
from .._text.tokens import PAD, as_corpus, lengths
from ..nn import Recurrent, Transformer, train
from . import _responses
from ._information import parts_of

_ROUNDS = 1000, 4000, 16_000


class RiskSplit(NamedTuple):
    """Equation 8 of Jiao et al. (2026), in nats a token. The last three add up to the first."""

    risk: float
    """R(p^): the mean KL from the language to the predictor, exactly."""
    generalisation: float
    """R - R^ for the predictor, less the same for the reference. Equation 8 bounds this by twice
    the largest |R - R^| in the class."""
    optimisation: float
    """R^(p^) - R^(reference). Equation 8 drops it, as it is at most 0 for a true minimiser."""
    approximation: float
    """R(reference), which is at least the class's least risk."""


def split_risk(
    language: Language,
    corpus: Any,
    predictor: Predictor,
    *,
    reference: Predictor | None = None,
    steps: int | None = None,
    seed: int = 0,
) -> RiskSplit:
    """Say whether a trained model's error is due to its corpus, its training or its size.

    R(p) is the mean of log(q / p) over the language's tokens, and R^(p) that over the corpus's.
    The limit is 2^22 histories.

    Args:
        language: The law q of the documents.
        corpus: What the model was trained on, as a `Sample`, padded ids or a ragged list of ids.
        predictor: The trained model p^.
        reference: The best known member of the model's class. For a `Transformer` or a `Recurrent`
            it is by default a copy that is trained on with the language's exact laws, if that does
            better. For a `CountPredictor` it is q. Nothing is known of any other class, so without
            a reference `optimisation` and `approximation` are NaN.
        steps: The updates that this copy is trained for. By default it gets 1,000, then 4,000 and
            then 16,000, until its risk is under 5% of the model's or has nearly stopped falling.
        seed: The seed of that training.

    Returns:
        The risk, and three terms that add up to it.
    """
    require_float64("lt.theory")
    require(language, Language, "language")
    documents = as_corpus(corpus, language.vocab_size)
    _responses.require_possible(language, documents)

    def log_likelihood(model: Predictor) -> float:
        total = 0.0
        for part in np.array_split(documents, parts_of(documents, language)):
            rows = np.asarray(predictions(model, part[:, :-1], language.vocab_size))
            total += np.take_along_axis(rows, part[..., None], 2)[part != PAD].sum()
        return float(total / lengths(documents).sum())

    truth = log_likelihood(language)

    def risks(model: Predictor, name: str) -> tuple[float, float]:
        risk = exact_error(language, model, documents.shape[1] - 1).kl
        if risk == np.inf:
            raise ValueError(f"The {name} rules out a token that the language allows, so R is inf.")
        return risk, truth - log_likelihood(model)

    risk, empirical = risks(predictor, "predictor")
    if reference is not None:
        least, on_corpus = risks(reference, "reference")
    elif isinstance(predictor, Transformer | Recurrent):
        key = jax.random.key(count(seed, "seed"))
        # The model is a member of its own class, so it is the reference until a copy does better.
        best, least, on_corpus = predictor, risk, empirical
        for more in _ROUNDS if steps is None else [count(steps, "steps", 1)]:
            options = {"length": documents.shape[1] - 1, "steps": more, "progress": False}
            model = train(
                best, language, key=jax.random.fold_in(key, more), targets="exact", **options
            ).model
            before, found = least, risks(model, "reference")
            if found[0] < least:
                best, (least, on_corpus) = model, found
            # A short run may not get past a plateau, so it alone shows no limit of the class.
            if least < 0.05 * risk or (more > _ROUNDS[0] and least > 0.8 * before):
                break
    elif isinstance(predictor, CountPredictor):  # Its class has every table, and so q.
        least = on_corpus = 0.0
    else:
        return RiskSplit(risk, risk - empirical, math.nan, math.nan)
    return RiskSplit(risk, (risk - empirical) - (least - on_corpus), empirical - on_corpus, least)
