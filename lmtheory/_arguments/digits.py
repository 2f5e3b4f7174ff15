"""The float64 digits of a table that is held in float32.

Each rounded log is off in the same way at every use, so over a long text the errors add up. The
digits cannot be a leaf, which an optimiser would move and `jit` would round. So they are kept
beside the array, for as long as it lives.
"""

import weakref
from collections.abc import Callable
from typing import Any

import equinox as eqx
import jax
import numpy as np
from jaxtyping import Array

from .._numerics.arrays import is_traced
from .._numerics.logspace import with_x64
from .._numerics.underflow import is_wide

_DIGITS: dict[int, Any] = {}
"""By the array's identity. JAX's arrays never change."""


def with_digits(array: Array, exact: Any) -> Array:
    """The array, which was rounded from `exact`."""
    if array.dtype != exact.dtype == np.float64 and is_wide(np.float64):
        _DIGITS[id(array)] = exact
        weakref.finalize(array, _DIGITS.pop, id(array), None)
    return array


def has_digits(tree: Any) -> bool:
    """Whether no table of the tree has lost any."""
    tables = filter(eqx.is_array, jax.tree.leaves(tree))
    return all(id(x) in _DIGITS for x in tables if x.dtype == np.float32)


def digits_of(array: Any) -> np.ndarray:
    """On the host, in float64 if that was kept."""
    return np.asarray(_DIGITS.get(id(array), array))


def restored(tree: Any) -> Any:
    """The tree with float64 tables wherever they were kept. They go to the device on first use."""

    def one(leaf: Any) -> Any:
        if isinstance(exact := _DIGITS.get(id(leaf), leaf), np.ndarray) and exact is not leaf:
            # Otherwise `device_put` would round them to float32 again.
            with with_x64(True):
                exact = _DIGITS[id(leaf)] = jax.device_put(exact)
        return exact

    return jax.tree.map(one, tree)


def rearranged(array: Array, pick: Callable[[Any], Any]) -> Array:
    """`pick(array)`, for indexing that NumPy and JAX do alike. The digits follow."""
    if id(array) not in _DIGITS or is_traced(array):
        return pick(array)
    exact = np.array(pick(digits_of(array)))
    return with_digits(jax.device_put(exact.astype(array.dtype)), exact)
