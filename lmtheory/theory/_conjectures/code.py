"""A case as Python that builds it again."""

import math
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import jax
import numpy as np

from .choices import as_fraction

T = TypeVar("T")

_OPENING = """import jax
import jax.numpy as jnp
import lmtheory as lt

jax.config.update("jax_enable_x64", True)
"""
_WIDTH = 88


class _UnknownError(Exception):
    """An object that the user's generator built, from arguments that were not seen."""


class Recipes:
    """Builds the library's objects, and remembers their arguments to write them down."""

    def __init__(self) -> None:
        # The object is kept, so that no other takes its id.
        self._calls: dict[int, tuple[Any, str, Sequence[Any], dict[str, Any]]] = {}

    def call(self, name: str, build: Callable[..., T], *args: Any, **options: Any) -> T:
        built = build(*args, **options)
        self._calls[id(built)] = built, name, args, options
        return built

    def code(self, case: Any, values: Sequence[np.ndarray]) -> str:
        """A program that sets `case`. As a last resort it hands the drawn values to `generate`."""
        try:
            text = self._text(case, 0)
        except _UnknownError:
            text = f"generate(lt.theory.Draw({self._text(list(values), 0)}))"
            remark = "# The case holds an object of yours, so this needs your generator."
            return f"{_OPENING}\n{remark}\ncase = {text}\n"
        return "import collections\n" * ("collections." in text) + f"{_OPENING}\ncase = {text}\n"

    def _text(self, x: Any, depth: int, *, argument: bool = False) -> str:
        def listed(
            opening: str, closing: str, items: Sequence[tuple[str, Any]], inner: bool
        ) -> str:
            parts = [name + self._text(item, depth + 1, argument=inner) for name, item in items]
            line = ", ".join(parts) + "," * (opening == "(" and len(parts) == 1)
            if "\n" not in line and len(opening + line) + 4 * depth + 8 <= _WIDTH:
                return opening + line + closing
            indent = "\n" + "    " * depth
            return opening + "".join(f"{indent}    {part}," for part in parts) + indent + closing

        if id(x) in self._calls:
            _, name, args, options = self._calls[id(x)]
            items = [*(("", arg) for arg in args), *((f"{k}=", v) for k, v in options.items())]
            return listed(f"lt.{name}(", ")", items, True)
        if isinstance(x, np.ndarray | np.generic | jax.Array) and x.dtype.kind in "biuf":
            numbers = self._text(x.tolist(), depth, argument=True)
            # A user's function may need an array, and whole numbers would lose its type.
            return (
                numbers
                if argument
                else f"jnp.array({numbers}, {type(x.dtype.type().item()).__name__})"
            )
        if isinstance(x, float):
            simple = as_fraction(x)
            if simple is None or not argument:
                return repr(x) if math.isfinite(x) else f'float("{x}")'
            return str(simple)
        if x is None or isinstance(x, int | str):
            return repr(x)
        if isinstance(x, tuple | list) and type(x) in (tuple, list):
            opening, closing = "()" if isinstance(x, tuple) else "[]"
            return listed(opening, closing, [("", item) for item in x], argument)
        if isinstance(x, tuple) and (fields := getattr(x, "_fields", None)):
            opening = f"collections.namedtuple({type(x).__name__!r}, {list(fields)})("
            return listed(opening, ")", [("", item) for item in x], argument)
        if type(x) is dict and all(isinstance(key, int | str) for key in x):
            return listed("{", "}", [(f"{k!r}: ", v) for k, v in x.items()], argument)
        raise _UnknownError
