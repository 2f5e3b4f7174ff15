"""Checks on arguments. Sizes are counted in Python integers before anything is allocated."""

import math
import operator
from typing import Any

import jax
import numpy as np

MAX_ELEMENTS = 2**30
"""The most numbers in one result: 8 GiB in float64."""

WORKING_ELEMENTS = 2**22
"""About how many numbers a chunked enumeration holds at a time."""

MAX_OPERATIONS = 2**40
"""The most work on one text, where that grows faster than the text: 20 minutes of one core."""


class PrecisionError(ValueError):
    """The input is sound, but float64 is off."""


def count(value: Any, name: str, least: int = 0) -> int:
    """`value` as a Python integer of at least `least`."""
    try:
        # `operator.index` would take True for 1.
        if isinstance(value, bool | np.bool_):
            raise TypeError
        number = operator.index(value)
    except TypeError:
        raise TypeError(
            f"{name} must be a whole number, known outside any jit, but is {value!r}."
        ) from None
    if number < least:
        raise ValueError(f"{name} must be at least {least}, but is {number}.")
    return number


def counts(values: Any, name: str, least: int = 0) -> list[int]:
    """One or more `count`s."""
    if np.ndim(values) != 1:
        raise TypeError(f"{name} must be a list of whole numbers, but is {values!r}.")
    if len(values) == 0:
        raise ValueError(f"{name} is empty: give at least one number.")
    return [count(value, f"Each of {name}", least) for value in values]


def real(value: Any, name: str) -> float:
    """`value` as one Python float."""
    try:
        if isinstance(value, bool | np.bool_ | str):
            raise TypeError
        return float(value)
    except TypeError:
        raise TypeError(
            f"{name} must be a number, known outside any jit, but is {value!r}."
        ) from None


def positive(value: Any, name: str, *, or_zero: bool = False) -> float:
    """`value` as a finite Python float above 0, or with `or_zero` at least 0."""
    number = real(value, name)
    if or_zero and number == 0:
        return 0.0
    if not 0 < number < math.inf:
        also = ", or 0" if or_zero else ""
        raise ValueError(f"{name} must be a finite number above 0{also}, but is {number}.")
    return number


def choice(value: Any, name: str, *options: str) -> str:
    if not isinstance(value, str) or value not in options:
        raise ValueError(f"{name} must be {' or '.join(map(repr, options))}, but is {value!r}.")
    return value


def require_float64(what: str) -> None:
    if jax.dtypes.canonicalize_dtype(np.float64) != np.float64:
        raise PrecisionError(
            f'{what} needs float64. Run jax.config.update("jax_enable_x64", True) at start-up.'
        )


def kind_of(value: Any) -> str:
    """For a message. A class whose brackets were forgotten would show only its metaclass."""
    is_class = isinstance(value, type)
    return f"the class {value.__name__} itself" if is_class else f"a {type(value).__name__}"


def require(value: Any, kind: type, name: str) -> None:
    if not isinstance(value, kind):
        message = f"{name} must be of type {kind.__name__}, not {type(value).__name__}."
        if kind.__name__ == "Language" and hasattr(value, "as_language"):  # A world, or a source.
            message += " Its method as_language() gives one."
        raise TypeError(message)


def check_size(shape: tuple[int, ...], what: str, remedy: str, limit: int = MAX_ELEMENTS) -> None:
    """Refuse an array of more than `limit` numbers."""
    size = math.prod(shape)
    if size > limit:
        bulk = f" ({size / 2**27:,.1f} GiB in float64)" if 2**27 <= size < 10**15 else ""
        raise ValueError(
            f"{what} would hold {spell(size)} numbers{bulk}, and the limit is {limit:,}. {remedy}"
        )


def check_work(operations: int, what: str, remedy: str) -> None:
    """Refuse work of too many operations, each of which takes a core about a nanosecond."""
    if operations > MAX_OPERATIONS:
        raise ValueError(
            f"{what} would take about {operations:.1e} operations, or {operations / 3.6e12:,.1f} "
            f"hours of one core, and the limit is {MAX_OPERATIONS:.1e}. {remedy}"
        )


def check_power(base: int, exponent: int, what: str, remedy: str, limit: int) -> int:
    """`base ** exponent`, refused without being computed if it passes `limit`."""
    # The exponent is tested first, since a huge power would itself take too long to find.
    if base > 1 and (exponent > limit.bit_length() or base**exponent > limit):
        raise ValueError(
            f"There are {base}^{exponent} {what}, and the limit is {limit:,}. {remedy}"
        )
    return base**exponent


def spell(size: int) -> str:
    return f"{size:,}" if size < 10**15 else f"about 10^{math.log10(size):.0f}"
