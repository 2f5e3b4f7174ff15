"""What a fit aims at: the texts' own tokens, or a model's laws on the tokens that are allowed."""

import math
from typing import Any, NamedTuple

import numpy as np
from jaxtyping import Bool, Float, Int

from .._arguments.limits import check_size
from .._language.language import Language, require_possible
from .._language.masks import Where, counted_rows
from .._predictors.parts import in_parts
from .._predictors.predictor import check_comparable, mass_outside, predictions
from .._reader.errors import no_marking
from .._text.tokens import PAD, locate, longest
from .._text.vocabulary import Text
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


class Corpus(NamedTuple):
    """Some texts, and what should be predicted along them."""

    tokens: Ids
    targets: Targets | None
    """None if it is simply every token, whose likelihood has a faster route."""
    aims: list[Aim]
    """One for each model."""

    @property
    def entropy(self) -> float:
        return sum(x.entropy for x in self.aims) / max(len(self.aims), 1)

    @property
    def outside(self) -> float | None:
        kept = [(1 - x.outside) * (1 - x.ruled_out) for x in self.aims]
        return 1 - float(np.mean(kept)) if kept else None

    def excess(self, cross_entropies: list[float]) -> Float[np.ndarray, " step"]:
        """The losses as users see them, which for a model are KLs."""
        return np.maximum(np.array(cross_entropies) - self.entropy, 0.0)


def read_corpus(
    language: Language,
    models: list[Any] | None,
    where: Where,
    by_rows: bool,
    texts: Text,
    name: str,
) -> Corpus:
    try:
        ids = np.asarray(language.encode(texts))
    except (TypeError, ValueError) as error:
        error.add_note(f"That is in {name}.")
        raise
    flat = ids.reshape(math.prod(ids.shape[:-1]), ids.shape[-1])
    if not len(flat) or (models is None and not longest(flat)):
        raise ValueError(f"{name} holds no text.")
    advice = (
        f"So the start rules out a text of {name}, and a fit cannot mend that, because zeros stay "
        "zeros. Give that token some probability in the start, or leave the text out."
    )
    with no_marking(advice):
        require_possible(language, np.asarray(language.log_prob(ids)) != -np.inf, ids)
    if models is None:
        return Corpus(flat, _of_text(language, flat, where) if by_rows else None, [])
    aims = _of_models(language, models, flat, where)
    # A cross-entropy is linear in its target, so fitting the mean law lowers the mean KL.
    return Corpus(flat, np.mean([x.targets for x in aims], axis=0), aims)


def _of_text(language: Language, tokens: Ids, where: Where) -> Targets:
    """Each token that counts, as a law that is sure of it."""
    check_size((*tokens.shape, language.vocab_size), "The texts' laws", _REMEDY, _MOST_NUMBERS)
    following = np.pad(tokens, ((0, 0), (0, 1)), constant_values=PAD)
    if where is not None:
        following = np.where(counted_rows(where, tokens, language), following, PAD)
    return (following[..., None] == np.arange(language.vocab_size)).astype(np.float64)


def _of_models(language: Language, models: list[Any], tokens: Ids, where: Where) -> list[Aim]:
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
