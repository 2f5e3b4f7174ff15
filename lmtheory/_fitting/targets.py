"""What a fit to a model aims at: the model's laws, on the tokens that the language allows."""

from typing import Any, NamedTuple

import numpy as np
from jaxtyping import Bool, Float, Int

from .._arguments.limits import check_size
from .._language.language import Language
from .._language.masks import Where, counted_rows
from .._predictors.parts import in_parts
from .._predictors.predictor import check_comparable, mass_outside, predictions
from .._text.tokens import PAD, locate
from .objective import Targets

Ids = Int[np.ndarray, "text time"]

_MOST_NUMBERS = 2**27
_REMEDY = "Fit to fewer or shorter texts."


class Aim(NamedTuple):
    targets: Targets
    entropy: float
    """Of a row, on average. The cross-entropy less this is the KL."""
    outside: float
    """The mean probability that a pretrained model gave to tokens that are not the language's."""
    ruled_out: float
    """The mean share of the rest that was on tokens which the language does not allow there."""


def of_text(language: Language, tokens: Ids, where: Where) -> Targets:
    """Each token that counts, as a law that is sure of it."""
    check_size((*tokens.shape, language.vocab_size), "The texts' laws", _REMEDY, _MOST_NUMBERS)
    following = np.pad(tokens, ((0, 0), (0, 1)), constant_values=PAD)
    if where is not None:
        following = np.where(counted_rows(where, tokens, language), following, PAD)
    return (following[..., None] == np.arange(language.vocab_size)).astype(np.float64)


def of_models(language: Language, models: list[Any], tokens: Ids, where: Where) -> list[Aim]:
    shape = len(models), len(tokens), tokens.shape[1] + 1, language.vocab_size
    check_size(shape, "The models' laws", _REMEDY, _MOST_NUMBERS)
    for model in models:
        check_comparable(language, model, tokens)
    # Zeros stay zeros, so the start says what every fit will allow. After `eos` that is nothing.
    allowed = np.asarray(language.next_log_probs(tokens)) > -np.inf
    counted = np.asarray(counted_rows(where, tokens, language)) & allowed.any(axis=2)
    return [_aim(language, model, tokens, allowed, counted) for model in models]


def _aim(
    language: Language,
    model: Any,
    tokens: Ids,
    allowed: Bool[np.ndarray, "text row vocab"],
    counted: Bool[np.ndarray, "text row"],
) -> Aim:
    def read(rows: np.ndarray) -> tuple[Float[np.ndarray, "part row vocab"], Any]:
        part = tokens[rows]
        laws = predictions(model, part, language.vocab_size, throw=True, run=language.execution)
        return np.asarray(laws, np.float64), mass_outside(part, model)

    most = language.execution.room // (8 * allowed[0].size)
    log_probs, outside = in_parts(read, len(tokens), most)
    probs = np.where(allowed & counted[..., None], np.exp(log_probs), 0.0)
    masses = probs.sum(axis=2)
    for text, row in np.argwhere(counted & ~(masses > 0))[:1]:
        fault = (
            "holds NaN" if np.isnan(masses[text, row]) else "has no token that the language allows"
        )
        raise ValueError(f"The model's law {fault}, before {locate([int(text), int(row)])}.")
    probs /= np.where(counted, masses, 1.0)[..., None]
    entropy = -np.sum(probs * np.log(np.where(probs > 0, probs, 1.0))) / counted.sum()
    outside = 0.0 if outside is None else float(outside[counted].mean(dtype=np.float64))
    return Aim(probs, float(entropy), outside, max(1 - float(masses[counted].mean()), 0.0))
