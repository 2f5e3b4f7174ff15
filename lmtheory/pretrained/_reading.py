"""From a model's scores to what its Bayes reader makes of a prompt."""

import itertools
import operator
import warnings
from collections.abc import Sequence
from typing import NamedTuple

import jax
import numpy as np
from jaxtyping import Bool, Float

from .._arguments.limits import require
from .._numerics.sums import RunningSum
from .._reader.posterior import Posterior, summarize
from ..paths import AbstractPrior, PathPosterior, Product
from . import _wording
from ._model import Model, Scores
from ._setting import (
    TOO_LONG,
    Contributions,
    Evidence,
    Scoring,
    Setting,
    by_scoring,
    counted,
    parts_of,
)
from ._spec import Spec
from ._tokens import Ids, TooLong


class Answers(NamedTuple):
    """The log-probability of each candidate answer after the prompt. They need not sum to 1."""

    log_mixture: Float[np.ndarray, " answer"]
    log_dominant: Float[np.ndarray, " answer"]
    """Under the task that dominates after all the demonstrations."""
    log_plain: Float[np.ndarray, " answer"]
    """After the whole prompt, with no header. NaN if that does not fit in the model's context."""


class Reading(NamedTuple):
    """A prompt under a model. Low ambiguity does not mean that the dominant task is right."""

    task_names: tuple[str, ...]
    posterior: Posterior
    """Over `[m + 1, task]`: given the evidence of the query and the first 0 to m demonstrations."""
    log_likelihoods: Float[np.ndarray, "demonstration task"]
    """The evidence of each demonstration, alone after each header."""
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
    scoring: Scoring
    """The one that gave the posterior."""


def read(
    spec: Spec,
    model: Model,
    *,
    scoring: Scoring | None = None,
    path_prior: AbstractPrior | None = None,
    evidence: Evidence | None = None,
) -> Reading:
    """Find which of the listed tasks a model takes a prompt to be about, by Bayes' rule.

    Args:
        spec: The tasks and the prompt.
        model: The model.
        scoring: "whole" scores the demonstrations and the query one after another. It is the
            default, unless they do not fit in the model's context together. "separate" scores each
            alone after the header, as if a newline reset the task, and is often too sure.
        path_prior: For demonstrations with steps. By default each step draws from the prior.
        evidence: "outputs" counts only each output given its input, which is the default for
            pairs. "all" counts the inputs and the query too, which is the default otherwise.

    Returns:
        The posterior after each demonstration, the answers' probabilities, and any warnings.

    Example:
        ```py
        spec = lt.pretrained.Spec.load("einstein")
        lt.pretrained.read(spec, lt.pretrained.Model("distilbert/distilgpt2")).posterior.probs
        ```
    """
    reading, _ = read_in_parts(spec, model, scoring, path_prior, evidence)
    for note in reading.warnings:
        warnings.warn(note, stacklevel=2)
    return reading


def contributions(spec: Spec, model: Model, *, scoring: Scoring | None = None) -> Contributions:
    """Find what the inputs, the outputs and the query each say about the task.

    Args:
        spec: The tasks and the prompt.
        model: The model.
        scoring: As in `read`.

    Returns:
        Each part's log-likelihood under each task, whether or not `read` would count it.
    """

    def find_parts(setting: Setting) -> Contributions:
        texts = [setting.prompt()] if setting.whole else [*setting.examples, (setting.query,)]
        return parts_of(setting.scores(texts), setting.examples)

    return by_scoring(find_parts, spec, model, scoring, None, warning=f"{TOO_LONG}.")


def read_in_parts(
    spec: Spec,
    model: Model,
    scoring: str | None,
    path_prior: AbstractPrior | None,
    evidence: str | None,
) -> tuple[Reading, Contributions]:
    """`read` and `contributions` from the same passes, with no warning raised."""
    return by_scoring(lambda x: _read(x, path_prior), spec, model, scoring, evidence)


def _read(setting: Setting, path_prior: AbstractPrior | None) -> tuple[Reading, Contributions]:
    spec, log_prior, examples = setting.spec, setting.log_prior, setting.examples
    whole, outputs = setting.whole, setting.outputs
    if path_prior is not None and not spec.steps:
        raise ValueError("path_prior needs demonstrations that are lists [x, y1, ..., yL].")
    notes, num = _wording.mistakes(spec), len(examples)
    # Under whole scoring the query's own score depends on how many examples come before it.
    shorter = [setting.prompt(shown) for shown in range(num)] if whole and not outputs else []
    texts = [*examples, (setting.query,), *shorter]
    try:
        # Both scorings are always run, since phi and the warnings compare them.
        *scores, last = setting.scores([*texts, setting.prompt()])
        together = [last]
    except TooLong:
        if whole:
            raise
        scores, together = setting.scores(texts), []
        notes.append(f"{TOO_LONG}, and phi is not measured.")
    apart = scores[: num + 1]
    separately = parts_of(apart, examples)
    jointly = parts_of(together, examples) if together else separately
    parts = jointly if whole else separately

    alone = separately.outputs + (0 if outputs else separately.inputs)
    if outputs:
        rows = np.cumsum([np.zeros_like(log_prior), *parts.outputs], axis=0)
    elif whole:
        rows = np.array([x.totals.sum(axis=0) for x in (*scores[num + 1 :], *together)])
    else:
        rows = np.cumsum([parts.query, *alone], axis=0)
    posterior, each = _posterior(log_prior + rows), _posterior(log_prior + alone)
    dominant, log_each = int(np.asarray(posterior.dominant)[-1]), np.asarray(each.log_probs)
    reading = Reading(
        tuple(spec.tasks),
        posterior,
        alone,
        each,
        # By value and not by index, so that a demonstration that ties is not flagged.
        log_each[:, dominant] < log_each.max(axis=1),
        _gap(apart, together[0], log_prior > -np.inf) if together else None,
        _answers(setting, np.asarray(posterior.log_probs)[-1], dominant),
        _paths(setting, together if whole else apart, path_prior) if spec.steps else None,
        (*notes, *_conflicts(setting, separately, jointly)),
        setting.scoring,
    )
    return reading, parts


def _answers(setting: Setting, log_posterior: np.ndarray, dominant: int) -> Answers:
    answers, prompt = _wording.answers(setting.spec), setting.prompt()
    before = prompt if setting.whole else (setting.query,)
    scores = setting.scores([(*before, x) for x in answers], answers=True)
    each = np.reshape([x.totals for x in scores], (len(answers), len(log_posterior)))
    try:
        plain = setting.scores([(*prompt, x) for x in answers], answers=True, plain=True)
        log_plain = np.array([x.totals.item() for x in plain])
    except TooLong:
        log_plain = np.full(len(answers), np.nan)
    return Answers(np.logaddexp.reduce(log_posterior + each, axis=1), each[:, dominant], log_plain)


def _paths(setting: Setting, scores: list[Scores], prior: AbstractPrior | None) -> PathPosterior:
    steps, totals = setting.spec.steps, np.concatenate([x.totals for x in scores])
    if prior is None:
        prior = Product(np.tile(np.exp(setting.log_prior), (steps, 1)))
    require(prior, AbstractPrior, "path_prior")
    # The query and the inputs are dropped, as the step table leaves them out.
    return prior.posterior(totals[:-1].reshape(len(setting.examples), steps + 1, -1).sum(0)[1:])


def _conflicts(setting: Setting, separately: Contributions, jointly: Contributions) -> list[str]:
    """Warnings where two ways to weigh the prompt name different tasks."""
    names, notes = list(setting.spec.tasks), []

    def winners(first: np.ndarray, second: np.ndarray) -> tuple[str, str] | None:
        first, second = setting.log_prior + first, setting.log_prior + second
        one, other = np.argmax(first), np.argmax(second)
        # A tie under the first is no disagreement, though `argmax` names one task.
        return (names[one], names[other]) if first[other] < first[one] else None

    if not setting.examples:
        return notes
    parts = jointly if setting.whole else separately
    everything = counted(parts, outputs=False)
    if not setting.outputs and (pair := winners(everything - parts.query, everything)):
        notes.append(
            f"The demonstrations favour {pair[0]!r}, but the query alone fits the header of "
            f"{pair[1]!r} so much better that it outweighs them. Make the headers alike, and give "
            "each an example or two."
        )
    if len(setting.examples[0]) > 1 and (pair := winners(counted(parts, True), everything)):
        notes.append(
            f"The outputs favour {pair[0]!r}, but the inputs outvote them: with the inputs and the "
            f"query counted, {pair[1]!r} leads. "
            + ("Only the outputs were" if setting.outputs else "All of them were")
            + " counted."
        )
    if pair := winners(counted(separately, setting.outputs), counted(jointly, setting.outputs)):
        notes.append(
            f"The two scorings disagree: separate scoring favours {pair[0]!r}, and whole scoring "
            f"{pair[1]!r}. Trust neither without more demonstrations or more alike headers."
        )
    return notes


def _gap(apart: list[Scores], together: Scores, live: Bool[np.ndarray, " task"]) -> float:
    def pieces(scores: Sequence[Scores], task: int) -> list[tuple[Ids, np.ndarray]]:
        return [pair for x in scores for pair in zip(x.ids[task], x.log_probs[task], strict=True)]

    gaps = [0.0]
    for task in np.flatnonzero(live).tolist():
        for (ids, one), (others, other) in zip(
            pieces(apart, task), pieces([together], task), strict=True
        ):
            # A text's first word may be spelt otherwise at its opening, and then counts as a token.
            same = sum(itertools.takewhile(bool, map(operator.eq, ids[::-1], others[::-1])))
            same -= ids != others and same == min(len(ids), len(others)) > 0
            a, b = len(one) - same, len(other) - same
            gaps += [abs(one[:a].sum() - other[:b].sum()), *np.abs(one[a:] - other[b:])]
    return float(max(gaps))


def _posterior(log_joint: Float[np.ndarray, "row task"]) -> Posterior:
    """Centred in float64 first, so that the differences survive if JAX is in float32."""
    shift = log_joint.max(axis=1, keepdims=True)
    return _summarize(log_joint - shift, shift)


@jax.jit
def _summarize(centred: jax.Array, shift: jax.Array) -> Posterior:
    return summarize(RunningSum.of(centred).add(shift))
