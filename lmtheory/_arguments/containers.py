"""What users keep numbers and names in, as arrays and lists, with no mask or label dropped."""

from collections.abc import Sequence
from typing import Any

import jax.numpy as jnp
import numpy as np

from .limits import check_size

_PLAIN = frozenset({bool, int, float, str, np.ndarray})


def unwrapped(values: Any, name: str, hidden: int | None = None) -> Any:
    """`values`, at any depth of lists, with nothing left that `np.asarray` would misread.

    Masked entries become `hidden`, and are refused if there is no such value.
    """
    if isinstance(values, list | tuple):
        if set(map(type, values)) <= _PLAIN:
            return values
        return [unwrapped(item, name, hidden) for item in values]
    if isinstance(values, set | frozenset):
        raise TypeError(f"{name} is a set, which has no order. Pass a list.")
    if hasattr(values, "filled") and np.ma.is_masked(values):
        if hidden is None or values.dtype.kind not in "iu":
            raise ValueError(f"{name} has masked entries. Say what they are with .filled(value).")
        return values.astype(np.int64).filled(hidden)
    if hasattr(values, "detach"):  # A PyTorch tensor, perhaps with a gradient or on a GPU.
        if str(values.dtype) == "torch.bfloat16":  # NumPy has that only through JAX.
            return values.float().numpy(force=True).astype(jnp.bfloat16)
        return values.numpy(force=True)
    if hasattr(values, "toarray"):  # A scipy.sparse matrix.
        check_size(values.shape, f"As a dense table, {name}", "Use fewer states.")
        return values.toarray()
    if hasattr(values, "columns") and hasattr(values, "index"):  # A pandas DataFrame.
        rows, columns = list(values.index), list(values.columns)
        if hidden is None and rows != columns and set(rows) == set(columns):
            raise ValueError(
                f"{name} has the same labels on its rows and its columns, in different orders. "
                "Put them in one, as with table.loc[names, names]."
            )
    return values


def as_list(values: Any) -> Any:
    """A NumPy array or a pandas Series of strings or of sequences as a list. Else `values`."""
    kind = getattr(getattr(values, "dtype", None), "kind", None)
    if kind in ("U", "O", "T") and np.ndim(values) and not np.ma.is_masked(values):
        return np.asarray(values, object).tolist()
    return values


def require_no_names(values: Any, name: str) -> None:
    """For an argument that is read by position, and has no names to be matched with."""
    if any(isinstance(label, str) for labels in (labels_of(values) or ())[:1] for label in labels):
        raise ValueError(
            f"{name} is labelled with names, but is read by position. Put it in order, and pass "
            "its .to_numpy()."
        )


def labels_of(values: Any) -> Sequence[Sequence[Any]] | None:
    """The labels on each axis of a table from pandas or xarray, neither of which is imported."""
    if hasattr(values, "iloc"):
        return values.axes
    if hasattr(values, "get_index"):
        return [values.get_index(axis) for axis in values.dims]
    return None
