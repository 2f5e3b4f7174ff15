"""Where JAX is set to float32, a call on known input may work in float64 and round its result."""

import gc

import jax
import numpy as np
import pandas as pd
import pytest

import lmtheory as lt
from lmtheory._arguments import digits
from lmtheory._numerics.logspace import with_x64

from .families import FAMILIES, Urn, assert_close, draw, everyday
from .test_precision import COINS, TOO_LONG, between_the_coins, coins_as
from .test_scale import chains, everything

KEY = jax.random.key(0)
pytestmark = pytest.mark.usefixtures("float32")


def peaked_hmms():
    rng = np.random.default_rng(0)
    shapes = (12, 3), (12, (3, 12)), (12, (3, 12))
    return lt.Language(lt.HMMTasks(*(rng.dirichlet(np.full(n, 0.1), size) for n, size in shapes)))


@everyday("name", list(FAMILIES), "small-hmm")
def test_no_wider_number_leaves_a_call(name):
    language = lt.Language(draw(name)[0].tasks())
    results = everything(language, np.asarray(language.sample(KEY, 3, 3).tokens))
    assert {x.dtype.name for x in jax.tree.leaves(results)} <= {"float32", "int32", "bool"}
    assert not jax.config.jax_enable_x64


@pytest.mark.parametrize("build", [lt.zoo.ginc, peaked_hmms])
def test_ordinary_tables_need_one_program_and_give_float64s_answer(build, compilations):
    with with_x64(True):
        tokens = np.asarray(build().sample(KEY, 4, 100).tokens)
        expected = np.asarray(build().next_log_probs(tokens))
    language = build()
    compilations.clear()
    assert_close(language.next_log_probs(tokens), expected, np.float32)
    assert len(compilations) == 1


def saved_and_loaded(folder):
    lt.save(lt.Language(coins_as("ngram")), folder / "coins")
    return lt.load(folder / "coins")


def labelled(_):
    table = pd.DataFrame(COINS[:, ::-1], columns=["b", "a"])
    return lt.Language(lt.NGramTasks(table, order=0), vocabulary=["a", "b"])


WAYS = {
    "saved": saved_and_loaded,
    "labelled": labelled,
    "prior": lambda _: lt.Language(coins_as("ngram")).with_prior([0.5, 0.5]),
    "union": lambda _: lt.Language(lt.UnionTasks(*(lt.NGramTasks([x], order=0) for x in COINS))),
    "tiles": lambda _: lt.Language(coins_as("ngram")).with_execution(memory_budget=64),
}


@pytest.mark.parametrize("way", WAYS)
def test_the_digits_of_a_table_follow_it(way, tmp_path, recwarn):
    text, exact = between_the_coins(200_000)
    assert abs(WAYS[way](tmp_path).posterior(text).probs[0] - exact) < 1e-6
    assert not recwarn


def test_the_digits_go_when_their_table_does():
    gc.collect()
    before = len(digits._DIGITS)
    tasks = coins_as("hmm")
    assert len(digits._DIGITS) == before + 3
    del tasks
    gc.collect()
    assert len(digits._DIGITS) == before


def test_a_users_code_runs_in_float64_only_if_it_allows_that():
    seen = set()

    class Watched(Urn):
        def next_log_probs(self, state):
            seen.add(state.dtype.name)
            return super().next_log_probs(state)

    class Allowing(Watched):
        def allows_float64(self):
            return True

    balls = jax.numpy.array([[1.0, 2.0], [3.0, 1.0]])
    expected = lt.Language(Watched(balls)).posterior([0, 1, 1]).probs
    assert seen == {"float32"}
    assert_close(lt.Language(Allowing(balls)).posterior([0, 1, 1]).probs, expected, np.float32)
    assert "float64" in seen


def test_generated_tasks_keep_their_draws():
    made, stored = lt.GeneratedTasks(chains, 5), chains(jax.numpy.arange(5))
    found, expected = (lt.Language(x).task_log_likelihoods([0, 1, 2, 2]) for x in (made, stored))
    assert_close(found, expected, np.float32)


def test_a_stream_goes_on_under_jit_from_where_a_wider_call_left_it():
    language = peaked_hmms()
    text = np.asarray(language.sample(KEY, 1, 40).tokens)[0]
    stream = jax.jit(lambda stream, rest: stream.extend(rest))(
        language.condition(text[:20]), text[20:]
    )
    assert_close(stream.log_probs, language.next_log_probs(text)[-1], np.float32)


@pytest.mark.parametrize("family", ["ngram", "hmm"])
def test_float64_that_is_turned_on_late_finds_the_digits(family):
    language, (text, exact) = lt.Language(coins_as(family)), between_the_coins(200_000)
    with with_x64(True):
        for found in language.posterior(text), language.condition().extend(text).posterior:
            assert found.probs.dtype == np.float64
            assert abs(found.probs[0] - exact) < 1e-8


def test_a_stream_that_went_through_jit_warns_once_its_length_is_known():
    language, text = lt.Language(coins_as("ngram")), between_the_coins(200_000)[0]
    stream, extend = language.condition(), jax.jit(lambda stream, more: stream.extend(more))
    for piece in np.split(text, 2):
        stream = extend(stream, piece)
    with pytest.warns(**TOO_LONG):
        _ = stream.posterior


@pytest.mark.slow
def test_a_long_regression_prompt_warns():
    pool, x = lt.regression.Pool([[1.0], [2.0]], 1.0), np.ones((140_000, 1))
    with pytest.warns(**TOO_LONG):
        pool.posterior(x, x[:, 0])
    stream = pool.condition(x[:70_000], x[:70_000, 0]).extend(x[70_000:], x[70_000:, 0])
    with pytest.warns(**TOO_LONG):
        _ = stream.posterior


def test_a_long_chain_of_thought_keeps_its_digits(recwarn):
    steps, exact = between_the_coins(70_000)
    tasks = lt.Delimited(lt.NGramTasks(COINS, order=0), every=2)
    world = lt.paths.World(lt.Language(tasks), lt.paths.Product([[0.5, 0.5]]))
    prompt = lt.Prompt([(1, step) for step in steps.tolist()], query=1)
    table = lt.paths.step_log_likelihoods(world.language, prompt)
    assert table.dtype == np.float32
    assert abs(world.prior.posterior(table).marginals[0, 0] - exact) < 1e-6
    assert not recwarn
