"""A prompt in parts is scored in the ids that it has as one text."""

import itertools

import numpy as np
import pytest

import lmtheory as lt

from . import networks
from .networks import eager, near, taken

pytestmark = networks.needs_torch

NAME = "distilbert/distilgpt2"
HEADER = "Capitals:\n\n"


@pytest.fixture(scope="module")
def model():
    return lt.pretrained.Model(NAME)


@pytest.fixture(scope="module")
def as_one(model):
    """The log-probability of each piece, from one pass over the whole text and by its offsets."""
    laws = eager(NAME)

    def as_one(*pieces):
        found = model.tokenizer("".join(pieces), return_offsets_mapping=True)
        values = taken(laws, [model.tokenizer.eos_token_id, *found["input_ids"]])[1:]
        ends = list(itertools.accumulate(map(len, pieces)))
        stops = [stop for _, stop in found["offset_mapping"]]
        assert set(ends) <= set(stops)
        return np.bincount(np.searchsorted(ends, stops), values)

    return as_one


def test_a_header_that_ends_in_a_blank_line(model, as_one):
    assert len(model.tokenizer("\n\n")["input_ids"]) == 1
    texts = ["France: Paris", " France", "é😀 too"]
    near(model.log_probs([HEADER], texts)[:, 0], [as_one(HEADER, text)[1] for text in texts])


@pytest.mark.parametrize("scoring", ["separate", "whole"])
def test_a_template_that_ends_in_a_blank_line(scoring, model, as_one):
    pairs = [{"input": "France", "output": "Paris"}, {"input": "Peru", "output": "Lima"}]
    spec = lt.pretrained.Spec({"x": HEADER}, pairs, "Italy", template="{input}: {output}\n\n")
    first, second = ("France:", " Paris\n\n"), ("Peru:", " Lima\n\n")
    if scoring == "whole":
        expected = as_one(HEADER, *first, *second, "Italy:")[1:5]
    else:
        expected = np.concatenate([as_one(HEADER, *x, "Italy:")[1:3] for x in (first, second)])
    parts = lt.pretrained.contributions(spec, model, scoring=scoring)
    near(np.hstack([parts.inputs, parts.outputs]).ravel(), expected)


def test_a_cut_inside_a_token_leaves_the_other_pieces_as_in_the_whole_text(model):
    texts, speller = (HEADER, "I am walk", "ing\n\n", "Go"), model._speller
    found = speller.together(texts, [speller.within(text) for text in texts])
    words = [[model.tokenizer.decode(i) for i in ids] for ids in found]
    assert words[0][-2:] == ["\n", "\n"]
    assert words[1:] == [["I", " am", " walk"], ["ing", "\n", "\n"], ["Go"]]


def test_a_trailing_space_goes_with_the_word_after_it(model, as_one):
    expected = as_one("France:", " Paris")
    near(model.log_probs(["France: "], ["Paris"]), [expected[1:]])
    spec = lt.pretrained.Spec({"x": ""}, query="France: ", answers=["Paris"])
    reading = lt.pretrained.read(spec, model)
    near(reading.answers.log_plain, expected[1:])
    near(reading.posterior.log_evidence, expected[:1])


def test_a_predictor_s_prefix_that_ends_in_a_blank_line(model, as_one):
    predictor = model.as_predictor(["A", "B"], prefix=HEADER)
    expected = np.array([as_one(HEADER, word)[1] for word in "AB"])
    near(predictor.next_log_probs([0])[0], expected - np.logaddexp(*expected))


def test_the_mass_outside_comes_from_the_same_pass(model):
    predictor, passes = model.as_predictor([" a", " b"]), []
    tokens, others = np.array([[0, 1, 1], [1, 0, -1]]), np.array([[1, 1, 1], [1, 0, -1]])
    expected = [model.as_predictor([" a", " b"]).outside(x) for x in (tokens, others)]
    with model.network.register_forward_hook(lambda *_: passes.append(1)):
        predictor.next_log_probs(tokens)
        before = len(passes)
        near(predictor.outside(tokens), expected[0])
        assert len(passes) == before
    assert expected[0].shape == (2, 4)
    np.testing.assert_allclose(predictor.outside(others), expected[1], atol=1e-6)


@pytest.mark.parametrize("scoring", ["separate", "whole"])
@pytest.mark.filterwarnings("ignore::UserWarning")
def test_choosing_with_repeats_and_headers_that_say_nothing(scoring, tmp_path):
    model, pool = networks.model(tmp_path), ["a b", "walk"]

    def off(tasks, shown):
        spec = lt.pretrained.Spec(tasks, [pool[i] for i in shown], "c")
        return lt.pretrained.read(spec, model, scoring=scoring).posterior.probs[-1, 1].item()

    tasks = {"x": "Go.\n", "y": "Go:\n"}
    spec = lt.pretrained.Spec(tasks, query="c", pool=pool)
    options = {"size": 3, "scoring": scoring, "repeats": True}
    lesson = lt.pretrained.choose_demonstrations(spec, model, "x", **options)
    each = {x: off(tasks, x) for x in itertools.combinations_with_replacement(range(2), 3)}
    assert lesson.indices == min(each, key=each.get)
    near(lesson.log_ambiguity, np.log(each[lesson.indices]))
    assert lesson.searched.endswith(f"with repeats, by {scoring} scoring")
    near(off({"x": "Go.\n", "y": "Go.\n"}, lesson.indices), 0.5)
