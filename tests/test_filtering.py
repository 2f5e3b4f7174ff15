"""What the HMM kernels give at every position of long texts, against a filter in log space."""

import threading

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import lmtheory as lt
from lmtheory._execution import cores
from lmtheory._numerics.fast_log import fast_log

from . import oracles
from .families import assert_close, everyday, same
from .test_kernels import KERNELS, comeback, ragged, random_hmm

FORMS = [*KERNELS, "edges", *(f"delimited {name}" for name in [*KERNELS, "edges"])]
add = np.logaddexp.reduce


def case(form, tables):
    """A language, and the function that gives all its rows for a text."""
    initial, transitions, emissions = tables
    edges = np.einsum("ksv,kst->kvst", *(x.astype(np.longdouble) for x in (emissions, transitions)))
    if state_emits := "edges" not in form:
        tasks = lt.HMMTasks(*tables)
    else:
        edges = np.where(edges > 1e-300, edges, 0).astype(float)
        tasks = lt.EdgeHMMTasks(initial, edges)
    rate = 0.05 if "delimited" in form else None

    def rows(text):
        joint, masses = oracles.filter_in_logs(initial, edges, text, state_emits, rate)
        evidence = add(add(joint, axis=2), axis=1)
        with np.errstate(invalid="ignore"):
            joint, masses = joint - evidence[:, None, None], masses - evidence[:, None]
            return [x.astype(float) for x in (masses, add(joint, axis=2), evidence, np.exp(joint))]

    return lt.Language(lt.Delimited(tasks, rate=rate) if rate else tasks), rows


def check(language, rows, tokens, dtype=np.float64):
    laws, log_posterior, log_evidence, beliefs = map(np.array, zip(*map(rows, tokens), strict=True))
    # A log of a posterior is a difference of sums, and so is rounded in proportion to those.
    size = 1 + np.abs(log_evidence[np.isfinite(log_evidence)]).max()
    rounding = 16 * np.finfo(dtype).eps

    def close(ours, theirs):
        np.testing.assert_allclose(ours, theirs, rtol=rounding, atol=rounding * size)

    path = language.posterior_trajectory(tokens, throw=False)
    close(path.log_probs, log_posterior)
    close(path.log_evidence, log_evidence)
    close(language.next_log_probs(tokens, throw=False), laws)
    close(language.beliefs(tokens, throw=False), beliefs)
    stream = language.condition(tokens[:, :40], throw=False).extend(tokens[:, 40:], throw=False)
    close(stream.posterior.log_probs, log_posterior[:, -1])
    close(stream.log_probs, laws[:, -1])


@everyday("form", FORMS, "by_words", "by_emitters")
@settings(max_examples=8)
@given(seed=st.integers(0, 2**32 - 1), spread=st.sampled_from([0, 8, 60, 250]))
def test_rows_equal_a_filter_in_log_space(form, seed, spread):
    rng = np.random.default_rng(seed)
    kernel = form.split()[-1].replace("edges", "by_words")
    language, rows = case(form, random_hmm(kernel, rng, spread))
    tokens = np.array(language.sample(jax.random.key(seed), 8, 150).tokens)
    tokens[-2:, 75:] = tokens[2:4, 75:]  # A change of task, so that forgotten ones come back.
    tokens[-3] = rng.integers(language.vocab_size, size=150)
    check(language, rows, ragged(rng, tokens))


@pytest.mark.usefixtures("float32")
@everyday("kernel", KERNELS)
def test_rows_in_float32(kernel):
    rng = np.random.default_rng(0)
    for spread in (0, 4, 30):
        language, rows = case(kernel, random_hmm(kernel, rng, spread))
        tokens = np.array(language.sample(jax.random.key(spread), 8, 150).tokens)
        check(language, rows, ragged(rng, tokens), np.float32)


@pytest.mark.slow
@pytest.mark.parametrize(("states", "sparse"), [(2, False), (8, False), (8, True)])
def test_a_token_that_only_a_forgotten_task_allows_keeps_its_mass(states, sparse):
    initial, transitions, emissions = (np.repeat(x, 2, axis=0) for x in comeback(states, sparse))
    emissions = np.pad(emissions, ((0, 0), (0, 0), (0, 1)))
    emissions[1, :2] = 0
    emissions[1, :2, [0, -1]] = [[1e-3], [1 - 1e-3]]
    language, rows = case("states", (initial, transitions, emissions))
    tokens = np.array([[0] * 400 + [language.vocab_size - 1] + [0] * 20])
    assert rows(tokens[0])[0][400, -1] < -2000
    check(language, rows, tokens)


@everyday("kernel", KERNELS)
@pytest.mark.parametrize("method", ["next_log_probs", "beliefs"])
def test_gradients_of_rows_equal_finite_differences(kernel, method):
    rng = np.random.default_rng(1)
    initial, transitions, emissions = random_hmm(kernel, rng, 1)
    language, rows = case(kernel, (initial, transitions, emissions))
    tokens = np.array(language.sample(jax.random.key(0), 4, 40).tokens)
    which = {"next_log_probs": 0, "beliefs": 3}[method]
    counted = np.isfinite([rows(x)[which] for x in tokens])
    weights, direction = rng.normal(size=counted.shape), rng.normal(size=transitions.shape)

    def moved(step, numpy):
        table = transitions * numpy.exp(step * direction)
        return initial, table / table.sum(axis=-1, keepdims=True), emissions

    def ours(step):
        found = getattr(lt.Language(lt.HMMTasks(*moved(step, jnp))), method)(tokens)
        return jnp.sum(jnp.where(counted, found, 0.0) * weights)

    def theirs(step):
        found = [case(kernel, moved(step, np))[1](x)[which] for x in tokens]
        return np.sum(np.where(counted, found, 0.0) * weights)

    expected = (theirs(1e-5) - theirs(-1e-5)) / 2e-5
    assert jax.jit(jax.grad(ours))(0.0) == pytest.approx(expected, rel=1e-7)


def test_the_slow_route_is_compiled_only_once_a_text_needs_it(compilations):
    tables = comeback(5)
    language, easy = lt.Language(lt.HMMTasks(*tables)), np.array([0, 1] * 550)
    hard = np.sort(easy)
    expected = [oracles.forward_in_logs(*tables, x) for x in (easy, hard)]
    assert_close(language.task_log_likelihoods(easy), expected[0])
    compilations.clear()
    for _ in range(2):
        same([language.task_log_likelihoods(x) for x in (easy, hard)], expected)
    assert len(compilations) == 1


def test_texts_shared_among_cores_give_the_same_rows(monkeypatch, dtype):
    rng = np.random.default_rng(0)
    language = lt.Language(lt.HMMTasks(*random_hmm("by_words", rng, 1)))
    tokens = ragged(rng, np.array(language.sample(jax.random.key(0), 32, 40).tokens))
    alone, asked, in_parts = language.next_log_probs(tokens), [], cores.in_parts
    monkeypatch.setattr(cores, "cores", lambda: 2)
    monkeypatch.setattr(cores, "_PIECE", 1)
    monkeypatch.setattr(cores, "_LEAST_EFFORT", 1)

    def counted(function, *rest):
        return in_parts(lambda rows: asked.append(len(rows[0])) or function(rows), *rest)

    monkeypatch.setattr(cores, "in_parts", counted)
    shared = language.next_log_probs(tokens)
    assert asked == [8] * 4
    assert shared.dtype == dtype
    assert_close(shared, alone, dtype)


def test_parts_run_at_once_and_in_the_callers_precision(dtype):
    meeting = threading.Barrier(3, timeout=60)

    def halve(rows):
        meeting.wait()
        return {"half": jnp.asarray(np.asarray(rows) / 2)}

    found = cores.in_parts(halve, np.arange(6), 3, 0)["half"]
    assert found.dtype == dtype
    assert_close(found, np.arange(6) / 2)


def test_the_vectorised_log_is_within_two_rounding_errors():
    rng = np.random.default_rng(0)
    x = np.r_[10 ** rng.uniform(-307, 308, 4000), 1 + rng.normal(size=4000) * 1e-9, 0.5**0.5, 1]
    x = np.r_[x, rng.uniform(0.5, 2, 4000)]
    exact = np.log(x.astype(np.longdouble))
    assert np.all(np.abs(np.asarray(jax.jit(fast_log)(x)) - exact) <= 2 * 2.0**-52 * np.abs(exact))
    assert_close(jax.jit(fast_log)(np.r_[x, 0, np.nan])[-2:], [-np.inf, np.nan])
    assert_close(jax.jit(jax.grad(lambda x: fast_log(x).sum()))(x[4000:]), 1 / x[4000:])
