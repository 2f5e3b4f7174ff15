"""The readers of classification against a sum over every assignment of items to points."""

import collections
import functools
import itertools
import types

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy import special, stats

import lmtheory as lt
from lmtheory import classification as cl

KEY = jax.random.key(0)
slow = pytest.mark.slow
ITEMS = np.array([[0.9, 0.1], [0.2, -0.7], [-0.5, 0.4], [0.6, 0.5]])
LABELS, PROBS = np.array([0, 2, 0, 2]), np.array([0.4, 0.3, 0.2, 0.1])  # No item has label 1.


def make(name, variance=0.5):
    """A prior for prompts of five points, and the law of their items."""
    pool = cl.Pool(ITEMS, LABELS, variance, probs=PROBS)
    if name == "pool":
        return pool, law_of_items(1, 1.0)
    burst, share = name
    return cl.Bursty(pool, burst, pairs=4, share=share), law_of_items(burst, share)


@functools.cache
def law_of_items(burst, share, pairs=4):
    """From the definition: draw, repeat, shuffle, and pick the query."""
    law, orders = collections.defaultdict(float), list(itertools.permutations(range(pairs)))
    for drawn in itertools.product(range(4), repeat=pairs // burst):
        shown, chance = np.repeat(drawn, burst), share * PROBS[list(drawn)].prod()
        for order, query in itertools.product(orders, drawn):
            law[*shown[list(order)].tolist(), query] += chance / len(orders) / len(drawn)
    for drawn in itertools.product(range(4), repeat=pairs + 1):
        law[drawn] += (1 - share) * PROBS[list(drawn)].prod()
    return np.array(list(law)), np.array(list(law.values()))


def oracle(law, variance, x, y, mask=(True,) * 5):
    """Each row's log-probabilities, and the log-evidence."""
    items, chances = law
    if variance:
        scale = (variance / 2 / (1 + variance)) ** 0.5
        fits = stats.norm.logpdf(x[:, None], ITEMS / (1 + variance) ** 0.5, scale).sum(axis=-1)
    else:
        fits = np.where(np.isclose(x[:, None], ITEMS).all(axis=-1), 0, -np.inf)
    with np.errstate(divide="ignore"):
        weights, rows = np.log(chances), []
        for k, own in enumerate(items.T):
            joint = np.where(LABELS[own] == np.arange(3)[:, None], weights + fits[k, own], -np.inf)
            rows.append(special.log_softmax(special.logsumexp(joint, axis=1)))
            weights = joint[y[k]] if mask[k] else weights
    return np.array(rows), special.logsumexp(weights)


def host(sample):
    return [np.array(x) for x in sample]


CASES = [
    "pool",
    (2, 0.7),
    *(pytest.param(x, marks=slow) for x in [(2, 1.0), (4, 0.5), (1, 0.3)]),
]


@pytest.mark.parametrize("variance", [0.5, *(pytest.param(x, marks=slow) for x in (1e-3, 0))])
@pytest.mark.parametrize("name", CASES, ids=str)
def test_every_row_is_the_sum_over_every_assignment(dtype, name, variance):
    prior, law = make(name, variance)
    x, y, _ = host(prior.sample(KEY, 8, 5))
    rows, evidence = zip(
        *(oracle(law, variance, *one) for one in zip(x, y, strict=True)), strict=True
    )
    tolerance = 1e-9 if dtype is np.float64 else 3e-5
    np.testing.assert_allclose(prior.predict(x, y).log_probs, rows, tolerance, tolerance)
    np.testing.assert_allclose(prior.log_prob(x, y), evidence, tolerance, tolerance)


@settings(max_examples=10)
@given(st.integers(0, 2**20))
def test_a_masked_point_of_a_burst_is_one_that_was_not_seen(seed):
    (prior, law), rng = make((2, 0.7)), np.random.default_rng(seed)
    x, y = rng.normal(size=(8, 5, 2)), rng.choice([0, 2], (8, 5))
    mask = (rng.random(y.shape) > 0.3) | (np.arange(5) == 4)
    rows = [oracle(law, 0.5, *one)[0] for one in zip(x, y, mask, strict=True)]
    np.testing.assert_allclose(prior.predict(x, y, mask).log_probs, rows, 1e-9, 1e-9)


def test_a_masked_point_of_a_pool_is_one_that_is_not_there():
    pool = make("pool")[0]
    x, y, _ = host(pool.sample(KEY, 8, 5))
    mask = np.tile([True, False, True, False, True], (8, 1))
    for found, *one in zip(pool.predict(x, y, mask).log_probs, x, y, strict=True):
        wanted = oracle(law_of_items(1, 1.0, 2), 0.5, *(z[::2] for z in one))[0]
        np.testing.assert_allclose(found[::2], wanted)
    alone = pool.predict(x, y, np.zeros_like(mask)).log_probs
    np.testing.assert_allclose(alone, cl.Memorizing(pool).predict(x, y).log_probs)


def test_the_reader_and_the_model_take_one_padded_batch():
    pool, lengths = make("pool")[0], [5, 4, 3, 1, 5, 4, 3, 1]
    x, y, _ = host(pool.sample(KEY, 8, 5))
    mask = np.arange(5) < np.array(lengths)[:, None]
    y[np.arange(8), np.array(lengths) - 1] = -1
    model = cl.Transformer(2, 5, num_labels=3, width=8, depth=1, heads=1, key=KEY)
    found, guesses = (z.predict(x, y, mask).log_probs for z in (pool, model))
    assert (np.isnan(found).all(axis=-1) == ~mask).all()
    assert np.isfinite(guesses).all()
    for k, size in enumerate(lengths[:3]):
        law = law_of_items(1, 1.0, size - 1)
        np.testing.assert_allclose(found[k, :size], oracle(law, 0.5, x[k], y[k])[0])


@pytest.mark.parametrize("name", CASES[:2], ids=str)
def test_the_query_s_label_is_never_read(name):
    prior = make(name)[0]
    x, y, _ = host(prior.sample(KEY, 8, 5))
    model = cl.Transformer(2, 5, num_labels=3, width=8, depth=1, heads=1, key=KEY)
    for predictor in prior, cl.Memorizing(prior), cl.Generalizing(prior), model:
        wanted = predictor.predict(x, y).log_probs
        for label in -1, 1:
            other = np.where(np.arange(5) == 4, label, y).astype(float)
            np.testing.assert_array_equal(predictor.predict(x, other).log_probs, wanted)


def test_a_large_batch_of_bursts_is_sized_by_its_result_and_not_by_its_groupings():
    prior = cl.Bursty(cl.Pool.random(64), 2, pairs=14)
    x = jax.ShapeDtypeStruct((1024, 15, prior.dimension), float)
    found = jax.eval_shape(prior.predict, x, jax.ShapeDtypeStruct((1024, 15), int))
    assert found.log_probs.shape == (1024, 15, 2)


@slow
@pytest.mark.parametrize("name", CASES[:2], ids=str)
def test_jit_tiles_and_streams_keep_the_law(name):
    prior = make(name)[0]
    x, y, _ = prior.sample(KEY, 8, 5)
    lt.testing.check_process(prior.process, *prior.as_steps(x, y)[:2])
    wanted, traced = prior.predict(x, y).log_probs, eqx.filter_jit(lambda p, *z: p.predict(*z))
    np.testing.assert_allclose(traced(prior, x, y).log_probs, wanted)
    stream = prior.condition(x[:, :2], y[:, :2]).extend(x[:, 2:4], y[:, 2:4])
    np.testing.assert_allclose(stream.predict(x[:, 4]).log_probs, wanted[:, 4])
    for label in -1, 1, 3:  # Under a trace, nothing can be raised.
        assert np.isnan(traced(prior, x, y.at[0, 1].set(label)).log_probs[0, 2:]).all()


@slow
@pytest.mark.parametrize("name", CASES[:2], ids=str)
def test_gradients_reach_the_items_and_the_variance(name):
    x, y, _ = make(name)[0].sample(KEY, 8, 5)

    @jax.jit
    def loss(step):
        prior = cl.Pool(ITEMS + step * ITEMS[::-1], LABELS, 0.5 + step, probs=PROBS)
        prior = prior if name == "pool" else cl.Bursty(prior, 2, pairs=4, share=0.7 - step)
        return prior.predict(x, y).log_prob(y).sum()

    np.testing.assert_allclose(jax.grad(loss)(0.0), (loss(1e-6) - loss(-1e-6)) / 2e-6, 1e-6)


@pytest.mark.parametrize("name", CASES[:2], ids=str)
def test_the_draws_follow_the_definition(name):
    prior, (items, chances) = make(name)
    x, y, drawn = host(prior.sample(KEY, 2**16, 5))
    found = collections.Counter(map(tuple, drawn.tolist()))
    counts = np.array([found[tuple(row)] for row in items.tolist()])
    assert counts[chances == 0].sum() == 0
    common = chances * len(x) > 5
    pooled = [np.append(z[common], z[~common].sum()) for z in (counts, chances * len(x))]
    assert stats.chisquare(*pooled).pvalue > 1e-3
    assert (y == LABELS[drawn]).all()
    assert stats.kstest(((x * 1.5**0.5 - ITEMS[drawn]) / 0.5).ravel(), "norm").pvalue > 1e-3


@slow
@pytest.mark.parametrize("variance", [0.5, 1e-6, 0])
def test_float32_tells_near_items_apart_beside_a_far_one(float32, variance):
    gap = variance**0.5 or 1.0
    items = np.array([[0], [gap], [1e4]])
    pool, y = cl.Pool(items, [0, 1, 1], variance), np.array([0, 1, 0])
    x = (items[[0, 1, 0]] / (1 + variance) ** 0.5).astype(np.float32)
    wanted = special.expit([0.5, -0.5]) if variance else [1, 0]
    traced = jax.jit(lambda x: (pool.predict(x, y).probs[0], pool.log_prob(x, y)))(x)
    for found in (
        traced[0],
        cl.Memorizing(pool).predict(x, y).probs[0],
        pool.condition().predict(x[0]).probs,
    ):
        np.testing.assert_allclose(found, wanted, atol=1e-5)
    np.testing.assert_allclose(traced[1], pool.log_prob(x, y), 1e-5)


@slow
def test_bad_traced_input_gives_nan():
    pool, x = make("pool")[0], np.array([[1, 1], [1, 1], [np.nan, 1]])
    for predictor in pool, cl.Bursty(pool, 2, pairs=2), cl.Generalizing(pool):
        laws = jax.jit(lambda *z, own=predictor: own.predict(*z).log_probs)
        assert np.isnan(laws(x, np.array([0, 0, -1]))[2]).all()
        assert np.isnan(laws(np.ones((3, 2)), np.array([0, 3, -1]))[2]).all()


@slow
def test_a_variance_that_was_moved_past_0_is_saved_as_it_is_read(tmp_path):
    moved = eqx.tree_at(lambda z: z.process.items.variance, make("pool")[0], jnp.asarray(-0.25))
    lt.save(moved, tmp_path / "pool.safetensors")
    assert lt.load(tmp_path / "pool.safetensors").variance == 0.25


def test_the_two_baselines_are_the_limits_of_the_reader():
    small, endless = cl.Pool.random(4, 2), cl.Pool.random(2**16, 2)
    x, y, _ = small.sample(KEY, 8, 5)
    independent = cl.Bursty(small, 1, pairs=4, share=0.0).predict(x, y).probs
    np.testing.assert_allclose(cl.Memorizing(small).predict(x, y).probs, independent)
    found = cl.Generalizing(small).predict(x, y).probs
    np.testing.assert_allclose(found[:, 4], endless.predict(x, y).probs[:, 4], atol=0.01)
    assert (found[:, 0] == 0.5).all()


@slow
@pytest.mark.parametrize("bursty", [False, True])
def test_each_test_is_passed_by_one_way_of_learning_alone(bursty):
    pool = cl.Pool.random(512, 32, 0.01, num_labels=8)
    prior = cl.Bursty(pool, 4, share=0.5) if bursty else pool
    rules = {"weights": cl.Memorizing(prior), "context": cl.Generalizing(prior)}
    wanted = {"new items": (1 / 8, 1), "swapped labels": (0, 1), "unshown item": (1, 1 / 8)}
    for test, accuracies in wanted.items():
        sample = prior.sample(KEY, 1024, 9, test=test)
        table = cl.loss_curves(prior, rules, sample, confidence=0.999)
        last = table["examples"] == 8
        assert (table["accuracy_low"][last] <= accuracies).all()
        assert (table["accuracy_high"][last] >= accuracies).all()
        shown = (sample.items[:, :-1] == sample.items[:, -1:]).any(axis=1)
        assert (shown == (test != "unshown item")).all()


def test_zipf_s_law_and_labels_in_turn():
    pool = cl.Pool.random(6, num_labels=4, zipf=2)
    np.testing.assert_allclose(np.exp(pool.log_probs[0] - pool.log_probs), np.arange(1, 7) ** 2)
    assert pool.labels.tolist() == [0, 1, 2, 3, 0, 1]
    np.testing.assert_array_equal(cl.Pool.random(9).items[:6], pool.items)


def uniform(x, y):
    return np.full((*y.shape, 3), -np.log(3))


def test_curves_and_weights():
    pool = make("pool")[0]
    sample, rules = pool.sample(KEY, 512, 5), {"m": cl.Memorizing(pool), "g": cl.Generalizing(pool)}
    table = cl.loss_curves(
        pool, {"it": pool, "own": types.SimpleNamespace(predict=uniform)}, sample
    )
    np.testing.assert_allclose(
        table["loss"][:5], -pool.predict(*sample[:2]).log_prob(sample.y).mean(0)
    )
    np.testing.assert_allclose(table["kl"][:5], 0, atol=1e-12)
    np.testing.assert_allclose(table["accuracy"][5:], 1 / 3)
    np.testing.assert_allclose(table["loss"][5:], np.log(3))

    def blend(x, y):
        with np.errstate(divide="ignore"):
            return np.log(
                np.average([r.predict(x, y).probs for r in rules.values()], 0, [0.3, 0.7])
            )

    for where in "query", "all":
        fit = cl.strategy_weights(types.SimpleNamespace(predict=blend), rules, sample, where=where)
        assert abs(fit.weights["m"] - 0.3) < 1e-4
        assert fit.kl < 1e-8


class Peeks(eqx.Module):
    scale: jax.Array

    def predict(self, x, y):
        return jax.nn.log_softmax(self.scale * jax.nn.one_hot(y, 3))


def test_a_predictor_that_reads_the_label_or_gives_logits_is_refused():
    pool, model = make("pool")[0], Peeks(jnp.ones(()))
    sample = pool.sample(KEY, 512, 5)
    with pytest.raises(ValueError, match="Peeks is not causal"):
        cl.loss_curves(pool, {"it": model}, sample)
    with pytest.raises(ValueError, match="Peeks is not causal"):
        lt.nn.train(model, pool, length=5, steps=1, key=KEY, progress=False)
    logits = types.SimpleNamespace(predict=lambda x, y: uniform(x, y) + 1)
    with pytest.raises(ValueError, match="predict must return log-probabilities"):
        cl.loss_curves(pool, {"it": logits}, sample)


@slow
@pytest.mark.parametrize(
    ("name", "targets", "where"), [("pool", "exact", None), ((2, 0.7), "sampled", "all")], ids=str
)
def test_a_model_trains_resumes_saves_and_takes_edits(name, targets, where, tmp_path):
    prior = make(name)[0]
    model = cl.Transformer(2, 5, num_labels=3, width=16, depth=2, heads=2, key=KEY)
    options = {"steps": 200, "key": KEY, "targets": targets, "where": where, "progress": False}
    options["checkpoint"] = tmp_path / "run.safetensors"

    def stop(step, *_):
        if step == 100:
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        lt.nn.train(model, prior, callback=stop, **options)
    run = lt.nn.train(model, prior, **options)
    assert run.history["kl"][-1] < 0.15 * run.history["kl"][0]
    assert abs(run.losses[-50:].mean() - run.history["loss"][-1]) < 0.05
    with pytest.raises(ValueError, match="another language"):
        lt.nn.train(model, make(name, 0.4)[0], **options)
    x, y, _ = prior.sample(KEY, 8, 5)
    wanted = run.model.predict(x, y).log_probs
    np.testing.assert_array_equal(
        lt.load(options["checkpoint"]).model.predict(x, y).log_probs, wanted
    )
    found, cache = run.model.run(x, y)
    np.testing.assert_allclose(found.log_probs, wanted, atol=1e-5)
    assert cache["embed"].shape == (8, 10, 16)
    blind = lt.nn.ablated(lt.nn.ablated(run.model, 0, [0, 1]), 1, [0, 1])
    np.testing.assert_array_equal(blind.predict(x, y).log_probs, blind.predict(x, 2 - y).log_probs)
    assert abs(run.model.predict(x, 2 - y).log_probs - wanted).max() > 0.1


@slow
def test_a_sweep_sends_a_prior_to_its_workers(tmp_path):
    pool = cl.Pool.random(8)

    def trial(points):
        sample = pool.sample(jax.random.key(0), 16, points)
        return lt.classification.loss_curves(pool, {"exact": pool}, sample)

    table = lt.sweep(trial, {"points": [3]}, tmp_path)
    np.testing.assert_allclose(table["loss"], trial(3)["loss"], 1e-6)  # Draws are float32's.


X, Y = np.tile(ITEMS[:1], (5, 1)), np.zeros(5, int)


def train(prior, **options):
    model = cl.Transformer(2, 5, width=8, depth=1, heads=1, key=KEY, **options)
    return lt.nn.train(model, prior, steps=1, key=KEY)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda p: p.predict(X, [0, 3, 0, 0, 0]), r"y is 3 at \[1\].* from 0 to 2"),
        (lambda p: p.predict(X, [0, -1, 0, 0, 0]), "y is -1"),
        (lambda p: p.predict(X, [0, 0, 0, 0, 0.5]), "y is 0.5"),
        (lambda p: p.condition(X, [0, 0, 0, 0, -1]), "y is -1"),
        (lambda p: cl.Memorizing(p).predict(X, Y + 3), "y is 3"),
        (lambda p: p.predict(X, Y, np.arange(5) < 4), "leave it unmasked"),
        (lambda p: p.predict(X[:, :1], Y), "x has 1 dimensions"),
        (lambda p: p.predict(X, [0, 0, 1, 0, 0]), "No item explains point 2"),
        (lambda p: make("pool", 0)[0].predict(ITEMS[:2], [0, -1]), "No item explains point 1"),
        (lambda p: cl.Bursty(p, 2, pairs=4).predict(X, [0, 0, 0, 2, 0]), "whole bursts"),
        (lambda p: cl.Bursty(p, 2).predict(X, Y), "9 points"),
        (lambda p: cl.Bursty(p, 3), "multiple of the burst"),
        (lambda p: cl.Bursty(p, 4, pairs=16), "2,627,625 ways.* limit is 262,144"),
        (lambda p: cl.Bursty(p, 2, pairs=1024), "ways to group"),
        (lambda p: cl.Bursty(p, 2, share=1.5), "share"),
        (lambda p: cl.Pool(ITEMS, [0, 1, -1, 0], 0.5), "Item 2 has the label -1"),
        (lambda p: cl.Pool(ITEMS, LABELS, 0.5, num_labels=2), "from 0 to 1"),
        (lambda p: cl.Pool(ITEMS, [0, 1], 0.5), "labels"),
        (lambda p: cl.Pool(ITEMS, LABELS, -1), "variance must be"),
        (lambda p: cl.Pool([[1]], [0], 1).sample(KEY, 1, 2, test="unshown item"), "two items"),
        (lambda p: p.sample(KEY, 1, 2, test="novel"), "new items"),
        (lambda p: cl.loss_curves(p, {"it": p}, (X, [0, 0, 0, 0, -1])), "true label"),
        (train, "num_labels=3"),
        (lambda p: train(p, num_labels=4), "num_labels=3"),
        (lambda p: train(lt.regression.Trees(2, 1, 0), num_labels=3), "must give a .mean"),
    ],
)
def test_bad_input_is_refused_with_its_cause(call, message):
    with pytest.raises(ValueError, match=message):
        call(make("pool")[0])
