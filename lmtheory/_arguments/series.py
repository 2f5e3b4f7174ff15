"""Checks on sequences of real inputs and observations, with a mask of the steps that count."""

import itertools
from typing import Any

import jax.numpy as jnp
import numpy as np

from .._numerics.logspace import float_dtype
from .containers import labels_of
from .tables import Table, as_array, namespace


def as_numbers(values: Any, name: str) -> Table:
    """An array of numbers, in the dtype in which they were given."""
    array = as_array(values, name)
    if array.dtype.kind not in "biuf" and not jnp.issubdtype(array.dtype, jnp.floating):
        raise TypeError(f"{name} must hold real numbers, but its dtype is {array.dtype}.")
    return array


def is_outcome(values: Table, size: int) -> Table:
    """Which values are whole numbers from 0 to `size - 1`. NaN is not one."""
    return (values >= 0) & (values < size) & (values == namespace(values).floor(values))


def finite_steps(x: Table | None, y: Table, mask: Any) -> tuple[Any, Table, Table, Table]:
    """x and y in the precision of inference, the mask, and the rounding error that they came with.

    What the mask hides becomes 0, unless it is a finite x. An int32 x stays as it is.
    """
    mask = np.ones(y.shape, bool) if mask is None else as_array(mask, "mask")
    if mask.dtype != bool or mask.shape != y.shape:
        raise ValueError(
            f"mask must be booleans of y's shape {y.shape}, True at the points that count, but is "
            f"{mask.dtype}{list(mask.shape)}."
        )
    # Data that was made in float32 is exact only to float32's rounding.
    kinds = [y.dtype, float_dtype(), *([] if x is None else [x.dtype])]
    eps = max(float(jnp.finfo(kind).eps) for kind in kinds if jnp.issubdtype(kind, jnp.floating))

    def checked(values: Table, name: str) -> Table:
        with np.errstate(over="ignore"):
            values = values.astype(float_dtype())
        xp = namespace(values, mask)
        if xp is np and np.isfinite(values).all():
            return values
        counted = mask.reshape(mask.shape + (1,) * (values.ndim - mask.ndim))
        if xp is np and (bad := ~np.isfinite(values) & counted).any():
            raise ValueError(
                f"{name} holds {values[bad][0]} at {np.argwhere(bad)[0].tolist()}. Every value "
                f"must be finite in {float_dtype()}. To leave a point out, pass mask=."
            )
        return xp.where(counted | xp.isfinite(values), values, 0)

    x = x if x is None or x.dtype == np.int32 else checked(x, "x")
    y = namespace(y, mask).where(mask, checked(y, "y"), 0)
    return x, y, mask, np.full(y.shape, eps, float_dtype())


def require_one_order(**tables: Any) -> None:
    """The steps are read in order, so labelled rows must be in the same one."""
    rows = {name: list(axes[0]) for name, x in tables.items() if (axes := labels_of(x))}
    for (one, first), (other, second) in itertools.combinations(rows.items(), 2):
        if first != second and set(first) == set(second):
            raise ValueError(
                f"{one} and {other} have the same labels on their rows, in different orders. Put "
                f"them in one, as with {other}.loc[{one}.index]."
            )
