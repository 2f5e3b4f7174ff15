"""The examples in the README and the docs run, and print what their comments show."""

import importlib.util
import re
import subprocess
import sys
from pathlib import Path

import pytest

import lmtheory as lt

ROOT = Path(__file__).parent.parent
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/**/*.md"))]


def blocks(page, language):
    return re.findall(rf"```{language}\n(.*?)```", page.read_text("utf-8"), re.DOTALL)


@pytest.mark.slow
@pytest.mark.parametrize("page", [p for p in PAGES if blocks(p, "python")], ids=lambda p: p.name)
def test_examples_print_what_they_show(page, tmp_path):
    code = "\n".join(blocks(page, "python"))
    if (
        re.search(r"import torch|pretrained|to_transformers", code)
        and importlib.util.find_spec("torch") is None
    ):
        pytest.skip("needs torch")
    run = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, cwd=tmp_path)
    assert run.returncode == 0, run.stderr
    assert run.stdout.splitlines() == re.findall(r"^# (.*)", code, re.MULTILINE)


def test_the_hand_written_example_loads(tmp_path):
    (text,) = blocks(ROOT / "docs" / "files.md", "toml")
    (tmp_path / "example.toml").write_text(text)
    assert lt.load(tmp_path / "example.toml").task_names == ("settled", "fickle")
