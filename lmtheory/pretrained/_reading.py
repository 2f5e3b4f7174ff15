"""From a model's scores to what its Bayes reader makes of a prompt."""

import warnings
from collections.abc import Sequence
from typing import Literal, NamedTuple

import jax
import numpy as np
from jaxtyping import Bool, Float, Int

from .._evaluation.teaching import MAX_SUBSETS, Lesson, teach
from .._inference.posterior import Posterior, summarize
from .._numerics.limits import choice, require
from .._numerics.sums import RunningSum
from .._text.names import find
from ..paths import AbstractPrior, PathPosterior, Product
from ._model import Model, Pieces, Scores, TooLong
from ._spec import Demonstration, Spec

Scoring = Literal["separate", "whole"]

_WHOLE_SUBSETS = 64
"""With whole-prompt scoring each subset costs a pass for each task."""


class Answers(NamedTuple):
    """The log-probability of each candidate answer after the prompt. They need not sum to 1."""

    log_mixture: Float[np.ndarray, " answer"]
    log_dominant: Float[np.ndarray, " answer"]
    """Under the task that dominates after all the demonstrations."""
    log_plain: Float[np.ndarray, " answer"]
    """After the whole prompt, with no header."""


class Reading(NamedTuple):
    """A prompt under a model. Low ambiguity does not mean that the dominant task is right."""

    task_names: tuple[str, ...]
    posterior: Posterior
    """Over `[m + 1, task]`: given the query and the first 0, ..., m demonstrations."""
    log_likelihoods: Float[np.ndarray, "demonstration task"]
    """Each demonstration alone after each header."""
    evidence: Posterior
    """Over `[m, task]`: given each demonstration alone."""
    flagged: Bool[np.ndarray, " demonstration"]
    """Whether it points to another task than the prompt's dominant one (Assumption 13)."""
    phi: float | None
    """The largest gap, over tasks and tokens, between a log-probability in the whole prompt and in
    its own example: Assumption 15 on this prompt alone. None if the whole prompt does not fit."""
    answers: Answers
    paths: PathPosterior | None
    """If the demonstrations have steps, the posterior over one task for each step."""
    warnings: tuple[str, ...]


def read(
    spec: Spec,
    model: Model,
    *,
    scoring: Scoring = "separate",
    path_prior: AbstractPrior | None = None,
) -> Reading:
    """The exact posterior over the listed tasks, for this model.

    Args:
        spec: The tasks and the prompt.
        model: The model.
        scoring: "separate" scores each demonstration and the query alone after the header, as if a
            newline reset the task. "whole" scores them one after another.
        path_prior: For demonstrations with steps. By default each step draws from the prior.
    """
    log_prior, whole = _checked(spec, model, scoring)
    if path_prior is not None and not spec.steps:
        raise ValueError("path_prior needs demonstrations that are lists [x, y1, ..., yL].")
    headers, names, notes = list(spec.tasks.values()), tuple(spec.tasks), []
    examples, query = [_pieces(x) for x in spec.demonstrations], (spec.query,)
    prompts = [_joined(examples[:shown], query) for shown in range(len(examples) + 1)]
    plain = model._scores([""], [(*prompts[-1], x) for x in spec.answers]) if spec.answers else []

    answered = [(*(prompts[-1] if whole else query), answer) for answer in spec.answers]
    needed = [*examples, query, *answered, *(prompts if whole else ())]
    try:
        scores = _scored(model, headers, [*needed, prompts[-1]])
    except TooLong:
        scores = _scored(model, headers, needed)
        notes.append("The whole prompt is longer than the model's context, so phi is not measured.")
    apart = [piece for text in (*examples, query) for piece in scores[text]]
    together = scores.get(prompts[-1])

    alone = np.array([_total(scores[text]) for text in examples]).reshape(-1, len(names))
    log_query = _total(scores[query])
    rows = np.cumsum([log_query, *alone], axis=0)
    if whole:
        rows = np.array([_total(scores[text]) for text in prompts])
    posterior, evidence = _posterior(log_prior + rows), _posterior(log_prior + alone)
    log_final, dominant = (
        np.asarray(posterior.log_probs)[-1],
        int(np.asarray(posterior.dominant)[-1]),
    )
    log_each = np.asarray(evidence.log_probs)
    flagged = log_each[:, dominant] < log_each.max(axis=1)

    unasked = log_prior + rows[-1] - (scores[prompts[-1]][-1].sum(axis=0) if whole else log_query)
    if examples and unasked[dominant] < unasked.max():
        notes.append(
            f"The demonstrations favour {names[np.argmax(unasked)]!r}, but the query alone fits "
            f"the header of {names[dominant]!r} so much better that it outweighs them. Make the "
            "headers alike, and give each an example or two."
        )
    if any(spec.query[-1:].isalnum() and answer[0].isalnum() for answer in spec.answers):
        notes.append("An answer joins the query's last word. Start it with a space.")
    for note in notes:
        warnings.warn(note, stacklevel=2)

    each = np.array([scores[text][-1].sum(axis=0) for text in answered]).reshape(-1, len(names))
    answers = Answers(
        np.logaddexp.reduce(log_final + each, axis=1),
        each[:, dominant],
        np.array([pieces[-1].sum() for pieces in plain]),
    )
    paths = None
    if spec.steps:
        table = np.array([x.sum(axis=0) for x in (scores[prompts[-1]] if whole else apart)[:-1]])
        table = table.reshape(len(examples), spec.steps + 1, -1).sum(axis=0)[1:]
        if path_prior is None:
            path_prior = Product(np.tile(np.exp(log_prior), (spec.steps, 1)))
        require(path_prior, AbstractPrior, "path_prior")
        paths = path_prior.posterior(table)
    phi = None if together is None else _gap(apart, together, log_prior > -np.inf)
    return Reading(names, posterior, alone, evidence, flagged, phi, answers, paths, tuple(notes))


def choose_demonstrations(
    spec: Spec,
    model: Model,
    task: str | int,
    *,
    size: int | None = None,
    target: float | None = None,
    scoring: Scoring = "separate",
) -> Lesson:
    """Those of `spec.pool` to add to the prompt, to leave the least posterior mass off a task.

    Give a `size`, or a `target` for the fewest that reach it. Every subset is tried if there are at
    most 2^16, or 64 with whole-prompt scoring, and otherwise they are added greedily.
    """
    log_prior, whole = _checked(spec, model, scoring)
    intended, headers = find(task, list(spec.tasks), "task"), list(spec.tasks.values())
    if not spec.pool:
        raise ValueError("There is no pool of demonstrations to choose from.")
    shown, pool = ([_pieces(x) for x in texts] for texts in (spec.demonstrations, spec.pool))
    query, table = (spec.query,), []

    def totals(texts: Sequence[Pieces]) -> Float[np.ndarray, "text task"]:
        return np.array([_total(pieces) for pieces in model._scores(headers, texts)])

    def log_joints(subsets: Int[np.ndarray, "subset size"]) -> Float[np.ndarray, "subset task"]:
        if whole:
            return log_prior + totals(
                [_joined([*shown, *(pool[i] for i in row)], query) for row in subsets]
            )
        if not table:
            table.append(totals([*pool, *shown, query]))
        return log_prior + table[0][len(pool) :].sum(axis=0) + table[0][subsets].sum(axis=1)

    return teach(
        log_joints, len(pool), intended, size, target, _WHOLE_SUBSETS if whole else MAX_SUBSETS
    )


def _checked(spec: Spec, model: Model, scoring: str) -> tuple[Float[np.ndarray, " task"], bool]:
    require(spec, Spec, "spec")
    require(model, Model, "model")
    whole = choice(scoring, "scoring", "separate", "whole") == "whole"
    with np.errstate(divide="ignore"):
        return np.log(np.array(spec.prior or [1 / len(spec.tasks)] * len(spec.tasks))), whole


def _pieces(demonstration: Demonstration) -> Pieces:
    *first, last = [demonstration] if isinstance(demonstration, str) else demonstration
    return *first, last + "\n"


def _joined(examples: Sequence[Pieces], query: Pieces) -> Pieces:
    return tuple(piece for text in (*examples, query) for piece in text)


def _scored(model: Model, headers: list[str], texts: list[Pieces]) -> dict[Pieces, Scores]:
    return dict(zip(texts, model._scores(headers, texts), strict=True))


def _total(pieces: Scores) -> Float[np.ndarray, " task"]:
    return np.concatenate(pieces).sum(axis=0)


def _gap(apart: Scores, together: Scores, live: Bool[np.ndarray, " task"]) -> float:
    return float(np.abs(np.concatenate(apart) - np.concatenate(together))[:, live].max(initial=0))


def _posterior(log_joint: Float[np.ndarray, "row task"]) -> Posterior:
    """Centred in float64 first, so that the differences survive if JAX is in float32."""
    shift = log_joint.max(axis=1, keepdims=True)
    return _summarize(log_joint - shift, shift)


@jax.jit
def _summarize(centred: jax.Array, shift: jax.Array) -> Posterior:
    return summarize(RunningSum.of(centred).add(shift))
