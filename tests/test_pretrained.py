"""Real prompts: distilgpt2 by name, against one plain forward pass for each text."""

import dataclasses
import functools
import importlib.util
import itertools
import json
import math
import subprocess
import sys
import warnings

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy.special import logsumexp, softmax

import lmtheory as lt

from .networks import near
from .test_cli import invoke

NAME = "distilbert/distilgpt2"
TASKS = {"job": "Professions:\n", "land": "Nationalities of famous people:\n", "none": ""}
SHOWN = ["Tesla was an inventor.", "Curie was Polish."]
TOML = 'query = "Zoë was"\ndemonstrations = ["a b"]\n[tasks]\nx = """\nOne\n"""\ny = "Two"\n'


def needs_torch(test):
    absent = importlib.util.find_spec("transformers") is None
    return pytest.mark.slow(pytest.mark.skipif(absent, reason="needs the extra")(test))


@pytest.fixture(scope="module")
def model():
    return lt.pretrained.Model(NAME)


def plainly(model, *pieces):
    """The log-probabilities of the last piece's tokens."""
    import torch

    each = [model.tokenizer(x, add_special_tokens=False)["input_ids"] for x in pieces]
    ids = [model.tokenizer.eos_token_id, *itertools.chain(*each)]
    with torch.no_grad():
        logits = model.network(torch.tensor([ids], device=model.network.device)).logits
    rows = logits[0].double().log_softmax(-1)
    return np.array([rows[t - 1, ids[t]].item() for t in range(len(ids) - len(each[-1]), len(ids))])


def table(model, *pieces):
    return np.array([plainly(model, header, *pieces).sum() for header in TASKS.values()])


@needs_torch
def test_awkward_texts(model):
    texts = ["a", "ing", "", "the " * 60, "a", " é😀\n", "Two words"]
    headers = ["", "walk", "Professions:\n", "walk"]
    assert len(model.tokenizer("walking")["input_ids"]) == 1
    assert model.tokenizer.pad_token is None
    scores = model.log_probs(headers, texts)
    near(scores, [[plainly(model, header, text).sum() for header in headers] for text in texts])
    near(scores[-1:], model.log_probs(headers, texts[-1:]))
    assert (scores[2] == 0).all()
    assert (np.delete(scores, 2, axis=0) < -0.1).all()


@needs_torch
def test_each_header_is_run_once_and_texts_are_batched(model):
    tokens = []
    hook = model.network.get_input_embeddings().register_forward_hook(
        lambda _, inputs, __: tokens.append(inputs[0].numel())
    )
    model.log_probs(
        ["one two" + " three" * 20, "four" + " five" * 21], [f"{n} is one" for n in range(16)]
    )
    hook.remove()
    assert tokens == [23, 32, 23, 32]


@needs_torch
@pytest.mark.filterwarnings("ignore:The two scorings")
@pytest.mark.parametrize("scoring", ["separate", "whole"])
def test_a_reading(model, scoring):
    prior, lines = np.array([0.5, 0.3, 0.2]), [f"{text}\n" for text in SHOWN]
    spec = lt.pretrained.Spec(TASKS, SHOWN, "Bohr was", prior, [" Danish", " a physicist"])
    reading = lt.pretrained.read(spec, model, scoring=scoring)

    def seen(m):
        return lines[:m] if scoring == "whole" else []

    each = [table(model, *seen(i), line) for i, line in enumerate(lines)]
    joint = [np.log(prior) + sum(each[:m]) + table(model, *seen(m), spec.query) for m in range(3)]
    near(reading.posterior.probs, softmax(joint, axis=1))
    near(reading.posterior.log_evidence, logsumexp(joint, axis=1))
    alone, dominant = np.array([table(model, line) for line in lines]), np.argmax(joint[-1])
    near(reading.log_likelihoods, alone)
    assert reading.flagged.tolist() == ((alone + np.log(prior)).argmax(axis=1) != dominant).tolist()
    assert reading.flagged.any()

    answers = np.array([table(model, *seen(2), spec.query, x) for x in spec.answers])
    near(reading.answers.log_mixture, np.log(np.exp(answers) @ softmax(joint[-1])))
    near(reading.answers.log_dominant, answers[:, dominant])
    near(
        reading.answers.log_plain,
        [plainly(model, *lines, spec.query, x).sum() for x in spec.answers],
    )
    gaps = [
        plainly(model, header, *lines[:m], text) - plainly(model, header, text)
        for header in TASKS.values()
        for m, text in ((1, lines[1]), (2, spec.query))
    ]
    near(reading.phi, np.abs(np.concatenate(gaps)).max())


@needs_torch
def test_warnings_and_edge_cases(model):
    tasks = {"query": "Zq xv wk jj pq.\n" * 3, "example": "Cats purr.\n"}
    with pytest.warns(UserWarning, match="favour 'example'.*outweighs"):
        lt.pretrained.read(lt.pretrained.Spec(tasks, ["Cats purr."], "Zq xv wk jj pq."), model)
    with pytest.warns(UserWarning, match="Start it with a space"):
        lt.pretrained.read(lt.pretrained.Spec(TASKS, query="He was", answers=["wise"]), model)
    empty = lt.pretrained.read(lt.pretrained.Spec(TASKS, prior=[0.5, 0.5, 0]), model)
    near(empty.posterior.probs, [[0.5, 0.5, 0]])
    assert (empty.phi, empty.paths, empty.warnings) == (0, None, ())


@needs_torch
def test_nothing_is_cut(model, monkeypatch):
    for text in ("word " * 1024, "x" * 10**7):
        with pytest.raises(ValueError, match=r"context.* 1,024"):
            model.log_probs(["header"], [text])
    monkeypatch.setattr(model, "context", 24)
    spec = lt.pretrained.Spec(TASKS, SHOWN[:1] * 4, "Bohr was")
    with pytest.warns(UserWarning, match="phi is not measured"):
        assert lt.pretrained.read(spec, model).phi is None
    with pytest.raises(ValueError, match="Nothing is cut"):
        lt.pretrained.read(spec, model, scoring="whole")


@needs_torch
@pytest.mark.filterwarnings("ignore:The demonstrations favour", "ignore:The two scorings")
@pytest.mark.parametrize("scoring", ["separate", "whole"])
def test_choosing_from_a_pool(model, scoring):
    pool = ["Monet was a painter.", "Einstein was German.", "Kant was German."]

    def off(rows):
        spec = lt.pretrained.Spec(TASKS, [SHOWN[0], *(pool[i] for i in rows)], "Bohr was")
        return 1 - lt.pretrained.read(spec, model, scoring=scoring).posterior.probs[-1, 1].item()

    best = [min(itertools.combinations(range(3), size), key=off) for size in range(3)]
    assert off(best[2]) * 1.01 < min(map(off, best[:2]))
    spec = lt.pretrained.Spec(TASKS, SHOWN[:1], "Bohr was", pool=pool)
    lesson = lt.pretrained.choose_demonstrations(
        spec, model, "land", target=off(best[2]) * 1.01, scoring=scoring
    )
    assert (lesson.indices, lesson.reached) == (best[2], True)
    near(lesson.ambiguity, off(best[2]))


@needs_torch
@pytest.mark.filterwarnings("ignore:The demonstrations favour")
def test_the_path_posterior(model):
    shown = [["Curie:", " chemist,", " Polish"], ["Monet:", " painter,", " French"]]
    spec = lt.pretrained.Spec(TASKS, shown, "Bohr:")
    steps = sum(np.array([table(model, x, y), table(model, x, y, z + "\n")]) for x, y, z in shown)
    read = functools.partial(lt.pretrained.read, spec, model, scoring="separate")
    near(read().paths.marginals, softmax(steps, axis=1))
    listed = read(path_prior=lt.paths.Codebook([[0, 1], [1, 0]])).paths
    near(listed.marginals[0, :2], softmax([steps[0, 0] + steps[1, 1], steps[0, 1] + steps[1, 0]]))


def tiny(model, folder, kind, dtype="float32", **options):
    import torch
    import transformers

    sizes = {"hidden_size": 16, "num_hidden_layers": 2, "num_attention_heads": 2, **options}
    config = transformers.AutoConfig.for_model(kind, vocab_size=50257, **sizes)
    torch.manual_seed(0)
    network = transformers.AutoModelForCausalLM.from_config(config)
    network.to(getattr(torch, dtype)).save_pretrained(folder)
    model.tokenizer.save_pretrained(folder)
    return folder


@needs_torch
def test_a_model_stored_in_bfloat16(model, tmp_path):
    options = {"initializer_range": 0.5, "intermediate_size": 16}
    local = lt.pretrained.Model(tiny(model, tmp_path, "llama", "bfloat16", **options))
    assert str(local.network.dtype) == "torch.float32"
    near(
        local.log_probs(["A header"], [" one two"]),
        [[plainly(local, "A header", " one two").sum()]],
    )
    assert str(lt.pretrained.Model(tmp_path, dtype="bfloat16").network.dtype) == "torch.bfloat16"


@needs_torch
def test_inputs_that_outvote_the_outputs_are_named(model, tmp_path):
    tasks = {"inputs": "Zq xv wk: no\nZq xv wk: no\n", "outputs": "Cats: yes\nDogs: yes\n"}
    spec = lt.pretrained.Spec(tasks, [{"input": "Zq xv wk:", "output": "yes"}], "Zq xv wk:")
    for evidence, dominant in ((None, 1), ("all", 0)):
        with pytest.warns(UserWarning, match="outputs favour 'outputs', but the inputs outvote"):
            reading = lt.pretrained.read(spec, model, evidence=evidence)
        assert reading.posterior.dominant[-1] == dominant
    (tmp_path / "spec.json").write_text(json.dumps(dataclasses.asdict(spec)))
    result = invoke("prompt", tmp_path / "spec.json", "--model", NAME)
    parts = lt.pretrained.contributions(spec, model)
    assert all(f"{x[..., 1].sum() - x[..., 0].sum():+.2f}" in result.stdout for x in parts)
    assert "outvote" in result.stderr


@needs_torch
@pytest.mark.filterwarnings("ignore:The demonstrations favour")
def test_scorings_that_disagree_are_named(model):
    """A prior between the two scorings' odds must set them against each other."""
    spec = lt.pretrained.Spec(dict(list(TASKS.items())[:2]), SHOWN, "Bohr was")
    with warnings.catch_warnings(action="ignore"):
        each = [lt.pretrained.read(spec, model, scoring=x) for x in ("separate", "whole")]
    prior = softmax(-np.mean([x.posterior.log_probs[-1] for x in each], axis=0))
    with pytest.warns(UserWarning, match="two scorings disagree"):
        lt.pretrained.read(dataclasses.replace(spec, prior=prior), model)


@needs_torch
def test_models_that_are_refused(model, tmp_path):
    masked = tiny(model, tmp_path / "masked", "bert", intermediate_size=16, initializer_range=0.5)
    own, marker = tiny(model, tmp_path / "own", "gpt2"), tmp_path / "ran"
    deeper = tiny(model, tmp_path / "deeper", "gpt2")
    (own / "code.py").write_text(f"open({str(marker)!r}, 'w').close()")
    routes = {"AutoConfig": "code.Config", "AutoModelForCausalLM": "code.Model"}
    for folder, change in (
        (own, {"model_type": "own", "auto_map": routes}),
        (deeper, {"n_layer": 3}),
    ):
        config = json.loads((folder / "config.json").read_text())
        (folder / "config.json").write_text(json.dumps(config | change))
    for folder, message in [
        (masked, "not causal"),
        (own, "never runs"),
        (deeper, "no weights for"),
        (tmp_path, "no config.json"),
    ]:
        with pytest.raises(ValueError, match=message):
            lt.pretrained.Model(folder)
    assert not marker.exists()
    with pytest.raises(ValueError, match="cannot use the device"):
        lt.pretrained.Model(NAME, device="abacus")


@needs_torch
def test_the_command(model, tmp_path):
    result = invoke("prompt", "einstein", "--model", NAME, "--json", "--task", "nationality")
    record, spec = json.loads(result.stdout), lt.pretrained.Spec.load("einstein")
    near(record["probs"], lt.pretrained.read(spec, model).posterior.probs)
    assert record["tasks"] == list(spec.tasks)
    assert record["dominant"][-1] == "profession"
    assert record["chosen"]["texts"] == [spec.pool[i] for i in record["chosen"]["indices"]]
    odd = {"tasks": {"[red]": "a", "b": "c"}, "demonstrations": [["[b]x", "\x1b[2J"]], "query": "q"}
    (tmp_path / "odd.json").write_text(json.dumps(odd | {"answers": [" [i]"]}))
    shown = invoke("prompt", tmp_path / "odd.json", "--model", NAME).stdout
    assert all(text in shown for text in ("[red]", "[b]x\\x1b[2J", " [i]", "Likeliest paths"))


@pytest.mark.slow
def test_torch_is_not_imported_and_its_absence_is_explained():
    code = (
        "import sys, lmtheory as lt; lt.pretrained.Spec.load('einstein'); "
        "assert 'torch' not in sys.modules; sys.modules['torch'] = None; "
        "from lmtheory._cli.app import main; main()"
    )
    run = subprocess.run(
        [sys.executable, "-c", code, "prompt", "einstein"], capture_output=True, text=True
    )
    (line,) = run.stderr.splitlines()
    assert run.returncode == 1
    assert 'pip install ".[pretrained]"' in line


@pytest.mark.parametrize(
    "data",
    [
        TOML.encode("utf-16"),
        TOML.replace("\n", "\r\n").encode("utf-8-sig"),
        TOML.replace("ë", "e\u0308").encode(),
        json.dumps(
            {"tasks": {"x": "One\n", "y": "Two"}, "query": "Zoë was", "demonstrations": ["a b"]}
        ).encode(),
    ],
)
def test_files_as_people_save_them(data, tmp_path):
    (tmp_path / "spec.txt").write_bytes(data)
    expected = lt.pretrained.Spec({"x": "One\n", "y": "Two"}, ["a b"], "Zoë was")
    assert lt.pretrained.Spec.load(tmp_path / "spec.txt") == expected


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("demos = []\n" + TOML, "nearest known name is 'demonstrations'"),
        ('[tasks]\nx = "a"\nquery = "b"', "query is inside [tasks]"),
        (TOML + 'answers = ["a"]', "answers is inside [tasks]"),
        ('answers = "a"\n' + TOML, "answers must be a list"),
        ('answers = [""]\n' + TOML, "answers[0] is empty"),
        ("prior = [0.5, 0.4]\n" + TOML, "sums to 0.9"),
        ("prior = [1]\n" + TOML, "1 entries for 2 tasks"),
        ("prior = {x = 1, z = 0}\n" + TOML, "Unknown key 'z' in prior"),
        (TOML.replace('["a b"]', '["a", ["b", "c"]]'), "same number of steps"),
        (TOML.replace('"Two"', "2"), "tasks.y must be text"),
        ("chat = true\n" + TOML, "must all be pairs"),
        ('chat = "yes"\n' + TOML, "chat must be true or false"),
        ('template = "{output} {input}"\n' + TOML, "{input} and then {output}"),
        (TOML.replace('"a b"', '{input = "a", label = "b"}'), "Unknown key 'label'"),
        ('pool = {file = "none.csv", input = "x"}\n' + TOML, "no such file"),
        ('{"tasks": {"x": "\\ud800"}, "query": ""}', "surrogate"),
    ],
)
def test_a_bad_file_gets_one_line_before_any_model_is_loaded(text, message, tmp_path):
    (tmp_path / "spec").write_text(text, "utf-8")
    result = invoke("prompt", tmp_path / "spec", "--model", tmp_path)
    (line,) = result.stderr.splitlines()
    assert message in line


@settings(max_examples=200)
@given(
    st.sampled_from(
        ["tasks", "query", "demonstrations", "prior", "answers", "pool", "template", "chat"]
    ),
    st.recursive(
        st.none() | st.booleans() | st.floats() | st.integers() | st.text(max_size=3),
        lambda x: st.lists(x, max_size=3) | st.dictionaries(st.sampled_from("xyz"), x),
        max_leaves=4,
    ),
)
def test_any_value_is_read_or_refused(tmp_path, key, value):
    path = tmp_path / "spec.json"
    path.write_text(json.dumps({"tasks": {"x": "a", "y": "b"}, "query": "q", key: value}))
    try:
        outcome = lt.pretrained.Spec.load(path)
    except ValueError as error:
        outcome = str(error)
    if isinstance(outcome, str):
        assert outcome.startswith(str(path))
    else:
        assert outcome.prior is None or math.isclose(sum(outcome.prior), 1)


CSV = 'id,text,label\n1,"Fine, é",1\n2,"Say ""no""\ntwice",0\n'
LINES = '{"text": "Fine, é", "label": 1}\n\n{"Label": "0", "text": "Say \\"no\\"\\ntwice"}\n'


@pytest.mark.parametrize(
    "data",
    [
        CSV.replace("\n", "\r\n").encode("utf-8-sig"),
        CSV.replace("é", "e\u0301").encode("utf-16"),
        'sep=;\nReviews;;\n\nText ; LABEL;\nFine, é; 1 ;\n;;\n"Say ""no""\ntwice";0;'.encode(),
        'label\ttext\n1\tFine, é\nlabel\ttext\n0\t"Say ""no""\ntwice"\n'.encode(),
        LINES.encode(),
        ("[" + LINES.replace("\n\n", ",") + "]").encode(),
    ],
)
def test_demonstrations_from_a_file(data, tmp_path):
    (tmp_path / "rows").write_bytes(data)
    source = {"file": "rows", "input": "text", "output": "label"}
    spec = {"tasks": {"x": "a"}, "query": "q", "demonstrations": source, "pool": source}
    (tmp_path / "spec.json").write_text(json.dumps(spec))
    found = lt.pretrained.Spec.load(tmp_path / "spec.json")
    pairs = {"input": "Fine, é", "output": "1"}, {"input": 'Say "no"\ntwice', "output": "0"}
    assert found.demonstrations == found.pool == pairs
    texts = lt.pretrained.load_demonstrations(tmp_path / "rows", "text")
    assert texts == [pair["input"] for pair in pairs]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (CSV + "3,Good, not great,1\n", "line 5: this row has 4 cells"),
        (CSV + '3,"Cut off', "line 5: this row is not valid CSV"),
        (CSV + "3,Good,\n", "line 5: 'label' is empty"),
        (CSV.replace("label", "labels"), "no column 'label'. The nearest known name is 'labels'"),
        (CSV.replace("id", "text"), "two columns called 'text'"),
        ("text,label\n", "holds no demonstrations"),
        (LINES + '{"text": "a", "label": null}', "line 4: 'label' is empty"),
        (LINES + '{"text": ["a"], "label": 1}', "must be text"),
        (LINES + '{"text": "a"}', "line 4: there is no field 'label'"),
    ],
)
def test_a_bad_file_of_demonstrations_names_its_fault(text, message, tmp_path):
    (tmp_path / "rows").write_text(text, "utf-8")
    with pytest.raises(ValueError, match=message):
        lt.pretrained.load_demonstrations(tmp_path / "rows", "text", "label")
