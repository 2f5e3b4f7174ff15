"""Risks, their minimisers, sample sizes and the coupling."""

import math

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import stats

import lmtheory as lt
from lmtheory import markov
from lmtheory.markov import Source, Windows

from . import markov_oracles as oracle
from .families import assert_close

KEY = jax.random.key(0)
SEEDS, SIZES, ORDERS = st.integers(0, 10**6), st.integers(2, 3), st.integers(0, 2)
BINARY = Source(oracle.random_table(0, 2, 2))


def stack(size, n, number=3):
    return np.stack([oracle.random_table(seed, size, n) for seed in range(number)])


def test_windows_and_the_block_subsample():
    text = np.arange(11)
    assert markov.windows(text[:4], 2).tolist() == [[0, 1, 2], [1, 2, 3]]
    assert markov.windows(text, 1, gap=3).tolist() == [[3, 4], [8, 9]]
    assert jax.jit(lambda x: markov.windows(x, 1, gap=3))(text).tolist() == [[3, 4], [8, 9]]


@given(SEEDS, SIZES, ORDERS, ORDERS)
@pytest.mark.parametrize("loss", ["brier", "shifted", "distance"])
def test_risks_match_their_definition(loss, seed, size, order, n):
    table, hypotheses = oracle.random_table(seed, size, order), stack(size, n)
    source = Source(table)
    expected = [oracle.risk(loss, table, hypothesis) for hypothesis in hypotheses]
    assert_close(markov.risk(source, hypotheses, n, loss=loss), expected)
    windows = markov.windows(np.random.default_rng(seed).integers(size, size=(2, 12)), 2)
    expected = [
        [oracle.mean_loss(loss, table, hypothesis, text, [0.1] * 10) for hypothesis in hypotheses]
        for text in windows
    ]
    assert_close(markov.empirical_risk(windows, hypotheses, n, loss=loss, source=source), expected)


@given(SEEDS, SIZES, ORDERS)
def test_the_best_predictor_has_the_least_risk(seed, size, n):
    source = Source(oracle.random_table(seed + 100, size, 2))  # Not a table of the stack.
    best = source.best_predictor(n)
    near = 0.999 * best + 0.001 * stack(size, n, 20)
    for loss in "brier", "shifted", "distance":
        least = markov.risk(source, best, loss=loss)
        assert (markov.risk(source, near, n, loss=loss) > least).all()
    assert (least < 1e-25) == (n == 2)


@pytest.mark.parametrize("loss", ["brier", "shifted", "distance"])
def test_risks_work_under_jit_and_skip_padding(loss, dtype):
    def risks(texts, hypotheses):
        windows = markov.windows(texts, 2)
        return markov.empirical_risk(windows, hypotheses, 1, loss=loss, source=BINARY)

    text, padded = np.array([0, 1, 1, 0, 1]), np.array([0, 1, 1, 0, 1, lt.PAD, lt.PAD])
    expected = risks(text, stack(2, 1))
    assert_close(risks(padded, stack(2, 1)), expected)
    traced = jax.jit(risks)(padded, stack(2, 1))
    np.testing.assert_allclose(traced, expected, atol=10 * np.finfo(dtype).eps)
    assert np.isnan(jax.jit(risks)(np.array([0, 1, 2, 0, 1, 0, 0]), stack(2, 1))).all()


@given(SEEDS, SIZES, st.sampled_from(["brier", "shifted"]))
def test_the_supremum_over_all_tables_matches_a_grid(seed, size, loss):
    table, steps = oracle.random_table(seed, size, 2), 40
    windows = markov.windows(np.random.default_rng(seed).integers(size, size=31), 1)
    gaps = -oracle.window_law(table, 2).reshape(size, size)
    np.add.at(gaps, tuple(windows.T), 1 / 30)
    grid = [np.array(word) / steps for word in oracle.words(steps + 1, size) if sum(word) == steps]
    values = gaps @ np.array([[oracle.loss(loss, g, y) for g in grid] for y in range(size)])
    on_grid = max(values.max(axis=1).sum(), -values.min(axis=1).sum())
    exact = markov.largest_deviation(Source(table), windows, loss=loss)
    assert on_grid - 1e-12 <= exact <= on_grid + size / steps**2


def test_deviation_and_minimiser_over_a_finite_class():
    hypotheses = stack(2, 1, 9)
    windows = markov.windows(np.random.default_rng(0).integers(2, size=(5, 9)), 1)
    table, weights = BINARY.transitions, [1 / 8] * 8
    seen = np.array(
        [[oracle.mean_loss("brier", table, g, w, weights) for g in hypotheses] for w in windows]
    )
    gaps = np.abs(seen - [oracle.risk("brier", table, g) for g in hypotheses])
    assert_close(markov.largest_deviation(BINARY, windows, hypotheses), gaps.max(axis=1))
    twice = np.concatenate([hypotheses, hypotheses])
    assert markov.fit_class(windows, twice).tolist() == seen.argmin(axis=1).tolist()


def test_the_best_table_holds_the_frequencies():
    table = markov.fit_table(markov.windows([0, 0, 1, 0, 1], 1), 3)
    assert_close(table, [[1 / 3, 2 / 3, 0], [1, 0, 0], [1 / 3] * 3])


class Logits(eqx.Module):
    table: jax.Array

    def __call__(self, context):
        return self.table[tuple(context)]


@pytest.mark.parametrize(
    ("model", "optimizer"),
    [
        (lambda: Logits(jnp.zeros((2, 2, 2))), None),
        (lambda: Logits(jnp.zeros((2, 2, 2))), optax.lbfgs()),
        (lambda: lt.nn.Transformer(2, 2, width=8, depth=1, heads=1, key=KEY), None),
    ],
    ids=["adam", "lbfgs", "transformer"],
)
def test_a_model_reaches_the_least_empirical_risk(model, optimizer):
    windows = markov.windows(BINARY.sample(KEY, 1, 2000)[0], 2)
    least = markov.empirical_risk(windows, markov.fit_table(windows, 2))
    fitted = markov.fit_model(windows, model(), optimizer=optimizer)
    assert markov.empirical_risk(windows, model()) > least + 0.01
    assert least - 1e-12 <= markov.empirical_risk(windows, fitted) < least + 1e-4


@pytest.mark.parametrize(("class_size", "log_events"), [(None, 9 * math.log(2)), (5, math.log(10))])
def test_the_corrected_sample_size_is_the_least_over_all_gaps(class_size, log_events):
    table = oracle.random_table(5, 3, 2)
    source, complexity = Source(table), log_events + math.log(1 / 0.05)
    xis = [oracle.distance(table, 1, gap) for gap in range(40)]
    sizes = [
        (gap + 2) * math.ceil(complexity / 2 / (0.1 - xi) ** 2) if xi < 0.1 else math.inf
        for gap, xi in enumerate(xis)
    ]
    needed = markov.tokens_for(source, 1, 0.2, 0.05, class_size=class_size)
    assert (needed.tokens, needed.gap) == (min(sizes), np.argmin(sizes))
    enough, short = (
        markov.accuracy_for(source, 1, tokens, 0.05, class_size=class_size).accuracy
        for tokens in (needed.tokens, needed.tokens - 1)
    )
    assert enough <= 0.2 < short


def test_the_corrected_bound_holds_from_the_worst_start():
    source = Source(oracle.copying(2, 0.05))
    promise = markov.tokens_for(source, 1, 0.5, 0.1)
    texts = source.sample(KEY, 500, promise.tokens, start=[0, 0])
    deviations = markov.largest_deviation(source, markov.windows(texts, 1, gap=promise.gap))
    assert promise.accuracy / 10 < np.quantile(deviations, 0.9) < promise.accuracy


def test_theorem_4_as_printed():
    source, options = Source(oracle.copying(4, 1e-7)), {"class_size": 2, "method": "printed"}
    printed = markov.tokens_for(source, 1, 0.5, 0.1, **options)
    assert (printed.tokens, printed.gap) == (63_536, 2)
    assert 0.499 < markov.accuracy_for(source, 1, 63_536, 0.1, **options).accuracy <= 0.5
    mended = markov.tokens_for(source, 1, 0.5, 0.1, class_size=2, method="printed with tau")
    assert mended.gap == source.mixing_time(1, 0.5 * 0.1 / 6)
    assert markov.accuracy_for(source, 1, 63_536, 0.1, class_size=2).accuracy > 1.5


@pytest.mark.parametrize("method", ["corrected", "printed", "printed with tau"])
def test_nothing_is_promised_for_a_source_that_never_mixes(method):
    source, options = Source([[0, 1], [1, 0]]), {"class_size": 4, "method": method}
    assert markov.tokens_for(source, 1, 0.5, 0.1, **options).tokens == math.inf
    assert markov.accuracy_for(source, 1, 10**9, 0.1, **options).accuracy == math.inf


def test_the_coupling_differs_as_often_as_xi_and_not_half_as_often():
    # Each token is Bernoulli(0.6) or Bernoulli(0.4), and the stationary law is Bernoulli(0.5).
    coupling = markov.couple(Source([[0.6, 0.4], [0.4, 0.6]]), KEY, 100, 1000, 0, gap=0)
    assert_close(coupling.xi, 0.1)
    assert stats.binomtest(int(coupling.mismatch.sum()), 100_000, 0.1).pvalue > 1e-3


@pytest.mark.parametrize(("order", "n", "gap"), [(2, 1, 1), (4, 1, 0), (3, 0, 0)])
def test_coupled_windows_are_independent_and_stationary(order, n, gap):
    table = oracle.random_table(7, 2, order)
    coupling = markov.couple(Source(table), KEY, 40_000, 3, n, gap=gap, start=[0] * order)
    law = oracle.window_law(table, n + 1)
    expected = 40_000 * np.einsum("a,b,c->abc", law, law, law).ravel()

    def p_value(windows):
        numbers = windows.reshape(40_000, -1) @ 2 ** np.arange(3 * n + 3)[::-1]
        # Chi-square needs a few expected draws in each cell, so the rare ones share a cell.
        _, cells = np.unique(
            np.where(expected < 5, -1, np.arange(len(expected))), return_inverse=True
        )
        seen = np.bincount(cells[numbers], minlength=cells.max() + 1)
        return stats.chisquare(seen, np.bincount(cells, expected)).pvalue

    assert p_value(coupling.independent) > 1e-3 > p_value(coupling.windows)
    assert_close(coupling.xi, oracle.distance(table, n, gap))


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: markov.windows([0, 1], 2), "needs 3 tokens"),
        (lambda: markov.windows([0, 1], 0, gap=math.inf), "never mixes"),
        (lambda: markov.fit_table([0, 1, 1], 2), "lt.markov.windows"),
        (lambda: markov.fit_table(Windows([[0, 2]]), 2), "the id 2"),
        (lambda: markov.fit_class(Windows([[0, 1]]), stack(2, 1)[0]), "stack"),
        (lambda: markov.risk(BINARY, stack(2, 1)), "pass n"),
        (lambda: markov.risk(Source(np.eye(2) * 0.5 + 0.25), stack(2, 1, 2)), "could be a stack"),
        (lambda: markov.couple(Source(np.eye(2)), KEY, 2, 2, 1, gap=1), "2 recurrent classes"),
        (lambda: markov.risk(BINARY, [0.5, 0.4]), "hypotheses"),
        (lambda: markov.empirical_risk(Windows([[0, 1]]), stack(2, 1), loss="distance"), "source="),
        (lambda: markov.tokens_for(BINARY, 1, 0.1, 1.5), "delta"),
        (lambda: markov.tokens_for(BINARY, 1, 0.1, 0.1, method="printed"), "dimension"),
        (lambda: markov.tokens_for(Source([0.2] * 5), 1, 0.1, 0.1, method="printed"), "2 tokens"),
    ],
)
def test_mistakes_are_named(call, message):
    with pytest.raises(ValueError, match=message):
        call()


@pytest.mark.slow
@pytest.mark.heavy
def test_the_printed_theorem_fails_more_often_than_it_allows():
    table = lt.experiments.printed_bound_failures(num=4000)
    chosen = table["rate"][table["threshold"] == 0.5]
    subsample, every, constant = chosen
    exact = (1 - 1e-7) ** (63_536 - 4) / 8
    assert stats.binomtest(round(4000 * constant), 4000, exact).pvalue > 1e-3
    assert subsample > every >= constant > 0.1


@pytest.mark.slow
@pytest.mark.parametrize("name", ["copying_deviations", "english_deviations"])
@pytest.mark.heavy
def test_measured_deviations_lie_under_the_corrected_bound(name):
    table = getattr(lt.experiments, name)(lengths=(2**16, 2**18), num=20)
    every, blocks, bound = (
        table["deviation"][table["curve"] == curve]
        for curve in ("all windows", "block subsample", "corrected bound")
    )
    assert ((every < blocks) & (blocks < bound)).all()
    assert (every[1::2] < every[::2]).all()


@pytest.mark.parametrize(("flip", "accuracy"), [(1e-2, 0.1), (1e-4, 1.5), (1e-7, 0.5)])
def test_a_slow_source_gets_the_accuracy_that_its_length_was_chosen_for(flip, accuracy):
    source = Source(oracle.copying(4, flip))
    tokens = markov.tokens_for(source, 1, accuracy, 0.1).tokens
    enough, short = (markov.accuracy_for(source, 1, x, 0.1).accuracy for x in (tokens, tokens - 1))
    assert enough <= accuracy < short


def test_a_short_text_needs_no_mixing_time_beyond_its_length():
    promise = markov.accuracy_for(Source([[1, 1e-20], [1e-20, 1]]), 1, 1000, 0.1)
    assert_close(promise.accuracy, 2 * (0.5 + math.sqrt(math.log(2**4 / 0.1) / 1000)))
