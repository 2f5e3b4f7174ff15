"""The file from which a run resumes, and the check that it is the same run."""

import dataclasses
import math
import os
import zlib
from pathlib import Path
from typing import Any

import numpy as np

from .._storage import container, saving, trees
from .._storage.atomic import prepare_folder
from ._training import Training

_SIGNED = {
    "model": "another model: its shape, its vocabulary or the seed of its weights differs",
    "data": "another language or corpus",
    "reference": "another reference",
    "key": "another key",
    "optimizer": "another optimizer",
}


class Checkpoint:
    """A path, or None for a run that keeps nothing."""

    def __init__(self, path: str | os.PathLike[str] | None) -> None:
        self.path = None if path is None else container.binary_path(path)
        if self.path is not None:  # Find out that it cannot be written now, and not an hour in.
            prepare_folder(self.path.parent, self.path)

    def read(self, settings: dict[str, Any], template: Any) -> Training | None:
        if self.path is None or not self.path.exists():
            return None
        try:
            return _resumed(self.path, settings, template)
        except ValueError as error:
            raise ValueError(
                f"{str(error).rstrip('.')}. It was left as it is. "
                "To start a new run, move it or choose another path."
            ) from None

    def write(self, training: Training) -> None:
        if self.path is not None:
            container.write(self.path, *saving.describe(training))


def _resumed(path: Path, settings: dict[str, Any], template: Any) -> Training:
    description, tensors = container.read(path)
    if description.get("kind") != "training":
        raise ValueError(f"{path} is not a checkpoint.")
    with container.rebuilding(path):
        difference = _difference(dict(description["settings"]), settings)
        if difference is None:
            return Training._rebuild(description, tensors, template)
    raise ValueError(f"{path} is from a run with {difference}.")


def _difference(saved: dict[str, Any], settings: dict[str, Any]) -> str | None:
    for name, value in settings.items():
        if name in _SIGNED and not _same_signature(saved.get(name), value):
            return _SIGNED[name]
        if name not in _SIGNED and saved.get(name) != value:
            return f"{name} = {saved.get(name)!r}, not {value!r}"
    return None


def signature(tree: Any) -> list[float]:
    """A checksum of the settings, shapes, integers and places of -inf, then two sums of the rest.

    A released checkpoint holds this, so a released class must keep its static values, in order.
    The sums are compared loosely, so that a run can move to a device that rounds differently.
    """
    crc, size, mix = zlib.crc32(ascii(_plain_values(tree)).encode()), 0.0, 0.0
    for leaf in trees.named(tree).values():
        crc = zlib.crc32(str(leaf.shape).encode(), crc)
        if leaf.dtype.kind in "biu":
            crc = zlib.crc32(np.ascontiguousarray(leaf).data, crc)
            continue
        values = leaf.astype(np.float64).ravel()
        finite = np.isfinite(values)
        crc = zlib.crc32(finite.data, crc)
        values[~finite] = 0.0
        size += float(np.linalg.norm(values))
        mix += float(values @ np.cos(np.arange(len(values))))
    return [crc, size, mix]


def _plain_values(tree: Any) -> list[Any]:
    """Numbers and names, such as `heads` or `eos`, which are in the static part of a module."""
    if dataclasses.is_dataclass(tree) and not isinstance(tree, type):
        values = [(field, getattr(tree, field.name, None)) for field in dataclasses.fields(tree)]
        tree = [x for field, x in values if not ("added" in field.metadata and x is field.default)]
    if isinstance(tree, dict):
        tree = list(tree.values())
    if isinstance(tree, list | tuple):
        return [value for part in tree for value in _plain_values(part)]
    return [tree] if isinstance(tree, int | float | str | None) else []


def _same_signature(saved: Any, value: list[float]) -> bool:
    if not isinstance(saved, list) or saved[0] != value[0]:
        return False
    return all(
        math.isclose(old, new, abs_tol=1e-6 * value[1])
        for old, new in zip(saved[1:], value[1:], strict=True)
    )
