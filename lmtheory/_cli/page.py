"""The parts of the report, and how they become files."""

import base64
import io
import platform
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from importlib import metadata, resources
from pathlib import Path
from typing import Any

import jax
import jinja2
import matplotlib
from matplotlib.figure import Figure

from .. import plot
from .._io.atomic import write_atomically
from .._io.spreadsheet import to_csv


@dataclass(frozen=True)
class Chart:
    """A figure of `plot.curves`, whose table is written to `<name>.csv`."""

    name: str
    caption: str
    table: Mapping[str, Any]
    y: str
    y_label: str
    by: str | None = None
    x: str = "demonstrations"
    x_label: str = "demonstrations m"
    log_y: bool = False
    y_range: tuple[float, float] | None = None

    def svg(self) -> bytes:
        figure = Figure(figsize=(4.8, 3.5), layout="constrained")
        ax = figure.add_subplot()
        plot.curves(self.table, self.y, x=self.x, by=self.by, log_y=self.log_y, ax=ax)
        ax.set(xlabel=self.x_label, ylabel=self.y_label, ylim=self.y_range)
        out = io.BytesIO()
        with matplotlib.rc_context({"svg.hashsalt": self.name}):  # The same run, the same bytes.
            figure.savefig(out, format="svg", metadata=dict.fromkeys(["Date", "Creator"]))
        return out.getvalue()


@dataclass(frozen=True)
class Section:
    title: str
    paragraphs: Sequence[str]
    charts: Sequence[Chart]
    rows: Sequence[Sequence[str]] = ()
    """A small table of figures, its headings first."""


def write_page(folder: Path, sections: Mapping[str, Section], seed: int) -> Path:
    """Write each chart's data, then the page, which needs no other file to be shown."""
    images = {}
    for section in sections.values():
        for chart in section.charts:
            write_atomically(folder / f"{chart.name}.csv", to_csv(chart.table).encode())
            images[chart.name] = base64.b64encode(chart.svg()).decode()
    source = resources.files("lmtheory._cli").joinpath("report.html").read_text("utf-8")
    environment = jinja2.Environment(autoescape=True, undefined=jinja2.StrictUndefined)
    versions = [f"{name} {metadata.version(name)}" for name in ("lmtheory", "jax", "numpy")]
    page = environment.from_string(source).render(
        sections=sections,
        images=images,
        seed=seed,
        backend=jax.default_backend(),
        versions=", ".join([*versions, f"Python {platform.python_version()}"]),
    )
    write_atomically(folder / "index.html", page.encode())
    return folder / "index.html"
