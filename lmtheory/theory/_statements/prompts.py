"""Theorems 12 and 17 of Jiao et al. (2026), for the Bayes reader, on small worlds."""

import jax.numpy as jnp
from jaxtyping import Array

from ..._numerics.logspace import log_normalize
from .. import _bounds
from .._search import Sides, search_each
from .._trial import Evidence
from . import small_worlds
from .small_worlds import Small, Text


def inequalities(case: Small) -> dict[str, Sides]:
    whole, alone = (Text.of(case, case.log_laws, alone=flag) for flag in (False, True))
    sizes, each = small_worlds.sizes(case, case.log_laws), alone.examples.sum(axis=1)
    found = _bounds.in_context(case.log_task_prior, each[-1], each[:-1], case.shown, sizes)
    target = alone.task_laws()[found.task]

    def gaps(log_likelihoods: Array, laws: Array) -> Array:
        posterior = jnp.exp(log_normalize(case.log_task_prior + log_likelihoods))
        return jnp.abs(posterior @ (laws - target[None]))

    zero_shot = gaps(each[-1], alone.task_laws())
    few_shot = gaps(whole.examples.sum(axis=(0, 1)), whole.task_laws())
    printed, corrected = (
        jnp.where(found.consistent.all(), jnp.exp(ambiguity) + jnp.exp(history), jnp.inf)
        for ambiguity, history in zip(found.bounds, _bounds.history(sizes), strict=True)
    )
    return {
        "12": (zero_shot.sum() / 2, jnp.exp(found.log_ambiguity)),
        "17": (few_shot.max(), printed),
        "17 corrected": (few_shot.sum() / 2, corrected),
    }


def run(seed: int) -> dict[str, Evidence]:
    found = search_each(small_worlds.generate, inequalities, 4096, 100, seed)
    return {
        "jiao/theorem-12": Evidence([found["12"]._trial()]),
        "jiao/theorem-17": Evidence([found["17"]._trial()], found["17 corrected"]._trial()),
    }
