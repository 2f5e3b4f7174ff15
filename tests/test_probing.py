"""Probes and steering, on cases where there is nothing to find and where there is all."""

import jax
import numpy as np
import pytest

import lmtheory as lt

KEY = jax.random.key(0)


def golden_mean(num, length, rng):
    """Texts in which no 1 follows a 1."""
    tokens = rng.integers(2, size=(num, length))
    for t in range(1, length):
        tokens[:, t] *= 1 - tokens[:, t - 1]
    return tokens


def by_prefix(tokens, width, rng):
    """Noise that is a function of the prefix, with the last real row over the padding."""
    codes = np.zeros((len(tokens), tokens.shape[1] + 1), int)
    for t, column in enumerate(tokens.T):
        codes[:, t + 1] = np.where(column < 0, codes[:, t], 2 * codes[:, t] + 1 + column)
    return rng.normal(size=(codes.max() + 1, width))[codes]


@pytest.mark.parametrize(("width", "rounding"), [(8, 0), (64, 0), (64, 1e-6)])
def test_noise_for_each_prefix_scores_about_zero(width, rounding):
    scores = []
    for seed in range(4):
        rng = np.random.default_rng(seed)
        tokens = golden_mean(2000, 6, rng)
        x, y = by_prefix(tokens, width, rng), by_prefix(tokens, 2, rng)
        fit = lt.nn.probe(x + rng.normal(0, rounding, x.shape), y, seed=seed)
        scores.append((fit.r2, fit.shuffled_r2))
    assert np.abs(np.mean(scores, axis=0)).max() < 0.1
    assert np.max(scores) < 0.25


def test_no_prefix_is_both_fitted_and_scored():
    """A column for each prefix gets a weight only if that prefix is in the fit."""
    rng = np.random.default_rng(0)
    codes = np.unique(by_prefix(golden_mean(2000, 6, rng), 1, rng), return_inverse=True)[1]
    codes = codes.reshape(2000, 7)
    values = rng.normal(size=codes.max() + 1)
    x = np.dstack([np.eye(len(values))[codes], 100 * values[codes]])
    fit = lt.nn.probe(x, values[codes] + 1e-3 * rng.normal(size=len(values))[codes])
    scored = np.unique(np.abs(fit.actual - values).argmin(axis=1))
    assert fit.r2 > 0.99
    assert len(scored) >= 4
    assert np.abs(fit.weights[scored]).max() < 1e-3 * np.abs(fit.weights[:-1]).max()


def noisy_reading(rng):
    tokens = golden_mean(300, 10, rng)
    tokens[np.arange(10) >= rng.integers(1, 11, (300, 1))] = lt.PAD
    x = by_prefix(tokens, 4, rng)
    return tokens, x, x[..., :1] + by_prefix(tokens, 1, rng)


def test_the_repeats_over_padding_never_count():
    tokens, x, y = noisy_reading(np.random.default_rng(0))
    masked = lt.nn.probe(x, y, mask=np.c_[np.ones(300), tokens >= 0])
    longer = (np.pad(z, [(0, 0), (0, 20), (0, 0)], "edge") for z in (x, y))
    assert 0.3 < masked.r2 < 0.7
    for fit in lt.nn.probe(x, y), lt.nn.probe(*longer):
        np.testing.assert_allclose(fit.r2, masked.r2)
        np.testing.assert_array_equal(fit.actual, masked.actual)


def test_a_weight_is_so_many_copies_of_a_text():
    rng = np.random.default_rng(1)
    (_, x, y), copies = noisy_reading(rng), rng.integers(1, 4, 300)
    rows = np.repeat(np.arange(300), copies)
    weighted, copied = lt.nn.probe(x, y, weights=copies), lt.nn.probe(x[rows], y[rows])
    np.testing.assert_allclose(weighted.weights[:, 0], [1, 0, 0, 0], atol=0.35)
    np.testing.assert_allclose(weighted.r2, copied.r2)
    np.testing.assert_allclose(weighted.weights, copied.weights)


def test_rows_can_be_weighed_one_by_one():
    _, x, y = noisy_reading(np.random.default_rng(1))
    late = np.tile(np.arange(11) > 2, (300, 1))
    weighted, masked = lt.nn.probe(x, y, weights=3.0 * late), lt.nn.probe(x, y, mask=late)
    np.testing.assert_allclose(weighted.weights, masked.weights)
    nearly = lt.nn.probe(x, y, weights=late + 1e-9)
    assert np.abs(nearly.weights - lt.nn.probe(x, y).weights).max() > 1e-3


def test_two_models_are_scored_on_the_same_rows():
    rng = np.random.default_rng(2)
    tokens, x, y = noisy_reading(rng)
    fit, other = lt.nn.probe(x, y), lt.nn.probe(by_prefix(tokens, 7, rng), y)
    np.testing.assert_array_equal(fit.actual, other.actual)


def test_an_embedding_is_probed_though_it_takes_few_values():
    tokens = np.random.default_rng(0).integers(3, size=(500, 8))
    x = np.eye(3)[tokens]
    assert lt.nn.probe(x, x @ [1.0, 5.0, -2.0]).r2 == pytest.approx(1)


def test_too_few_distinct_texts_give_no_score():
    x = np.tile(np.random.default_rng(0).normal(size=(2, 5, 3)), (50, 1, 1))
    with pytest.raises(ValueError, match="Only 2 texts can be told apart"):
        lt.nn.probe(x, x)


@pytest.fixture(scope="module")
def steering():
    """An untrained model, and a language in which token 2 ends a text."""
    emissions = [[[0.7, 0.05, 0.25], [0.05, 0.7, 0.25]]]
    tasks = lt.HMMTasks([[0.5, 0.5]], [[[0.9, 0.1], [0.1, 0.9]]], emissions)
    language = lt.Language(tasks, eos=2)
    model = lt.nn.Transformer(3, 4, width=8, depth=1, heads=2, key=KEY)
    tokens = np.asarray(language.sample(KEY, 256, 4).tokens)
    probe = lt.nn.probe(model.activations(tokens)[:, -1], language.beliefs(tokens))
    return model, language, probe, tokens


def test_steering_leaves_out_the_texts_that_have_ended(steering):
    *given, tokens = steering
    ended = (tokens == 2).any(axis=1)
    assert ended.mean() > 0.6
    found = lt.nn.steer(*given, tokens)
    np.testing.assert_allclose(found, lt.nn.steer(*given, tokens[~ended]))
    model, language, _ = given
    floor = np.asarray(lt.kl(language, model, tokens[~ended]).nats)[:, -1].mean()
    assert found.floor == pytest.approx(floor, rel=1e-4)
    with pytest.raises(ValueError, match="of the 2 texts have ended"):
        lt.nn.steer(*given, tokens[ended][:2])


def test_steering_finds_no_use_of_a_belief_in_an_untrained_model(steering):
    found = lt.nn.steer(*steering)
    assert 0.7 < found.steered / found.before < 1.5


def test_a_probe_that_reads_nothing_moves_nothing(steering):
    model, language, probe, tokens = steering
    found = lt.nn.steer(model, language, probe._replace(weights=0 * probe.weights), tokens)
    assert found.before == found.steered == found.control


@pytest.mark.slow
def test_steering_is_the_same_a_few_texts_at_a_time(steering):
    model, language, probe, tokens = steering
    found = lt.nn.steer(model, language.with_execution(memory_budget=2**18), probe, tokens)
    np.testing.assert_allclose(found, lt.nn.steer(*steering), rtol=1e-4)


@pytest.mark.parametrize("first", [0, 1], ids=["start row", "no start row"])
@pytest.mark.parametrize("noise", ["rounding", "dropout"])
def test_noisy_activations_do_not_make_a_prefix_new(noise, first):
    rng = np.random.default_rng(0)
    tokens = golden_mean(2000, 6, rng)
    x, y = (by_prefix(tokens, width, rng)[:, first:] for width in (64, 2))
    clean = lt.nn.probe(x, y)
    x = x * (rng.normal(1, 1e-3, x.shape) if noise == "rounding" else rng.random(x.shape) > 0.1)
    for fit in lt.nn.probe(x, y), lt.nn.probe(x, y, tokens=tokens):
        np.testing.assert_array_equal(fit.actual, clean.actual)
        assert fit.r2 < 0.25


def test_the_tokens_tell_prefixes_and_padding_where_nothing_else_can():
    rng = np.random.default_rng(0)
    tokens = 50_000 * golden_mean(2000, 6, rng)
    tokens[::2, 4:] = lt.PAD
    x, y = (by_prefix(np.sign(tokens), width, rng) for width in (64, 2))
    x, y = (z + rng.normal(0, 0.01, z.shape) for z in (x, y))
    y[::2, 5:] = np.nan
    assert lt.nn.probe(x, y, tokens=tokens).r2 < 0.25
    with pytest.raises(ValueError, match="a row after each token"):
        lt.nn.probe(x, y, tokens=tokens[:, :3])


def test_a_belief_that_has_settled_is_not_taken_for_padding(float32):
    language = lt.zoo.mess3()
    tokens = np.asarray(language.sample(jax.random.key(0), 400, 16).tokens)
    beliefs = np.asarray(language.beliefs(tokens))
    assert (beliefs[:, -1] == beliefs[:, -2]).all(axis=(1, 2)).sum() > 10
    embeddings = np.eye(4)[np.pad(tokens + 1, [(0, 0), (1, 0)])]
    told, untold = (lt.nn.probe(embeddings, beliefs, tokens=x) for x in (tokens, None))
    np.testing.assert_array_equal(untold.actual, told.actual)
