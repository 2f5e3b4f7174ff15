"""float64 with the range of float32, as on a TPU, simulated by flushing what is below 1e-38."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

import lmtheory as lt

from . import oracles
from .families import assert_close, everyday, laws

TINY = float(np.finfo(np.float32).tiny)


@pytest.fixture(autouse=True, scope="module")
def _as_on_a_tpu():
    def flushing(bind):
        def flushed(*args, **options):
            x = bind(*args, **options)
            return jnp.where(jnp.abs(x) < TINY, 0.0, x) if x.dtype == np.float64 else x

        return flushed

    jax.clear_caches()
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(jax, "default_backend", lambda: "tpu")
        for primitive in lax.exp_p, lax.mul_p, lax.div_p, lax.dot_general_p:
            patch.setattr(primitive, "bind", flushing(primitive.bind))
        assert jnp.exp(np.array([-80.0, -90.0])).astype(bool).tolist() == [True, False]
        yield


@everyday("states", [2, 7], 2)
def test_no_finite_likelihood_is_lost(states):
    rng = np.random.default_rng(0)
    emissions = uneven_laws(rng, 4, states, 4)
    tables = laws(rng, 4, states, zeros=0), np.tile(np.eye(states), (4, 1, 1)), emissions
    texts = rng.integers(4, size=(8, 32))
    found = lt.Language(lt.HMMTasks(*tables)).task_log_likelihoods(texts)
    assert_close(found, [oracles.forward_in_logs(*tables, x) for x in texts])


def uneven_laws(rng, *shape):
    weights = 10.0 ** rng.uniform(-8, 0, shape)
    return weights / weights.sum(axis=-1, keepdims=True)


ROWS = np.array([[1 - 1e-9, 1e-9], [1e-9, 1 - 1e-9]])
ONE_OF_TWO = {
    "ngram": lambda: lt.NGramTasks(ROWS, order=0),
    "hmm": lambda: lt.HMMTasks([[0.5, 0.5]], np.eye(2)[None], ROWS[None]),
    "switching": lambda: lt.SwitchingTasks(lt.NGramTasks(ROWS, order=0), 0),
    "change-point": lambda: lt.ChangePointTasks(lt.NGramTasks(ROWS, order=0), [0] * 31),
}


@everyday("name", ONE_OF_TWO, "ngram")
def test_a_task_that_falls_out_of_range_comes_back(name):
    text = np.repeat([0, 1], [7, 9])
    log_joint = np.pad(np.cumsum(np.log(ROWS.T[text]), axis=0), ((1, 0), (0, 0)))
    expected = np.logaddexp.reduce(log_joint[..., None] + np.log(ROWS), axis=1)
    expected -= np.logaddexp.reduce(log_joint, axis=1, keepdims=True)
    assert_close(lt.Language(ONE_OF_TWO[name]()).next_log_probs(text), expected)
