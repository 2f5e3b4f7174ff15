"""The count estimator, and errors over all histories, against plain loops."""

import itertools

import jax
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import lmtheory as lt

from .families import assert_close

documents = st.lists(st.integers(0, 2), max_size=4)


@given(
    st.lists(documents, min_size=1, max_size=3).filter(any), documents, st.sampled_from([0, 0.5])
)
def test_the_count_estimator_counts(corpus, other, alpha):
    predictor = lt.CountPredictor(corpus, 3, alpha)
    for text in [*corpus, other]:
        counts = np.array(
            [
                [sum(d[: k + 1] == [*text[:k], token] for d in corpus) for token in range(3)]
                for k in range(len(text) + 1)
            ]
        )
        weights = np.where(counts.any(axis=1, keepdims=True), counts + alpha, 1)
        assert_close(
            np.exp(predictor.next_log_probs(text)), weights / weights.sum(1, keepdims=True)
        )
        np.testing.assert_array_equal(predictor.visits(text), counts.sum(axis=1))


def test_the_count_estimator_pads_traces_and_saves(tmp_path):
    lt.save(lt.CountPredictor([[0, 1], [0, 2], [1]], 3), tmp_path / "counts")
    rows = jax.jit(lt.load(tmp_path / "counts").next_log_probs)(np.array([[0, -1], [0, 9]]))
    assert_close(np.exp(rows)[0], [[2 / 3, 1 / 3, 0], [0, 0.5, 0.5], [0, 0.5, 0.5]])
    assert np.isnan(rows[1, 2]).all()


def test_exact_error_equals_a_loop_over_the_possible_histories():
    rows = np.array([[0.5, 0.3, 0.2], [0, 0.6, 0.4], [0.1, 0.1, 0.8]])
    first, guess = np.array([0.2, 0.7, 0.1]), np.array([0.45, 0.25, 0.3])
    reference = lt.Language(lt.NGramTasks(rows[None], first[None]), eos=2)
    found = lt.exact_error(reference, lt.Language(lt.NGramTasks(guess[None], order=0)), 3)
    weights, sups, tvs, kls = [], [], [], []
    for text in (x for k in range(4) for x in itertools.product(range(2), repeat=k)):
        laws = [first, *rows[list(text)]]
        weight, p = np.prod([law[t] for law, t in zip(laws, text, strict=False)]), laws[-1]
        if weight > 0:
            weights.append(weight)
            sups.append(np.abs(p - guess).max())
            tvs.append(np.abs(p - guess).sum() / 2)
            kls.append(sum(a * np.log(a / b) for a, b in zip(p, guess, strict=True) if a))
    means = [np.average(x, weights=weights) for x in (tvs, kls)]
    assert_close(found[:5], [max(sups), *means, max(tvs), max(kls)])
    assert found.histories == len(weights)
    assert lt.exact_error(reference, lt.CountPredictor([[0, 0]], 3), 3).kl == np.inf


def test_a_predictor_that_returns_logits_is_refused():
    class Logits:
        def next_log_probs(self, tokens):
            return np.zeros((*tokens.shape[:-1], tokens.shape[-1] + 1, 2))

    with pytest.raises(ValueError, match=r"Logits\.next_log_probs must .* add up to 2\."):
        lt.exact_error(Logits(), Logits(), 2)


def test_vocabularies_of_different_sizes_are_named():
    with pytest.raises(ValueError, match="reference has 3 tokens, and the predictor has 2"):
        lt.exact_error(lt.zoo.markov_pool(2, 3), lt.CountPredictor([[0, 1]], 2), 2)
