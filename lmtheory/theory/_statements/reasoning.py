"""Theorem 26 and Lemmas 31, 32 and 52 of Jiao et al. (2026), on small worlds and on witnesses."""

from typing import Any

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array

from ..._language.language import Language
from ..._tasks.delimited import Delimited
from ..._tasks.ngram import NGramTasks
from ..._text.prompt import Prompt
from ...paths import Product, World
from .. import _bounds, _certificates
from .._chain_of_thought import check_cot, check_evidence_shift, check_path_inference
from .._check import Check
from .._search import Sides, search_trials
from .._trial import Evidence, Trial
from . import small_worlds
from .small_worlds import STATIONARY, STEPS, Small, Text


def inequalities(case: Small) -> dict[str, Sides]:
    """Printed bounds are held against the largest difference, and corrected ones against TV."""
    sizes, steps = small_worlds.sizes(case, case.log_laws), small_worlds.steps(case)
    shift, (before, after) = small_worlds.shift(case, case.log_laws)
    laws, target = Text.of(case, case.log_laws).path_laws(), jnp.argmax(after)
    alone = Text.of(case, case.log_laws, alone=True).path_laws()[target]
    lemma_31 = jnp.abs((before - after) @ laws)
    lemma_32 = jnp.abs(after @ (laws - laws[target][None]))
    theorem_26 = jnp.abs(before @ (laws - alone[None]))

    def printed_32(literal: bool) -> Array:
        found = _bounds.printed_paths(steps, target, sizes, literal=literal)
        # Both readings are granted the c1 eps < 1 that the proof's geometric series needs.
        applies = case.shown[0] & found.consistent & (found.room > _bounds.TIE)
        return jnp.where(applies, jnp.exp(found.log_size), jnp.inf)

    mismatch, history = (
        jnp.exp(jnp.stack(x)) for x in (_bounds.compositional_shift(shift), _bounds.history(sizes))
    )
    printed, corrected = (
        printed_32(False),
        jnp.exp(_bounds.corrected_paths(steps, target, sizes).log_bound),
    )
    printed_26 = history[0] + mismatch[0] + printed

    moved, (_, after_move) = small_worlds.shift(case, case.log_shifted)
    moved_laws = Text.of(case, case.log_shifted).path_laws()
    lemma_52 = jnp.abs(before @ laws - after_move @ moved_laws)
    certificates = (
        _certificates.mixture(before, laws, alone),
        _certificates.two_mixtures(jnp.stack([before, after_move]), jnp.stack([laws, moved_laws])),
    )
    both = small_worlds.sizes(case, case.log_laws, case.log_shifted)

    def few_shot(log_bound: Array) -> Array:
        return jnp.where(case.shown[0], jnp.exp(log_bound), jnp.inf)

    return {
        "26": (theorem_26.max(), printed_26),
        "26 vacuous": (1.0, jnp.where(jnp.asarray(STATIONARY)[target], jnp.inf, printed_26)),
        "26 corrected": (theorem_26.sum() / 2, history[1] + mismatch[1] + corrected),
        "31": (lemma_31.max(), mismatch[0]),
        "31 corrected": (lemma_31.sum() / 2, mismatch[1]),
        "32": (lemma_32.max(), printed),
        # The search needs cases, so where the lemma does not apply it gets 1, which always holds.
        "32 literal": (lemma_32.max(), jnp.minimum(printed_32(True), 1.0)),
        "certificate": (jnp.stack([theorem_26.sum(), lemma_52.sum()]) / 2, jnp.stack(certificates)),
        "32 corrected": (lemma_32.sum() / 2, corrected),
        "52": (lemma_52.max(), few_shot(_bounds.lemma_52(moved, both, STEPS))),
        "7.1": (lemma_52.max(), few_shot(_bounds.section_7_1(moved, both))),
        "52 corrected": (lemma_52.sum() / 2, jnp.exp(_bounds.corrected_shift(moved, both))),
    }


def run(seed: int) -> dict[str, Evidence]:
    found = search_trials(small_worlds.generate, inequalities, 8192, 100, seed)
    coins = _world([0.9, 0.1], 2)
    composed = check_cot(coins, Prompt([((), 0, 1)] * 4))
    repeated = check_path_inference(coins, Prompt([((), 0, 0)]))
    certain, nearly, zeros = _world([0.999], 4), _world([0.989], 4), Prompt([(0,) * 5], 0)
    lemma, section = (
        check_evidence_shift(nearly, zeros, pretraining=certain, printed=printed)
        for printed in ("lemma 52", "section 7.1")
    )

    def both(check: Check, name: str, *constants: str) -> Trial:
        return _with_search(_trial(check, check.printed_bound, constants), found[name])

    def corrected(check: Check, name: str) -> Trial:
        return _with_search(_trial(check, check.bound, ()), found[f"{name} corrected"])

    theorem_26 = both(composed, "26")
    if not theorem_26.violated:
        vacuous = composed.printed_vacuous and not found["26 vacuous"].violated
        numbers = _numbers(composed, ("demonstrations", "steps", "prior_mismatch"))
        witness = numbers | {"error": composed.error, "bound": composed.printed_bound}
        theorem_26 = theorem_26._replace(vacuous=vacuous, witness=witness if vacuous else None)
    step_constants = "demonstrations", "steps", "separation", "ambiguity_coefficient"
    shift_constants = "demonstrations", "steps", "evidence_shift", "prior_mismatch"
    return {
        "jiao/theorem-26": Evidence([theorem_26], corrected(composed, "26")),
        "jiao/lemma-31": Evidence([found["31"]], found["31 corrected"]),
        "jiao/lemma-32": Evidence(
            [both(repeated, "32", *step_constants), found["32 literal"]._replace(cases=0)],
            corrected(repeated, "32"),
            ["each step starts from the prior", "literal"],
        ),
        "jiao/lemma-52": Evidence(
            [both(lemma, "52", *shift_constants), both(section, "7.1", *shift_constants)],
            corrected(lemma, "52"),
            ["Lemma 52's formula", "Section 7.1's formula"],
        ),
        "lmtheory/path-certificate": Evidence.ours(found["certificate"]),
    }


def _world(zeros: list[float], steps: int) -> World:
    """Tasks that emit the token 0 with these probabilities, and a uniform prior over paths."""
    coins = NGramTasks([[p, 1 - p] for p in zeros], order=0)
    prior = Product(np.full((steps, len(zeros)), 1 / len(zeros)))
    return World(Language(Delimited(coins, rate=0.5)), prior)


def _numbers(check: Check, constants: tuple[str, ...]) -> dict[str, Any]:
    return {name: check.constants[name] for name in constants}


def _trial(check: Check, bound: float, constants: tuple[str, ...]) -> Trial:
    columns = {name: [value] for name, value in _numbers(check, constants).items()}
    return Trial.of(check.error, bound, **columns)


def _with_search(known: Trial, found: Trial) -> Trial:
    """The known witness is shown, with what the search found by itself beside it."""
    merged = Trial.merge(known, found)
    if not (known.violated and found.witness and merged.witness):
        return merged
    unaided = {f"search_{side}": value for side, value in found.witness.items()}
    return merged._replace(witness={**merged.witness, **unaided})
