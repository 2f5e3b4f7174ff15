"""Text as words or as characters, and the names of tokens that are characters."""

import re
import sys
from collections.abc import Sequence
from typing import Literal, TypeAlias

from .names import canonical

Unit: TypeAlias = Literal["words", "characters"]

UNKNOWN = "<unk>"

_MARK = r"<[^<>\s]+>"
MARKS_OR_CHARACTERS = re.compile(rf"{_MARK}|.", re.DOTALL)
_CODE_POINT = re.compile(r"<U\+([0-9A-F]{4,6})>")


def split(text: str, unit: str) -> Sequence[str]:
    if not isinstance(text, str):
        raise TypeError(f"text must be a string, not a {type(text).__name__}.")
    text = canonical(text.replace("\r\n", "\n"))
    return text if unit == "characters" else text.split()


def is_character(name: object) -> bool:
    """Whether a token can have this name among characters: one of them, or a mark like "<eos>"."""
    return isinstance(name, str) and bool(MARKS_OR_CHARACTERS.fullmatch(canonical(name)))


def visible(name: str) -> str:
    """The name with its white space and control characters written as in "<U+0020>"."""
    return "".join(c if c.isprintable() and not c.isspace() else f"<U+{ord(c):04X}>" for c in name)


def written(name: str) -> str:
    """The character that `visible` gave this name, or else the name."""
    code = _CODE_POINT.fullmatch(name)
    return chr(int(code[1], 16)) if code and int(code[1], 16) <= sys.maxunicode else name
