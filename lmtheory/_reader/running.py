"""From the host into a compiled operation: sharing a batch among the cores, and the retry."""

from collections.abc import Callable
from functools import partial, wraps
from typing import Any, TypeVar

import jax
import numpy as np

from .._arguments.module import replaced
from .._arguments.tables import is_traced
from .._execution import cores, retry
from .._execution.compiling import compiled
from .._interface.steps import Steps, Want
from .blocks import Ok
from .core import Core

T = TypeVar("T")


def operation(
    want: Want, width: Callable[[Core], int] = lambda _: 0
) -> Callable[[Callable[..., tuple[T, Ok]]], Callable[..., T]]:
    """Compile a function of a core and of rows that end with the steps, or with tokens.

    The function gives its result and which rows are `ok`. `width` is about how many numbers the
    result has for each step.
    """

    def decorate(function: Callable[..., tuple[T, Ok]]) -> Callable[..., T]:
        program = compiled(function)

        @wraps(function)
        def call(core: Core, *rows: Any) -> T:
            # A fresh array is traced if the caller is, even where it has closed over every input.
            if core.execution.mesh or is_traced((core, rows, jax.device_put(0))):
                return program(core, *rows)[0]
            shape = shape_of(rows[-1])
            alike = {np.shape(x)[:1] for x in jax.tree.leaves(rows)} == {shape[:-1]}
            parts = pieces = 1
            if alike and cores.could_share(shape[0]):
                size = shape[0] * shape[1] * width(core)
                effort = core.operations(want, None if want == "states" else shape[1])
                parts = cores.count_parts(shape[0], size + shape[0] * shape[1] * effort)
                pieces = cores.count_pieces(shape[0], parts, size)

            def attempt(name: str, rows: tuple) -> tuple[T, Ok]:
                is_whole = shape_of(rows[-1]) == shape
                own = partial(program, replaced(core, attempt=name, threads=parts))
                if parts == 1 or not is_whole:
                    return own(*rows)
                return cores.in_parts(lambda some: own(*some), rows, parts, pieces)

            result, ok = attempt("fast", rows)
            if ok is None or (ok := np.asarray(ok)).all():
                return result
            if not alike:
                return attempt("careful", rows)[0]
            return retry.on_host(ok, result, lambda some: attempt("careful", some)[0], rows)

        return call

    return decorate


def shape_of(rows: Any) -> tuple[int, ...]:
    """`[*batch, time]`, of steps or of tokens."""
    return (rows.y if isinstance(rows, Steps) else rows).shape
