"""The forms that an accelerator takes, held to the oracles and to the sequential forms on a CPU."""

import equinox as eqx
import jax
import numpy as np
import pytest

import lmtheory as lt
from benchmarks.loops import Count, as_on, count, counted

from .families import FAMILIES, assert_close, draw, everyday, laws, same
from .test_contract import make, some_sequences
from .test_scale import everything

KEY = jax.random.key(0)
HMMS = ["small-hmm", "dense-hmm", "sparse-hmm", "edge-hmm"]
OTHERS = ["unigram", "trigram", "table", "dirichlet", "context-tree", "union", "every", "rate"]


def in_parallel(language, budget=2**17):
    return language.with_execution(parallel_in_time=True, memory_budget=budget)


def ragged_samples(language, length):
    tokens = np.array(language.sample(KEY, 4, length).tokens)
    tokens[1, length // 3 :] = tokens[2, 1:] = tokens[3] = lt.PAD
    return tokens


@everyday("name", HMMS + OTHERS, "trigram")
def test_every_result_is_that_of_the_sequential_form(name):
    for seed in range(4):
        language, law, prior = make(name, seed)
        tokens = some_sequences(law, prior, language.vocab_size, seed)
        same(everything(in_parallel(language), tokens), everything(language, tokens))


@everyday("name", HMMS, "sparse-hmm")
def test_smoothing_in_several_windows(name):
    language = make(name, 0)[0]
    tokens = ragged_samples(language, 70)
    same(in_parallel(language).smoothed_beliefs(tokens), language.smoothed_beliefs(tokens))


@everyday("depth", [0, 1, 5], 5)
def test_a_context_tree_by_its_levels(depth, dtype):
    tasks = lt.ContextTreeTasks(3, depth, max_length=200, alpha=[0.1, 2.0], split=[0.9, 0.3])
    language = lt.Language(tasks)
    tokens = ragged_samples(language, 200)
    same(
        in_parallel(language, 2**29).next_log_probs(tokens), language.next_log_probs(tokens), dtype
    )


@everyday("name", list(FAMILIES), "dirichlet")
def test_the_choices_made_for_a_gpu_give_the_same_answers(name, dtype):
    language = lt.Language(draw(name)[0].tasks())
    tokens = ragged_samples(language, min(language.tasks.text_structure().max_length or 300, 300))

    def results():
        return language.next_log_probs(tokens), language.posterior(tokens).probs

    expected = results()
    with as_on("gpu"):
        same(results(), expected, dtype)


@pytest.mark.slow
@pytest.mark.parametrize("parallel", [None, False])
def test_ginc_as_on_a_gpu(parallel):
    language = lt.zoo.ginc()
    tokens = ragged_samples(language, 256)[:2]
    expected = language.next_log_probs(tokens)
    with as_on("gpu"):
        found = language.with_execution(parallel_in_time=parallel).next_log_probs(tokens)
    np.testing.assert_allclose(found, expected, 1e-10, 1e-10)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["trigram", "dirichlet", "context-tree", "sparse-hmm"])
def test_gradients_are_those_of_the_sequential_form(name):
    case = draw(name, zeros=0)[0]
    tokens = ragged_samples(lt.Language(case.tasks()), 10)[:3]

    def slope(parallel):
        def total(tasks):
            language = lt.Language(tasks).with_execution(parallel_in_time=parallel)
            return jax.numpy.exp(language.next_log_probs(tokens)[..., 0]).sum()

        return eqx.filter_jit(eqx.filter_grad(total))(case.tasks())

    for found, expected in zip(*map(jax.tree.leaves, (slope(True), slope(False))), strict=True):
        assert_close(found, expected)


def test_one_long_text_takes_few_steps_and_no_conditional_in_a_loop():
    rng, length = np.random.default_rng(0), 2**14
    dense = lt.Language(lt.HMMTasks(laws(rng, 2, 8), laws(rng, 2, 8, 8), laws(rng, 2, 8, 8)))
    calls = [
        lt.zoo.markov_pool(8, 8).next_log_probs,
        lt.Language(lt.DirichletTasks(10, 2, 1.0)).next_log_probs,
        lt.Language(lt.ContextTreeTasks(2, 4, max_length=length)).next_log_probs,
        lt.zoo.ginc().next_log_probs,
        dense.smoothed_beliefs,
    ]
    assert counted(calls[0], length).steps >= length
    with as_on("gpu"):
        for call in calls:
            steps, conditionals = counted(call, length)
            assert steps <= 16
            assert not conditionals
        in_turn = lt.zoo.ginc().with_execution(parallel_in_time=False)
        assert not counted(in_turn.next_log_probs, length).conditionals


def test_the_count_of_steps():
    def inner(x, _):
        return jax.lax.cond(x > 0, lambda: x, lambda: -x), None

    def outer(x, _):
        return jax.lax.scan(inner, x, length=5)

    program = jax.make_jaxpr(lambda x: jax.lax.scan(outer, inner(x, None)[0], length=3))(1.0)
    assert count(program.jaxpr) == Count(steps=3 + 15, conditionals=15)
