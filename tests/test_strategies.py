"""Which algorithm a predictor follows, against known mixtures and plain EM."""

import jax
import numpy as np
import pytest
from matplotlib.figure import Figure

import lmtheory as lt

from .families import assert_close
from .test_cli import HOSTILE

POOL = {"num_tasks": 4, "vocab_size": 3, "start": "stationary", "prior": [0.1, 0.2, 0.3, 0.4]}


class Mixed:
    def __init__(self, readers, weights, power=1):
        self.parts, self.power = list(zip(weights, readers.values(), strict=True)), power

    def next_log_probs(self, tokens):
        probs = sum(w * np.exp(x.next_log_probs(tokens)) for w, x in self.parts) ** self.power
        return np.log(probs / np.sum(probs, axis=-1, keepdims=True))


@pytest.fixture(scope="module")
def setting():
    pool = lt.zoo.markov_pool(**POOL)
    tokens = np.array(pool.sample(jax.random.key(0), 32, 16).tokens)
    tokens[::2, 9:] = lt.PAD
    return pool, lt.zoo.markov_readers(pool), tokens


def test_unigram_retrieval_follows_its_definition(setting):
    pool, readers, tokens = setting
    chains, text = np.asarray(pool.tasks.transitions), tokens[0, :9]
    weights = POOL["prior"] * np.linalg.matrix_power(chains, 4096)[:, 0, text].prod(axis=1)
    found = np.exp(readers["unigram retrieval"].next_log_probs(tokens)[0, -1])
    np.testing.assert_allclose(found, weights @ chains[:, text[-1]] / weights.sum(), rtol=1e-9)


@pytest.mark.parametrize("weights", [[0.1, 0.2, 0.3, 0.4], [0, 0.7, 0, 0.3], [0, 0, 1, 0]])
def test_a_known_mixture_is_recovered(weights, setting):
    _, readers, tokens = setting
    fit = lt.strategy_weights(Mixed(readers, weights), readers, tokens)
    for found in (fit.weights, fit.low, fit.high):
        np.testing.assert_allclose(list(found.values()), weights, atol=1e-6)
    assert fit.kl < 1e-12


def test_the_weights_are_those_of_em_and_the_intervals_those_of_refitting(setting):
    _, readers, tokens = setting
    model, real = Mixed(readers, [0.1, 0.4, 0.2, 0.3], 1.3), np.c_[np.ones(32), tokens] >= 0
    p, *q = (
        np.exp(np.asarray(x.next_log_probs(tokens)))[real].ravel()
        for x in (model, *readers.values())
    )
    weights, q = np.full(4, 0.25), np.array(q)
    for _ in range(20_000):
        weights = weights * (q @ (p / (weights @ q))) / p.sum()
    fit = lt.strategy_weights(model, readers, tokens)
    np.testing.assert_allclose(list(fit.weights.values()), weights, atol=1e-6)
    assert fit.kl == pytest.approx(p @ np.log(p / (weights @ q)) / real.sum())
    picks = np.random.default_rng(1).integers(32, size=(30, 32))
    again = [
        lt.strategy_weights(model, readers, tokens[x]).weights["bigram retrieval"] for x in picks
    ]
    # The allowance for unseen long tails fades with many texts, and the width falls as the root.
    fit = lt.strategy_weights(model, readers, np.tile(tokens, (16, 1)))
    width = 4 * (fit.high["bigram retrieval"] - fit.low["bigram retrieval"])
    assert width == pytest.approx(4 * np.std(again), rel=0.35)


def test_strategies_that_cannot_be_told_apart_are_named(setting):
    pool, readers, tokens = setting
    with pytest.warns(UserWarning, match="strategies 'bigram retrieval', 'copy' cannot"):
        fit = lt.strategy_weights(pool, readers | {"copy": pool}, tokens)
    assert fit.weights["copy"] + fit.weights["bigram retrieval"] == pytest.approx(1)
    assert (fit.low["copy"], fit.high["copy"]) == pytest.approx((0, 1))
    with pytest.raises(ValueError, match="infinitely far"):
        lt.strategy_weights(pool, {"x": lt.Language(lt.NGramTasks([[1, 0, 0]]))}, tokens)
    with pytest.raises(TypeError, match="must be a dict"):
        lt.kl_curves(pool, [pool], tokens)


def test_curves_skip_the_padding(setting):
    pool, readers, tokens = setting
    table = lt.kl_curves(pool, {"x": readers["bigram inference"]}, tokens)
    assert_close(table["kl"], lt.kl(pool, readers["bigram inference"], tokens).mean(axis=0))
    whole = lt.kl_curves(pool, {"x": readers["bigram inference"]}, tokens[1::2])
    np.testing.assert_allclose(table["kl_high"][10:], whole["kl_high"][10:], rtol=0.1)


def test_the_figures_show_their_numbers_and_no_legend_covers_them():
    figure = Figure(figsize=(12, 8), layout="constrained")
    (a, b), (c, d) = figure.subplots(2, 2)
    table = {"strategy": HOSTILE * 2, "step": [0] * 5 + [100] * 5, "pool": [4] * 10}
    table["weight"] = np.arange(10) / 35
    assert_close(
        [x.get_height() for x in lt.plot.phases(table, ax=a).patches[:2]], [0, 0.9 * 5 / 35]
    )
    assert (
        lt.plot.curves(table, "weight", x="step", by="strategy", log_x=True, ax=b).get_xlim()[0]
        <= 0
    )
    assert_close(
        lt.plot.attention(np.tri(6), tokens=HOSTILE, ax=c).images[0].get_array().data, np.tri(6)
    )
    lt.plot.patching(np.eye(2, 6), tokens=HOSTILE, ax=d)
    figure.draw_without_rendering()
    assert not any(x.get_legend().get_window_extent().overlaps(x.bbox) for x in (a, b))
    assert not any(x.get_parse_math() for x in (*c.get_yticklabels(), *d.get_xticklabels()))
    beliefs = lt.zoo.mess3().smoothed_beliefs([0, 1, 1])
    lines = lt.plot.trajectory(beliefs, ax=Figure().add_subplot()).lines
    assert_close(np.transpose([line.get_ydata() for line in lines]), beliefs[:, 0])
