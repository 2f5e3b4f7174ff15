"""Tables that are given as logs."""

import chex
import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest

import lmtheory as lt

from .families import assert_close, coins, draw, log, same

BUILT_IN = ["unigram", "trigram", "table", "small-hmm", "sparse-hmm", "edge-hmm"]


@pytest.mark.parametrize("name", BUILT_IN)
def test_logs_give_the_family_that_probabilities_give(name):
    case, _ = draw(name)
    logs = [lt.Logs(log(table)) for table in case.tables]
    chex.assert_trees_all_equal_structs(case.build(*logs), case.tasks())
    for tasks in case.build(*logs), eqx.filter_jit(case.build)(*logs):
        same(jax.tree.leaves(tasks), jax.tree.leaves(case.tasks()))


def test_what_no_float_could_hold_survives_and_is_saved(tmp_path, dtype):
    rare = lt.Logs([[[0.0, -5000.0], [-3000.0, 0.0]]])
    chain = lt.NGramTasks(rare, lt.Logs([[-2000.0, 0.0]]))
    hmm = lt.HMMTasks(lt.Logs([[-2000.0, 0.0]]), rare, np.eye(2)[None])
    for tasks in chain, hmm:
        lt.save(lt.Language(tasks), tmp_path / "rare")
        assert_close(lt.load(tmp_path / "rare").log_prob([0, 1, 0]), -10_000, dtype)


def test_a_prior_in_logs_is_read_by_name():
    for prior in {"b": 0.0}, pd.Series({"b": 0.0, "a": -np.inf}):
        assert coins(prior=lt.Logs(prior), task_names=["a", "b"]).prior.tolist() == [0, 1]
    posterior = coins().with_prior(lt.Logs([-1000.0, 0.0])).posterior([0])
    assert_close(posterior.log_ambiguity, -1000 + np.log(9))
    assert_close(lt.paths.Product(lt.Logs([[-900.0, 0.0]] * 2)).log_prob([0, 0]), -1800)


def test_the_gradient_through_log_softmax():
    def log_prob(logits):
        tasks = lt.NGramTasks(lt.Logs(jax.nn.log_softmax(logits)), order=0)
        return lt.Language(tasks).log_prob([0, 0, 1])

    assert_close(jax.grad(log_prob)(jnp.array([[0.0, -800.0]])), [[-1, 1]])


@pytest.mark.parametrize(
    ("row", "message"),
    [([0.5, 0.5], r"exp\(transitions\)\[0\] sums to 3\.29"), ([np.nan, 0], "holds nan")],
)
def test_logs_are_checked(row, message):
    with pytest.raises(ValueError, match=message):
        lt.NGramTasks(lt.Logs([row]))


def test_logs_are_refused_where_they_are_not_read():
    with pytest.raises(TypeError, match="not a Logs"):
        lt.markov.Source(lt.Logs(log(np.eye(2))))
