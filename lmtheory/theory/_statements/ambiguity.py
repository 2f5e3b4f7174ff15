"""Propositions 6 to 8 of Jiao et al. (2026), which with a history are Propositions 20 to 22."""

from typing import NamedTuple

import jax.numpy as jnp
from jaxtyping import Array, Bool, Float

from ..._numerics.logspace import logsumexp
from ..._numerics.sums import RunningSum
from ..._reader.posterior import Posterior, summarize
from .._conjectures.draw import Draw
from .._conjectures.traced import Sides, search_trials
from .._trial import Evidence, Trial

_TASKS, _TEXTS = 4, 3


class Case(NamedTuple):
    log_posterior: Float[Array, " task"]
    """After the history and the first text."""
    log_likelihoods: Float[Array, "task text"]
    """Of each text that may follow."""
    kept: Bool[Array, " task"]
    """The smaller set of tasks."""


def generate(draw: Draw) -> Case:
    kept = (draw.integers(0, 2, _TASKS) == 1).at[0].set(True)
    return Case(draw.log_law(_TASKS), draw.log_law((_TASKS, _TEXTS)), kept)


def entropy_bound(posterior: Posterior) -> Array:
    return -jnp.expm1(-posterior.entropy)


def restricted(log_posterior: Array, kept: Array) -> tuple[Array, Array, Array]:
    """The ambiguity over all tasks, and over those kept, without and with renormalising."""
    log_kept = jnp.where(kept, log_posterior, -jnp.inf)
    others = jnp.arange(len(kept)) != jnp.argmax(log_kept)
    unscaled = jnp.exp(logsumexp(jnp.where(others, log_posterior, -jnp.inf)))
    return _posterior(log_posterior).ambiguity, unscaled, _posterior(log_kept).ambiguity


def inequalities(case: Case) -> dict[str, Sides]:
    now = _posterior(case.log_posterior)
    then = _posterior(case.log_posterior[None] + case.log_likelihoods.T)
    possible = then.log_evidence > -jnp.inf
    later = jnp.where(possible, then.ambiguity, 0.0)
    expected = jnp.exp(then.log_evidence) @ later
    favoured = jnp.argmax(case.log_likelihoods, axis=0).astype(jnp.int32) == now.dominant
    whole, unscaled, renormalised = restricted(case.log_posterior, case.kept)
    return {
        "6": (whole, unscaled),
        "6: with the two sets exchanged": (unscaled, whole),
        "6 renormalised": (whole, jnp.where(jnp.isnan(renormalised), jnp.inf, renormalised)),
        "7": (
            jnp.append(later, expected),
            jnp.where(jnp.append(favoured, True), now.ambiguity, jnp.inf),
        ),
        "7: for every text, whichever task it favours": (later, now.ambiguity),
        "8": (now.ambiguity, entropy_bound(now)),
        "8: with nine tenths of the entropy": (now.ambiguity, -jnp.expm1(-0.9 * now.entropy)),
    }


def run(seed: int) -> dict[str, Evidence]:
    found = search_trials(generate, inequalities, 4096, 100, seed)
    halves, first = jnp.full(2, 0.5), jnp.array([True, False])
    whole, _, renormalised = restricted(jnp.log(halves), first)
    known = Trial.of(whole, renormalised, posterior=[halves], kept=[first])
    readings = found["6"], Trial.merge(known, found["6 renormalised"])
    return {
        "jiao/proposition-6": Evidence(readings, readings[0], ["one posterior", "renormalised"]),
        "jiao/proposition-7": Evidence([found["7"]]),
        "jiao/proposition-8": Evidence([found["8"]]),
    }


def _posterior(log_weights: Array) -> Posterior:
    return summarize(RunningSum.of(log_weights))
