"""Bytes to text, however the user's editor saved them."""

import codecs
import contextlib
import os
from typing import BinaryIO

_MARKS = (
    (codecs.BOM_UTF32_LE, "utf-32"),
    (codecs.BOM_UTF32_BE, "utf-32"),
    (codecs.BOM_UTF16_LE, "utf-16"),
    (codecs.BOM_UTF16_BE, "utf-16"),
)


def read_text(file: BinaryIO, name: str, limit: int) -> str:
    """UTF-8, UTF-16 or UTF-32 text, with `\\n` line ends and no byte-order marks."""
    with contextlib.suppress(OSError):  # A stream shows its size only by being read.
        check_bytes(os.fstat(file.fileno()).st_size, name, limit)
    data = file.read(limit + 1)
    check_bytes(len(data), name, limit)
    encoding = next((encoding for mark, encoding in _MARKS if data.startswith(mark)), "utf-8")
    head = data[:4096]
    # Without a mark, UTF-16 shows in its many zero bytes.
    if encoding == "utf-8" and 8 * head.count(0) > len(head):
        encoding = "utf-16-le" if head[1::2].count(0) >= head[::2].count(0) else "utf-16-be"
    try:
        text = data.decode(encoding)
    except UnicodeDecodeError as error:
        line = data[: error.start].count(b"\n") + 1
        raise ValueError(
            f"{name}, line {line}: this is not {encoding.upper()} text. Save the file as UTF-8."
        ) from None
    # Joining files leaves marks at the starts of lines, and old Windows tools end with Ctrl-Z.
    text = text.replace("\r\n", "\n").replace("\r", "\n").replace("\n\ufeff", "\n")
    return text.lstrip("\ufeff").removesuffix("\x1a")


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
