"""Telling one function from another by its code and by all that the code refers to.

A pickle would not serve: it holds file names, line numbers and addresses, so the same function
would look new in every process.
"""

import copyreg
import dataclasses
import dis
import functools
import hashlib
import importlib.util
import itertools
import site
import sys
import sysconfig
from collections.abc import Iterator, Mapping
from pathlib import Path
from types import CodeType, FunctionType, ModuleType
from typing import Any

import equinox as eqx
import jax
import numpy as np

_READS = "LOAD_GLOBAL", "LOAD_NAME", "LOAD_DEREF"
_ONLY_ADDS = "append", "extend", "add"


class Fingerprint:
    """The user's own code is followed wherever it leads. A library's is known by its name."""

    def __init__(self, thing: Any, seen: Mapping[int, tuple[int, Any]] = {}) -> None:
        self.imported: dict[tuple[str, str], Any] = {}
        """What it reached in the user's modules, by module and name."""
        self._hash, self._seen = hashlib.sha256(), dict(seen)
        self._add(thing)
        self.digest = self._hash.hexdigest()[:16]

    def _add(self, thing: Any) -> None:
        if thing is None or type(thing) in (bool, int, float, complex, str, bytes):
            self._hash.update(f"{thing!a},".encode())
            return
        if id(thing) in self._seen:
            self._hash.update(f"<{self._seen[id(thing)][0]}>".encode())
            return
        self._seen[id(thing)] = len(self._seen), thing  # Held, so that its id is not used again.
        self._hash.update(f"{type(thing).__qualname__}(".encode())
        for part in self._parts(thing):
            self._add(part)
        self._hash.update(b")")
        # Whether two equal values that cannot change are one object is an accident.
        if isinstance(thing, tuple | frozenset | CodeType | np.generic | jax.Array | eqx.Module):
            self._seen.pop(id(thing))

    def _parts(self, thing: Any) -> Any:
        if isinstance(thing, FunctionType):
            return self._of_function(thing)
        if isinstance(thing, type):
            return self._of_class(thing)
        if isinstance(thing, CodeType):
            return _of_code(thing)
        if isinstance(thing, ModuleType):
            return [thing.__name__]
        if type(thing) in (list, tuple):
            return thing
        if isinstance(thing, set | frozenset):
            return sorted(Fingerprint(item, self._seen).digest for item in thing)
        if type(thing) is dict:
            return thing.items()
        if isinstance(thing, jax.Array | np.ndarray | np.generic) or _is_tensor(thing):
            return _of_array(thing)
        if isinstance(thing, property):
            return thing.fget, thing.fset
        if isinstance(thing, functools.cached_property):
            return [thing.func]
        if dataclasses.is_dataclass(thing):  # Its dict may also hold what it has cached.
            return type(thing), [getattr(thing, x.name, None) for x in dataclasses.fields(thing)]
        if callable(thing) or isinstance(thing, classmethod):
            for inner in (x for x in [getattr(thing, "__wrapped__", None)] if callable(x)):
                return [inner, getattr(thing, "__self__", None)]  # As from `jax.jit`.
        return _of_object(thing)

    def _of_function(self, function: FunctionType) -> Iterator[Any]:
        code, space = function.__code__, function.__globals__
        is_own = is_users(space)
        self._note(function, is_own)
        yield code if is_own else (function.__module__, function.__qualname__)
        if not is_own and "<locals>" not in code.co_qualname:
            return
        yield function.__defaults__, function.__kwdefaults__
        cells = dict(zip(code.co_freevars, function.__closure__ or (), strict=True))
        values = {name: _contents(cell) for name, cell in cells.items()}
        if not is_own:  # Such as an optimiser of optax, or a decorator round the user's function.
            yield from values.values()
            return
        steps = list(_instructions(code))
        names = list(dict.fromkeys(x.argval for x in steps if isinstance(x.argval, str)))
        values = {x.argval: space.get(x.argval) for x in steps if x.opname in _READS[:2]} | values
        for name, value in values.items():
            if not (type(value) in (list, set) and _is_only_added_to(name, steps)):
                yield from self._reached(value, names, ())
        for step in (x for x in steps if x.opname == "IMPORT_NAME"):
            yield _source(step.argval, space.get("__package__"))

    def _reached(self, value: Any, names: list[str], above: tuple[Any, ...]) -> Iterator[Any]:
        """The value, or of one of the user's modules whatever the code may take from it."""
        if not (isinstance(value, ModuleType) and is_users(vars(value))) or value in above:
            yield value
            return
        for name in (x for x in names if x in vars(value)):
            self.imported[value.__name__, name] = vars(value)[name]
            yield from self._reached(vars(value)[name], names, (*above, value))

    def _of_class(self, cls: type) -> Iterator[Any]:
        module = sys.modules.get(cls.__module__)
        is_own = module is None or is_users(vars(module))
        self._note(cls, is_own)
        yield cls.__qualname__ if is_own else (cls.__module__, cls.__qualname__)
        if is_own:
            yield cls.__bases__
            for name, member in vars(cls).items():
                # Python and dataclasses keep their books under such names.
                if isinstance(member, FunctionType) or not name.startswith(("__", "_abc_")):
                    yield name, member

    def _note(self, thing: Any, is_own: bool) -> None:
        module = sys.modules.get(thing.__module__)
        if is_own and getattr(module, thing.__name__, None) is thing:
            self.imported[thing.__module__, thing.__name__] = thing


def is_users(space: Mapping[str, Any]) -> bool:
    """Whether these globals are those of a notebook, a script or a module that is not installed."""
    if space.get("__name__") == "__main__":
        return True
    if (file := space.get("__file__")) is None:  # It is built in, or a folder with no code.
        return not space.get("__spec__") or any(map(_is_users_file, space.get("__path__", ())))
    return _is_users_file(file)


@functools.cache
def _is_users_file(file: str) -> bool:
    installed = [sysconfig.get_path("stdlib"), *site.getsitepackages(), Path(__file__).parents[1]]
    path = Path(file).resolve()
    is_inside = any(path.is_relative_to(Path(x).resolve()) for x in installed)
    return not (is_inside or {"site-packages", "dist-packages"} & set(path.parts))


def _of_code(code: CodeType) -> Iterator[Any]:
    """What it does, without its place in a file or its docstring."""
    yield code.co_argcount, code.co_kwonlyargcount, code.co_exceptiontable
    yield code.co_varnames, code.co_names, code.co_freevars, code.co_cellvars
    for step in dis.get_instructions(code):
        yield step.opname
        yield code.co_consts[step.arg or 0] if step.opcode in dis.hasconst else step.arg


def _instructions(code: CodeType) -> Iterator[dis.Instruction]:
    """Those of the functions and comprehensions inside it too."""
    yield from (x for x in dis.get_instructions(code) if x.opname != "EXTENDED_ARG")
    for inner in code.co_consts:
        yield from _instructions(inner) if isinstance(inner, CodeType) else ()


def _is_only_added_to(name: str, steps: list[dis.Instruction]) -> bool:
    """A list that the function logs to changes with every call, and decides no result."""
    uses = [y for x, y in itertools.pairwise(steps) if x.opname in _READS and x.argval == name]
    return all(x.opname in ("LOAD_ATTR", "LOAD_METHOD") and x.argval in _ONLY_ADDS for x in uses)


def _source(name: str, package: str | None) -> list[bytes]:
    """The files of a user's module or package that is imported only when the function runs."""
    tops = dict.fromkeys(x.partition(".")[0] for x in (name, package) if x and x != "__main__")
    for spec in filter(None, map(importlib.util.find_spec, tops)):
        folders = [x for x in spec.submodule_search_locations or () if _is_users_file(x)]
        files = [file for folder in folders for file in sorted(Path(folder).rglob("*.py"))]
        if not files and spec.has_location and spec.origin and _is_users_file(spec.origin):
            files = [Path(spec.origin)]
        return [file.read_bytes() for file in files]
    return []


def _contents(cell: Any) -> Any:
    try:
        return cell.cell_contents
    except ValueError:  # Its variable has not been assigned yet.
        return None


def _is_tensor(thing: Any) -> bool:
    """A PyTorch tensor's own pickle holds its address."""
    return "torch" in sys.modules and isinstance(thing, sys.modules["torch"].Tensor)


def _of_array(array: Any) -> list[Any]:
    kind = str(array.dtype)
    if _is_tensor(array):
        array = array.detach().cpu().double()
    elif jax.dtypes.issubdtype(array.dtype, jax.dtypes.prng_key):
        array = jax.random.key_data(array)
    array = np.asarray(array)
    if array.dtype.kind in "OT":
        return [kind, array.tolist()]
    return [kind, array.shape, hashlib.sha256(array.tobytes()).digest()]


def _of_object(thing: Any) -> list[Any]:
    """What a pickle would hold of it. A lock or an open file has only its class."""
    try:
        own: Any = copyreg.dispatch_table.get(type(thing))
        parts = own(thing) if own else thing.__reduce_ex__(4)
    except Exception:  # Each class refuses in its own way.
        return [type(thing)]
    return [type(thing), *(list(x) if isinstance(x, Iterator) else x for x in parts)]
