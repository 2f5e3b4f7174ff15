"""How the sections and their results become files."""

import base64
import contextlib
import io
import json
from collections.abc import Callable, Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

import jinja2
import matplotlib.style
from matplotlib.figure import Figure

from ..._io.spreadsheet import to_csv
from ..._storage.atomic import write_atomically
from ..._text.documents import read_document
from ...experiments._report import Chart, Result, Section
from .plan import EXPERIMENTS, WRITERS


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


class Page:
    """A report that is written anew whenever one of its sections has all its results."""

    def __init__(self, folder: Path, chosen: Mapping[str, list[str]], run: dict[str, Any]) -> None:
        self._chosen, self._run, self.path = chosen, run, folder / "index.html"
        self.sections: dict[str, Section] = {}
        self._images: dict[int, str] = {}

    def update(self, done: Mapping[str, Result]) -> None:
        ready = {k: each for k, each in self._chosen.items() if all(x in done for x in each)}
        if len(ready) == len(self.sections):
            return
        self.sections = {
            name: self.sections.get(name) or WRITERS[name](*(done[x] for x in each))
            for name, each in ready.items()
        }
        results = [done[x] for each in ready.values() for x in each]
        missing = [name for name in self._chosen if name not in ready]
        run = self._run | ({"missing": missing} if missing else {})
        write_report(self.path.parent, self.sections, results, run, self._image)

    def _image(self, chart: Chart) -> str:
        if id(chart) not in self._images:  # The sections keep their charts alive.
            self._images[id(chart)] = _base64_svg(chart)
        return self._images[id(chart)]


def write_report(
    folder: Path,
    sections: Mapping[str, Section],
    results: Sequence[Result],
    run: dict[str, Any],
    image: Callable[[Chart], str] | None = None,
) -> Path:
    """Write each table, the record of the run, and the page, which needs no other file."""
    loader = jinja2.PackageLoader("lmtheory._cli.report", "")
    environment = jinja2.Environment(
        loader=loader, autoescape=True, undefined=jinja2.StrictUndefined
    )
    environment.filters["base64_svg"] = image or _base64_svg
    page = environment.get_template("page.html").render(sections=sections, results=results, run=run)
    each = {
        x.experiment: {"settings": x.settings, "runs": x.runs, "seconds": round(x.seconds, 1)}
        for x in results
    }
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
