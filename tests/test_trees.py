"""The reader of decision trees against a sum over every tree, and the greedy tree against NumPy."""

import itertools

import equinox as eqx
import jax
import jax.numpy as jnp
import mpmath
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import lmtheory as lt
from lmtheory import regression as rg

KEY = jax.random.key(0)
slow = pytest.mark.slow


def leaf_of(tests, x):
    node = 0
    while node < len(tests):
        node = 2 * node + (2 if x[tests[node]] > 0 else 1)
    return node - len(tests)


@mpmath.workdps(100)
def oracle(depth, noise, x, y):
    """Mean, variance and log-density. No noise is 1e-20, whose density at 0 is taken off a hit."""
    least, y = mpmath.mpf(noise) or mpmath.mpf("1e-20"), [mpmath.mpf(float(v)) for v in y]
    trees = itertools.product(range(x.shape[1]), repeat=2**depth - 1)
    leaves = [[leaf_of(tests, point) for point in x] for tests in trees]
    weights, rows = [mpmath.mpf(1) / len(leaves)] * len(leaves), []
    for k in range(len(y)):
        laws = []
        for own in leaves:
            seen = [y[i] for i in range(k) if own[i] == own[k]]
            precision = 1 + len(seen) / least**2
            laws.append((sum(seen) / least**2 / precision, 1 / precision + least**2))
        mean = mpmath.fdot(weights, [m for m, _ in laws])
        variance = mpmath.fdot(weights, [v + (m - mean) ** 2 for m, v in laws])
        joint = [w * mpmath.npdf(y[k], m, v**0.5) for w, (m, v) in zip(weights, laws, strict=True)]
        weights, density = [w / sum(joint) for w in joint], mpmath.log(sum(joint))
        hit = mpmath.log(mpmath.npdf(0, 0, least))
        rows.append([mean, variance, density - (0 if noise else hit * mpmath.nint(density / hit))])
    return np.array(rows, float).T


@pytest.mark.parametrize(
    ("dimension", "depth", "noise"),
    [
        (3, 2, 0.3),
        (3, 2, 0.0),
        pytest.param(2, 3, 0.0, marks=slow),
        pytest.param(2, 3, 1e-3, marks=slow),
        pytest.param(5, 1, 2.0, marks=slow),
        pytest.param(1, 2, 0.0, marks=slow),
    ],
)
def test_every_prefix_is_the_sum_over_every_tree(dtype, dimension, depth, noise):
    prior = rg.Trees(dimension, depth, noise)
    x, y, _ = map_host(prior.sample(KEY, 4, 10))
    tolerance = 1e-9 if dtype is np.float64 else 2e-5
    for found, *one in zip(np.stack(prior.predict(x, y), 1), x, y, strict=True):
        np.testing.assert_allclose(found, oracle(depth, noise, *one), tolerance, tolerance)


@slow
def test_the_form_for_an_accelerator_is_the_same_sum(monkeypatch):
    monkeypatch.setattr("lmtheory.regression._trees.runs_in_turn", lambda: False)
    prior = rg.Trees(3, 2, 0.0)
    x, y, _ = map_host(prior.sample(KEY, 1, 11))  # No other test compiles this shape.
    np.testing.assert_allclose(prior.predict(x[0], y[0]), oracle(2, 0.0, x[0], y[0]), 1e-9, 1e-9)


def map_host(sample):
    return jax.tree.map(np.asarray, sample)


@settings(max_examples=15)
@given(st.integers(0, 2**20))
def test_leaves_that_share_a_value_leave_the_limit_of_small_noise(seed):
    """The trees that explain the repeats best may be ruled out later, and others then return."""
    rng = np.random.default_rng(seed)
    tests, values, x = (
        rng.integers(3, size=3),
        rng.choice([-1.0, 0, 1], 4),
        rng.normal(size=(10, 3)),
    )
    y = values[[leaf_of(tests, point) for point in x]]
    found = rg.Trees(3, 2, 0.0).predict(np.tile(x, (4, 1, 1)), np.tile(y, (4, 1)))
    np.testing.assert_allclose(np.stack(found)[:, 0], oracle(2, 0.0, x, y), 1e-9, 1e-9)


def test_a_settled_leaf_has_no_variance_and_rules_out_another_y(dtype):
    prior = rg.Trees(3, 2, 0.0)
    x, y, _ = map_host(prior.sample(KEY, 4, 10))
    x, y = x.copy(), y.copy()
    x[:, 9], y[:, 9] = 2 * x[:, 3], y[:, 3]
    found = prior.predict(x, y)
    assert (found.variance[:, 9] == 0).all()
    assert (found.mean[:, 9] == y[:, 3]).all()
    y[2, 9] += 0.01
    with pytest.raises(lt.ImpossibleEvidence, match=r"No tree explains y at point 9 of prompt \[2"):
        prior.predict(x, y)


def test_the_draws_are_the_trees_that_the_reader_expects():
    prior = rg.Trees(3, 2, 0.2)
    sample = x, y, trees = map_host(prior.sample(KEY, 4096, 10))
    wanted = [
        [v[leaf_of(t, z)] for z in own]
        for t, v, own in zip(*jax.tree.leaves(trees), x, strict=True)
    ]
    np.testing.assert_array_equal(trees(x), wanted)
    mean, variance, _ = prior.predict(x, y)
    standard = np.asarray((y - mean) / variance**0.5)
    assert abs(standard.mean()) < 0.02
    assert abs((standard**2).mean() - 1) < 0.06
    table = rg.error_curves(prior, {"bayes": prior}, sample, against="noiseless")
    assert table["error_low"][0] < 1 < table["error_high"][0]
    np.testing.assert_allclose(table["error"], np.mean((mean - np.array(wanted)) ** 2, axis=0))
    # With each y from another prompt's tree, nothing can be learned, and guessing 0 is the best.
    shuffled = x, np.stack([np.roll(y[:, k], k) for k in range(10)], axis=1)
    assert (rg.error_curves(prior, {"bayes": prior}, shuffled)["error_high"] > 1.04).all()


@slow
@pytest.mark.parametrize("noise", [0.0, 0.3])
def test_masks_tiles_and_streams_keep_the_law(noise):
    prior = rg.Trees(3, 2, noise)
    x, y, _ = prior.sample(KEY, 4, 10)
    lt.testing.check_process(prior.process, x, y)
    stream = prior.condition(x[:, :9], y[:, :9])
    np.testing.assert_allclose(stream.predict(x[:, 9]).mean, prior.predict(x, y).mean[:, 9])
    order = np.random.default_rng(0).permutation(10)
    np.testing.assert_allclose(prior.log_prob(x[:, order], y[:, order]), prior.log_prob(x, y))


@slow
def test_the_gradient_reaches_the_noise():
    x, y, _ = rg.Trees(3, 2, 0.3).sample(KEY, 4, 10)
    evidence = jax.jit(lambda noise: rg.Trees(3, 2, noise).log_prob(x, y).sum())
    slope = (evidence(0.3 + 1e-6) - evidence(0.3 - 1e-6)) / 2e-6
    np.testing.assert_allclose(jax.grad(evidence)(0.3), slope, 1e-6)
    exact = rg.Trees(3, 2, 0.0)
    x, y, _ = exact.sample(KEY, 4, 10)
    assert np.isfinite(jax.grad(lambda y: exact.predict(x, y).mean.sum())(y)).all()


@slow
@pytest.mark.parametrize("noise", [0.0, 0.1])
def test_a_mixture_tells_trees_from_lines(noise):
    parts = [rg.Trees(3, 1, noise), rg.Trees(3, 2, noise), rg.Gaussian(3, noise)]
    prior = rg.Mixture(parts)
    sample = x, y, function = prior.sample(KEY, 256, 24)
    assert abs(np.std(y - function(x)) - noise) < 0.005
    posterior = prior.posterior(x, y)
    np.testing.assert_allclose(posterior.probs.mean(axis=0), 1 / 3, atol=0.08)
    linear = np.array([len(set(row)) > 4 for row in np.asarray(function(x)).tolist()])
    assert np.mean((posterior.dominant == 2) == linear) > 0.98
    assert rg.error_curves(prior, {"it": prior}, sample, against="noiseless")["error"][-1] < 0.02


@slow
def test_a_model_learns_from_exact_targets_in_units_of_a_leaf():
    prior, model = rg.Trees(2, 1, 0.0), rg.Transformer(2, 6, width=16, depth=2, heads=2, key=KEY)
    history = lt.nn.train(model, prior, steps=200, key=KEY, targets="exact", progress=False).history
    assert history["loss"][0] > 0.9
    assert history["distance"][-1] < 0.4 * history["distance"][0]


@pytest.mark.parametrize(
    ("dimension", "depth", "most"), [(20, 6, 5), (2, 10**9, 12), (10**7, 1, 0)]
)
def test_too_deep_a_tree_is_refused_with_the_limit(dimension, depth, most):
    with pytest.raises(ValueError, match=f"the limit is a depth of {most},"):
        rg.Trees(dimension, depth, 0.0)


@slow
def test_a_stream_answers_many_queries_within_its_budget():
    prior = rg.Trees(8, 3, 0.1).with_execution(memory_budget=2**22)
    x, y, _ = prior.sample(KEY, 2, 6)
    stream, queries = prior.condition(x[:, :5], y[:, :5]), jnp.tile(x[:, 5], (1000, 1, 1))
    program = jax.jit(lambda now, z: now.predict(z).mean).lower(stream, queries).compile()
    assert program.memory_analysis().temp_size_in_bytes < 2**23  # All the copies would be 2^26.
    wanted = np.tile(prior.predict(x, y).mean[:, 5], (1000, 1))
    np.testing.assert_allclose(program(stream, queries), wanted)


@slow
def test_float32_at_its_edges(float32, tmp_path):
    x, y, trees = rg.Trees(2, 1, 1e-10).sample(KEY, 1, 4)
    assert np.isfinite(jax.grad(lambda z: rg.Trees(2, 1, z).log_prob(x, y)[0])(1e-10))
    for predictor in rg.Trees(2, 1, 0.1), rg.GreedyTree(1):
        means = jax.jit(lambda z, own=predictor: own.predict(z, y).mean)(x.at[0, 1, 0].set(np.nan))
        assert np.isnan(means[0]).tolist() == [False, True, True, True]
    with pytest.raises(ValueError, match="x must be"):
        trees(x[0])
    moved = eqx.tree_at(lambda z: z.process.noise, rg.Trees(2, 1, 0.1), jnp.asarray(-0.25))
    lt.save(moved, tmp_path / "trees.safetensors")
    assert lt.load(tmp_path / "trees.safetensors").noise == 0.25


@pytest.mark.parametrize(("scale", "offset"), [(1, 0), (1, 100), (2.0**-70, 0), (2.0**64, 0)])
def test_the_greedy_tree_breaks_ties_alike_in_any_units(dtype, scale, offset):
    y = np.array([0, 2, 2, 0.0]) * scale + offset
    assert rg.GreedyTree(1).predict([[2], [1], [3], [3]], y).mean[-1] == scale + offset


def grown(x, y, query, depth):
    best = None
    for j in range(x.shape[1] if depth else 0):
        for low, high in itertools.pairwise(np.unique(x[:, j])):
            above = x[:, j] > low
            error = sum(len(side) * side.var() for side in (y[above], y[~above]))
            if best is None or error < best[0] - 1e-9:
                best = error, above == (query[j] > (low + high) / 2)
    if best is None:
        return y.mean() if len(y) else 0.0
    return grown(x[best[1]], y[best[1]], query, depth - 1)


@pytest.mark.parametrize("signs", [False, pytest.param(True, marks=slow)])
def test_the_greedy_tree_is_the_one_that_numpy_grows(dtype, signs):
    rng = np.random.default_rng(0)
    x, y = rng.normal(size=(4, 14, 3)).round(1).astype(dtype), rng.normal(size=(4, 14))
    mask = rng.random(y.shape) > 0.2
    found = eqx.filter_jit(rg.GreedyTree(3, signs=signs).predict)(*map(jnp.asarray, (x, y, mask)))
    x = (x > 0).astype(dtype) if signs else x
    for i, k in np.ndindex(y.shape):
        kept = np.flatnonzero(mask[i, :k])
        assert abs(found.mean[i, k] - grown(x[i, kept], y[i, kept], x[i, k], 3)) < 1e-5
