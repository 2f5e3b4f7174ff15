"""A user's own conjecture: what is drawn, the search in plain Python, shrinking, and the code."""

import collections
from fractions import Fraction

import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import lmtheory as lt
from lmtheory.theory._conjectures.choices import Laws, Random
from lmtheory.theory._conjectures.plain import Conjecture

slow = pytest.mark.slow


def search(*args, **options):
    return lt.theory.search(*args, progress=False, **options)


def drawn(generate, num):
    conjecture = Conjecture(generate, lambda _: (0, 0), Random(np.random.default_rng(0)))
    return [conjecture.attempt().case for _ in range(num)]


def rebuilt(witness, generate=None):
    names = {"generate": generate}
    exec(witness.code, names)
    return names["case"]


def test_laws_reach_zeros_and_ties_and_stay_laws():
    laws, positive = (
        np.array(drawn(lambda d, x=x: d.law((2, 3), positive=x), 400)) for x in (0, 1)
    )
    for each in laws, positive:
        np.testing.assert_allclose(each.sum(axis=-1), 1, rtol=1e-14)
        assert 0.1 < np.mean(each[:, 0, 0] == each[:, 0, 1]) < 0.5
        assert (each[:, 0] == each[:, 1]).all(axis=1).any()
        assert ((each > 0) & (each < 1e-4)).any()
    assert 0.2 < np.mean((laws == 0).any(axis=(1, 2))) < 0.5
    assert (laws == 1).any()
    assert positive.min() > 0


@given(st.integers(0, 10**6), st.integers(1, 5), st.booleans())
def test_a_simpler_law_is_a_law_of_its_kind(seed, size, positive):
    kind = Laws((2, size), positive)
    value = kind.fresh(Random(np.random.default_rng(seed)))
    for plainer in [*kind.simpler(value), Laws((1, 2), positive).fit(value)]:
        np.testing.assert_allclose(plainer.sum(axis=-1), 1, rtol=1e-13)
        assert plainer.min() > 0 if positive else plainer.min() >= 0


@slow
def test_one_token_can_rule_out_a_task():
    def inequality(table):
        reader = lt.Language(lt.NGramTasks(table, order=0))
        return 2, jnp.sum(reader.posterior(jnp.array([0])).log_probs > -jnp.inf)

    found = search(lambda draw: draw.law((2, 2)), inequality)
    assert sorted(np.asarray(found.witness.case)[:, 0]) == [0, 1]  # The text itself is possible.
    assert not search(lambda draw: draw.law((2, 2), positive=True), inequality, steps=0).violated


@slow
def test_a_traced_witness_is_in_fractions_and_a_tie_is_no_witness():
    def inequality(case):
        return case["p"][0] * case["x"], 0.3 + 0.1 * case["n"].astype(float)

    found = search(
        lambda d: {"p": d.law(3), "x": d.uniform(0.1, 0.7), "n": d.integers(1, 9)}, inequality
    )
    case = rebuilt(found.witness)
    assert (found.traced, case["p"].tolist(), case["x"], case["n"]) == (True, [1, 0, 0], 0.5, 1)
    assert inequality(case) == (found.witness.left, found.witness.right)
    assert found.left > 0.69  # The case itself stays the worst that was found.
    # In float64 0.1 + 0.2 > 0.3, and shrinking passes through such ties.
    found = search(
        lambda d: d.uniform(0.05, 0.22, 2), lambda x: (jnp.where(x.sum() > 0.3, 1.0, 0.0), 0.5)
    )
    values = (Fraction(x).limit_denominator(10**6) for x in found.witness.case.tolist())
    assert sum(values) > Fraction(3, 10)


def test_sizes_shrink_and_the_code_runs():
    def generate(draw):
        return [draw.law(draw.integers(2, 9)), "a 'name'"]

    def inequality(case):
        return float(np.count_nonzero(np.asarray(case[0]) > 0.01)), 2

    for seed in range(3):
        found = search(generate, inequality, seed=seed)
        assert (found.violated, found.traced, found.climbed) == (True, False, False)
        assert "[jnp.array([1/3, 1/3, 1/3], float), \"a 'name'\"]" in found.witness.code
        assert inequality(rebuilt(found.witness)) == (3, 2)
        assert str(found).endswith(found.witness.code.rstrip())
    assert len(search(generate, inequality, seed=1, shrink=0).witness.case[0]) > 3


def test_an_object_of_the_users_is_rebuilt_by_the_generator():
    def generate(draw):
        return lt.markov.Source(draw.law((2, 2), positive=True))

    found = search(generate, lambda source: (source.stationary()[0], 0.6))
    assert "generate(lt.theory.Draw(" in found.witness.code
    assert rebuilt(found.witness, generate).stationary()[0] == found.witness.left > 0.6
    with pytest.raises(ValueError, match=r"draws shape \(2, 2\)"):
        generate(lt.theory.Draw([[0.5, 0.5]]))


def test_plain_python_counts_what_it_leaves_out_and_forgives_rounding():
    found = search(
        lambda d: d.source(order=1), lambda s: (s.stationary().sum() + 1e-15, 1), steps=0
    )
    assert (found.violated, found.witness, found.cases + found.undefined) == (False, None, 256)
    assert found.undefined > 0
    assert "start" in found.first_error
    assert found.first_error in str(found)
    assert found.ratio <= 1


def test_the_steps_of_plain_python_find_what_its_draws_miss():
    def generate(draw):
        return [float(draw.uniform()) for _ in range(6)]

    options = [{"cases": 64, "steps": steps} for steps in (0, 150)]
    found = [search(generate, lambda x: (sum(x), 5.2), **each).violated for each in options]
    assert found == [False, True]


def test_random_numbers_of_the_users_own_are_refused():
    rng = np.random.default_rng(0)
    for generate, inequality in [
        (lambda _: rng.uniform(), lambda x: (x, 0.9)),
        (lambda draw: draw.uniform(), lambda x: (x, 1 + rng.uniform())),
    ]:
        with pytest.raises(ValueError, match="same draws"):
            search(generate, inequality)


def test_a_nearly_stuck_source_is_reached_and_a_named_tuple_is_written():
    named = collections.namedtuple("Case", "source limit")
    found = search(
        lambda draw: named(draw.source(positive=True), 1e4),
        lambda case: (case.source.mixing_time(1, 0.01), case.limit),
    )
    case = rebuilt(found.witness)
    assert case.source.mixing_time(1, 0.01) > case.limit


def test_cases_that_miss_the_hypotheses_are_counted():
    found = search(lambda d: float(d.uniform()), lambda x: (x, 1 if x < 0.2 else np.inf), steps=0)
    assert found.cases + found.skipped == 256 > 3 * found.cases
    assert f"not tried: {found.skipped}." in str(found)


@slow
def test_a_prompt_of_a_language_with_names_is_in_words():
    language = lt.zoo.einstein()
    found = search(lambda d: d.prompt(language), lambda x: (len(x.demonstrations), 0))
    assert any(repr(word) in found.witness.code for word in language.vocabulary)
    assert language.log_prob(rebuilt(found.witness)) > -np.inf


def test_a_fault_in_the_functions_is_raised_with_its_case():
    with pytest.raises(AttributeError, match="stationery") as caught:
        search(lambda draw: draw.source(), lambda source: (source.stationery(), 1))
    assert "case = lt.markov.Source(" in caught.value.__notes__[0]
    assert caught.value.__context__ is None
    for error, message, generate, inequality in [
        (ValueError, "xi", lambda d: d.source(), lambda s: (s.mixing_time(1, -1), 1)),
        (ValueError, "tokens must be at least 1", lambda d: d.language(tokens=0), len),
        (ValueError, "One draw", lambda d: d.law((10**6, 10**6)), len),
        (TypeError, "is None", lambda d: d.source(), lambda s: (None, 1)),
        (TypeError, "one length", lambda d: d.prompt(lt.zoo.mess3()), len),
        (TypeError, "two functions", lambda d: 0, 1.0),
    ]:
        with pytest.raises(error, match=message):
            search(generate, inequality)


@slow
def test_drawn_prompts_are_possible_and_sizes_vary():
    def generate(draw):
        language, world = draw.language(tokens=2), draw.world(tokens=2, steps=(1, 2))
        return language, draw.prompt(language), world, draw.prompt(world, (0, 2))

    languages, prompts, worlds, chains = zip(*drawn(generate, 24), strict=True)
    for language, prompt, world, chain in zip(languages, prompts, worlds, chains, strict=True):
        assert language.log_prob(prompt) > -np.inf
        assert world.posterior(chain).log_evidence > -np.inf
        assert all(len(parts) == 1 + world.prior.steps for parts in chain.demonstrations)
    assert {x.num_tasks for x in languages} == {2, 3}
    assert {len(x.demonstrations) for x in prompts} == {0, 1, 2, 3}
    assert {x.prior.steps for x in worlds} == {1, 2}


@slow
def test_the_checks_can_be_used_in_a_conjecture():
    def generate(draw):
        language = draw.language(tokens=2)
        return language, draw.prompt(language)

    def inequality(case, share=0.5):
        check = lt.theory.check_icl(*case, 1)
        return check.total_variation, share * check.bound

    assert not search(generate, lambda case: inequality(case, 1), cases=64, steps=32).violated
    witness = search(generate, inequality).witness
    language, prompt = rebuilt(witness)
    assert (language.num_tasks, prompt.demonstrations) == (2, ())
    assert inequality((language, prompt)) == (witness.left, witness.right)

    def far_apart(language):
        bounds = lt.theory.ambiguity_bounds(language, [2])
        return bounds.upper, 4 * bounds.lower

    left, right = far_apart(rebuilt(search(lambda d: d.language(tokens=2), far_apart).witness))
    assert left > right


@slow
def test_the_search_breaks_the_literal_lemma_32_unaided():
    def generate(draw):
        world = draw.world(tokens=2, steps=1)
        return world, draw.prompt(world, 1)

    def inequality(case):
        check = lt.theory.check_path_inference(*case, reading="literal")
        return check.error, check.printed_bound

    error, bound = inequality(rebuilt(search(generate, inequality).witness))
    assert error > bound + 0.01
