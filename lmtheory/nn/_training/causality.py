"""Finding out that a user's model reads what it is asked to predict."""

from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Bool, Float, Int

from ..._arguments.tables import on_device
from ..._execution.compiling import compiled

_CUTS = 32
"""The texts of one check. Each is changed from another position on."""


def require_causal(model: Any, documents: Int[np.ndarray, "document time"], vocab: int) -> None:
    """Refuse a model whose row t moves when token t, or a later one, is changed."""
    time = documents.shape[1]
    if not time:
        return
    cuts = cut_points(time)[:, None]
    texts = np.maximum(np.resize(documents, (len(cuts), time)), 0)
    # A shift of all tokens alike would be missed by a model that only compares them.
    shifts = np.random.default_rng(0).integers(1, max(vocab, 2), texts.shape, np.int32)
    changed = np.where(np.arange(time) < cuts, texts, (texts + shifts) % vocab)
    before, after = np.asarray(_laws(model, on_device(np.stack([texts, changed]))))
    require_unmoved(
        before,
        after,
        (np.arange(time + 1) <= cuts)[..., None],
        f"{type(model).__name__} is not causal: row t of next_log_probs must follow from the "
        "text's first t tokens alone",
    )


def cut_points(length: int) -> Int[np.ndarray, " cut"]:
    return np.linspace(0, length - 1, min(length, _CUTS)).astype(np.int32)


def require_unmoved(
    before: Float[np.ndarray, "cut row *rest"],
    after: Float[np.ndarray, "cut row *rest"],
    earlier: Bool[np.ndarray, "cut row *one"],
    rule: str,
) -> None:
    """Refuse predictions that differ, by more than rounding, in the rows before a change."""
    # The second term is for 16-bit models, whose own rounding is coarser than the first.
    tolerance = max(1e-4, 4 * float(jnp.finfo(before.dtype).eps))
    before, after = before.astype(np.float64), after.astype(np.float64)
    moved = earlier & (np.abs(after - before) > tolerance * np.nanmax(np.abs(before), initial=0))
    if moved.any():
        raise ValueError(
            f"{rule}, but row {np.argwhere(moved)[0, 1]} moved when later ones were changed. Its "
            "loss could fall below the Bayes reader's. Look for a missing mask or shift, or for a "
            "mean over time or over the batch."
        )


@compiled
def _laws(model: Any, both: Int[Array, "2 text time"]) -> Float[Array, "2 text time+1 vocab"]:
    """A loop, so that both batches run the same code and a causal model rounds them alike."""
    return lax.map(lambda tokens: jnp.exp(model.next_log_probs(tokens)), both)
