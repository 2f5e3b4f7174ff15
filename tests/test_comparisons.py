"""Curves and strategy weights: their scales, and null cases that must come out at chance."""

from types import SimpleNamespace

import equinox as eqx
import jax
import numpy as np
import pytest
from numpy.testing import assert_allclose

import lmtheory as lt
from lmtheory import regression as rg

pytestmark = pytest.mark.usefixtures("float32")

ZERO = SimpleNamespace(predict=lambda x, y, mask=None: np.zeros(y.shape))


def prompts():
    rng = np.random.default_rng(0)
    x, weights = rng.normal(size=(1024, 6, 4)), rng.normal(size=(1024, 1, 4))
    return x, np.sum(x * weights, axis=-1) + 0.5 * rng.normal(size=(1024, 6))


def errors(prior, sample, **options):
    return rg.error_curves(prior, {"zero": ZERO}, sample, **options)["error"]


def test_a_mixture_divides_errors_by_the_mean_of_its_parts_divisors():
    sparse, dense, sample = rg.Sparse(4, 1, 0.5), rg.Gaussian(4, 0.5), prompts()
    squares = np.mean(sample[1] ** 2, axis=0)
    assert_allclose(errors(sparse, sample), squares, rtol=1e-5)
    assert_allclose(errors(rg.Mixture([sparse]), sample), squares, rtol=1e-5)
    mixture = rg.Mixture([rg.Mixture([sparse]), dense], [0.75, 0.25])
    assert_allclose(errors(mixture, sample), squares / 1.75, rtol=1e-5)


def test_points_that_are_left_out_are_not_examples():
    prior, (x, y) = rg.Gaussian(4, 0.5), prompts()
    gaps = np.arange(1024)[:, None] % 3
    right, moved = np.arange(6) < 6 - gaps, (np.arange(1024)[:, None], (np.arange(6) - gaps) % 6)
    wanted = rg.error_curves(prior, {"own": prior}, (x, y), mask=right)
    found = rg.error_curves(prior, {"own": prior}, (x[moved], y[moved]), mask=right[moved])
    assert_allclose(found["error"], wanted["error"], rtol=1e-5)


def test_nothing_is_learned_by_a_constant_or_from_shuffled_targets():
    prior, (x, y), chance = rg.Gaussian(4, 0.5), prompts(), 4.25 / 4
    table = rg.error_curves(prior, {"zero": ZERO}, (x, y), confidence=0.999)
    assert table["error_low"].max() < chance < table["error_high"].min()
    shuffled = np.random.default_rng(1).permuted(y, axis=0)
    assert rg.error_curves(prior, {"own": prior}, (x, shuffled))["error_high"].min() > chance
    assert rg.error_curves(prior, {"own": prior}, (x, y))["error_high"][-1] < chance / 2


def test_a_model_of_noise_is_given_to_no_rule_that_reads_the_prompt():
    noise = np.random.default_rng(1).normal(size=(1024, 6))
    model = SimpleNamespace(predict=lambda x, y: noise)
    fit = rg.strategy_weights(model, {"zero": ZERO, "ridge": rg.Gaussian(4, 0.5)}, prompts())
    assert fit.low["ridge"] == pytest.approx(0, abs=1e-9)
    assert fit.high["ridge"] < 0.05
    assert fit.error == pytest.approx(np.mean(noise**2) / 4, rel=0.01)


def constant(*probs, **more):
    def rows(tokens):
        return np.broadcast_to(np.log(probs), (len(tokens), tokens.shape[1] + 1, len(probs)))

    return SimpleNamespace(next_log_probs=rows, **more)


TEXTS = np.random.default_rng(0).integers(2, size=(256, 8))
TEXTS[::2, 5:] = lt.PAD


def test_a_constant_predictor_comes_no_nearer_with_context():
    table = lt.kl_curves(constant(0.9, 0.1), {"fair": constant(0.5, 0.5)}, TEXTS)
    assert "outside" not in table
    for column in "kl", "kl_low", "kl_high":
        assert_allclose(table[column], [0.9 * np.log(1.8) + 0.1 * np.log(0.2)] * 9, rtol=1e-5)


def test_a_model_of_noise_favours_neither_of_two_mirrored_strategies():
    laws = np.random.default_rng(1).dirichlet([1, 1], (256, 9))
    model = SimpleNamespace(next_log_probs=lambda tokens: np.log(laws))
    fit = lt.strategy_weights(model, {"a": constant(0.9, 0.1), "b": constant(0.1, 0.9)}, TEXTS)
    assert 0.45 < fit.low["a"] < 0.5 < fit.high["a"] < 0.55
    assert fit.kl == pytest.approx(np.log(2) - 0.5, abs=0.01)
    assert fit.outside is None


def test_the_mass_outside_the_language_is_shown_beside_a_perfect_fit():
    def outside(tokens):
        real = np.pad(np.asarray(tokens) != lt.PAD, ((0, 0), (1, 0)), constant_values=True)
        return np.where(real, 0.99, 0.0)

    fair, model = constant(0.5, 0.5), constant(0.5, 0.5, outside=outside)
    table = lt.kl_curves(fair, {"fair": fair, "model": model}, TEXTS)
    assert_allclose(table["outside"], np.repeat([0, 0.99], 9), rtol=1e-6)
    fit = lt.strategy_weights(model, {"fair": fair, "bent": constant(0.9, 0.1)}, TEXTS)
    assert (fit.weights["fair"], fit.outside) == pytest.approx((1, 0.99))


def test_a_regression_model_that_reads_the_y_that_it_guesses_is_not_trained():
    class Peeking(eqx.Module):
        gain: jax.Array

        def predict(self, x, y):
            return self.gain * y

    model, key = Peeking(jax.numpy.array(0.5)), jax.random.key(0)
    with pytest.raises(ValueError, match="Peeking is not causal"):
        lt.nn.train(model, rg.Gaussian(4, 0.5), length=6, steps=2, key=key, progress=False)


@pytest.mark.parametrize("padded", [False, True])
def test_a_rule_that_is_fitted_to_the_whole_prompt_is_not_scored(padded):
    fitted = SimpleNamespace(predict=lambda x, y: (x @ np.linalg.pinv(x) @ y[..., None])[..., 0])
    mask = np.arange(6) < 6 - padded * (np.arange(1024)[:, None] % 2 + 1)
    with pytest.raises(ValueError, match="not causal"):
        rg.error_curves(rg.Gaussian(4, 0.5), {"fitted": fitted}, prompts(), mask=mask)


def test_a_random_rule_and_a_wrapped_noiseless_reader_are_not_taken_for_peeking():
    rng, prior, x = np.random.default_rng(1), rg.Gaussian(4, 0), prompts()[0]
    rules = {
        "random": SimpleNamespace(predict=lambda x, y: rng.normal(size=y.shape)),
        "wrapped": SimpleNamespace(predict=prior.predict),
    }
    error = rg.error_curves(prior, rules, (x, x.sum(axis=-1)))["error"].reshape(2, 6)
    assert error[0].min() > 1
    assert error[1, -1] < 1e-6
