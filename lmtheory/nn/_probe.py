"""Reading beliefs off activations by affine regression, as in Shai et al. (2024)."""

from typing import NamedTuple

import numpy as np
from jaxtyping import ArrayLike, Bool, Float

from .._numerics.limits import count, positive
from .._numerics.tables import TableLike, as_known_table, check_shape


class Probe(NamedTuple):
    """An affine map from activations to targets, scored on sequences that it was not fitted to."""

    r2: float
    """The share of the held-out targets' variance that the map explains."""
    shuffled_r2: float
    """The same after the targets are shuffled among the rows, which should be about 0."""
    weights: Float[np.ndarray, "width target"]
    bias: Float[np.ndarray, " target"]
    predicted: Float[np.ndarray, "row target"]
    """The map's output on the held-out rows."""
    actual: Float[np.ndarray, "row target"]


def probe(
    activations: TableLike,
    targets: TableLike,
    *,
    mask: Bool[ArrayLike, "sequence row"] | None = None,
    held_out: float = 0.25,
    seed: int = 0,
) -> Probe:
    """Least squares from activations `[sequence, row, width]` to targets `[sequence, row, ...]`.

    Whole sequences are held out, since the rows of one are not independent.

    Args:
        activations: One depth of `model.activations(tokens)`, such as `[:, -1]`.
        targets: Such as `language.beliefs(tokens)`. Its last axes are flattened.
        mask: The rows that count. Pass it if the tokens were padded, to skip the repeats.
        held_out: The share of the sequences that is kept for scoring.
        seed: The seed of the split and of the shuffle.
    """
    x, y = as_known_table(activations, "activations"), as_known_table(targets, "targets")
    check_shape(x, "activations", sequence=None, row=None, width=None)
    real = np.ones(x.shape[:2], bool) if mask is None else np.asarray(mask, bool)
    for name, shape in ("targets", y.shape[:2]), ("mask", real.shape):
        if shape != x.shape[:2]:
            raise ValueError(f"{name} has the rows {shape}, but activations has {x.shape[:2]}.")
    rng = np.random.default_rng(count(seed, "seed"))
    is_held = rng.permutation(len(x)) < positive(held_out, "held_out") * len(x)
    test = np.broadcast_to(is_held[:, None], real.shape)[real]
    if test.all() or not test.any():
        raise ValueError(f"held_out = {held_out} leaves no rows to fit, or none to score.")
    x, y = x[real], y[real].reshape(len(test), -1)
    if not (np.isfinite(x).all() and np.isfinite(y).all()):
        raise ValueError("Some rows are not finite. Leave them out with mask=.")
    if not np.ptp(y[test], axis=0).any():
        raise ValueError("The held-out targets are all equal, so there is no variance to explain.")

    def fit(y: np.ndarray) -> tuple[float, np.ndarray, np.ndarray]:
        centre, mean = x[~test].mean(axis=0), y[~test].mean(axis=0)
        # Directions at the level of float32 rounding hold no signal.
        weights = np.linalg.lstsq(x[~test] - centre, y[~test] - mean, rcond=1e-6)[0]
        bias = mean - centre @ weights
        error = np.mean((x[test] @ weights + bias - y[test]) ** 2, axis=0).sum()
        return float(1 - error / y[test].var(axis=0).sum()), weights, bias

    r2, weights, bias = fit(y)
    return Probe(r2, fit(rng.permutation(y))[0], weights, bias, x[test] @ weights + bias, y[test])
