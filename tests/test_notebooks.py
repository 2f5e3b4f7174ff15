"""The notebooks as files. CI runs them with `pytest --nbmake notebooks`."""

import ast
import importlib.metadata
import json
import re
import shlex
from pathlib import Path
from types import SimpleNamespace

import pytest

import lmtheory as lt

from .figures import is_progress
from .programs import ROOT

NOTEBOOKS = sorted((ROOT / "notebooks").glob("*.ipynb"))
WHEEL = f"lmtheory-{lt.__version__}-py3-none-any.whl"

each_notebook = pytest.mark.parametrize("path", NOTEBOOKS, ids=lambda path: path.stem)


def cells(path, kind=None):
    found = json.loads(path.read_text(encoding="utf-8"))["cells"]
    return [cell for cell in found if kind in (None, cell["cell_type"])]


def code(path):
    return ["".join(cell["source"]) for cell in cells(path, "code")]


@each_notebook
def test_it_holds_the_outputs_of_one_clean_run(path):
    ran = cells(path, "code")
    assert [cell["execution_count"] for cell in ran] == list(range(1, len(ran) + 1))
    outputs = [output for cell in ran for output in cell["outputs"]]
    assert not any(is_progress(x) or x["output_type"] == "error" for x in outputs)
    assert any("image/png" in x.get("data", {}) for x in outputs)


@each_notebook
def test_it_is_on_the_site(path):
    assert (ROOT / "docs" / "notebooks" / path.name).resolve() == path.resolve()
    assert f"notebooks/{path.name}" in (ROOT / "mkdocs.yml").read_text("utf-8")


@each_notebook
def test_its_cells_have_distinct_ids(path):
    ids = [cell["id"] for cell in cells(path)]
    assert len(set(ids)) == len(ids)


@each_notebook
def test_it_uses_only_public_names(path):
    for node in ast.walk(ast.parse("\n".join(code(path)[1:]))):
        for field in "attr", "module", "name":
            dotted = getattr(node, field, None) or ""
            assert not any(part.startswith("_") for part in dotted.split("."))


@pytest.fixture
def asked_of_pip(monkeypatch):
    """Run a first cell where these versions are installed, and give the arguments of its `%pip`."""

    def run(path, **versions):
        asked = []
        have = [SimpleNamespace(name=name, version=x) for name, x in versions.items()]
        cell = re.sub(r"%pip (.*)", r"pip(f'\1')", code(path)[0])
        with monkeypatch.context() as patch:
            patch.setattr(importlib.metadata, "distributions", lambda: have)
            exec(cell, {"pip": lambda line: asked.extend(shlex.split(line))})
        return asked

    return run


@each_notebook
def test_nothing_is_installed_where_nothing_is_missing(path, asked_of_pip):
    assert asked_of_pip(path, lmtheory="1", torch="2", transformers="5") == []


@each_notebook
def test_this_version_s_wheel_is_installed_and_jax_is_kept(path, asked_of_pip):
    extra = "[pretrained]" if "lt.pretrained" in "".join(code(path)) else ""
    # With `name @ URL`, pip never looks the bare name up on an index.
    wanted = ["install", "--quiet", f"lmtheory{extra} @ {Path(WHEEL).resolve().as_uri()}"]
    assert asked_of_pip(path) == wanted
    kept = ["jax==0.7.2", "jaxlib==0.7.1"]
    assert asked_of_pip(path, jax="0.7.2", jaxlib="0.7.1") == wanted + kept
    assert asked_of_pip(path, lmtheory="1", torch="2") == (wanted if extra else [])
