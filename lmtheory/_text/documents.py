"""Files that people write by hand in TOML or JSON."""

import json
import re
import tomllib
from collections.abc import Callable, Iterable
from fractions import Fraction
from pathlib import Path
from typing import Any, TypeVar

from .._arguments.limits import MAX_ELEMENTS
from .._storage.text import one_line, read_text
from .names import quote, suggest

MAX_BYTES = 16 * 2**20

T = TypeVar("T")

# tomllib takes time and memory that are quadratic in the number of parts of a dotted key.
_PART = r"""[ \t]*+(?:[\w-]++|"(?:[^"\\\n]|\\.)*+"|'[^'\n]*+')[ \t]*+"""
_DEEP_KEY = re.compile(rf"\.(?:{_PART}\.){{100}}")


def read_document(path: Path, build: Callable[[Any], T]) -> T:
    """What `build` makes of the file's contents. Every error names the file."""
    with path.open("rb") as file:
        text = read_text(file, str(path), MAX_BYTES)
    if not text.strip():
        raise ValueError(f"{path} is empty.")
    suffix = path.suffix.lower()
    is_json = suffix == ".json" or (suffix != ".toml" and text.lstrip().startswith("{"))
    try:
        if is_json:
            return build(json.loads(text, object_pairs_hook=_without_repeats))
        if _DEEP_KEY.search(text):
            raise RecursionError
        return build(tomllib.loads(text))
    except (tomllib.TOMLDecodeError, json.JSONDecodeError) as error:
        cause = one_line(error) + _text_at(str(error), text)
        raise ValueError(f"{path} is not valid {'JSON' if is_json else 'TOML'}: {cause}") from None
    except RecursionError:
        raise ValueError(f"{path} is nested too deeply.") from None
    except (TypeError, ValueError) as error:
        raise ValueError(f"{path}: {one_line(error)}") from None


def check_keys(node: Any, key: str, known: Iterable[str], required: Iterable[str] = ()) -> None:
    """Require a table of known keys at `key`, which is empty at the top of the file."""
    where, known = f"in {key}" if key else "at the top level", list(known)
    if not isinstance(node, dict):
        raise ValueError(f"Expected a table of keys {where}, but found {show(node)}.")
    for name in node:
        if name not in known:
            raise ValueError(f"Unknown key {quote(name)} {where}. {suggest(name, known)}")
    for name in required:
        if name not in node:
            raise ValueError(f"The key {name!r} is missing {where}.")


def number(node: Any, key: str) -> float:
    """A number, or a fraction in quotes such as "1/3"."""
    try:
        if isinstance(node, str):
            return float(Fraction(node) if "/" in node else node)
        # In Python a bool is an int, and `true` is no probability.
        if isinstance(node, int | float) and not isinstance(node, bool):
            return float(node)
    except (ValueError, ArithmeticError):
        pass
    raise ValueError(f'{key} must be a number such as 0.25 or "1/4", but is {show(node)}.')


def whole_number(node: Any, key: str) -> int:
    value = number(node, key)
    if not value.is_integer() or not 0 <= value <= MAX_ELEMENTS:
        raise ValueError(f"{key} must be a whole number up to 2^30, but is {show(node)}.")
    return int(value)


def show(node: Any) -> str:
    if isinstance(node, list | dict):
        return f"a {'list' if isinstance(node, list) else 'table'} of {len(node)}"
    return quote(node) if isinstance(node, str) else repr(node)


def _text_at(message: str, text: str) -> str:
    """What stands where a parser stopped, so that a no-break space or a curly quote shows."""
    place = re.search(r"line (\d+),? column (\d+)", message)
    if place is None:
        return ""
    line, column = map(int, place.groups())
    rest = "".join(text.split("\n", line)[line - 1 : line])[column - 1 :]
    return f", at {quote(rest)}" if rest else ""


def _without_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    table = {}
    for key, value in pairs:
        if key in table:
            raise ValueError(f"The key {key!r} is given twice.")
        table[key] = value
    return table
