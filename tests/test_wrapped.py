"""A wrapper that only forwards changes nothing, and one that overrides gets its own law."""

import dataclasses

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import pytest

import lmtheory as lt

from . import oracles
from .families import (
    FAMILIES,
    Forwarded,
    Rewritten,
    assert_close,
    coins,
    draw,
    everyday,
    laws,
    log,
    same,
)

KEY = jax.random.key(0)
PROMPT = lt.Prompt([(0, 1, 2), (1, 1, 0)], 2)


class Sharpened(lt.AbstractWrappedTasks):
    def next_log_probs(self, state):
        return jax.nn.log_softmax(2 * self.tasks.next_log_probs(state))


def delimited(**layout):
    return lt.Delimited(lt.NGramTasks(laws(np.random.default_rng(0), 2, 3, 3, zeros=0)), **layout)


@everyday("name", FAMILIES, "every")
def test_forwarding_changes_no_answer_and_no_draw(name):
    case, prior = draw(name)
    inner, outer = (lt.Language(x, prior) for x in (case.tasks(), Forwarded(case.tasks())))
    assert (outer.delimiter, outer.vocabulary) == (inner.delimiter, inner.vocabulary)
    assert outer.tasks.text_structure() == inner.tasks.text_structure()
    tokens = inner.sample(KEY, 4, 3).tokens
    np.testing.assert_array_equal(outer.sample(KEY, 4, 3).tokens, tokens)
    same(outer.with_execution(memory_budget=1).posterior(tokens), inner.posterior(tokens))
    same(outer.next_log_probs(tokens), inner.next_log_probs(tokens))


@everyday("name", ["trigram", "small-hmm", "rate"], "trigram")
def test_an_override_reaches_every_kernel(name):
    case, prior = draw(name, zeros=0)
    language = lt.Language(Sharpened(case.tasks()), prior)

    def law(task, history):
        squares = case.law()(task, history) ** 2
        return squares / squares.sum()

    texts = oracles.all_sequences(language.vocab_size, 2)
    expected = np.array([oracles.joint(law, prior, text).sum() for text in texts])
    assert_close(language.log_prob(texts), log(expected))
    assert_close(language.all_response_log_probs([], 2).ravel(), log(expected))
    assert_close(language.next_log_probs([1])[-1], log(oracles.prediction(law, prior, [1])))
    drawn = np.asarray(language.sample(KEY, 20_000, 2).tokens) @ [language.vocab_size, 1]
    shares = np.bincount(drawn, minlength=len(texts)) / len(drawn)
    assert (np.abs(shares - expected) < 5 * np.sqrt(expected / len(drawn)) + 1e-4).all()


@pytest.mark.parametrize("wrapper", [Forwarded, Rewritten])
@everyday("layout", ["rate", "every"], "rate")
def test_worlds_and_prompts_see_through_a_wrapper(wrapper, layout):
    tasks = delimited(**{layout: {"rate": 0.5, "every": 3}[layout]})
    inner, outer = lt.Language(tasks), lt.Language(wrapper(tasks))
    prior = lt.paths.Product(np.full((2, 2), 0.5))
    same(*(lt.paths.World(x, prior).posterior(PROMPT).log_evidence for x in (inner, outer)))
    prompts = lt.sample_prompts(outer, KEY, 50, 2, length=3)
    assert not (prompts.demonstrations == inner.delimiter).any()
    expected = tasks.tasks.transitions[prompts.tasks, prompts.queries[:, -1]]
    assert_close(np.exp(prompts.answer_log_probs[:, :3]), expected)
    same(*(lt.few_shot_curves(x, prompts)["accuracy"] for x in (inner, outer)))


@pytest.mark.slow
@pytest.mark.parametrize("wrapper", [Forwarded, Rewritten])
@pytest.mark.parametrize("carry", [0, 0.3])
def test_checks_see_through_a_wrapper(wrapper, carry):
    tasks = delimited(rate=0.5, carry=carry)
    inner, outer = lt.Language(tasks), lt.Language(wrapper(tasks))
    same(*(lt.theory.check_icl(x, PROMPT, 1).terms for x in (inner, outer)))
    same(*(lt.theory.history_leak(x, 4).value for x in (inner, outer)))


@pytest.mark.slow
def test_a_wrapped_language_of_paths_keeps_its_hidden_steps():
    inner, prompt = lt.zoo.arithmetic("answer", steps=2), lt.Prompt([(1, None, 3)], 2)
    outer = lt.Language(Forwarded(inner.tasks), inner.prior)
    same(outer.next_log_probs(prompt), inner.next_log_probs(prompt))


def test_a_greatest_length_is_kept_through_wrappers():
    table = lt.TableTasks([[[0.5, 0.5]]])
    generated = lt.GeneratedTasks(lambda ids: jax.tree.map(lambda x: x[ids], table), 1)
    for tasks in Forwarded(table), Rewritten(table), generated:
        with pytest.raises(ValueError, match="end after 1 tokens"):
            lt.Delimited(tasks, every=2)


def test_an_override_withdraws_the_claim_to_reset_and_a_wrong_structure_is_refused():
    structure = delimited(rate=0.5).text_structure()
    assert structure == lt.TextStructure(delimiter=3, reserved=True, resets=True)
    found = Sharpened(delimited(rate=0.5)).text_structure()
    assert found == dataclasses.replace(structure, resets=False)

    class Wrong(lt.AbstractWrappedTasks):
        def text_structure(self):
            return lt.TextStructure(delimiter=2)

    with pytest.raises(ValueError, match="delimiter is 2, which is not a token"):
        lt.Language(Wrong(coins().tasks))


def test_with_prior_keeps_all_else_and_has_a_gradient():
    language = coins(task_names=["a", "b"]).with_execution(memory_budget=99)
    built = coins(prior=[0.2, 0.8], task_names=["a", "b"]).with_execution(memory_budget=99)
    assert eqx.tree_equal(language.with_prior({"b": 0.8, "a": 0.2}), built)
    slope = jax.grad(lambda x: language.with_prior(jnp.stack([x, 1 - x])).log_prob([0]))(0.5)
    assert_close(slope, 0.8 / 0.5)
    with pytest.raises(ValueError, match=r"prior must have shape \[task=2\]"):
        language.with_prior([1.0])
