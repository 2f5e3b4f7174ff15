"""From objects to a description with named tensors, and back. Each class declares its own format.

A description holds a `kind`, its settings and its parts. Tensors are named by their path, such as
`tasks.log_emissions`, and hold logs, so that a probability below float32's range survives. Loading
goes through the constructors, so a file is checked like any other input.
"""

import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple, Protocol, TypeAlias, TypeVar, runtime_checkable

import numpy as np

from .._arguments.limits import MAX_ELEMENTS, require
from .._arguments.parameters import Lawful, lawful
from .._arguments.tables import SavedLogs, is_traced
from .container import Tensors

C = TypeVar("C", bound=type)

Saved: TypeAlias = tuple[Any, Tensors]

MAX_STEPS = 2**20
"""The most steps in a saved path, and tokens in one of its examples. No tensor bounds these."""


class Format(NamedTuple):
    kind: str
    cls: Any
    settings: Mapping[str, str]
    logs: Sequence[str]
    arrays: Sequence[str]
    parts: Sequence[str]
    alone: bool
    optional: Sequence[str]


@runtime_checkable
class _Restored(Protocol):
    @classmethod
    def from_saved(cls, **saved: Any) -> Any: ...


FORMATS: dict[str, Format] = {}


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
    """Declare which attributes of a class `save` writes.

    `load` passes them by name to the class's `from_saved` if it has one, or else to its constructor.
    A class whose tensors have no fixed names gives `_describe` and `_rebuild` instead.

    Args:
        kind: The name of the class in a file, which can never change.
        settings: JSON values. A dict maps their names in the file to the attributes.
        logs: Tables of log-probabilities, or None. They come back as `Logs`, without `log_`.
        arrays: Other arrays.
        parts: Objects that are saved in their turn, or tuples of them. A first `_` is dropped.
        alone: Whether a file may hold this object by itself.
        optional: Settings that are written only if they are neither None nor empty, so that a
            file without them reads as it did before the class had them.
    """
    named = settings if isinstance(settings, Mapping) else {x.lstrip("_"): x for x in settings}

    def declare(cls: C) -> C:
        FORMATS[kind] = Format(kind, cls, named, logs, arrays, parts, alone, optional)
        return cls

    return declare


def describe(thing: Any, prefix: str = "") -> Saved:
    if type(thing) is tuple and prefix:
        each = [describe(item, f"{prefix}{i}.") for i, item in enumerate(thing)]
        return [item for item, _ in each], {k: x for _, more in each for k, x in more.items()}
    own = next((each for each in FORMATS.values() if type(thing) is each.cls), None)
    if own is None:
        raise TypeError(
            f"A {type(thing).__name__} cannot be saved, because files hold no code. "
            "The built-in families, models, baselines and path priors can."
        )
    if hasattr(own.cls, "_describe"):
        description, tensors = own.cls._describe(thing)
        return {"kind": own.kind, **description}, {prefix + k: x for k, x in tensors.items()}
    if is_traced(thing):
        raise TypeError("Traced tables have no values to save. Call save outside jit and grad.")
    thing = lawful(thing) if isinstance(thing, Lawful) else thing  # It may have been trained.
    settings = {name: getattr(thing, attribute) for name, attribute in own.settings.items()}
    settings |= {x.lstrip("_"): value for x in own.optional if (value := getattr(thing, x))}
    description = {"kind": own.kind, "settings": settings}
    tables = {name: getattr(thing, name) for name in (*own.logs, *own.arrays)}
    for name in (name for name, x in tables.items() if callable(x)):
        name = name.removeprefix("log_")
        raise TypeError(f"{name} is a function, but files hold no code. Give it as a table.")
    tensors = {prefix + name: np.asarray(x) for name, x in tables.items() if x is not None}
    for part in own.parts:
        name = part.lstrip("_")
        if isinstance(getattr(thing, part), functools.partial):
            raise TypeError(
                f"A {type(thing).__name__} cannot be saved, because files hold no code."
            )
        description[name], more = describe(getattr(thing, part), f"{prefix}{name}.")
        tensors |= more
    return description, tensors


def rebuild(description: Any, tensors: Tensors, prefix: str = "") -> Any:
    if isinstance(description, list):
        return tuple(rebuild(item, tensors, f"{prefix}{i}.") for i, item in enumerate(description))
    own = FORMATS.get(description["kind"])
    if own is None or not (own.alone or prefix):
        raise ValueError(f"The kind {description['kind']!r} is unknown. Upgrade lmtheory.")
    if hasattr(own.cls, "_rebuild"):
        inside = {k.removeprefix(prefix): x for k, x in tensors.items() if k.startswith(prefix)}
        return own.cls._rebuild(description, inside)
    logs = {name: tensors[prefix + name] for name in own.logs if prefix + name in tensors}
    arrays = {name: tensors[prefix + name] for name in own.arrays}
    _check(description["settings"], logs, arrays)
    parts = [part.lstrip("_") for part in own.parts]
    return (own.cls.from_saved if issubclass(own.cls, _Restored) else own.cls)(
        **description["settings"],
        **{part: rebuild(description[part], tensors, f"{prefix}{part}.") for part in parts},
        **arrays,
        **{name.removeprefix("log_"): SavedLogs(x) for name, x in logs.items()},
    )


def _check(settings: dict[str, Any], logs: Tensors, arrays: Tensors) -> None:
    """Refuse sizes that cost a file nothing to state, before a constructor acts on them."""
    require(settings, dict, "settings")
    for name, value in settings.items():
        limit = MAX_STEPS if name == "steps" else MAX_ELEMENTS
        if name in ("steps", "every", "vocab_size", "num_tasks") and (value or 0) > limit:
            raise ValueError(f"{name} is {value}, and the limit in a file is {limit:,}.")
    for name, tensor in (logs | arrays).items():
        if not tensor.size or tensor.dtype.kind not in ("f" if name in logs else "fi"):
            raise ValueError(f"{name} cannot be {tensor.dtype}{list(tensor.shape)}.")
