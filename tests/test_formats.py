"""A file of every kind, as format version 1 saved it, must always open. Never rewrite them."""

import json
import re
from pathlib import Path

import numpy as np
import pytest
from safetensors import safe_open

import lmtheory as lt
from lmtheory._storage import saving

from .families import assert_close

DATA = Path(__file__).parent / "data"
P, Q = [[0.9, 0.1], [0.25, 0.75]], [[0.5, 0.5], [0.0, 1.0]]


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


def test_every_kind_has_a_file():
    assert lt.load(DATA / "weather-v1.safetensors")  # `load` imports every class.
    kinds = set()
    for path in DATA.glob("*.safetensors"):
        with safe_open(path, "numpy") as file:
            description = json.dumps(json.loads(file.metadata()["description"]))
        kinds |= set(re.findall(r'"kind": "(.*?)"', description))
    assert kinds == set(saving.FORMATS)
