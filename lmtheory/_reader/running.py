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

            fast = partial(program, replaced(core, attempt="fast", threads=parts))

            def again(some: tuple) -> T:
                # Of several blocks, only those that failed should take their slow route.
                attempt = "careful" if len(core.task_blocks) == 1 else "both"
                careful = partial(program, replaced(core, attempt=attempt, threads=parts))
                if parts == 1 or shape_of(some[-1]) != shape:
                    return careful(*some)[0]
                return cores.in_parts(lambda own: careful(*own)[0], some, parts, pieces)

            if parts == 1:
                result, ok = fast(*rows)
            else:
                result, ok = cores.in_parts(lambda own: fast(*own), rows, parts, pieces)
            if ok is None or (ok := np.asarray(ok)).all():
                return result
            return retry.on_host(ok, result, again, rows) if alike else again(rows)

        return call

    return decorate


def shape_of(rows: Any) -> tuple[int, ...]:
    """`[*batch, time]`, of steps or of tokens."""
    return (rows.y if isinstance(rows, Steps) else rows).shape
