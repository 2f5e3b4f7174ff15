"""The one rule for ties: whatever is within rounding of the best ties, and the first wins."""

from typing import Any

import numpy as np
from jax import lax
from jaxtyping import Float

from .arrays import Table, namespace


def tied_for_best(
    values: Float[Table, "*batch option"], magnitude: Any = None, dtype: Any = None
) -> Any:
    """Which values are within rounding of the largest.

    Equal sums that were added up in different orders differ in their last digits. `magnitude` is
    the size of those sums, if they have since been shifted. `dtype` is that whose rounding
    counts, if it is not the values' own.
    """
    xp = namespace(values, magnitude)
    if xp is not np:
        values, magnitude = lax.stop_gradient((values, magnitude))
    top = values.max(axis=-1)
    magnitude = top if magnitude is None else magnitude
    eps = float(xp.finfo(values.dtype if dtype is None else dtype).eps)
    # Without the cap, the large sums of a long float32 text would tie tasks that really differ.
    slack = xp.minimum(4 * eps * (1 + xp.abs(magnitude)), 1e-3)
    return values >= (top - slack)[..., None]


def first_maximum(
    values: Float[Table, "*batch option"], magnitude: Any = None, dtype: Any = None
) -> Any:
    """The lowest index that ties for the best, as int32 `[*batch]`."""
    return tied_for_best(values, magnitude, dtype).argmax(axis=-1).astype("int32")
