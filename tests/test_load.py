"""What a call costs, counted in programs, planned bytes and tokens read, and never in time."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import lmtheory as lt
from lmtheory._reader import operations
from lmtheory._solvers.hmm.forward import Space

from . import oracles
from .families import assert_close, coins, everyday, laws

KEY = jax.random.key(0)
CALLS = {
    "log_prob": lambda language, texts: language.log_prob(texts),
    "posterior": lambda language, texts: language.posterior(texts).probs,
    "next_log_probs": lambda language, texts: language.next_log_probs(texts),
    "stream": lambda language, texts: language.condition(texts).extend(texts).log_probs,
    "dirichlet": lambda _, texts: lt.DirichletPredictor(2, 1, 1.0).next_log_probs(texts),
}


@everyday("name", CALLS, "log_prob")
def test_batches_of_every_size_share_a_few_programs(name, compilations):
    language, texts = coins(), np.random.default_rng(0).integers(2, size=(400, 8))
    whole = np.asarray(CALLS[name](language, texts))
    for size in range(1, 400):
        assert_close(CALLS[name](language, texts[:size]), whole[:size])
        assert len(compilations) <= 24 * (3 if name == "stream" else 1)


def test_programs_are_dropped_before_they_are_too_many_for_the_process(monkeypatch, compilations):
    from lmtheory._execution import compiling

    monkeypatch.setattr(compiling, "_PAUSE", 0)
    double = compiling.compiled(lambda x: 2 * x)
    for most, programs in (10**9, 1), (0, 2):
        monkeypatch.setattr(compiling, "_MOST_MAPPINGS", most)
        compilations.clear()
        assert [double(np.ones(programs)).tolist() for _ in range(2)] == [[2] * programs] * 2
        assert len(compilations) == programs


@everyday("family", ["chains", "hmms"], "chains")
def test_the_gradient_of_predictions_fits_in_a_gibibyte(family):
    rng = np.random.default_rng(0)
    if family == "chains":
        build, tables = lt.NGramTasks, [laws(rng, 1000, 10, 10, zeros=0)]
    else:
        shapes = (1000, 8), (1000, 8, 8), (1000, 8, 10)
        build, tables = lt.HMMTasks, [laws(rng, *shape, zeros=0) for shape in shapes]

    def total(tables, tokens):
        language = lt.Language(build(*tables)).with_execution(memory_budget=64 * 2**20)
        return language.next_log_probs(tokens).sum()

    program = jax.jit(jax.grad(total)).lower(tables, jnp.zeros((64, 2560), jnp.int32)).compile()
    assert program.memory_analysis().temp_size_in_bytes < 2**30


@pytest.mark.slow
def test_recomputing_changes_no_gradient(monkeypatch):
    from lmtheory._numerics import loops

    rng = np.random.default_rng(0)
    table, tokens = laws(rng, 2, 3, 3, zeros=0), rng.integers(3, size=(2, 1100))
    gradients = []
    for kept in (2**24, 0):
        monkeypatch.setattr(loops, "_KEPT", kept)
        jax.clear_caches()
        total = jax.grad(
            lambda x: lt.Language(lt.NGramTasks(x)).posterior_trajectory(tokens).entropy.sum()
        )
        gradients.append(total(table))
    assert np.abs(gradients[0]).min() > 0
    assert_close(*gradients)


def test_only_the_text_that_underflows_is_read_again_in_log_space(dtype, monkeypatch):
    rng, again, matmul = np.random.default_rng(0), [], Space.matmul

    def counted(space, vectors, table):
        if space.is_log:
            jax.debug.callback(lambda: again.append(vectors.shape[1]))
        return matmul(space, vectors, table)

    monkeypatch.setattr(Space, "matmul", counted)
    emissions = np.concatenate([laws(rng, 8, 7, 2, zeros=0), np.full((8, 7, 1), 1e-300)], axis=2)
    tables = laws(rng, 8, 7, zeros=0), laws(rng, 8, 7, 7, zeros=0), emissions
    texts = rng.integers(2, size=(256, 16))
    texts[100, 7] = 2
    found = lt.Language(lt.HMMTasks(*tables)).task_log_likelihoods(texts)
    assert_close(found, [oracles.forward_in_logs(*tables, x) for x in texts], dtype)
    assert 0 < sum(again) <= 8 * 16  # A piece is of 8 texts at most.


@pytest.mark.parametrize("method", ["log_prob", "posterior"])
@pytest.mark.parametrize("is_padded", [False, True])
def test_one_long_text_does_not_make_the_short_ones_costly(method, is_padded, monkeypatch):
    read, kernel = [], getattr(operations, method)
    monkeypatch.setattr(operations, method, lambda m, x: read.append(x.size) or kernel(m, x))
    rng = np.random.default_rng(0)
    texts = [rng.integers(2, size=20_000 if i == 700 else 10 + i % 20) for i in range(2000)]
    found = getattr(coins(), method)(coins().encode(texts) if is_padded else texts)
    counts = np.array([np.bincount(text, minlength=2) for text in texts])
    expected = np.logaddexp(*(np.log(0.5) + np.log([[0.9, 0.1], [0.1, 0.9]]) @ counts.T))
    assert_close(getattr(found, "log_evidence", found), expected)
    assert sum(read) <= 2 * counts.sum()
