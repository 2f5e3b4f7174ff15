"""Chain of thought: Theorem 26 and Lemmas 31, 32 and 52 of Jiao et al. (2026)."""

from collections.abc import Sequence
from typing import Any, Literal, NamedTuple

import jax
import numpy as np

from .._arguments.limits import choice
from .._predictors.predictor import Predictor
from .._text.prompt import Prompt
from ..paths import AbstractPrior, World
from ..paths._layout import Lengths
from ..paths._world import path_name
from . import _bounds, _certificates, _responses
from ._check import RESOLUTION, Assumption, Check, Term, exp, make_check
from ._in_context import nearly_markov
from ._responses import Law, largest
from ._worlds import Comparison, View

Pretraining = World | AbstractPrior | None
Path = Sequence[int | str] | np.ndarray | None
Interpretation = Literal["stepwise", "literal"]


def check_cot(
    world: World,
    prompt: Prompt,
    predictor: Predictor | None = None,
    *,
    pretraining: Pretraining = None,
    path: Path = None,
    step_lengths: Lengths = 1,
    reading: Interpretation = "stepwise",
) -> Check:
    """Check Theorem 26: demonstrations of every step make the reader answer as if told the path.

    The error is the largest |p(y | prompt) - q~(y | x, path)| over the responses y, for the query x
    and the law q~ of `world`.

    Its terms are those of `check_compositional_shift`, `check_path_inference` and the history.
    If the two worlds differ in their tasks, Section 7.1's term takes the place of the first.
    It lists the paths of both priors, up to 2^20. Paths times responses may be up to 2^26.

    Args:
        world: The inference world q~.
        prompt: Demonstrations that show every step, and the query x.
        predictor: p, by default the Bayes reader of `pretraining`. Both bounds add its distance
            from that reader.
        pretraining: The world q, or its prior over paths. By default it is stationary, with the
            language's own tasks and prior.
        path: The target, by names or ids. By default it is the dominant path in `world`.
        step_lengths: The number of tokens in each step of the response.
        reading: How the printed bound reads eps, c1 (how uneven the prior is) and c2 (how likely a
            query is). "stepwise" starts each step's posterior from the prior, and takes a query's
            worst possible task. "literal" takes the posterior after all of the demonstration so
            far, and a query's best task. `constants` has both readings.

    Returns:
        The error, both bounds, and whether each applies.
    """
    choice(reading, "reading", "stepwise", "literal")
    both = Comparison(world, prompt, pretraining, step_lengths)
    index = both.index(path)
    shift = _compositional(both) if both.same_tasks else _evidence(both, "section 7.1")
    parts = shift, _ambiguity(both, index, reading), _history(both, index)
    title = "Chain of thought (Theorem 26)"
    whole = _against(both.before, both.alone(index))
    notes = _target(both, index)
    if pretraining is None:
        notes["shift"] = (
            "the reader was taken to be pretrained on one task for each document. "
            "pretraining=world gives it this world's prior over paths."
        )
    return _check(title, both, predictor, whole, parts, **notes)


def check_path_inference(
    world: World,
    prompt: Prompt,
    predictor: Predictor | None = None,
    *,
    path: Path = None,
    step_lengths: Lengths = 1,
    reading: Interpretation = "stepwise",
) -> Check:
    """Check Lemma 32: the reader finds the path at a rate that grows with the paths' separation.

    The error is the largest |p(y | prompt) - q~(y | prompt, path)| over the responses y.

    The printed bound is C (e^(2 n phi) c1 eps)^(m K). The corrected one is B / (1 + B), with
    B = R G e^(2 phi T) (e_K + ... + e_L)(o_1, ..., o_L). Where queries depend on the whole path,
    it leaves out the paths that they rule out. By default p is the Bayes reader of `world` itself.

    Args:
        world: The world that wrote the prompt.
        prompt: The prompt.
        predictor: What to check in place of the Bayes reader, such as a trained model.
        path: As in `check_cot`.
        step_lengths: The tokens in each step of the response.
        reading: As in `check_cot`.

    Returns:
        The error, both bounds, and whether each applies.
    """
    choice(reading, "reading", "stepwise", "literal")
    both = Comparison(world, prompt, world, step_lengths)
    index = both.index(path)
    parts, title = [_ambiguity(both, index, reading)], "Path inference (Lemma 32)"
    whole = _against(both.after, both.after.laws[index])
    return _check(title, both, predictor, whole, parts, **_target(both, index))


def check_compositional_shift(
    world: World,
    prompt: Prompt,
    predictor: Predictor | None = None,
    *,
    pretraining: Pretraining = None,
    step_lengths: Lengths = 1,
) -> Check:
    """Check Lemma 31: how much it costs a reader to have the wrong prior over paths.

    The error is |p(y | prompt) - q~(y | prompt)|, for the pretraining world's reader p and the
    reader q~ of `world`.

    The printed bound is M Delta. The corrected one, which is never larger, is the sum over paths of
    |q - q~| q(prompt | path), over max(q(prompt), q~(prompt)).

    Args:
        world: The world that wrote the prompt.
        prompt: The prompt.
        predictor: What to check in place of the Bayes reader, such as a trained model.
        pretraining: The world that the reader has learned, or its prior over paths.
        step_lengths: The tokens in each step of the response.

    Returns:
        The error, both bounds, and whether each applies.
    """
    both = Comparison(world, prompt, pretraining, step_lengths)
    title = "Compositional shift (Lemma 31)"
    return _check(title, both, predictor, _between(both), [_compositional(both)])


def check_evidence_shift(
    world: World,
    prompt: Prompt,
    predictor: Predictor | None = None,
    *,
    pretraining: Pretraining = None,
    step_lengths: Lengths = 1,
    printed: Literal["lemma 52", "section 7.1"] = "lemma 52",
) -> Check:
    """Check Lemma 52: how much it costs a reader to have learned slightly wrong tasks.

    The error is |p(y | prompt) - q~(y | prompt)|, for worlds whose next-token laws differ by v in
    total variation.

    Lemma 52 prints 2 r phi + 3 m M L Delta, and Section 7.1 prints 2 n phi + 3 m M (v + Delta);
    `printed` picks one. The corrected bound is 1 - (1 - v)^r + (Delta + 1 - (1 - v)^N) /
    max(q(prompt), q~(prompt)), for N tokens of the prompt besides its delimiters.

    Args:
        world: The world that wrote the prompt.
        prompt: The prompt.
        predictor: What to check in place of the Bayes reader, such as a trained model.
        pretraining: The world that the reader has learned, or its prior over paths.
        step_lengths: The tokens in each step of the response.
        printed: Which of the paper's two bounds to report.

    Returns:
        The error, both bounds, and whether each applies.
    """
    choice(printed, "printed", "lemma 52", "section 7.1")
    both = Comparison(world, prompt, pretraining, step_lengths)
    title = f"Evidence shift ({printed.capitalize()})"
    return _check(title, both, predictor, _between(both), [_evidence(both, printed)])


class _Part(NamedTuple):
    """One term of the decomposition, with what it rests on."""

    name: str
    gaps: Law
    bounds: Sequence[Any]
    constants: dict[str, Any]
    assumptions: dict[str, Assumption]


class _Whole(NamedTuple):
    """The law of the reader who is checked, that less the target's, and a bound on the distance."""

    reader: Law
    gaps: Law
    certificate: Any


def _against(view: View, target: Law) -> _Whole:
    certificate = _certificates.mixture(view.posterior, view.laws, target)
    return _Whole(view.law, view.less(target), certificate)


def _between(both: Comparison) -> _Whole:
    before, after = both.before, both.after
    certificate = _certificates.two_mixtures(
        np.stack([before.posterior, after.posterior]), np.stack([before.laws, after.laws])
    )
    # Laws that are equal in exact arithmetic still differ by rounding, on the rivals' mass.
    certificate += RESOLUTION * np.sort(before.posterior)[:-1].sum()
    return _Whole(before.law, both.gaps, certificate)


def _check(
    title: str,
    both: Comparison,
    predictor: Predictor | None,
    whole: _Whole,
    parts: Sequence[_Part],
    **notes: str,
) -> Check:
    # Only the counts are wanted. `both.sizes` would search for phi, which Lemma 31 does not need.
    language, sizes = both.world.language, both.parts.sizes(both.length, 0.0)
    gaps, terms = _responses.distance(predictor, language, both.tokens, both.length, whole.reader)
    counts = {
        "demonstrations": sizes.demonstrations,
        "steps": both.world.prior.steps,
        "length": sizes.length,
        "response_length": sizes.response,
        "later_tokens": sizes.later,
    }
    constants, assumptions = {name: int(number) for name, number in counts.items()}, {}
    for part in parts:
        terms[part.name] = Term(largest(part.gaps), *part.bounds)
        constants |= part.constants
        assumptions |= part.assumptions
    certificate = whole.certificate + _certificates.total_variation(gaps)
    return make_check(title, gaps + whole.gaps, terms, constants, assumptions, certificate, **notes)


def _target(both: Comparison, index: int) -> dict[str, str]:
    name = path_name(both.world.language.task_names, both.paths[index].tolist())
    return {"target": f"the path {name!r}."}


def _ambiguity(both: Comparison, index: int, reading: str) -> _Part:
    steps = both.steps()
    stepwise, literal, corrected = jax.device_get(_paths(steps, np.int32(index), both.sizes))
    chosen = literal if reading == "literal" else stepwise
    constants = {"history_leak": both.leak.value, "separation": int(steps.separation)}
    for prefix, each in (("", stepwise), ("literal_", literal)):
        constants[f"{prefix}path_imbalance"] = exp(each.log_imbalance)
        constants[f"{prefix}query_floor"] = exp(each.log_query_floor)
        constants[f"{prefix}ambiguity_coefficient"] = exp(each.log_coefficient)
    constants["prior_ratio"] = exp(corrected.log_prior_ratio)
    constants["query_ratio"] = exp(corrected.log_query_ratio)
    constants["nearest_rival"] = int(corrected.distance)
    assumptions = {
        "nearly Markov (15)": nearly_markov(both.leak, both.resets),
        "each step favours the path": Assumption(
            chosen.consistent,
            "some step of a demonstration favours another task. Only the printed bound needs this.",
            printed_only=True,
        ),
        "c1 eps < 1 (25)": Assumption(
            # Where c1 eps is exactly 1, rounding may leave a tiny room of either sign.
            chosen.room > _bounds.TIE,
            f"c1 eps is {1 - chosen.room:.4g}, so the printed C is infinite or negative.",
            printed_only=True,
        ),
    }
    bounds = chosen.log_size, corrected.log_bound
    gaps = both.after.less(both.after.laws[index])
    return _Part("ambiguity", gaps, bounds, constants, assumptions)


def _history(both: Comparison, index: int) -> _Part:
    gaps = both.after.laws[index] - both.alone(index)
    return _Part("history", gaps, jax.device_get(_history_bounds(both.sizes)), {}, {})


def _compositional(both: Comparison) -> _Part:
    part, _ = _shift(both, 0.0)
    cause = "the worlds' next-token laws differ. Use check_evidence_shift."
    shared = Assumption(both.same_tasks, cause, by_construction=both.derived and both.same_tasks)
    return part._replace(assumptions=part.assumptions | {"shared tasks": shared})


def _evidence(both: Comparison, printed: str) -> _Part:
    part, shift = _shift(both, both.token_shift.value)
    bounds = jax.device_get(_shift_bounds(shift, both.sizes, both.world.prior.steps))
    cause = "v is a sampled lower bound, which certifies nothing: too many histories."
    return part._replace(
        bounds=(bounds[printed], bounds["corrected"]),
        constants=part.constants
        | {"history_leak": both.leak.value, "evidence_shift": both.token_shift.value},
        assumptions=part.assumptions
        | {
            "nearly Markov (15)": nearly_markov(both.leak, both.resets)._replace(printed_only=True),
            "evidence shift (27)": Assumption(both.token_shift.exact, cause),
        },
    )


def _shift(both: Comparison, token_shift: float) -> tuple[_Part, _bounds.Shift]:
    """The term with Lemma 31's bounds, which need no search over histories."""
    shift = jax.device_get(both.shift(token_shift))
    constants = {
        "prior_mismatch": exp(shift.log_mismatch),
        "log_inverse_evidence": -shift.log_evidences.min(),
    }
    cause = "the worlds draw the queries' tasks differently."
    shared = {"shared queries": Assumption(both.same_queries, cause, by_construction=both.derived)}
    bounds = jax.device_get(_compositional_bounds(shift))
    return _Part("shift", both.gaps, bounds, constants, shared), shift


_history_bounds = jax.jit(_bounds.history)
_compositional_bounds = jax.jit(_bounds.compositional_shift)


@jax.jit
def _paths(
    steps: _bounds.ChainTables, target: jax.Array, sizes: _bounds.Sizes
) -> tuple[_bounds.Printed, _bounds.Printed, _bounds.Corrected]:
    return (
        _bounds.printed_paths(steps, target, sizes, literal=False),
        _bounds.printed_paths(steps, target, sizes, literal=True),
        _bounds.corrected_paths(steps, target, sizes),
    )


@jax.jit
def _shift_bounds(shift: _bounds.Shift, sizes: _bounds.Sizes, steps: int) -> dict[str, Any]:
    return {
        "lemma 52": _bounds.lemma_52(shift, sizes, steps),
        "section 7.1": _bounds.section_7_1(shift, sizes),
        "corrected": _bounds.corrected_shift(shift, sizes),
    }
