"""The one-token chain as an operator. Context (a, r) moves only to the V contexts (r, v).

Contexts are numbered in lexicographic order, oldest token first. A table is `[context, token]`.
"""

from typing import TYPE_CHECKING

import numpy as np
from jaxtyping import Float

if TYPE_CHECKING:
    from scipy.sparse import csr_array

MAX_ENTRIES = 2**27
"""The most numbers in a table or a law: 1 GiB."""

MAX_DENSE = 4096
"""The most states for which a square matrix is built, for elimination or squaring."""

MAX_WORK = 2**34
"""The multiplications after which an iteration gives up by default: about a minute."""

STEP_OVERHEAD = 2**14
"""What one turn of a Python loop costs, in multiplications."""


class NotConverged(ArithmeticError):
    """An iteration ran out of steps. Its last guess is never returned."""


def sparse_matrix(table: Float[np.ndarray, "context token"]) -> "csr_array":
    """Q, with at most V stored entries in each row."""
    from scipy.sparse import csr_array

    size, vocab_size = table.shape
    if size == 1:
        return csr_array(np.ones((1, 1)))
    # Entry i of the flat table moves to context i % size, which drops the oldest token.
    columns = np.tile(np.arange(size, dtype=np.int32), vocab_size)
    starts = np.arange(0, table.size + 1, vocab_size, dtype=np.int32)
    # A stored zero would count as an edge of the graph. Removing it works in place, hence the copy.
    has_zeros = not table.all()
    matrix = csr_array((table.ravel(), columns, starts), (size, size), copy=has_zeros)
    if has_zeros:
        matrix.eliminate_zeros()
    return matrix


def next_windows(
    table: Float[np.ndarray, "context token"], length: int, windows: np.ndarray
) -> Float[np.ndarray, "context window"]:
    """Columns of W: the probability that each context goes on with each numbered window."""
    size, vocab_size = table.shape
    contexts, probs = np.arange(size, dtype=np.int32)[:, None], np.ones((size, len(windows)))
    for token in np.unravel_index(windows, (vocab_size,) * length):
        cells = contexts * np.int32(vocab_size) + token.astype(np.int32)
        probs *= table.ravel()[cells]
        contexts = cells % np.int32(size)
    return probs
