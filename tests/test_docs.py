"""The examples in the README and the docs run, and print what their comments show."""

import importlib.util
import re
import subprocess
import sys
import textwrap
from pathlib import Path

import pytest

import lmtheory as lt

ROOT = Path(__file__).parent.parent
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/**/*.md"))]


def blocks(page, language):
    return re.findall(rf"```{language}\n(.*?)```", page.read_text("utf-8"), re.DOTALL)


def check_output(code, folder):
    run = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, cwd=folder)
    assert run.returncode == 0, run.stderr
    assert run.stdout.splitlines() == re.findall(r"^# (.*)", code, re.MULTILINE)


@pytest.mark.slow
@pytest.mark.parametrize("page", [p for p in PAGES if blocks(p, "python")], ids=lambda p: p.name)
def test_examples_print_what_they_show(page, tmp_path):
    code = "\n".join(blocks(page, "python"))
    if (
        re.search(r"import torch|pretrained|to_transformers", code)
        and importlib.util.find_spec("torch") is None
    ):
        pytest.skip("needs torch")
    check_output(code, tmp_path)


@pytest.mark.slow
def test_the_examples_in_docstrings_print_what_they_show(tmp_path):
    sources = [path.read_text("utf-8") for path in sorted(ROOT.glob("lmtheory/**/*.py"))]
    found = [x for text in sources for x in re.findall(r"```python\n(.*?) *```", text, re.DOTALL)]
    assert len(found) >= 20
    start = "import jax\nimport lmtheory as lt\njax.config.update('jax_enable_x64', True)\n"
    check_output(start + "".join(map(textwrap.dedent, found)), tmp_path)


def test_the_hand_written_example_loads(tmp_path):
    expected = ("settled", "fickle"), ("rarely", "often")
    for text, names in zip(blocks(ROOT / "docs" / "files.md", "toml"), expected, strict=True):
        (tmp_path / "example.toml").write_text(text)
        assert lt.load(tmp_path / "example.toml").task_names == names
