"""Telling one function from another by its code and by all that the code refers to.

A pickle would not serve: it holds file names, line numbers and addresses, so the same function
would look new in every process.
"""

import contextlib
import copyreg
import dataclasses
import dis
import functools
import hashlib
import importlib.util
import itertools
import random
import site
import sys
import sysconfig
from collections.abc import Iterator, Mapping, MappingView
from pathlib import Path
from types import CodeType, FunctionType, MappingProxyType, ModuleType
from typing import Any, cast

import equinox as eqx
import jax
import numpy as np

_READS = "LOAD_GLOBAL", "LOAD_NAME", "LOAD_DEREF"
_ATTRIBUTES = "LOAD_ATTR", "LOAD_METHOD"
_ONLY_ADDS = "append", "extend", "add"
_SEEDED_BY_THE_CLOCK: Any = random.random.__self__, np.random.rand.__self__  # pyright: ignore
CACHED = type(functools.cache(abs))
_JITTED = type(jax.jit(abs))


class Fingerprint:
    """The user's own code is followed wherever it leads. A library's is known by its name."""

    def __init__(self, thing: Any, seen: Mapping[int, tuple[int, Any]] = {}) -> None:
        self.imported: dict[tuple[str, str], Any] = {}
        """What it reached in the user's modules, by module and name."""
        self._hash, self._seen = hashlib.sha256(), dict(seen)
        self._numbers = itertools.count(max((x for x, _ in seen.values()), default=0) + 1)
        self._add(thing)
        self.digest = self._hash.hexdigest()[:16]

    def _add(self, thing: Any) -> None:
        if thing is None or type(thing) in (bool, int, float, complex, str, bytes):
            self._hash.update(f"{thing!a},".encode())
            return
        # Code can refer to itself. A repeat is written as its number in the order of visits, which
        # is the same in every process, as an id is not.
        if id(thing) in self._seen:
            self._hash.update(f"<{self._seen[id(thing)][0]}>".encode())
            return
        self._seen[id(thing)] = next(self._numbers), thing  # Held, so that its id is not reused.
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
        if isinstance(thing, ModuleType):
            return self._of_module(thing)
        if isinstance(thing, set | frozenset):
            # A set's order varies between processes, so its items are hashed apart and then sorted.
            each = [Fingerprint(item, self._seen) for item in thing]
            self.imported |= {name: x for one in each for name, x in one.imported.items()}
            return sorted(one.digest for one in each)
        return _of_value(thing)

    def _of_function(self, function: FunctionType) -> Iterator[Any]:
        code, space = function.__code__, function.__globals__
        is_own = is_users(space)
        self._note(function, is_own)
        yield code if is_own else (function.__module__, function.__qualname__)
        # A library's top-level function is known by its name. One that it made inside a call
        # differs by what it closed over.
        if not is_own and "<locals>" not in code.co_qualname:
            return
        yield function.__defaults__, function.__kwdefaults__
        cells = zip(code.co_freevars, function.__closure__ or (), strict=True)
        closure = {name: _contents(cell) for name, cell in cells}
        if not is_own:  # Such as an optimiser of optax, or a decorator round the user's function.
            yield from closure.values()
            return
        yield vars(function)
        steps = list(_instructions(code))
        for place, step in enumerate(steps):
            if step.opname == "IMPORT_NAME":
                yield from self._of_import(steps, place, space)
            elif step.opname in _READS:
                known = closure if step.opname == "LOAD_DEREF" else space
                yield from self._of_read(known.get(step.argval), steps[place + 1 :])
                if step.argval in ("globals", "eval"):  # Any function may be looked up by its name.
                    yield [x for x in space.values() if _is_defined_in(x, space)]

    def _of_read(self, value: Any, later: list[dis.Instruction]) -> Iterator[Any]:
        """What the code takes from a variable, as the instructions that follow show."""
        for step in itertools.takewhile(lambda x: x.opname in _ATTRIBUTES, later):
            if type(value) in (list, set) and step.argval in _ONLY_ADDS:
                return  # A list that the function logs to changes with every call.
            if not (_is_users_module(value) and step.argval in vars(value)):
                break
            value = self._taken(value, step.argval)
        yield value

    def _of_import(self, steps: list[dis.Instruction], place: int, space: Any) -> Iterator[Any]:
        """A module of the user's that is imported only when the function runs is imported now."""
        # CPython loads the level and the list of names just before `IMPORT_NAME`.
        level, names, name = (step.argval for step in steps[place - 2 : place + 1])
        with contextlib.suppress(ImportError, ValueError):  # The function may expect it to fail.
            if level or _is_users_package(name.partition(".")[0]):
                module = __import__(name, space, None, names or ["__name__"], level)
                yield [self._taken(module, x) for x in names] if names else module

    def _of_module(self, module: ModuleType) -> Iterator[Any]:
        """One of the user's that is passed on, or read by `getattr`, counts whole."""
        yield module.__name__
        if _is_users_module(module):
            # Names with "@" are those that pytest adds when it rewrites a module's assertions.
            for name in sorted(x for x in vars(module) if not x.startswith(("__", "@"))):
                yield name, self._taken(module, name)

    def _of_class(self, cls: type) -> Iterator[Any]:
        self._note(cls, is_own := _is_users_class(cls))
        yield cls.__qualname__ if is_own else (cls.__module__, cls.__qualname__)
        if is_own:
            yield cls.__bases__
            fields = dataclasses.fields(cls) if dataclasses.is_dataclass(cls) else ()
            yield [x.metadata for x in fields]
            for name, member in vars(cls).items():
                # Python and dataclasses keep their books under such names.
                is_code = callable(member) or isinstance(member, classmethod | property)
                if is_code or not name.startswith(("__", "_abc_")):
                    yield name, member

    def _taken(self, module: ModuleType, name: str) -> Any:
        return self.imported.setdefault((module.__name__, name), getattr(module, name, None))

    def _note(self, thing: Any, is_own: bool) -> None:
        module = sys.modules.get(thing.__module__)
        if is_own and getattr(module, thing.__name__, None) is thing:
            self.imported[thing.__module__, thing.__name__] = thing


def _of_value(thing: Any) -> Any:
    if isinstance(thing, CodeType):
        return _of_code(thing)
    if type(thing) in (list, tuple) or isinstance(thing, MappingView):
        return thing
    if type(thing) in (dict, MappingProxyType):
        return thing.items()
    if isinstance(thing, jax.Array | np.ndarray | np.generic) or _is_tensor(thing):
        return _of_array(thing)
    if isinstance(thing, property):
        return thing.fget, thing.fset
    if isinstance(thing, functools.cached_property):
        return [thing.func]
    if isinstance(thing, CACHED | _JITTED | classmethod | staticmethod):
        return [cast(Any, thing).__wrapped__]
    if any(thing is x for x in _SEEDED_BY_THE_CLOCK):  # As `scipy.stats.norm` holds one.
        return []
    if dataclasses.is_dataclass(thing):
        cls = type(thing)
        names = [x.name for x in dataclasses.fields(thing)]
        if _is_users_class(cls):  # It may have other attributes, and some are only cached.
            more = (x for x in getattr(thing, "__dict__", ()) if x not in names)
            names += [
                x for x in more if not isinstance(getattr(cls, x, 0), functools.cached_property)
            ]
        return cls, [getattr(thing, name, None) for name in names]
    return _of_object(thing)


def _is_users_module(thing: Any) -> bool:
    return isinstance(thing, ModuleType) and is_users(vars(thing))


def _is_users_package(name: str) -> bool:
    """Found without importing it, which for a library could take seconds."""
    if (spec := importlib.util.find_spec(name)) is None:
        return False
    places = [spec.origin] if spec.has_location else spec.submodule_search_locations
    return any(map(_is_users_file, places or ()))


def _is_users_class(cls: type) -> bool:
    return cls.__module__ not in sys.modules or _is_users_module(sys.modules[cls.__module__])


def _is_defined_in(thing: Any, space: Mapping[str, Any]) -> bool:
    is_code = isinstance(thing, FunctionType | type | CACHED | _JITTED)
    return is_code and thing.__module__ == space.get("__name__")


def is_users(space: Mapping[str, Any]) -> bool:
    """Whether these globals are those of a notebook, a script or a module that is not installed."""
    if space.get("__name__") == "__main__":
        return True
    if (file := space.get("__file__")) is None:  # It is built in, or a folder with no code.
        return not space.get("__spec__") or any(map(_is_users_file, space.get("__path__", ())))
    return _is_users_file(file)


@functools.cache
def _is_users_file(file: str) -> bool:
    # lmtheory counts as a library even when it is run from a checkout.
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
        # The constant itself, since a docstring can shift the indices of all the others.
        yield code.co_consts[step.arg or 0] if step.opcode in dis.hasconst else step.arg


def _instructions(code: CodeType) -> Iterator[dis.Instruction]:
    """Those of the functions and comprehensions inside it too."""
    yield from (x for x in dis.get_instructions(code) if x.opname != "EXTENDED_ARG")
    for inner in code.co_consts:
        yield from _instructions(inner) if isinstance(inner, CodeType) else ()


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
        # NumPy has no bfloat16. `kind` keeps the original dtype.
        array = array.detach().cpu().double()
    elif jax.numpy.issubdtype(array.dtype, jax.dtypes.prng_key):
        array = jax.random.key_data(array)
    array = np.asarray(array.tolist() if np.ma.is_masked(array) else array)
    # The bytes of such an array hold addresses.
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
