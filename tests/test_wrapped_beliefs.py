"""A family's beliefs belong to its own law, and its layout is what it declares."""

import re
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import lmtheory as lt

from .families import Forwarded, Urn, assert_close

HMM = [[0.9, 0.1]], [[[0.9, 0.1], [0.1, 0.9]]], np.eye(2)[None]


class Blurred(lt.AbstractWrappedTasks):
    def next_log_probs(self, state):
        return jnp.log(0.9 * jnp.exp(self.tasks.next_log_probs(state)) + 0.05)


def test_a_wrapper_that_changes_the_law_does_not_pass_on_the_old_beliefs():
    with pytest.raises(TypeError, match="Blurred changes the law of the tokens"):
        lt.Language(Blurred(lt.HMMTasks(*HMM))).beliefs([1])
    assert_close(lt.Language(Forwarded(lt.HMMTasks(*HMM))).beliefs([1])[-1], [[0, 1]])


def test_the_wrapper_of_the_how_to_refuses_an_hmm():
    page = (Path(__file__).parents[1] / "docs/how-to/new-family.md").read_text("utf-8")
    names = {"jnp": jnp, "lt": lt, "Urns": Urn}
    exec(re.search(r"class Noisy.*?\n\n\n", page, re.DOTALL)[0], names)
    with pytest.raises(TypeError, match="takes urns or n-grams"):
        names["Noisy"](lt.HMMTasks(*HMM))


class DrawsNoise(Blurred):
    """It samples noisy emissions, and its beliefs take every token at its word."""

    def log_beliefs(self, state):
        return self.tasks.log_beliefs(state)

    def sampler_start(self, key, task):
        return self.tasks.sampler_start(key, task)

    def sampler_step(self, key, task, carry):
        own, flip = jax.random.split(key)
        token, carry = self.tasks.sampler_step(own, task, carry)
        return jnp.where(jax.random.bernoulli(flip, 0.05), 1 - token, token), carry

    def sampler_hidden(self, task, carry):
        return self.tasks.sampler_hidden(task, carry)


def test_beliefs_that_the_true_states_do_not_follow_are_caught():
    # With independent states the tokens have the right law, so only the beliefs are wrong.
    independent = lt.HMMTasks([[0.9, 0.1]], [[[0.9, 0.1]] * 2], np.eye(2)[None])
    with pytest.raises(AssertionError, match="log_beliefs must be the law"):
        lt.testing.check_tasks(DrawsNoise(independent), length=2)


def test_an_attribute_says_nothing_of_the_layout():
    class Refilled(Urn):
        every = 3
        max_length = 5

    assert Refilled(np.ones((1, 2))).text_structure() == lt.TextStructure()


def test_generated_tasks_refuse_a_text_that_is_too_long():
    tasks = lt.GeneratedTasks(
        lambda ids: lt.DirichletTasks(2, 0, np.ones(len(ids)), max_length=2), 2
    )
    with pytest.raises(ValueError, match="Raise max_length"):
        lt.Language(tasks).log_prob([0, 0, 0])
