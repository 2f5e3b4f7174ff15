"""One setting: its file, and the call that fills it."""

import contextlib
import copy
import hashlib
import json
import time
import traceback
import uuid
import zlib
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

import filelock
import jax
import numpy as np

from .._execution.progress import is_nested
from .._numerics.logspace import with_x64
from .._storage.atomic import write_atomically
from .._text.columns import Columns
from .grid import Setting, as_columns, as_json
from .shipping import Parcel

_FORMAT = "lmtheory sweep 1"


class Finished(NamedTuple):
    table: Columns
    seconds: float


class Failed(NamedTuple):
    cause: str
    """One line."""
    details: str


class Job:
    """What an executor is given. It writes its own result, in case the sweep's process dies."""

    def __init__(self, parcel: Parcel, setting: Setting, folder: Path) -> None:
        name = hashlib.sha256(as_json(setting).encode()).hexdigest()[:16]
        self.setting, self.path = setting, folder / f"{name}.json"
        # Dask would take an equal call for one that it has already answered.
        self._parcel, self._nonce = parcel, uuid.uuid4()

    def run(self, wait: bool) -> Finished | Failed | Exception | None:
        """None if another sweep is at it, and an exception for a result that is no table."""
        with _claimed(self.path.with_name(f".{self.path.stem}.lock"), wait) as is_mine:
            # Read under the lock, since another sweep may have finished while this one waited.
            if (kept := self.read()) or not is_mine:
                return kept
            start = time.perf_counter()
            try:
                result = self._call()
            except (Exception, SystemExit) as error:
                return failed(error)
            try:
                kept = Finished(as_columns(result, self.setting), time.perf_counter() - start)
            except (TypeError, ValueError) as error:
                return error
            with contextlib.suppress(OSError):  # The worker may not share the sweep's disk.
                self.write(kept)
            return kept

    def read(self) -> Finished | None:
        """None if the file is missing or damaged."""
        with contextlib.suppress(OSError, ValueError, KeyError, TypeError, AttributeError):
            saved = json.loads(self.path.read_bytes())
            # `pop` runs first, so the checksum is of the rest. The file's name is only a short
            # hash, so the setting is compared too.
            is_whole = saved.pop("crc32") == _checksum(saved)
            if is_whole and as_json(saved["setting"]) == as_json(self.setting):
                table = {k: np.array(x, saved["dtypes"][k]) for k, x in saved["result"].items()}
                return Finished(table, saved["seconds"])
        return None

    def write(self, finished: Finished) -> None:
        saved = {
            "format": _FORMAT,
            "setting": json.loads(as_json(self.setting)),
            "seconds": finished.seconds,
            "dtypes": {name: x.dtype.str for name, x in finished.table.items()},
            "result": {name: x.tolist() for name, x in finished.table.items()},
        }
        write_atomically(self.path, json.dumps(saved | {"crc32": _checksum(saved)}).encode())

    def _call(self) -> Any:
        function, x64 = self._parcel.open(), self._parcel.options["jax_enable_x64"]
        with contextlib.ExitStack() as stack:
            stack.callback(is_nested.reset, is_nested.set(True))
            if x64 != jax.config.jax_enable_x64:  # pyright: ignore[reportAttributeAccessIssue]
                stack.enter_context(with_x64(x64))  # A thread is outside the caller's `with`.
            # A function that changes a list in its setting must not change what is written.
            return function(**copy.deepcopy(self.setting))


def failed(error: BaseException) -> Failed:
    """As text, since a user's exception may not survive the way back."""
    cause = f"{type(error).__name__}: {error}".strip().partition("\n")[0]
    return Failed(cause, "".join(traceback.format_exception(error)))


@contextlib.contextmanager
def _claimed(path: Path, wait: bool) -> Iterator[bool]:
    """A lock that ends with its process. Where there are none, two sweeps only repeat work."""
    with contextlib.ExitStack() as stack:
        try:
            if path.parent.is_dir():
                # A soft lock would outlive a killed job, and the next sweep would wait for ever.
                lock = filelock.FileLock(path, timeout=-1 if wait else 0, fallback_to_soft=False)
                stack.enter_context(lock)
            is_mine = True
        except (OSError, NotImplementedError) as error:
            is_mine = not isinstance(error, filelock.Timeout)
        yield is_mine


def _checksum(saved: dict[str, Any]) -> str:
    return f"{zlib.crc32(json.dumps(saved).encode()):08x}"
