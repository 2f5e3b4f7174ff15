"""Every prior over paths, against a list of all paths."""

import itertools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import stats

import lmtheory as lt
from lmtheory._numerics import logspace
from lmtheory.paths import _enumerated

from .families import assert_close, everyday, laws, log

STEPS, TASKS = 4, 3
PATHS = np.array(list(itertools.product(range(TASKS), repeat=STEPS)))
ROWS = np.arange(STEPS)
KEY = jax.random.key(0)
seeds = st.integers(0, 2**32 - 1)


# Each of these gives a prior, and the probability of every row of PATHS.
def product(rng):
    probs = laws(rng, STEPS, TASKS)
    return lt.paths.Product(probs), probs[ROWS, PATHS].prod(axis=1)


def markov(rng):
    first, moves = laws(rng, TASKS), laws(rng, TASKS, TASKS, zeros=0.45)
    probs = first[PATHS[:, 0]] * moves[PATHS[:, :-1], PATHS[:, 1:]].prod(axis=1)
    return lt.paths.Markov(first, moves, STEPS), probs


def codebook(rng):
    rows, probs = rng.choice(len(PATHS), 6, replace=False), laws(rng, 6)
    prior = lt.paths.Codebook(PATHS[rows], probs, num_tasks=TASKS)
    return prior, np.bincount(rows, probs, len(PATHS))


def stationary(rng):
    probs = laws(rng, TASKS)
    return lt.paths.Stationary(probs, STEPS), probs[PATHS[:, 0]] * (np.ptp(PATHS, axis=1) == 0)


def look_up(log_weights, path):
    return log_weights[tuple(path)]


def enumerated(rng):
    probs = laws(rng, len(PATHS), zeros=0.8)
    log_weights = jnp.asarray(log(7 * probs).reshape([TASKS] * STEPS))
    return lt.paths.Enumerated(jax.tree_util.Partial(look_up, log_weights), TASKS, STEPS), probs


def mixture(listed, other):
    def build(rng):
        (first, p), (second, q), leak = listed(rng), other(rng), rng.choice([0, 1, 0.01, 0.3, 0.8])
        return lt.paths.Mixture(first, second, leak), (1 - leak) * p + leak * q

    return build


PRIORS = {
    "product": product,
    "markov": markov,
    "codebook": codebook,
    "stationary": stationary,
    "enumerated": enumerated,
    "stationary+product": mixture(stationary, product),
    "codebook+markov": mixture(codebook, markov),
    "stationary+enumerated": mixture(stationary, enumerated),
}
every_prior = pytest.mark.parametrize("name", PRIORS)


@pytest.fixture(autouse=True)
def _several_chunks(monkeypatch):
    monkeypatch.setattr(_enumerated, "_CHUNK", 9)


def draw(name, seed, zeros=0.15):
    rng = np.random.default_rng(seed)
    prior, probs = PRIORS[name](rng)
    likelihoods = laws(rng, STEPS, TASKS, zeros=zeros) ** 3
    return prior, probs, log(likelihoods), probs * likelihoods[ROWS, PATHS].prod(axis=1)


def check_against_enumeration(name, seed, dtype):
    prior, probs, table, joint = draw(name, seed)
    assert_close(prior.log_prob(PATHS), log(probs), dtype)
    if not joint.any():
        with pytest.raises(lt.ImpossibleEvidence, match="No path explains"):
            prior.posterior(table)
        return
    result, law = prior.posterior(table), joint / joint.sum()
    order = np.argsort(-law)
    assert result.marginals.dtype == dtype
    assert_close(result.log_evidence, np.log(joint.sum()), dtype)
    np.testing.assert_array_equal(result.dominant, PATHS[order[0]])
    assert_close(result.log_ambiguity, log(law[order[1:]].sum()), dtype)
    assert_close(result.ambiguity, law[order[1:]].sum(), dtype)
    assert_close(result.marginals, [np.bincount(step, law, TASKS) for step in PATHS.T], dtype)
    for reference, given_as in [(PATHS[order[0]], None), (PATHS[seed % 81],) * 2]:
        shells = np.bincount((reference != PATHS).sum(axis=1), law, STEPS + 1)
        assert_close(result.log_shells(given_as), log(shells), dtype)
    top, expected = result.top(8), law[order[:8]]
    assert_close(top.log_probs, log(expected), dtype)
    np.testing.assert_array_equal(top.paths, np.where(expected[:, None] > 0, PATHS[order[:8]], -1))
    assert_close(result.log_prob(PATHS[order[:2]]), log(expected[:2]), dtype)


@everyday("name", PRIORS, "product", "markov", "enumerated", "codebook+markov")
@given(seed=seeds)
def test_posterior_equals_enumeration(name, seed):
    check_against_enumeration(name, seed, np.float64)


@everyday("name", PRIORS)
@pytest.mark.usefixtures("float32")
def test_posterior_in_float32(name):
    for seed in range(5):
        check_against_enumeration(name, seed, np.float32)


@every_prior
@given(seed=seeds)
def test_feasible_paths_and_their_separation(name, seed):
    prior, probs, table, joint = draw(name, seed)
    for weights, evidence in [(probs, None), (joint, table)]:
        expected = PATHS[weights > 0]
        assert sorted(lt.paths.feasible(prior, evidence).tolist()) == expected.tolist()
        distances = [(a != b).sum() for a, b in itertools.combinations(expected, 2)]
        assert lt.paths.separation(prior, evidence) == min(distances, default=STEPS)


@everyday("name", PRIORS, "markov")
def test_samples_follow_the_posterior(name):
    prior, _, table, joint = draw(name, 4, zeros=0)
    paths = np.asarray(prior.posterior(table).sample(KEY, 100_000))
    counts = np.bincount(np.ravel_multi_index(paths.T, [TASKS] * STEPS), minlength=len(PATHS))
    assert (joint > 0).sum() > 1
    assert not counts[joint == 0].any()
    tails = stats.binom(100_000, joint / joint.sum())
    assert np.minimum(tails.cdf(counts), tails.sf(counts - 1)).min() > 1e-5


def everything(posterior):
    fields = (
        posterior.dominant,
        posterior.marginals,
        posterior.log_evidence,
        posterior.log_ambiguity,
    )
    return *fields, posterior.log_shells(), posterior.top(2)


@everyday("name", PRIORS)
def test_batches_jit_vmap_and_grad(name):
    prior = draw(name, 4)[0]
    tables = np.array([draw(name, seed, zeros=0)[2] for seed in range(4)])
    tables[1, 2] = -np.inf
    tables[2, 0, 1] = -np.inf
    each = [everything(prior.posterior(table, throw=False)) for table in tables]
    expected = jax.tree.map(lambda *leaves: np.stack(leaves), *each)
    assert (expected[0][1] == -1).all()
    assert np.isnan(expected[1][1]).all()
    for result in (
        everything(prior.posterior(tables, throw=False)),
        jax.jit(jax.vmap(lambda p, t: everything(p.posterior(t)), (None, 0)))(prior, tables),
        everything(jax.vmap(prior.posterior)(tables)),
    ):
        jax.tree.map(assert_close, result, expected)
    square = prior.posterior(tables.reshape(2, 2, STEPS, TASKS), throw=False)
    assert jax.jit(lambda key: square.sample(key, 5))(KEY).shape == (2, 2, 5, STEPS)
    gradient = jax.jit(jax.grad(lambda t: prior.posterior(t).log_evidence[2]))(tables)
    assert_close(gradient[2], expected[1][2])
    assert not np.delete(gradient, 2, axis=0).any()


def uniform_priors(tasks, steps):
    uniform = np.full(tasks, 1 / tasks)
    product = lt.paths.Product(np.tile(uniform, (steps, 1)))
    yield product
    yield lt.paths.Markov(uniform, np.tile(uniform, (tasks, 1)), steps)
    yield lt.paths.Mixture(lt.paths.Stationary(uniform, steps), product, 1.0)


@pytest.mark.slow
def test_a_huge_space_is_never_enumerated_and_tiny_masses_survive(dtype):
    table = np.where(np.arange(64) == 5, 0.0, -900.0) + np.zeros((32, 1))
    for prior in uniform_priors(64, 32):
        result = prior.posterior(table)
        assert result.dominant.tolist() == [5] * 32
        assert_close(result.log_ambiguity, np.log(32 * 63) - 900, dtype)
        expected = stats.binom(32, 0.5).logpmf(range(33)) + 32 * np.log(2)
        assert_close(result.log_shells(), expected + np.arange(33) * (np.log(63) - 900), dtype)
        assert lt.paths.separation(prior, table) == 1
        with pytest.raises(ValueError, match=r"about 10\^58 paths"):
            lt.paths.feasible(prior)


@pytest.mark.slow
def test_a_peaked_chain_has_exact_shells_without_log_space(monkeypatch):
    rng, alphas = np.random.default_rng(0), np.full(48, 0.08)
    initial, moves, table = rng.dirichlet(alphas), rng.dirichlet(alphas, 48), -rng.random((3, 48))
    assert moves.min() < 1e-38
    weights = np.einsum("i,ij,jk,i,j,k->ijk", initial, moves, moves, *np.exp(table))
    dominant = np.unravel_index(weights.argmax(), weights.shape)
    distances = sum(x != y for x, y in zip(np.indices(weights.shape), dominant, strict=True))
    expected = np.log(np.bincount(distances.ravel(), weights.ravel()) / weights.sum())

    def spoilt(safe, fast, exact):
        return jnp.where(jnp.all(safe), fast, jnp.nan)

    monkeypatch.setattr(logspace, "unless_unsafe", spoilt)
    with logspace.with_x64(False):
        found = lt.paths.Markov(initial, moves, 3).posterior(table).log_shells()
    jax.clear_caches()  # Of the spoilt programs.
    assert_close(found, expected, np.float32)


def test_ties_go_to_the_first_path_and_one_step_is_enough():
    accept_all = lt.paths.Enumerated(lambda path: path[0] >= 0, 3, 3)
    for prior in [*uniform_priors(3, 3), accept_all]:
        result = prior.posterior(np.log([[0.1, 0.3, 0.3], [0.2, 0.2, 0.2], [0.7, 0.1, 0.7]]))
        assert result.dominant.tolist() == [1, 0, 0]
    for prior in uniform_priors(2, 1):
        result = prior.posterior(np.log([[0.1, 0.3]]))
        assert_close(np.exp(result.log_shells()), [0.75, 0.25])
        assert result.top(3).paths.tolist() == [[1], [0], [-1]]
    assert lt.paths.Codebook([[1, 1], [0, 0]]).posterior(np.zeros((2, 5))).dominant.tolist() == [
        1,
        1,
    ]


def test_a_long_enumeration_shows_its_progress(monkeypatch, capsys):
    monkeypatch.setattr(_enumerated, "_QUIET_PATHS", 10)
    lt.paths.Enumerated(jnp.sum, 3, 4, progress=False)
    assert not capsys.readouterr().err
    lt.paths.Enumerated(jnp.sum, 3, 4)
    assert "Visiting 81 paths" in capsys.readouterr().err


@given(seed=seeds, size=st.sampled_from([1, 2, 20, 400]), tasks=st.integers(2, 40))
def test_min_distance_equals_all_pairs(seed, size, tasks):
    paths = np.random.default_rng(seed).integers(tasks, size=(size, 6))
    distances = (paths[:, None] != paths[None]).sum(axis=2)
    assert lt.paths.min_distance(paths) == distances[np.triu_indices(size, 1)].min(initial=6)


def test_hamming_broadcasts():
    assert lt.paths.hamming([[0, 1, 2], [2, 1, 0]], [0, 1, 1]).tolist() == [1, 2]
    assert jax.jit(lt.paths.hamming)(jnp.array([0, 1]), jnp.array([0, 2])) == 1


@pytest.mark.parametrize(
    ("tasks", "steps", "distance"),
    [
        (5, 5, 3),
        (7, 8, 5),
        (4, 5, 3),
        (8, 6, 4),
        (9, 10, 8),
        (27, 4, 3),
        (6, 4, 2),
        (6, 9, 9),
        (2, 3, 1),
        (1, 5, 3),
    ],
)
def test_codes_that_reach_the_singleton_bound(tasks, steps, distance):
    code = lt.paths.separated_codebook(tasks, steps, distance)
    paths = np.asarray(code.paths)
    assert paths.shape == (tasks ** (steps - distance + 1), steps)
    assert (
        min((paths[:i] != paths[i]).sum(axis=1).min(initial=steps) for i in range(len(paths)))
        >= distance
    )
    assert lt.paths.min_distance(code) == (distance if tasks > 1 else steps)


def test_greedy_codes():
    assert len(lt.paths.separated_codebook(2, 7, 3).paths) == 16  # Hamming's code.
    assert len(lt.paths.separated_codebook(6, 4, 3).paths) >= 25  # Reed-Solomon on 5 tasks.
    code = lt.paths.separated_codebook(3, 40, 20, size=100)
    assert (len(code.paths), lt.paths.min_distance(code)) == (100, 20)


UNIFORM = np.full((2, 2), 0.5)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: lt.paths.Enumerated(jnp.sum, 64, 32), r"64\^32 paths.*Product, Markov"),
        (lambda: lt.paths.Enumerated(lambda path: path, 2, 2), "one number"),
        (lambda: lt.paths.Enumerated(lambda path: path[0] > 5, 2, 2), "-inf for every path"),
        (lambda: lt.paths.Enumerated(lambda path: jnp.nan, 2, 2), "NaN"),
        (lambda: lt.paths.Codebook([[0, 1], [1, 1], [0, 1]]), r"\[0, 1\] is repeated.*0 and 2"),
        (lambda: lt.paths.Codebook([[0, -1]]), r"id -1 at paths\[0, 1\] is out of range"),
        (lambda: lt.paths.Codebook([[0, 2]], num_tasks=2), "id 2 .* out of range"),
        (lambda: lt.paths.Codebook([[0, 2]]).posterior(UNIFORM), "0 to 2, but there are 2"),
        (lambda: lt.paths.Codebook([[0], [0, 1]]), "ragged"),
        (lambda: lt.paths.Product(UNIFORM).posterior(np.zeros((3, 2))), "steps=2"),
        (lambda: lt.paths.Product(UNIFORM).posterior(np.zeros((2, 3))), "there are 3"),
        (lambda: lt.paths.Product(UNIFORM).posterior(UNIFORM * np.nan), r"\[0, 0\] is nan"),
        (lambda: lt.paths.Product(UNIFORM).posterior(UNIFORM).log_shells([0, 2]), "out of range"),
        (
            lambda: lt.paths.Product(UNIFORM).posterior([UNIFORM, log([[1, 1], [0, 0]])]),
            "prompt 1: .* step 1",
        ),
        (
            lambda: lt.paths.Stationary([0.5, 0.5], 2).posterior(log(np.eye(2))),
            "prior probability zero",
        ),
        (
            lambda: lt.paths.Mixture(lt.paths.Codebook([[0]]), lt.paths.Product(UNIFORM), 0.1),
            "1 steps",
        ),
        (
            lambda: lt.paths.Mixture(lt.paths.Codebook([[0, 2]]), lt.paths.Product(UNIFORM), 0.1),
            "there are 3",
        ),
        (lambda: lt.paths.separated_codebook(3, 4, 3, size=10), r"Singleton bound is 3\^2 = 9"),
        (lambda: lt.paths.separated_codebook(3, 4, 5), "Singleton"),
        (lambda: lt.paths.separated_codebook(2, 7, 3, size=17), "found 16"),
        (lambda: lt.paths.separated_codebook(64, 32, 4), "smaller size"),
    ],
)
def test_mistakes_are_explained(call, message):
    with pytest.raises(ValueError, match=message):
        call()


@pytest.mark.slow
def test_many_paths_are_scored_and_separated_without_a_copy_for_each():
    code = lt.paths.separated_codebook(16, 6, 3)
    assert_close(
        code.posterior(np.zeros((6, 16))).log_prob(code.paths), np.full(16**4, -np.log(16**4))
    )
    halves = (lt.paths.Codebook(half) for half in np.split(np.asarray(code.paths), 2))
    assert lt.paths.separation(lt.paths.Mixture(*halves, 0.5)) == 3


def test_batches_broadcast_against_paths_and_may_be_empty():
    prior, tables = lt.paths.Product(UNIFORM), np.log([[[1, 3], [1, 1]], [[1, 1], [1, 4]]])
    expected = np.log([[1 / 8, 0.1], [3 / 8, 0.4]])
    assert_close(prior.posterior(tables).log_prob([[[0, 0]], [[1, 1]]]), expected)
    assert_close(jax.vmap(prior.posterior)(tables).log_prob([1, 1]), expected[1])
    assert prior.posterior(np.zeros((0, 2, 2))).marginals.shape == (0, 2, 2)
    assert np.isnan(jax.jit(prior.posterior(tables).log_shells)(jnp.array([0, 9]))).all()


@pytest.mark.usefixtures("float32")
def test_a_known_table_is_centred_before_it_becomes_float32():
    result = lt.paths.Product([[0.5, 0.5]]).posterior(np.log([[0.4, 0.6]]) - 1e7)
    assert_close(result.marginals, [[0.4, 0.6]], np.float32)
    assert_close(result.log_evidence, -1e7, np.float32)
