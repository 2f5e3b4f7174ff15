"""Theorems 12 and 17 of Jiao et al. (2026), for the Bayes reader, on small worlds."""

import jax
import jax.numpy as jnp
from jaxtyping import Array

from ..._numerics.logspace import log_normalize
from .. import _bounds, _certificates
from .._search import Sides, search_trials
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
        found = _bounds.in_context(
            case.log_task_prior, each[-1], each[:-1], case.shown, sizes, task
        )
        printed, corrected = jnp.exp(jnp.stack(found.bounds)) + history
        zero_shot = jnp.abs(jnp.exp(by_query) @ (targets - targets[task][None]))
        few_shot = jnp.abs(weights @ (whole.task_laws() - targets[task][None]))
        certificate = _certificates.mixture(weights, whole.task_laws(), targets[task])
        kept = jnp.exp(-sizes.response * sizes.phi)
        explicit = 1 - kept + kept * _certificates.mixture(weights, targets, targets[task])
        applies = found.favoured & found.consistent.all()
        return {
            "12": (
                zero_shot.sum() / 2,
                jnp.where(found.favoured, jnp.exp(found.log_ambiguity), jnp.inf),
            ),
            "17": (few_shot.max(), jnp.where(applies, printed, jnp.inf)),
            "17 corrected": (few_shot.sum() / 2, corrected),
            "certificate": (
                jnp.stack([few_shot.sum() / 2, certificate]),
                jnp.stack([certificate, explicit]),
            ),
        }

    return jax.vmap(against)(tasks)


def run(seed: int) -> dict[str, Evidence]:
    found = search_trials(small_worlds.generate, inequalities, 4096, 100, seed)
    return {
        "jiao/theorem-12": Evidence([found["12"]]),
        "jiao/theorem-17": Evidence([found["17"]], found["17 corrected"]),
        "lmtheory/certificate": Evidence.ours(found["certificate"]),
    }
