"""Random members of every family, each beside its oracle."""

from typing import Any, NamedTuple

import chex
import jax
import jax.numpy as jnp
import numpy as np
import pytest

import lmtheory as lt

from . import oracles

TASKS, VOCAB = 3, 3


class Urn(lt.AbstractTasks):
    """A user's own family: each token drawn adds a ball of its colour to the urn."""

    balls: jax.Array

    @property
    def num_tasks(self):
        return self.balls.shape[0]

    @property
    def vocab_size(self):
        return self.balls.shape[1]

    def initial_state(self):
        return self.balls

    def next_log_probs(self, state):
        return jnp.log(state / state.sum(axis=1, keepdims=True))

    def advance(self, state, token):
        return state.at[:, token].add(1)


class ScalableUrn(Urn):
    """The same with every optional hook."""

    def subfamily(self, indices):
        return jax.tree.map(lambda table: table[indices], self)

    def sampler_start(self, key, task):
        return self.balls[task]

    def sampler_step(self, key, task, carry):
        token = jax.random.categorical(key, jnp.log(carry).astype("float32")).astype("int32")
        return token, carry.at[token].add(1)


class Forwarded(lt.AbstractWrappedTasks):
    pass


class Rewritten(lt.AbstractWrappedTasks):
    """The same law, which the library cannot know."""

    def next_log_probs(self, state):
        return self.tasks.next_log_probs(state)


class Case(NamedTuple):
    build: Any
    """From `tables`, which may be traced, to the family."""
    tables: tuple
    oracle: Any
    """From `tables` to the oracle."""

    def tasks(self):
        return self.build(*self.tables)

    def law(self):
        return self.oracle(*self.tables)


def laws(rng, *shape, zeros=0.25):
    """Random rows in which some entries are exactly zero."""
    weights = rng.uniform(0.1, 1, shape) * (rng.random(shape) >= zeros)
    weights += (weights.sum(axis=-1, keepdims=True) == 0) * np.eye(1, shape[-1])[0]
    return weights / weights.sum(axis=-1, keepdims=True)


def ngram(rng, order, zeros):
    shape = (TASKS, *[VOCAB] * order)
    initial = laws(rng, TASKS, VOCAB**order, zeros=zeros).reshape(shape)
    tables = laws(rng, *shape, VOCAB, zeros=zeros), initial
    return Case(lambda p, first: lt.NGramTasks(p, first, order=order), tables, oracles.ngram)


def hmm(rng, states, zeros, one_token_each=False):
    emissions = laws(rng, TASKS, states, VOCAB, zeros=zeros)
    if one_token_each:
        emissions = np.array([rng.permutation(np.eye(VOCAB).repeat(3, 0)) for _ in range(TASKS)])
    moves = laws(rng, TASKS, states, states, zeros=0.7 if states > 4 else zeros)
    return Case(lt.HMMTasks, (laws(rng, TASKS, states, zeros=zeros), moves, emissions), oracles.hmm)


def edge_hmm(rng, zeros):
    edges = laws(rng, TASKS, 2, VOCAB * 2, zeros=zeros).reshape(TASKS, 2, VOCAB, 2).swapaxes(1, 2)
    return Case(lt.EdgeHMMTasks, (laws(rng, TASKS, 2, zeros=zeros), edges), oracles.edge_hmm)


def table(rng, zeros):
    tables = tuple(laws(rng, TASKS, *[VOCAB] * (n + 1), zeros=zeros) for n in range(4))
    return Case(lambda *tables: lt.TableTasks(tables), tables, lambda *ts: oracles.table(ts))


def urn(rng, zeros, family=Urn):
    balls = rng.uniform(0.5, 3, (TASKS, VOCAB))
    return Case(lambda balls: family(jnp.asarray(balls)), (balls,), oracles.urn)


def delimited(inner, **options):
    return Case(
        lambda *tables: lt.Delimited(inner.build(*tables), **options),
        inner.tables,
        lambda *tables: oracles.delimited(inner.oracle(*tables), VOCAB, **options),
    )


FAMILIES = {
    "unigram": lambda rng, zeros: ngram(rng, 0, zeros),
    "trigram": lambda rng, zeros: ngram(rng, 2, zeros),
    "table": table,
    "small-hmm": lambda rng, zeros: hmm(rng, 2, zeros),
    "dense-hmm": lambda rng, zeros: hmm(rng, 7, zeros),
    "sparse-hmm": lambda rng, zeros: hmm(rng, 9, zeros, one_token_each=True),
    "edge-hmm": edge_hmm,
    "own": urn,
    "own-hooks": lambda rng, zeros: urn(rng, zeros, ScalableUrn),
    "every": lambda rng, zeros: delimited(ngram(rng, 1, zeros), every=2),
    "every-token": lambda rng, zeros: delimited(hmm(rng, 2, zeros), every=2, token=1),
    "every-carry": lambda rng, zeros: delimited(hmm(rng, 2, zeros), every=1, carry=0.3),
    "rate": lambda rng, zeros: delimited(edge_hmm(rng, zeros), rate=0.3),
    "rate-carry": lambda rng, zeros: delimited(ngram(rng, 2, zeros), rate=0.2, carry=0.6),
    "rate-kinds": lambda rng, zeros: delimited(hmm(rng, 2, zeros), rate=0.4, kinds=[0.3, 0.7]),
}


def draw(name, seed=0, zeros=0.25):
    """A case and a prior."""
    rng = np.random.default_rng(seed)
    return FAMILIES[name](rng, zeros), laws(rng, TASKS, zeros=0)


def coins(**options):
    return lt.Language(lt.NGramTasks([[0.9, 0.1], [0.1, 0.9]], order=0), **options)


def assert_close(actual, expected, dtype=np.float64):
    """Equal to rounding, with NaN and -inf in the same places."""
    tolerance = 1e-12 if dtype is np.float64 else 1e-5
    chex.assert_shape(np.asarray(actual), np.shape(expected))
    np.testing.assert_allclose(actual, expected, rtol=tolerance, atol=tolerance)


def same(ours, theirs, dtype=np.float64):
    """The same for two pytrees."""
    tolerance = 1e-12 if dtype is np.float64 else 1e-5
    ours, theirs = jax.tree.map(np.asarray, (ours, theirs))
    chex.assert_trees_all_equal_shapes(ours, theirs)
    chex.assert_trees_all_close(ours, theirs, rtol=tolerance, atol=tolerance)


def log(probs):
    with np.errstate(divide="ignore"):
        return np.log(probs)


def everyday(argument, values, *quick):
    """Parametrise a test. Most of its time is compilation, so all but `quick` are left to CI."""
    slow = pytest.mark.slow
    cases = [pytest.param(value, marks=() if value in quick else slow) for value in values]
    return pytest.mark.parametrize(argument, cases)
