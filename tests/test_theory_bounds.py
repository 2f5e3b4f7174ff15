"""What goes beyond the two papers, against sums over every text."""

import itertools
import math

import jax
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import optimize, stats

import lmtheory as lt
from lmtheory.markov._all_windows import coarse_martingale, martingale
from lmtheory.markov._hypotheses import log_patterns
from lmtheory.theory import _certificates
from lmtheory.theory._statements import beyond

from . import families, oracles
from .families import TASKS, VOCAB, assert_close, everyday, laws
from .test_theory_checks import coins, few_shot, uniform

slow = pytest.mark.slow
KEY = jax.random.key(0)


def opening(check):
    return repr(check).splitlines()[0]


def test_the_whole_prompt_breaks_a_tie_and_a_task_can_be_named():
    language, prompt = coins(0.9, 0.1, every=2), lt.Prompt([((), (1, 1))] * 2)
    check = lt.theory.check_icl(language, prompt, 1)
    assert (check.constants["task"], check.applies, check.printed_applies) == (1, True, True)
    assert "ties 2 tasks" in check.notes["tie"]
    assert_close(check.error, 0.8 / (1 + 9**4))
    assert "applies and holds" in opening(check)
    assert set(check.by_construction) == {"delimiters (14)", "nearly Markov (15)"}
    assert repr(check).count("by construction") == 2
    named = lt.theory.check_icl(language, prompt, 1, task="0")
    assert "tie" not in named.notes
    assert (named.applies, named.printed_applies) == (True, False)
    assert named.error <= named.certificate < named.bound == pytest.approx(1 - 1 / (1 + 9**4))
    assert "own form it does not apply, as demonstrations[0] alone" in repr(named)
    with pytest.raises(ValueError, match="rules out the task '1'"):
        lt.theory.check_icl(coins(0.9, 1.0, every=2), lt.Prompt([], 1), 1, task=1)


@slow
def test_a_check_opens_with_its_outcome_and_its_certificate_needs_no_assumption():
    tasks = lt.NGramTasks([[0.8, 0.1, 0.1], [0.1, 0.5, 0.4]], order=0)
    check = lt.theory.check_icl(lt.Language(tasks, delimiter=2), lt.Prompt([(0, 0)], 0), 1)
    assert (check.holds, check.applies, check.by_construction) == (None, False, ())
    assert check.printed_holds is None
    assert "does not apply, as a delimiter moves the odds" in opening(check)
    assert check.error <= check.certificate < 0.01
    world = uniform(coins(0.9, 0.1))
    assert "is vacuous" in opening(lt.theory.check_cot(world, lt.Prompt([((), 0, 1)] * 4)))
    broken = lt.theory.check_path_inference(world, lt.Prompt([((), 0, 0)]))
    assert "own form it is violated: the error is 0.1376, and the bound 0.125" in repr(broken)
    tiny = lt.theory.check_cot(world, lt.Prompt([((), 0, 0)] * 40))
    assert 0 < tiny.total_variation <= tiny.certificate < 1e-70
    plan = lt.theory.demonstrations_needed(world.language, lt.Prompt([((), 1)]), 1e-3)
    assert plan.exact == plan.by_bound == 4


@slow
def test_rivals_that_are_not_listed_count_as_far(monkeypatch):
    language, prompt = coins(0.9, 0.5, 0.1), lt.Prompt([((), 0)])
    assert lt.theory.check_icl(language, prompt, 1).certificate == pytest.approx(0.14 / 1.5)
    monkeypatch.setattr(_certificates, "_MOST_TASKS", 1)
    assert lt.theory.check_icl(language, prompt, 1).certificate == pytest.approx(0.2 / 1.5)


def mean_ambiguity(prior, table, shown):
    joint = prior[:, None]
    for _ in range(shown):
        joint = (joint[..., None] * table[:, None]).reshape(len(prior), -1)
    return np.sort(joint, axis=0)[:-1].sum()


def chernoff(first, second):
    both = (first > 0) & (second > 0)
    if not both.any():
        return math.inf

    def log_total(tilt):
        return math.log(np.sum(first[both] ** tilt * second[both] ** (1 - tilt)))

    inside = optimize.minimize_scalar(log_total, bounds=(0, 1), options={"xatol": 1e-12}).fun
    return -min(inside, log_total(0), log_total(1))


@everyday("name", ["bigram", "trigram", "small-hmm", "own"], "bigram")
@given(seed=st.integers(0, 10**6), zeros=st.sampled_from([0, 0.4]))
def test_ambiguity_bounds_enclose_the_truth_at_its_rate(name, seed, zeros):
    language, law, prior = few_shot(name, seed, zeros, every=3)
    examples = oracles.all_sequences(VOCAB, 3)
    table = np.array([[oracles.likelihood(law, t, x) for x in examples] for t in range(TASKS)])
    found = lt.theory.ambiguity_bounds(language, [0, 1, 2, 3, 10**9])
    truth = np.array([mean_ambiguity(prior, table, m) for m in range(4)])
    assert (found.lower[:4] <= truth * (1 + 1e-12)).all()
    assert (truth <= found.upper[:4] * (1 + 1e-12)).all()
    exponent = min(chernoff(*pair) for pair in itertools.combinations(table, 2))
    assert found.exponent == pytest.approx(exponent, rel=1e-6, abs=1e-12)
    for logs in found.log_lower, found.log_upper:
        assert -logs[-1] / 10**9 == pytest.approx(exponent, rel=1e-2, abs=1e-8)


def test_long_examples_need_no_listing():
    found = lt.theory.ambiguity_bounds(coins(0.6, 0.4), [1, 3], length=201)
    truth = stats.binom.cdf([100, 301], [201, 603], 0.6)
    assert (found.lower < truth).all()
    assert (truth < found.upper).all()
    assert_close(found.exponent, -201 * math.log(2 * 0.24**0.5))
    least, most = found.demonstrations_for(1e-30)
    needed = next(m for m in range(1, 99) if stats.binom.cdf(201 * m // 2, 201 * m, 0.6) <= 1e-30)
    assert needed - 3 <= least <= needed <= most <= needed + 3


@slow
def test_tasks_with_equal_laws_and_single_tasks():
    language = coins(0.9, 0.5, 0.1, 0.9, prior=[0.3, 0, 0.5, 0.2], every=2)
    found, merged = (lt.theory.ambiguity_bounds(language, [1, 50], merge=x) for x in (False, True))
    assert (found.alike, found.exponent) == (((0, 3),), 0)
    assert "stays above 0.2" in found.covers
    assert_close([found.lower[1], found.upper[1]], [0.2, 0.2])
    assert found.demonstrations_for(0.1) == (math.inf, math.inf)
    two = lt.theory.ambiguity_bounds(coins(0.9, 0.1, every=2), [1, 50])
    assert_close([merged.log_lower, merged.log_upper], [two.log_lower, two.log_upper])
    one = lt.theory.ambiguity_bounds(coins(0.9, every=2), 0)
    assert (one.upper[0], one.exponent, one.demonstrations_for(0.1)) == (0, math.inf, (0, 0))


@slow
def test_paths_and_their_answers():
    world = lt.zoo.arithmetic_world(leak=0.5, steps=2, modulus=3, maps=[(1, 1), (2, 0)])
    exponents = []
    for show, length in ("steps", 3), ("answer", 2):
        language = world.as_language(show=show)
        found = lt.theory.ambiguity_bounds(world if show == "steps" else language, [2])
        table = np.exp(language.task_log_likelihoods(np.array(oracles.all_sequences(3, length)))).T
        assert found.lower < mean_ambiguity(np.asarray(language.prior), table, 2) < found.upper
        exponent = min(chernoff(*pair) for pair in itertools.combinations(table, 2))
        assert found.exponent == pytest.approx(exponent, rel=1e-6)
        exponents.append(exponent)
    assert exponents[0] > exponents[1]


def test_what_the_bounds_cannot_cover_is_refused():
    bounds, rng = lt.theory.ambiguity_bounds, np.random.default_rng(0)
    hidden = lt.HMMTasks(*(laws(rng, 2, *shape, zeros=0) for shape in [(4,), (4, 4), (4, 200)]))
    for message, call in [
        ("carry = 0", lambda: bounds(coins(0.9, 0.1, every=2, carry=0.1), 1)),
        ("length=", lambda: bounds(coins(0.9, 0.1), 1)),
        ("every 2", lambda: bounds(coins(0.9, 0.1, every=2), 1, length=3)),
        ("at least 0", lambda: bounds(coins(0.9, 0.1, every=2), [-1])),
        ("limit is 512", lambda: bounds(coins(*np.linspace(0, 1, 600), every=2), 1)),
        ("shorter examples", lambda: bounds(lt.Language(lt.Delimited(hidden, every=9)), 1)),
        ("with num=", lambda: lt.theory.split_loss(coins(0.9, 0.1), 10**4)),
    ]:
        with pytest.raises(ValueError, match=message):
            call()


@everyday("eos", [None, 0], 0)
def test_the_split_of_a_loss(eos):
    (case, prior), (other, _) = (families.draw("trigram", seed, 0.25 - seed / 4) for seed in (0, 1))
    language, model = lt.Language(case.tasks(), prior, eos=eos), lt.Language(other.tasks())
    exact, law = lt.theory.split_loss(language, 3, model), case.law()
    texts = {x[: x.index(eos) + 1] if eos in x else x for x in oracles.all_sequences(VOCAB, 3)}
    losses = np.zeros(3)
    for text in texts:
        joint, theirs = (
            oracles.joint(law, prior, text),
            oracles.joint(other.law(), [1 / 3] * 3, text),
        )
        for task in np.flatnonzero(joint):
            losses -= joint[task] * np.log([joint[task] / prior[task], joint.sum(), theirs.sum()])
    assert_close(np.cumsum([exact[x][-1] for x in ("noise", "information", "own")]), losses)
    assert_close(exact["information"], exact["entropy_drop"])
    sampled = lt.theory.split_loss(language, 3, model, num=2000)
    for name in "noise", "information", "entropy_drop", "own":
        width = sampled[f"{name}_high"] - sampled[f"{name}_low"]
        assert (np.abs(sampled[name] - exact[name]) <= width + 1e-12).all()


@slow
def test_the_split_of_a_loss_counts_a_dirichlet_table_as_the_task():
    """The oracle is a pool of chains on a Gauss grid, for each row's Beta(2, 2) law."""
    nodes, weights = np.polynomial.legendre.leggauss(24)
    ones, weights = (nodes + 1) / 2, weights * (1 - nodes**2)
    rows, known = np.stack([1 - ones, ones], axis=1), [[0.9, 0.1], [0.2, 0.8]]
    tables = [known, *itertools.product(rows, rows)]
    prior = np.append(0.25, 0.75 * np.kron(weights, weights) / weights.sum() ** 2)
    pool = lt.theory.split_loss(lt.Language(lt.NGramTasks(np.array(tables)), prior), 5)
    tasks = lt.UnionTasks(lt.NGramTasks([known]), lt.DirichletTasks(2, 1, 2.0))
    found = lt.theory.split_loss(lt.Language(tasks, [0.25, 0.75]), 5)
    for name in "noise", "information", "entropy_drop":
        np.testing.assert_allclose(found[name], pool[name], atol=2e-5)
    # Under a uniform coin, the noise is 1/2 a token, and the number of heads is uniform.
    coin = lt.theory.split_loss(lt.Language(lt.DirichletTasks(2, 0, 1.0)), 2)
    assert_close(coin["noise"], [0.5, 1.0])
    assert_close(coin["information"], [math.log(2) - 0.5, math.log(3) + math.log(2) / 3 - 1])


def test_a_loss_is_not_split_where_the_task_is_summed_out():
    table = lt.DirichletTasks(2, 0, 1.0)
    for tasks, message in [
        (lt.Delimited(table, every=2), "DirichletTasks sums out each text's table"),
        (lt.UnionTasks(table, lt.ContextTreeTasks(2, 1, max_length=8)), "each text's tree"),
        (lt.SwitchingTasks(lt.NGramTasks([[0.5, 0.5]], order=0), 0.1), "inner tasks"),
        (lt.GeneratedTasks(lambda i: lt.DirichletTasks(2, 0, 0 * i.astype(float) + 1), 2), "table"),
        (lt.ChangePointTasks(table, [0.1] * 4), "inner tasks"),
        (lt.zoo.parity(64, 16).tasks, "subset"),
    ]:
        with pytest.raises(ValueError, match=message):
            lt.theory.split_loss(lt.Language(tasks), 3)


@slow
def test_a_narrow_model_has_an_approximation_error_and_an_untrained_one_has_not():
    language = lt.zoo.markov_pool(1, 6)
    corpus = language.sample(KEY, 2000, 3).tokens
    narrow, wide = (lt.nn.Transformer(6, 2, width=x, depth=1, heads=1, key=KEY) for x in (2, 16))
    narrow = lt.nn.train(narrow, corpus, steps=500, key=KEY, progress=False).model
    limited, untrained = (lt.theory.split_risk(language, corpus, x) for x in (narrow, wide))
    assert limited.risk >= limited.approximation > 0.5 * limited.risk > 0.02
    assert untrained.optimisation > 0.9 * untrained.risk > 50 * untrained.approximation > 0
    assert_close([sum(limited[1:]), sum(untrained[1:])], [limited.risk, untrained.risk])


@slow
def test_the_certificate_under_a_carry_needs_the_laws_without_it():
    """The query is one example, so the response's second token follows a delimiter."""
    found = []
    for seed in range(40):
        rng = np.random.default_rng(seed)
        tables = rng.dirichlet([0.2, 0.2], (2, 2, 2)) * 0.98 + 0.01
        chains = lt.NGramTasks(tables, rng.dirichlet([0.2] * 4, 2).reshape(2, 2, 2) * 0.96 + 0.01)
        carried, reset = (lt.Language(lt.Delimited(chains, every=1, carry=g)) for g in (0.1, 0))
        prompt, query = [0, 2, 1], [1]
        weights = np.exp(carried.posterior(prompt).log_probs)

        def laws(language, text):
            each = (language.all_response_log_probs(text, 2, task=task) for task in (0, 1))
            return np.exp(np.stack(list(each))).reshape(2, -1)

        whole, alone, fresh = laws(carried, prompt), laws(carried, query), laws(reset, query)
        right, wrong = (
            0.19 + 0.81 * _certificates.mixture(weights, x, x[0]) for x in (fresh, alone)
        )
        found.append([_certificates.mixture(weights, whole, alone[0]), right, wrong])
    certificate, right, wrong = np.transpose(found)
    assert (certificate <= right).all()
    assert (certificate > wrong).any()


def test_a_bound_with_a_predictor_is_called_a_diagnostic():
    language, prompt = coins(0.9, 0.1, every=2), lt.Prompt([((), (1, 1))] * 2)
    assert "however bad" not in repr(lt.theory.check_icl(language, prompt, 1))
    check = lt.theory.check_icl(language, prompt, 1, coins(0.9, 0.9, every=2))
    assert check.holds
    assert "distance from the reader, 0.7999. So they hold however bad it is" in repr(check)


@given(st.integers(1, 40), st.integers(0, 40), st.integers(2, 1000))
def test_the_count_of_patterns_against_integers(points, dimension, cells):
    dimension = min(points, dimension)
    total = sum(math.comb(points, i) * (cells - 1) ** i for i in range(dimension + 1))
    assert_close(log_patterns(points, dimension, cells), math.log(total))


@pytest.mark.parametrize("method", ["corrected", "all windows"])
def test_a_pseudo_dimension_replaces_the_number_of_windows(method):
    source = lt.markov.Source([[0.9, 0.1], [0.3, 0.7]])

    def need(n, **options):
        return lt.markov.tokens_for(source, n, 0.1, 0.05, method=method, **options)

    small, any_class = need(14, dimension=15), need(14)
    assert need(14, dimension=1).tokens < small.tokens < any_class.tokens / 50
    assert need(14, dimension=2**15) == need(14, dimension=2**14) == any_class
    assert need(1, dimension=2) == need(1)
    assert need(14, dimension=15, class_size=4) == need(14, class_size=4)
    assert lt.markov.tokens_to_learn(source, 14, 0.2, 0.05, method=method, dimension=15) == small
    enough, too_few = (
        lt.markov.accuracy_for(source, 14, tokens, 0.05, method=method, dimension=15).accuracy
        for tokens in (small.tokens, small.tokens - 1)
    )
    assert enough <= 0.1 + 1e-12 < too_few + 1e-12
    if method == "corrected":  # The theorem's formula, at its best number of cells.
        blocks = small.tokens // (small.gap + 15)

        def bound(k):
            count = sum(math.comb(2**15, i) * (k - 1) ** i for i in range(16))
            finite = small.xi + math.sqrt((math.log(count) + math.log(2 / 0.05)) / (2 * blocks))
            return 2 * (1 / k + (1 - 1 / k) * finite)

        assert 0.0999 < min(map(bound, range(100, 2000))) <= 0.1


@pytest.mark.parametrize(
    "table", [[[0.9, 0.1], [0.3, 0.7]], [[0, 0.5, 0.5], [1, 0, 0], [1, 0, 0]], [0.2, 0.8]]
)
@pytest.mark.parametrize("n", [1, 2, 4])
def test_the_coarse_constants_cover_the_exact_ones(table, n):
    exact, coarse = (x(lt.markov.Source(table), n) for x in (martingale, coarse_martingale))
    assert (np.array(exact) <= np.array(coarse) + 1e-12).all()
    assert coarse.step <= exact.step + n + 1


@slow
def test_equation_8():
    language, fair, near = (
        lt.Language(lt.NGramTasks([[p, 1 - p]], order=0)) for p in (0.8, 0.5, 0.7)
    )
    corpus = [[0, 0, 1], [0, 1]]

    def risk(share, p):
        return share * math.log(0.8 / p) + (1 - share) * math.log(0.2 / (1 - p))

    found = lt.theory.split_risk(language, corpus, fair, reference=near)
    assert_close([found.risk, found.approximation], [risk(0.8, 0.5), risk(0.8, 0.7)])
    assert_close(found.optimisation, risk(0.6, 0.5) - risk(0.6, 0.7))
    assert_close(sum(found[1:]), found.risk)
    found = lt.theory.split_risk(language, corpus, fair)
    assert_close(found.generalisation, risk(0.8, 0.5) - risk(0.6, 0.5))
    assert np.isnan(found[2:]).all()  # Nothing is known of this predictor's class.
    found = lt.theory.split_risk(language, corpus, fair, reference=language)
    assert_close(found[1:], [risk(0.8, 0.5) - risk(0.6, 0.5), risk(0.6, 0.5), 0])
    assert (
        lt.theory.split_risk(language, corpus, lt.CountPredictor(corpus, 2, 1)).approximation == 0
    )
    with pytest.raises(ValueError, match="rules out a token"):
        lt.theory.split_risk(language, corpus, lt.CountPredictor(corpus, 2))


@given(up=st.floats(1e-6, 1), down=st.floats(1e-6, 1))
def test_the_martingale_of_two_states(up, down):
    found = martingale(lt.markov.Source([[1 - up, up], [down, 1 - down]]), 0)
    expected = np.array(beyond.two_states(up, down))
    expected[0] *= min(up, down) < 1  # If every token is certain, nothing is random.
    np.testing.assert_allclose(found, expected, rtol=1e-8, atol=1e-12)


@pytest.mark.parametrize(
    "table", [[[0.9, 0.1], [0.3, 0.7]], [[0, 0.5, 0.5], [1, 0, 0], [1, 0, 0]]], ids=["", "periodic"]
)
def test_all_windows_are_within_their_bound(table):
    source, options = lt.markov.Source(table), {"method": "all windows"}
    need = lt.markov.tokens_for(source, 1, 0.1, 0.05, **options)
    accuracies = [
        lt.markov.accuracy_for(source, 1, need.tokens - x, 0.05, **options) for x in (0, 1)
    ]
    assert accuracies[0].accuracy <= 0.1 < accuracies[1].accuracy
    assert need.tokens < lt.markov.tokens_for(source, 1, 0.1, 0.05).tokens
    texts = np.asarray(source.sample(KEY, 200, need.tokens, [1]))
    deviations = lt.markov.largest_deviation(source, lt.markov.windows(texts, 1, gap=need.gap))
    assert 0.01 < np.quantile(deviations, 0.95) < 0.1
    assert lt.markov.tokens_to_learn(source, 1, 0.2, 0.05) == need


def test_a_class_too_large_to_count_has_no_length_and_a_wide_source_has_one():
    source = lt.markov.Source([[0.9, 0.1], [0.3, 0.7]])
    for method in "corrected", "all windows":
        assert lt.markov.tokens_for(source, 1024, 0.1, 0.05, method=method).tokens == math.inf
        assert lt.markov.accuracy_for(source, 1024, 10**9, 0.05, method=method).accuracy == math.inf
        assert (
            lt.markov.tokens_for(source, 1024, 0.1, 0.05, method=method, dimension=9).tokens < 1e13
        )
    wide = lt.markov.Source(np.full((128, 128), 1 / 128))
    assert martingale(wide, 1) == coarse_martingale(wide, 1)


def test_sources_that_all_windows_cannot_cover():
    def accuracy(table, n=1, tokens=10**6):
        source = lt.markov.Source(table)
        return lt.markov.accuracy_for(source, n, tokens, 0.05, method="all windows").accuracy

    assert accuracy(np.eye(2)) == accuracy([[0.5, 0.5]] * 2, 3, 3) == math.inf
    with pytest.raises(ValueError, match="corrected"):
        accuracy(np.full((2,) * 14, 0.5), 14)
    with pytest.raises(lt.markov.NotConverged, match="to mix"):
        accuracy([[1, 1e-30], [1e-30, 1]])


@slow
def test_a_certificate_covers_the_rounding_between_equal_laws():
    language = lt.zoo.einstein()
    for query in "Tesla", "Tesla Curie", "was was":
        check = lt.theory.check_icl(language, lt.Prompt([("Bohr was", "famous")], query), 1)
        assert check.total_variation <= check.certificate


def test_a_language_that_ends_is_not_told_to_wrap_itself():
    with pytest.raises(ValueError, match="eos can end a text"):
        lt.theory.ambiguity_bounds(lt.grammar("S -> 'a'", "S -> 'a' | 'b'", max_length=4), 2)
