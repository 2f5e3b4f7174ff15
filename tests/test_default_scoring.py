"""Whole scoring is the default: what it gives, what it costs, and a prompt that is too long."""

import dataclasses
import json

import numpy as np
import pytest
from scipy.special import log_softmax

import lmtheory as lt

from . import networks
from .networks import eager, near, taken
from .test_cli import invoke

pytestmark = [*networks.needs_torch, pytest.mark.filterwarnings("ignore::UserWarning")]

LINES = [f"{i}: x{i * i}" for i in range(40)]
SPEC = lt.pretrained.Spec({"x": "Go.\n", "y": "Stop.\n"}, LINES[:3], "q:", pool=LINES[3:5])


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("tiny")
    return networks.save(folder, family="bytes-bos", max_position_embeddings=400)


@pytest.fixture(scope="module")
def model(folder):
    return lt.pretrained.Model(folder)


def test_every_function_scores_the_whole_prompt_by_default(model):
    def results(**options):
        return [
            lt.pretrained.read(SPEC, model, **options).posterior.log_probs[-1].min(),
            lt.pretrained.contributions(SPEC, model, **options).inputs.sum(),
            lt.pretrained.choose_demonstrations(SPEC, model, 0, size=1, **options).log_ambiguity,
        ]

    assert results() == results(scoring="whole")
    assert np.not_equal(results(), results(scoring="separate")).all()


def test_the_command_scores_the_whole_prompt_and_says_what_it_searched(folder, tmp_path):
    (tmp_path / "spec.json").write_text(json.dumps(dataclasses.asdict(SPEC)))
    command = "prompt", tmp_path / "spec.json", "--model", folder
    record = json.loads(invoke(*command, "--task", "x", "--repeats", "--json").stdout)
    assert record["scoring"] == "whole"
    assert record["chosen"]["searched"].endswith("a pool of 2, with repeats, by whole scoring")
    assert "without repeats" in " ".join(invoke(*command, "--task", "x").stdout.split())
    assert "--task" in invoke(*command, "--repeats").stderr


def test_a_prompt_that_is_too_long_is_scored_in_parts_and_says_so(model):
    spec = dataclasses.replace(SPEC, demonstrations=LINES * 2, answers=[" a"])
    with pytest.warns(UserWarning, match="each part is scored alone"):
        reading = lt.pretrained.read(spec, model)
    expected = lt.pretrained.read(spec, model, scoring="separate")
    near(reading.posterior.log_probs, expected.posterior.log_probs)
    assert reading.scoring == "separate"
    assert np.isfinite(reading.answers.log_mixture).all()
    assert np.isnan(reading.answers.log_plain).all()
    with pytest.warns(UserWarning, match="each part is scored alone"):
        near(lt.pretrained.contributions(spec, model).inputs, expected.log_likelihoods)
    with pytest.warns(UserWarning, match="each part is scored alone"):
        lesson = lt.pretrained.choose_demonstrations(spec, model, "x", size=1)
    assert lesson.searched.endswith("by separate scoring")


@pytest.mark.parametrize(
    ("kind", "options"), [("llama", {}), ("mistral", {"sliding_window": 20}), ("gpt2", {})]
)
def test_prompts_that_open_alike_share_their_passes(kind, options, tmp_path, monkeypatch):
    from lmtheory.pretrained import _forward

    monkeypatch.setattr(_forward, "_LOGITS_AT_ONCE", 50 * 340)
    model = networks.model(tmp_path, kind, "bytes-bos", dtype="float64", **options)
    laws, read = eager(tmp_path, "float64"), []
    embedding = model.network.get_input_embeddings()
    with embedding.register_forward_hook(lambda _, x, __: read.append(x[0].numel())):
        reading = lt.pretrained.read(dataclasses.replace(SPEC, demonstrations=LINES), model)

    def ids(text):
        return model.tokenizer(text)["input_ids"]

    texts = ["".join(f"{x}\n" for x in LINES[:m]) + "q:" for m in range(len(LINES) + 1)]
    headers = SPEC.tasks.values()
    joint = [[taken(laws, ids(h + x))[len(ids(h)) :].sum() for h in headers] for x in texts]
    near(reading.posterior.log_probs, log_softmax(joint, axis=1))
    assert sum(read) < sum(len(ids(h + x)) for h in headers for x in texts) / 3

    predictor, tokens = model.as_predictor(["x", "y"]), np.tri(20, 30, 10, dtype=int)
    words = np.array(ids("xy")[1:])
    expected = [log_softmax(laws([1, *words[row]])[:, words], axis=1) for row in tokens]
    near(predictor.next_log_probs(tokens), expected)
