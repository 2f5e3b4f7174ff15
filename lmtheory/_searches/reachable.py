"""The largest value of a function over the states that histories reach."""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import equinox as eqx
import jax
import numpy as np
from jaxtyping import Array, Bool, Float

from .._arguments.limits import WORKING_ELEMENTS
from .._execution.compiling import compiled

MAX_KEPT_BYTES = 2**28
MAX_EXPANDED_BYTES = 2**32
_SAMPLED_LEVELS = 1024

Expand = Callable[[Any, Any], tuple[Float[Array, ""], Any, Bool[Array, " child"]]]
"""From a model and a state: the value there, the states one token on, and which of them count."""


class Supremum(NamedTuple):
    """The largest value over the histories of at most each length."""

    values: list[float]
    """The last also stands for greater lengths."""
    exact_length: int | float
    """Up to this length no history was left out. Beyond it the values are lower bounds."""

    def at(self, length: int) -> float:
        return self.values[min(length, len(self.values) - 1)]


def supremum(expand: Expand, model: Any, start: Any, length: int, *, sample: bool) -> Supremum:
    """A breadth-first search that follows equal states once, so finite families allow any length.

    When the states pass the limits it stops or, with `sample`, follows a random few of each length.
    """
    packer, rng = _Packer(start), np.random.default_rng(0)
    frontier = packer.pack(jax.tree.map(lambda leaf: np.asarray(leaf)[None], start))
    size = len(frontier[0])
    cost = size * eqx.filter_eval_shape(expand, model, start)[2].size
    width = min(max(8 * WORKING_ELEMENTS // cost, 1), 1024)
    most = MAX_KEPT_BYTES // (size + 128)  # With what Python spends on each.
    seen, values, largest, spent, exact_length = set(frontier), [], 0.0, 0, math.inf
    for depth in range(length + 1):
        if depth > exact_length:
            if not sample or depth > exact_length + _SAMPLED_LEVELS:
                break
            seen, frontier = set(), [frontier[i] for i in rng.permutation(len(frontier))[:width]]
        found: dict[bytes, None] = {}
        for first in range(0, len(frontier), width):
            part = frontier[first : first + width]
            states = packer.unpack(part + part[:1] * (width - len(part)))
            value, children, counted = jax.device_get(_expand_all(expand, model, states))
            largest = max(largest, float(value.max()))
            if depth == length or (first and depth >= exact_length):
                continue
            counted = counted & (np.arange(width) < len(part))[:, None]
            found |= dict.fromkeys(packer.pack(children, counted))
            spent += cost * len(part)
            if spent > MAX_EXPANDED_BYTES or len(seen) + len(found) > most:
                exact_length = min(exact_length, depth)
        values.append(largest)
        frontier = [state for state in found if state not in seen]
        seen.update(frontier)
        if not frontier:
            break
    return Supremum(values, exact_length)


@compiled
def _expand_all(expand: Expand, model: Any, states: Any) -> tuple[Array, Any, Array]:
    return jax.vmap(lambda state: expand(model, state))(states)


class _Packer:
    """States as strings of bytes, which Python hashes and compares exactly."""

    def __init__(self, example: Any) -> None:
        leaves, self._structure = jax.tree.flatten(jax.tree.map(np.asarray, example))
        self._record = np.dtype([(str(i), x.dtype, x.shape) for i, x in enumerate(leaves)])

    def pack(self, states: Any, chosen: Any = slice(None)) -> list[bytes]:
        leaves = [leaf[chosen] for leaf in jax.tree.leaves(states)]
        records = np.empty(len(leaves[0]), self._record)
        for index, leaf in enumerate(leaves):
            records[str(index)] = leaf
        return records.view(f"V{self._record.itemsize}").tolist()

    def unpack(self, states: list[bytes]) -> Any:
        records = np.frombuffer(b"".join(states), self._record)
        leaves = [np.ascontiguousarray(records[name]) for name in self._record.names or ()]
        return jax.tree.unflatten(self._structure, leaves)
