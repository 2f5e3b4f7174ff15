"""Random members of every family, each beside its oracle."""

from typing import Any, NamedTuple

import chex
import jax
import jax.numpy as jnp
import numpy as np
import pytest

import lmtheory as lt
from lmtheory._tasks.automata import AutomatonTasks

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


def dirichlet(rng, orders=(0, 1, 2), **options):
    return Case(
        lambda alphas: lt.DirichletTasks(VOCAB, orders, alphas, **options),
        (rng.uniform(0.2, 2, len(orders)),),
        lambda alphas: oracles.dirichlet(orders, alphas, VOCAB),
    )


def context_tree(rng, zeros):
    return Case(
        lambda a, s: lt.ContextTreeTasks(VOCAB, 2, max_length=12, alpha=a, split=s),
        (rng.uniform(0.2, 2, TASKS), rng.uniform(0.2, 0.8, TASKS)),
        lambda *tables: oracles.context_tree(VOCAB, 2, *tables),
    )


def union(rng, zeros):
    (*one,), other = hmm(rng, 2, zeros).tables, dirichlet(rng, (1,), max_length=12)
    return Case(
        lambda *x: lt.UnionTasks(lt.HMMTasks(*x[:3]), other.build(x[3])),
        (*(table[:2] for table in one), *other.tables),
        lambda *x: oracles.union((oracles.hmm(*x[:3]), 2), (other.oracle(x[3]), 1)),
    )


def changing(family, oracle, inner, chances, prior):
    return Case(
        lambda prior, *tables: family(inner.build(*tables), chances, prior),
        (prior, *inner.tables),
        lambda prior, *tables: oracle(inner.oracle(*tables), chances, prior),
    )


def switching(rng, inner):
    prior = laws(rng, TASKS, zeros=0)
    return changing(lt.SwitchingTasks, oracles.switching, inner, [0.0, 0.3, 1.0], prior)


def change_points(rng, inner):
    hazards = rng.choice([0.0, 0.2, 0.5, 0.7, 1.0], (TASKS, 11), p=[0.1, 0.3, 0.3, 0.2, 0.1])
    prior = laws(rng, TASKS, zeros=0)
    return changing(lt.ChangePointTasks, oracles.change_points, inner, hazards, prior)


def tempered(rng, zeros):
    settings = [(1.0, 0.0), (0.5, 0.3), (2.0, 1.0)]

    def build(tasks, settings, prior):
        return lt.TemperedTasks(tasks, *map(list, zip(*settings, strict=True)), prior)

    inner, prior = hmm(rng, 2, zeros), laws(rng, TASKS, zeros=0)
    return changing(build, oracles.tempered, inner, settings, prior)


RULES = {
    "S": [[0, "A"], ["S", "A"], ["A", 1, "S", 0], ["B"]],
    "A": [[], ["B"], [0]],
    "B": [[1], ["A", "B", 1], ["S"], []],
}
"""With left recursion, a unary cycle, empty rules and a long body."""


def grammar(rng, zeros):
    probs = np.zeros((TASKS, len(RULES), 4))
    for i, bodies in enumerate(RULES.values()):
        probs[:, i, : len(bodies)] = 0.4 * laws(rng, TASKS, len(bodies), zeros=zeros)
    probs[..., 0] += 0.6  # So that every derivation ends.
    return Case(
        lambda probs: lt.GrammarTasks(RULES, probs, vocab_size=VOCAB, max_length=12),
        (probs,),
        lambda probs: oracles.grammar(RULES, probs, VOCAB),
    )


def signed(rng, zeros):
    """An HMM in another basis, where its zeros come only from terms that cancel."""
    basis = np.array([[[0.9, -0.7], [0.3, 1.1]]])
    back = np.linalg.inv(basis)

    def build(initial, edges):
        final = back.sum(axis=2).repeat(TASKS, axis=0)
        return lt.SignedTasks(initial @ basis[0], back[None] @ edges @ basis[None], final)

    return edge_hmm(rng, zeros)._replace(build=build)


def binary_edges(rng, tasks, zeros):
    edges = laws(rng, tasks, 2, 4, zeros=zeros).reshape(tasks, 2, 2, 2).swapaxes(1, 2)
    return laws(rng, tasks, 2, zeros=zeros), edges


def product(rng, zeros):
    return Case(
        lambda p, *x: lt.ProductTasks(lt.NGramTasks(p, order=0), lt.EdgeHMMTasks(*x)),
        (laws(rng, 1, 2, zeros=0), *binary_edges(rng, TASKS, zeros)),
        lambda p, *x: oracles.product((lambda *_: p[0], 1, 2), (oracles.edge_hmm(*x), TASKS, 2)),
    )


def chain(rng, zeros):
    def build(*x):
        return lt.ProductTasks(lt.EdgeHMMTasks(*x[:2]), lt.EdgeHMMTasks(*x[2:]), chained=True)

    return Case(
        build, (*binary_edges(rng, TASKS, zeros), *binary_edges(rng, 2, zeros)), oracles.chain
    )


def recall(rng, zeros):
    sizes = (2, 2), (1, 3), (3, 1)
    return Case(
        lambda: lt.UnionTasks(*(lt.zoo.recall(*x).tasks for x in sizes)),
        (),
        lambda: oracles.union(*((oracles.recall(*x), 1) for x in sizes)),
    )


def automata(rng, zeros):
    moves = np.where(
        laws(rng, TASKS, 3, 2, zeros=zeros) > 0, rng.integers(3, size=(TASKS, 3, 2)), -1
    )
    sizes = (1, 3), (1, 2)
    return Case(lambda: AutomatonTasks(moves, *sizes), (), lambda: oracles.automata(moves, *sizes))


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
    "dirichlet": lambda rng, zeros: dirichlet(rng),
    "context-tree": context_tree,
    "union": union,
    "switching": lambda rng, zeros: switching(rng, ngram(rng, 1, zeros)),
    "change-point": lambda rng, zeros: change_points(rng, ngram(rng, 1, zeros)),
    "grammar": grammar,
    "signed": signed,
    "product": product,
    "chain": chain,
    "recall": recall,
    "automata": automata,
    "tempered": tempered,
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


def exhaustive(*values):
    """A slow case that repeats the kind of check that another makes, and that CI leaves out."""
    return pytest.param(*values, marks=pytest.mark.exhaustive)


def everyday(argument, values, *quick):
    """Parametrise a test. Most of its time is compilation, so all but `quick` are slow."""
    slow = pytest.mark.slow, pytest.mark.matrix
    cases = [pytest.param(value, marks=() if value in quick else slow) for value in values]
    return pytest.mark.parametrize(argument, cases)
