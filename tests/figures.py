"""`python -m tests.figures FILE...` makes again what the manual shows of its own examples.

For a page, that is the figures that its examples save. For a notebook, it is the outputs.
"""

import contextlib
import shutil
import sys
import tempfile
from pathlib import Path

import matplotlib
from matplotlib import pyplot

from .programs import ROOT, programs

FIGURES = ROOT / "docs" / "figures"


def redraw(page):
    matplotlib.use("agg")
    matplotlib.rcParams["savefig.dpi"] = 130
    with tempfile.TemporaryDirectory() as folder, contextlib.chdir(folder):
        exec(compile("\n".join(programs()[page]), page, "exec"), {"__name__": "__main__"})
        for path in Path(folder).glob("*.png"):
            shutil.copy(path, FIGURES)
    pyplot.close("all")


def is_progress(output):
    data = output.get("data", {})
    is_bar = "<progress" in data.get("text/html", "")
    return is_bar or output.get("name") == "stderr" or any("widget" in kind for kind in data)


def rerun(path):
    import nbclient
    import nbformat

    notebook = nbformat.read(path, as_version=4)
    metadata = notebook.metadata.copy()
    nbclient.execute(notebook, record_timing=False, coalesce_streams=True)
    for cell in notebook.cells:
        for output in list(filter(is_progress, cell.get("outputs", []))):
            print(output.get("text", ""), end="", file=sys.stderr)  # It may be a warning.
            cell.outputs.remove(output)
    notebook.metadata = metadata
    nbformat.write(notebook, path)


if __name__ == "__main__":
    for name in sys.argv[1:]:
        (rerun if name.endswith(".ipynb") else redraw)(name)
