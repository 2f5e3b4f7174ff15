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
import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from .. import plot
from .._io.spreadsheet import to_csv
from .._storage.atomic import write_atomically


@dataclass(frozen=True)
class Chart:
    """A figure of `plot.curves`, whose table is written to `<name>.csv`."""

    name: str
    caption: str
    table: Mapping[str, Any]
    y: str | Sequence[str]
    y_label: str
    by: str | None = None
    x: str = "demonstrations"
    x_label: str = "demonstrations m"
    log_y: bool = False
    y_range: tuple[float | None, float | None] | None = None

    def draw(self, ax: Axes) -> None:
        plot.curves(self.table, self.y, x=self.x, by=self.by, log_y=self.log_y, ax=ax)
        ax.set(xlabel=self.x_label, ylabel=self.y_label, ylim=self.y_range)


@dataclass(frozen=True)
class Simplex:
    """A figure of `plot.simplex`: columns `<source>_0` to `_2`, coloured by the exact ones."""

    name: str
    caption: str
    table: Mapping[str, Any]
    source: str

    def draw(self, ax: Axes) -> None:
        points, exact = (
            np.column_stack([self.table[f"{source}_{i}"] for i in range(3)])
            for source in (self.source, "exact")
        )
        plot.simplex(points, colors=exact, ax=ax)


@dataclass(frozen=True)
class Section:
    title: str
    paragraphs: Sequence[str]
    charts: Sequence[Chart | Simplex]
    rows: Sequence[Sequence[str]] = ()
    """A small table of figures, its headings first."""


def rows_where(table: Mapping[str, np.ndarray], **where: Any) -> dict[str, np.ndarray]:
    rows = np.all([table[name] == value for name, value in where.items()], axis=0)
    return {name: column[rows] for name, column in table.items()}


def cell(table: Mapping[str, np.ndarray], column: str, **where: Any) -> float:
    return rows_where(table, **where)[column].item()


def _svg(chart: Chart | Simplex) -> bytes:
    figure = Figure(figsize=(4.8, 3.5), layout="constrained")
    chart.draw(figure.add_subplot())
    out = io.BytesIO()
    with matplotlib.rc_context({"svg.hashsalt": chart.name}):  # The same run, the same bytes.
        figure.savefig(out, format="svg", dpi=200, metadata=dict.fromkeys(["Date", "Creator"]))
    return out.getvalue()


def write_page(folder: Path, sections: Mapping[str, Section], seed: int) -> Path:
    """Write each chart's data, then the page, which needs no other file to be shown."""
    images = {}
    for section in sections.values():
        for chart in section.charts:
            write_atomically(folder / f"{chart.name}.csv", to_csv(chart.table).encode())
            images[chart.name] = base64.b64encode(_svg(chart)).decode()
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
