"""Writing a file so that a crash leaves either the old one or the new one."""

import contextlib
import os
import shutil
import uuid
from pathlib import Path

import jax


def write_atomically(path: Path, data: bytes) -> None:
    """Write beside `path`, flush to the disk, then rename over it.

    Under `jax.distributed`, every process runs the same script, and only the first writes.
    """
    if jax.process_index():
        return
    path = path.resolve()  # Write through a symbolic link rather than replace it.
    if not path.parent.is_dir():
        raise FileNotFoundError(f"Cannot write {path.name}: there is no folder {path.parent}.")
    if path.is_dir():
        raise IsADirectoryError(f"Cannot write {path}: it is a folder.")
    temporary = path.with_name(f".{path.name[:64]}.{uuid.uuid4().hex[:8]}.tmp")
    try:
        with temporary.open("xb") as file:
            file.write(data)
            file.flush()
            os.fsync(file.fileno())
        with contextlib.suppress(FileNotFoundError):
            shutil.copymode(path, temporary)
        temporary.replace(path)
    finally:
        temporary.unlink(missing_ok=True)
