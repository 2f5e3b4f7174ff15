"""From objects to a description with named tensors, and back. Each class declares its own format.

A description holds a `kind`, its settings and its parts. Tensors are named by their path, such as
`tasks.log_emissions`, and hold logs, so that a probability below float32's range survives. Loading
goes through the constructors, so a file is checked like any other input.
"""

import abc
import dataclasses
import functools
import json
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Protocol, TypeAlias, TypeVar, runtime_checkable

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np

from .._arguments.digits import digits_of
from .._arguments.limits import MAX_ELEMENTS, require
from .._arguments.parameters import Lawful, lawful
from .._arguments.tables import SavedLogs, is_traced
from . import trees
from .container import Tensors

C = TypeVar("C", bound=type)

Saved: TypeAlias = tuple[Any, Tensors]

MAX_STEPS = 2**20
"""The most steps in a saved path, and tokens in one of its examples. No tensor bounds these."""


@dataclass(frozen=True)
class Format(abc.ABC):
    """How the objects of one class lie in a file. Each tensor's name starts with the `prefix`."""

    kind: str
    cls: Any
    alone: bool = field(default=True, kw_only=True)

    @abc.abstractmethod
    def describe(self, thing: Any, prefix: str) -> Saved:
        """The description but for its kind, and the tensors."""

    @abc.abstractmethod
    def rebuild(self, description: dict[str, Any], tensors: Tensors, prefix: str) -> Any:
        """The inverse, for a file that may hold anything."""

    def contents(self, thing: Any) -> Any:
        """What tells this object from another of its class, for a checkpoint to know it by."""
        return self.describe(thing, "")


FORMATS: dict[str, Format] = {}


def register(new: Format) -> None:
    old = FORMATS.get(new.kind, new)
    # A notebook's cell may be run again, and so define the same class twice.
    if repr(old.cls) != repr(new.cls):
        raise ValueError(f"The kind {new.kind!r} belongs to {old.cls!r}. Choose another.")
    FORMATS[new.kind] = new


def format_of(thing: Any) -> Format | None:
    """That of the very class, as a subclass may hold more."""
    return next((each for each in FORMATS.values() if type(thing) is each.cls), None)


def saved_as(
    kind: str,
    *,
    settings: Sequence[str] | Mapping[str, str] = (),
    logs: Sequence[str] = (),
    arrays: Sequence[str] = (),
    parts: Sequence[str] = (),
    alone: bool = True,
    optional: Sequence[str] = (),
) -> Callable[[C], C]:
    """Register a class, so that `lt.save` and `lt.load` take it, alone or inside a reader.

    A file holds no code. It names the `kind`, and `lt.load` passes the saved attributes by name to
    the constructor, or to a class method `from_saved` if there is one. So import your class before
    you load it. Lists come back as tuples.

    Args:
        kind: The name of the class in a file, which should never change.
        settings: The attributes that are JSON values. A dict maps names in the file to them.
        logs: Tables of log-probabilities, or None. They come back as `lt.Logs`, without `log_`.
        arrays: Other arrays.
        parts: Objects that are saved in their turn, or tuples of them. A first `_` is dropped.
        alone: Whether a file may hold this object by itself.
        optional: Settings that are written only if they are neither None nor empty, so that a
            file without them reads as it did before the class had them.

    Returns:
        A decorator for the class.
    """
    named = settings if isinstance(settings, Mapping) else _in_file(settings)

    def declare(cls: C) -> C:
        register(_Listed(kind, cls, named, logs, arrays, parts, optional, alone=alone))
        return cls

    return declare


def describe(thing: Any, prefix: str = "") -> Saved:
    if type(thing) is tuple and prefix:
        each = [describe(item, f"{prefix}{i}.") for i, item in enumerate(thing)]
        return [item for item, _ in each], {k: x for _, more in each for k, x in more.items()}
    if (own := format_of(thing)) is None:
        raise TypeError(
            f"A {type(thing).__name__} cannot be saved, because files hold no code. "
            "The built-in ones can, and so can a class that lt.extend.saved_as has registered."
        )
    description, tensors = own.describe(thing, prefix)
    return {"kind": own.kind, **description}, tensors


def rebuild(description: Any, tensors: Tensors, prefix: str = "") -> Any:
    if isinstance(description, list):
        return tuple(rebuild(item, tensors, f"{prefix}{i}.") for i, item in enumerate(description))
    own = FORMATS.get(description["kind"])
    if own is None or not (own.alone or prefix):
        raise ValueError(
            f"The kind {description['kind']!r} is unknown. Upgrade lmtheory, or import the class "
            "that lt.extend.saved_as registers under it."
        )
    return own.rebuild(description, tensors, prefix)


@dataclass(frozen=True)
class ModelFormat(Format):
    """A network, as the settings that fix its shape and all its weights by their path."""

    settings: Callable[[Any], dict[str, Any]]
    shell: Callable[[dict[str, Any], int], Any]
    """From settings, and the number of tensors at hand, to a model with shapes for weights."""

    def describe(self, thing: Any, prefix: str) -> Saved:
        return {"settings": self.settings(thing)}, trees.named(thing, prefix)

    def rebuild(self, description: dict[str, Any], tensors: Tensors, prefix: str) -> Any:
        shell = self.shell(description["settings"], len(tensors))
        return trees.fill_weights(shell, tensors, prefix)


@runtime_checkable
class _Restored(Protocol):
    @classmethod
    def from_saved(cls, **saved: Any) -> Any: ...


@dataclass(frozen=True)
class _Listed(Format):
    """The attributes that `saved_as` lists."""

    settings: Mapping[str, str]
    logs: Sequence[str]
    arrays: Sequence[str]
    parts: Sequence[str]
    optional: Sequence[str]

    def describe(self, thing: Any, prefix: str) -> Saved:
        if is_traced(thing):
            raise TypeError("Traced tables have no values to save. Call save outside jit and grad.")
        thing = lawful(thing) if isinstance(thing, Lawful) else thing  # It may have been trained.
        optional, parts = (_read(thing, _in_file(x)) for x in (self.optional, self.parts))
        settings = _read(thing, self.settings)
        # 0 and False are values, and are written. Only None and what is empty are left out.
        settings |= {k: x for k, x in optional.items() if x or x == 0}
        tables = _read(thing, {name: name for name in (*self.logs, *self.arrays)})
        for name in (name for name, x in tables.items() if callable(x)):
            name = name.removeprefix("log_")
            raise TypeError(f"{name} is a function, but files hold no code. Give it as a table.")
        description = {"settings": settings}
        tensors = {prefix + name: digits_of(x) for name, x in tables.items() if x is not None}
        # Catches a field that was not listed, or a constructor that changes its arguments. The
        # settings pass through JSON, as they will in a file.
        if not self.logs and not issubclass(self.cls, _Restored):
            again = self.cls(**_tuples(json.loads(json.dumps(settings))), **tables, **parts)
            _require_same(*lawful((thing, again)))
        for name, part in parts.items():
            if isinstance(part, functools.partial):
                raise TypeError(
                    f"A {type(thing).__name__} cannot be saved, because files hold no code."
                )
            description[name], more = describe(part, f"{prefix}{name}.")
            tensors |= more
        return description, tensors

    def rebuild(self, description: dict[str, Any], tensors: Tensors, prefix: str) -> Any:
        logs = {name: tensors[prefix + name] for name in self.logs if prefix + name in tensors}
        arrays = {name: tensors[prefix + name] for name in self.arrays}
        _check(description["settings"], logs, arrays)
        made = (self.cls.from_saved if issubclass(self.cls, _Restored) else self.cls)(
            **_tuples(description["settings"]),
            **{x: rebuild(description[x], tensors, f"{prefix}{x}.") for x in _in_file(self.parts)},
            **arrays,
            **{name.removeprefix("log_"): SavedLogs(x) for name, x in logs.items()},
        )
        # A constructor that only keeps its arguments would leave NumPy's arrays where JAX's were.
        if any(isinstance(leaf, np.ndarray) for leaf in jax.tree.leaves(made)):
            return jax.tree.map(lambda x: jnp.asarray(x) if isinstance(x, np.ndarray) else x, made)
        return made

    def contents(self, thing: Any) -> Any:
        # `describe` would give up at a part that is code, and leave the rest unsigned.
        names = {**_in_file([*self.logs, *self.arrays, *self.parts]), **self.settings}
        return self.kind, _read(thing, names)


def _in_file(attributes: Sequence[str]) -> dict[str, str]:
    return {attribute.lstrip("_"): attribute for attribute in attributes}


def _read(thing: Any, attributes: Mapping[str, str]) -> dict[str, Any]:
    return {name: getattr(thing, attribute) for name, attribute in attributes.items()}


def _require_same(thing: Any, again: Any) -> None:
    """Refuse to write a file from which the constructor would make something else."""
    (old, structure), (new, rebuilt) = (jax.tree.flatten(_by_field(x)) for x in (thing, again))
    same = (x is y or np.array_equal(x, y) for x, y in zip(old, new, strict=True))
    if structure != rebuilt or not all(same):
        raise ValueError(
            f"A {type(thing).__name__} made from what saved_as lists would differ from this one. "
            "List every field, or give the class a from_saved that takes them as they are."
        )


def _by_field(tree: Any) -> Any:
    """Equinox's own structure also tells whether a module has ever been flattened."""

    def one(node: Any) -> Any:
        if not isinstance(node, eqx.Module):
            return node
        return type(node), _by_field(
            [getattr(node, x.name, None) for x in dataclasses.fields(node)]
        )

    return jax.tree.map(one, tree, is_leaf=lambda node: isinstance(node, eqx.Module))


def _tuples(value: Any) -> Any:
    """JSON has no tuples, and a static field cannot be a list."""
    if isinstance(value, dict):
        return {name: _tuples(x) for name, x in value.items()}
    return tuple(map(_tuples, value)) if isinstance(value, list) else value


def _check(settings: dict[str, Any], logs: Tensors, arrays: Tensors) -> None:
    """Refuse sizes that cost a file nothing to state, before a constructor acts on them."""
    require(settings, dict, "settings")
    for name, value in settings.items():
        limit = MAX_STEPS if name == "steps" else MAX_ELEMENTS
        if name in ("steps", "every", "vocab_size", "num_tasks") and (value or 0) > limit:
            raise ValueError(f"{name} is {value}, and the limit in a file is {limit:,}.")
    for name, tensor in (logs | arrays).items():
        if not tensor.size or tensor.dtype.kind not in ("f" if name in logs else "fiub"):
            raise ValueError(f"{name} cannot be {tensor.dtype}{list(tensor.shape)}.")
