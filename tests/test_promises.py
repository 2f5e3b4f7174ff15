"""Programs and files from a release keep working. What a release recorded is never rewritten."""

import hashlib
import json
import re
import shutil
from pathlib import Path

import jax
import numpy as np
import pytest

import lmtheory as lt
from lmtheory.nn import _checkpoint, _data, _train

from . import released
from .api import public_api, public_things

DATA = Path(__file__).parent / "data"


def parsed(line):
    """A name, its arguments that go by position, and those that go by name alone."""
    if line.startswith("lmtheory "):
        _, command, *words = line.split()
        flags = [f"{word}=" for word in words if word.startswith("-")]
        return f"lmtheory {command}", [word for word in words if not word.startswith("-")], flags
    name, bracket, rest = line.partition("(")
    # A comma inside a default, as in `pools=(2, 8)`, has no name after it.
    arguments = re.split(r", (?=\*|/|\w+=|[a-zA-Z_]\w*(?:,|$))", rest[:-1]) if rest[:-1] else []
    star = arguments.index("*") if "*" in arguments else len(arguments)
    return name + bracket, arguments[:star], arguments[star + 1 :]


def broken(old_lines, new_lines):
    """The old lines that a program could rely on, and that the new ones do not honour."""
    new = {name: rest for name, *rest in map(parsed, new_lines)}

    def kept(name, ordered, named):
        if name not in new:  # A class that users only received may gain a constructor.
            return f"{name}(" in new and name.rpartition(".")[2][0].isupper()
        now_ordered, now_named = new[name]
        others = now_ordered[len(ordered) :] + now_named
        return (
            now_ordered[: len(ordered)] == ordered
            and set(named) <= set(others)
            and all("=" in x or x.startswith("*") for x in set(others) - set(named))
        )

    return [line for line in old_lines if not kept(*parsed(line))]


def bare(name):
    """The first release listed a class that it did not export without a namespace."""
    return re.sub(r"^lt\.(?:[a-z]+\.)?(?=[A-Z])", "", name)


def also_bare(lines):
    return [form for line in lines for form in (line, bare(line))]


@pytest.mark.parametrize("path", sorted(DATA.glob("api-*.txt")), ids=lambda path: path.stem)
def test_every_released_name_argument_and_flag_is_kept(path):
    assert broken(path.read_text("utf-8").splitlines(), also_bare(public_api())) == []


@pytest.mark.parametrize(
    ("old", "new", "allowed"),
    [
        ("lt.f(a, b=(1, 2), *, c=1)", "lt.f(a, b=(1, 2), d=0, *, e=2, c=1)", True),
        ("lmtheory go file --json", "lmtheory go file --new --json", True),
        ("lt.f(a)", "lt.g(a)", False),
        ("lt.f(a, b=1)", "lt.f(a, c=0, b=1)", False),
        ("lt.f(a, b=(1, 2))", "lt.f(a, b=(1, 3))", False),
        ("lt.f(a, b=1)", "lt.f(a, *, b=1)", False),
        ("lt.f(a)", "lt.f(a, *, b)", False),
        ("lt.A.size", "lt.A.size()", False),
        ("lt.PAD = -1", "lt.PAD = 0", False),
        ("lmtheory go file --json", "lmtheory go file", False),
        ("lmtheory go file", "lmtheory go file other", False),
    ],
)
def test_a_broken_promise_is_seen(old, new, allowed):
    assert broken([old], [new]) == ([] if allowed else [old])


def test_released_tuples_keep_their_fields():
    recorded, things = json.loads((DATA / "tuples-dbecd45.json").read_text()), public_things()
    things |= {bare(name): thing for name, thing in things.items()}
    assert {name: list(things[name]._fields) for name in recorded} == recorded


def test_released_files_are_unchanged():
    listed = dict(
        line.split()[::-1] for line in (DATA / "released.sha256").read_text().splitlines()
    )
    found = [*DATA.glob("*-dbecd45.*"), *DATA.glob("*-v1.*")]
    assert {x.name: hashlib.sha256(x.read_bytes()).hexdigest() for x in found} == listed


@pytest.mark.slow
@pytest.mark.parametrize("name", released.draws())
def test_keys_and_seeds_keep_their_draws(name, dtype):
    recorded = json.loads((DATA / "draws-v1.json").read_text())[name]
    assert np.ravel(released.draws()[name](jax.random.key(0))).tolist() == recorded


@pytest.mark.slow
def test_a_released_checkpoint_still_knows_its_language():
    recorded = json.loads((DATA / "signatures-dbecd45.json").read_text())
    for name, language in released.languages().items():
        found = _checkpoint.signature(_data.bare(language))
        assert found == pytest.approx(recorded[name], rel=1e-12), name


@pytest.mark.slow
@pytest.mark.usefixtures("float32")
def test_a_released_checkpoint_resumes_to_the_released_result(tmp_path, monkeypatch):
    starts, run = [], _train.Run
    monkeypatch.setattr(_train, "Run", lambda start, *x: starts.append(start) or run(start, *x))
    ours = released.small_run(shutil.copy(DATA / "checkpoint-v1.safetensors", tmp_path))
    theirs = lt.load(DATA / "resumed-v1.safetensors")
    assert ([start.step for start in starts], ours.step) == ([4], 8)
    jax.tree.map(  # Another processor rounds differently, and four steps amplify that.
        lambda x, y: np.testing.assert_allclose(x, y, atol=1e-4),
        *((x.model, x.snapshots, x.history, x.losses) for x in (ours, theirs)),
    )
