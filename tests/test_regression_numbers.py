"""Regression in float32, where rounding could decide the answer, and what must not matter to it."""

import itertools

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy import special, stats

import lmtheory as lt
from lmtheory import regression as rg

pytestmark = pytest.mark.usefixtures("float32")

KEY = jax.random.key(0)
YEARS = np.stack([np.ones(30), np.arange(1990, 2020)], axis=1)
TREND = 3 * (YEARS[:, 1] - 2000) + 5
POOL = np.array([[1, 0, 2], [-1, 0.5, 0], [0, 0, 0.25]])


def prompts(noise=0.0, weights=None):
    """Of one shape, so that the tests share their programs."""
    rng = np.random.default_rng(0)
    x, own = rng.normal(size=(64, 8, 3)), rng.normal(size=(64, 3))
    y = np.einsum("bpd,bd->bp", x, own if weights is None else weights[np.arange(64) % 3])
    return x, y + noise * rng.normal(size=y.shape)


def ridge(x, y, penalty):
    means = np.zeros(y.shape)
    for k in range(1, y.shape[1]):
        left, values, right = np.linalg.svd(x[:, :k], full_matrices=False)
        gains = np.where(values > 1e-12, values / (values**2 + penalty + 1e-300), 0)
        means[:, k] = np.einsum("bd,bid,bi,bpi,bp->b", x[:, k], right, gains, left, y[:, :k])
    return means


def test_an_exact_hit_keeps_its_factor_in_every_order():
    x, y = np.array([[1, 0, 0], [0, 1, 0.125], [0, 0.125, 1]]), np.array([1.0, 0, 0])
    orders = np.array(list(itertools.permutations(range(3))))
    found = rg.Sparse(3, 2, 0).posterior(x[orders], y[orders])
    assert_allclose(found.probs, [[0.5, 0.5, 0]] * 6, atol=1e-6)
    # The evidence under a small noise, less the height of the noise's own law for the one hit.
    law = stats.multivariate_normal(cov=x[:, :2] @ x[:, :2].T + 1e-8 * np.eye(3))
    limit = np.log(2 / 3) + law.logpdf(y) - stats.norm(0, 1e-4).logpdf(0)
    assert_allclose(found.log_evidence, limit, atol=1e-5)


@pytest.mark.parametrize("repeats", [False, True])
def test_a_tiny_penalty_on_noisy_data(repeats):
    x, y = prompts(1.0)
    x = np.sign(x) if repeats else x
    assert_allclose(rg.Ridge(1e-10).predict(x, y).mean, ridge(x, y, 1e-10), rtol=2e-3, atol=2e-3)


def test_a_pool_with_tiny_noise_on_noisy_data():
    x, y = prompts(1.0, POOL)
    means = x @ POOL.T
    logs = np.cumsum(stats.norm.logpdf(y[..., None], means, 1e-5), axis=1)
    beliefs = special.softmax(np.pad(logs, ((0, 0), (1, 0), (0, 0))), axis=-1)
    found, posterior = rg.Pool(POOL, 1e-5).predict(x, y), rg.Pool(POOL, 1e-5).posterior(x, y)
    assert_allclose(found.mean, np.sum(beliefs[:, :-1] * means, axis=-1), atol=1e-5)
    assert_allclose(posterior.probs, beliefs[:, -1], atol=1e-6)
    assert_allclose(found.log_density.sum(axis=1), logs[:, -1].max(axis=1), rtol=1e-4)


def test_a_wild_point_that_favours_no_task_hides_none_of_the_others():
    x, y = prompts(0.5, POOL)
    x[:, 2], y[:, 2] = 0, 1e5
    prior, mask = rg.Pool(POOL, 0.5), np.broadcast_to(np.arange(8) != 2, y.shape)
    for found, wanted in zip(prior.predict(x, y), prior.predict(x, y, mask), strict=True):
        assert_allclose(np.asarray(found)[mask], np.asarray(wanted)[mask], atol=1e-3)


@pytest.mark.parametrize(
    "make",
    [
        rg.LeastSquares,
        lambda: rg.Gaussian(2, 0),
        lambda: rg.Gaussian(2, 0, covariance=[[1, 0.5], [0.5, 1]]),
    ],
    ids=["least squares", "gaussian", "correlated"],
)
def test_an_intercept_and_years(make):
    means = make().predict(np.tile(YEARS, (64, 1, 1)), np.tile(TREND, (64, 1))).mean
    assert_allclose(means[0, 2:], TREND[2:], atol=0.01)


def test_a_noiseless_reader_explains_its_own_samples_at_years_and_nothing_else():
    prior = rg.Gaussian(2, 0)
    x, y, _ = prior.sample(KEY, 64, 30, x=np.tile(YEARS, (64, 1, 1)))
    assert (np.asarray(prior.predict(x, y).variance) > 0).tolist() == [
        [True] * 2 + [False] * 28
    ] * 64
    with pytest.raises(lt.ImpossibleEvidence, match="point 5"):
        prior.predict(x, np.tile(TREND + (np.arange(30) == 5), (64, 1)))


@pytest.mark.parametrize("kind", ["columns", "rows", "whole numbers"])
def test_a_noiseless_reader_knows_which_inputs_are_new(kind):
    rng, (x, _) = np.random.default_rng(1), prompts()
    plain = np.round(x) if kind == "whole numbers" else x
    shape = {"columns": (64, 1, 3), "rows": (64, 8, 1)}.get(kind)
    x = plain * 10.0 ** rng.integers(-4, 5, shape) if shape else plain
    found = rg.Gaussian(3, 0).predict(x, np.einsum("bpd,bd->bp", x, rng.normal(size=(64, 3))))
    ranks = np.transpose([np.linalg.matrix_rank(plain[:, : k + 1]) for k in range(8)])
    np.testing.assert_array_equal(np.cumsum(np.asarray(found.variance) > 0, axis=1), ranks)


def test_a_smooth_covariance_under_jit_and_grad():
    places, x = np.linspace(0, 1, 20), np.eye(20)
    y, gaps = np.sin(4 * places), (places[:, None] - places) ** 2

    def evidence(width):
        covariance = jnp.exp(-jnp.asarray(gaps) / (2 * width**2))
        return rg.Gaussian(20, 0.1, covariance=covariance).predict(x, y).log_density.sum()

    def exact(width):
        return stats.multivariate_normal(cov=np.exp(-gaps / (2 * width**2)) + 0.01 * x).logpdf(y)

    value, slope = jax.jit(jax.value_and_grad(evidence))(0.3)
    assert value == pytest.approx(exact(0.3), abs=1e-3)
    assert slope == pytest.approx((exact(0.3001) - exact(0.2999)) / 2e-4, rel=1e-3)


def test_the_gradient_of_a_singular_covariance_reaches_its_empty_directions():
    x, y = (each[0] for each in prompts(0.5))

    @jax.jit
    @jax.value_and_grad
    def evidence(covariance):
        return rg.Gaussian(3, 0.5, covariance=covariance).predict(x, y).log_density.sum()

    for covariance in np.outer([1, 2, -1.0], [1, 2, -1]), np.eye(3) + 0.5:
        inverse = np.linalg.inv(x @ covariance @ x.T + 0.25 * np.eye(8))
        wanted = x.T @ (np.outer(inverse @ y, inverse @ y) - inverse) @ x / 2
        assert_allclose(evidence(covariance)[1], wanted, atol=1e-3 * np.abs(wanted).max())
    assert np.isnan(evidence(np.eye(3) - 0.5)[0])


def test_pytorch_tensors_are_taken():
    torch = pytest.importorskip("torch")
    x, y = prompts()
    given = torch.tensor(x, dtype=torch.float32, requires_grad=True), torch.tensor(y)
    prior, mask = rg.Gaussian(3, 0), torch.ones(64, 8, dtype=torch.bool)
    assert_allclose(prior.predict(*given, mask).mean, ridge(x, y, 0), atol=1e-3)
    assert rg.error_curves(prior, {"own": prior}, given)["error"][-1] < 1e-6
    # Halves are exact only to their own rounding, as arrays of them are.
    assert np.isfinite(prior.predict(*(each.bfloat16() for each in given)).log_density).all()


def test_labelled_rows_in_two_orders_are_refused():
    pandas = pytest.importorskip("pandas")
    with pytest.raises(ValueError, match="x and y have the same labels"):
        rg.LeastSquares().predict(pandas.DataFrame(YEARS), pandas.Series(TREND)[::-1])


def priors(noise, units=1.0):
    """Each as it reads x in other units. A sparse prior is tied to its own."""
    covariance = (np.eye(3) + 0.5) / np.outer(units * np.ones(3), units * np.ones(3))
    gaussian = rg.Gaussian(3, noise, mean=np.ones(3) / units, covariance=covariance)
    pool = rg.Pool(POOL / units, noise)
    return {"gaussian": gaussian, "pool": pool, "mixture": rg.Mixture([gaussian, pool])}


RULES = {
    "least squares": rg.LeastSquares(),
    "ridge": rg.Ridge(0.5),
    "averaging": rg.Averaging(),
    "descent": rg.GradientDescent(3),
    "neighbours": rg.NearestNeighbours(),
}


@pytest.mark.parametrize("noise", [0.0, 0.5])
@pytest.mark.parametrize("name", ["gaussian", "pool", "sparse", "mixture"])
def test_the_order_of_the_pairs_is_nothing_to_a_prior(name, noise):
    prior = (priors(noise) | {"sparse": rg.Sparse(3, 2, noise)})[name]
    (x, y), order = prompts(noise, POOL), [5, 2, 6, 0, 3, 1, 4, 7]
    one, other = prior.predict(x, y), prior.predict(x[:, order], y[:, order])
    assert_allclose(np.array(one)[..., -1], np.array(other)[..., -1], atol=1e-3)
    assert_allclose(np.sum(one.log_density, 1), np.sum(other.log_density, 1), atol=1e-3)


@pytest.mark.parametrize("name", RULES)
def test_the_order_of_the_pairs_is_nothing_to_a_rule(name):
    (x, y), order = prompts(0.5), [5, 2, 6, 0, 3, 1, 4, 7]
    one, other = RULES[name].predict(x, y), RULES[name].predict(x[:, order], y[:, order])
    assert_allclose(np.asarray(one.mean)[:, -1], np.asarray(other.mean)[:, -1], atol=1e-4)


@pytest.mark.parametrize("noise", [0.0, 0.5])
@pytest.mark.parametrize("name", ["gaussian", "pool", "mixture"])
def test_the_units_of_x_are_nothing_to_a_prior_that_is_given_in_them(name, noise):
    (x, y), units = prompts(noise, POOL), np.array([1e-5, 1, 1e6])
    found = priors(noise, units)[name].predict(x * units, y)
    assert_allclose(np.array(found), np.array(priors(noise)[name].predict(x, y)), atol=2e-3)


@pytest.mark.parametrize(
    ("make", "noise"),
    [(rg.LeastSquares, 0.5), (lambda: rg.Gaussian(3, 0), 0), (lambda: rg.Sparse(3, 2, 0), 0)],
    ids=["least squares", "gaussian", "sparse"],
)
def test_the_units_of_x_are_nothing_once_the_pairs_settle_the_weights(make, noise):
    x, y = prompts(noise, POOL)
    found, wanted = (np.asarray(make().predict(x * k, y).mean) for k in ([1e-3, 1, 1e3], 1))
    assert_allclose(found[:, 3:], wanted[:, 3:], rtol=2e-3, atol=2e-3)


@pytest.mark.parametrize("unit", [1e-6, 1e6])
def test_one_unit_for_all_of_x_is_nothing_to_a_rule_without_a_scale(unit):
    x, y = prompts(0.5)
    for rule in RULES["least squares"], RULES["neighbours"]:
        assert_allclose(
            rule.predict(x * unit, y).mean, rule.predict(x, y).mean, rtol=2e-3, atol=1e-4
        )


def test_a_prior_is_a_law_whatever_an_optimiser_has_left_in_its_arrays(tmp_path):
    x, y = prompts(0.5, POOL)

    def moved(prior):
        return jax.tree.map(lambda x: x - 1 if eqx.is_inexact_array(x) else x, prior)

    # The noise goes from 0.5 to -0.5, and every log falls by 1.
    pool, sparse = rg.Pool(POOL, 0.5), rg.Sparse(3, 2, 0.5)
    for trained, prior in (moved(rg.Pool(POOL + 1, 0.5)), pool), (moved(sparse), sparse):
        lt.save(trained, tmp_path / "file")
        for each in trained, lt.load(tmp_path / "file"):
            assert_allclose(each.predict(x, y), prior.predict(x, y), atol=1e-4)
    evidence = moved(rg.Pool(POOL + 1, 0.5)).posterior(x, y).log_evidence
    assert_allclose(evidence, pool.posterior(x, y).log_evidence, atol=1e-4)
