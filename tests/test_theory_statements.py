"""The verdicts on Appendix F of Jiao et al. (2026) and on Snoeck (2025), and that each can fail."""

import functools
import json
import math

import mpmath
import numpy as np
import pytest

import lmtheory as lt
from lmtheory.theory._statements import (
    beyond,
    boltzmann,
    long_texts,
    memorization,
    pretraining,
    quoted,
)

slow = pytest.mark.slow
again = slow, pytest.mark.exhaustive
"""The test of the report checks every verdict for seed 0."""

STATEMENTS = [
    pytest.param(statement, verdict, corrected, id=statement.__name__, marks=marks)
    for statement, verdict, corrected, marks in [
        (boltzmann.lemma_33, "false", True, ()),
        (boltzmann.lemma_34, "holds", False, ()),
        (memorization.lemma_37, "holds", True, again),
        (memorization.section_f21, "false", True, again),
        (memorization.lemma_40, "holds", True, again),
        (memorization.theorem_42, "false", True, again),
        (long_texts.observation_2, "holds", False, ()),
        (long_texts.lemma_5, "ambiguous", True, again),
        (long_texts.theorem_4, "ambiguous", True, again),
        (quoted.lemma_30, "holds", False, again),
        (quoted.lemma_35, "holds", False, ()),
        (quoted.lemma_41, "holds", False, again),
        (quoted.lemma_48, "holds", False, again),
        (quoted.lemma_49, "ambiguous", True, ()),
        (quoted.lemma_50, "holds", False, ()),
        (beyond.information, "holds", True, again),
        (beyond.carry, "holds", True, ()),
        (beyond.exponent, "holds", True, again),
        (long_texts.pseudo_dimension, "holds", True, again),
        (pretraining.equation_8, "holds", False, ()),
        (beyond.all_windows, "holds", True, again),
    ]
]


@functools.cache
def evidence(statement, seed):
    return statement(seed)


def witness(statement):
    return evidence(statement, 0).witness


def scaled(monkeypatch, module, name, factor):
    original = getattr(module, name)
    monkeypatch.setattr(module, name, lambda *args: factor * original(*args))


@pytest.mark.parametrize("seed", [0, pytest.param(1, marks=again)])
@pytest.mark.parametrize(("statement", "verdict", "has_correction"), STATEMENTS)
def test_verdicts(statement, verdict, has_correction, seed):
    found = evidence(statement, seed)
    assert found.verdict == verdict
    assert (found.corrected is not None) == has_correction
    assert found.corrected is None or found.corrected.outcome == "holds"
    if verdict == "holds":
        assert found.witness is None
    else:
        assert found.witness["error"] > found.witness["bound"]
        assert found.witness["reading"] == found.readings[0]
        assert bool(found.witness["unbroken"]) == (verdict == "ambiguous")
        assert json.loads(json.dumps(found.witness, allow_nan=False)) == found.witness


def test_lemma_33s_witness_and_the_sharpness_of_its_correction():
    found = witness(boltzmann.lemma_33)
    assert (found["a"], found["b"], found["d"]) == ([4.5455, -4.5455], [4.5455], 21)
    assert found["error"] == pytest.approx(1.0444e-3, rel=1e-4)
    assert found["bound"] == pytest.approx(1.0242e-3, rel=1e-4)
    assert 0.9 < evidence(boltzmann.lemma_33, 0).corrected.ratio < 1


def test_the_boltzmann_cases_meet_the_hypotheses():
    rng = np.random.default_rng(0)
    for _ in range(200):
        a, b, d, rho = boltzmann._random_pair(rng)
        assert len(set(a)) == len(a) <= d
        assert len(set(b)) == len(b) <= d
        assert set(a) != set(b)
        assert np.abs([*a, *b]).max() <= rho
        assert np.diff(sorted({*a, *b})).min() > 2 * math.log(d) + 3
        a, b, varrho = boltzmann._random_lowering(rng)
        assert a[:-1] == b[:-1]
        assert max(a[:-1]) - varrho > a[-1] > b[-1]
        assert varrho > math.log(len(a)) + 3


def test_a_gap_far_below_rounding_is_measured():
    (gap,) = boltzmann._differences([[100.0]], [[100.0, -100.0]])
    assert gap == pytest.approx(200 * math.exp(-200), rel=1e-13, abs=0)


@slow
@pytest.mark.parametrize("kind", ["up to d = 20", "equal lengths"])
def test_where_lemma_33_holds_as_printed(kind):
    rng = np.random.default_rng(0)
    pairs = [boltzmann._random_pair(rng) for _ in range(3000)]
    pairs = [x for x in pairs if (x.d <= 20 if kind == "up to d = 20" else len(x.a) == len(x.b))]
    gaps = np.abs(boltzmann._differences([x.a for x in pairs], [x.b for x in pairs]))
    assert len(pairs) > 500
    assert (gaps > [boltzmann.printed_gap(x.d, x.rho) for x in pairs]).all()


@slow
def test_the_positional_encoders_witness_and_that_its_correction_is_attained():
    found = witness(memorization.section_f21)
    assert (found["error"], found["bound"]) == (pytest.approx(math.hypot(7, 6)), 7)
    for width in 1, 2, 5:
        constants = lt.nn.separation(np.outer([1, -1], np.ones(width)), 3)
        assert constants.measured == pytest.approx(constants.corrected)


@slow
def test_theorem_42s_witness():
    found = witness(memorization.theorem_42)
    np.testing.assert_allclose(found["targets"], 0.1 + 0.6 * np.eye(4))
    assert (found["error"], found["bound"]) == (3, 2)


@slow
def test_lemma_5s_witness():
    found = witness(long_texts.lemma_5)
    assert (found["error"], found["bound"]) == pytest.approx((0.1, 0.05))


@slow
def test_theorem_4s_witness():
    found = witness(long_texts.theorem_4)
    assert (found["m"], found["n"], found["tokens"], found["bound"]) == (4, 1, 63_536, 0.1)
    assert found["error"] == pytest.approx((1 - 1e-7) ** 63_532 / 8)


@pytest.mark.parametrize("delta", [0.01, 0.1, 0.4])
def test_the_exact_deviation_of_a_chain_against_every_text(delta):
    table, blocks = np.array([[0.7, 0.3], [0.45, 0.55]]), 6
    found = long_texts._deviation(lt.markov.Source(table), 2, blocks, delta)
    texts = np.indices((2,) * (2 * blocks + 1)).reshape(2 * blocks + 1, -1).T
    chances = table[texts[:, :-1], texts[:, 1:]].prod(axis=1)
    deviations = 2 * np.abs(texts[:, 2::2].mean(axis=1) - 0.4)

    def beyond_it(limit):
        return max(chances[(texts[:, 0] == start) & (deviations > limit)].sum() for start in (0, 1))

    assert beyond_it(found + 1e-9) <= delta < beyond_it(found - 1e-9)


def test_dudleys_cases_have_bounds_that_say_something(monkeypatch):
    (trial,) = evidence(quoted.lemma_48, 0).printed
    assert (trial.cases > 50, trial.outcome) == (True, "holds")
    monkeypatch.setattr(quoted, "_REPEATS", 2)
    few = quoted.lemma_48(0).printed[0]
    assert few.cases < trial.cases / 10


def test_a_sampled_rate_counts_only_beyond_chance():
    nothing, rate = long_texts._surely_above(np.array([0, 60]), 100)
    p = mpmath.mpf(rate)
    tail = sum(math.comb(100, k) * p**k * (1 - p) ** (100 - k) for k in range(60, 101))
    assert nothing == 0
    assert float(tail) == pytest.approx(1e-12, rel=1e-6, abs=0)


@pytest.mark.parametrize(
    ("module", "statement", "bound", "factor"),
    [
        (boltzmann, "lemma_34", "last_entry_gap", 1.1),
        (long_texts, "observation_2", "risk_offset", 1 + 1e-6),
        (quoted, "lemma_35", "key_scale", 1e-3),
        (quoted, "lemma_50", "vc_bound", 0.03),
        pytest.param(quoted, "lemma_30", "pinsker", 0.95, marks=slow),
        pytest.param(quoted, "lemma_41", "enough_weights", 0.9, marks=slow),
        pytest.param(memorization, "lemma_37", "widened_units", 0.9, marks=slow),
        pytest.param(memorization, "lemma_40", "largest_id", 0.9, marks=slow),
        pytest.param(memorization, "lemma_40", "log10_gamma", 0.01, marks=slow),
    ],
)
def test_an_overstated_claim_is_false(module, statement, bound, factor, monkeypatch):
    scaled(monkeypatch, module, bound, factor)
    assert getattr(module, statement)(0).verdict == "false"


@slow
@pytest.mark.parametrize(
    ("module", "statement", "bound", "factor"),
    [
        (boltzmann, "lemma_33", "corrected_gap", 2 / 1.8),
        (memorization, "lemma_40", "log10_gamma", 0.01),
        (long_texts, "lemma_5", "corrected_mismatch", 0.99),
        (long_texts, "theorem_4", "corrected_accuracy", 0.3),
    ],
)
def test_an_overstated_correction_is_violated(module, statement, bound, factor, monkeypatch):
    scaled(monkeypatch, module, bound, factor)
    assert getattr(module, statement)(0).corrected.violated


@slow
@pytest.mark.parametrize(
    ("module", "statement", "bound", "repair"),
    [
        (boltzmann, "lemma_33", "printed_gap", boltzmann.corrected_gap),
        (memorization, "section_f21", "printed_constants", memorization.corrected_constants),
        (memorization, "theorem_42", "largest_rank", lambda width: 5),
        (long_texts, "lemma_5", "printed_mismatch", long_texts.corrected_mismatch),
    ],
)
def test_a_false_statement_holds_once_repaired(module, statement, bound, repair, monkeypatch):
    monkeypatch.setattr(module, bound, repair)
    assert not any(trial.violated for trial in getattr(module, statement)(0).printed)


def test_theorem_4s_witness_is_gone_in_a_longer_text(monkeypatch):
    monkeypatch.setattr(long_texts, "printed_length", lambda *case: 10**12)
    case = long_texts._copying(4, 1e-7), 1, 0.5, 0.1
    assert not long_texts._constant_texts([case], False).violated


@slow
@pytest.mark.parametrize(
    ("field", "factor"), [("least_norm", 1.01), ("greatest_norm", 0.99), ("least_gap", 1.01)]
)
def test_no_corrected_constant_can_be_tightened(field, factor, monkeypatch):
    def tightened(found):
        return found.corrected._replace(**{field: factor * getattr(found.corrected, field)})

    monkeypatch.setattr(memorization, "_CASES", 20)
    monkeypatch.setattr(memorization, "corrected_constants", tightened)
    assert memorization.section_f21(0).corrected.violated


@slow
def test_a_width_below_the_rank_does_not_memorise(monkeypatch):
    monkeypatch.setattr(memorization, "enough_width", lambda rank: max(rank - 1, 1))
    assert memorization.theorem_42(0).corrected.witness["error"] > 0.01


@slow
def test_lemma_37_cannot_stand_in_for_its_converse(monkeypatch):
    monkeypatch.setattr(lt.nn.FeedForward, "cancel_residual", lt.nn.FeedForward.absorb_residual)
    found = memorization.lemma_37(0)
    assert found.verdict == "holds"
    assert found.corrected.violated


@slow
def test_the_sampled_trials_can_fail(monkeypatch):
    rng, sticky = np.random.default_rng(0), lt.markov.Source([[0.6, 0.4], [0.4, 0.6]])

    def uncoupled(*args, **options):
        coupling = lt.markov.couple(*args, **options)
        return coupling._replace(independent=coupling.windows)

    with monkeypatch.context() as patch:
        patch.setattr(long_texts, "corrected_mismatch", long_texts.printed_mismatch)
        assert (
            "differs" in long_texts._sampled_coupling(sticky, long_texts._key(rng)).witness["claim"]
        )
    monkeypatch.setattr(long_texts, "couple", uncoupled)
    assert "sequence" in long_texts._sampled_coupling(sticky, long_texts._key(rng)).witness["claim"]
    scaled(monkeypatch, long_texts, "corrected_accuracy", 0.05)
    case = long_texts._random_source(rng, 2, 3), 1, 0.5, 0.1
    assert long_texts._sampled_deviations(rng, [case]).violated


def test_covers_and_pseudo_dimensions_of_known_classes(monkeypatch):
    cube = np.array([[0, 0], [0, 4], [4, 0], [4, 4]])
    assert [quoted.cover(cube, spread) for spread in (3, 4)] == [4, 1]
    assert [quoted.pseudo_dimension(cube[:size]) for size in (1, 3, 4)] == [0, 1, 2]
    found = witness(quoted.lemma_49)
    assert (found["error"], found["bound"]) == (3, pytest.approx(2.5))
    monkeypatch.setattr(quoted, "cover", lambda functions, spread: 1)
    assert quoted.lemma_48(0).verdict == "false"


@slow
@pytest.mark.parametrize("shift", [[0.05, 0], [0, -0.05]], ids=["lower", "upper"])
def test_weakened_bounds_on_the_ambiguity_are_caught(shift, monkeypatch):
    bounds = beyond._chernoff.log_bounds
    monkeypatch.setattr(beyond, "steps_against_answers", lambda more, less: (more, 0.95 * less))
    monkeypatch.setattr(beyond._chernoff, "log_bounds", lambda *x: bounds(*x) + np.array(shift))
    assert all(x.corrected.violated for x in beyond.ambiguity(0).values())


@slow
@pytest.mark.parametrize("factor", [0.999, 1.001])
def test_the_identity_of_information_is_tried_from_both_sides(factor, monkeypatch):
    scaled(monkeypatch, beyond._information, "at_one_history", np.array([1, factor, 1]))
    assert beyond.information(0).corrected.violated


@slow
def test_a_weakened_bound_on_all_windows_is_caught(monkeypatch):
    scaled(monkeypatch, beyond.Martingale, "deviation", 0.8)
    assert beyond.all_windows(0).corrected.violated
    rng = np.random.default_rng(0)
    assert any(beyond._exact_tails(rng, 2, 1, 0).violated for _ in range(20))
