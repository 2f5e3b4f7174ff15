"""A prior is a law whatever its array holds."""

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import lmtheory as lt

from .families import assert_close

KEY, TOKENS = jax.random.key(0), np.array([[0, 0, 0], [0, 0, 1]])
COINS = lt.NGramTasks([[0.9, 0.1], [0.4, 0.6], [0.5, 0.5]])
SOUND = lt.Language(COINS, [0.25, 0.75, 0])


def with_logs(logs):
    return eqx.tree_at(lambda language: language.log_prior, SOUND, logs)


@pytest.mark.parametrize(
    "read",
    [
        lambda x: x.prior,
        lambda x: x.log_prob(TOKENS),
        lambda x: x.posterior(TOKENS).log_evidence,
        lambda x: x.condition(TOKENS).posterior.log_evidence,
        lambda x: x.sample(KEY, 64, 1).tasks,
        jax.jit(lambda x: x.log_prob(TOKENS)),
    ],
)
def test_weights_are_read_as_the_law_that_they_give(read):
    assert_close(read(with_logs(SOUND.log_prior + 3)), read(SOUND))


def test_a_trained_prior_is_the_best_law_and_can_be_saved(tmp_path):
    @jax.jit
    def step(logs, state):
        slope = jax.grad(lambda x: -with_logs(x).log_prob(np.array([[0], [0], [1]])).mean())(logs)
        with jax.numpy_dtype_promotion("standard"):  # Adam raises a float to an integer's power.
            updates, state = optimizer.update(slope, state)
        return optax.apply_updates(logs, updates), state

    optimizer, logs = optax.adam(0.1), SOUND.log_prior
    state = optimizer.init(logs)
    for _ in range(200):
        logs, state = step(logs, state)
    share = (2 / 3 - 0.4) / (0.9 - 0.4)  # At which two tokens in three are 0.
    np.testing.assert_allclose(with_logs(logs).prior, [share, 1 - share, 0], atol=1e-4)
    lt.save(with_logs(logs + 1), tmp_path / "trained.safetensors")
    assert_close(
        jnp.exp(lt.load(tmp_path / "trained.safetensors").log_prior), with_logs(logs).prior
    )


def test_a_traced_hypothesis_is_a_law_too():
    source = lt.markov.Source([[0.9, 0.1], [0.3, 0.7]])
    traced = jax.jit(lambda table: lt.markov.risk(source, table))(2 * source.transitions)
    assert_close(traced, lt.markov.risk(source, source.transitions))
