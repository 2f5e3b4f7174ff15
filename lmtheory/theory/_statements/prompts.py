"""Theorems 12 and 17 of Jiao et al. (2026), for the Bayes reader, on small worlds."""

import jax
import jax.numpy as jnp
from jaxtyping import Array

from ..._numerics.logspace import log_normalize
from .. import _bounds, _certificates
from .._conjectures.traced import Sides, search_trials
from .._trial import Evidence
from . import small_worlds
from .small_worlds import Small, Text


def inequalities(case: Small) -> dict[str, Sides]:
    """The printed forms are for the query's dominant task, and the others for every task."""
    whole, alone = (Text.of(case, case.log_laws, alone=flag) for flag in (False, True))
    sizes, each = small_worlds.sizes(case, case.log_laws), alone.examples.sum(axis=1)
    targets, tasks = alone.task_laws(), jnp.arange(small_worlds.TASKS, dtype=jnp.int32)
    by_query, by_prompt = (
        log_normalize(case.log_task_prior + x) for x in (each[-1], whole.examples.sum(axis=(0, 1)))
    )
    weights, history = jnp.exp(by_prompt), jnp.exp(jnp.stack(_bounds.history(sizes)))

    def against(task: Array) -> dict[str, Sides]:
        def measured(sizes: _bounds.Sizes) -> _bounds.InContext:
            return _bounds.in_context(
                case.log_task_prior, each[-1], each[:-1], case.shown, sizes, task
            )

        found = measured(sizes)
        printed, corrected = jnp.exp(jnp.stack(found.bounds))
        zero_shot = jnp.abs(jnp.exp(by_query) @ (targets - targets[task][None])).sum() / 2
        few_shot = jnp.abs(weights @ (whole.task_laws() - targets[task][None]))
        error, distance = few_shot.max(), few_shot.sum() / 2
        certificate = _certificates.mixture(weights, whole.task_laws(), targets[task])
        kept, reset = (
            jnp.exp(-sizes.response * sizes.phi),
            _certificates.mixture(weights, targets, targets[task]),
        )
        ambiguity = jnp.where(found.favoured, jnp.exp(found.log_ambiguity), jnp.inf)
        printed = jnp.where(found.favoured & found.consistent.all(), printed, jnp.inf)
        rivals = jnp.where(tasks == task, 0.0, weights).sum()
        balanced = jnp.exp(-sizes.demonstrations * found.log_prior_imbalance)
        # The mutant drops c^m from B, so B is first recovered from B / (1 + B).
        odds = balanced * corrected / (1 - corrected)
        no_drift = jnp.exp(measured(sizes._replace(later=0.0)).bounds.corrected)
        return small_worlds.only_if(
            (by_query[task] > -jnp.inf) & (by_prompt.max() > -jnp.inf),
            {
                "12": (zero_shot, ambiguity),
                "12: with the square of the ambiguity": (zero_shot, ambiguity**2),
                "17": (error, printed + history[0]),
                "17: without c^m": (error, balanced * printed + history[0]),
                "17: without r phi": (error, printed),
                # The proof's bound on the posterior is tried too, as the second term can hide it.
                "17 corrected": (
                    jnp.stack([distance, rivals]),
                    jnp.stack([corrected + history[1], corrected]),
                ),
                "17 corrected: without c^m": (distance, odds / (1 + odds) + history[1]),
                "17 corrected: without e^(2 phi T)": (rivals, no_drift),
                "17 corrected: without tanh(r phi / 2)": (distance, corrected),
                "certificate": (
                    jnp.stack([distance, certificate]),
                    jnp.stack([certificate, 1 - kept + kept * reset]),
                ),
                "certificate: without eta": (certificate, reset),
            },
        )

    return jax.vmap(against)(tasks)


def run(seed: int) -> dict[str, Evidence]:
    found = search_trials(small_worlds.generate, inequalities, 4096, 100, seed)
    return {
        "jiao/theorem-12": Evidence([found["12"]]),
        "jiao/theorem-17": Evidence([found["17"]], found["17 corrected"]),
        "lmtheory/certificate": Evidence.ours(found["certificate"]),
    }
