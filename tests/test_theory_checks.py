"""The checks, against their formulas written out over enumerated texts."""

import functools
import inspect
import itertools
import math

import equinox as eqx
import jax
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import lmtheory as lt
from lmtheory._numerics.logspace import with_x64
from lmtheory._searches import reachable

from . import families, oracles
from .families import TASKS, VOCAB, assert_close, laws
from .test_path_worlds import PATHS, make

slow = pytest.mark.slow
KEY = jax.random.key(0)
FAMILIES = families.FAMILIES | {"bigram": lambda rng, zeros: families.ngram(rng, 1, zeros)}


def few_shot(name, seed=0, zeros=0, **options):
    rng = np.random.default_rng(seed)
    case = families.delimited(FAMILIES[name](rng, zeros), **options)
    prior = laws(rng, TASKS, zeros=0)
    return lt.Language(case.tasks(), prior), functools.cache(case.law()), prior


def coins(*zeros, prior=None, **options):
    tasks = lt.NGramTasks([[p, 1 - p] for p in zeros], order=0)
    return lt.Language(lt.Delimited(tasks, **(options or {"rate": 0.5})), prior)


def uniform(language, steps=2):
    size = language.num_tasks
    return lt.paths.World(language, lt.paths.Product(np.full((steps, size), 1 / size)))


def phi(law, size, length, counts):
    """Assumption 15 over every text of at most `length` tokens. The delimiter is the last token."""
    largest = 0.0
    for n in range(1, length):
        for text, task in itertools.product(oracles.all_sequences(size, n), range(TASKS)):
            for cut in np.flatnonzero(np.array(text) == size - 1) if counts(task, text) else ():
                whole, recent = law(task, text), law(task, text[cut + 1 :])
                with np.errstate(divide="ignore"):
                    gaps = np.log(whole[whole != recent] / recent[whole != recent])
                largest = max(largest, np.abs(gaps).max(initial=0))
    return largest


def possible(law):
    return lambda task, text: oracles.likelihood(law, task, text) > 0


def consistent_prompt(law, prior, shown, length):
    query = (0,) * (length - 1)
    task = np.argmax(oracles.joint(law, prior, query))
    examples = [
        x
        for x in oracles.all_sequences(VOCAB, length)
        if np.argmax(oracles.joint(law, prior, x)) == task
    ]
    return [examples[-i % len(examples)] for i in range(shown)], query, task


def responses(law, weights, text, size, length):
    each = [
        [oracles.likelihood(law, task, text + y, len(text)) for task in range(TASKS)]
        for y in oracles.all_sequences(size, length)
    ]
    return np.array(each) @ weights / np.sum(weights)


@pytest.mark.parametrize(
    ("name", "options", "shown"),
    [
        ("bigram", {"every": 2, "carry": 0.01}, 1),
        pytest.param("bigram", {"rate": 0.2, "carry": 0.02}, 1, marks=slow),
        pytest.param("small-hmm", {"every": 2, "carry": 0.05}, 1, marks=slow),
        pytest.param("own", {"every": 2, "carry": 0.05}, 1, marks=slow),
        pytest.param("small-hmm", {"every": 2}, 3, marks=slow),
        pytest.param("trigram", {"rate": 0.3}, 2, marks=slow),
        pytest.param("bigram", {"every": 2}, 0, marks=slow),
    ],
)
def test_in_context_learning_term_by_term(name, options, shown):
    language, law, prior = few_shot(name, **options)
    examples, query, task = consistent_prompt(law, prior, shown, 2)
    check = lt.theory.check_icl(language, lt.Prompt([((), x) for x in examples], query), 2)

    text = (*itertools.chain(*((*x, VOCAB) for x in examples)), *query)
    told, n = np.eye(TASKS)[task], len(text) + 2
    reader = responses(law, oracles.joint(law, prior, text), text, VOCAB + 1, 2)
    own, target = (responses(law, told, x, VOCAB + 1, 2) for x in (text, query))
    leak = phi(law, VOCAB + 1, n, possible(law)) if "carry" in options else 0
    odds = [(w := oracles.joint(law, prior, x)).sum() / w[task] - 1 for x in (query, *examples)]
    c, ambiguity = prior.max() / prior.min(), odds[0] / (1 + odds[0])
    eps = max(odds[1:], default=0) / (1 - ambiguity)
    later = max(2 * shown - 1, 0)
    total = math.exp(2 * leak * later) * c**shown * math.prod(odds)

    assert all(check.assumptions.values())
    assert_close(check.constants["history_leak"], leak)
    assert_close(check.error, np.abs(reader - target).max())
    assert_close(check.total_variation, np.abs(reader - target).sum() / 2)
    assert_close(check.terms["ambiguity"], np.abs(reader - own).max())
    assert_close(check.terms["history"], np.abs(own - target).max())
    assert_close(
        check.printed_bound, 2 * leak + (math.exp(2 * n * leak) * c * eps) ** shown * ambiguity
    )
    assert_close(check.bound, total / (1 + total) + math.tanh(leak))
    assert check.total_variation <= check.bound <= check.printed_bound * (1 + 1e-12)
    each = np.array([responses(law, x, text, VOCAB + 1, 2) for x in np.eye(TASKS)])
    mean = np.average(np.abs(each - target).sum(1) / 2, weights=oracles.joint(law, prior, text))
    assert check.certificate == pytest.approx(mean, rel=1e-10)


@slow
@pytest.mark.parametrize("seed", range(4))
@pytest.mark.parametrize("name", ["trigram", "small-hmm"])
def test_phi_counts_only_what_a_task_can_write(name, seed):
    language, law, _ = few_shot(name, seed, zeros=0.25 * (seed % 2), every=2, carry=0.3)
    plain = FAMILIES[name](np.random.default_rng(seed), 0.15)
    unreset = functools.cache(plain.law())
    for length in range(6):
        found = lt.theory.history_leak(language, length)
        assert found.exact
        assert_close(found.value, phi(law, VOCAB + 1, length, possible(law)))
        found = lt.theory.history_leak(lt.Language(plain.tasks(), delimiter=VOCAB - 1), length)
        assert_close(found.value, phi(unreset, VOCAB, length, possible(unreset)))


@slow
def test_a_sampled_phi_certifies_nothing(monkeypatch):
    language, law, prior = few_shot("small-hmm", every=2, carry=0.05)
    examples, query, _ = consistent_prompt(law, prior, 3, 2)
    exact = lt.theory.history_leak(language, 12)
    monkeypatch.setattr(reachable, "MAX_KEPT_BYTES", 10_000)
    sampled = lt.theory.history_leak(language, 12)
    check = lt.theory.check_icl(language, lt.Prompt([((), x) for x in examples], query), 1)
    assert (exact.exact, sampled.exact) == (True, False)
    assert 0 < sampled.value <= exact.value
    assert check.bound == check.printed_bound == math.inf
    assert "sampled lower bound" in check.notes["nearly Markov (15)"]
    other, *_ = few_shot("small-hmm", 1, every=2)
    with pytest.raises(ValueError, match="Lower the length to"):
        lt.paths.evidence_shift(language, other, 12)


@slow
def test_a_tiny_error_keeps_its_digits_and_a_failed_assumption_is_named():
    language = coins(0.9, 0.1, every=2)
    check = lt.theory.check_icl(language, lt.Prompt([(0, 0)] * 7, 0), 1)
    assert check.error == pytest.approx(0.8 / (1 + 9.0**15), rel=1e-10)
    assert check.bound == pytest.approx(1 / (1 + 9.0**15), rel=1e-10)
    check = lt.theory.check_icl(language, lt.Prompt([(0, 0), (1, 1)], 0), 1)
    assert [name for name, held in check.assumptions.items() if not held] == [
        "task consistency (13)"
    ]
    assert (check.applies, check.printed_applies, check.printed_bound) == (True, False, math.inf)
    assert check.bound == pytest.approx(0.1)
    assert "demonstrations[1] alone favours another task" in repr(check)


@slow
def test_bounds_beyond_float64_and_tasks_that_are_ruled_out():
    check = lt.theory.check_icl(coins(0.9, 0.1, every=2), lt.Prompt([(0, 0)] * 500, 0), 1)
    assert_close(check.log_bound, -1001 * math.log(9))
    assert "10^-955" in repr(check)
    check = lt.theory.check_icl(coins(1.0, 0.5, every=2), lt.Prompt([(0, 1)], 0), 1)
    assert (check.error, check.bound) == (pytest.approx(0.5), 1)
    check = lt.theory.check_icl(
        coins(0.5, 1.0, 0.2, prior=[0.5, 0.5, 0]), lt.Prompt([(0, 1)], 1), 1
    )
    assert (check.error, check.bound, check.constants["prior_imbalance"]) == (0, 0, 1)


@slow
def test_a_delimiter_that_carries_evidence():
    tasks = lt.NGramTasks([[0.8, 0.1, 0.1], [0.1, 0.5, 0.4]], order=0)
    check = lt.theory.check_icl(lt.Language(tasks, delimiter=2), lt.Prompt([(0, 0)], 0), 1)
    assert_close(check.constants["delimiter_evidence"], math.log(4))
    assert not check.assumptions["delimiters (14)"]
    assert check.bound == math.inf


@slow
@pytest.mark.parametrize("eos", [None, 0])
def test_a_predictor_adds_its_distance(eos):
    case, prior = families.draw("trigram", zeros=0)
    language = lt.Language(case.tasks(), prior, eos=eos)
    model = lt.nn.Transformer(VOCAB, 4, width=8, depth=1, heads=1, key=KEY, dtype=np.float64)
    bayes, check = (lt.theory.check_zero_shot(language, [1, 2], 3, x) for x in (None, model))

    def whole(law, y):
        last = y.index(eos) + 1 if eos in y else 3
        return oracles.likelihood(law, 0, (1, 2, *y[:last]), 2) * (set(y[last:]) <= {eos})

    def own(_, text):
        return np.exp(model.next_log_probs(np.array(text))[-1])

    weights, law = oracles.joint(case.law(), prior, (1, 2)), case.law()
    p, q, target = (
        np.array([whole(each, y) for y in oracles.all_sequences(VOCAB, 3)])
        for each in (
            own,
            lambda _, text: oracles.prediction(law, prior, text),
            lambda _, text: law(np.argmax(weights), text),
        )
    )
    assert_close(bayes.error, np.abs(q - target).max())
    assert_close(bayes.bound, 1 - weights.max() / weights.sum())
    assert_close(check.error, np.abs(p - target).max())
    assert_close(check.bound, bayes.bound + np.abs(p - q).max())
    assert_close(check.printed_bound, check.bound)
    assert lt.theory.check_zero_shot(language, [1, 2], 3, language).terms["pretraining"] < 1e-14


@slow
@given(st.integers(0, 10**6), st.integers(0, 4), st.sampled_from([0.001, 0.05, 0.5]))
def test_theorem_17_on_random_languages(seed, shown, carry):
    language, *_ = few_shot("bigram", seed, every=2, carry=carry)
    check = lt.theory.check_icl(
        language, lt.sample_prompts(language, jax.random.key(seed), 1, shown)[0], 1
    )
    assert check.total_variation <= check.bound * (1 + 1e-9) <= check.printed_bound * (1 + 1e-6)
    assert check.total_variation <= check.certificate <= check.bound * (1 + 1e-9)
    assert check.error <= sum(check.terms.values()) * (1 + 1e-9)


@slow
@pytest.mark.parametrize(
    ("kind", "queries"),
    [("reset", "independent"), ("reset", "loose"), ("carry", "tied"), ("plain", "own")],
)
def test_chain_of_thought_term_by_term(kind, queries):
    world, oracle = make(kind, queries)
    shown = [((0,), (1,), (0,)), ((1,), (1,), (0,))][: 2 if kind == "reset" else 1]
    prompt, m = lt.Prompt(shown, (1,)), len(shown)
    check, law = lt.theory.check_cot(world, prompt), oracle.laws[0]

    prior, task_prior = oracle.prior, np.asarray(world.language.prior)
    stationary = np.array([task_prior[a] * (a == b) for a, b in PATHS])
    each = np.array([oracle.likelihood([*shown, ((1,),)], path) for path in PATHS])
    index = np.argmax(prior * each)
    star = PATHS[index]

    def reader(weights, prompt):
        oracle.prior = weights
        return oracle.responses(prompt)

    told = np.eye(len(PATHS))[index]
    before, after, own = (reader(w, prompt) for w in (stationary, prior, told))
    target = reader(told, lt.Prompt([], (1,)))
    assert_close(check.error, np.abs(before - target).max())
    assert_close(check.terms["shift"], np.abs(before - after).max())
    assert_close(check.terms["ambiguity"], np.abs(after - own).max())
    assert_close(check.terms["history"], np.abs(own - target).max())

    def placed(_, text):
        return kind == "plain" or all((t == VOCAB) == (i % 4 == 3) for i, t in enumerate(text))

    leak = 0 if kind == "reset" else phi(law, oracle.size, 4 * m + 3, placed)
    texts = [sum(example, ()) for example in shown]
    s = np.array([[[law(t, x[:j])[x[j]] for t in range(TASKS)] for j in (1, 2)] for x in texts])
    o = [s.prod(axis=0)[j].sum() / s.prod(axis=0)[j, star[j]] - 1 for j in (0, 1)]
    asked = np.array([[law(t, ())[x[0]] for t in range(TASKS)] for x in [*texts, (1,)]])
    g = np.array([(asked @ oracle.query_probs[path[1]]).prod() for path in PATHS])
    rivals = [path for path, p in zip(PATHS, prior, strict=True) if p > 0 and path != star]
    nearest = min(np.not_equal(path, star).sum() for path in rivals)
    total = prior.max() / prior[index] * g[prior > 0].max() / g[index]
    total *= math.exp(2 * leak * (3 * m - 2)) * (o[0] * o[1] + (nearest == 1) * sum(o))
    evidences = stationary @ each, prior @ each
    shift = np.abs(prior - stationary) @ each / max(evidences)
    assert_close(check.constants["history_leak"], leak)
    assert_close(check.bound, shift + total / (1 + total) + math.tanh(leak))
    assert check.total_variation <= check.bound
    pairs = zip(stationary * each / evidences[0], np.eye(len(PATHS)), strict=True)
    distances = [w * np.abs(reader(x, prompt) - target).sum() / 2 for w, x in pairs if w]
    assert check.certificate == pytest.approx(sum(distances), rel=1e-10)

    after_each = task_prior * s
    expected = {
        "ambiguity_coefficient": (after_each.sum(-1) / after_each.max(-1)).max() - 1,
        "path_imbalance": max(
            prior.max() / prior[prior > 0].min(), task_prior.max() / task_prior.min()
        ),
        "query_floor": asked.min(),
        "literal_query_floor": asked.max(axis=1).min(),
        "prior_mismatch": np.abs(prior - stationary).sum(),
        "log_inverse_evidence": -math.log(min(evidences)),
    }
    literal = [oracles.joint(law, task_prior, x[:j]) for x in texts for j in (2, 3)]
    expected["literal_ambiguity_coefficient"] = max(w.sum() / w.max() for w in literal) - 1
    for name, value in expected.items():
        assert_close(check.constants[name], value)
    lemma = lt.theory.check_compositional_shift(world, prompt)
    assert_close(lemma.printed_bound, expected["prior_mismatch"] / min(evidences))
    assert_close(lemma.bound, shift)
    apart = np.abs(stationary / evidences[0] - prior / evidences[1]) @ each / 2
    assert lemma.total_variation <= lemma.certificate == pytest.approx(apart, rel=1e-10)


@slow
def test_the_witnesses_against_lemma_32_and_theorem_26():
    world, prompt = uniform(coins(0.9, 0.1)), lt.Prompt([((), 0, 0)])
    check = lt.theory.check_path_inference(world, prompt)
    assert_close([check.error, check.printed_bound, check.bound], [0.1376, 0.125, 0.19])
    assert (check.printed_holds, check.holds) == (False, True)
    assert "VIOLATED" in repr(check)
    literal = lt.theory.check_path_inference(world, prompt, reading="literal")
    assert not literal.assumptions["c1 eps < 1 (25)"]
    assert (literal.printed_bound, literal.bound) == (math.inf, check.bound)
    composed, repeated = (lt.theory.check_cot(world, lt.Prompt([((), 0, y)] * 4)) for y in (1, 0))
    assert (round(composed.printed_terms["shift"]), round(composed.error, 2)) == (15242, 0.72)
    assert (round(repeated.printed_terms["shift"], 2), round(repeated.error, 8)) == (9.29, 2e-8)
    assert composed.printed_vacuous
    told = lt.theory.check_path_inference(world, prompt, path=["1", "0"])
    assert not told.assumptions["each step favours the path"]
    assert check.bound < told.error <= told.bound < 1


@slow
def test_the_printed_rate_with_separated_paths():
    language = coins(0.9, 0.2, prior=[0.6, 0.4])
    world = lt.paths.World(
        language, lt.paths.Codebook([[0, 0, 0], [1, 1, 0], [0, 1, 1]], [0.4, 0.3, 0.3])
    )
    check = lt.theory.check_path_inference(world, lt.Prompt([(0, 0, 0, 0)] * 2, 0))
    c1, eps = 1.5, 0.08 / 0.54
    assert_close(check.printed_bound, c1 * 0.2**-3 / (1 - c1 * eps) * (c1 * eps) ** 4)
    assert check.constants["separation"] == check.constants["nearest_rival"] == 2


@slow
def test_evidence_shift():
    certain, nearly = uniform(coins(1.0), 4), uniform(coins(0.99), 4)
    prompt = lt.Prompt([(0,) * 5], 0)
    lemma, section = (
        lt.theory.check_evidence_shift(nearly, prompt, pretraining=certain, printed=printed)
        for printed in ("lemma 52", "section 7.1")
    )
    assert_close([lemma.error, lemma.printed_bound], [1 - 0.99**4, 0])
    assert_close(section.printed_bound, 0.03 / 0.99**6)
    assert_close(lemma.bound, 2 - 0.99**4 - 0.99**6)
    assert (lemma.printed_holds, section.printed_holds) == (False, False)
    assert (
        lt.theory.check_compositional_shift(nearly, prompt, pretraining=certain).bound == math.inf
    )
    assert_close(lt.theory.check_cot(nearly, prompt, pretraining=certain).bound, lemma.bound)

    world, oracle = make("reset", "shifted")
    prompt = lt.Prompt([((0,), (1,), (0,))], (1,))
    check, after = lt.theory.check_evidence_shift(world, prompt), oracle.responses(prompt)
    oracle.laws = oracle.laws[:1] * 3
    oracle.prior = np.array([float(world.language.prior[a]) * (a == b) for a, b in PATHS])
    assert_close(check.error, np.abs(oracle.responses(prompt) - after).max())
    assert check.total_variation <= check.certificate <= check.bound < math.inf


@slow
def test_chain_of_thought_for_any_predictor():
    world = lt.zoo.arithmetic_world(leak=0.5, steps=2, modulus=3, maps=[(1, 1), (2, 0)])
    prompt, reader = lt.Prompt([(0, 1, 2)], 1), world.as_language()
    same = lt.theory.check_path_inference(world, prompt, reader)
    other = lt.theory.check_cot(world, prompt, reader)
    assert same.terms["pretraining"] < 1e-14
    assert_close(other.terms["pretraining"], other.terms["shift"])
    assert_close(other.error, same.error)


@slow
def test_pretraining():
    case, prior = families.draw("trigram", zeros=0)
    language, law = lt.Language(case.tasks(), prior), case.law()
    corpus = np.asarray(language.sample(KEY, 20_000, 3).tokens)
    check = lt.theory.check_pretraining(language, corpus, delta=0.1, constant=3.0)
    histories = [h for n in range(3) for h in oracles.all_sequences(VOCAB, n)]
    counts = np.array(
        [
            np.bincount(corpus[(corpus[:, : len(h)] == h).all(axis=1), len(h)], minlength=VOCAB)
            for h in histories
        ]
    )
    truth = np.array([oracles.prediction(law, prior, h) for h in histories])
    floor = min(oracles.joint(law, prior, x).sum() for x in oracles.all_sequences(VOCAB, 3))
    assert_close(check.error, np.abs(counts / counts.sum(1, keepdims=True) - truth).max())
    assert_close(
        check.bound, math.sqrt(math.log(20 * len(histories) * VOCAB) / 2 / counts.sum(1).min())
    )
    assert_close(
        check.printed_bound, 3 * (VOCAB**5 / 60_000**0.25 + math.sqrt(math.log(10) / 60_000))
    )
    assert_close(check.constants["log_floor"], math.log(floor))
    assert check.printed_vacuous
    assert check.error < check.bound < 1

    whole = lt.theory.check_pretraining(language, corpus, prompt=[1], response_length=2, delta=0.1)
    seen = np.bincount(corpus[corpus[:, 0] == 1, 1:] @ [VOCAB, 1], minlength=VOCAB**2)
    exact = responses(law, oracles.joint(law, prior, (1,)), (1,), VOCAB, 2)
    assert_close(whole.error, np.abs(seen / seen.sum() - exact).max())
    assert_close(whole.bound, 2 * check.bound)

    model = lt.nn.Transformer(VOCAB, 2, width=8, depth=1, heads=1, key=KEY)
    trained = lt.theory.check_pretraining(language, corpus, model, delta=0.1)
    assert_close(trained.error, lt.exact_error(language, model, 2).sup)
    assert_close(trained.bound, check.bound + trained.terms["optimisation"])
    assert_close(
        trained.constants["token_radius"],
        np.linalg.norm(np.float64(model.embedding[:-1]), axis=1).max(),
    )
    merged = eqx.tree_at(
        lambda m: m.embedding, model, model.embedding.at[1].set(model.embedding[0])
    )
    assert not lt.theory.check_pretraining(language, corpus, merged).assumptions[
        "separable tokens (9)"
    ]
    assert lt.theory.check_pretraining(language, corpus[:3]).bound == math.inf


@slow
def test_how_many_demonstrations():
    language, pool = coins(0.7, 0.4, 0.2, prior=[0.4, 0.3, 0.3], every=2), [(0, 0), (0, 0), (0, 0)]
    plan = lt.theory.demonstrations_needed(
        language, lt.Prompt(pool, 0), 1e-3, max_demonstrations=40
    )

    def check(m):
        return lt.theory.check_icl(language, lt.Prompt([(0, 0)] * m, 0), 1)

    def off(m):
        return language.posterior(lt.Prompt([(0, 0)] * m, 0)).ambiguity

    assert off(plan.exact) <= 1e-3 < off(plan.exact - 1)
    assert check(plan.by_bound).bound <= 1e-3 < check(plan.by_bound - 1).bound
    assert plan.exact < plan.by_bound < plan.by_printed_bound
    assert_close(plan.log_printed_bound[5], check(5).log_printed_bound)
    mixed = lt.theory.demonstrations_needed(
        language, lt.Prompt([*pool, (1, 1)], 0), 1e-3, max_demonstrations=40
    )
    assert mixed.exact <= mixed.by_bound <= mixed.by_printed_bound == math.inf


@slow
@pytest.mark.parametrize("carry", [0.0, 0.5])
def test_which_demonstrations(carry, monkeypatch):
    language, law, prior = few_shot("bigram", every=2, carry=carry)
    examples = oracles.all_sequences(VOCAB, 2)[:7]
    pool = lt.Prompt(examples, 1)

    def off(rows):
        text = (*itertools.chain(*((*examples[i], VOCAB) for i in rows)), 1)
        return 1 - (w := oracles.joint(law, prior, text))[2] / w.sum()

    best = [min(itertools.combinations(range(7), size), key=off) for size in range(8)]
    lesson = lt.theory.choose_demonstrations(language, pool, 2, size=3)
    assert (lesson.indices, lesson.exhaustive) == (best[3], True)
    assert_close(lesson.ambiguity, off(best[3]))
    assert off(best[2]) < off(best[1])
    fewest = lt.theory.choose_demonstrations(language, pool, "2", target=off(best[2]) * 1.0001)
    assert (fewest.indices, fewest.reached) == (best[2], True)
    hopeless = lt.theory.choose_demonstrations(language, pool, 2, target=1e-30)
    assert (hopeless.indices, hopeless.reached) == (min(best, key=off), False)

    monkeypatch.setattr(lt.theory._planning, "MAX_SUBSETS", 10)
    greedy = ()
    for _ in range(3):
        greedy = min(((*greedy, i) for i in range(7) if i not in greedy), key=off)
    lesson = lt.theory.choose_demonstrations(language, pool, 2, size=3)
    assert (lesson.indices, lesson.exhaustive) == (greedy, False)


def test_names_stay_text_in_a_notebook():
    tasks = lt.NGramTasks([[0.9, 0.1], [0.1, 0.9]], order=0)
    language = lt.Language(lt.Delimited(tasks, every=2), task_names=["<script>", "b"])
    page = lt.theory.check_icl(language, lt.Prompt([(0, 0)], 0), 1)._repr_html_()
    assert "&lt;script&gt;" in page
    assert "<script>" not in page


def test_mistakes_are_explained():
    language, prompt = coins(0.9, 0.1, every=2), lt.Prompt([(0, 0)], 0)
    theory, world = lt.theory, uniform(language, 1)
    for error, message, call in [
        (TypeError, "of type Prompt", lambda: theory.check_icl(language, [0], 1)),
        (ValueError, "at least 1", lambda: theory.check_icl(language, prompt, 0)),
        (ValueError, "limit", lambda: theory.check_icl(language, prompt, 10**9)),
        (ValueError, "every 2", lambda: theory.check_icl(language, lt.Prompt([(0, (0, 0))]), 1)),
        (ValueError, "one prompt", lambda: theory.check_zero_shot(language, [[0], [1]], 1)),
        (TypeError, "next_log_probs", lambda: theory.check_icl(language, prompt, 1, len)),
        (TypeError, "of type World", lambda: theory.check_cot(language, prompt)),
        (ValueError, "every step", lambda: theory.check_cot(world, lt.Prompt([(0, None)], 0))),
        (TypeError, "World or a prior", lambda: theory.check_cot(world, prompt, pretraining=1)),
        (ValueError, "'literal'", lambda: theory.check_cot(world, prompt, reading="loose")),
        (ValueError, "delta", lambda: theory.check_pretraining(language, [[0]], delta=1)),
        (ValueError, "both", lambda: theory.check_pretraining(language, [[0]], prompt=[0])),
        (ValueError, "exactly one", lambda: theory.choose_demonstrations(language, prompt, 0)),
        (
            ValueError,
            "pool has 1",
            lambda: theory.choose_demonstrations(language, prompt, 0, size=2),
        ),
        (ValueError, "between 0 and 1", lambda: theory.demonstrations_needed(language, prompt, 2)),
    ]:
        with pytest.raises(error, match=message):
            call()
    with with_x64(False), pytest.raises(ValueError, match="jax_enable_x64"):
        theory.check_icl(language, prompt, 1)


@slow
def test_every_function_refuses_float32(float32):
    for name in lt.theory.__all__:
        function = getattr(lt.theory, name)
        if inspect.isfunction(function):
            parameters = inspect.signature(function).parameters.values()
            with pytest.raises(ValueError, match="jax_enable_x64"):
                function(*(None for x in parameters if x.default is x.empty))


def has_nan(check):
    tables = check.terms, check.printed_terms, check.bound_terms, check.constants
    numbers = [check.error, check.bound, check.printed_bound]
    return np.isnan([*numbers, *(x for table in tables for x in table.values())]).any()


@slow
def test_an_infinite_phi_leaves_no_nan():
    """No text starts with 1, but an example after a delimiter does."""
    tasks = lt.NGramTasks([[[0.4, 0.3, 0.3]] * 3, [[0.2, 0.5, 0.3]] * 3], [[1, 0, 0]] * 2)
    language = lt.Language(tasks, delimiter=2)
    for check in (
        lt.theory.check_icl(language, lt.Prompt([], (0, 0)), 1),
        lt.theory.check_icl(language, lt.Prompt([(0, 0), (1, 0)], 0), 1),
        lt.theory.check_cot(uniform(language, 1), lt.Prompt([(0, 0), (1, 0)], 1)),
    ):
        assert check.constants["history_leak"] == check.bound == math.inf
        assert not has_nan(check)


@slow
def test_one_path_leaves_no_ambiguity_and_lemma_31_needs_no_phi(monkeypatch):
    world = lt.paths.World(coins(0.9, 0.1), lt.paths.Codebook([[0, 1]]))
    check = lt.theory.check_path_inference(world, lt.Prompt([((), 1, 0)]))
    assert (check.error, check.bound, check.constants["nearest_rival"]) == (0, 0, 2)
    monkeypatch.delattr("lmtheory.theory._worlds.leaks")
    assert lt.theory.check_compositional_shift(world, lt.Prompt([((), 1, 0)])).holds


@slow
def test_texts_that_end_or_are_impossible():
    tables = [np.full((2, *[3] * (n + 1)), 1 / 3) for n in range(3)]
    short = lt.Language(lt.TableTasks(tables), delimiter=2)
    with pytest.raises(ValueError, match="end before 4 tokens"):
        lt.theory.check_path_inference(uniform(short, 1), lt.Prompt([((), 0)], 0))
    ended = lt.Language(lt.NGramTasks([[0.5, 0.3, 0.2], [0.1, 0.7, 0.2]], order=0), eos=2)
    assert lt.theory.check_zero_shot(ended, [0, 2], 2, ended).error == 0
    other, theory = lt.Language(lt.NGramTasks([[0, 0.5, 0.5]], order=0)), lt.theory
    composed = uniform(coins(1.0, 0.0)), lt.Prompt([((), 0, 1)])
    for message, call in [
        ("sequence 0.$", lambda: theory.check_zero_shot(other, [0], 1)),
        ("in the predictor", lambda: theory.check_zero_shot(ended, [0], 1, other)),
        ("pretraining world", lambda: theory.check_cot(*composed)),
        (
            "max_demonstrations=4",
            lambda: theory.demonstrations_needed(
                short, lt.Prompt([(0, 1)]), 0.1, max_demonstrations=4
            ),
        ),
    ]:
        with pytest.raises(lt.ImpossibleEvidence, match=message) as caught:
            call()
        assert "throw" not in str(caught.value)


@slow
def test_a_predictor_reads_no_more_texts_than_there_are_prefixes():
    batches = []

    class Even:
        def next_log_probs(self, tokens):
            batches.append(len(tokens))
            return jax.numpy.full((len(tokens), tokens.shape[1] + 1, 3), -math.log(3))

    lt.theory.check_zero_shot(coins(0.9, 0.1), [0], 2, Even())
    assert batches == [3, 3]


@slow
def test_too_many_histories_are_refused_before_they_are_listed(monkeypatch):
    cycle = lt.Language(lt.NGramTasks(np.roll(np.eye(8), 1, axis=1)[None]))
    check = lt.theory.check_pretraining(cycle, [np.arange(12) % 8])
    assert check.constants["histories"] == 1 + 8 * 11
    monkeypatch.delattr(lt.theory._pretraining, "possible_histories")
    dense = lt.Language(lt.NGramTasks(np.full((1, 8, 8), 1 / 8)))
    with pytest.raises(ValueError, match="8 tokens are estimated at 16,777,216"):
        lt.theory.check_pretraining(dense, [np.arange(12) % 8])


@slow
@pytest.mark.parametrize("show", ["steps", "answer"])
def test_a_language_of_paths_resets_by_construction(show, monkeypatch):
    language, theory = uniform(coins(0.9, 0.2)).as_language(show=show), lt.theory
    examples = [(0, 0, 1), (1, 0, 0), (0, 1, 1)] if show == "steps" else [(0, 1), (1, 0), (1, 1)]
    pool = lt.Prompt(examples, 0)
    with pytest.raises(ValueError, match="follows every"):
        theory.choose_demonstrations(language, lt.Prompt([(0, ())]), 0, size=1)

    def results():
        lesson = theory.choose_demonstrations(language, pool, 1, size=2)
        plan = theory.demonstrations_needed(language, pool, 0.1, max_demonstrations=3)
        return [*lesson.indices, lesson.ambiguity, *plan.log_ambiguity]

    with monkeypatch.context() as patch:
        patch.delattr(theory._planning, "_log_joints")
        patch.delattr(theory._history, "supremum")
        quick = results()
    monkeypatch.setattr(theory._planning, "resets", lambda *_: False)
    assert_close(quick, results())
