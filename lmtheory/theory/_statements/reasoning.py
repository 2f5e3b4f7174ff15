"""Theorem 26 and Lemmas 31, 32 and 52 of Jiao et al. (2026), on small worlds and on witnesses."""

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array

from ..._language.language import Language
from ..._tasks.delimited import Delimited
from ..._tasks.ngram import NGramTasks
from ..._text.prompt import Prompt
from ...paths import Product, World
from .. import _bounds, _certificates
from .._chain_of_thought import check_evidence_shift
from .._check import Check
from .._conjectures.traced import Sides, search_trials
from .._trial import Evidence, Trial
from . import exact_worlds, small_worlds
from .small_worlds import STEPS, Small, Text, only_if


def inequalities(case: Small) -> dict[str, Sides]:
    """Printed bounds are held against the largest difference, and corrected ones against TV."""
    sizes, steps = small_worlds.sizes(case, case.log_laws), small_worlds.steps(case)
    shift, (before, after) = small_worlds.shift(case, case.log_laws)
    laws, target = Text.of(case, case.log_laws).path_laws(), jnp.argmax(after)
    alone = Text.of(case, case.log_laws, alone=True).path_laws()[target]
    lemma_31 = jnp.abs((before - after) @ laws)
    lemma_32 = jnp.abs(after @ (laws - laws[target][None])).sum() / 2
    theorem_26 = jnp.abs(before @ (laws - alone[None])).sum() / 2
    mismatch = jnp.exp(jnp.stack(_bounds.compositional_shift(shift)))
    history = jnp.exp(_bounds.history(sizes).corrected)
    paths = _bounds.corrected_paths(steps, target, sizes)
    corrected = jnp.exp(paths.log_bound)

    def without(log_factor: Array) -> Array:
        odds = corrected / (1 - corrected) * jnp.exp(-log_factor)
        return odds / (1 + odds)

    moved, (_, after_move) = small_worlds.shift(case, case.log_shifted)
    moved_laws = Text.of(case, case.log_shifted).path_laws()
    lemma_52 = jnp.abs(before @ laws - after_move @ moved_laws)
    distance, posteriors = lemma_52.sum() / 2, jnp.stack([before, after_move])
    certificates = (
        _certificates.mixture(before, laws, alone),
        _certificates.two_mixtures(posteriors, jnp.stack([laws, moved_laws])),
    )
    both = small_worlds.sizes(case, case.log_laws, case.log_shifted)

    # With no demonstration the factor m makes these bounds fail trivially, so m >= 1 is granted.
    def few_shot(log_bound: Array) -> Array:
        return jnp.where(case.shown[0], jnp.exp(log_bound), jnp.inf)

    def shifted(**changes: float) -> Array:
        return jnp.exp(_bounds.corrected_shift(moved, both._replace(**changes)))

    in_one_world = {
        "32 corrected": (lemma_32, corrected),
        "32 corrected: without R": (lemma_32, without(paths.log_prior_ratio)),
        "32 corrected: without G": (lemma_32, without(paths.log_query_ratio)),
    }
    in_both = {
        "26 corrected": (theorem_26, history + mismatch[1] + corrected),
        "26 corrected: without the shift of prior": (theorem_26, history + corrected),
        "26 corrected: without Lemma 32's term": (theorem_26, history + mismatch[1]),
        "31": (lemma_31.max(), mismatch[0]),
        "31: without M": (lemma_31.max(), jnp.exp(shift.log_mismatch)),
        "31 corrected": (lemma_31.sum() / 2, mismatch[1]),
        "31 corrected: with nine tenths of the bound": (lemma_31.sum() / 2, 0.9 * mismatch[1]),
        "certificate": (jnp.stack([theorem_26, distance]), jnp.stack(certificates)),
        "certificate: with TV(w, w') alone": (distance, jnp.abs(before - after_move).sum() / 2),
        "52": (lemma_52.max(), few_shot(_bounds.lemma_52(moved, both, STEPS))),
        "7.1": (lemma_52.max(), few_shot(_bounds.section_7_1(moved, both))),
        "52 corrected": (distance, shifted()),
        "52 corrected: with r = 0": (distance, shifted(response=0.0)),
        "52 corrected: with N = 0": (distance, shifted(written=0.0)),
    }
    possible = shift.log_evidences > -jnp.inf
    return only_if(possible[1], in_one_world) | only_if(possible.all(), in_both)


def run(seed: int) -> dict[str, Evidence]:
    found = search_trials(small_worlds.generate, inequalities, 8192, 100, seed)
    certain, nearly, zeros = _world([0.999], 4), _world([0.989], 4), Prompt([(0,) * 5], 0)
    lemma, section = (
        check_evidence_shift(nearly, zeros, pretraining=certain, printed=printed)
        for printed in ("lemma 52", "section 7.1")
    )
    exact, readings = exact_worlds.trials(seed), exact_worlds.READINGS
    return {
        "jiao/theorem-26": Evidence(exact["theorem_26"], found["26 corrected"], readings),
        "jiao/lemma-31": Evidence([found["31"]], found["31 corrected"]),
        "jiao/lemma-32": Evidence(exact["lemma_32"], found["32 corrected"], readings),
        "jiao/lemma-52": Evidence(
            [_with_search(lemma, found["52"]), _with_search(section, found["7.1"])],
            Trial.merge(Trial.of(lemma.error, lemma.bound), found["52 corrected"]),
            ["Lemma 52's formula", "Section 7.1's formula"],
        ),
        "lmtheory/path-certificate": Evidence.ours(found["certificate"]),
    }


def _world(zeros: list[float], steps: int) -> World:
    """Tasks that emit the token 0 with these probabilities, and a uniform prior over paths."""
    coins = NGramTasks([[p, 1 - p] for p in zeros], order=0)
    prior = Product(np.full((steps, len(zeros)), 1 / len(zeros)))
    return World(Language(Delimited(coins, rate=0.5)), prior)


def _with_search(check: Check, found: Trial) -> Trial:
    """The known witness is shown, with what the search found by itself beside it."""
    names = "demonstrations", "steps", "evidence_shift", "prior_mismatch"
    known = Trial.of(
        check.error, check.printed_bound, None, **{x: [check.constants[x]] for x in names}
    )
    merged = Trial.merge(known, found)
    if not (known.violated and found.witness and merged.witness):
        return merged
    unaided = {f"search_{side}": value for side, value in found.witness.items()}
    return merged._replace(witness={**merged.witness, **unaided})
