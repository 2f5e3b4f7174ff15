"""How far the inference world's prior is from pretraining's: Definition 18 and Lemma 31."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import equinox as eqx
import numpy as np

from .._arguments.limits import require
from .._arguments.tables import TableLike
from .._text.prompt import Prompt
from ._arrays import TooManyPaths
from ._evidence_shift import check_comparable
from ._mixture import Mixture
from ._prior import AbstractPrior
from ._separation import allowed_entries, feasible
from ._world import World, scorer_of


class CompositionalShift(NamedTuple):
    """The gap between two worlds' responses to one prompt, beside the terms of Lemma 31."""

    total_variation: float
    """Half the L1 distance between the two laws of the whole response."""
    error: float
    """Their largest absolute difference, which Lemma 31 bounds by M * Delta."""
    prior_mismatch: float
    """Delta."""
    log_inverse_evidence: float
    """log M, where M = max(1 / q(prompt), 1 / q~(prompt))."""
    log_printed_bound: float
    """log(M * Delta), or `inf` if the worlds differ in their tasks or their queries too."""


def compositional_shift(
    pretraining: World, inference: World, prompt: Prompt, *, step_lengths: int | Sequence[int] = 1
) -> CompositionalShift:
    """Compare the Bayes readers of two worlds on a prompt that shows every step.

    Args:
        pretraining: The world that the reader has learned.
        inference: The world that wrote the prompt.
        prompt: A `Prompt` whose demonstrations have steps.
        step_lengths: The tokens in each step of the response, and in each hidden step: one number,
            or one for each step.

    Returns:
        How far their laws of the response are apart, beside the printed bound of Lemma 31.
    """
    require(pretraining, World, "pretraining")
    require(inference, World, "inference")
    check_comparable(pretraining.language, inference.language)
    worlds = pretraining, inference
    mismatch = mismatch_on(pretraining, inference.prior, prompt)
    log_evidence = min(float(world.posterior(prompt).log_evidence) for world in worlds)
    first, second = (
        np.exp(np.asarray(world.all_response_log_probs(prompt, step_lengths=step_lengths)))
        for world in worlds
    )
    gaps = np.abs(first - second)
    log_bound = (math.log(mismatch) if mismatch else -math.inf) - log_evidence
    # Lemma 31 lets only the priors differ, so otherwise it promises nothing.
    if not eqx.tree_equal(*(scorer_of(world).roles for world in worlds), rtol=1e-12):
        log_bound = math.inf
    return CompositionalShift(
        float(gaps.sum() / 2), float(gaps.max()), mismatch, -log_evidence, log_bound
    )


def mismatch_on(world: World, other: AbstractPrior, prompt: Prompt) -> float:
    """Delta between a world's prior and another, over the paths that can produce a prompt there."""
    scorer = scorer_of(world)
    if not scorer.roles.by_path:
        return prior_mismatch(world.prior, other, world.step_log_likelihoods(prompt))
    paths = np.unique(np.concatenate([feasible(world.prior), feasible(other)]), axis=0)
    first, second = (
        np.exp(np.asarray(x.log_prob(paths), np.float64)) for x in (world.prior, other)
    )
    return float(np.abs(first - second) @ (scorer.log_likelihoods(prompt, paths) > -np.inf))


def prior_mismatch(
    first: AbstractPrior, second: AbstractPrior, step_log_likelihoods: TableLike | None = None
) -> float:
    """How much two priors differ on the paths that could have written a prompt.

    This is Delta of Definition 18: the sum of |first - second| over the paths with positive
    likelihood.

    The parts of the priors must be small enough to list, as `Stationary` is, all but one.

    Args:
        first: A prior over paths.
        second: Another.
        step_log_likelihoods: The step table `[steps, task]`: how well each task explains each step
            of the prompt.

    Returns:
        Delta, from 0 to 2.
    """
    require(first, AbstractPrior, "first")
    require(second, AbstractPrior, "second")
    if first.steps != second.steps:
        raise ValueError(f"One prior has {first.steps} steps and the other {second.steps}.")
    if step_log_likelihoods is None:
        step_log_likelihoods = np.zeros((first.steps, max(first.num_tasks, second.num_tasks)))
    allowed = allowed_entries(first, step_log_likelihoods) & allowed_entries(
        second, step_log_likelihoods
    )
    parts = _difference(first, second)
    supports, unlisted = [np.zeros((0, first.steps), np.int32)], []
    for weight, part in parts:
        try:
            supports.append(part.choose_solver().support(allowed))
        except TooManyPaths:
            # Off the list, the differences of two such parts could have either sign, and their
            # total would not give the sum of absolute values.
            if unlisted:
                raise
            unlisted.append((weight, part))
    paths = np.unique(np.concatenate(supports), axis=0)

    def probs(part: AbstractPrior) -> np.ndarray:
        return np.exp(np.asarray(part.log_prob(paths), np.float64)) if len(paths) else np.zeros(0)

    mismatch = np.abs(sum(weight * probs(part) for weight, part in parts)).sum()
    for weight, part in unlisted:  # Off the list the other parts are zero.
        log_mass = part.posterior(np.where(allowed, 0.0, -np.inf)).log_evidence
        mismatch += abs(weight) * max(math.exp(log_mass) - probs(part).sum(), 0.0)
    return float(mismatch)


def _difference(first: AbstractPrior, second: AbstractPrior) -> list[tuple[float, AbstractPrior]]:
    """`first - second` as weighted parts. Shared parts cancel exactly, and spare a tiny leak."""
    terms: list[tuple[list[float], AbstractPrior]] = []

    def add(weight: float, prior: AbstractPrior) -> None:
        if isinstance(prior, Mixture):
            # 1 - leak would round a tiny leak away, so its two terms stay apart until `fsum`.
            leaked = weight * math.exp(prior.log_shares[1])
            for share, part in [
                (weight, prior.listed),
                (-leaked, prior.listed),
                (leaked, prior.other),
            ]:
                add(share, part)
            return
        for weights, part in terms:
            if eqx.tree_equal(part, prior):
                weights.append(weight)
                return
        terms.append(([weight], prior))

    add(1.0, first)
    add(-1.0, second)
    return [(math.fsum(weights), part) for weights, part in terms if math.fsum(weights)]
