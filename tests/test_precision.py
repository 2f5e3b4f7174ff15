"""Numbers at the edge of what a float holds: long sums, ties, rare draws and derivatives."""

import math

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy import linalg, stats
from scipy.special import expit, softmax

import lmtheory as lt
from lmtheory._numerics.logspace import with_x64

from .families import assert_close, everyday, laws

KEY = jax.random.key(0)
COINS = np.array([[0.3, 0.7], [0.3005, 0.6995]])
TOO_LONG = {"expected_warning": RuntimeWarning, "match": "jax_enable_x64"}


def coins_as(family):
    if family == "hmm":
        states = np.full((2, 2), 0.5)
        return lt.HMMTasks(states, np.full((2, 2, 2), 0.5), np.stack([COINS, COINS], axis=1))
    if family == "edge-hmm":
        return lt.EdgeHMMTasks(np.ones((2, 1)), COINS[..., None, None])
    return lt.NGramTasks(COINS, order=0)


def between_the_coins(length):
    """A text for which neither coin is favoured by much, and the first one's posterior."""
    zeros = round(0.30025 * length)
    text = np.random.default_rng(0).permutation(np.arange(length) >= zeros).astype(np.int32)
    return text, expit(np.log(COINS[0] / COINS[1]) @ np.bincount(text))


READERS = {
    "posterior": lambda language, text: language.posterior(text).probs[0],
    "trajectory": lambda language, text: language.posterior_trajectory(text).probs[-1, 0],
    "condition": lambda language, text: language.condition(text).posterior.probs[0],
    "extend": lambda language, text: language.condition().extend(text).posterior.probs[0],
}


@pytest.mark.heavy
@pytest.mark.parametrize("reader", READERS)
@everyday("family", ["ngram", "hmm", "edge-hmm"], "ngram")
def test_float32_holds_a_million_tokens(family, reader, float32, recwarn):
    text, exact = between_the_coins(10**6)
    found = READERS[reader](lt.Language(coins_as(family)), text)
    assert 0.4 < exact < 0.6
    assert abs(found - exact) < 1e-6
    assert found.dtype == np.float32
    assert not recwarn


def rounded(tasks):
    """A language whose tables have only their float32 digits, as after training."""
    return lt.Language(jax.tree.map(lambda x: x + 0, tasks))


@pytest.mark.heavy
@everyday("family", ["ngram", "hmm", "edge-hmm"], "ngram")
def test_a_million_tokens_are_the_edge_for_rounded_tables_and_under_jit(family, float32):
    text, exact = between_the_coins(10**6)
    for call in (
        rounded(coins_as(family)).posterior,
        jax.jit(lt.Language(coins_as(family)).posterior),
    ):
        with pytest.warns(**TOO_LONG):
            assert abs(call(text).probs[0] - exact) < 0.02


def test_the_warning_follows_the_text_and_not_its_padding_or_its_pieces(float32, recwarn):
    language, text = rounded(coins_as("ngram")), between_the_coins(2**17)[0]
    language.posterior(np.pad(text, (0, 100), constant_values=lt.PAD))
    stream = language.condition(text)
    with with_x64(True):
        rounded(coins_as("ngram")).posterior(np.tile(text, 2))
    assert not recwarn
    with pytest.warns(**TOO_LONG) as caught:
        stream.advance(0)
    assert caught[0].filename == __file__
    rare = rounded(lt.NGramTasks([[1e-300, 1], [2e-300, 1]], order=0))
    with pytest.warns(**TOO_LONG):
        rare.posterior(np.zeros(400, int))


@pytest.mark.heavy
def test_a_long_tie_goes_to_the_first_task(float32):
    rng = np.random.default_rng(0)
    language = lt.Language(lt.NGramTasks(linalg.circulant([0.5, 0.3, 0.2]), order=0))
    texts = rng.permuted(np.tile(np.arange(3), (16, 32_000)), axis=1)
    assert not language.condition().extend(texts).posterior.dominant.any()
    assert not language.posterior(texts).dominant.any()


def test_the_top_path_is_the_dominant_one(float32):
    prior = lt.paths.Codebook([[0, 0], [1, 1]])
    posterior = prior.posterior(np.array([[-2e-7, 0.0], [0.0, 0.0]]))
    assert posterior.top(1).paths.tolist() == [posterior.dominant.tolist()]
    assert sorted(posterior.top(2).paths.tolist()) == [[0, 0], [1, 1]]


@pytest.mark.slow
def test_float32_paths_of_many_steps_keep_their_digits():
    rng = np.random.default_rng(0)
    initial, moves, steps = np.full(3, 1 / 3), laws(rng, 3, 3, zeros=0), 20_000
    table = np.where(np.eye(3)[rng.integers(3, size=steps)], 0.0, -12.0)
    table[::5000] = 0
    exact = lt.paths.Markov(initial, moves, steps).posterior(table)
    with with_x64(False):
        found = lt.paths.Markov(initial, moves, steps).posterior(table)
    np.testing.assert_allclose(found.marginals, exact.marginals, atol=2e-5)
    np.testing.assert_allclose(found.ambiguity, exact.ambiguity, atol=2e-4)
    np.testing.assert_allclose(found.log_evidence, exact.log_evidence, rtol=1e-6)


@pytest.mark.heavy
@pytest.mark.slow
def test_each_of_50_000_outcomes_is_drawn_with_its_own_probability(float32):
    size, draws = 50_000, 10**7
    prior = np.append(0.999, np.full(size - 1, 0.001 / (size - 1)))
    language = lt.Language(lt.NGramTasks(np.ones((size, 1))), prior)
    distinct = len(np.unique(language.sample(KEY, draws, 0).tasks))
    assert abs(distinct - np.sum(-np.expm1(-draws * prior))) < 4 * 90


@pytest.mark.parametrize("alpha", [0.01, 1e-4])
def test_a_pool_with_a_small_alpha_has_no_zero(alpha, dtype, tmp_path):
    pool = lt.zoo.markov_pool(8, 10, alpha=alpha)
    assert np.isfinite(pool.task_log_likelihoods(list(np.ndindex(10, 10)))).all()
    assert_close(pool.tasks.transitions.sum(axis=-1), np.ones((8, 10)), dtype)
    larger = lt.zoo.markov_pool(12, 10, alpha=alpha)
    np.testing.assert_array_equal(larger.tasks.log_rows[:8], pool.tasks.log_rows)
    lt.save(pool, tmp_path / "pool")
    with with_x64(dtype is np.float32):
        assert_close(lt.load(tmp_path / "pool").tasks.log_rows, pool.tasks.log_rows, np.float32)


@pytest.mark.parametrize("alpha", [0.02, 1e-3])
def test_the_rarest_entries_of_a_pool_follow_the_dirichlet_law(alpha):
    logs = np.asarray(lt.zoo.markov_pool(20_000, 4, 0, alpha).tasks.log_rows)[:, 0]
    rng, shape = np.random.default_rng(1), logs.shape
    gammas = np.log(rng.gamma(alpha + 1, size=shape)) + np.log(rng.random(shape)) / alpha
    exact = gammas - np.logaddexp.reduce(gammas, axis=1, keepdims=True)
    for found, expected in zip(logs.T, exact.T, strict=True):
        assert stats.ks_2samp(found[found < -1], expected[expected < -1]).pvalue > 1e-3


def as_logits(family, logits):
    law = jax.nn.softmax(logits)[None]
    if family == "hmm":
        return lt.HMMTasks(np.ones((1, 1)), np.ones((1, 1, 1)), law[None])
    if family == "edge-hmm":
        return lt.EdgeHMMTasks(np.ones((1, 1)), law[..., None, None])
    return lt.TableTasks([law]) if family == "table" else lt.NGramTasks(law, order=0)


@everyday("family", ["ngram", "table", "hmm", "edge-hmm"], "ngram")
def test_the_hessian_at_a_tiny_probability_is_that_of_log_softmax(family, float32):
    logits = jnp.array([0.0, 0.0, -50.0])
    hessian = jax.jit(jax.hessian(lambda x: lt.Language(as_logits(family, x)).log_prob([2])))
    law = softmax(logits)
    assert_close(hessian(logits), np.outer(law, law) - np.diag(law), np.float32)


def walk(size, right=0.9):
    """Held at both ends."""
    moves, states = np.zeros((size, size)), np.arange(size)
    moves[states, np.minimum(states + 1, size - 1)] += right
    moves[states, np.maximum(states - 1, 0)] += 1 - right
    return moves


@pytest.mark.parametrize("shuffled", [False, True])
@pytest.mark.parametrize("size", [100, 400, 1100])
def test_the_gap_of_a_walk_with_a_drift(size, shuffled):
    order = np.random.default_rng(0).permutation(size) if shuffled else np.arange(size)
    gap = lt.markov.Source(walk(size)[order][:, order]).spectral_gap()
    assert_close(gap, 1 - 2 * math.sqrt(0.9 * 0.1) * math.cos(math.pi / size))


def test_a_gap_that_rounding_moves_is_found_in_another_way_or_refused():
    size, order = 100, np.random.default_rng(0).permutation(100)
    line = np.eye(size) / 2 + np.eye(size, k=1) / 2  # Every eigenvalue but the last is 1/2.
    line[-1, -1] = 1
    assert lt.markov.Source(line[order][:, order]).spectral_gap() == 0.5

    # With a turning wheel beside it, the walk is not reversible, and its eigenvalues stay.
    wheel = linalg.circulant([0.3, 0.4, 0.3]) + linalg.circulant([0, 0.02, -0.02])
    gap = lt.markov.Source(np.kron(walk(size), wheel)).spectral_gap()
    assert gap == pytest.approx(1 - 0.6 * math.cos(math.pi / size), rel=1e-9)

    # A streak that ends with probability 1/2 forgets in `size` steps, so its gap is 1.
    streak = np.eye(size, k=1) / 2
    streak[:, 0] = streak[-1, -1] = 0.5
    with pytest.raises(lt.markov.NotConverged, match="too far from reversible"):
        lt.markov.Source(streak[order][:, order]).spectral_gap()


def test_dense_emissions_put_into_a_sparse_hmm_give_the_right_value():
    rng = np.random.default_rng(0)
    initial, moves, dense = laws(rng, 2, 9), laws(rng, 2, 9, 9), laws(rng, 2, 9, 9, zeros=0)
    sparse = lt.Language(lt.HMMTasks(initial, moves, np.tile(np.eye(9), (2, 1, 1))))
    changed = eqx.tree_at(lambda x: x.tasks.log_emissions, sparse, jnp.log(dense))
    built, text = lt.Language(lt.HMMTasks(initial, moves, dense)), rng.integers(9, size=30)
    assert_close(changed.log_prob(text), built.log_prob(text))
    assert_close(changed.posterior(text).probs, built.posterior(text).probs)


def test_a_world_follows_a_language_that_is_put_into_it():
    rng, prior = np.random.default_rng(0), lt.paths.Product(np.full((2, 2), 0.5))
    first, second = (
        lt.Language(lt.NGramTasks(laws(rng, 2, 3, zeros=0)), laws(rng, 2, zeros=0), delimiter=2)
        for _ in range(2)
    )
    changed = eqx.tree_at(lambda world: world.language, lt.paths.World(first, prior), second)
    prompt = lt.Prompt([(0, 1, 0)], 1)
    expected = lt.paths.World(second, prior).step_log_likelihoods(prompt)
    assert_close(changed.step_log_likelihoods(prompt), expected)


def test_after_an_impossible_history_each_family_does_as_the_docs_say():
    """The text "0 ; 0" is impossible to the unreset state alone, since 0 never follows 0."""
    moves, start = np.array([[[0, 1], [0.8, 0.2]]]), np.array([[0.5, 0.5]])
    chain, hmm = lt.NGramTasks(moves, start), lt.HMMTasks(start, moves, np.eye(2)[None])
    as_chain, as_hmm = (
        np.exp(lt.Language(lt.Delimited(x, rate=0.5, carry=0.5)).next_log_probs([0, 2, 0])[-1, :2])
        for x in (chain, hmm)
    )
    assert_close(as_chain, moves[0, 0] / 2)  # It goes on from the token that it saw.
    assert_close(as_hmm, (moves[0, 0] + moves[0, 1]) / 4)  # It moves on as if it had seen nothing.
