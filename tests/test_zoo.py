"""The built-in languages. `benchmarks/ginc_published.py` holds GINC to the published files."""

import chex
import jax
import numpy as np
import pytest

import lmtheory as lt

from .families import assert_close, exhaustive

KEY = jax.random.key(0)


def test_einstein_settles_on_the_demonstrated_task():
    language = lt.zoo.einstein()
    assert_close(language.posterior("Einstein was").probs, [1 / 3] * 3)
    assert language.posterior("Tesla was thinker ;").ambiguity > 0.4
    for shown, answer in [("chemist", "physicist"), ("Polish", "German"), ("persistent", "wise")]:
        prompt = lt.Prompt([("Curie was", shown)], "Einstein was")
        assert language.vocabulary[np.argmax(language.condition(prompt).log_probs)] == answer
    assert np.isfinite(language.log_prob("was was Einstein ;"))


def test_einstein_prior_and_carry():
    language = lt.zoo.einstein(prior_imbalance=4, carry=0.2)
    assert_close(language.prior.max() / language.prior.min(), 4)
    alone = language.response_log_prob("Einstein was", "inventor", task="profession")
    assert_close(alone, lt.zoo.einstein().response_log_prob("Einstein was", "inventor", task=0))
    primed = language.response_log_prob("Tesla was inventor ; Einstein was", "inventor", task=0)
    assert_close(np.exp(primed) - np.exp(alone), 0.2 * 0.98 / 2)


@pytest.mark.slow
def test_ginc_has_the_published_structure():
    language = lt.zoo.ginc()
    assert language.vocabulary[:2] + language.vocabulary[26:28] == ("/", "a", "z", "ab")
    assert (language.vocabulary[-1], language.delimiter) == ("ax", 0)
    assert np.mean(language.tasks.transitions == 0) == pytest.approx(0.57, abs=0.005)
    assert (language.tasks.emissions[:, ::10, 0] == 1).all()
    sample = language.sample(KEY, 100, 1024)
    np.testing.assert_array_equal(language.posterior(sample.tokens).dominant, sample.tasks)
    assert -language.log_prob(sample.tokens).mean() / 1024 == pytest.approx(1.32, abs=0.08)


@pytest.mark.slow
def test_ginc_prompts_are_labelled_from_the_concept_and_the_start_property():
    hmm, prompts = lt.zoo.ginc().tasks, lt.zoo.ginc_prompts(KEY, 400, 8, 3)
    moves, emits = np.asarray(hmm.transitions), np.asarray(hmm.emissions[0])
    for i in range(10):
        firsts = np.append(prompts.demonstrations[i, :, 0], prompts.queries[i, 0])
        laws = []
        for start in (p for p in range(1, 10) if emits[p::10, firsts].any(axis=0).all()):
            weights = (np.arange(100) % 10 == start) * 1.0
            for token in prompts.queries[i]:
                weights = (weights * emits[:, token]) @ moves[prompts.tasks[i]]
            laws += [weights @ emits / weights.sum()] if weights.any() else []
        assert any(np.allclose(law, np.exp(prompts.answer_log_probs[i]), 0, 1e-12) for law in laws)
    impossible = np.isneginf(lt.zoo.ginc().log_prob(prompts.tokens())).mean()
    assert impossible == pytest.approx(2 / 3, abs=0.1)
    assert np.isfinite(lt.zoo.ginc(every=3).log_prob(prompts.tokens())).all()


@pytest.mark.slow
@pytest.mark.parametrize(
    ("k", "expected"),
    [(3, [56, 95]), exhaustive(5, [97, 100]), *(exhaustive(k, [100, 100]) for k in (8, 10))],
)
@pytest.mark.heavy
def test_ginc_accuracy(k, expected):
    prompts = lt.zoo.ginc_prompts(KEY, 2500, 64, k)
    table = lt.few_shot_curves(lt.zoo.ginc(every=k), prompts, demonstrations=[0, 64])
    np.testing.assert_allclose(100 * table["accuracy"], expected, atol=2.5)


def test_markov_pool_grows_by_appending_chains():
    small, large = (lt.zoo.markov_pool(n, 4, 2).tasks.transitions for n in (3, 9))
    chex.assert_shape(small, (3, 4, 4, 4))
    np.testing.assert_array_equal(small, large[:3])
    with pytest.raises(ValueError, match=r"10\^31"):
        lt.zoo.markov_pool(order=30)


def test_a_large_pool_predicts_like_the_dirichlet_reader():
    tokens = [0, 1, 1, 0, 1]
    pool = lt.zoo.markov_pool(20_000, 2, alpha=0.5)
    assert lt.kl(lt.DirichletPredictor(2, 1, 0.5), pool, tokens).nats.max() < 1e-3


def test_mess3():
    assert_close(lt.zoo.mess3().beliefs("A")[:, 0], [[1 / 3] * 3, [0.85, 0.075, 0.075]])
    tasks = lt.zoo.mess3([0.05, 0.2], 0.6).tasks
    assert_close(tasks.transitions[:, 0], [[0.9, 0.05, 0.05], [0.6, 0.2, 0.2]])
    with pytest.raises(ValueError, match=r"x must lie between 0 and 0\.5"):
        lt.zoo.mess3(0.6)


@pytest.mark.slow
def test_arithmetic_in_both_formats():
    steps, answer = lt.zoo.arithmetic(), lt.zoo.arithmetic("answer")
    assert (steps.num_tasks, steps.vocabulary[-1], steps.task_names[6]) == (
        64,
        ";",
        "x+1 > 2x > 3x+2",
    )
    assert_close(steps.prior[:2], [0.99 / 4 + 0.01 / 64, 0.01 / 64])
    assert_close(np.exp(steps.response_log_prob("1", "2 4 0 ;", task=6)), (0.9 + 0.1 / 7) ** 3)
    assert_close(np.exp(answer.response_log_prob("1", "0 ;", task=6)), 0.9**3 + (1 - 0.9**3) / 7)
    prompt = lt.Prompt([(1, None, None, 0), (2, None, None, 6)], 3)
    expected = lt.zoo.arithmetic_world().answer_log_probs(prompt)
    assert_close(answer.next_log_probs(prompt)[-1], expected)
    assert lt.sample_prompts(answer, KEY, 5, 2).tokens().shape == (5, 7)


@pytest.mark.slow
def test_arithmetic_accuracy():
    table = lt.experiments.arithmetic_accuracy(leaks=(0, 0.01))
    expected = [
        [0.14, 0.17, 0.18, 0.19, 0.20],
        [0.14, 0.13, 0.13, 0.14, 0.14],
        [0.19, 0.21, 0.24, 0.48, 0.88],
        [0.19, 0.26, 0.68, 0.95, 1.00],
    ]
    # Three standard errors of the difference between two runs of 4,000 prompts, at its widest.
    measured = table["accuracy"][table["prompt"] != "zero-shot"]
    np.testing.assert_allclose(measured, np.ravel(expected), atol=0.034)


@pytest.mark.slow
def test_log_ambiguity_falls_in_proportion_to_the_separation():
    table = lt.experiments.separated_paths(demonstrations=(200, 400), num=50)
    slopes = np.diff(table["log_ambiguity"].reshape(4, 2))[:, 0] / 200
    np.testing.assert_allclose(slopes, -0.5 * np.log(6) * np.arange(1, 5), rtol=0.1)
