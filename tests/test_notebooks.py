"""The notebooks as files. CI runs them with `pytest --nbmake notebooks`."""

import ast
import importlib.machinery
import importlib.metadata
import importlib.util
import json
import subprocess
import tomllib
from pathlib import Path
from types import SimpleNamespace

import pytest

NOTEBOOKS = sorted((Path(__file__).parents[1] / "notebooks").glob("*.ipynb"))
PLAIN = 'PACKAGE, MODULES = "lmtheory", ["lmtheory"]'
PRETRAINED = 'PACKAGE, MODULES = "lmtheory[pretrained]", ["lmtheory", "torch", "transformers"]'
WHEEL = "lmtheory-0.1.0-py3-none-any.whl"

each_notebook = pytest.mark.parametrize("path", NOTEBOOKS, ids=lambda path: path.stem)


def cells(path):
    return json.loads(path.read_text(encoding="utf-8"))["cells"]


def code(path):
    return ["".join(cell["source"]) for cell in cells(path) if cell["cell_type"] == "code"]


def first_cell(name):
    return code(NOTEBOOKS[0].with_stem(name))[0]


@each_notebook
def test_it_holds_no_outputs(path):
    for cell in cells(path):
        assert not cell.get("outputs")
        assert cell.get("execution_count") is None


@each_notebook
def test_its_cells_have_distinct_ids(path):
    ids = [cell["id"] for cell in cells(path)]
    assert len(set(ids)) == len(ids)


@each_notebook
def test_it_starts_with_the_shared_cell(path):
    shared = first_cell("ambiguity")
    assert PLAIN in shared
    if any("lt.pretrained" in source for source in code(path)):
        shared = shared.replace(PLAIN, PRETRAINED)
    assert code(path)[0] == shared


@each_notebook
def test_it_uses_only_public_names(path):
    for node in ast.walk(ast.parse("\n".join(code(path)))):
        for field in "attr", "module", "name":
            dotted = getattr(node, field, None) or ""
            assert not any(part.startswith("_") for part in dotted.split("."))


@pytest.fixture
def install(monkeypatch, tmp_path):
    """Run a first cell in an empty folder with a stand-in for pip, and give what it asked for."""
    monkeypatch.chdir(tmp_path)

    def run(name="ambiguity", source="", missing="lmtheory", status=0, jax=None):
        asked = []

        def find_spec(module):
            found = importlib.machinery.ModuleSpec(module, None, origin="__init__.py")
            return None if module == missing else found

        def pip(command, **_):
            asked.extend(command[5:])
            return subprocess.CompletedProcess(command, status, "", "no room")

        with monkeypatch.context() as patch:
            patch.setattr(importlib.util, "find_spec", find_spec)
            have = [SimpleNamespace(name=x, version=jax) for x in ("jax", "jaxlib") if jax]
            patch.setattr(importlib.metadata, "distributions", lambda: have)
            patch.setattr(subprocess, "run", pip)
            exec(first_cell(name).replace('SOURCE = ""', f"SOURCE = {source!r}"), {})
        return asked

    return run


def test_nothing_is_installed_where_nothing_is_missing(install):
    Path(WHEEL).touch()
    assert install(missing="torch") == []
    assert install("real_prompts", missing=None) == []


def test_an_uploaded_wheel_is_used_unless_a_source_is_given(install):
    Path(WHEEL).touch()
    assert install() == [f"lmtheory @ {Path(WHEEL).resolve().as_uri()}"]
    assert install(source="git+file:///clone") == ["lmtheory @ git+file:///clone"]


@pytest.mark.parametrize("missing", ["lmtheory", "torch", "transformers"])
def test_real_prompts_asks_for_the_extra(install, missing):
    Path(WHEEL).touch()
    asked = install("real_prompts", source=WHEEL, missing=missing)
    assert asked == [f"lmtheory[pretrained] @ {Path(WHEEL).resolve().as_uri()}"]


@pytest.mark.parametrize("source", ["", "lmtheory", WHEEL])
def test_a_bare_name_or_an_absent_wheel_is_refused(install, source):
    with pytest.raises(RuntimeError, match="pip wheel --no-deps"):
        install(source=source)


def test_a_failure_shows_what_pip_said(install):
    with pytest.raises(RuntimeError, match="no room"):
        install(source="git+file:///clone", status=1)


def test_an_installed_jax_is_kept_or_said_to_be_too_old(install):
    project = tomllib.loads((NOTEBOOKS[0].parents[1] / "pyproject.toml").read_text())["project"]
    least = next(x[5:] for x in project["dependencies"] if x.startswith("jax>="))
    for version in (least, "0.10.2"):
        asked = install(source="git+file:///clone", jax=version)
        assert asked[:2] == [f"jax=={version}", f"jaxlib=={version}"]
    with pytest.raises(RuntimeError, match=f"needs JAX {least} or later, and this is 0.7.1"):
        install(source="git+file:///clone", jax="0.7.1")
