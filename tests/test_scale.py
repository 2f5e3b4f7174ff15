"""Tiles, generated tasks and the parallel filter give the same answers, in bounded memory."""

import re

import equinox as eqx
import jax
import jax.export
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import lmtheory as lt
from lmtheory._language.core import next_log_probs
from lmtheory._numerics.logspace import with_x64
from lmtheory._reader import operations
from lmtheory._reader.bayes import core_of

from . import oracles
from .families import FAMILIES, assert_close, coins, draw, everyday, same
from .test_contract import make, some_sequences

slow = pytest.mark.slow
KEY = jax.random.key(0)


def chains(indices):
    keys = jax.vmap(jax.random.fold_in, (None, 0))(jax.random.key(0), indices)
    return lt.NGramTasks(jax.nn.softmax(jax.vmap(lambda key: jax.random.normal(key, (3, 3)))(keys)))


def generated(size):
    return lt.GeneratedTasks(chains, size)


def has_beliefs(language):
    tasks = language.tasks
    try:
        jax.eval_shape(lambda: tasks.log_beliefs(tasks.initial_state()))
    except TypeError:
        return False
    return True


def everything(language, tokens):
    stream = language.condition(tokens[:, :2], throw=False).extend(tokens[:, 2:], throw=False)
    return {
        "likelihoods": language.task_log_likelihoods(tokens),
        "log_prob": language.log_prob(tokens),
        "posterior": language.posterior(tokens, throw=False),
        "trajectory": language.posterior_trajectory(tokens, throw=False),
        "predictions": language.next_log_probs(tokens, throw=False),
        "beliefs": language.beliefs(tokens, throw=False) if has_beliefs(language) else None,
        "stream": (stream.posterior, stream.log_probs, stream.all_response_log_probs(2)),
        "sample": language.sample(KEY, 7, 4),
    }


@everyday(
    "name",
    ["trigram", "table", "sparse-hmm", "edge-hmm", "own", "own-hooks", "every", "rate-carry"],
)
def test_the_smallest_tiles(name):
    for seed in range(5):
        language, law, prior = make(name, seed)
        tokens = some_sequences(law, prior, language.vocab_size, seed)
        same(
            everything(language.with_execution(memory_budget=1), tokens),
            everything(language, tokens),
        )


@settings(max_examples=10)
@given(st.integers(0, 10**6))
def test_uneven_tiles_predict_as_enumeration_does(seed):
    rng = np.random.default_rng(seed)
    tables = rng.dirichlet(np.ones(3), (7, 3)) * (rng.random((7, 3, 3)) < 0.6) + [1e-3, 0, 0]
    tables, prior = tables / tables.sum(-1, keepdims=True), np.array([0, 0, 0, 1, 2, 3, 4]) / 10
    language = lt.Language(lt.NGramTasks(tables), prior).with_execution(memory_budget=5000)
    (block,) = core_of(language).blocks(16)
    assert block.tiling("predictions", 16).tile_shape((8, 7)) == (4, 3)
    law = oracles.ngram(tables, np.full((7, 3), 1 / 3))
    tokens = some_sequences(law, prior, 3, seed)
    expected = [[oracles.prediction(law, prior, x[:t]) for t in range(6)] for x in tokens]
    assert_close(np.exp(language.next_log_probs(tokens, throw=False)), expected)


@slow
def test_tiles_over_a_long_text_with_gradients(dtype):
    tokens = np.repeat([[0, 1]], [500, 600], axis=1)
    rows = [x.next_log_probs(tokens) for x in (coins(), coins().with_execution(memory_budget=1))]
    np.testing.assert_allclose(*rows, atol=1e-11 if dtype is np.float64 else 1e-3)

    def total(table, budget):
        language = lt.Language(lt.NGramTasks(table, order=0)).with_execution(memory_budget=budget)
        text = np.array([[0, 1, 0], [0, 0, -1]])
        return language.log_prob(text).sum() + language.next_log_probs(text)[..., 0].sum()

    table = jnp.array([[0.9, 0.1], [1.0, 0.0], [0.3, 0.7]])
    same(*(jax.jit(jax.grad(total), static_argnums=1)(table, x) for x in (1, 2**29)), dtype)


@slow
@pytest.mark.parametrize("delimited", [False, True])
def test_generated_tasks_equal_stored_ones(delimited, monkeypatch):
    monkeypatch.setattr("lmtheory._tasks.generated.WORKING_ELEMENTS", 100)
    made, stored = (
        lt.Language(lt.Delimited(tasks, every=2) if delimited else tasks)
        for tasks in (generated(23), chains(jnp.arange(23)))
    )
    tokens = np.asarray(stored.sample(KEY, 3, 7).tokens)
    same(everything(made.with_execution(memory_budget=10_000), tokens), everything(stored, tokens))


@slow
def test_the_parallel_filter_loses_no_state(dtype):
    def total(emissions, parallel):
        language = lt.Language(lt.HMMTasks([[0.5, 0.5]], np.eye(2)[None], emissions[None]))
        return language.with_execution(parallel_in_time=parallel).log_prob(tokens)

    tokens, emissions = np.repeat([0, 1], [500, 600]), jnp.array([[0.9, 0.1], [0.1, 0.9]])
    value, slope = jax.jit(jax.value_and_grad(total), static_argnums=1)(emissions, True)
    assert value == pytest.approx(-1215.202003, abs=1e-6 if dtype is np.float64 else 1e-2)
    expected = np.array([[0, 0], [500 / 0.1 - 1100, 600 / 0.9 - 1100]])  # The second state wins.
    assert_close(slope / 3900, expected / 3900, dtype)


def random_hmms(tasks, states):
    rng = np.random.default_rng(0)
    shapes = (states, tasks), (states, (tasks, states)), (4, (tasks, states))
    return lt.HMMTasks(*(rng.dirichlet(np.ones(size), rows) for size, rows in shapes))


@slow
@pytest.mark.parametrize("kernel", [operations.log_prob, next_log_probs], ids=["scores", "laws"])
@pytest.mark.parametrize(
    "tasks",
    [
        lambda: lt.zoo.markov_pool(100_000, 4).tasks,
        lambda: generated(10**6),
        lambda: random_hmms(20_000, 3),
        lambda: random_hmms(2000, 20),
        lambda: lt.Delimited(generated(10**5), every=3),
        lambda: lt.EdgeHMMTasks(np.full((500, 20), 0.05), np.full((500, 2, 20, 20), 0.025)),
    ],
    ids=["chains", "generated", "small-hmms", "dense-hmms", "delimited", "edge-hmms"],
)
def test_compiled_programs_keep_to_the_budget(tasks, kernel):
    budget = 2**25
    model = core_of(lt.Language(tasks()).with_execution(memory_budget=budget))
    compiled = jax.jit(lambda *x: kernel(*x)).lower(model, np.zeros((64, 256), np.int32)).compile()
    assert compiled.memory_analysis().temp_size_in_bytes <= budget + 8 * model.parts.num_tasks


@slow
def test_a_million_tasks_and_ten_million_tokens():
    language = lt.Language(generated(10**6))
    tokens = language.sample(KEY, 1, 20_000, tasks=987_654).tokens[0]
    posterior = language.posterior(tokens)
    assert posterior.dominant == 987_654
    alone = lt.Language(chains(jnp.array([987_654]))).log_prob(tokens)
    assert_close(posterior.log_probs[987_654] + posterior.log_evidence, alone - np.log(10**6))

    text = np.random.default_rng(0).integers(2, size=10**7, dtype=np.int32)
    expected = np.log([[0.9, 0.1], [0.1, 0.9]]) @ np.bincount(text) + np.log(0.5)
    stream = coins().condition()
    for piece in np.split(text, 10):
        stream = stream.extend(piece)
    for found in (stream.posterior.log_evidence, coins().log_prob(text)):
        assert_close(found, np.logaddexp(*expected))


def test_mistakes_are_explained():
    language, tokens = lt.zoo.markov_pool(100_000, 2), np.zeros((64, 256), np.int32)
    with pytest.raises(ValueError, match=r"24\.5 GiB.*fewer or shorter"):
        language.posterior_trajectory(tokens)
    with pytest.raises(ValueError, match="one task for each index"):
        lt.GeneratedTasks(lambda _: coins().tasks, 5)
    with pytest.raises(ValueError, match="memory_budget"):
        language.with_execution(memory_budget=0)


def programs(language):
    tokens = np.zeros((4, 128), np.int32)
    yield lambda x, t: (x.posterior(t), x.log_prob(t), x.posterior_trajectory(t)), tokens
    yield (
        lambda x, t: (x.next_log_probs(t), x.condition(t).extend(t).all_response_log_probs(2)),
        tokens,
    )
    yield lambda x, key: x.sample(key, 4, 8), KEY
    if has_beliefs(language):
        parallel = {"parallel_in_time": True, "memory_budget": 2**16}
        yield lambda x, t: (x.beliefs(t), x.with_execution(**parallel).next_log_probs(t)), tokens


def lowered(function, *arguments):
    """The program for a GPU and a TPU, neither of which is needed."""
    leaves, structure = jax.tree.flatten(arguments)
    flat = jax.jit(lambda *x: jax.tree.leaves(function(*jax.tree.unflatten(structure, x))))
    return jax.export.export(flat, platforms=("cuda", "tpu"))(*leaves).mlir_module()


def faults(text):
    products = re.findall(r"stablehlo\.(?:dot_general|dot|convolution)\b.*", text)
    loose = [line for line in products if "precision = [HIGHEST, HIGHEST]" not in line]
    return loose + re.findall(
        r".*(?:callback|infeed|outfeed|stablehlo\.send).*", re.sub(r"(?m)^#loc.*", "", text)
    )


def test_faults_in_a_lowered_program_are_seen():
    assert faults(lowered(lambda x: x @ x, np.eye(2)))
    assert faults(jax.jit(lambda x: jax.pure_callback(abs, x, x)).lower(np.eye(2)).as_text())


@pytest.mark.usefixtures("float32")
@everyday("name", [*FAMILIES, "wide-hmm", "paths"])
def test_programs_for_accelerators(name):
    others = {"wide-hmm": lambda: lt.Language(random_hmms(2, 40)), "paths": lt.zoo.arithmetic}
    language = others[name]() if name in others else lt.Language(draw(name)[0].tasks())
    texts = [lowered(function, language, argument) for function, argument in programs(language)]
    if name == "paths":
        table, rows = jnp.zeros((3, 40)), np.full((40, 40), 1 / 40)
        for prior in (
            lt.paths.Markov(rows[0], rows, 3),
            lt.paths.Product(rows[:3]),
            lt.paths.Enumerated(jnp.all, 40, 3),
        ):
            texts.append(
                lowered(lambda x, y: eqx.filter(x.posterior(y), eqx.is_array), prior, table)
            )
    if name in (*others, "unigram", "trigram", "table"):  # The rest are too small for a matmul.
        assert any("dot_general" in text for text in texts)
    assert [fault for text in texts for fault in faults(text)] == []
    assert not any("xf64>" in text for text in texts)


@pytest.mark.usefixtures("float32")
@everyday("name", FAMILIES)
def test_every_operation_in_float32(name):
    language, law, prior = make(name, 2)
    tokens = some_sequences(law, prior, language.vocab_size)
    single = jax.device_get(everything(language, tokens))
    with with_x64(True):
        double = jax.device_get(everything(make(name, 2)[0], tokens))
    assert {x.dtype.name for x in jax.tree.leaves(single)} == {"float32", "int32", "bool"}
    same(single, double, np.float32)
