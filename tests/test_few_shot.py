"""Predictors, prompts and curves."""

import itertools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import stats

import lmtheory as lt
from lmtheory._evaluation import answering
from lmtheory._statistics.intervals import quantile_with_intervals, with_intervals

from . import oracles
from .families import assert_close, coins, draw

KEY = jax.random.key(0)


@pytest.mark.parametrize("order", [0, 1, 3, 40])
@given(tokens=st.lists(st.integers(0, 2), max_size=14), alpha=st.floats(1e-3, 10))
def test_dirichlet_predictor_equals_counting(order, tokens, alpha):
    expected = []
    for t in range(len(tokens) + 1):
        counts = np.full(3, alpha)
        for s in range(order, t):
            counts[tokens[s]] += tokens[s - order : s] == tokens[t - order : t]
        expected.append(np.log(counts / counts.sum()))
    rows = lt.DirichletPredictor(3, order, alpha).next_log_probs([*tokens, lt.PAD])
    assert_close(rows, [*expected, expected[-1]])


def test_dirichlet_predictor_under_jit_vmap_and_grad(dtype):
    def log_prob(alpha):
        return lt.DirichletPredictor(2, 0, alpha).next_log_probs(jnp.array([0, 0]))[-1, 1]

    alphas = np.array([0.5, 2.0], dtype)
    slopes = jax.jit(jax.vmap(jax.grad(log_prob)))(alphas)
    assert_close(slopes, 1 / alphas - 1 / (1 + alphas), dtype)
    with pytest.raises(ValueError, match="above 0"):
        lt.DirichletPredictor(2, 0, 0.0)


def test_kl_and_its_mask():
    language, baseline = coins(), lt.DirichletPredictor(2, 0, 1.0)
    tokens = language.encode([[0, 0], [1]])
    one = stats.entropy([0.82, 0.18], [2 / 3, 1 / 3])
    two = stats.entropy([0.73 / 0.82, 0.09 / 0.82], [0.75, 0.25])
    for result in (lt.kl(language, baseline, tokens), jax.jit(lt.kl)(language, baseline, tokens)):
        assert_close(result.nats, [[0, one, two], [0, one, one]])
        assert result.mask.tolist() == [[True, True, True], [True, True, False]]
        assert_close(result.mean(), (2 * one + two) / 5)


def test_kl_with_zeros_and_with_a_bad_predictor():
    class Short:
        def next_log_probs(self, tokens):
            return jnp.zeros((*tokens.shape, 2))

    certain = lt.Language(lt.NGramTasks([[1, 0]]))
    assert lt.kl(coins(), certain, []).nats.tolist() == [np.inf]
    assert_close(lt.kl(certain, coins(), []).nats, [np.log(2)])
    with pytest.raises(ValueError, match=r"time \+ 1"):
        lt.kl(coins(), Short(), [0])
    with pytest.raises(TypeError, match="needs a method"):
        lt.kl(coins(), len, [0])


@pytest.fixture(scope="module")
def few_shot():
    case, prior = draw("every", zeros=0)
    language = lt.Language(case.tasks(), prior)
    return language, case.law(), prior, lt.sample_prompts(language, KEY, 300, 3)


def test_prompts_are_laid_out_and_labelled(few_shot):
    language, law, _, prompts = few_shot
    assert prompts.tokens().shape == (len(prompts), 10)
    for i in range(5):
        np.testing.assert_array_equal(language.encode(prompts[i]), prompts.tokens()[i])
        expected = law(int(prompts.tasks[i]), tuple(prompts.queries[i].tolist()))
        assert_close(np.exp(prompts.answer_log_probs[i]), expected)
        assert int(prompts.answers[i]) == expected.argmax()
    np.testing.assert_array_equal(prompts.tokens(0), prompts.queries)
    assert set(lt.sample_prompts(language, KEY, 300, 3, tasks=2).tasks.tolist()) == {2}


def test_curves_equal_the_average_over_prompts(few_shot, monkeypatch):
    monkeypatch.setattr(answering, "_TOKENS_PER_CALL", 460)  # Seven parts, the last one short.
    language, law, prior, prompts = few_shot
    baseline = lt.DirichletPredictor(4, 1, 1.0)
    table = lt.few_shot_curves(language, prompts, baseline)
    assert table["demonstrations"].tolist() == [0, 1, 2, 3]
    task_laws = np.exp(prompts.answer_log_probs)
    for m in range(4):
        tokens = prompts.tokens(m)
        model = np.exp(baseline.next_log_probs(tokens)[:, -1])
        bayes = [oracles.prediction(law, prior, x) for x in tokens]
        joint = np.array([oracles.joint(law, prior, x) for x in tokens])
        best = np.isclose(model, model.max(axis=1, keepdims=True))
        expected = {
            "accuracy": best[np.arange(len(best)), task_laws.argmax(axis=1)] / best.sum(axis=1),
            "error": np.abs(model - task_laws).max(axis=1),
            "kl": stats.entropy(bayes, model, axis=1),
            "task_kl": stats.entropy(task_laws, model, axis=1),
            "ambiguity": 1 - joint.max(axis=1) / joint.sum(axis=1),
        }
        for name, values in expected.items():
            assert_close(table[name][m], values.mean())
            assert table[f"{name}_low"][m] < values.mean() < table[f"{name}_high"][m]
    assert not lt.few_shot_curves(language, prompts, language)["kl"].any()


@pytest.mark.parametrize("kind", ["proportion", "mean"])
def test_intervals_cover_the_truth_as_often_as_they_say(kind):
    rng = np.random.default_rng(0)
    values = (
        rng.random((1000, 400)) < 0.3 if kind == "proportion" else rng.gamma(3, 0.1, (1000, 400))
    )
    table = with_intervals("x", values, 0.9)
    assert np.mean((table["x_low"] < 0.3) & (table["x_high"] > 0.3)) == pytest.approx(0.9, abs=0.03)


def test_a_quantile_interval_covers_at_least_as_often_as_it_says():
    table = quantile_with_intervals("x", np.random.default_rng(0).random((500, 128)), 0.9)
    assert 0.94 < np.mean((table["x_low"] < 0.9) & (table["x_high"] > 0.9)) < 0.99
    assert np.isnan(quantile_with_intervals("x", np.arange(5.0)[None], 0.9)["x_high"])


def test_few_shot_mistakes_are_explained(few_shot):
    language, *_, prompts = few_shot
    with pytest.raises(ValueError, match="need a language with a delimiter"):
        lt.sample_prompts(coins(), KEY, 1, 1)
    with pytest.raises(ValueError, match="pass length="):
        lt.sample_prompts(coins(delimiter=0), KEY, 1, 1)
    with pytest.raises(ValueError, match="examples have 2 tokens"):
        lt.sample_prompts(language, KEY, 1, 1, length=3)
    with pytest.raises(ValueError, match="have 3 demonstrations, not 4"):
        lt.few_shot_curves(language, prompts, demonstrations=[4])
    with pytest.raises(ValueError, match="another vocabulary"):
        lt.few_shot_curves(coins(), prompts)
    other = lt.Language(lt.Delimited(language.tasks.tasks, every=3))
    with pytest.raises(lt.ImpossibleEvidence, match="position 2 of prompt 0"):
        lt.few_shot_curves(other, prompts)


@pytest.mark.slow
def test_a_delimiter_that_falls_by_chance_is_never_the_answer():
    tables = []
    for options in ({"rate": 0.6}, {"every": 3}):
        language = lt.Language(lt.Delimited(coins().tasks, **options))
        prompts = lt.sample_prompts(language, KEY, 100, 1, length=3)
        tables.append(lt.few_shot_curves(language, prompts))
    jax.tree.map(assert_close, *tables)
    with pytest.raises(TypeError, match=r"prompts\.tokens\(\)"):
        language.posterior(prompts)


def test_kl_past_a_token_that_one_side_rules_out():
    certain = lt.Language(lt.NGramTasks([[1, 0]]))
    assert lt.kl(coins(), certain, [0, 1, 0]).nats.tolist() == [np.inf] * 4
    with pytest.raises(lt.ImpossibleEvidence):
        lt.kl(certain, coins(), [0, 1])
    assert lt.kl(certain, coins(), [0, 1], throw=False).mask.tolist() == [True, True, False]


@pytest.mark.parametrize("output", [[2.0, 1.0], [0.5, 0.5], [-3.0, -3.0], [np.inf, 0.0]])
def test_a_predictor_of_logits_or_of_plain_probabilities_is_refused(output):
    class Mine:
        def next_log_probs(self, tokens):
            return np.broadcast_to(output, (*tokens.shape[:-1], tokens.shape[-1] + 1, 2))

    for measure, argument in (lt.kl, [0, 1]), (lt.exact_error, 2):
        with pytest.raises(ValueError, match=r"Mine\.next_log_probs must return log-probabilities"):
            measure(coins(), Mine(), argument)


def test_a_predictor_in_half_precision_is_accepted():
    class Rounded:
        def next_log_probs(self, tokens):
            return coins().next_log_probs(tokens).astype(jnp.bfloat16)

    assert abs(lt.kl(coins(), Rounded(), [0, 1, 1]).mean()) < 0.01


@pytest.mark.slow
@pytest.mark.parametrize("delimiters", [{"every": 4}, {"rate": 0.3}], ids=["every", "rate"])
@pytest.mark.parametrize("query_length", [0, 1, 2])
def test_steps_between_a_query_and_its_answer_are_summed_out(delimiters, query_length, monkeypatch):
    monkeypatch.setattr(answering, "_TOKENS_PER_CALL", 1000)
    rng = np.random.default_rng(0)
    chains, prior = rng.dirichlet(np.ones(2), (3, 2)), np.array([0.2, 0.3, 0.5])
    chains[0, 0] = [0, 1]
    language = lt.Language(lt.Delimited(lt.NGramTasks(chains), **delimiters), prior)
    prompts = lt.sample_prompts(language, KEY, 11, 2, length=4, query_length=query_length)
    np.testing.assert_array_equal(language.encode(prompts[3]), prompts.tokens()[3])
    assert len(prompts[3].demonstrations[0]) == 5 - query_length

    def likelihoods(x):
        return np.prod([chains[:, a, b] for a, b in itertools.pairwise(x)], axis=0) * np.ones(3)

    def answers(query):  # [task, token], by a power of each chain.
        start = np.eye(2)[query[-1]] if query else np.full(2, 0.5)
        return start @ np.linalg.matrix_power(chains, 4 - max(len(query), 1))

    truth, bayes = [], []
    for i, query in enumerate(prompts.queries.tolist()):
        texts = [*prompts.demonstrations[i].tolist(), query]
        joint = prior * np.prod([likelihoods(text) for text in texts], axis=0)
        truth.append(answers(query)[int(prompts.tasks[i])])
        bayes.append(joint @ answers(query) / joint.sum())
    assert_close(np.exp(prompts.answer_log_probs), np.pad(truth, ((0, 0), (0, 1))))

    class Opaque:
        def next_log_probs(self, tokens):
            return language.next_log_probs(tokens, throw=False)

    for predictor in None, language, Opaque():
        table = lt.few_shot_curves(language, prompts, predictor, demonstrations=[2])
        assert_close(table["task_kl"], [stats.entropy(truth, bayes, axis=1).mean()])
        assert_close(table["kl"], [0])


def test_a_query_of_the_wrong_length_is_refused(few_shot):
    with pytest.raises(ValueError, match="only 1 tokens precede an answer"):
        lt.sample_prompts(few_shot[0], KEY, 300, 3, query_length=2)
    long = lt.Language(lt.Delimited(coins().tasks, every=12))
    with pytest.raises(ValueError, match=r"3\^10 ways to write the steps.*pass a key"):
        lt.few_shot_curves(long, lt.sample_prompts(long, KEY, 1, 1, query_length=1))
    with pytest.raises(TypeError, match="demonstrations must be a list"):
        lt.few_shot_curves(few_shot[0], few_shot[-1], demonstrations=3)
