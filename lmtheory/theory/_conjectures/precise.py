"""Running a JAX function in mpmath, by interpreting its jaxpr.

A real array is an object array of mpmath numbers, and any other is NumPy's own. Operations that
only move or compare numbers run in JAX itself, on the numbers' ranks.
"""

import math
import operator
import random
from collections.abc import Callable, Iterator
from typing import Any, cast

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend.core import ClosedJaxpr, Jaxpr, Literal

from .precise_rules import ANY_TYPE, RULES, each, is_real

_SAME_NAME = (
    "acos", "acosh", "asin", "asinh", "atan", "atan2", "atanh", "cbrt", "ceil", "cos", "cosh",
    "digamma", "erf", "erfc", "exp", "expm1", "floor", "log", "log1p", "sign", "sin", "sinh",
    "sqrt", "tan", "tanh",
)  # fmt: skip
_RENAMED = {"pow": "power", "erf_inv": "erfinv", "logistic": "sigmoid", "abs": "fabs"}
_FUNCTIONS = {name: name for name in _SAME_NAME} | _RENAMED

_COMPARISONS = {
    test.__name__: test
    for test in (operator.lt, operator.le, operator.gt, operator.ge, operator.eq, operator.ne)
}

_BY_RANK = {
    "argmax", "argmin", "clamp", "cummax", "cummin", "dynamic_slice", "dynamic_update_slice",
    "gather", "pad", "rev", "scatter", "scatter-max", "scatter-min", "sort", "split", "tile",
    "top_k", "unstack",
}  # fmt: skip

_UNCHANGED = {"copy", "copy_p", "device_put", "optimization_barrier", "stop_gradient", "name"}

_JUMPS = {*_COMPARISONS, "argmax", "argmin", "ceil", "floor"}
_GUARD_BITS = 40
"""What a number loses before an operation that jumps, so that its last digits decide no tie."""

_FIRST_RANK = 2.0**40 + 0.5
"""Ranks start here, so that they cannot be taken for a fill value."""


class Machine:
    """Arithmetic with so many digits.

    With a `salt`, each constant that may have been rounded is moved by about one rounding error of
    its own type, and equal constants alike. What changes then is what rounding can explain.
    """

    def __init__(self, digits: int, salt: int | None = None) -> None:
        import mpmath

        # mpmath's precision is global. A clone leaves the user's, and each other machine's, alone.
        self.mp: Any = mpmath.mp.clone()
        self.mp.dps, self._salt = digits, salt
        mp = self.mp
        self._elementwise: dict[str, Callable[..., Any]] = {
            name: getattr(mp, own) for name, own in _FUNCTIONS.items()
        } | {
            "add": operator.add,
            "add_any": operator.add,
            "sub": operator.sub,
            "mul": operator.mul,
            "neg": operator.neg,
            "div": self.divide,
            "square": lambda x: x * x,
            "exp2": lambda x: mp.power(2, x),
            "rsqrt": lambda x: self.divide(mp.one, mp.sqrt(x)),
            "lgamma": lambda x: mp.re(mp.loggamma(x)) if x > 0 or x != mp.floor(x) else mp.inf,
            "rem": lambda x, y: mp.sign(x) * mp.fmod(abs(x), abs(y)) if y else mp.nan,
        }

    def unsupported(self, jaxpr: Any) -> set[str]:
        """The operations on real numbers that have no rule here."""
        known = {*self._elementwise, *_COMPARISONS, *_BY_RANK, *_UNCHANGED, *RULES}
        return {
            eqn.primitive.name
            for eqn in _equations(jaxpr)
            if any(is_real(var.aval.dtype) for var in eqn.invars)
            and eqn.primitive.name not in known
            and not _is_call(eqn)
        }

    def exactly(self, array: Any) -> Any:
        """An array as the numbers that it holds."""
        if not is_real(jnp.result_type(array)):
            return array if isinstance(array, jax.Array) else np.asarray(array)
        return each(self.mp.mpf, np.asarray(array, np.float64).astype(object))

    def run(self, jaxpr: Any, *arguments: Any) -> list[Any]:
        # A primitive's body may come with its constants or without.
        closed = isinstance(jaxpr, ClosedJaxpr)
        constants, jaxpr = (jaxpr.consts, jaxpr.jaxpr) if closed else ((), jaxpr)
        variables = [*jaxpr.constvars, *jaxpr.invars]
        values = dict(zip(variables, [*map(self._constant, constants), *arguments], strict=True))

        def read(atom: Any) -> Any:
            if isinstance(atom, Literal):
                return self._constant(np.asarray(atom.val, cast(Any, atom.aval).dtype))
            return values[atom]

        for eqn in jaxpr.eqns:
            results = self._apply(eqn, [read(atom) for atom in eqn.invars])
            results = results if eqn.primitive.multiple_results else [results]
            for var, result in zip(eqn.outvars, results, strict=True):
                if not jnp.issubdtype(var.aval.dtype, jax.dtypes.extended):
                    result = np.asarray(
                        result, object if is_real(var.aval.dtype) else var.aval.dtype
                    )
                values[var] = result
        return [read(atom) for atom in jaxpr.outvars]

    def _apply(self, eqn: Any, inputs: list[Any]) -> Any:
        name = eqn.primitive.name
        real = any(is_real(atom.aval.dtype) for atom in eqn.invars)
        to_whole = name == "convert_element_type" and not is_real(eqn.params["new_dtype"])
        if real and (name in _JUMPS or to_whole):
            bits = self.mp.prec - _GUARD_BITS
            inputs = [each(lambda x: self.mp.fadd(x, 0, prec=bits), array) for array in inputs]
        if (rule := RULES.get(name)) is not None and (real or name in ANY_TYPE):
            return rule(self, eqn, *inputs, **eqn.params)
        if name in _UNCHANGED:
            return inputs if eqn.primitive.multiple_results else inputs[0]
        if _is_call(eqn):
            return self.run(eqn.params.get("call_jaxpr") or eqn.params["jaxpr"], *inputs)
        if name in _COMPARISONS:
            return each(_COMPARISONS[name], *inputs) if real else _COMPARISONS[name](*inputs)
        # With no real input, as for indices and random bits, JAX's own result is used.
        if not real:
            return jax.tree.map(self.exactly, eqn.primitive.bind(*inputs, **eqn.params))
        if name in _BY_RANK:
            return self._by_rank(eqn, inputs)
        return each(lambda *x: self._real(self._elementwise[name](*x)), *inputs)

    def _constant(self, array: Any) -> Any:
        lifted = self.exactly(array)
        if self._salt is None or lifted.dtype != object:
            return lifted
        bits = int(jnp.finfo(jnp.result_type(array)).nmant)

        def moved(x: Any) -> Any:
            # Rounding fills the significand, so a number that uses half of it is taken as exact.
            if not self.mp.isfinite(x) or math.ldexp(math.frexp(x)[0], bits // 2).is_integer():
                return x
            # Seeded by the value, so that equal constants move alike and exact ties stay ties.
            rng = random.Random(hash((float(x), self._salt)))
            return x * (1 + self.mp.mpf(rng.choice([-1, 1]) * rng.uniform(0.5, 1)) / 2**bits)

        return each(moved, lifted)

    def _real(self, x: Any) -> Any:
        # mpmath gives a complex log or root of a negative number, where JAX gives NaN.
        return self.mp.nan if isinstance(x, self.mp.mpc) else self.mp.mpf(x)

    def divide(self, x: Any, y: Any) -> Any:
        # mpmath raises on a division by zero, where JAX gives inf or NaN.
        return x / y if y != 0 else x * self.mp.inf

    def _by_rank(self, eqn: Any, inputs: list[Any]) -> Any:
        numbers = sorted({x for a in inputs if a.dtype == object for x in a.flat if x == x})
        ranks = {x: _FIRST_RANK + rank for rank, x in enumerate(numbers)}
        ranks |= {self.mp.inf: math.inf, -self.mp.inf: -math.inf}
        number = {rank: x for x, rank in ranks.items()}
        coded = [
            each(lambda x: ranks.get(x, math.nan), a).astype(float) if a.dtype == object else a
            for a in inputs
        ]

        def decoded(result: Any) -> Any:
            lifted = self.exactly(result)
            if lifted.dtype != object:
                return lifted
            return each(lambda x: number.get(float(x), x), lifted)

        return jax.tree.map(decoded, eqn.primitive.bind(*coded, **eqn.params))


def _is_call(eqn: Any) -> bool:
    name = eqn.primitive.name
    return "call_jaxpr" in eqn.params or name in ("jit", "pjit", "remat2", "checkpoint")


def _equations(jaxpr: Any) -> Iterator[Any]:
    for eqn in jaxpr.eqns:
        yield eqn
        for inner in jax.tree.leaves(list(eqn.params.values())):
            if isinstance(inner, Jaxpr | ClosedJaxpr):
                yield from _equations(inner)
