"""Finished experiments, kept on disk so that a report can resume."""

import hashlib
import json
import platform
from importlib import metadata
from pathlib import Path
from typing import Any

import jax
import numpy as np

from ..._storage.atomic import write_atomically
from ...experiments._report import Result

_PACKAGES = "lmtheory", "jax", "jaxlib", "equinox", "optax", "numpy", "scipy", "mpmath"
_NO_RESULT_DEPENDS_ON = "_cli/", "_drawing/", "_io/", "_storage/", "plot/", "experiments/_report.py"


def environment() -> dict[str, Any]:
    """What a result depends on, beside its settings."""
    versions = {name: metadata.version(name) for name in _PACKAGES}
    return {
        "versions": versions | {"Python": platform.python_version()},
        "code": code_digest(Path(__file__).parents[2]),  # A checkout keeps its version.
        "device": jax.devices()[0].device_kind,
    }


def code_digest(root: Path) -> str:
    """Of the code that computes, so that a new figure, size or caption keeps the results."""
    sources = (
        path.read_bytes().partition(b"\n@figure(")[0]
        for path in sorted(root.rglob("*.py"))
        if not path.relative_to(root).as_posix().startswith(_NO_RESULT_DEPENDS_ON)
    )
    return _digest(b"".join(sources))


class Store:
    """A folder with a file for each result, named by all that it depends on.

    So a run with other settings or versions neither reads nor replaces it.
    """

    def __init__(self, folder: Path, environment: dict[str, Any]) -> None:
        self._folder, self._environment = folder, environment

    def get(self, experiment: str, settings: dict[str, Any]) -> Result | None:
        """None if it is missing or damaged."""
        path = self._path(experiment, settings)
        checksum, _, body = (path.read_bytes() if path.exists() else b"").partition(b"\n")
        if checksum.decode(errors="replace") != _digest(body):
            return None
        seconds, columns = json.loads(body)
        table = {name: np.array(values, dtype) for name, (dtype, values) in columns.items()}
        return Result(experiment, settings, table, seconds)

    def put(self, result: Result) -> None:
        columns = {name: (x.dtype.str, x.tolist()) for name, x in result.table.items()}
        body = json.dumps([result.seconds, columns]).encode()
        data = _digest(body).encode() + b"\n" + body
        write_atomically(self._path(result.experiment, result.settings), data)

    def _path(self, experiment: str, settings: dict[str, Any]) -> Path:
        key = json.dumps([settings, self._environment]).encode()
        return self._folder / f"{experiment}-{_digest(key)}"


def _digest(data: bytes) -> str:
    return hashlib.sha256(data).hexdigest()[:12]
