"""Where there is nothing to learn, the risks and learners of `lt.markov` find nothing."""

import numpy as np
import pytest
from scipy import stats

import lmtheory as lt
from lmtheory import markov

from .families import assert_close

NOISE = markov.Source(np.full((3, 3), 1 / 3))
STICKY = markov.Source(0.85 * np.eye(3) + 0.05)
UNIFORM, CHANCE = np.full((3, 3), 1 / 3), 2 / 3


def noise(*shape):
    return np.random.default_rng(0).integers(3, size=shape)


def test_a_predictor_that_knows_nothing_has_the_risk_of_chance_on_any_text():
    for source in NOISE, STICKY:
        assert_close(markov.risk(source, UNIFORM), CHANCE)
    windows = markov.windows(np.sort(noise(4, 50)), 1)
    assert_close(markov.empirical_risk(windows, UNIFORM), [CHANCE] * 4)
    assert_close(markov.largest_deviation(STICKY, windows, UNIFORM), np.zeros(4))


@pytest.mark.parametrize("shuffled", [False, True])
def test_a_table_fitted_to_noise_is_no_better_than_chance(shuffled):
    text = noise(30_000)
    if shuffled:  # Long runs, which a table would learn, in a random order.
        text = np.random.default_rng(1).permutation(np.sort(text))
    table = markov.fit_table(markov.windows(text[:15_000], 1), 3)
    assert CHANCE <= markov.risk(NOISE, table) < CHANCE + 2e-3
    held_out = markov.empirical_risk(markov.windows(text[15_000:], 1), table)
    assert held_out == pytest.approx(CHANCE, abs=2e-3)


def test_noise_favours_no_member_of_a_symmetric_class():
    constants = np.stack([np.tile(0.7 * row + 0.1, (3, 1)) for row in np.eye(3)])
    chosen = markov.fit_class(markov.windows(noise(600, 2001), 1), constants)
    assert stats.chisquare(np.bincount(chosen, minlength=3)).pvalue > 1e-3


def test_a_model_fitted_to_noise_forgets_what_it_started_with():
    model = lt.Language(lt.NGramTasks([np.eye(3) * 0.4 + 0.2]))
    fitted = markov.fit_model(markov.windows(noise(30_000), 1), model)
    assert markov.risk(NOISE, model, 1) > CHANCE + 0.1
    assert CHANCE <= markov.risk(NOISE, fitted, 1) < CHANCE + 1e-3


def test_the_deviation_vanishes_for_the_true_source_and_for_no_other():
    texts = noise(100, 16_001)
    short, long = (
        markov.largest_deviation(NOISE, markov.windows(texts[:, :n], 1)) for n in (1001, None)
    )
    assert short.mean() / long.mean() == pytest.approx(4, rel=0.15)
    assert markov.largest_deviation(STICKY, markov.windows(texts, 1)).min() > 0.5
    promised = markov.accuracy_for(NOISE, 1, 16_001, 0.05, method="all windows").accuracy
    assert long.max() < promised


def test_a_source_fitted_to_shuffled_text_has_no_memory():
    text = "".join(np.random.default_rng(0).permutation(list("abc" * 10_000)))
    source = markov.Source.from_text(text, 1)
    assert source.mixing_time(1, 0.02) == 0
    assert source.spectral_gap() > 0.98
