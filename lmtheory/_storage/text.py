"""Bytes to text, however the user's editor saved them."""

import contextlib
import json
import os
from typing import BinaryIO


def read_text(file: BinaryIO, name: str, limit: int) -> str:
    """UTF-8, UTF-16 or UTF-32 text, with `\\n` line ends and no byte-order marks."""
    with contextlib.suppress(OSError):  # A stream shows its size only by being read.
        check_bytes(os.fstat(file.fileno()).st_size, name, limit)
    data = file.read(limit + 1)
    check_bytes(len(data), name, limit)
    try:
        # With no byte-order mark, this tells UTF-16 and UTF-32 by the zero bytes at the start.
        text = data.decode(json.detect_encoding(data))
    except UnicodeDecodeError as error:
        before = error.object[: error.start].decode(error.encoding, "replace")
        raise _not_text(name, before) from None
    # NUL is valid UTF-8, but it means a binary file or an encoding that was not detected.
    if "\0" in text:
        raise _not_text(name, text[: text.index("\0")])
    # Joining files leaves marks at the starts of lines, and old Windows tools end with Ctrl-Z.
    text = text.replace("\r\n", "\n").replace("\r", "\n").replace("\n\ufeff", "\n")
    return text.lstrip("\ufeff").removesuffix("\x1a")


def _not_text(name: str, before: str) -> ValueError:
    line = before.count("\n") + 1
    return ValueError(
        f"{name}, line {line}: This is not a text file, or is in another encoding than UTF-8, "
        "UTF-16 or UTF-32. If it holds text, save it as UTF-8."
    )


def check_bytes(size: int, name: str, limit: int) -> None:
    if size > limit:
        spelt = f"{limit // 2**30} GiB" if limit >= 2**30 else f"{limit // 2**20} MiB"
        raise ValueError(f"{name} is larger than the limit of {spelt}.")


def one_line(error: Exception | str) -> str:
    """An error that may quote a file, as a short line with no control characters."""
    text = str(error)
    if len(text) > 600:
        text = f"{text[:300]} ... {text[-300:]}"
    return "".join(c if c.isprintable() else repr(c)[1:-1] for c in text)
