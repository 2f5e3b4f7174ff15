"""The examples in the manual print what their comments show, and so do the last release's."""

import importlib.util
import json
import re

import matplotlib.pyplot as plt
import pytest

import lmtheory as lt

from . import compiler
from .programs import DOCSTRINGS, ROOT, blocks, programs

CURRENT = programs()
GALLERY = "docs/gallery.md"
HEAVY = "docs/how-to/context-or-weights.md", "docs/how-to/hierarchy.md"
"""Their exact targets take long, and come from a program that is compiled before training."""
RELEASED = json.loads((ROOT / "tests" / "data" / "programs-0.2.0.json").read_text("utf-8"))
OUTDATED = [name for name, old in RELEASED.items() if not set(old) <= set(CURRENT.get(name, ()))]
"""The other released pages are still in the manual, block for block, and are run there."""

CORRECTED = {
    "steps  [0 1 2 4] [0.23 0.55 0.82 0.97]": "steps  [0 1 2 4] [0.23 0.56 0.82 0.97]",
    "[0 1 2 4] [0.34 0.82 0.95 0.99]": "[0 1 2 4] [0.33 0.81 0.94 0.98]",
    "untrained 0.83 0.96 0.95": "untrained 0.79 0.93 0.91",
    "trained 0.83 1.00 1.00": "trained 0.79 0.99 1.00",
    "True 0.0": "True 0.00...",
}
"""What a released page prints in place of a line that the changelog lists as corrected.

Three dots stand for digits that come from training, and differ between machines.
"""


@pytest.fixture
def printed(tmp_path, monkeypatch, capsys, default_settings):
    """Run a page as a script in an empty folder, with JAX's settings as a user has them."""

    def run(code, heavy=False):
        needs_torch = re.search(r"import torch|pretrained|to_transformers", code)
        if needs_torch and importlib.util.find_spec("torch") is None:
            pytest.skip("needs torch")
        compiler.tune(heavy)
        exec(compile(code, "example", "exec"), {"__name__": "__main__"})
        return capsys.readouterr().out.splitlines()

    monkeypatch.chdir(tmp_path)
    yield run
    plt.close("all")


def shown(code):
    return re.findall(r"^#(?: |$)(.*)", code, re.MULTILINE)


@pytest.mark.slow
@pytest.mark.parametrize("page", [x for x in CURRENT if x != GALLERY])
def test_examples_print_what_they_show(page, printed):
    code = "\n".join(CURRENT[page])
    assert printed(code, page in HEAVY) == shown(code)


def saved_by(code):
    return re.findall(r'savefig\("(.*?\.png)"', code)


def gallery():
    """The experiments that train are run at small sizes by the tests of the report."""
    for code in CURRENT[GALLERY][1:]:
        marks = [pytest.mark.exhaustive] if "lt.experiments" in code else []
        yield pytest.param(code, id=saved_by(code)[0], marks=marks)


@pytest.mark.slow
@pytest.mark.parametrize("code", list(gallery()))
def test_each_entry_of_the_gallery_stands_alone(code, printed, tmp_path):
    printed(CURRENT[GALLERY][0] + code, heavy=True)
    assert [path.name for path in tmp_path.glob("*.png")] == saved_by(code)


def test_every_figure_is_shown_by_a_page_that_makes_it():
    made = set()
    for page in CURRENT.keys() - {DOCSTRINGS}:
        shown_here = re.findall(r"figures/([\w-]+\.png)", (ROOT / page).read_text("utf-8"))
        made |= set(shown_here) & set(saved_by("".join(CURRENT[page])))
    assert made == {path.name for path in (ROOT / "docs" / "figures").glob("*.png")}


@pytest.mark.slow
@pytest.mark.parametrize("page", OUTDATED)
def test_a_program_from_the_released_manual_keeps_working(page, printed):
    start, *rest = RELEASED[page]
    if page == DOCSTRINGS:  # Each stands alone.
        rest = [block for block in rest if block not in CURRENT[page]]
    code = "\n".join([start, *rest])
    for found, line in zip(printed(code), shown(code), strict=True):
        start, dots, _ = CORRECTED.get(line, "").partition("...")
        assert found.startswith(start) if dots else found == CORRECTED.get(line, line)


def test_the_examples_are_found():
    assert len(CURRENT) >= 20
    assert len(CURRENT[DOCSTRINGS]) >= 20


def test_the_hand_written_example_loads(tmp_path):
    expected = ("settled", "fickle"), ("rarely", "often")
    page = (ROOT / "docs" / "files.md").read_text("utf-8")
    for text, names in zip(blocks(page, "toml"), expected, strict=True):
        (tmp_path / "example.toml").write_text(text)
        assert lt.load(tmp_path / "example.toml").task_names == names
