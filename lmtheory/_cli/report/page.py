"""How the sections and their results become files."""

import base64
import contextlib
import io
import json
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

import jinja2
import matplotlib.style
from matplotlib.figure import Figure

from ..._io.spreadsheet import to_csv
from ..._storage.atomic import write_atomically
from ..._text.documents import read_document
from ...experiments._report import Chart, Result, Section
from .plan import EXPERIMENTS


def check_folder(folder: Path, experiments: Iterable[str]) -> None:
    """Refuse to replace a file, unless the folder's record says that it holds a report."""
    record = folder / "run.json"
    with contextlib.suppress(OSError, ValueError, KeyError):
        small = record.stat().st_size < 2**20
        if small and read_document(record, lambda run: run["versions"]["lmtheory"]):
            return
    for name in "index.html", "run.json", *(f"{x}.csv" for x in experiments):
        if (folder / name).exists():
            raise ValueError(
                f"{folder / name} exists, and no run.json says that it is from a report. "
                "Move it, or give another --out."
            )


def write_report(
    folder: Path, sections: Mapping[str, Section], results: Sequence[Result], run: dict[str, Any]
) -> Path:
    """Write each table, the record of the run, and the page, which needs no other file."""
    loader = jinja2.PackageLoader("lmtheory._cli.report", "")
    environment = jinja2.Environment(
        loader=loader, autoescape=True, undefined=jinja2.StrictUndefined
    )
    environment.filters["base64_svg"] = _base64_svg
    page = environment.get_template("page.html").render(sections=sections, results=results, run=run)
    each = {x.experiment: {"settings": x.settings, "seconds": round(x.seconds, 1)} for x in results}
    files = {
        # The record goes first, so that `check_folder` knows the rest after a crash.
        "run.json": json.dumps(run | {"experiments": each}, indent=2),
        **{f"{result.experiment}.csv": to_csv(result.table) for result in results},
        "index.html": page,
    }
    check_folder(folder, each)
    for name, text in files.items():
        write_atomically(folder / name, text.encode())
    return folder / "index.html"


def _base64_svg(chart: Chart) -> str:
    draw = EXPERIMENTS[chart.result.experiment].draw
    assert draw is not None, f"{chart.result.experiment} has no figure."
    out, same_bytes = io.BytesIO(), {"svg.hashsalt": chart.caption}
    with matplotlib.style.context(["default", same_bytes]):  # Not the user's matplotlibrc.
        figure = Figure(figsize=(4.6, 3.7), layout="constrained")
        draw(chart.result.table, ax=figure.add_subplot(), **chart.options)
        figure.savefig(out, format="svg", dpi=200, metadata=dict.fromkeys(["Date", "Creator"]))
    return base64.b64encode(out.getvalue()).decode()
