"""JAX's operations on whole arrays and its control flow, for arrays of mpmath numbers."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any, TypeAlias

import jax
import jax.numpy as jnp
import numpy as np

Machine: TypeAlias = Any
"""The interpreter in `precise`, which passes itself to each rule."""

RULES: dict[str, Callable[..., Any]] = {}
ANY_TYPE: set[str] = set()


def _defines(*names: str, any_type: bool = False) -> Callable[[Callable[..., Any]], Any]:
    """`any_type` takes integers too: control flow must, and the rest spares their compilation."""

    def register(rule: Callable[..., Any]) -> Callable[..., Any]:
        RULES.update(dict.fromkeys(names, rule))
        ANY_TYPE.update(names if any_type else ())
        return rule

    return register


@_defines("scan", any_type=True)
def _scan(machine: Machine, eqn: Any, *inputs: Any, jaxpr: Any, length: int, **params: Any) -> Any:
    # What is scanned over has one more axis outside the body than in it.
    fixed, carried = (
        sum(outer.aval.ndim == inner.ndim for outer, inner in zip(*pair, strict=True))
        for pair in ((eqn.invars, jaxpr.in_avals), (eqn.outvars, jaxpr.out_avals))
    )
    constants, carry = inputs[: fixed - carried], inputs[fixed - carried : fixed]
    stacked = [
        np.empty(var.aval.shape, object if is_real(var.aval.dtype) else var.aval.dtype)
        for var in eqn.outvars[carried:]
    ]
    for step in reversed(range(length)) if params["reverse"] else range(length):
        results = machine.run(jaxpr, *constants, *carry, *(x[step, ...] for x in inputs[fixed:]))
        carry = results[:carried]
        for rows, row in zip(stacked, results[carried:], strict=True):
            rows[step, ...] = row
    return [*carry, *stacked]


@_defines("while", any_type=True)
def _while(machine: Machine, _: Any, *inputs: Any, **params: Any) -> Any:
    first, last = params["cond_nconsts"], params["cond_nconsts"] + params["body_nconsts"]
    carry = inputs[last:]
    while machine.run(params["cond_jaxpr"], *inputs[:first], *carry)[0]:
        carry = machine.run(params["body_jaxpr"], *inputs[first:last], *carry)
    return carry


@_defines("cond", any_type=True)
def _cond(machine: Machine, _: Any, index: Any, *inputs: Any, branches: Sequence, **__: Any) -> Any:
    return machine.run(branches[int(index)], *inputs)


@_defines("broadcast_in_dim", "reshape", "squeeze", "transpose", "slice", any_type=True)
def _rearrange(_: Machine, eqn: Any, x: Any, **params: Any) -> Any:
    name, shape = eqn.primitive.name, eqn.outvars[0].aval.shape
    if not isinstance(x, np.ndarray) and jnp.issubdtype(x.dtype, jax.dtypes.extended):
        return eqn.primitive.bind(x, **params)
    if name == "broadcast_in_dim":
        sizes = dict(zip(params["broadcast_dimensions"], x.shape, strict=True))
        return np.broadcast_to(x.reshape([sizes.get(i, 1) for i in range(len(shape))]), shape)
    if name == "slice":
        limits = params["start_indices"], params["limit_indices"], params["strides"] or [1] * x.ndim
        return x[tuple(map(slice, *limits))]
    order = params["permutation"] if name == "transpose" else params["dimensions"]
    return (x if name == "squeeze" or order is None else x.transpose(order)).reshape(shape)


@_defines("concatenate", "stack")
def _join(_: Machine, eqn: Any, *parts: Any, **params: Any) -> Any:
    if eqn.primitive.name == "stack":
        return np.stack(parts, params["axis"])
    return np.concatenate(parts, params["dimension"])


@_defines("max", "min", "reduce_max", "reduce_min")
def _extreme(machine: Machine, eqn: Any, *inputs: Any, **params: Any) -> Any:
    pick, sign = (max, -1) if eqn.primitive.name.endswith("max") else (min, 1)
    # As in JAX, a NaN wins. Python's own choice would depend on the order.
    either = np.frompyfunc(lambda x, y: y if y != y else pick(x, y), 2, 1)
    with np.errstate(all="ignore"):
        if len(inputs) == 2:
            return either(*inputs)
        (result,) = inputs
        for axis in sorted(params["axes"], reverse=True):
            result = either.reduce(result, axis, initial=sign * machine.mp.inf)
    return result


@_defines("select_n", any_type=True)
def _select(_: Machine, __: Any, which: Any, *cases: Any) -> Any:
    return np.choose(np.broadcast_to(which, cases[0].shape).astype(np.intp), cases)


@_defines("convert_element_type", any_type=True)
def _convert(machine: Machine, _: Any, x: Any, new_dtype: Any, **__: Any) -> Any:
    if is_real(new_dtype):
        return x if x.dtype == object else machine.exactly(np.asarray(x, np.float64))
    if x.dtype != object:
        return np.asarray(x).astype(new_dtype)
    return each(bool if new_dtype == np.bool_ else int, x)


@_defines("is_finite")
def _is_finite(machine: Machine, _: Any, x: Any) -> Any:
    return each(machine.mp.isfinite, x)


@_defines("integer_pow")
def _integer_power(machine: Machine, _: Any, x: Any, y: int) -> Any:
    return each(lambda x: x**y if y >= 0 else machine.divide(machine.mp.one, x**-y), x)


@_defines("reduce_sum", "reduce_prod")
def _reduce(machine: Machine, eqn: Any, x: Any, axes: Sequence[int], **_: Any) -> Any:
    if eqn.primitive.name == "reduce_sum":
        return np.add.reduce(x, tuple(axes), initial=machine.mp.zero)
    return np.multiply.reduce(x, tuple(axes), initial=machine.mp.one)


@_defines("cumsum", "cumprod", "cumlogsumexp")
def _accumulate(machine: Machine, eqn: Any, x: Any, axis: int, reverse: bool) -> Any:
    name, flip = eqn.primitive.name, functools.partial(np.flip, axis=axis if reverse else ())
    if name == "cumlogsumexp":
        return each(machine.mp.log, flip(np.cumsum(flip(each(machine.mp.exp, x)), axis)))
    return flip((np.cumsum if name == "cumsum" else np.cumprod)(flip(x), axis))


@_defines("dot_general")
def _contract(_: Machine, __: Any, x: Any, y: Any, dimension_numbers: Any, **___: Any) -> Any:
    (x_summed, y_summed), (x_batch, y_batch) = dimension_numbers
    shared = dict(zip([*y_summed, *y_batch], [*x_summed, *x_batch], strict=True))
    x_axes, y_axes = list(range(x.ndim)), [shared.get(i, x.ndim + i) for i in range(y.ndim)]
    free = [axis for axis in [*x_axes, *y_axes] if axis not in shared.values()]
    return np.einsum(x, x_axes, y, y_axes, [*x_batch, *free])


@_defines("scatter-add")
def _scatter_add(_: Machine, eqn: Any, x: Any, indices: Any, updates: Any, **params: Any) -> Any:
    # The transpose carries the number of each place back to the updates that go there.
    def scatter(updates: jax.Array) -> jax.Array:
        return eqn.primitive.bind(jnp.zeros(x.shape), indices, updates, **params)

    numbers = np.arange(1.0, x.size + 1).reshape(x.shape)
    (places,) = jax.vjp(scatter, jnp.zeros(updates.shape))[1](numbers)
    total = np.concatenate([[0], x.ravel()])
    np.add.at(total, np.asarray(places, np.intp).ravel(), updates.ravel())
    return total[1:].reshape(x.shape)


def each(function: Callable[..., Any], *arrays: Any) -> np.ndarray:
    with np.errstate(all="ignore"):
        return np.asarray(np.frompyfunc(function, len(arrays), 1)(*arrays), object)


def is_real(dtype: Any) -> bool:
    return bool(jnp.issubdtype(dtype, jnp.floating))
