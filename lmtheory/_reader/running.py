"""From the host into a compiled operation: its routes in turn, each shared among the cores."""

from collections.abc import Callable, Sequence
from functools import partial, wraps
from typing import Any, TypeVar

import jax
import numpy as np

from .._arguments.digits import restored
from .._arguments.module import replaced
from .._execution import cores, retry
from .._execution.compiling import compiled, is_tracing
from .._interface.steps import Steps, Want
from .._numerics.logspace import float_dtype, with_x64
from .blocks import Ok
from .core import Core
from .widening import can_widen, narrowed, starts_narrow, widened

T = TypeVar("T")


def operation(
    want: Want, width: Callable[[Core], int] = lambda _: 0, *, by_row: bool = True
) -> Callable[[Callable[..., tuple[T, Ok]]], Callable[..., T]]:
    """Compile a function of a core and of rows that end with the steps, or with tokens.

    The function gives its result and which rows are `ok`. `width` is about how many numbers the
    result has for each step. A result that is not `by_row`, such as a gradient, is made again
    whole if any row is not `ok`.
    """

    def decorate(function: Callable[..., tuple[T, Ok]]) -> Callable[..., T]:
        @wraps(function)
        def in_float64(core: Core, *rows: Any) -> tuple[T, Ok]:
            result = function(*widened((core, *rows)))
            return narrowed(result) if core.result_dtype == np.float32 else result

        as_it_is, wider = compiled(function), compiled(in_float64)

        @wraps(function)
        def call(core: Core, *rows: Any, routes: Sequence[Core] = ()) -> T:
            """By the first route, and by the others for the rows that it cannot vouch for."""
            # Here the host cannot look at `ok` and run some rows again, so the program holds the
            # fallback too, as `attempt="both"` asks.
            if core.execution.mesh or is_tracing(core, rows):
                return as_it_is(core, *rows)[0]
            shape = shape_of(rows[-1])
            route, *others = routes or _routes(core, want, shape[-1])
            program = as_it_is if route.widened_for is None else wider
            # The rows can be cut up only if every array has the same one batch axis. A stream that
            # is broadcast against its input does not.
            alike = by_row and {np.shape(x)[:1] for x in jax.tree.leaves(rows)} == {shape[:-1]}

            def effort() -> int:
                return route.operations(want, None if want == "states" else shape[-1])

            def again(rows: tuple) -> T:
                return call(core, *rows, routes=others)

            with with_x64(program is wider or float_dtype() == np.float64):
                if alike and cores.could_share(shape[0]):
                    steps = shape[0] * shape[1]
                    size = steps * width(route)
                    parts = cores.count_parts(shape[0], size + steps * effort())
                    own = partial(program, replaced(route, threads=parts))
                    result, ok = cores.in_parts(lambda some: own(*some), rows, parts, size)
                else:
                    result, ok = program(route, *rows)
            if ok is None or (ok := np.asarray(ok)).all():
                return result
            return retry.on_host(ok, result, again, rows, effort()) if alike else again(rows)

        return call

    return decorate


def _routes(core: Core, want: Want, length: int) -> list[Core]:
    """The ways to read known input, from the fastest to the one that is right for every row."""
    routes = []
    if can_widen(core):
        if starts_narrow(core, want, length):
            routes.append(replaced(core, attempt="fast"))
        # A row that fails in float32 goes to float64 before it goes to log space, which is slower.
        core = replaced(restored(core), widened_for=float_dtype())
    # Of several blocks, only those that failed should take their slow route.
    last = "careful" if len(core.task_blocks) == 1 else "both"
    return [*routes, replaced(core, attempt="fast"), replaced(core, attempt=last)]


def shape_of(rows: Any) -> tuple[int, ...]:
    """`[*batch, time]`, of steps or of tokens."""
    return (rows.y if isinstance(rows, Steps) else rows).shape
