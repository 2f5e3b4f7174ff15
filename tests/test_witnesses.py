"""Lemma 32 and Theorem 26 as printed: exact fractions against the checks, which share no code."""

from fractions import Fraction

import numpy as np
import pytest

import lmtheory as lt
from lmtheory.theory._statements import exact_worlds
from lmtheory.theory._statements.exact_worlds import READINGS, sides

slow = pytest.mark.slow
WITNESSES = exact_worlds.witnesses()


def broken(case):
    """The statements that it breaks, under each reading."""
    found = [sides(case, reading) for reading in READINGS]
    return [
        {k for k, (x, y) in each._asdict().items() if x > y} if each else set() for each in found
    ]


def test_the_witnesses_in_exact_fractions():
    step, rare, query, other, two, longer = WITNESSES.values()
    both, lemma = {"lemma_32", "theorem_26"}, {"lemma_32"}
    assert sides(step, "literal").lemma_32 == (Fraction(1, 6), 0)
    assert sides(query, "literal").theorem_26 == (Fraction(9, 20), 0)
    assert [round(float(x), 3) for x in sides(rare, "literal").theorem_26] == [0.943, 0.082]
    assert sides(two, READINGS[2]).lemma_32 == (Fraction(86, 625), Fraction(1, 8))
    assert broken(step) == [lemma, lemma, set()]
    assert broken(rare) == [both, set(), set()]
    assert broken(query) == [both, both, set()]
    assert broken(other) == [both] * 3
    assert broken(longer) == [set(), set(), both]
    assert [round(float(x), 4) for x in sides(longer, READINGS[2]).theorem_26] == [0.0713, 0.0017]
    assert broken(two) == [set(), set(), lemma]


def test_random_worlds_break_the_literal_reading_unaided(monkeypatch):
    monkeypatch.setattr(exact_worlds, "witnesses", dict)
    for literal, least, _ in exact_worlds.trials(0).values():
        assert (literal.violated, least.violated, literal.cases > 200) == (True, True, True)


def test_with_no_zeros_the_literal_reading_never_covers_two_steps():
    rng = np.random.default_rng(0)
    cases = [exact_worlds.random_case(rng) for _ in range(600)]
    positive = [x for x in cases if all(map(all, x.step_laws))]
    steps = [len(x.demonstrations[0][1]) for x in positive]
    assert set(steps) == {1, 2, 3}
    assert {n for n, x in zip(steps, positive, strict=True) if sides(x, "literal")} == {1}


def checks(case, reading):
    starts, laws = (np.array(x, float) for x in (case.query_laws, case.step_laws))
    chains = lt.NGramTasks(np.repeat(laws[:, None], laws.shape[1], axis=1), starts)
    prior = lt.paths.Codebook(
        list(case.path_prior), np.array(list(case.path_prior.values()), float)
    )
    world = lt.paths.World(
        lt.Language(lt.Delimited(chains, rate=0.5)),
        prior,
        query_step=0,
        query_probs=np.array(case.query_tasks, float),
    )
    shown = [(() if x is None else x, *y) for x, y in case.demonstrations]
    prompt = lt.Prompt(shown, () if case.query is None else case.query)
    for path in case.path_prior:  # The paper's target is the one that each step favours.
        try:
            found = lt.theory.check_path_inference(world, prompt, path=path, reading=reading)
        except ValueError:
            continue
        if found.printed_applies:
            return found, lt.theory.check_cot(world, prompt, path=path, reading=reading)
    return ()


@slow
@pytest.mark.parametrize(("reading", "name"), [(READINGS[0], "literal"), (READINGS[2], "stepwise")])
def test_the_checks_agree_with_the_fractions(reading, name):
    rng = np.random.default_rng(1)
    drawn = [exact_worlds.random_case(rng) for _ in range(300)]
    drawn = [x for x in drawn if np.shape(x.step_laws) == (2, 2) and len(x.path_prior) <= 4]
    applying = [x for x in [*WITNESSES.values(), *drawn] if sides(x, reading)]
    assert len(applying) > 12
    for case in applying:
        for check, (error, bound) in zip(checks(case, name), sides(case, reading), strict=True):
            expected = float(error), float(bound)
            assert (check.error, check.printed_bound) == pytest.approx(
                expected, rel=1e-12, abs=1e-12
            )
            assert (check.printed_holds, check.holds) == (error <= bound, True)
