"""`lt.testing.check_tasks` passes sound families and names the fault in others."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import lmtheory as lt

from .families import FAMILIES, Forwarded, Rewritten, ScalableUrn, Urn, assert_close, draw, everyday

BALLS = np.array([[1.0, 1.0, 0.5], [9.0, 1.0, 2.0], [0.2, 3.0, 1.0]])


@everyday("name", FAMILIES, "own-hooks", "every")
def test_every_family_passes(name):
    lt.testing.check_tasks(draw(name)[0].tasks())


@pytest.mark.slow
@pytest.mark.matrix
@pytest.mark.parametrize(
    "tasks",
    [
        lambda: Forwarded(draw("rate")[0].tasks()),
        lambda: Rewritten(draw("every-token")[0].tasks()),
        lambda: lt.GeneratedTasks(lambda ids: ScalableUrn(jnp.array(BALLS.tolist())[ids]), 3),
        lambda: lt.zoo.arithmetic(steps=2).tasks,
        lambda: lt.zoo.arithmetic("answer", steps=2).tasks,
    ],
    ids=["forwarded", "rewritten", "generated", "paths", "hidden-paths"],
)
def test_made_families_pass(tasks, dtype):
    lt.testing.check_tasks(tasks())


class Leaks(Urn):
    def next_log_probs(self, state):
        return jnp.log(state / self.balls.sum(axis=1, keepdims=True))


class Empties(Urn):
    def advance(self, state, token):
        return state.at[:, token].add(-1)


class WrongColumn(Urn):
    def token_log_probs(self, state, token):
        return self.next_log_probs(self.balls)[:, token]


class ScoresPadding(Urn):
    def log_likelihoods(self, tokens):
        return super().log_likelihoods(jnp.maximum(tokens, 0))


class SortsTasks(Urn):
    def subfamily(self, indices):
        return Urn(self.balls[jnp.sort(indices)])


class ForgetsDraws(ScalableUrn):
    def sampler_step(self, key, task, carry):
        return super().sampler_step(key, task, carry)[0], carry


class DrawsAnotherTask(ScalableUrn):
    def sampler_start(self, key, task):
        return self.balls[(task + 1) % 3]


def claims(**structure):
    class Claims(Urn):
        def text_structure(self):
            return lt.TextStructure(**structure)

    return Claims


class HidesCarry(lt.AbstractWrappedTasks):
    def text_structure(self):
        return lt.TextStructure(delimiter=3, every=2, reserved=True, resets=True)


FAULTS = {
    "sum": (Leaks, "must sum to 1"),
    "state": (Empties, "has NaN for task"),
    "column": (WrongColumn, "token_log_probs must"),
    "padding": (ScoresPadding, "log_likelihoods must"),
    "order": (SortsTasks, "subfamily must"),
    "memory": (ForgetsDraws, "sampler_step must"),
    "author": (DrawsAnotherTask, "sampler_step must"),
    "length": (claims(max_length=3), "to 0 from max_length"),
    "every": (claims(delimiter=2, every=2), "every must hold"),
    "evidence": (claims(delimiter=2, resets=True), "resets must hold"),
    "reserved": (claims(delimiter=0, reserved=True), "not the last id"),
    "carry": (lambda x: HidesCarry(lt.Delimited(Urn(x), every=2, carry=0.1)), "resets must hold"),
}


@everyday("fault", FAULTS, "sum", "state", "column", "every")
def test_a_fault_is_named(fault):
    family, message = FAULTS[fault]
    with pytest.raises(AssertionError, match=message):
        lt.testing.check_tasks(family(jnp.asarray(BALLS)))


def test_a_family_too_large_to_check_is_refused():
    with pytest.raises(ValueError, match="smaller instance"):
        lt.testing.check_tasks(Urn(jnp.ones((10**6, 2))))


@pytest.mark.slow
def test_a_million_urns_keep_to_the_budget():
    size, budget = 10**6, 2**25
    balls = np.random.default_rng(0).uniform(0.1, 5, (size, 2))
    language = lt.Language(ScalableUrn(jnp.asarray(balls))).with_execution(memory_budget=budget)
    texts = np.zeros((64, 256), np.int32)
    for function, *arguments in (
        (lt.Language.log_prob, language, texts),
        (lt.Language.next_log_probs, language, texts),
        (lambda language, key: language.sample(key, 4096, 16), language, jax.random.key(0)),
    ):
        program = jax.jit(lambda *x, f=function: f(*x)).lower(*arguments).compile()
        assert program.memory_analysis().temp_size_in_bytes <= budget + 16 * size
    (red, blue), total = balls.T, balls.sum(axis=1)
    expected = np.mean(red * (red + 1) * blue / (total * (total + 1) * (total + 2)))
    assert_close(language.log_prob([[0, 0, 1], [1, 0, 0]]), np.log([expected] * 2))
