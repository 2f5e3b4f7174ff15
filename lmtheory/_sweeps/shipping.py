"""Taking a function to another process, so that what runs there is what was fingerprinted here."""

import dataclasses
import functools
import importlib
import inspect
import io
import marshal
import pickle
import sys
import threading
from collections.abc import Callable
from types import CodeType, ModuleType
from typing import Any

import cloudpickle
import equinox as eqx
import jax

from .fingerprint import CACHED, Fingerprint, is_users

_JAX_OPTIONS = (
    "jax_enable_x64",
    "jax_default_matmul_precision",
    "jax_default_prng_impl",
    "jax_threefry_partitionable",
)
"""Those that change a result. A worker takes them over, and they are part of the function."""

_MADE_WITH_THE_CLASS = (
    *("__dict__", "__weakref__", "_abc_impl", "__match_args__", "__slotnames__"),
    *("__dataclass_fields__", "__dataclass_params__", "__annotate_func__", "__annotations_cache__"),
    *("__abstractmethods__", "__abstractvars__", "__abstractclassvars__", "__replace__"),
)
_registering = threading.Lock()


class Parcel:
    """A function that is called as it is in this process, and pickled for any other."""

    def __init__(self, function: Callable[..., Any]) -> None:
        self._function: Any = function
        self.options = {name: getattr(jax.config, name) for name in _JAX_OPTIONS}
        found = Fingerprint((function, self.options))
        self.digest, self._imported = found.digest, found.imported

    @functools.cached_property
    def packed(self) -> tuple[list[str], bytes]:
        inner = self._function
        while isinstance(inner, functools.partial):
            inner = inner.func
        home = getattr(inspect.unwrap(inner), "__module__", None)
        # The functions of its own module travel whole, as a script's do. All else is imported.
        names = tuple(
            (module, name)
            for (module, name), thing in self._imported.items()
            if module != "__main__" and (module != home or isinstance(thing, type))
        )
        expected = Fingerprint([self._imported[x] for x in names]).digest
        try:
            return sys.path, _pickled(
                (self._function, names, expected), sys.modules.get(home or "")
            )
        except Exception as error:  # Each class refuses in its own way.
            raise TypeError(
                f"The function, or something that it uses, cannot be sent to a worker: {error}. "
                "Make that thing inside the function, or pass workers=0 to run in this process."
            ) from None

    def __getstate__(self) -> dict[str, Any]:
        return {"packed": self.packed, "options": self.options, "_function": None}

    def open(self) -> Callable[..., Any]:
        if self._function is not None:
            return self._function
        for name, value in self.options.items():  # Before any array is unpickled.
            jax.config.update(name, value)
        paths, data = self.packed
        sys.path += [path for path in paths if path not in sys.path]
        return _unpickled(data)


@functools.lru_cache(maxsize=1)  # So that a worker's later settings find its programs compiled.
def _unpickled(data: bytes) -> Callable[..., Any]:
    function, names, expected = pickle.loads(data)
    found = [getattr(importlib.import_module(module), name, None) for module, name in names]
    if Fingerprint(found).digest != expected:
        modules = ", ".join(dict.fromkeys(module for module, _ in names))
        raise RuntimeError(
            f"A worker imported {modules}, and found other code or values than the sweep's own "
            "process holds. If you edited a file, restart that process and your own workers. "
            "If a variable there is changed as the program runs, make it a setting."
        )
    return function


def _pickled(thing: Any, home: ModuleType | None) -> bytes:
    # cloudpickle's registry is global, so it is changed under a lock and then put back.
    with _registering:
        known = cloudpickle.list_registry_pickle_by_value()
        whole = [x for x in [home] if x and is_users(vars(x)) and x.__name__ not in known]
        try:
            for module in whole:
                cloudpickle.register_pickle_by_value(module)
            _Pickler(file := io.BytesIO()).dump(thing)
        finally:
            for module in whole:
                cloudpickle.unregister_pickle_by_value(module)
    return file.getvalue()


class _Pickler(cloudpickle.Pickler):
    def reducer_override(self, obj: Any) -> Any:  # pyright: ignore[reportIncompatibleMethodOverride]
        if isinstance(obj, CodeType):  # cloudpickle drops the file's name, which a traceback needs.
            return marshal.loads, (marshal.dumps(obj),)
        if isinstance(obj, CACHED) and is_users(getattr(obj.__wrapped__, "__globals__", vars(sys))):
            return _cached, (obj.__wrapped__, obj.cache_parameters())  # It would go by its name.
        if isinstance(obj, type):
            module = None if obj.__module__ == "__main__" else sys.modules.get(obj.__module__)
            if getattr(module, obj.__qualname__, None) is obj:
                return NotImplemented  # An import also registers it with JAX and with `lt.save`.
            if issubclass(obj, eqx.Module):
                return _module_class, _definition(obj)
        return super().reducer_override(obj)


def _cached(function: Any, options: dict[str, Any]) -> Any:
    return functools.lru_cache(**options)(function)


def _definition(cls: Any) -> tuple[Any, ...]:
    """cloudpickle fills a class in after making it, and by then Equinox has found no fields."""
    made = *_MADE_WITH_THE_CLASS, *["__init__"] * cls.__dataclass_params__.init
    body = {name: x for name, x in vars(cls).items() if name not in made}
    body |= {"__qualname__": cls.__qualname__, "__annotations__": inspect.get_annotations(cls)}
    fields = {}
    for field in (x for x in dataclasses.fields(cls) if x.name in body["__annotations__"]):
        options = {x: getattr(field, x) for x in ("default", "default_factory", "init", "kw_only")}
        fields[field.name] = {k: x for k, x in options.items() if x is not dataclasses.MISSING}
        fields[field.name]["metadata"] = dict(field.metadata)
    return type(cls), cls.__name__, cls.__bases__, body, fields


def _module_class(kind: Any, name: str, bases: Any, body: Any, fields: dict[str, Any]) -> type:
    return kind(name, bases, body | {k: dataclasses.field(**x) for k, x in fields.items()})
