"""Anything that predicts the next token, and the distance between two such things."""

import math
import sys
from typing import Any, NamedTuple, Protocol, runtime_checkable

import jax
import numpy as np
from jaxtyping import Array, Bool, Float, Int

from .._arguments.limits import kind_of
from .._arguments.ours import is_foreign
from .._arguments.tables import Table, is_traced, namespace, on_device
from .._execution.options import Execution
from .._language.language import (
    Language,
    TaskIds,
    require_own_tasks,
    require_possible,
    task_of_each,
)
from .._language.masks import Where, counted_rows
from .._numerics.logspace import float_dtype, log_normalize
from .._text.labelled import require_same_tokens
from .._text.prompt import Prompt
from .._text.tokens import Tokens, as_batch, as_tokens
from .._text.vocabulary import Text
from . import foreign
from .parts import in_parts

_ANY_ID = np.iinfo(np.int32).max
_HALF_PRECISION = 0.03
"""How far from 1 a law may sum after its logs were rounded to bfloat16."""


@runtime_checkable
class Predictor(Protocol):
    """A `Language`, a baseline, a transformer or any other object with this one method.

    lmtheory calls a user's own with 2-D batches of valid ids and no padding, and scales each row
    to sum to 1. A row that is more than 0.03 off, as logits would be, is refused. If the predictor
    has a `vocabulary`, a list of the tokens' names, that is checked against the names of whatever
    it is compared with. The default names "0", "1", ... count too.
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


@runtime_checkable
class _Restricted(Protocol):
    """A predictor whose laws were scaled up from a part of a larger vocabulary."""

    def outside(self, tokens: Int[Array, "*batch time"], /) -> Float[Table, "*batch time+1"]: ...


class Divergence(NamedTuple):
    """A divergence at each position, and which positions count."""

    nats: Float[Array, "*batch time+1"]
    mask: Bool[Array, "*batch time+1"]
    """False over padding, after `eos`, outside `where`, and where the reference has ruled the
    text out."""
    impossible: Bool[Array, "*batch time+1"]
    """The rows of the texts that the reference has ruled out, which have no divergence."""
    outside: Float[Array, "*batch time+1"] | None
    """The probability that a pretrained model gave to tokens that are not the language's. `nats`
    is for what is left, scaled up, and means little where this is large. For others it is None."""

    @property
    def left_out(self) -> Float[Array, ""]:
        """The share of the texts' rows that the reference has ruled out."""
        return self.impossible.mean(where=self.mask | self.impossible)

    def mean(
        self, axis: int | tuple[int, ...] | None = None, *, possible_only: bool = False
    ) -> Float[Array, "..."]:
        """The average over the texts' rows. It is NaN if the reference has ruled one of them out.

        Args:
            axis: The axes to average over; by default all.
            possible_only: Whether to average over the other rows. Report `left_out` beside it.

        Returns:
            The mean, in nats.
        """
        counted = self.mask if possible_only else self.mask | self.impossible
        return self.nats.mean(axis=axis, where=counted)


def kl(
    reference: Predictor,
    predictor: Predictor,
    tokens: Text,
    *,
    where: Where = None,
    task: TaskIds | None = None,
    throw: bool = True,
) -> Divergence:
    """How far a predictor is from a reference, after every prefix of some texts.

    This is KL(reference || predictor) between their next-token laws, in nats.

    It is `inf` where the predictor rules out a token that the reference allows, and from
    there on. Tokens that a reference `Language` rules out raise `ImpossibleEvidence`; with
    `throw=False`, or under a trace, their rows are NaN, and so is a mean over them. If either of
    the two is a `Language`, `tokens` may be anything that it encodes, and outside `jit` the texts
    are read in parts that fit its memory budget.

    Args:
        reference: The predictor that is taken as right, usually a `Language`.
        predictor: The one that is measured.
        tokens: Texts, in any form that `Language.encode` takes.
        where: Which tokens count: "answers", "responses", or a function from tokens to booleans of
            the same shape. Token t goes with row t, and the row after the last token is left out.
        task: The task to tell the reference, which must be a `Language`, or one for each text.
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
    require_predictor(reference)
    require_predictor(predictor)
    languages = [model for model in (reference, predictor) if isinstance(model, Language)]
    require_same_tokens(reference, predictor, "the reference", "the predictor")
    ids = ids_for(languages[0] if languages else reference, tokens)
    run = languages[0].execution if languages else Execution()
    *batch, time = ids.shape
    texts = ids.reshape(math.prod(batch), time)

    chosen = counted_rows(where, ids, next(iter(languages), None)).reshape(len(texts), time + 1)
    if task is not None and not isinstance(reference, Language):
        raise TypeError(f"task= is told to the reference, and {kind_of(reference)} has no tasks.")
    told: Any = None if task is None else task_of_each(languages[0], task, ids)

    def compare(rows: Any) -> tuple[Divergence, Any]:
        part = texts[rows]
        if told is None:
            log_p = predictions(reference, part, None, run=run)
        else:
            log_p = languages[0].next_log_probs(part, task=told[rows], throw=False)
            log_p = namespace(log_p).asarray(log_p)
        log_q = predictions(predictor, part, log_p.shape[-1], run=run)
        xp = namespace(part, log_p, log_q)
        if isinstance(predictor, Language):
            # A language gives NaN once it has ruled the text out. As `-inf`, that makes the
            # divergence infinite from there on.
            log_q = xp.where(xp.isnan(log_q), -np.inf, log_q)
        ruled_out = xp.isnan(log_p).any(axis=-1)
        # The row after `eos` is all `-inf`. It predicts nothing, and must not count as a 0.
        mask = chosen[rows] & ~ruled_out & (log_p > -np.inf).any(axis=-1)
        outside = mass_outside(part, reference, predictor)
        fields: Any = relative_entropy(log_p, log_q), mask, chosen[rows] & ruled_out, outside
        return Divergence(*fields), ruled_out  # Known parts stay on the host until they are joined.

    if is_traced((texts, reference, predictor, chosen, told)):
        found = compare(slice(None))
    else:  # Two laws for each row, and what it takes to compare them.
        size = 8 * (time + 1) * (languages[0].vocab_size if languages else 1)
        found = in_parts(compare, len(texts), run.room // size)
    result, ruled_out = jax.tree.map(lambda x: x.reshape(*batch, time + 1), found)
    if throw and task is not None:
        require_own_tasks(languages[0], ruled_out, ids, task)
    elif throw and isinstance(reference, Language):
        require_possible(reference, ~ruled_out.any(axis=-1), ids)
    return jax.tree.map(on_device, result)


def mass_outside(tokens: Tokens, *predictors: Any) -> Float[np.ndarray, "*batch time+1"] | None:
    """The most probability that one of them dropped from each row, or None if none drops any."""
    each = [x.outside(on_device(tokens)) for x in predictors if isinstance(x, _Restricted)]
    return np.max(each, axis=0).astype(float_dtype()) if each else None


def predictions(
    predictor: Predictor,
    tokens: Tokens,
    vocab_size: int | None,
    throw: bool = False,
    run: Execution | None = None,
) -> Table:
    """A predictor's rows, checked and normalised, on the host unless they are traced."""
    name = type(predictor).__name__
    require_predictor(predictor)
    if isinstance(predictor, Language):
        rows = predictor.next_log_probs(tokens, throw=throw)
        return foreign.with_shape(rows, predictor, tokens, vocab_size)
    if is_foreign(predictor):
        rows = foreign.call_plainly(predictor, tokens, vocab_size, run or Execution())
    elif (rows := foreign.call(predictor, tokens, vocab_size)).dtype == float_dtype():
        return rows
    return require_laws(rows.astype(float_dtype()), f"{name}.next_log_probs")


def require_predictor(thing: Any) -> None:
    if isinstance(thing, type):
        raise TypeError(f"{thing.__name__} is a class. Pass a predictor that is made from it.")
    if isinstance(thing, Predictor):
        return
    need = "A predictor needs a method next_log_probs(tokens)"
    if isinstance(owner := getattr(thing, "__self__", None), Predictor):
        raise TypeError(f"{need}. Pass the {type(owner).__name__} itself, not one of its methods.")
    if isinstance(getattr(thing, "model", None), Predictor):
        raise TypeError(f"{need}, and {type(thing).__name__} has none. Pass its .model.")
    if isinstance(getattr(thing, "model", thing), list | tuple):
        raise TypeError(f"{need}. Pass one model here, and not several or the run that has them.")
    if hasattr(thing, "as_predictor"):
        raise TypeError(f"{need}. Pass what the model's as_predictor(words) returns.")
    way_round = (
        " Wrap a function from ids [batch, time] to log-probabilities [batch, time + 1, vocab] "
        "as types.SimpleNamespace(next_log_probs=function)."
    )
    raise TypeError(f"{need}, and {type(thing).__name__} has none.{way_round * callable(thing)}")


def check_comparable(language: Language, predictor: Predictor, texts: Tokens) -> None:
    """Refuse what is no predictor of this language's tokens, which these texts are made of."""
    require_predictor(predictor)
    require_same_tokens(language, predictor, "the language", "the predictor")
    if (size := vocab_size_of(predictor, texts)) != language.vocab_size:
        raise ValueError(
            f"The language has {language.vocab_size} tokens, counting any delimiter, and "
            f"{type(predictor).__name__}.next_log_probs gives a law over {size}."
        )


def vocab_size_of(predictor: Any, texts: Tokens) -> int:
    """A user's predictor need not state it, so that is shown the first of some texts."""
    if is_foreign(predictor):
        return predictions(predictor, texts[:1], None).shape[-1]
    return predictor.vocab_size


def ids_for(predictor: Any, texts: Text) -> Tokens:
    """Checked ids. Only a `Language` reads names, and others need not state their vocabulary."""
    if isinstance(predictor, Language):
        return predictor.encode(texts)
    if isinstance(texts, str | Prompt) or (
        isinstance(texts, list | tuple) and any(isinstance(x, str | Prompt) for x in texts)
    ):
        name = type(predictor).__name__
        raise TypeError(f"A {name} reads ids. Turn text into ids with language.encode.")
    return as_tokens(as_batch(texts), _ANY_ID if is_foreign(predictor) else predictor.vocab_size)


def room_of(predictor: Predictor) -> int:
    """The most tokens that it reads. A predictor need not have a `max_length`."""
    most = getattr(predictor, "max_length", None)
    return sys.maxsize if most is None else most


def require_room(predictor: Predictor, prompt: int, response: int) -> None:
    """Refuse a response past the predictor's context. Its last token need not be read."""
    if (needed := prompt + response - 1) > (most := room_of(predictor)):
        raise ValueError(
            f"To follow a prompt of {prompt:,} tokens with {response:,} more, the predictor must "
            f"read {needed:,}, and its max_length is {most:,}. Shorten the prompt or the response, "
            "or use a model with a larger max_length."
        )


def require_laws(rows: Table, method: str) -> Any:
    """Rows scaled to sum to 1, or a divergence would be off by as much as their sum."""
    if not isinstance(rows, np.ndarray):
        return log_normalize(rows)
    with np.errstate(over="ignore"):
        # A row with no probability at all says that the text has ended, and passes.
        totals = np.where(np.isneginf(rows).all(axis=-1), 1, np.exp(rows).sum(axis=-1))
    wrong = np.abs(totals - 1) > _HALF_PRECISION
    if wrong.any():  # Logits or plain probabilities.
        raise ValueError(
            f"{method} must return log-probabilities, but the exponentials of a row "
            f"add up to {totals[wrong][0]:.3g}. Apply log_softmax to logits, or log to a law."
        )
    return rows - np.log(totals)[..., None]


def relative_entropy(log_p: Table, log_q: Table) -> Table:
    """The sum of p log(p / q) over the last axis, with 0 log(0 / q) = 0."""
    xp = namespace(log_p, log_q)
    absent, denied = xp.isneginf(log_p), xp.isneginf(log_q)
    # The infinities are taken out first. A `where` on the result would leave NaN in the gradient.
    log_ratio = xp.where(absent, 0.0, log_p) - xp.where(denied, 0.0, log_q)
    nats = xp.sum(xp.exp(log_p) * log_ratio, axis=-1)
    return xp.where(xp.any(denied & (log_p > -np.inf), axis=-1), np.inf, nats)
