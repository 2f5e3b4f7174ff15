"""What users keep numbers and names in, as arrays and lists, with no mask or label dropped."""

import sys
from collections.abc import Sequence
from typing import Any, Protocol, runtime_checkable

import jax
import jax.numpy as jnp
import numpy as np

from .limits import check_size

_PLAIN = frozenset({bool, int, float, str, np.ndarray})
_UNLABELLED = np.ndarray, np.generic, int, float, str, list, tuple, type(None), jax.Array
"""Ruled out first, because a check against a protocol takes microseconds."""


@runtime_checkable
class _Pandas(Protocol):
    """A Series or a DataFrame, from pandas or from a library that imitates it."""

    iloc: Any
    axes: Sequence[Sequence[Any]]


@runtime_checkable
class _Xarray(Protocol):
    dims: Sequence[Any]

    def get_index(self, axis: Any, /) -> Sequence[Any]: ...


def unwrapped(values: Any, name: str, hidden: int | None = None) -> Any:
    """`values`, at any depth of lists, with nothing left that `np.asarray` would misread.

    Masked entries become `hidden`, and are refused if there is no such value.
    """
    if isinstance(values, list | tuple):
        # A long list of plain numbers is passed without a call for each.
        if set(map(type, values)) <= _PLAIN:
            return values
        return [unwrapped(item, name, hidden) for item in values]
    require_order(values, name)
    # A library that nobody has imported has made no values, and these two are slow to import.
    torch, sparse = sys.modules.get("torch"), sys.modules.get("scipy.sparse")
    if torch and isinstance(values, torch.Tensor):  # Perhaps with a gradient, or on a GPU.
        if values.dtype == torch.bfloat16:  # NumPy has that only through JAX.
            return values.float().numpy(force=True).astype(jnp.bfloat16)
        return values.numpy(force=True)
    if sparse and sparse.issparse(values):
        check_size(values.shape, f"As a dense table, {name}", "Use fewer states.")
        return values.toarray()
    if isinstance(values, np.ma.MaskedArray) and np.ma.is_masked(values):
        if hidden is None or values.dtype.kind not in "iu":
            raise ValueError(f"{name} has masked entries. Say what they are with .filled(value).")
        return np.ma.filled(values.astype(np.int64), hidden)
    if hidden is None and len(labels := labels_of(values) or ()) == 2:
        rows, columns = map(list, labels)
        if isinstance(values, _Pandas) and rows != columns and set(rows) == set(columns):
            raise ValueError(
                f"{name} has the same labels on its rows and its columns, in different orders. "
                "Put them in one, as with table.loc[names, names]."
            )
    return values


def stated_shape(values: Any) -> tuple[int, ...]:
    """The shape of any library's array, or else (). Unlike `np.shape`, it converts nothing."""
    return getattr(values, "shape", ())


def as_list(values: Any) -> Any:
    """A NumPy array or a pandas Series of strings or of sequences as a list. Else `values`."""
    # The dtypes of pandas are not NumPy's, yet have a kind. Those of PyTorch have none.
    kind = getattr(getattr(values, "dtype", None), "kind", None)
    if kind in ("U", "O", "T") and np.ndim(values) and not np.ma.is_masked(values):
        return np.asarray(values, object).tolist()
    return values


def require_order(values: Any, name: str) -> None:
    if isinstance(values, set | frozenset):
        raise TypeError(f"{name} is a set, which has no order. Pass a list.")


def require_no_names(values: Any, name: str) -> None:
    """For an argument that is read by position, and has no names to be matched with."""
    if any(isinstance(label, str) for labels in (labels_of(values) or ())[:1] for label in labels):
        raise ValueError(
            f"{name} is labelled with names, but is read by position. Put it in order, and pass "
            "its .to_numpy()."
        )


def labels_of(values: Any) -> Sequence[Sequence[Any]] | None:
    """The labels on each axis of a table from pandas or xarray, neither of which is imported."""
    if isinstance(values, _UNLABELLED):
        return None
    if isinstance(values, _Pandas):
        return values.axes
    if isinstance(values, _Xarray):
        return [values.get_index(axis) for axis in values.dims]
    return None
