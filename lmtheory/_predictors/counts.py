"""The predictor that counts whole histories."""

from typing import Any, final

import equinox as eqx
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Float, Int

from .._arguments.limits import check_size, count, positive
from .._arguments.module import Module, replaced
from .._arguments.ours import built_in
from .._arguments.tables import TableLike
from .._execution.compiling import compiled
from .._numerics.logspace import float_dtype, log_normalize, safe_log
from .._storage.saving import saved_as
from .._text.batch import bucket
from .._text.tokens import PAD, as_corpus, screen
from .parts import by_position


@saved_as("counts", settings=["alpha"], arrays=["counts"])
@built_in
@final
class CountPredictor(Module):
    """p(token | history) = (count + alpha) / (visits + V * alpha), counted over a corpus.

    With `alpha = 0` this minimises Equation 3 of Jiao et al. (2026) over all predictors, so it is
    what a model that can memorise learns. A history that was never continued gets the uniform law.

    Args:
        corpus: Documents `[document, time]` padded on the right, or a ragged list of them.
        vocab_size: The number of tokens.
        alpha: What is added to each count.
    """

    counts: Int[Array, "prefix vocab"]
    """A row for each prefix in the corpus, by length and lexicographic order; then zeros."""
    alpha: float = eqx.field(static=True)

    def __init__(self, corpus: Any, vocab_size: int, alpha: float = 0.0) -> None:
        vocab_size = count(vocab_size, "vocab_size", 1)
        self.alpha = positive(alpha, "alpha", or_zero=True)
        documents = as_corpus(corpus, vocab_size)
        rows, edges, visits, total = np.zeros(len(documents), np.int64), [], [], 1
        # The tree of prefixes grows a level at a time. `unique` sorts each level by parent and
        # token, which is the order that `_look_up` relies on in place of stored links.
        for column in documents.T:
            real = column != PAD
            found, rank, times = np.unique(
                rows[real] * vocab_size + column[real], return_inverse=True, return_counts=True
            )
            rows[real], total = total + rank, total + len(found)
            edges.append(found)
            visits.append(times)
            check_size((total, vocab_size), "The counts", "Use fewer or shorter documents.")
        # At least one empty row ends the table, and corpora of like size share a compiled program.
        counts = np.zeros((bucket(total + 1), vocab_size), np.int32)
        counts.flat[np.concatenate(edges)] = np.concatenate(visits)
        self.counts = jnp.asarray(counts)

    @classmethod
    def from_saved(cls, counts: np.ndarray, alpha: float) -> "CountPredictor":
        if counts.ndim != 2 or counts.dtype != np.int32 or (counts < 0).any():
            raise ValueError("counts must be a table of whole numbers.")
        if np.count_nonzero(counts) + 2 > len(counts) or counts[-1].any():
            raise ValueError("counts lacks a row for some prefix.")
        return replaced(cls([[0]], counts.shape[1], alpha), counts=jnp.asarray(counts))

    @property
    def vocab_size(self) -> int:
        return self.counts.shape[-1]

    def next_log_probs(self, tokens: TableLike) -> Float[Array, "*batch time+1 vocab"]:
        """The log-law of the token after each prefix.

        Args:
            tokens: Ids `[..., time]`, padded on the right.

        Returns:
            Row t follows the first t tokens.
        """
        return by_position(_look_up, self, tokens)[0]

    def visits(self, tokens: TableLike) -> Int[Array, "*batch time+1"]:
        """How many documents continue each prefix.

        Args:
            tokens: Ids `[..., time]`, padded on the right.

        Returns:
            A count for each of the `time + 1` prefixes.
        """
        return by_position(_look_up, self, tokens)[1]


@compiled
def _look_up(predictor: CountPredictor, tokens: Int[Array, "batch time"]) -> tuple[Array, Array]:
    counts = predictor.counts
    # The n-th count above zero leads to row n. Any other leads to the last row, which is empty.
    children = jnp.cumsum(counts > 0, dtype=jnp.int32).reshape(counts.shape)
    children = jnp.where(counts > 0, children, len(counts) - 1)

    def step(rows: Array, column: Array) -> tuple[Array, Array]:
        return jnp.where(column == PAD, rows, children[rows, column]), rows

    clean, spoilt = screen(tokens, predictor.vocab_size)
    padded = jnp.pad(clean, ((0, 0), (0, 1)), constant_values=PAD)
    found = counts[lax.scan(step, jnp.zeros(len(clean), jnp.int32), padded.T)[1].T]
    visits = found.sum(axis=-1, dtype=jnp.int32)
    weights = jnp.where(visits[..., None] > 0, found.astype(float_dtype()) + predictor.alpha, 1.0)
    log_probs = jnp.where(spoilt[..., None], jnp.nan, log_normalize(safe_log(weights)))
    return log_probs, jnp.where(spoilt, 0, visits)
