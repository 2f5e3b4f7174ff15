"""Saved objects and hand-written languages."""

import contextlib
import errno
import io
import json
import os
import signal
import subprocess
import sys
import tempfile
import tomllib
from pathlib import Path

import equinox as eqx
import jax
import numpy as np
import pytest
import safetensors.numpy
from hypothesis import given, settings
from hypothesis import strategies as st

import lmtheory as lt
from lmtheory._io import sequences
from lmtheory._numerics.logspace import with_x64
from lmtheory._storage import container, saving
from lmtheory._text import documents

from .families import FAMILIES, assert_close, coins, draw

DATA = Path(__file__).parent / "data"
WEATHER = (DATA / "weather.toml").read_text("utf-8")


@pytest.fixture
def saved(tmp_path):
    lt.save(coins(), tmp_path / "coins.safetensors")
    return tmp_path / "coins.safetensors"


@pytest.mark.parametrize("name", [name for name in FAMILIES if not name.startswith("own")])
def test_a_saved_language_comes_back_bit_for_bit(name, dtype, tmp_path):
    case, prior = draw(name)
    tasks = case.tasks()
    names = ["<script>", "[red]", "é", "=1+1", "|"][: tasks.vocab_size]
    language = lt.Language(tasks, prior, vocabulary=names, task_names=["a b", "$x$", "c"], eos=0)
    lt.save(language, tmp_path / "file")
    assert eqx.tree_equal(lt.load(str(tmp_path / "file")), language, typematch=True)


def test_other_things_can_be_saved(tmp_path):
    for thing in (coins().tasks, lt.DirichletPredictor(3, 2, 0.5)):
        lt.save(thing, tmp_path / "file")
        assert eqx.tree_equal(lt.load(tmp_path / "file"), thing)


def test_a_file_opens_in_the_other_precision(tmp_path):
    lt.save(lt.Language(lt.NGramTasks([[1, 1e-60]])), tmp_path / "wide")
    with with_x64(False):
        narrow = lt.load(tmp_path / "wide")
        assert narrow.log_prob([1]) == pytest.approx(np.log(1e-60))
        lt.save(narrow, tmp_path / "narrow")
    assert lt.load(tmp_path / "narrow").log_prior.dtype == np.float64


def test_what_cannot_be_saved_leaves_the_file_alone(saved):
    before = saved.read_bytes()
    with pytest.raises(TypeError, match="Urn cannot be saved"):
        lt.save(lt.Language(draw("own")[0].tasks()), saved)
    with pytest.raises(ValueError, match=r"(?i)holds nan"):
        lt.save(jax.tree.map(lambda leaf: leaf * np.nan, coins()), saved)
    with pytest.raises(ValueError, match="hand-written"):
        lt.save(coins(), saved.with_suffix(".toml"))
    assert saved.read_bytes() == before
    assert list(saved.parent.iterdir()) == [saved]


def test_a_file_cut_off_anywhere_says_so(saved):
    whole = saved.read_bytes()
    for size in range(len(whole)):
        saved.write_bytes(whole[:size])
        with pytest.raises(ValueError, match="cut off"):
            lt.load(saved)


def test_a_flipped_bit_is_never_misread(saved):
    whole = saved.read_bytes()
    for place in range(len(whole)):
        saved.write_bytes(whole[:place] + bytes([whole[place] ^ 1]) + whole[place + 1 :])
        with contextlib.suppress(ValueError):
            assert eqx.tree_equal(lt.load(saved), coins())


def test_newer_and_foreign_files_say_so(saved, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(container, "VERSION", container.VERSION + 1)
        lt.save(coins(), saved)
    with pytest.raises(ValueError, match="newer format version 2"):
        lt.load(saved)
    for data in (safetensors.numpy.save({"x": np.ones(1)}), WEATHER.encode()):
        saved.write_bytes(data)
        with pytest.raises(ValueError, match=r"not written by lt\.save"):
            lt.load(saved)


@pytest.mark.skipif(not hasattr(signal, "SIGKILL"), reason="needs SIGKILL")
def test_a_process_killed_while_saving_leaves_the_earlier_file(saved):
    script = (
        "import os, signal, sys, lmtheory as lt\n"
        "os.fsync = lambda _: os.kill(os.getpid(), signal.SIGKILL)\n"
        "lt.save(lt.zoo.mess3(), sys.argv[1])"
    )
    assert subprocess.run([sys.executable, "-c", script, saved]).returncode == -signal.SIGKILL
    assert eqx.tree_equal(lt.load(saved), coins())


def load_text(tmp_path, text, suffix=".toml", encoding="utf-8"):
    (tmp_path / f"language{suffix}").write_bytes(text.encode(encoding))
    return lt.load(tmp_path / f"language{suffix}")


def test_a_hand_written_chain():
    language = lt.load(DATA / "weather.toml")
    assert language.vocabulary == ("sun", "rain", "brûme", ";")
    assert_close(language.prior, [0.75, 0.25])
    assert_close(np.exp(language.task_log_likelihoods("sun rain ; rain")), [0.025, 0.4 / 9])


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16", "utf-16-be", "utf-32"])
@pytest.mark.parametrize("suffix", [".toml", ".JSON"])
def test_language_files_as_people_save_them(tmp_path, suffix, encoding):
    text = WEATHER if suffix == ".toml" else json.dumps(tomllib.loads(WEATHER), indent=1)
    text = text.replace("\n", "\r\n\r\n").replace("û", "u\u0302", 1).replace(" = ", "\t=  ")
    language = load_text(tmp_path, text, suffix, encoding)
    assert eqx.tree_equal(language, lt.load(DATA / "weather.toml"))


OTHER_FAMILIES = [
    {
        "family": "ngram",
        "order": 2,
        "task": {
            "initial": {"a b": 0.6, "b": {"b": 0.4}},
            "transitions": {"a a": [1, 0], "a b": {"a": 0.5, "b": 0.5}, "b": [[1, 0], [1, 0]]},
        },
    },
    {"family": "table", "task": {"tables": [[0.6, 0.4], [[0, 1], [0, 1]], [[[0.5, 0.5]] * 2] * 2]}},
    {
        "family": "hmm",
        "states": ["x", "y"],
        "task": {
            "initial": {"x": 0.6, "y": 0.4},
            "transitions": {"x": {"y": 1}, "y": [0.5, 0.5]},
            "emissions": {"x": {"a": 1}, "y": {"b": 1}},
        },
    },
    {
        "family": "edge-hmm",
        "states": ["x", "y"],
        "task": {
            "initial": [1, 0],
            "edges": {"x": {"a y": 0.5, "b x": 0.5}, "y": {"b x": 1}},
        },
    },
]


@pytest.mark.parametrize(
    ("spec", "expected"), list(zip(OTHER_FAMILIES, [0.3, 0.3, 0.3, 0.25], strict=True))
)
def test_every_family_can_be_written_by_hand(tmp_path, spec, expected):
    spec = {**spec, "vocabulary": ["a", "b"]}
    spec["tasks"] = {"only": spec.pop("task")}
    assert_close(load_text(tmp_path, json.dumps(spec), ".json").log_prob("a b a"), np.log(expected))


WRITTEN = {
    "grammar": (
        """family = "grammar"
        vocabulary = ["end", "b", "a"]
        eos = "end"
        max_length = 8
        tasks.only.rules = '''
            S -> 'a' S [0.25]
            S -> 'b' [0.75]'''""",
        "a b end",
        0.25 * 0.75,
    ),
    "signed": (
        """family = "signed"
        vocabulary = ["a", "b"]
        states = ["x", "y"]
        tasks.only.initial.x = 1
        tasks.only.edges.x = { "a x" = 0.5, "a y" = 0.2, "b x" = 0.5, "b y" = -0.2 }
        tasks.only.edges.y = { "a x" = "1/4", "b x" = "-1/4" }""",
        "b a",
        0.5 * 0.5 - 0.2 * 0.25,
    ),
    "product": (
        """family = "product"
        chained = true
        [[factors]]
        family = "ngram"
        order = 0
        vocabulary = ["a", "b"]
        tasks.mostly = { transitions = [0.9, 0.1], prior = 0.25 }
        tasks.never = { transitions = [0, 1], prior = 0.75 }
        [[factors]]
        family = "ngram"
        order = 0
        vocabulary = ["x", "y"]
        tasks.b.transitions = [0.3, 0.7]
        tasks.a.transitions = [0.6, 0.4]""",
        "a,y b,x",
        0.25 * 0.9 * 0.4 * 0.1 * 0.3,
    ),
    "recall": (
        'family = "recall"\nkeys = 2\nvocabulary = ["a", "b", "x", "y", "z"]',
        "a z a z",
        1 / 12,
    ),
    "automata": (
        """family = "automata"
        vocabulary = ["a", "b", ";", "."]
        eos = "."
        lengths = [1, 2]
        strings = [1, 2]
        tasks.only.moves = { s = { a = "t", b = "s" }, t = { a = "s" } }""",
        "a a ; b .",
        1 / 32,
    ),
}


@pytest.mark.parametrize("name", WRITTEN)
def test_rules_matrices_and_factors_can_be_written_by_hand(tmp_path, name):
    text, words, wanted = WRITTEN[name]
    assert_close(load_text(tmp_path, text).log_prob(words), np.log(wanted))


@pytest.mark.parametrize(
    ("name", "old", "new", "message"),
    [
        ("grammar", "'b' [", "'c' [", "In tasks.only.rules, 'c' is not a token"),
        ("grammar", "S -> 'b'", "S 'b'", "In tasks.only.rules, line 2: A rule starts"),
        ("grammar", 'eos = "end"', "", "needs the key eos"),
        ("signed", "1/4", "5/1", "the probability -"),
        ("product", "tasks.b.", "tasks.c.", r"factors\[1\] needs the tasks 'a', 'b'"),
        ("recall", "keys = 2", "keys = 5", "The rest are values"),
        ("automata", 'a = "t"', 'a = "u"', "Unknown state in tasks.only.moves 'u'"),
        ("automata", "[1, 2]", "[2, 1]", "the fewest and then the most"),
    ],
)
def test_their_mistakes_are_named(tmp_path, name, old, new, message):
    with pytest.raises(ValueError, match=message):
        load_text(tmp_path, WRITTEN[name][0].replace(old, new))


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("vocabulary", "vocabluary", "'vocabluary' at the top level.*'vocabulary'"),
        ("prior = 0.75", "prio = 0.75", "'prio' in tasks.settled.*'prior'"),
        ("every", "evry", "'evry' in delimited.*'every'"),
        ("rain = 0.1", "rian = 0.1", "'rian' in tasks.settled.transitions.sun.*'rain'"),
        ("rain = 0.1", "rain = 0.2", "tasks.settled.transitions.sun sums to 1.1"),
        ("rain = 0.1", 'rain = "0,1"', "transitions.sun.rain must be a number"),
        ("rain = 0.1", "rain = nan", "holds nan at tasks.settled.transitions.sun.rain"),
        ("transitions.rain", "#", "tasks.settled.transitions.rain sums to 0"),
        ("[0.5, 0, 0.5]", "[0.5, 0.5]", r"fickle.transitions\[1\] must be .* list of 3"),
        ('"ngram"', '"n-gram"', "Unknown family 'n-gram'.*'ngram'"),
        ("order = 1", "", "'order' is missing"),
        ("order = 1", "order = 1000000", "limit"),
        ("prior = 0.75", "", "settled has no prior"),
        ("every = 2", "every = ", "not valid TOML.*line 6"),
        ("every = 2", "every =\u00a02", r"line 6.*at '\\xa02'"),
        ("every = 2", "every = 1e30", "every must be a whole number up to"),
        ("order = 1", "order = 15", r"3\^16 entries.*limit is 16,777,216"),
        pytest.param("every", "a." * 200 + "a", "nested too deeply", id="dotted key"),
        ("fickle]", '"a\\nb"]\nx = 1', r"'x' in tasks.a\\nb"),
        pytest.param(WEATHER, " \n", "is empty", id="empty"),
    ],
)
def test_mistakes_in_a_language_file_name_the_file_and_the_key(tmp_path, old, new, message):
    with pytest.raises(ValueError, match=rf"language\.toml.*{message}"):
        load_text(tmp_path, WEATHER.replace(old, new, 1))


def test_repeated_keys_deep_nesting_and_large_files_are_refused(tmp_path, monkeypatch):
    with pytest.raises(ValueError, match="'family' is given twice"):
        load_text(tmp_path, '{"family": 1, "family": 2}', ".json")
    with pytest.raises(ValueError, match="nested too deeply"):
        load_text(tmp_path, "[" * 100_000, ".json")
    monkeypatch.setattr(documents, "MAX_BYTES", 10)
    with pytest.raises(ValueError, match="larger than the limit"):
        load_text(tmp_path, WEATHER)


@settings(max_examples=300)
@given(data=st.data())
def test_any_value_anywhere_gives_a_language_or_a_value_error(tmp_path, data):
    spec = node = tomllib.loads(WEATHER)
    while True:
        key = data.draw(st.sampled_from(list(node) if isinstance(node, dict) else range(len(node))))
        if not isinstance(node[key], dict | list) or data.draw(st.integers(0, 3)) == 0:
            break
        node = node[key]
    leaves = st.none() | st.booleans() | st.integers() | st.floats() | st.text("a1/0 e", max_size=4)
    node[key] = data.draw(leaves | st.lists(leaves) | st.dictionaries(st.text(max_size=2), leaves))
    try:
        outcome = load_text(tmp_path, json.dumps(spec), ".json")
    except ValueError as error:
        outcome = str(error)
    assert isinstance(outcome, lt.Language) or "language.json" in outcome


def test_eos_needs_quotes_and_no_row_of_its_own(tmp_path):
    spec = {"family": "ngram", "order": 1, "vocabulary": ["1", "0"], "eos": "0"}
    spec["tasks"] = {"only": {"initial": {"1": 1}, "transitions": {"1": [0.9, 0.1]}}}
    assert_close(load_text(tmp_path, json.dumps(spec), ".json").log_prob("1 0"), np.log(0.1))
    with pytest.raises(ValueError, match="in quotes"):
        load_text(tmp_path, json.dumps(spec | {"eos": 0}), ".json")


def read_sequences(file):
    return sequences.read_sequences(file, "large", coins())


@pytest.mark.parametrize(
    ("name", "read", "size", "limit"),
    [
        ("large.toml", lt.load, 2**24, "16 MiB"),
        ("large.json", lt.pretrained.Spec.load, 2**24, "16 MiB"),
        ("large", lt.load, 2**34, "16 GiB"),
    ],
)
def test_a_file_one_byte_over_its_limit_is_refused(tmp_path, name, read, size, limit):
    (tmp_path / name).touch()
    os.truncate(tmp_path / name, size + 1)  # Sparse, so it takes no room.
    with pytest.raises(ValueError, match=f"{name} is larger than the limit of {limit}"):
        read(tmp_path / name)
    (tmp_path / name).unlink()


def test_a_large_file_is_not_read_and_a_stream_only_to_its_limit(tmp_path, monkeypatch):
    with (tmp_path / "large").open("w+b") as file:
        file.truncate(2**28 + 1)
        with pytest.raises(ValueError, match="larger than the limit of 256 MiB"):
            read_sequences(file)
        assert file.tell() == 0
    monkeypatch.setattr(sequences, "MAX_BYTES", 100)
    assert len(read_sequences(io.BytesIO(b"0\n" * 50))) == 50
    stream = io.BytesIO(b"0\n" * 500)
    with pytest.raises(ValueError, match="larger than the limit"):
        read_sequences(stream)
    assert stream.tell() == 101


@pytest.mark.parametrize("line", [b"0 1\n\n", b'{"text": "0 1"}\n'])
def test_the_number_of_sequences_is_limited(line, monkeypatch):
    monkeypatch.setattr(sequences, "MAX_SEQUENCES", 3)
    assert len(read_sequences(io.BytesIO(line * 3))) == 3
    with pytest.raises(ValueError, match="more than the limit of 3 sequences"):
        read_sequences(io.BytesIO(line * 4))


def test_what_is_too_large_to_load_is_not_saved(saved, monkeypatch):
    monkeypatch.setattr(container, "MAX_BYTES", saved.stat().st_size)
    with pytest.raises(ValueError, match="larger than the limit"):
        lt.save(coins(task_names=["a long name", "another long name"]), saved)
    assert eqx.tree_equal(lt.load(saved), coins())


def model():
    return lt.load(DATA / "training-v1.safetensors").model


@pytest.mark.parametrize(
    ("make", "settings", "message"),
    [
        (lambda: coins().tasks, {"order": 10**9}, "reshape"),
        (lambda: lt.paths.Stationary([1], 2), {"steps": 10**9}, "limit in a file is 1,048,576"),
        (lambda: lt.paths.Stationary([0.01] * 100, 2), {"steps": 10**6}, "limit is 67,108,864"),
        (lambda: lt.Delimited(coins().tasks, every=2), {"every": 2**31}, "limit in a file"),
        (model, {"depth": 10**9}, "too few tensors"),
        (model, {"width": 10**9}, "limit"),
        (model, {"max_length": 2**63}, "limit in a file"),
        (model, {"dtype": "a"}, "dtype must be"),
    ],
)
def test_a_small_saved_file_cannot_ask_for_much(saved, make, settings, message):
    description, tensors = saving.describe(make())
    description["settings"] |= settings
    container.write(saved, description, tensors)
    with pytest.raises(ValueError, match=rf"coins\.safetensors.*{message}"):
        lt.load(saved)


def test_weights_that_are_not_finite_are_refused(saved):
    with pytest.raises(ValueError, match="embedding holds NaN"):
        lt.save(jax.tree.map(lambda leaf: np.full_like(leaf, np.nan), model()), saved)


@pytest.mark.parametrize("description", [[], None, "language"])
def test_a_description_must_be_an_object(saved, description):
    container.write(saved, description, {})
    with pytest.raises(ValueError, match="description is not a JSON object"):
        lt.load(saved)


@pytest.mark.parametrize("code", [errno.ENOSPC, errno.EACCES, errno.EROFS])
def test_a_write_that_fails_names_the_users_file_and_keeps_the_old_one(code, tmp_path, monkeypatch):
    path, opening = tmp_path / "saved", Path.open
    lt.save(lt.zoo.mess3(), path)

    def fail(*args, **kwargs):
        raise OSError(code, os.strerror(code))

    def refuse(file, mode="r", *args, **kwargs):
        if mode == "xb":
            raise OSError(code, os.strerror(code), str(file))
        return opening(file, mode, *args, **kwargs)

    monkeypatch.setattr(*(os, "fsync", fail) if code == errno.ENOSPC else (Path, "open", refuse))
    with pytest.raises(OSError, match=os.strerror(code)) as caught:
        lt.save(lt.zoo.einstein(), path)
    assert (caught.value.filename, caught.value.errno) == (str(path), code)
    assert (list(tmp_path.iterdir()), lt.load(path).num_tasks) == ([path], 1)

    monkeypatch.setattr(tempfile, "TemporaryFile", fail)
    model = lt.nn.Transformer(3, 2, width=4, depth=1, heads=1, key=(key := jax.random.key(0)))
    with pytest.raises(OSError, match=os.strerror(code)) as caught:
        lt.nn.train(model, lt.zoo.mess3(), steps=1, key=key, checkpoint=tmp_path / "run")
    assert caught.value.filename == str(tmp_path / "run")
