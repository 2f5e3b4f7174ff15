"""Signed processes and products."""

import functools

import jax
import numpy as np
import pytest

import lmtheory as lt

from . import oracles
from .families import Forwarded, assert_close, draw, log

KEY = jax.random.key(0)


def by_definition(initial, edges, final, text):
    """The belief after a text, and the text's probability."""
    state = functools.reduce(np.matmul, edges[list(text)], initial)
    return state / (state @ final), state @ final / (initial @ final)


def test_tom_quantum_is_its_product_of_matrices():
    g = 1 / (4 * (1 + 3**2))
    o, m = 2 * 3 * g, (1 - 3**2) * g
    edges = np.array(
        [[[0.25, 0, x], [0, m, 0], [x, 0, 0.25]] for x in (o, -o)]
        + [[[0.25, x, 0], [x, 0.25, 0], [0, 0, m]] for x in (o, -o)]
    )
    texts, start = np.array(oracles.all_sequences(4, 4)), np.eye(3)[0]
    beliefs, probs = zip(*(by_definition(start, edges, start, x) for x in texts), strict=True)
    for language in lt.zoo.tom_quantum(), lt.Language(lt.SignedTasks([2 * start], [edges])):
        assert_close(language.log_prob(texts), np.log(probs))
        assert_close(language.beliefs(texts)[:, -1, 0], beliefs)
    assert np.min(beliefs) < -0.5
    tree = lt.belief_tree(language, 4)
    nearest = np.abs(tree.beliefs[:, 0] - np.array(beliefs)[:, None]).max(axis=2).argmin(axis=1)
    assert_close(tree.probs[4], np.bincount(nearest, probs, len(tree.beliefs)))
    with pytest.raises(TypeError, match="may be negative"):
        language.smoothed_beliefs([0, 1])


def test_a_zero_by_cancelling_is_exact_and_a_small_probability_is_kept(dtype):
    turn = np.linalg.qr(np.random.default_rng(0).normal(size=(3, 3)))[0]
    hmm = np.zeros((2, 3, 3))
    hmm[0, 0, 1], hmm[1, 0, 2], hmm[1, 1, 2], hmm[0, 2, 0] = 1 - 1e-9, 1e-9, 1, 1
    language = lt.Language(lt.SignedTasks([turn[0]], [turn.T @ hmm @ turn]))
    found = language.log_prob([[0, 0, -1], [0, 1, 1], [1, 0, 0]])
    np.testing.assert_allclose(found, log([0, 0, 1e-9]), rtol=1e-6)


def test_the_default_final_vector_follows_traced_edges():
    texts, basis = np.array([[0, 2, 3, 3]]), np.array([[1, 0.2, 0], [0.1, 1, 0], [0, 0.3, 1]])

    def score(b, default):
        tasks = lt.zoo.tom_quantum(1.0, b).tasks
        if default:
            change = (basis + b * np.eye(3, k=-1))[None, None]
            edges = jax.numpy.linalg.inv(change) @ tasks.edges @ change
            tasks = lt.SignedTasks(tasks.initial @ change[0, 0], edges)
        return lt.Language(tasks).log_prob(texts)[0]

    both = (jax.jit(jax.value_and_grad(functools.partial(score, default=x)))(2.0) for x in (0, 1))
    assert_close(*map(np.array, both))


def test_matrices_that_are_no_process_are_refused():
    tasks = lt.zoo.tom_quantum().tasks
    initial, edges = np.asarray(tasks.initial), np.asarray(tasks.edges)
    # These are sound for the first two tokens, and go wrong only later.
    with pytest.raises(ValueError, match=r"the probability -.* after the text \[\d, \d"):
        lt.SignedTasks(initial, edges * (1 + np.diag([0, 0.6, 0.6]) * (edges < 0)))
    with pytest.raises(ValueError, match="eigenvalue 1"):
        lt.SignedTasks(initial, 0.9 * edges)
    with pytest.raises(ValueError, match=r"sum to .*, not 1"):
        lt.SignedTasks(initial, edges, np.ones((1, 3)))
    with pytest.raises(ValueError, match="initial @ final is 0"):
        lt.SignedTasks([[0, 1, 0]], edges)
    with pytest.raises(ValueError, match=r"pass edges\[None\]"):
        lt.SignedTasks(initial, edges[0])


@pytest.mark.slow
def test_signed_beliefs_pass_through_every_wrapper():
    tasks, text = lt.zoo.tom_quantum().tasks, [1, 3]
    wanted = np.asarray(lt.Language(tasks).beliefs(text))[:, 0]
    coins = lt.NGramTasks(np.full((1, 4), 0.25), order=0)
    for wrapped, prior in [
        (Forwarded(tasks), None),
        (lt.Delimited(tasks, every=3), None),
        (lt.Delimited(lt.UnionTasks(tasks, coins), rate=0.2), [1, 0]),
        (lt.GeneratedTasks(lambda ids: tasks.subfamily(0 * ids), 1), None),
    ]:
        assert_close(lt.Language(wrapped, prior).beliefs(text)[:, 0], wanted)


def factors():
    return lt.zoo.mess3([0.05, 0.3]), lt.zoo.tom_quantum(), lt.zoo.mess3(0.15, [0.6, 0.9, 0.2])


def test_a_factors_beliefs_are_those_of_its_own_language():
    each = factors()
    language = lt.Language(lt.ProductTasks(*(x.tasks for x in each)))
    tokens = np.array(language.sample(KEY, 4, 6).tokens)
    tokens[0, 3:] = lt.PAD
    parts = language.tasks.split(tokens)
    own = [np.asarray(x.beliefs(parts[..., i])) for i, x in enumerate(each)]
    for i, wanted in enumerate(own):
        assert_close(language.beliefs(tokens, factor=i), wanted)
    joint = np.einsum("btia,btjc,btkd->btijkacd", *own).reshape(4, 7, 6, 27)
    assert_close(language.beliefs(tokens), joint)
    delimited = lt.Language(lt.Delimited(language.tasks, every=8))
    assert_close(delimited.beliefs(tokens, factor=1), own[1])


def test_the_joint_state_is_never_formed():
    coin = lt.HMMTasks(np.full((1, 32), 1 / 32), [np.eye(32)], [np.eye(2).repeat(16, axis=0)])
    language = lt.Language(lt.ProductTasks(*[coin] * 6))
    assert_close(language.log_prob([5, 5]), -6 * np.log(2))
    assert_close(language.beliefs([5], factor=5)[1, 0], np.repeat([0, 1 / 16], 16))
    with pytest.raises(ValueError, match=r"The joint belief .* with factor="):
        language.beliefs([5])


def test_a_chains_beliefs_are_those_of_one_hmm_on_pairs():
    case, prior = draw("chain", zeros=0)
    language, text = lt.Language(case.tasks(), prior), (3, 0, 1, 2)
    weights = oracles.joint(case.law(), prior, text)
    joint = np.array(
        [w * case.law().belief(k, text) for k, w in enumerate(weights / weights.sum())]
    )
    assert_close(language.beliefs(text)[-1], joint)
    assert_close(language.beliefs(text, factor=0)[-1], joint.reshape(3, 2, 2).sum(axis=2))
    assert_close(
        language.beliefs(text, factor=1)[-1], joint.reshape(3, 2, 2).sum(axis=(0, 1))[None]
    )


def test_a_led_hmm_moves_and_then_emits():
    first, led = (
        lt.zoo.mess3(0.15, 0.6).tasks,
        lt.zoo.mess3([0.15, 0.11, 0.5], [0.6, 0.79, 0.6]).tasks,
    )
    edges = lt.EdgeHMMTasks(led.initial, np.einsum("kst,ktv->kvst", led.transitions, led.emissions))
    one, other = (lt.Language(lt.ProductTasks(first, x, chained=True)) for x in (led, edges))
    text = [0, 4, 8, 3, 7]
    assert_close(one.next_log_probs(text), other.next_log_probs(text))
    assert_close(one.beliefs(text, factor=1), other.beliefs(text, factor=1))


@pytest.mark.slow
@pytest.mark.parametrize("chained", [False, True])
def test_steering_one_factor(chained, float32):
    first, second = lt.zoo.mess3(0.05, 0.85), lt.zoo.tom_quantum(1.0, [2, 3, 4] if chained else 2)
    language = lt.Language(lt.ProductTasks(first.tasks, second.tasks, chained=chained))
    model = lt.nn.Transformer(12, 4, width=32, depth=1, heads=2, key=KEY)
    model = lt.nn.train(model, language, steps=600, key=KEY, targets="exact", progress=False).model
    fitted, texts = np.split(np.asarray(language.sample(KEY, 1200, 4).tokens), [1000])
    for factor in 0, 1:
        beliefs = language.beliefs(fitted, factor=factor)
        probe = lt.nn.probe(model.activations(fitted)[:, -1], beliefs, tokens=fitted)
        found = lt.nn.steer(model, language, probe, texts, factor=factor)
        assert found.steered < 0.2 * min(found.before, found.control)
        assert np.isnan(found.floor) if chained else found.floor < 0.2 * found.before
    with pytest.raises(ValueError, match="fitted to another factor"):
        lt.nn.steer(model, language, probe, texts, factor=0)


def test_bad_products_are_refused():
    mess3 = lt.zoo.mess3()
    with pytest.raises(ValueError, match="one task for each of the 3 tokens of factor 0"):
        lt.ProductTasks(mess3.tasks, mess3.tasks, chained=True)
    with pytest.raises(ValueError, match="vocabulary would hold"):
        lt.ProductTasks(*[mess3.tasks] * 30)
    with pytest.raises(TypeError, match="but is a Language"):
        lt.ProductTasks(mess3, mess3)
    with pytest.raises(TypeError, match="factor= needs a language of ProductTasks"):
        mess3.beliefs("A", factor=0)
    with pytest.raises(ValueError, match="run from 0 to 0"):
        lt.Language(lt.ProductTasks(mess3.tasks)).beliefs([0], factor=1)
