"""One suite for every family of tasks, against enumeration."""

import chex
import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy import stats

import lmtheory as lt

from . import oracles
from .families import FAMILIES, TASKS, Forwarded, Rewritten, assert_close, draw, everyday, log, same

LENGTH = 5
every_family = pytest.mark.parametrize("name", FAMILIES)
seeds = st.integers(0, 2**32 - 1)


def make(name, seed=0, zeros=0.25, wrapper=lambda tasks: tasks):
    case, prior = draw(name, seed, zeros)
    return lt.Language(wrapper(case.tasks()), prior), case.law(), prior


def some_sequences(law, prior, size, seed=0):
    """Eight sequences of different lengths: six that are possible, and two uniform ones."""
    rng = np.random.default_rng(seed)
    tokens = np.full((8, LENGTH), lt.PAD)
    for row, length in zip(tokens, [5, 5, 4, 3, 1, 0], strict=False):
        for t in range(length):
            probs = oracles.prediction(law, prior, row)
            if probs.any():
                row[t] = rng.choice(size, p=probs)
    tokens[6:] = rng.integers(size, size=(2, LENGTH))
    return tokens


def by_prefix(function, tokens):
    return np.array([[function(row[:t]) for t in range(len(row) + 1)] for row in tokens])


def check_against_oracle(name, seed, dtype, **options):
    language, law, prior = make(name, seed, **options)
    tokens = some_sequences(law, prior, language.vocab_size, seed)
    joint = by_prefix(lambda x: oracles.joint(law, prior, x), tokens)
    evidence = joint.sum(axis=-1)
    probs = joint / np.where(evidence > 0, evidence, np.nan)[..., None]

    assert_close(language.task_log_likelihoods(tokens), log(joint[:, -1] / prior), dtype)
    path = language.posterior_trajectory(tokens, throw=False)
    assert path.probs.dtype == dtype
    assert_close(path.probs, probs, dtype)
    assert_close(path.log_evidence, log(evidence), dtype)
    assert_close(path.ambiguity, np.sort(probs)[..., :-1].sum(axis=-1), dtype)
    assert_close(path.entropy, stats.entropy(probs, axis=-1), dtype)
    np.testing.assert_array_equal(path.possible, evidence > 0)
    np.testing.assert_array_equal(path.dominant, np.where(evidence > 0, joint.argmax(-1), -1))
    rows = language.next_log_probs(tokens, throw=False)
    assert rows.dtype == dtype
    assert_close(rows, log(by_prefix(lambda x: oracles.prediction(law, prior, x), tokens)), dtype)


@every_family
@settings(max_examples=10)
@given(seed=seeds)
def test_inference_equals_enumeration(name, seed):
    check_against_oracle(name, seed, np.float64)


@pytest.mark.parametrize("wrapper", [Forwarded, Rewritten])
@everyday("name", FAMILIES, "rate")
def test_wrapped_inference_equals_enumeration(name, wrapper):
    check_against_oracle(name, 3, np.float64, wrapper=wrapper)


@pytest.mark.usefixtures("float32")
@everyday("name", FAMILIES, "trigram", "dense-hmm")
def test_inference_in_float32(name):
    check_against_oracle(name, 1, np.float32)


@every_family
def test_likelihood_of_every_sequence(name):
    language, law, _ = make(name)
    tokens = np.array(oracles.all_sequences(language.vocab_size, 4))
    expected = [[oracles.likelihood(law, task, x) for task in range(TASKS)] for x in tokens]
    assert_close(language.task_log_likelihoods(tokens), log(expected))
    assert_close(np.sum(expected, axis=0), np.ones(TASKS))


@everyday("name", FAMILIES, "own", "every")
def test_streams_and_responses(name):
    language, law, prior = make(name)
    tokens = some_sequences(law, prior, language.vocab_size)
    rows = language.next_log_probs(tokens, throw=False)
    stream = language.condition(tokens[:, :2], throw=False)
    for t in range(2, LENGTH):
        assert_close(stream.log_probs, rows[:, t])
        stream = stream.advance(tokens[:, t], throw=False)
    assert_close(
        stream.posterior.probs, language.posterior_trajectory(tokens, throw=False).probs[:, -1]
    )
    assert_close(language.condition(tokens, throw=False).log_probs, rows[:, -1])

    listed = language.condition(tokens[:, :2], throw=False).all_response_log_probs(2)
    for x, log_probs in zip(tokens[:4, :2], listed, strict=False):
        for y in oracles.all_sequences(language.vocab_size, 2):
            ratio = oracles.joint(law, prior, (*x, *y)).sum() / oracles.joint(law, prior, x).sum()
            assert_close(log_probs[y], log(ratio))


@everyday("name", FAMILIES, "trigram", "small-hmm")
def test_samples_follow_the_law(name):
    language, law, prior = make(name)
    num, size = 40_000, language.vocab_size
    sample = language.sample(jax.random.key(0), num, 4)
    cells = np.ravel_multi_index((*np.asarray(sample.tokens).T, sample.tasks), (*[size] * 4, TASKS))
    expected = num * np.ravel(
        [oracles.joint(law, prior, x) for x in oracles.all_sequences(size, 4)]
    )
    counts = np.bincount(cells, minlength=len(expected))
    assert not counts[expected == 0].any()
    rare = expected < 5  # Pooled with the first common cell, as the test needs.
    pooled = [np.bincount(np.where(rare, 0, np.cumsum(~rare) - 1), x) for x in (counts, expected)]
    assert stats.chisquare(*pooled).pvalue > 1e-4


@everyday("name", FAMILIES)
def test_jit_and_vmap_with_traced_tokens(name):
    language, law, prior = make(name)
    tokens = some_sequences(law, prior, language.vocab_size).reshape(2, 4, LENGTH)

    def everything(language, tokens):
        return language.posterior(tokens, throw=False), language.next_log_probs(tokens, throw=False)

    traced = jax.jit(jax.vmap(everything, (None, 0)))(language, tokens)
    chex.assert_shape(traced[1], (2, 4, LENGTH + 1, language.vocab_size))
    same(traced, everything(language, tokens))


@everyday("name", FAMILIES)
def test_gradients_equal_finite_differences_of_the_oracle(name):
    case, prior = draw(name)
    tokens = some_sequences(case.law(), prior, case.tasks().vocab_size)[:4, :3]

    def objective(prior, *tables):
        language = lt.Language(case.build(*tables), prior)
        rows = language.next_log_probs(tokens)[np.arange(4), 2, tokens[:, 2]]
        return language.log_prob(tokens).sum() + 2 * rows.sum()

    def oracle(prior, *tables):
        law = case.oracle(*tables)
        whole, head = ([oracles.joint(law, prior, x[:n]).sum() for x in tokens] for n in (3, 2))
        return 3 * np.log(whole).sum() - 2 * np.log(head).sum()

    rng = np.random.default_rng(0)
    here = (prior, *case.tables)
    gradients = jax.jit(jax.grad(lambda here: objective(*here)))(here)
    chex.assert_tree_all_finite(gradients)

    def direction(table):  # It keeps each zero, and each row's sum.
        step = table * rng.normal(size=table.shape)
        if table.ndim == 1 and table is not prior:
            return 0 * step
        return step - table * step.sum(-1, keepdims=True) / np.maximum(
            table.sum(-1, keepdims=True), 1e-300
        )

    steps = [direction(table) for table in here]
    ahead, behind = (
        oracle(*(x + h * d for x, d in zip(here, steps, strict=True))) for h in (1e-6, -1e-6)
    )
    slope = sum(np.vdot(g, d) for g, d in zip(gradients, steps, strict=True))
    assert slope == pytest.approx((ahead - behind) / 2e-6, rel=1e-6, abs=1e-7)


@every_family
def test_a_ruled_out_task_keeps_a_valid_state(name):
    tasks = make(name, zeros=0.6)[0].tasks

    @eqx.filter_jit
    def totals(tasks, tokens):
        def step(state, token):
            return tasks.advance(state, token), jnp.exp(tasks.next_log_probs(state)).sum(axis=1)

        return jax.vmap(lambda x: jax.lax.scan(step, tasks.initial_state(), x)[1])(tokens)

    result = totals(tasks, np.array(oracles.all_sequences(tasks.vocab_size, 4)))
    assert_close(result, np.ones(result.shape))
    if tasks.subfamily(np.arange(1)) is not None:
        chex.assert_tree_shape_prefix(tasks.initial_state(), (TASKS,))
