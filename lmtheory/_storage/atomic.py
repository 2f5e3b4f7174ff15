"""Writing a file so that a crash leaves either the old one or the new one."""

import contextlib
import os
import shutil
import tempfile
import uuid
from collections.abc import Iterator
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
    # In the same folder, since a rename is atomic only within one file system. The name is cut so
    # that a long one still leaves room for the suffix.
    temporary = path.with_name(f".{path.name[:64]}.{uuid.uuid4().hex[:8]}.tmp")
    with _naming(path):
        try:
            with temporary.open("xb") as file:
                file.write(data)
                file.flush()
                os.fsync(file.fileno())
            with contextlib.suppress(FileNotFoundError):
                # A file that was private stays private.
                shutil.copymode(path, temporary)
            temporary.replace(path)
        finally:
            temporary.unlink(missing_ok=True)


def prepare_folder(folder: Path, name: Path) -> None:
    """Make the folder, and find out now if it cannot be written. An error is put down to `name`."""
    with _naming(name):
        folder.mkdir(parents=True, exist_ok=True)
        tempfile.TemporaryFile(dir=folder).close()


@contextlib.contextmanager
def _naming(path: Path) -> Iterator[None]:
    """A full disk's error names no file, and a read-only folder's names the temporary one."""
    try:
        yield
    except OSError as error:
        if error.errno is None:
            raise
        raise OSError(error.errno, error.strerror, str(path)) from None
