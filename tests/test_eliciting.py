"""`elicit` against a list of every prompt."""

import itertools
from types import SimpleNamespace

import jax
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy.special import rel_entr

import lmtheory as lt

from . import oracles
from .families import FAMILIES, coins, draw, everyday, laws


def every_kl(oracle, task, predict, size, length, response=1):
    """By prompt, for those that the task can write."""
    found, responses = {}, list(itertools.product(range(size), repeat=response))
    for prompt in itertools.product(range(size), repeat=length):
        if oracles.likelihood(oracle, task, prompt):
            p = [oracles.likelihood(oracle, task, prompt + y, length) for y in responses]
            q = [
                own and np.prod([predict(prompt + y[:i])[x] for i, x in enumerate(y)])
                for own, y in zip(p, responses, strict=True)
            ]
            found[prompt] = rel_entr(p, q).sum()
    return found


def check(best, expected):
    assert best.exhaustive
    found = best.kl, expected[tuple(best.tokens.tolist())]
    np.testing.assert_allclose(found, min(expected.values()), atol=1e-7)


@everyday("name", FAMILIES, "trigram")
def test_the_reader_gets_the_best_of_all_prompts(name):
    case, prior = draw(name)
    language, oracle = lt.Language(case.tasks(), prior), case.law()
    for length, response in (3, 1), (2, 2):
        arguments = lambda x: oracles.prediction(oracle, prior, x), language.vocab_size, length
        expected = every_kl(oracle, 1, *arguments, response)
        check(lt.elicit(language, language, 1, length, response=response), expected)


@pytest.mark.slow
@given(st.integers(0, 10_000), st.integers(0, 4), st.integers(1, 2))
def test_any_predictor_gets_the_best_of_all_prompts(seed, length, response):
    rng = np.random.default_rng(seed)
    tables, others = ((laws(rng, 2, 3, 3, zeros=x), laws(rng, 2, 3, zeros=0)) for x in (0.25, 0))
    language, model = (lt.Language(lt.NGramTasks(*x)) for x in (tables, others))
    arguments = lambda x: oracles.prediction(oracles.ngram(*others), [0.5, 0.5], x), 3, length
    expected = every_kl(oracles.ngram(*tables), 0, *arguments, response)
    for predictor in model, SimpleNamespace(next_log_probs=model.next_log_probs):
        check(lt.elicit(predictor, language, 0, length, response=response), expected)


def test_merging_makes_a_long_search_exhaustive(dtype):
    biases, prior, length = np.array([0.3, 0.5, 0.62]), np.array([0.6, 1e-4, 0.4 - 1e-4]), 100
    language = lt.Language(lt.NGramTasks(np.c_[biases, 1 - biases], order=0), prior)
    heads = np.arange(length + 1)[:, None]
    weights = prior * biases**heads * (1 - biases) ** (length - heads)
    chances = weights @ biases / weights.sum(axis=1)
    expected = rel_entr(0.5, chances) + rel_entr(0.5, 1 - chances)
    best = lt.elicit(language, language, 1, length, limit=200)
    assert (best.exhaustive, (best.tokens == 0).sum()) == (True, expected.argmin())
    np.testing.assert_allclose(best.kl, expected.min(), atol=1e-6)


@pytest.mark.slow
def test_a_beam_search_says_so_and_comes_near_the_best():
    pool, task = lt.zoo.markov_pool(8, 3), 5
    model = lt.nn.Transformer(3, 8, width=8, depth=1, heads=2, key=jax.random.key(0))
    texts = pool.sample(jax.random.key(1), 256, 8, tasks=task).tokens
    for predictor in pool, model, lt.DirichletPredictor(3, 1, 1.0):
        best, near = (lt.elicit(predictor, pool, task, 8, limit=x) for x in (3**8, 8))
        assert (best.exhaustive, near.exhaustive) == (True, False)
        drawn = lt.kl(pool, predictor, texts, task=task).nats[:, -1]
        assert best.kl - 1e-6 <= near.kl <= np.quantile(drawn, 0.05)
        own = lt.kl(pool, predictor, near.tokens, task=task).nats[-1]
        np.testing.assert_allclose(near.kl, own, atol=1e-6)


def test_no_prompt_moves_a_predictor_that_ignores_it():
    fair = lt.Language(lt.NGramTasks([[0.5, 0.5]], order=0))
    for limit in 0, 100:
        best = lt.elicit(fair, coins(), 1, 3, limit=limit)
        np.testing.assert_allclose(best.kl, rel_entr([0.1, 0.9], 0.5).sum())
        assert best.tokens.tolist() == [1, 1, 1]  # Of those that tie, the task's likeliest.


@pytest.mark.slow
def test_a_prompt_does_not_end_and_a_task_that_is_ruled_out_is_infinitely_far():
    language = lt.grammar("S -> 'a' 'b' | 'b'", "S -> 'a' S | 'a'", max_length=8)
    assert language.decode(lt.elicit(language, language, 0, 2).tokens) == "a b"
    assert lt.elicit(language.with_prior([0, 1]), language, 0, 2).kl == np.inf
    for limit, start in (None, "There is no"), (0, "The beam search found no"):
        with pytest.raises(ValueError, match=f"{start} prompt of 3 tokens"):
            lt.elicit(language, language, 0, 3, limit=limit)


def test_bad_input_is_named():
    model = lt.nn.Recurrent(2, 4, width=4, depth=1, key=jax.random.key(0))
    broken = SimpleNamespace(next_log_probs=lambda x: coins().next_log_probs(x) * np.nan)
    for arguments, message in [
        ((coins(), coins(), 2, 3), "no task 2"),
        ((coins(), coins(), "fair", 3), "fair"),
        ((coins(), coins(), 0, -1), "length"),
        ((coins(), coins(), 0, 10**9), "limit is 1,024"),
        ((coins(), model, 0, 3), "language must be"),
        ((lt.zoo.mess3(), coins(), 0, 3), "2 tokens"),
        ((model, coins(), 0, 5), "max_length is 4"),
        ((broken, coins(), 0, 1), "NaN"),
    ]:
        with pytest.raises((ValueError, TypeError), match=message):
            lt.elicit(*arguments)
