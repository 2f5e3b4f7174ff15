"""Anything that predicts the next token, and the distance between two such things."""

from typing import NamedTuple, Protocol, runtime_checkable

import numpy as np
from jaxtyping import Array, Bool, Float, Int

from .._inference.language import Language
from .._numerics.logspace import float_dtype, log_normalize
from .._numerics.tables import Table, namespace, on_device
from .._text.labelled import require_same_tokens
from .._text.tokens import PAD, Tokens, as_batch, as_tokens
from .._text.vocabulary import Text
from . import foreign

_ANY_ID = np.iinfo(np.int32).max
_HALF_PRECISION = 0.03
"""How far from 1 a law may sum after its logs were rounded to bfloat16."""


@runtime_checkable
class Predictor(Protocol):
    """A `Language`, a baseline, a transformer or any other object with this one method.

    lmtheory calls a user's own with a 2-D batch of valid ids and no padding, and scales each row
    to sum to 1. If it has a `vocabulary`, a list of the tokens' names, that is checked against the
    names of whatever it is compared with.
    """

    def next_log_probs(
        self, tokens: Int[Array, "*batch time"], /
    ) -> Float[Array, "*batch time+1 vocab"]:
        """Row t is the log-law of the token after the first t. Padding repeats the last row.

        Args:
            tokens: Ids `[..., time]`, padded on the right.

        Returns:
            Log-probabilities `[..., time + 1, vocab]`.
        """
        ...


class Divergence(NamedTuple):
    """A divergence at each position, and which positions count."""

    nats: Float[Array, "*batch time+1"]
    mask: Bool[Array, "*batch time+1"]
    """False over padding, and where the reference has no next token."""

    def mean(self, axis: int | tuple[int, ...] | None = None) -> Float[Array, "..."]:
        """The average over the rows that count.

        Args:
            axis: The axes to average over; by default all.

        Returns:
            The mean, in nats.
        """
        return self.nats.mean(axis=axis, where=self.mask)


def kl(
    reference: Predictor, predictor: Predictor, tokens: Text, *, throw: bool = True
) -> Divergence:
    """How far a predictor is from a reference, after every prefix of some texts.

    This is KL(reference || predictor) between their next-token laws, in nats.

    It is `inf` where the predictor rules out a token that the reference allows, and from
    there on. Tokens that a reference `Language` rules out raise `ImpossibleEvidence`; with
    `throw=False`, or under a trace, their rows are NaN and masked. If either of the two is a
    `Language`, `tokens` may be anything that it encodes.

    Args:
        reference: The predictor that is taken as right, usually a `Language`.
        predictor: The one that is measured.
        tokens: Texts, in any form that `Language.encode` takes.
        throw: Whether impossible input is an error, or is marked with NaN.

    Returns:
        The divergence after each prefix, with a mask of the rows that count, and `.mean()`.

    Example:
        ```python
        fair, bent = (lt.Language(lt.NGramTasks([p])) for p in ([0.5, 0.5], [0.9, 0.1]))
        print(f"{lt.kl(fair, bent, [0, 1, 1]).mean():.3f}")
        # 0.511
        ```
    """
    languages = [model for model in (reference, predictor) if isinstance(model, Language)]
    require_same_tokens(reference, predictor, "the reference", "the predictor")
    ids = languages[0].encode(tokens) if languages else as_tokens(as_batch(tokens), _ANY_ID)
    log_p = predictions(reference, ids, None, throw)
    log_q = predictions(predictor, ids, log_p.shape[-1])
    xp = namespace(ids, log_p, log_q)
    real = xp.concatenate([xp.ones((*ids.shape[:-1], 1), bool), ids != PAD], axis=-1)
    if isinstance(predictor, Language):
        log_q = xp.where(xp.isnan(log_q), -np.inf, log_q)
    mask = real & (log_p > -np.inf).any(axis=-1)
    return Divergence(on_device(relative_entropy(log_p, log_q)), on_device(mask))


def predictions(
    predictor: Predictor, tokens: Tokens, vocab_size: int | None, throw: bool = False
) -> Table:
    """A predictor's rows, checked and normalised, on the host unless they are traced."""
    name = type(predictor).__name__
    if not isinstance(predictor, Predictor):
        raise TypeError(f"A predictor needs a method next_log_probs(tokens), and {name} has none.")
    if isinstance(predictor, Language):
        rows = predictor.next_log_probs(tokens, throw=throw)
        return foreign.with_shape(rows, predictor, tokens, vocab_size)
    is_foreign = foreign.is_foreign(predictor)
    rows = (foreign.call_plainly if is_foreign else foreign.call)(predictor, tokens, vocab_size)
    if rows.dtype == float_dtype() and not is_foreign:
        return rows
    return _as_laws(rows.astype(float_dtype()), name)


def _as_laws(rows: Table, name: str) -> Table:
    """Rows scaled to sum to 1, or a divergence would be off by as much as their sum."""
    if not isinstance(rows, np.ndarray):
        return log_normalize(rows)
    with np.errstate(over="ignore"):
        totals = np.where(np.isneginf(rows).all(axis=-1), 1, np.exp(rows).sum(axis=-1))
    wrong = np.abs(totals - 1) > _HALF_PRECISION
    if wrong.any():  # Logits or plain probabilities.
        raise ValueError(
            f"{name}.next_log_probs must return log-probabilities, but the exponentials of a row "
            f"add up to {totals[wrong][0]:.3g}. Apply log_softmax to logits, or log to a law."
        )
    return rows - np.log(totals)[..., None]


def relative_entropy(log_p: Table, log_q: Table) -> Table:
    """The sum of p log(p / q) over the last axis, with 0 log(0 / q) = 0."""
    xp = namespace(log_p, log_q)
    absent, denied = xp.isneginf(log_p), xp.isneginf(log_q)
    log_ratio = xp.where(absent, 0.0, log_p) - xp.where(denied, 0.0, log_q)
    nats = xp.sum(xp.exp(log_p) * log_ratio, axis=-1)
    return xp.where(xp.any(denied & (log_p > -np.inf), axis=-1), np.inf, nats)
