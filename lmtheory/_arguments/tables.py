"""From the user's probability tables to checked, normalised logs."""

from collections.abc import Sequence
from typing import Any, TypeAlias

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, ArrayLike

from .._numerics.arrays import Table, is_traced, namespace
from .._numerics.logspace import float_dtype, log_normalize, safe_log
from .._numerics.underflow import range_of
from .containers import require_no_names, unwrapped
from .digits import with_digits
from .parameters import note


class Logs(eqx.Module):
    """Marks a table as natural logs, for a family's constructor or for a prior.

    Use it where a probability would underflow, or where you have `log_softmax` of some parameters:
    `lt.NGramTasks(lt.Logs(jax.nn.log_softmax(logits)))`. Zero is `-inf`, and the exponentials of
    each row must still sum to 1.
    """

    values: Any
    """The logs, laid out as the probabilities would be."""


class SavedLogs(Logs):
    """Logs from a file, which keep their last digits unless they are in a lower precision."""


TableLike: TypeAlias = ArrayLike | Sequence[Any] | Logs

SUM_TOLERANCE = 5e-3
"""How far from 1 a row may sum. Wide enough for probabilities typed to three digits."""


def on_device(array: Table) -> Array:
    """The array as JAX's own, with nothing compiled."""
    return array if isinstance(array, Array) else jax.device_put(array)


def as_array(values: Any, name: str, hidden: int | None = None) -> Table:
    """A NumPy array, or JAX's if any of the values is traced. Masked entries become `hidden`."""
    values = unwrapped(values, name, hidden)
    try:
        return np.asarray(values)
    except jax.errors.TracerArrayConversionError:
        return jnp.asarray(values)
    except ValueError:
        raise ValueError(f"{name} is ragged: its rows have different lengths.") from None


def as_table(values: TableLike, name: str, *, may_be_empty: bool = False) -> Table:
    """`values` as a real array."""
    table = as_array(values, name)
    if table.dtype.kind == "O" and not table.ndim:
        raise TypeError(f"{name} must be an array of real numbers, not a {type(values).__name__}.")
    # NumPy does not know bfloat16 as a float, but JAX does.
    if table.dtype.kind not in "biuf" and not jnp.issubdtype(table.dtype, jnp.floating):
        raise TypeError(f"{name} must hold real numbers, but its dtype is {table.dtype}.")
    if table.size == 0 and not may_be_empty:
        raise ValueError(f"{name} is empty: its shape is {table.shape}.")
    # Known values stay in float64 until their logs are taken, in either precision.
    return table.astype(float_dtype() if is_traced(table) else np.float64)


def finite(values: Any, name: str, *, may_be_empty: bool = False) -> Table:
    """`values` as a real array that the precision of inference can hold."""
    table = as_table(values, name, may_be_empty=may_be_empty)
    if (
        isinstance(table, np.ndarray)
        # The test is negated so that it catches NaN too.
        and (bad := ~(np.abs(table) <= range_of(float_dtype()).max)).any()
    ):
        raise ValueError(f"{name} holds {table[bad][0]}, and must be finite in {float_dtype()}.")
    return table


def as_known_table(values: TableLike, name: str) -> np.ndarray:
    """`values` in float64 on the host, for work that cannot be traced."""
    table = as_table(values, name)
    if not isinstance(table, np.ndarray):
        raise TypeError(f"{name} is traced, but its values are needed. Call this outside jit.")
    return table


def check_shape(table: Table, name: str, **axes: int | None) -> None:
    """Require the named axes in order. A size of None is free; trailing underscores are dropped."""
    sizes = list(axes.values())
    if table.ndim == len(sizes) and all(
        wanted in (None, size) for wanted, size in zip(sizes, table.shape, strict=True)
    ):
        return
    layout = ", ".join(
        axis.rstrip("_") + ("" if size is None else f"={size}") for axis, size in axes.items()
    )
    lacks_task = table.ndim == len(sizes) - 1 and next(iter(axes)) == "task"
    hint = f" For a single task, pass {name}[None] or [{name}]." if lacks_task else ""
    raise ValueError(f"{name} must have shape [{layout}], but has shape {table.shape}.{hint}")


def normalized(
    table: Table, name: str, outcome_axes: int = 1, labels: Sequence[Sequence[str]] | None = None
) -> Table:
    """`table` scaled to sum to 1 over its last `outcome_axes` axes.

    Known values are checked first, and `labels` names each axis's entries in the errors. Traced
    values cannot be checked: a negative one gives NaN.
    """
    axes = tuple(range(table.ndim - outcome_axes, table.ndim))
    if isinstance(table, np.ndarray):
        _check_laws(table, name, axes, labels)
    else:  # A zero is structure, not a parameter: its gradient is 0, through the sum as well.
        table = jnp.where(table == 0, 0.0, table)
    return table / table.sum(axis=axes, keepdims=True)


def conditional(weights: Table) -> Table:
    """Weights scaled to laws on the last axis, uniform where there is no weight."""
    weights = namespace(weights).where((weights == 0).all(axis=-1, keepdims=True), 1.0, weights)
    return weights / weights.sum(axis=-1, keepdims=True)


def to_log(table: Table) -> Array:
    """Logs on the device. Known values are cast after their log, so 1e-60 survives float32."""
    return as_parameter(_log(table))


def as_parameter(logs: Table) -> Array:
    """Checked logs on the device, which `lawful` then has no need to examine."""
    return note(with_digits(on_device(logs.astype(float_dtype())), logs))


def entries(given: TableLike, name: str) -> Table:
    """The numbers of a table that may be `Logs`."""
    return as_table(given.values if isinstance(given, Logs) else given, name)


def log_laws(table: Table, given: TableLike, name: str, outcome_axes: int = 1) -> Table:
    """The checked and normalised logs of the `entries` of `given`, perhaps rearranged."""
    if not isinstance(given, Logs):
        return _log(normalized(table, name, outcome_axes))
    axes = tuple(range(table.ndim - outcome_axes, table.ndim))
    if not isinstance(table, np.ndarray):
        return log_normalize(table.reshape(*table.shape[: axes[0]], -1)).reshape(table.shape)
    with np.errstate(over="ignore"):
        probs = np.exp(table)
    _check_laws(probs, f"exp({name})", axes, None)
    log_sums = np.log(probs.sum(axis=axes, keepdims=True))
    # Scaling a saved law again would move its last digits, and with them draws and ties.
    as_saved = isinstance(given, SavedLogs) and given.values.dtype in (float_dtype(), np.float64)
    if as_saved and np.abs(log_sums).max() < 1e-4:
        return table.astype(given.values.dtype)  # pyright: ignore[reportAttributeAccessIssue]
    return table - log_sums


def log_table(given: TableLike, name: str, **axes: int | None) -> Array:
    """The logs of a table with the named axes, whose last axis is the outcome."""
    table = entries(given, name)
    check_shape(table, name, **axes)
    return as_parameter(log_laws(table, given, name))


def probability(value: ArrayLike, name: str) -> Table:
    """One number in [0, 1], known or traced."""
    number = as_table(value, name)
    if number.ndim != 0:
        raise ValueError(f"{name} must be a single number, but has shape {number.shape}.")
    if isinstance(number, np.ndarray) and not 0 <= number <= 1:
        raise ValueError(f"{name} must lie between 0 and 1, but is {number}.")
    return number


def log_coin(heads: Table) -> Array:
    """log(1 - heads) and log(heads). At 0 and 1 the gradient is 0, as for any zero in a table."""
    return log_coins(heads, "the probability")


def _log(table: Table) -> Table:
    with np.errstate(divide="ignore"):
        return np.log(table) if isinstance(table, np.ndarray) else safe_log(table)


def _check_laws(
    table: np.ndarray, name: str, axes: tuple[int, ...], labels: Sequence[Sequence[str]] | None
) -> None:
    def entry(index: Sequence[int]) -> str:
        if labels is not None:
            return name + "".join(f".{labels[axis][i]}" for axis, i in enumerate(index))
        return f"{name}[{', '.join(map(str, index))}]" if len(index) else name

    invalid = ~(np.isfinite(table) & (table >= 0))
    if invalid.any():
        index = np.argwhere(invalid)[0]
        raise ValueError(
            f"The row {entry(index[: axes[0]])} holds {table[tuple(index)]} at {entry(index)}. "
            "Probabilities must be finite and at least 0."
        )
    with np.errstate(over="ignore"):
        sums = table.sum(axis=axes)
    wrong = np.abs(sums - 1) > SUM_TOLERANCE
    if wrong.any():
        index = np.argwhere(wrong)[0]
        message = f"The row {entry(index)} sums to {sums[tuple(index)]:.6g}, not 1."
        if labels is not None and sums[tuple(index)] == 0:
            message += " Is it missing?"
        if len(axes) == 1 and table.ndim >= 2 and np.allclose(table.sum(-2), 1, 0, SUM_TOLERANCE):
            message += (
                " The columns do sum to 1. The outcome goes on the last axis, so you may want "
                "the transpose, np.swapaxes(table, -1, -2)."
            )
        raise ValueError(message)


def one_each(**values: Any) -> list[Table]:
    """Numbers or lists of them, broadcast to one entry for each task."""
    for name, value in values.items():
        require_no_names(value, name)
    tables = {name: as_table(value, name) for name, value in values.items()}
    sizes = {name: table.size for name, table in tables.items()}
    if any(table.ndim > 1 for table in tables.values()) or len({1, *sizes.values()}) > 2:
        shapes = " and ".join(f"{name} has shape {x.shape}" for name, x in tables.items())
        raise ValueError(f"Give one number, or a list with one for each task, but {shapes}.")
    return [namespace(x).broadcast_to(x, (max(sizes.values()),)) for x in tables.values()]


def log_coins(heads: Table, name: str) -> Array:
    """`log_coin` for an array of probabilities, which are checked if they are known."""
    if isinstance(heads, np.ndarray) and not (inside := (heads >= 0) & (heads <= 1)).all():
        raise ValueError(f"{name} must lie between 0 and 1, but holds {heads[~inside][0]}.")
    return to_log(normalized(namespace(heads).stack([1 - heads, heads], axis=-1), name))


def log_positives(values: Table, name: str) -> Array:
    """The logs of finite numbers above 0, which are checked if they are known."""
    if isinstance(values, np.ndarray) and not (fine := (values > 0) & (values < np.inf)).all():
        raise ValueError(f"{name} must be finite and above 0, but holds {values[~fine][0]}.")
    return to_log(values)
