"""The fast kernels on long input, where they rescale, skip work and fall back to log space."""

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy.special import logsumexp

import lmtheory as lt
from lmtheory._numerics.logspace import log_matmul

from . import oracles
from .families import assert_close, everyday, laws, log

KERNELS = {"by_words": (3, 3), "by_matmul": (8, 4), "by_emitters": (12, 8)}


def random_hmm(kernel, rng, spread):
    """Tables with zeros, whose other entries range over `spread` powers of ten."""
    states, size = KERNELS[kernel]

    def rows(*shape, zeros):
        weights = laws(rng, *shape, zeros=zeros) * 10 ** -rng.uniform(0, spread, shape)
        return weights / weights.sum(axis=-1, keepdims=True)

    emissions = rows(5, states, size, zeros=0.2)
    if kernel == "by_emitters":
        emissions = np.eye(size)[[rng.permutation(np.arange(states) % size) for _ in range(5)]]
    return rows(5, states, zeros=0.2), rows(5, states, states, zeros=0.4), emissions


def ragged(rng, tokens):
    lengths = rng.integers(tokens.shape[1] + 1, size=(len(tokens), 1))
    lengths[:3, 0] = 0, 1, tokens.shape[1]
    return np.where(np.arange(tokens.shape[1]) < lengths, tokens, lt.PAD)


@pytest.mark.parametrize("kernel", KERNELS)
def test_each_kind_of_table_gets_its_kernel(kernel):
    tasks = lt.HMMTasks(*random_hmm(kernel, np.random.default_rng(0), 1))
    assert tasks.choose_solver(lt.extend.Execution()).algorithm(
        64
    ).__name__.lower() == kernel.replace("_", "")


@pytest.mark.parametrize("kernel", KERNELS)
@given(seed=st.integers(0, 2**32 - 1), spread=st.sampled_from([0, 8, 60, 250]))
def test_hmm_kernels_equal_the_log_space_recursion(kernel, dtype, seed, spread):
    rng = np.random.default_rng(seed)
    tables = random_hmm(kernel, rng, spread)
    language = lt.Language(lt.HMMTasks(*tables))
    tokens = np.array(language.sample(jax.random.key(seed), 60, 150).tokens)
    tokens[-10:] = rng.integers(language.vocab_size, size=(10, 150))
    tokens = ragged(rng, tokens)
    expected = [oracles.forward_in_logs(*tables, x) for x in tokens]
    assert_close(language.task_log_likelihoods(tokens), expected, dtype)


def comeback(states, sparse=False):
    """Two coins that never switch, as the first two states of an HMM with more."""
    emissions = np.zeros((states, 2 + states * sparse))
    emissions[:, :2] = [[0.9, 0.1], [0.1, 0.9]] + [[0.5, 0.5]] * (states - 2)
    if sparse:
        emissions[2:] = np.eye(2 + states)[4:]
    return (np.arange(states) < 2)[None] / 2, np.eye(states)[None], emissions[None]


@pytest.mark.parametrize(("states", "sparse"), [(2, False), (20, False), (8, True)])
@pytest.mark.slow
def test_a_state_that_underflows_comes_back(states, sparse, dtype):
    language = lt.Language(lt.HMMTasks(*comeback(states, sparse)))
    tokens = np.array([0] * 500 + [1] * 600)
    exact = np.logaddexp(*(np.log(0.5) + np.log([[0.9, 0.1], [0.1, 0.9]]) @ [500, 600]))
    assert_close(language.log_prob(tokens), exact, dtype)
    assert np.exp(language.next_log_probs(tokens)[-1, 1]) == pytest.approx(0.9, rel=1e-6)


@pytest.mark.slow
@pytest.mark.parametrize(("states", "sparse"), [(2, False), (8, False), (8, True)])
def test_gradients_stay_finite_beside_an_unreachable_or_lost_state(states, sparse):
    initial, transitions, emissions = comeback(states, sparse)
    tokens = np.array([0] * 500 + [1] * 1000)

    @jax.jit
    @jax.grad
    def gradient(initial):
        return lt.Language(lt.HMMTasks(initial, transitions, emissions)).log_prob(tokens)

    assert_close(gradient(initial)[0, :2], [-1, 1])  # The second coin has all the posterior.
    assert_close(gradient(np.eye(states)[:1]), np.zeros((1, states)))


def test_many_states_in_both_forms():
    rng = np.random.default_rng(0)
    initial, transitions, emissions = laws(rng, 2, 20), laws(rng, 2, 20, 20), laws(rng, 2, 20, 3)
    edges = np.einsum("ksv,kst->kvst", emissions, transitions)
    tokens = ragged(rng, rng.integers(3, size=(6, 40)))
    expected = [oracles.forward_in_logs(initial, transitions, emissions, x) for x in tokens]
    for tasks in (lt.EdgeHMMTasks(initial, edges), lt.HMMTasks(initial, transitions, emissions)):
        assert_close(lt.Language(tasks).task_log_likelihoods(tokens), expected)


def test_denser_emissions_swapped_into_a_sparse_hmm_are_not_misread():
    tasks = lt.HMMTasks(*random_hmm("by_emitters", np.random.default_rng(0), 0))
    dense = eqx.tree_at(lambda t: t.log_emissions, tasks, jnp.full((5, 12, 8), -np.log(8)))
    assert_close(lt.Language(dense).log_prob([0, 1]), np.log(1 / 64))
    assert_close(lt.Language(dense).posterior([0, 1] * 20).probs, np.full(5, 0.2))


@everyday("num_tasks", [7, 16], 16)
@given(seed=st.integers(0, 2**32 - 1), alpha=st.sampled_from([1e-3, 0.05, 1.0]))
def test_chain_predictions_equal_a_log_space_loop(num_tasks, dtype, seed, alpha):
    rng = np.random.default_rng(seed)
    chains = rng.dirichlet(np.full(4, alpha), (num_tasks, 4))
    language = lt.Language(lt.NGramTasks(chains))
    tokens = np.array(language.sample(jax.random.key(seed), 6, 100).tokens)
    tokens[-2:, 50:] = tokens[:2, 50:]  # A change of task, so that forgotten ones come back.
    tokens = ragged(rng, tokens)

    expected = np.empty((6, 101, 4))
    for rows, x in zip(expected, tokens, strict=True):
        weights, next_laws = np.zeros(num_tasks), np.full((num_tasks, 4), -np.log(4))
        for t in range(101):
            with np.errstate(invalid="ignore"):
                rows[t] = logsumexp(weights[:, None] + next_laws, axis=0) - logsumexp(weights)
            if t < 100 and x[t] >= 0:
                weights, next_laws = weights + next_laws[:, x[t]], log(chains[:, x[t]])
    # A float32 table of logs is itself rounded, in proportion to the evidence in the sequence.
    scale = np.finfo(dtype).eps * 16 * np.max(-log(chains[chains > 0])) * 10
    np.testing.assert_allclose(language.next_log_probs(tokens, throw=False), expected, atol=scale)


@pytest.mark.usefixtures("float32")
def test_float32_keeps_the_difference_between_tasks_over_a_long_text():
    language = lt.Language(lt.NGramTasks([[0.9, 0.1], [0.1, 0.9]], order=0))
    path = language.posterior_trajectory([0, 1] * 20_000 + [0])
    assert_close(path.probs[-1], [0.9, 0.1], np.float32)


@pytest.mark.parametrize("method", ["log_prob", "next_log_probs"])
def test_the_log_space_route_reserves_no_matrix_for_each_sequence(method):
    rng = np.random.default_rng(0)
    language = lt.Language(
        lt.HMMTasks(laws(rng, 2, 256), laws(rng, 2, 256, 256), laws(rng, 2, 256, 4))
    )
    program = (
        jax.jit(getattr(lt.Language, method)).lower(language, jnp.zeros((512, 8), int)).compile()
    )
    assert program.memory_analysis().temp_size_in_bytes < 32 * (512 * 2 * 256 * 8)


def test_a_wide_posterior_holds_one_spare_number_for_each_text_and_task():
    language = lt.zoo.markov_pool(4096, 2).with_execution(memory_budget=2**20)
    call = jax.jit(lambda tokens: language.posterior(tokens, throw=False))
    program = call.lower(jnp.zeros((512, 8), int)).compile()
    assert program.memory_analysis().temp_size_in_bytes < 1.5 * (512 * 4096 * 8)


@pytest.mark.parametrize("columns", [5, 20], ids=["in_log_space", "guarded"])
@given(
    seed=st.integers(0, 2**32 - 1),
    spread=st.sampled_from([1, 50, 80, 600, 2000]),
    zeros=st.floats(0, 0.95),
)
def test_log_matmul_is_exact_at_any_range(dtype, columns, seed, spread, zeros):
    rng = np.random.default_rng(seed)
    x, table = (
        np.where(rng.random(shape) < zeros, -np.inf, -spread * rng.random(shape)).astype(dtype)
        for shape in [(3, 40), (3, 40, columns)]
    )
    expected = logsumexp(x[..., None].astype(float) + table, axis=1)
    assert_close(jax.jit(log_matmul)(x, table), expected, dtype)
    assert np.isfinite(_log_matmul_gradient(x, table)).all()


@jax.jit
@jax.grad
def _log_matmul_gradient(x, table):
    result = log_matmul(x, table)
    return jnp.sum(jnp.where(result > -jnp.inf, result, 0.0))
