"""The parts of the report, and how they become files."""

import base64
import contextlib
import io
import json
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from importlib import resources
from pathlib import Path
from typing import Any

import jinja2
import matplotlib.style
from matplotlib.figure import Figure

from ... import plot
from ..._io.spreadsheet import to_csv
from ..._storage.atomic import write_atomically
from ..._text.documents import read_document
from .results import Result


@dataclass(frozen=True)
class Chart:
    """A result, drawn by the function of `lt.plot` that has its experiment's name."""

    result: Result
    caption: str
    options: Mapping[str, Any] = field(default_factory=dict)

    def svg(self) -> bytes:
        draw: Callable = getattr(plot, self.result.experiment)
        out, same_bytes = io.BytesIO(), {"svg.hashsalt": self.caption}
        with matplotlib.style.context(["default", same_bytes]):  # Not the user's matplotlibrc.
            figure = Figure(figsize=(4.6, 3.7), layout="constrained")
            draw(self.result.table, ax=figure.add_subplot(), **self.options)
            figure.savefig(out, format="svg", dpi=200, metadata=dict.fromkeys(["Date", "Creator"]))
        return out.getvalue()


@dataclass(frozen=True)
class Section:
    title: str
    predicted: str
    """What the theory says, in a sentence."""
    measured: str
    """What the run found, as a conclusion short enough for the table of findings."""
    setup: str
    charts: Sequence[Chart]
    rows: Sequence[Sequence[str]] = ()
    """A small table of figures, its headings first."""
    figures: Mapping[str, str] = field(default_factory=dict)
    """Single measurements, each by what it is."""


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
    environment = jinja2.Environment(autoescape=True, undefined=jinja2.StrictUndefined)
    environment.filters["base64"] = lambda data: base64.b64encode(data).decode()
    source = resources.files("lmtheory._cli.report").joinpath("page.html").read_text("utf-8")
    page = environment.from_string(source).render(sections=sections, results=results, run=run)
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
