"""A file of every kind, as format version 1 saved it, must always open. Never rewrite them."""

import json
import re
import shutil
import subprocess
import sys
from pathlib import Path

import jax
import numpy as np
import pytest
from safetensors import safe_open

import lmtheory as lt
from lmtheory._storage import saving
from lmtheory._sweeps.shipping import Parcel

from .families import assert_close

DATA = Path(__file__).parent / "data"
P, Q = [[0.9, 0.1], [0.25, 0.75]], [[0.5, 0.5], [0.0, 1.0]]
RECORDED = {
    "lstm": [-1.099603, -0.959152, -1.259559],
    "gru": [-0.999268, -1.270185, -1.046765],
    "linear": [-0.735145, -1.815025, -1.027976],
    "tied": [-0.949461, -1.27654, -1.096466],
}
DIGEST = "bf40e5fd09fc4ffd"
"""Of a small function, in float64. If it changed, every user's sweep would run again."""


def world():
    atomic = lt.Language(lt.Delimited(lt.NGramTasks([P, Q]), every=3))
    return lt.paths.World(atomic, lt.paths.Markov(P[0], P, 2), query_step=1, query_probs=P)


def reads(*tokens):
    return lambda predictor: predictor.next_log_probs(np.array(tokens))


def weighs(prior):
    return prior.log_prob([[0, 0], [0, 1], [1, 0], [1, 1]])


# What each file was saved from, and a question whose answer depends on all of it.
SAVED = {
    "hmm": (
        lambda: lt.Language(lt.Delimited(lt.HMMTasks(P, [P, Q], [Q, P]), rate=0.2, carry=0.3)),
        reads(0, 1, 2, 1),
    ),
    "edge-hmm": (lambda: lt.Language(lt.EdgeHMMTasks(P[:1], np.array([[P, Q]]) / 2)), reads(0, 1)),
    "table": (lambda: lt.Language(lt.TableTasks([P, [P, Q]]), P[1], eos=1), reads(0)),
    "world": (world, lambda x: x.answer_log_probs(lt.Prompt([(0, 1, 0)], 1))),
    "answers": (lambda: world().as_language(show="answer"), reads(0, 1, 2, 1)),
    "codebook": (lambda: lt.paths.Codebook([[1, 0], [0, 1]], P[0]), weighs),
    "mixture": (
        lambda: lt.paths.Mixture(lt.paths.Stationary(P[0], 2), lt.paths.Product(P), 0.1),
        weighs,
    ),
    "dirichlet": (lambda: lt.DirichletPredictor(2, 1, 0.5), reads(0, 1, 0)),
    "counts": (lambda: lt.CountPredictor([[0, 1], [0, 0], [1]], 2, 0.5), reads(0, 1)),
    "source": (lambda: lt.markov.Source([P, Q], vocabulary=["a", "b"]), lambda x: x.transitions),
}


@pytest.mark.parametrize("name", SAVED)
def test_a_file_answers_as_what_it_was_saved_from(name):
    make, ask = SAVED[name]
    assert_close(ask(lt.load(DATA / f"{name}-v1.safetensors")), ask(make()))


def composed():
    chains = lt.NGramTasks([P, Q])
    return lt.Language(
        lt.UnionTasks(
            lt.DirichletTasks(2, [0, 1], [0.5, 2.0]),
            lt.ContextTreeTasks(2, 2, max_length=8, split=0.25),
            lt.SwitchingTasks(chains, 0.1, P[1]),
            lt.ChangePointTasks(chains, [0.1, 0.2, 0.3, 0.4], P[0]),
        )
    )


def ending():
    atomic = lt.Language(lt.Delimited(lt.NGramTasks([P, Q]), rate=0.1, kinds=P[0]), eos=1)
    return lt.paths.World(atomic, lt.paths.Product(P)).as_language(show="answer")


def priors():
    rg = lt.regression
    parts = [
        rg.Gaussian(2, 0.5, mean=P[0], covariance=P[1]),
        rg.Pool(P, 1.0, P[1]),
        rg.Sparse(2, 1, 0.25),
    ]
    return rg.Mixture(parts, [0.5, 0.25, 0.25])


def guesses(predictor):
    return predictor.predict(P + Q, P[0] + P[1]).mean


ADDED = {
    "ending": (ending, reads(0, 0)),
    "composed": (composed, reads(0, 1, 1)),
    "generated": (lambda: lt.zoo.ginc(concepts=2, entities=2, properties=3), reads()),
    "priors": (priors, guesses),
    "least-squares": (lambda: lt.regression.LeastSquares(), guesses),
    "ridge": (lambda: lt.regression.Ridge(0.5), guesses),
    "averaging": (lambda: lt.regression.Averaging(), guesses),
    "descent": (lambda: lt.regression.GradientDescent(2, 0.25), guesses),
    "neighbours": (lambda: lt.regression.NearestNeighbours(2), guesses),
}
"""The kinds that 0.2.0 added, in the same format."""


@pytest.mark.slow
@pytest.mark.parametrize("name", ADDED)
def test_a_newer_kind_of_file_answers_as_what_it_was_saved_from(name):
    make, ask = ADDED[name]
    assert_close(ask(lt.load(DATA / f"{name}-0.2.0.safetensors")), ask(make()))


@pytest.mark.slow
def test_a_regression_model_gives_the_numbers_that_it_gave():
    for model in (
        lt.load(DATA / "regressor-0.2.0.safetensors"),
        lt.load(DATA / "regression-run-0.2.0.safetensors").model,
    ):
        np.testing.assert_allclose(
            guesses(model), [0.419827, 0.68435, 0.581876, 0.735993], atol=1e-5
        )


def test_a_language_keeps_its_names():
    language = lt.load(DATA / "weather-v1.safetensors")
    assert language.task_names == ("settled", "fickle")
    assert_close(np.exp(language.task_log_likelihoods("sun rain ; rain")), [0.025, 0.4 / 9])


def test_a_constructed_model_still_matches_its_language():
    model = lt.load(DATA / "memorized-v1.safetensors")
    assert lt.exact_error(lt.Language(lt.NGramTasks([P, Q])), model, 3).sup < 1e-6


def test_a_trained_model_gives_the_numbers_that_it_gave():
    model = lt.load(DATA / "training-v1.safetensors").model
    recorded = [-0.931569, -2.118996, -0.721727]
    np.testing.assert_allclose(reads(0, 2, 1, 1)(model)[-1], recorded, atol=1e-5)


def test_a_reader_answers_as_what_it_was_saved_from():
    found, made = lt.load(DATA / "reader-0.3.0.safetensors"), reader()
    assert_close(*(x.posterior(P, P[0]).probs for x in (found, made)))


def reader():
    uneven = lt.regression.Sparse(2, 1, 0.25).with_prior(P[0])
    return lt.extend.Reader([uneven, lt.regression.Pool(Q, 1.0)], P[1])


def test_recurrent_and_tied_models_give_the_numbers_that_they_gave():
    for name, recorded in RECORDED.items():
        model = lt.load(DATA / f"{name}-0.3.0.safetensors")
        np.testing.assert_allclose(reads(0, 2, 1, 1)(model)[-1], recorded, atol=1e-5)


REASONING = {
    "folds": lambda: lt.zoo.permutations(3, 3, show="answer", noise=0.25),
    "subset-chain": lambda: lt.zoo.parity(16, 8, noise=0.25),
    "bayes-net": lambda: lt.zoo.bayes_net(5, held_out=1),
}


@pytest.mark.slow
@pytest.mark.parametrize("name", REASONING)
def test_a_reasoning_task_opens_as_it_was_built(name):
    found, made = lt.load(DATA / f"{name}-0.3.0.safetensors"), REASONING[name]()
    texts = made.sample(jax.random.key(0), 4, 30).tokens
    assert_close(found.log_prob(texts), made.log_prob(texts))


LANGUAGES = {
    "grammar": lambda: lt.grammar("S -> S 'a' [0.25] | [0.75]", "T -> 'b' T | 'a'", max_length=32),
    "product": lambda: lt.Language(
        lt.ProductTasks(
            lt.zoo.recall(1, 2).tasks, lt.zoo.tom_quantum(1, [2, 3, 4]).tasks, chained=True
        )
    ),
    "automata": lambda: lt.zoo.regbench(3, lengths=(1, 4)),
    "tempered": lambda: lt.Language(
        lt.TemperedTasks(lt.DirichletTasks(2, [0, 1], 0.5), [0.5, 2], 0.25, [0.25, 0.75])
    ),
}


@pytest.mark.slow
@pytest.mark.parametrize("name", LANGUAGES)
def test_a_language_opens_as_it_was_built(name):
    found, made = lt.load(DATA / f"{name}-0.3.0.safetensors"), LANGUAGES[name]()
    texts = made.sample(jax.random.key(0), 4, 30).tokens
    assert (found.vocabulary, found.eos) == (made.vocabulary, made.eos)
    assert_close(found.log_prob(texts), made.log_prob(texts))


def labelled():
    pool = lt.classification.Pool(P, [2, 0], 0.25, probs=P[1], num_labels=4)
    return lt.classification.Bursty(pool, 3, pairs=3, share=0.75)


POINTS = {
    "trees": lambda: lt.regression.Trees(2, 2, 0.25),
    "greedy-tree": lambda: lt.regression.GreedyTree(2, signs=True),
    "memorising": lambda: lt.classification.Memorizing(labelled().pool),
    "generalising": lambda: lt.classification.Generalizing(labelled()),
    "bursty": labelled,
    "classifier": lambda: lt.classification.Transformer(
        2, 4, num_labels=3, width=4, depth=1, heads=1, key=jax.random.key(0)
    ),
}


@pytest.mark.slow
@pytest.mark.parametrize("name", POINTS)
def test_a_predictor_of_points_answers_as_what_it_was_saved_from(name):
    found, made = lt.load(DATA / f"{name}-0.3.0.safetensors"), POINTS[name]()
    answers = (jax.tree.leaves(x.predict(P + Q, [2, 2, 2, 0]))[0] for x in (found, made))
    np.testing.assert_allclose(*answers, 1e-6)


def test_a_sweep_finds_the_result_that_it_kept(tmp_path):
    exec("def trial(x): return {'y': x}", space := {})
    name = DIGEST if sys.version_info[:2] == (3, 11) else Parcel(space["trial"]).digest
    shutil.copytree(DATA / "sweep-0.3.0", tmp_path / name)  # Its y is 0.25, which no new run gives.
    assert lt.sweep(space["trial"], {"x": [2]}, tmp_path)["y"].tolist() == [0.25]


def test_every_kind_has_a_file():
    assert lt.load(DATA / "weather-v1.safetensors")  # `load` imports every class.
    kinds = set()
    for path in DATA.glob("*.safetensors"):
        with safe_open(path, "numpy") as file:
            description = json.dumps(json.loads(file.metadata()["description"]))
        kinds |= set(re.findall(r'"kind": "(.*?)"', description))
    ours = {kind for kind, x in saving.FORMATS.items() if x.cls.__module__.startswith("lmtheory.")}
    assert kinds == ours  # The manual's examples register their own.


def test_load_knows_every_kind_in_a_fresh_process():
    """Here, other tests have imported the classes already."""
    code = """
import importlib, pkgutil, lmtheory as lt
from lmtheory._storage.saving import FORMATS
lt.load
known = set(FORMATS)
for module in pkgutil.walk_packages(lt.__path__, "lmtheory."):
    if not module.name.startswith(("lmtheory.__main__", "lmtheory.pretrained", "lmtheory._cli")):
        importlib.import_module(module.name)
assert set(FORMATS) == known, set(FORMATS) - known
"""
    subprocess.run([sys.executable, "-c", code], check=True)
