"""Seeded fuzzing of the readers: a file gives a usable object, or one line that names the file.

`LMTHEORY_FUZZ=50 pytest tests/test_fuzz.py -m ""` tries 50 times as many files.
"""

import copy
import functools
import json
import math
import os
import random
import tomllib
import tracemalloc
import unicodedata

import equinox as eqx
import jax
import numpy as np
import pytest

import lmtheory as lt
from lmtheory._interface.tasks import AbstractTasks
from lmtheory._io.sequences import read_sequences
from lmtheory._storage import container, saving

from .families import draw, everyday
from .test_files import DATA, OTHER_FAMILIES, WEATHER

SCALE = int(os.environ.get("LMTHEORY_FUZZ", "1"))

NUMBERS = [0, 1, 2, 3, -1, 64, 10**6, 10**9, 2**31 - 1, 2**63, -(10**30), 10**400]
NUMBERS += [0.5, 1.0, -0.0, 1e-320, 1e308, math.nan, math.inf, -math.inf]
TEXTS = ["", " ", "a", "a b", "sun", ";", "1/3", "1/0", "1e999", "a\nb", "\x1b[2J", "\ud800"]
TEXTS += ["x" * 5000, "hmm", "ngram", "roles", "transformer", "float16", "int8", "paper"]
DEEP = functools.reduce(lambda inner, _: [inner], range(150), [])
OTHERS = [None, True, False, [], {}, [[]], [0], [1, 1], ["a", "a"], {"a\nb": {}}, DEEP]
SPLICES = [*(bytes([byte]) for byte in b"\0\r\n\t \"'\\[]{},.=#-0\xff"), b"\xef\xbb\xbf", b"e999"]
SPLICES += [b"9" * 5000, b"[" * 5000, b'{"a":' * 5000, b".a" * 5000, b"\\ud800", b"\xe2\x80\xa8"]


def damaged(rng, data):
    """The bytes with one cut, flip, gap, repeat or insertion."""
    start = rng.randrange(len(data))
    stop = start + rng.choice([1, 2, 8, 40])
    return rng.choice(
        [
            data[:start],
            data[:start] + bytes([data[start] ^ 1 << rng.randrange(8)]) + data[start + 1 :],
            data[:start] + data[stop:],
            data[:stop] + data[start:],
            data[:start] + rng.choice(SPLICES) + data[start:],
            data[:start] + data[rng.randrange(len(data)) :][: stop - start] + data[stop:],
        ]
    )


def places(node):
    if isinstance(node, dict | list):
        for key in list(node) if isinstance(node, dict) else range(len(node)):
            yield node, key
            yield from places(node[key])


def changed(rng, document):
    """The document with one value replaced, wrapped, moved, renamed or dropped."""
    document = json.loads(json.dumps(document))
    everywhere = list(places(document))
    (node, key), (other, other_key) = rng.choices(everywhere, k=2)
    match rng.randrange(9):
        case 0:
            del node[key]
        case 1:
            node[key] = [node[key]] * rng.choice([1, 2])
        case 2:
            node[key] = copy.deepcopy(other[other_key])
        case 3 if isinstance(node, dict):
            node[rng.choice(TEXTS)] = node.pop(key)
        case 4 | 5 | 6 if isinstance(node[key], int | float | None):
            node[key] = rng.choice(NUMBERS)
        case _:
            node[key] = rng.choice(rng.choice([NUMBERS, TEXTS, OTHERS]))
    return document


def changed_tensors(rng, tensors):
    """The tensors with one dropped, or given another shape, type or entry."""
    name = rng.choice(sorted(tensors))
    x = np.array(tensors[name])
    with np.errstate(all="ignore"):
        match rng.randrange(8):
            case 0:
                return {key: value for key, value in tensors.items() if key != name}
            case 1:
                x = x.astype(rng.choice(["f2", "f4", "f8", "i1", "i4", "i8", "u8", "?"]))
            case 2:
                x = rng.choice([x.T, x[None], x.ravel(), x.sum(), tensors[rng.choice([*tensors])]])
            case 3 if x.ndim:
                axis = rng.randrange(x.ndim)
                x = rng.choice([np.delete(x, -1, axis), x.repeat(2, axis), x.take([0], axis)])
            case 4:
                x = np.zeros(rng.choice([(0,), (10**9, 0), (0, 10**9), (10**9, 0, 0)]), x.dtype)
            case _:
                values = [0, 1, -1, 2**31 - 1, math.nan, math.inf, -math.inf, 0.004]
                x.flat[rng.randrange(x.size)] += np.array(rng.choice(values)).astype(x.dtype)
    return tensors | {name: np.asarray(x)}


def as_toml(node, top=True) -> str:
    if isinstance(node, dict):
        pairs = [f"{json.dumps(key)} = {as_toml(value, False)}" for key, value in node.items()]
        return "\n".join(pairs) if top else "{" + ", ".join(pairs) + "}"
    if isinstance(node, list):
        return "[" + ", ".join(as_toml(item, False) for item in node) + "]"
    if node is None:
        return "1979-05-27"  # TOML has no null, and JSON no dates.
    return repr(node) if isinstance(node, float) else json.dumps(node)


def attempt(read, path):
    """What `read` gives, or None after a proper refusal. Neither may take much host memory."""
    tracemalloc.start()
    try:
        return read(path)
    except ValueError as error:
        message = str(error)
    finally:
        peak = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
        assert peak < 2**29
    assert str(path) in message
    assert message.isprintable(), message
    assert len(message) < 1000
    return None


def fuzz(cases, write, read, check, path):
    """How many of `cases` files were accepted. One that fails is left at `path`."""
    accepted, cases = 0, cases * SCALE
    for seed in range(cases):
        write(random.Random(seed))
        try:
            thing = attempt(read, path)
            if thing is not None:
                check(thing)
        except Exception as error:
            error.add_note(f"Seed {seed}, file {path}")
            raise
        accepted += thing is not None
    assert accepted < cases
    return accepted


def assert_laws(log_probs):
    np.testing.assert_allclose(np.exp(np.asarray(log_probs, float)).sum(axis=-1), 1, atol=2e-4)


def assert_usable(thing):
    """Ask it the first thing that a user would, unless its own size makes that a large job."""
    if isinstance(thing, lt.nn.Training):
        assert isinstance(thing.settings, dict)
        assert all(isinstance(step, int) for step in (thing.step, *thing.snapshots))
        models = thing.model if isinstance(thing.model, tuple) else (thing.model,)
        assert_usable(models[0])
    elif isinstance(thing, AbstractTasks):
        assert_usable(lt.Language(thing))
    elif isinstance(thing, lt.Language):
        assert_laws(thing.log_prior)
        rows = np.asarray(thing.next_log_probs([0, 0, 0], throw=False))
        assert_laws(rows[0])
        assert_laws(rows[np.isfinite(rows).any(axis=-1)])
    elif isinstance(thing, lt.paths.World):
        assert_usable(thing.prior)
        assert thing.posterior(lt.Prompt([], query=[0]), throw=False).log_evidence <= 1e-9
    elif isinstance(thing, lt.paths.AbstractPrior):
        assert thing.steps <= saving.MAX_STEPS
        if thing.steps * thing.num_tasks < 1000:
            total = thing.posterior(np.zeros((thing.steps, thing.num_tasks))).log_evidence
            assert abs(total) < 2e-4
    elif isinstance(thing, lt.markov.Source):
        np.testing.assert_allclose(thing.transitions.sum(axis=-1), 1)
        assert thing.decode(np.zeros(1, int))
    elif thing.vocab_size < 1000:
        assert_laws(thing.next_log_probs([0][: getattr(thing, "max_length", 1)]))


def written(rng, documents, suffix):
    """One of the documents, spoilt in its structure or in its bytes."""
    document, dump = rng.choice(documents), as_toml if suffix == ".toml" else json.dumps
    if rng.random() < 0.6:
        return dump(changed(rng, document)).encode()
    return damaged(rng, dump(document).encode(rng.choice(["utf-8", "utf-8", "utf-16"])))


def language_documents():
    documents = [tomllib.loads(WEATHER)]
    for spec in OTHER_FAMILIES:
        top = {key: value for key, value in spec.items() if key != "task"}
        documents.append(top | {"vocabulary": ["a", "b"], "tasks": {"only": spec["task"]}})
    documents[1] |= {"eos": "b"}
    documents[3] |= {"delimiter": "|", "delimited": {"rate": 0.25, "carry": "1/2"}}
    return documents


@everyday("suffix", [".toml", ".json"], ".toml")
def test_hand_written_languages(suffix, tmp_path):
    path, documents = tmp_path / f"language{suffix}", language_documents()

    def write(rng):
        path.write_bytes(written(rng, documents, suffix))

    assert fuzz(100, write, lt.load, assert_usable, path)


@pytest.mark.parametrize("suffix", [".toml", ".json"])
def test_prompt_specs(suffix, tmp_path):
    path = tmp_path / f"spec{suffix}"
    plain = {"query": "q", "demonstrations": ["d", "é"], "answers": [" a"], "pool": ["p"]}
    plain |= {"prior": {"one": 0.25, "two": "3/4"}, "tasks": {"one": "1:\n", "two": "2:\n"}}
    documents = [plain, plain | {"demonstrations": [["x", "y"], ["", "z"]], "prior": [0.5, 0.5]}]

    def check(spec):
        parts = [spec.query, *spec.tasks, *spec.tasks.values(), *spec.answers]
        for text in jax.tree.leaves([parts, spec.demonstrations, spec.pool]):
            assert unicodedata.is_normalized("NFC", text.encode().decode())
        if spec.prior is not None:
            assert (len(spec.prior), sum(spec.prior)) == (len(spec.tasks), pytest.approx(1))

    def write(rng):
        path.write_bytes(written(rng, documents, suffix))

    assert fuzz(150, write, lt.pretrained.Spec.load, check, path)


@pytest.mark.parametrize("form", ["text", "lines", "array"])
def test_sequence_files(form, tmp_path):
    path, language = tmp_path / "sequences", lt.load(DATA / "weather.toml")
    lines = ["sun rain ; brûme", "rain", "sun  sun\t;"]
    records = [{"text": line, "id": [i]} for i, line in enumerate(lines)]
    dump = {
        "text": lambda records: "\n".join(lines),
        "lines": lambda records: "\n".join(map(json.dumps, records)),
        "array": lambda records: json.dumps(records, indent=1),
    }[form]

    def write(rng):
        if form != "text" and rng.random() < 0.5:
            path.write_text(dump(changed(rng, records)))
        else:
            path.write_bytes(damaged(rng, dump(records).encode()))

    def read(path):
        with path.open("rb") as file:
            return read_sequences(file, str(path), language)

    def check(sequences):
        """No token is lost or made up, by a plainer reading of the same file."""
        text = path.read_text("utf-8-sig").replace("\n\ufeff", "\n").removesuffix("\x1a")
        texts = [line for line in text.split("\n") if line.strip()]
        if text.lstrip()[0] in "[{":
            whole = text.lstrip()[0] == "["
            items = json.loads(text.strip()) if whole else objects(text)
            texts = [item["text"] if isinstance(item, dict) else item for item in items]
        assert [language.decode(x) for x in sequences] == [" ".join(x.split()) for x in texts]

    assert fuzz(150, write, read, check, path)


def objects(text):
    while text := text.strip():
        value, end = json.JSONDecoder().raw_decode(text)
        yield value
        text = text[end:]


def world(**options):
    tasks = lt.Delimited(lt.NGramTasks([[0.9, 0.1], [0.2, 0.8]], order=0), every=3)
    return lt.paths.World(lt.Language(tasks), lt.paths.Codebook([[0, 1], [1, 1]]), **options)


def family(name):
    return lambda: lt.Language(draw(name)[0].tasks())


CHAIN = [[0.5, 0.5], [0.1, 0.9]]
SAVED = {
    "weather": lambda: lt.load(DATA / "weather.toml"),
    "table": family("table"),
    "hmm": lambda: lt.Delimited(lt.HMMTasks([[1, 0]], [CHAIN], [CHAIN]), rate=0.2, carry=0.5),
    "edge-hmm": lambda: lt.zoo.mess3().tasks,
    "product": lambda: lt.paths.Product(CHAIN),
    "mixture": lambda: lt.paths.Mixture(
        lt.paths.Stationary([0.5, 0.5], 2), lt.paths.Markov([0.5, 0.5], CHAIN, 2), 0.1
    ),
    "world": lambda: world(query_step=1, query_probs=CHAIN),
    "paths": lambda: world().as_language(),
    "hidden-paths": lambda: world().as_language(show="answer"),
    "dirichlet": lambda: lt.DirichletPredictor(3, 1, 0.5),
    "counts": lambda: lt.CountPredictor([[0, 1], [1, 1]], 2, 0.5),
    "source": lambda: lt.markov.Source(CHAIN, vocabulary=["a", "b"]),
    "transformer": lambda: lt.load(DATA / "training-v1.safetensors").model,
    "recurrent": lambda: lt.load(DATA / "linear-0.3.0.safetensors"),
    "tied": lambda: lt.load(DATA / "tied-0.3.0.safetensors"),
    "folds": lambda: lt.load(DATA / "folds-0.3.0.safetensors"),
    "subset-chain": lambda: lt.load(DATA / "subset-chain-0.3.0.safetensors"),
    "bayes-net": lambda: lt.load(DATA / "bayes-net-0.3.0.safetensors"),
    "training": lambda: lt.load(DATA / "training-v1.safetensors"),
}


@everyday("kind", SAVED, "weather", "source")
def test_saved_files_with_a_right_checksum(kind, tmp_path):
    path = tmp_path / "saved"
    description, tensors = saving.describe(SAVED[kind]())

    def write(rng):
        if rng.random() < 0.6:
            container.write(path, changed(rng, description), tensors)
        else:
            container.write(path, description, changed_tensors(rng, tensors))

    assert fuzz(20, write, lt.load, assert_usable, path)


@pytest.mark.parametrize("name", ["weather-v1", "training-v1"])
def test_damaged_bytes_never_load_as_something_else(name, tmp_path):
    original, path = DATA / f"{name}.safetensors", tmp_path / "saved"
    data, expected = original.read_bytes(), saving.describe(lt.load(original))

    def check(thing):
        assert eqx.tree_equal(saving.describe(thing), expected)

    fuzz(200, lambda rng: path.write_bytes(damaged(rng, data)), lt.load, check, path)
