"""`coherence` against its definition, and readers that are not quite Bayesian."""

from types import SimpleNamespace

import jax
import numpy as np
import pytest
from scipy import integrate

import lmtheory as lt

from . import oracles
from .families import FAMILIES, assert_close, coins, draw, everyday

KEY = jax.random.key(0)


def gaps(law, prefix, eos=None):
    first, size = law(prefix), len(law(prefix))
    ends = np.arange(size) == eos
    pairs = np.array(
        [p * (ends if a == eos or not p else law((*prefix, a))) for a, p in enumerate(first)]
    )
    return abs(pairs.sum(axis=1) - pairs.sum(axis=0)).sum() / 2, abs(pairs - pairs.T).sum() / 2


def check(table, law, texts, prefix="", eos=None, tolerance=1e-10):
    for row, place in enumerate(table["position"]):
        live = [tuple(x[:place]) for x in texts if len(x) >= place and eos not in x[:place]]
        found = table[f"{prefix}martingale"][row], table[f"{prefix}exchange"][row]
        expected = np.mean([gaps(law, x, eos) for x in live], axis=0)
        np.testing.assert_allclose(found, expected, atol=tolerance)


def law_of(predictor):
    def law(prefix):
        text = np.array([[*prefix, *[lt.PAD] * (5 - len(prefix))]])
        return np.exp(np.asarray(predictor.next_log_probs(text), float)[0, -1])

    return law


@everyday("name", FAMILIES, "small-hmm")
def test_a_readers_gaps_are_those_of_the_oracle(name):
    case, prior = draw(name)
    language, oracle = lt.Language(case.tasks(), prior), case.law()
    tokens = language.sample(KEY, 3, 3).tokens.tolist()
    texts = [tokens[0], tokens[1][:1], tokens[2]]
    table = lt.coherence(language, texts)
    assert table["position"].tolist() == [0, 1, 2, 3][: 3 if name == "table" else 4]
    check(table, lambda x: oracles.prediction(oracle, prior, x), texts)


MODELS = {
    "transformer": lambda: lt.nn.Transformer(3, 5, width=8, depth=2, heads=2, key=KEY),
    "lstm": lambda: lt.nn.Recurrent(3, 5, width=8, depth=1, key=KEY),
    "own": lambda: SimpleNamespace(
        next_log_probs=MODELS["transformer"]().next_log_probs, max_length=5
    ),
}


@everyday("name", MODELS, "transformer")
def test_a_models_gaps_are_those_of_its_own_laws(name):
    model, texts = MODELS[name](), [[0, 1, 2, 2, 1], [1], [0, 1, 1, 0]]
    table = lt.coherence(model, texts)
    assert table["position"].tolist() == [0, 1, 2, 3, 4]
    assert table["exchange"].min() > 1e-4
    check(table, law_of(model), texts, tolerance=1e-6)
    some = lt.coherence(model, texts, positions=[3, 1])
    np.testing.assert_allclose(some["exchange"], table["exchange"][[1, 3]], atol=1e-6)


@pytest.mark.slow
def test_the_reader_stands_beside_the_model_and_an_ended_text_stays_ended():
    language = lt.Language(lt.zoo.markov_pool(2, 3).tasks, eos=2).with_execution(
        memory_budget=2**12
    )
    model, texts = lt.DirichletPredictor(3, 1, 0.5), [[0, 1, 2], [1, 1, 0, 0], [2], [0]]
    table = lt.coherence(model, texts, language=language)
    check(table, law_of(model), texts, eos=2)
    check(table, law_of(language), texts, "reader_", eos=2)


def test_a_bayes_reader_of_exchangeable_data_has_no_gaps():
    tokens = coins().sample(KEY, 16, 6).tokens
    table = lt.coherence(lt.DirichletPredictor(2, 0, 0.3), tokens, language=coins())
    assert len(table) == 13
    assert max(np.abs(x).max() for name, x in table.items() if name != "position") < 1e-12


def test_a_martingale_need_not_be_exchangeable():
    cycle = np.array([[0.2, 0.7, 0.1], [0.1, 0.2, 0.7], [0.7, 0.1, 0.2]])
    table = lt.coherence(lt.Language(lt.NGramTasks(cycle[None])), [0], positions=[0])
    assert_close([table["martingale"][0], table["exchange"][0]], [0, 0.6])


def test_bad_input_is_named():
    def broken(tokens):
        rows = np.full((len(tokens), tokens.shape[1] + 1, 2), np.log(0.5))
        rows[:, 1:][np.asarray(tokens) == 1] = np.nan
        return rows

    sure = lt.Language(lt.NGramTasks([[1.0, 0.0]], order=0))
    for call, message in [
        (lambda: lt.coherence(coins(), [0, 1], positions=[3]), "the last is 2"),
        (lambda: lt.coherence(MODELS["lstm"](), [0] * 5, positions=[5]), "two more tokens"),
        (lambda: lt.coherence(MODELS["lstm"](), [0] * 6), "max_length is 5"),
        (lambda: lt.coherence(coins(), [0], positions=[]), "positions"),
        (lambda: lt.coherence(coins(), np.zeros((0, 3), int)), "no texts"),
        (lambda: lt.coherence(coins(), [0], language=lt.zoo.mess3()), "3 tokens"),
        (lambda: lt.coherence(sure, [0, 1]), "No task can"),
        (lambda: lt.coherence(SimpleNamespace(next_log_probs=broken), [0, 0]), "NaN"),
        (lambda: lt.coherence(len, [0]), "next_log_probs"),
        (lambda: jax.jit(lambda x: lt.coherence(coins(), x))(np.zeros(2, int)), "outside jit"),
    ]:
        with pytest.raises((ValueError, TypeError), match=message):
            call()


@pytest.mark.slow
def test_tempered_counts_are_a_tempered_posterior_over_the_bias():
    text, temperature, rate, alphas = [0, 0, 1, 0, 1, 1, 1], 1.7, 0.2, [1.0, 3.0]
    powers = (1 - rate) ** np.arange(len(text))[::-1] / temperature

    def weight(bias, heads):
        density = 0.25 + 0.75 * 30 * (bias * (1 - bias)) ** 2  # Beta(1, 1) and Beta(3, 3).
        return density * np.prod(np.where(text, 1 - bias, bias) ** powers) * bias**heads

    total, heads = (integrate.quad(weight, 0, 1, (x,))[0] for x in (0, 1))
    tasks = lt.TemperedTasks(lt.DirichletTasks(2, 0, alphas), temperature, rate, [0.25, 0.75])
    found = np.exp(lt.Language(tasks).next_log_probs(text)[-1, 0])
    np.testing.assert_allclose(found, heads / total, 1e-7)


@pytest.mark.slow
def test_at_its_defaults_the_tempered_reader_is_the_bayes_reader():
    tasks = lt.UnionTasks(lt.DirichletTasks(3, [0, 1, 2], 0.5), lt.zoo.mess3().tasks)
    tokens = lt.Language(tasks).sample(KEY, 4, 9).tokens
    assert_close(*(lt.Language(x).next_log_probs(tokens) for x in (tasks, lt.TemperedTasks(tasks))))
    with pytest.raises(ValueError, match="counts to weigh"):
        lt.TemperedTasks(lt.DirichletTasks(50, 5, 1.0))
