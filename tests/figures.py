"""`python -m tests.figures PAGE...` runs the examples of pages, and keeps the figures they save."""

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
    with tempfile.TemporaryDirectory() as folder, contextlib.chdir(folder):
        exec(compile("\n".join(programs()[page]), page, "exec"), {"__name__": "__main__"})
        for path in Path(folder).glob("*.png"):
            shutil.copy(path, FIGURES)
    pyplot.close("all")


if __name__ == "__main__":
    matplotlib.use("agg")
    matplotlib.rcParams["savefig.dpi"] = 130
    for page in sys.argv[1:]:
        redraw(page)
