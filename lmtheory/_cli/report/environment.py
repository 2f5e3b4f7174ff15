"""What an experiment's result depends on, beside its settings."""

import hashlib
import platform
from importlib import metadata
from pathlib import Path
from typing import Any

import jax

_PACKAGES = "lmtheory", "jax", "jaxlib", "equinox", "optax", "numpy", "scipy", "mpmath"
_NO_RESULT_DEPENDS_ON = "_cli/", "_drawing/", "_io/", "_storage/", "plot/", "experiments/_report.py"


def environment() -> dict[str, Any]:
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
    return hashlib.sha256(b"".join(sources)).hexdigest()[:12]
