"""Telling one run from another, by what a file would say of its parts and by what they compute."""

import contextlib
import dataclasses
import math
import zlib
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import equinox as eqx
import jax
import numpy as np

from ..._arguments.tables import on_device
from ..._numerics.arrays import size_of
from ..._storage import trees
from ..._storage.saving import format_of

_OTHER = {
    "model": "another model: its shape, its vocabulary or the seed of its weights differs",
    "data": "another language, corpus or prior",
    "reference": "another reference",
    "key": "another key",
    "optimizer": "another optimizer",
}
_ADVICE = {"steps": ". To go on from that run, pass it to train in place of the model"}
_CODE = object()
"""Stands for a function or a user's class, of which no description says all."""
_SHORT_TRIAL, _LONG_TRIAL = 100, 10_000
_RECORD_TOLERANCE = 1e-4
"""A device that rounds differently may draw a token differently, which moves a record this much.
Other documents altogether move it some thirty times as far."""


class Identity:
    """What must be the same for a checkpoint to be that of this run.

    Args:
        options: Plain settings, which must be equal.
        parts: The model, the data and the others of `_OTHER`, but for the optimiser.
        updates: What the optimiser does in a trial of at most so many steps.
        first_record: Measures each model, as the run does before its first step.
        is_kept: Whether the run has a checkpoint. If not, a long trial is not worth its time.
    """

    def __init__(
        self,
        options: dict[str, Any],
        parts: dict[str, Any],
        updates: Callable[[int], Any],
        first_record: Callable[[], list[dict[str, float]]],
        is_kept: bool,
    ) -> None:
        self._updates = updates
        parts = parts | {"optimizer": updates(_LONG_TRIAL if is_kept else _SHORT_TRIAL)}
        self._options, self._parts, self._first_record = options, parts, first_record
        described = {name: list(_described(part)) for name, part in parts.items()}
        self._has_code = any(x is _CODE for values in described.values() for x in values)
        signatures = {name: _signature(values) for name, values in described.items()}
        self.settings: dict[str, Any] = options | signatures | {"described": True}
        if not is_kept:
            self.settings["short_trial"] = True

    def difference(self, saved: dict[str, Any], history: Mapping[str, Any]) -> str | None:
        """In words, how the run with these settings and records differs, if it does."""
        if saved.get("first") != self._options.get("first"):
            then, now = (x.get("first") or 0 for x in (saved, self._options))
            return f"its start at step {then}, not {now}. Each stage needs a file of its own"
        for name, value in self._options.items():
            if saved.get(name) != value:
                return f"{name} = {saved.get(name)!r}, not {value!r}{_ADVICE.get(name, '')}"
        for name in self._parts:
            if not self._agrees(name, saved):
                return _OTHER[name]
        # Code has no description, and nor has the language in a checkpoint of 0.2. They are told
        # apart by what they compute, which is the first record of the stage.
        if not (self._has_code or is_undescribed(saved)):
            return None
        first = int(np.sum(history["stage"] < saved["stage"])) if "stage" in history else 0
        for row, record in enumerate(self._first_record(), first):
            for name, now in record.items():
                then = float(history[name][row]) if name in history else math.nan
                has_diverged = first > 0 and name in history and math.isnan(then)
                if not (
                    has_diverged or np.isclose(now, then, _RECORD_TOLERANCE, _RECORD_TOLERANCE)
                ):
                    return (
                        f"another language, reference or model: its {name} at step "
                        f"{history['step'][row]} was {then:.5g}, and this run's is {now:.5g}"
                    )
        return None

    def sign_optimizer(self, updates: Callable[[int, Any], Any], weights: Any) -> None:
        """Note what a user's optimiser does to fixed weights, by which a later stage knows it."""
        halves = jax.tree.map(lambda x: on_device(np.full(x.shape, 0.5, x.dtype)), weights)
        self.settings["own_optimizer"] = _signature(list(_described(updates(_SHORT_TRIAL, halves))))

    def has_optimizer_of(self, saved: dict[str, Any]) -> bool:
        both = [x.get("own_optimizer") for x in (saved, self.settings)]
        return None not in both and all(_matches(*both))

    def has_data_of(self, saved: dict[str, Any]) -> bool:
        same = all(saved.get(x) == self._options[x] for x in ("length", "batch_size", "where"))
        return same and all(_matches(saved["data"], self.settings["data"]))

    def _agrees(self, name: str, saved: dict[str, Any]) -> bool:
        old, new = saved[name], self.settings[name]
        if name == "optimizer" and "short_trial" in saved:
            new = _signature(list(_described(self._updates(_SHORT_TRIAL))))
        crc, size, mix = _matches(old, new)
        if is_undescribed(saved):
            if name in ("model", "optimizer"):
                return size
            if any(map(_is_module, jax.tree.leaves(self._parts[name], _is_module))):
                return True  # Only the first record can tell.
        return crc and size and mix


def _matches(old: Any, new: Any) -> list[bool]:
    """The sums are compared loosely, so that a run can move to a device that rounds differently."""
    slacks = 0, 1e-6 * new[1], 1e-6 * new[1]
    return [abs(x - y) <= slack for x, y, slack in zip(old, new, slacks, strict=True)]


def is_undescribed(settings: Mapping[str, Any]) -> bool:
    """Whether lmtheory 0.2 or earlier began this run, and so signed objects by private fields.

    Its signatures of plain arrays and the sizes of its weights can still be compared.
    """
    return "described" not in settings


def _described(thing: Any) -> Iterator[Any]:
    """The names, plain values and arrays of a thing, in an order that does not follow its class."""
    if thing is _CODE or isinstance(thing, int | float | str | None) or eqx.is_array(thing):
        yield thing
    elif isinstance(thing, list | tuple):
        for item in thing:
            yield from _described(item)
    elif isinstance(thing, Mapping):
        for name in sorted(thing, key=str):
            if thing[name] is not None:  # So that a format can gain an optional entry.
                yield from _described((str(name), thing[name]))
    else:
        yield from _described(_contents(thing))


def _contents(thing: Any) -> Any:
    """What a file would say of an object. Of any other, its fields or arrays, marked as code."""
    if own := format_of(thing):
        with contextlib.suppress(TypeError, ValueError):  # Its layers or its dtype were replaced.
            return own.contents(thing)
    if not dataclasses.is_dataclass(thing) or isinstance(thing, type):
        return _CODE, list(filter(eqx.is_array, jax.tree.leaves(thing)))
    fields = {x.name: getattr(thing, x.name, None) for x in dataclasses.fields(thing)}
    # A private setting may be that of one of our base classes, which can change.
    return _CODE, {k: x for k, x in fields.items() if k[0] != "_" or size_of(x)}


def _signature(values: list[Any]) -> list[float]:
    """A checksum of the plain values, shapes, integers and infinities, and two sums of the rest."""
    plain = [x for x in values if x is not _CODE and not eqx.is_array(x)]
    crc, size, mix, start = zlib.crc32(ascii(plain).encode()), 0.0, 0.0, 0
    for leaf in trees.named(list(filter(eqx.is_array, values))).values():
        crc = zlib.crc32(str(leaf.shape).encode(), crc)
        if leaf.dtype.kind in "biu":
            crc = zlib.crc32(np.ascontiguousarray(leaf).data, crc)
            continue
        numbers = leaf.astype(np.float64).ravel()
        finite = np.isfinite(numbers)
        crc = zlib.crc32(finite.data, crc)
        numbers[~finite] = 0.0
        size += float(np.linalg.norm(numbers))
        # The phase runs on from array to array, or two arrays of one shape could change places.
        mix += float(numbers @ np.cos(np.arange(start, start := start + len(numbers))))
    return [crc, size, mix]


def _is_module(thing: Any) -> bool:
    return isinstance(thing, eqx.Module)
