"""The regression readers against mpmath, and the rest against NumPy."""

import functools
import itertools

import equinox as eqx
import jax
import jax.numpy as jnp
import mpmath
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy import stats

import lmtheory as lt
from lmtheory import regression as rg
from lmtheory._numerics.logspace import with_x64

from .families import assert_close, everyday, same

KEY = jax.random.key(0)
slow = pytest.mark.slow
MEAN, ROOT = np.array([0.5, -1, 0]), np.array([[1, 0.0], [0.5, 0.25], [0, 2]])
WEIGHTS, PROBS = np.array([[1, 0, 2], [-1, 0.5, 0], [0, 0, 0.25]]), [0.5, 0.3, 0.2]


def make(name, noise):
    """A prior, and each of its tasks as a list of (probability, mean, covariance, noise)."""
    if name == "gaussian":
        return rg.Gaussian(3, noise, mean=MEAN, covariance=ROOT @ ROOT.T), [
            [(1, MEAN, ROOT @ ROOT.T, noise)]
        ]
    if name == "pool":
        return rg.Pool(WEIGHTS, noise, PROBS), [
            [(p, w, np.zeros((3, 3)), noise)] for p, w in zip(PROBS, WEIGHTS, strict=True)
        ]
    if name == "sparse":
        masks = [np.isin(range(3), x) * 1.0 for x in itertools.combinations(range(3), 2)]
        return rg.Sparse(3, 2, noise), [[(1 / 3, np.zeros(3), np.diag(x), noise)] for x in masks]
    priors, tasks = zip(
        make("pool", noise), make("sparse", noise), make("gaussian", 0.3), strict=True
    )
    parts = [[(p * q, *rest) for ((q, *rest),) in own] for p, own in zip(PROBS, tasks, strict=True)]
    return rg.Mixture(priors, PROBS), parts


@mpmath.workdps(120)
def oracle(tasks, x, y, least=0):
    """Conditions the joint law of y afresh for each prefix. `least` is added to the noise."""
    x, y, rows = mpmath.matrix(x.tolist()), mpmath.matrix(y.tolist()), []
    flat = [each for task in tasks for each in task]
    weights = [mpmath.mpf(p) for p, *_ in flat]
    for k in range(len(y)):
        means, variances = [], []
        for _, mean, covariance, noise in flat:
            centre = x * mpmath.matrix(mean.tolist())
            joint = x * mpmath.matrix(covariance.tolist()) * x.T
            joint += (mpmath.mpf(noise) + least) ** 2 * mpmath.eye(len(y))
            gain = mpmath.lu_solve(joint[:k, :k], joint[:k, k]) if k else []
            means.append(centre[k] + sum(gain[i] * (y[i] - centre[i]) for i in range(k)))
            variances.append(joint[k, k] - sum(gain[i] * joint[i, k] for i in range(k)))
        mean = mpmath.fdot(weights, means)
        spread = mpmath.fdot(
            weights, [v + (m - mean) ** 2 for m, v in zip(means, variances, strict=True)]
        )
        weights = [
            w * mpmath.npdf(y[k], m, v**0.5)
            for w, m, v in zip(weights, means, variances, strict=True)
        ]
        rows.append([mean, spread, mpmath.log(total := sum(weights))])
        weights = [w / total for w in weights]
    each = iter(weights)
    return np.array(rows, float).T, np.array(
        [mpmath.log(sum(next(each) for _ in x)) for x in tasks], float
    )


@everyday("name", ["gaussian", "pool", "sparse", "mixture"], "mixture")
@pytest.mark.parametrize("noise", [0.5, 0.0])
def test_trajectories_and_streams_equal_the_oracle_on_every_prefix(name, noise):
    prior, tasks = make(name, noise)
    x, y = (np.asarray(each[0]) for each in prior.sample(KEY, 1, 5)[:2])
    rows, stream = prior.posterior_trajectory(x, y).probs, prior.condition()
    assert_close(rows[0], prior.prior)
    # Without noise, y is only exact to rounding, so the oracle's noise must be well above that.
    close = functools.partial(np.testing.assert_allclose, rtol=1e-6, atol=1e-6)
    for k in range(5):
        (means, variances, _), log_posterior = oracle(tasks, x[: k + 1], y[: k + 1], 1e-9)
        law = stream.predict(x[k])
        close([law.mean, law.variance], [means[k], variances[k]])
        stream = stream.advance(x[k], y[k])
        close([rows[k + 1], stream.posterior.probs], np.exp([log_posterior] * 2))
    assert stream.predict(np.ones((7, 3))).mean.shape == (7,)


@slow
def test_a_stream_keeps_an_intercept_beside_a_year(float32):
    x = np.array([[1, year] for year in range(1990, 2000)])
    y, stream = 3 * (x[:, 1] - 2000) + 5, rg.Gaussian(2, 0.0).condition()
    for pair in zip(x, y, strict=True):
        stream = stream.advance(*pair)
    assert stream.predict([1, 2019]).mean == pytest.approx(62, abs=0.05)


@everyday("name", ["pool", "sparse", "mixture"], "sparse")
def test_another_prior_reweighs_the_posterior_and_is_saved(name, tmp_path):
    (prior, _), other = make(name, 0.5), np.array([0.0, 0.25, 0.75])
    x, y, _ = prior.sample(KEY, 1, 2)
    joint = prior.posterior(x, y).probs[0] / prior.prior * other
    lt.save(prior.with_prior(other), tmp_path / "file")
    assert_close(lt.load(tmp_path / "file").posterior(x, y).probs[0], joint / joint.sum())


NAMES = ["gaussian", "pool", "sparse", "mixture"]


@everyday("name", NAMES, "gaussian", "mixture")
@settings(max_examples=4)
@given(seed=st.integers(0, 2**31))
def test_the_readers_equal_mpmath(name, seed):
    prior, tasks = make(name, 0.5)
    x, y, _ = (np.asarray(each[0]) for each in prior.sample(jax.random.key(seed), 1, 5))
    rows, log_probs = oracle(tasks, x, y)
    assert_close(np.array(prior.predict(x, y)), rows)
    posterior = prior.posterior(x, y)
    assert_close(posterior.log_probs, log_probs)
    assert_close(posterior.log_evidence, rows[2].sum())


@everyday("name", NAMES, "mixture")
def test_no_noise_is_the_limit_of_little_noise(name):
    """These are binary fractions, so y is exactly w . x. One x repeats, and one is 0."""
    prior, tasks = make(name, 0.0)
    x = np.array([[1, 0.5, 0], [2, 1, 0], [0, 0, 0], [-1, 2, 0.75], [3, 0.25, 1], [1, 1, 1]])
    for weights in {"gaussian": [MEAN + ROOT @ [0.5, 1]], "pool": WEIGHTS}.get(
        name, [[0.5, 0, 3], WEIGHTS[0]]
    ):
        rows, log_probs = oracle(tasks, x, x @ weights, mpmath.mpf(10) ** -30)
        found = prior.predict(x, x @ weights)
        assert_close(np.array(found[:2]), rows[:2])
        hits = np.round(rows[2] / 68.1586)  # Each adds the log-density of the noise at 0.
        np.testing.assert_allclose(found.log_density, rows[2] - 68.1586 * hits, atol=1e-4)
        assert_close(prior.posterior(x, x @ weights).probs, np.exp(log_probs))


def test_noiseless_samples_are_always_explained(dtype):
    prior = rg.Gaussian(8, 0)
    sample = prior.sample(KEY, 2048, 12)
    table = rg.error_curves(prior, {"x": prior}, sample)
    np.testing.assert_allclose(
        table["error"], np.maximum(1 - np.arange(12) / 8, 0), rtol=0.15, atol=1e-5
    )
    with pytest.raises(lt.ImpossibleEvidence, match=r"point 11 of prompt \[0\]"):
        prior.predict(sample.x, np.asarray(sample.y) + 0.01 * (np.arange(12) == 11))


@slow
@pytest.mark.heavy
def test_gargs_sparse_task(dtype):
    prior = rg.Sparse(20, 3, 0)
    table = rg.error_curves(prior, {"x": prior}, prior.sample(KEY, 1024, 6))
    np.testing.assert_allclose(table["error"], [1, 0.94, 0.85, 0.72, 0, 0], atol=0.08)
    assert table["error"][5] < 1e-6


def test_nearly_collinear_inputs_and_a_faint_rival():
    rng = np.random.default_rng(0)
    x = rng.normal(size=3) + 1e-7 * rng.normal(size=(6, 3))
    y = x @ WEIGHTS[0] + 1e-8 * rng.normal(size=6)
    rows, _ = oracle([[(1, np.zeros(3), np.eye(3), 1e-8)]], x, y)
    np.testing.assert_allclose(np.array(rg.Gaussian(3, 1e-8).predict(x, y)), rows, rtol=1e-6)
    posterior = rg.Pool([[0.0], [1.0]], 1).posterior([[np.sqrt(600 * np.log(10))]], [0.0])
    assert posterior.ambiguity == pytest.approx(1e-300, rel=1e-10, abs=0)


@slow
def test_ten_thousand_points_in_float32():
    def build():
        return rg.Mixture([rg.Gaussian(3, 0.5), rg.Gaussian(3, 0.501), rg.Pool(WEIGHTS, 0.5)])

    x, y, _ = (np.asarray(each, np.float32) for each in rg.Gaussian(3, 0.5).sample(KEY, 2, 10_000))
    double = jax.device_get((build().predict(x, y), build().posterior(x, y).probs))
    with with_x64(False):
        single = jax.device_get((build().predict(x, y), build().posterior(x, y).probs))
    jax.tree.map(lambda *x: np.testing.assert_allclose(*x, atol=2e-3), single, double)


@slow
@pytest.mark.parametrize("noise", [0.5, 0.0])
def test_masks_tiles_traces_and_files_change_nothing(noise, tmp_path):
    prior, _ = make("mixture", noise)
    x, y, _ = jax.device_get(prior.sample(KEY, 6, 5))
    mask, both = (
        np.tile([True, False, True, True, False], (6, 1)),
        lambda p, *x: (p.predict(*x), p.posterior(*x)),
    )
    found = both(prior, x, np.where(mask, y, np.nan), mask)
    shorter = both(prior, x[:, mask[0]], y[:, mask[0]])
    same((jax.tree.map(lambda x: x[:, mask[0]], found[0]), found[1]), shorter)
    assert not found[0].log_density[:, 1].any()
    same(both(lt.shard(prior.with_execution(memory_budget=1)), x, y, mask), found)
    same(jax.jit(jax.vmap(both, (None, 0, 0, 0)))(prior, x, y, mask), found)
    lt.save(prior, tmp_path / "file")
    assert eqx.tree_equal(lt.load(tmp_path / "file"), prior)
    assert_close(prior.posterior(x[:, :0], y[:, :0]).probs, np.tile(PROBS, (6, 1)))


@slow
def test_gradients_equal_finite_differences():
    x, y, _ = jax.device_get(rg.Gaussian(3, 0.5).sample(KEY, 2, 5))

    @jax.jit
    def objective(t):
        noisy = rg.Gaussian(3, t, mean=t * jnp.array(MEAN), covariance=t * jnp.eye(3) + 0.1)
        prior = rg.Mixture(
            [noisy, rg.Pool(t * WEIGHTS, 0.5), rg.Sparse(3, 2, t)], jnp.array([t, 0.9 - t, 0.1])
        )
        exact = rg.Gaussian(3, 0.0).predict(x + t, (x + t) @ WEIGHTS[0]).mean
        return sum(
            each.sum() for each in (*prior.predict(t * x, y), exact, prior.posterior(x, y).entropy)
        )

    assert jax.grad(objective)(0.4) == pytest.approx(
        (objective(0.400001) - objective(0.399999)) / 2e-6
    )


def test_samples_follow_the_reader_and_can_be_shifted():
    prior, _ = make("mixture", 0.5)
    x, y, _ = prior.sample(KEY, 8192, 5)
    mean, variance, _ = prior.predict(x, y)
    scores = np.asarray((y - mean) / np.sqrt(variance)).ravel()
    assert stats.ttest_1samp(np.c_[scores, scores**2 - 1], 0).pvalue.min() > 1e-3
    x, y, weights = prior.sample(KEY, 8192, 5, x_covariance=ROOT @ ROOT.T, noise=0)
    np.testing.assert_allclose(np.cov(np.reshape(x, (-1, 3)).T), ROOT @ ROOT.T, atol=0.08)
    assert_close(y, np.einsum("bpd,bd->bp", x, weights))


def test_baselines_equal_numpy(tmp_path):
    x, y, _ = (np.asarray(each[0]) for each in rg.Gaussian(3, 0.5).sample(KEY, 1, 7))
    mask = np.arange(7) != 1

    def descent(a, b, _):
        weights = np.zeros(3)
        for _ in range(4):
            weights = weights - 0.2 * a.T @ (a @ weights - b) / len(b)
        return weights

    for rule, fit in [
        (rg.LeastSquares(), lambda a, b, q: q @ np.linalg.pinv(a) @ b),
        (rg.Ridge(2.0), lambda a, b, q: q @ np.linalg.solve(a.T @ a + 2 * np.eye(3), a.T @ b)),
        (rg.Averaging(), lambda a, b, q: q @ a.T @ b / len(b)),
        (rg.GradientDescent(4, 0.2), lambda a, b, q: q @ descent(a, b, q)),
        (rg.NearestNeighbours(2), lambda a, b, q: b[np.argsort(((a - q) ** 2).sum(1))[:2]].mean()),
    ]:
        expected = [0, *(fit(x[:k][mask[:k]], y[:k][mask[:k]], x[k]) for k in range(1, 7))]
        lt.save(rule, tmp_path / "file")
        assert_close(lt.load(tmp_path / "file").predict(x, y, mask).mean, expected)


@slow
def test_least_squares_on_a_large_batch_is_the_noiseless_reader():
    prior = rg.Gaussian(20, 0)
    x, y, _ = prior.sample(KEY, 320, 41)
    np.testing.assert_allclose(
        rg.LeastSquares().predict(x, y).mean, prior.predict(x, y).mean, atol=1e-8
    )


def test_curves_and_weights_of_a_users_own_predictor():
    prior, rules = (
        rg.Gaussian(3, 0.5),
        {"ridge": rg.Gaussian(3, 0.5), "pool": rg.Pool(WEIGHTS, 0.5)},
    )
    sample, mask = prior.sample(KEY, 8, 5), np.arange(5) < np.arange(1, 9)[:, None]

    class Own:
        def predict(self, x, y):
            return sum(
                w * r.predict(x, y).mean for w, r in zip([0.25, 0.75], rules.values(), strict=True)
            )

    fit = rg.strategy_weights(Own(), rules, sample, mask=mask)
    assert (fit.weights["pool"], fit.error) == pytest.approx((0.75, 0), abs=1e-7)
    table = rg.error_curves(prior, {"own": Own()}, sample, against="noiseless", mask=mask)
    errors = np.asarray(
        Own().predict(*sample[:2]) - np.einsum("bpd,bd->bp", sample.x, sample.weights)
    )
    assert_close(table["error"], np.mean(errors**2, axis=0, where=mask) / 3)


def test_the_transformer_is_causal_and_takes_edits():
    model = rg.Transformer(3, 5, width=8, depth=1, heads=2, key=KEY, dtype="float64")
    x, y, _ = jax.device_get(rg.Gaussian(3, 0.5).sample(KEY, 2, 5))
    moved = np.asarray(model.predict(x, y + (np.arange(5) == 2)).mean != model.predict(x, y).mean)
    assert moved.tolist() == [[False] * 3 + [True] * 2] * 2
    halved = eqx.tree_at(
        lambda m: m.body.blocks[0].attention.value, model, replace_fn=lambda x: x / 2
    )
    same(lt.nn.edited(model, {"blocks.0.v": lambda v: v / 2}).predict(x, y), halved.predict(x, y))


@slow
def test_a_transformer_learns_ridge(tmp_path):
    prior, model = rg.Gaussian(2, 0.5), rg.Transformer(2, 8, width=48, depth=3, heads=4, key=KEY)
    options = {"steps": 600, "key": KEY, "checkpoint": tmp_path / "run", "progress": False}
    run = lt.nn.train(model, prior, targets="exact", **options)
    assert run.history["distance"][-1] < 0.02
    assert eqx.tree_equal(lt.load(tmp_path / "run").model, run.model)
    with pytest.raises(ValueError, match="another language"):
        lt.nn.train(model, rg.Gaussian(2, 0.4), targets="exact", **options)


X, Y = np.ones((4, 2)), np.ones(4)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: rg.Gaussian(2, 1).predict(X, [1, 2, np.nan, 4]), r"y holds nan at \[2\]"),
        (lambda: rg.Averaging().predict(X * np.inf, Y), "x holds inf"),
        (lambda: rg.Gaussian(2, 1).predict(X, Y[:3]), r"shapes \(4, 2\) and \(3,\)"),
        (lambda: rg.Gaussian(3, 1).predict(X, Y), "2 dimensions, and 3"),
        (lambda: rg.Gaussian(2, 1).predict(X, Y, [1, 1, 0, 0]), "mask must be booleans"),
        (lambda: rg.Gaussian(2, 1, covariance=[[1, 2], [2, 1]]), "not positive semi-definite"),
        (lambda: rg.Gaussian(2, 1, covariance=[[1, 0.5], [0, 1]]), "not symmetric"),
        (lambda: rg.Gaussian(2, -1), "standard deviation"),
        (lambda: rg.Sparse(100, 10, 0), "too many"),
        (lambda: rg.Pool([[1, np.nan]], 1), "weights holds nan"),
        (lambda: rg.Pool([[1, 1]], 0).posterior(X, Y), "No task explains y at point 0"),
        (lambda: rg.Mixture([rg.Gaussian(2, 1), rg.Gaussian(3, 1)]), "one dimension"),
        (
            lambda: lt.nn.train(eqx.nn.Linear(2, 1, key=KEY), rg.Gaussian(2, 1), steps=1, key=KEY),
            "method predict",
        ),
    ],
)
def test_mistakes_are_named(call, message):
    with pytest.raises((ValueError, TypeError), match=message):
        call()
