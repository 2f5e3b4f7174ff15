"""The saved format: safetensors with named tensors, and a versioned description in its metadata."""

import contextlib
import json
import os
import re
import zlib
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
import safetensors
import safetensors.numpy

from .atomic import write_atomically
from .text import check_bytes, one_line

FORMAT = "lmtheory"
VERSION = 1
MAX_BYTES = 16 * 2**30
TEXT_SUFFIXES = ".toml", ".json"

Tensors = dict[str, np.ndarray]


def binary_path(path: str | os.PathLike[str]) -> Path:
    """The path of a file to be written, which `lt.load` must not mistake for text."""
    path = Path(path).expanduser()
    if path.suffix.lower() in TEXT_SUFFIXES:
        raise ValueError(
            f"{path.suffix} is for hand-written languages, and this file is binary. "
            f"Use a name such as {path.with_suffix('.safetensors').name}."
        )
    return path


def write(path: Path, description: dict[str, Any], tensors: Tensors) -> None:
    # safetensors writes an array's memory as it lies, which scrambles a transposed one.
    tensors = {name: np.asarray(tensor, order="C") for name, tensor in tensors.items()}
    text = json.dumps(description)
    metadata = {
        "format": FORMAT,
        "format_version": str(VERSION),
        "description": text,
        "crc32": _checksum(text, tensors),
    }
    data = safetensors.numpy.save(tensors, metadata)
    check_bytes(len(data), f"What would be saved as {path}", MAX_BYTES)
    write_atomically(path, data)


def read(path: Path, hint: str = "") -> tuple[dict[str, Any], Tensors]:
    """`hint` ends the message for a file that is not in this format at all."""
    check_bytes(path.stat().st_size, str(path), MAX_BYTES)
    with path.open("rb") as file:
        head = file.read(9)
    try:
        with safetensors.safe_open(path, framework="numpy") as saved:
            metadata = saved.metadata() or {}
            _check_version(path, metadata)
            tensors = {name: saved.get_tensor(name) for name in saved.keys()}  # noqa: SIM118
    except (safetensors.SafetensorError, AttributeError, TypeError) as error:
        # A safetensors file opens with the length of its header in 8 bytes, then "{".
        if head[8:] in (b"", b"{") and not any(head[4:8]):
            raise ValueError(f"{path} is cut off or damaged: {one_line(error)}") from None
        raise ValueError(f"{path} was not written by lt.save.{hint}") from None
    text = metadata.get("description", "")
    if metadata.get("crc32") != _checksum(text, tensors):
        raise ValueError(f"{path} is damaged: its contents do not match their checksum.")
    with contextlib.suppress(RecursionError, ValueError):
        if isinstance(description := json.loads(text), dict):
            return description, tensors
    raise ValueError(f"{path} is damaged: its description is not a JSON object.")


@contextlib.contextmanager
def rebuilding(path: Path, *blameless: type[Exception]) -> Iterator[None]:
    """Turn whatever a wrong description raises into one error that names the file.

    Errors of the `blameless` types are not the file's fault, and keep their type.
    """
    try:
        yield
        return
    except blameless as error:
        raise type(error)(f"{path}: {error}") from None
    except KeyError as error:
        cause = f"{one_line(error)} is missing."
    except (ArithmeticError, IndexError, RecursionError, TypeError, ValueError) as error:
        cause = one_line(error)
    raise ValueError(f"{path} does not hold a valid object: {cause}") from None


def _check_version(path: Path, metadata: dict[str, str]) -> None:
    version = metadata.get("format_version", "")
    if metadata.get("format") != FORMAT or not re.fullmatch("[1-9][0-9]{0,8}", version):
        raise ValueError(f"{path} is a safetensors file, but was not written by lt.save.")
    if int(version) > VERSION:
        raise ValueError(
            f"{path} has the newer format version {version}, and this lmtheory reads up to "
            f"version {VERSION}. Upgrade lmtheory to open it."
        )


def _checksum(text: str, tensors: Tensors) -> str:
    crc = zlib.crc32(text.encode())
    # Sorted, because a file need not give its tensors back in the order in which they were written.
    for name, tensor in sorted(tensors.items()):
        crc = zlib.crc32(f"{name} {tensor.dtype.name} {tensor.shape}".encode(), crc)
        crc = zlib.crc32(tensor.reshape(-1).view(np.uint8).data, crc)
    return f"{crc:08x}"
