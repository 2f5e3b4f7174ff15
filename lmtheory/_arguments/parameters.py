"""Reading a module's tables as laws, whatever an optimiser or `eqx.tree_at` has put in them.

A table's leaf holds log-weights, which an optimiser may move freely, and it is read through
`lawful`. That gives a twin whose rows sum to 1, and which says so in its static structure. So code
that is about to loop, or to enter a compiled function, calls `lawful` once, and the reads inside
then cost nothing. A twin is never handed to the user, who could change its arrays again.
"""

import dataclasses
import functools
import math
import weakref
from collections.abc import Callable
from typing import Any, TypeVar

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.core import Tracer
from jaxtyping import Array, Float

from .module import Module, replaced

T = TypeVar("T")
L = TypeVar("L", bound="Lawful")

_NOTES: dict[int, Any] = {}
"""What is known of some arrays, by identity. JAX's arrays never change, so it stays true."""
_SOUND = object()


def note(array: Array, fact: Any = _SOUND) -> Array:
    """Keep a fact for as long as the array lives. By default, that it can be read as it is."""
    if id(array) not in _NOTES:
        # Python reuses the id of an object that has gone, so the note must go with the array.
        weakref.finalize(array, _NOTES.pop, id(array), None)
    _NOTES[id(array)] = fact
    return array


def noted(array: Any) -> Any:
    return _NOTES.get(id(array))


def as_laws(logs: Float[Array, "*shape"], axes: tuple[int, ...] = (-1,)) -> Float[Array, "*shape"]:
    """Log-weights scaled to sum to 1 over `axes`, with the gradient of that scaling.

    A row that is a law up to rounding keeps every bit, so that draws and ties do not depend on how
    a table got here. `-inf` stays, also where it fills a row. A known array is examined only once.
    """
    if (known := noted(logs)) is not None:
        return logs if known is _SOUND else known
    if isinstance(logs, Tracer):
        return _jitted_laws(logs, axes)
    # Inside a user's `jit`, work on a known array would otherwise be traced, and could be neither
    # checked nor noted.
    with jax.ensure_compile_time_eval():
        if isinstance(logs, np.ndarray) or len(logs.devices()) == 1:  # NumPy compiles nothing.
            laws, offset = _scaled(np.asarray(logs), axes)
        else:
            laws, offset = _scaled_on_devices(logs, axes)
        if not np.isfinite(offset):
            raise ValueError(
                f"A table of logs with shape {logs.shape} holds nan or inf, so it gives no law. "
                "If it was trained with weight decay, that has turned the -inf of a zero into nan."
            )
        laws = note(jax.device_put(laws)) if offset else logs
    if not isinstance(logs, np.ndarray):  # NumPy's arrays can be written to.
        note(logs, laws if offset else _SOUND)
    return laws


def _scaled(logs: Any, axes: tuple[int, ...]) -> tuple[Any, Any]:
    """The laws, and the most that any row was moved."""
    xp = np if isinstance(logs, np.ndarray) else jnp
    with np.errstate(invalid="ignore"):
        top = logs.max(axis=axes, keepdims=True)
        empty = top == -np.inf
        top = xp.where(empty, 0, top)
        log_sums = xp.log(xp.where(empty, 1, xp.exp(logs - top).sum(axis=axes, keepdims=True)))
        offsets = abs(top + log_sums)
        sound = offsets <= _rounding(logs, axes)
        return xp.where(sound, logs, (logs - top) - log_sums), xp.where(sound, 0, offsets).max()


_scaled_on_devices = jax.jit(_scaled, static_argnums=1)


def _rounding(logs: Any, axes: tuple[int, ...]) -> float:
    # Each log is off by a rounding error of its own size, and their mean size is the entropy.
    size = math.prod(logs.shape[axis] for axis in axes)
    return 4 * float(jnp.finfo(logs.dtype).eps) * (1 + math.log(size))


@functools.partial(jax.custom_jvp, nondiff_argnums=(1,))
def _traced_laws(logs: Array, axes: tuple[int, ...]) -> Array:
    # One pass settles an ordinary table. The `cond` also keeps XLA from fusing the scaling into
    # each of the table's readers, which would all repeat it.
    sound = jnp.max(jnp.abs(jnp.sum(jnp.exp(logs), axes) - 1)) <= _rounding(logs, axes)
    return lax.cond(sound, lambda: logs, lambda: _scaled(logs, axes)[0])


@_traced_laws.defjvp
def _traced_laws_jvp(axes: tuple[int, ...], primals: Any, tangents: Any) -> tuple[Array, Array]:
    """That of `log_softmax`, also where the rows were left as they are. A zero has none."""
    laws, change = _jitted_laws(primals[0], axes), tangents[0]
    mean = jnp.sum(jnp.exp(laws) * change, axes, keepdims=True)
    return laws, jnp.where(jnp.isneginf(laws), 0, change - mean)


_jitted_laws = jax.jit(_traced_laws, static_argnums=1)


def read_with(function: Callable[[Array], Array]) -> dict[str, Any]:
    """The metadata of a field that `lawful` passes through this function."""
    return {"read_with": function}


def laws_over(*axes: int) -> dict[str, Any]:
    """The same for logs that sum to 1 over these axes, counted from the end."""
    return read_with(functools.partial(as_laws, axes=axes)) | {"axes": axes}


def shown_as(views: Callable[[Any, str, np.ndarray], dict[str, np.ndarray]]) -> dict[str, Any]:
    """More metadata, for a field that users know by other names or shapes than its own.

    `views` takes the module, the field's name without `log_`, and an array of the field's shape. It
    gives parts of that array by the names that `lt.fit` should use.
    """
    return {"views": views}


LAWS = laws_over(-1)
COINS = LAWS | shown_as(lambda _, name, table: {name: table[..., 1]})
"""For log(1 - p) and log(p) on the last axis."""


class Lawful(Module):
    """A module whose tables are declared as `eqx.field(metadata=LAWS)`, and read with `lawful`."""

    _is_twin: bool = eqx.field(static=True, default=False, init=False, repr=False)

    def _twin(self: L) -> L:
        fields = {}
        for field in dataclasses.fields(self):
            value, read = getattr(self, field.name), field.metadata.get("read_with")
            if read is not None and eqx.is_array(value):
                fields[field.name] = read(value)
            elif not field.metadata.get("static"):
                fields[field.name] = lawful(value)
        return replaced(self, _is_twin=True, **fields)


def lawful(tree: T) -> T:
    """The tree with a twin in place of every `Lawful` module in it."""
    if isinstance(tree, Lawful):
        # They are private, or every family that users see would show them.
        return tree if tree._is_twin else tree._twin()  # noqa: SLF001
    if _is_leaf(tree) or jax.tree_util.all_leaves([tree]):
        return tree
    return jax.tree.map(lawful, tree, is_leaf=_is_leaf)


def _is_leaf(node: Any) -> bool:
    # A function may compute new tables from those that it holds, and they must not pass as read.
    return isinstance(node, Lawful) or callable(node)
