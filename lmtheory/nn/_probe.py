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
    weights: TableLike | None = None,
) -> Probe:
    """Least squares from activations `[sequence, row, width]` to targets `[sequence, row, ...]`.

    Whole sequences are held out, since the rows of one are not independent.

    Args:
        activations: One depth of `model.activations(tokens)`, such as `[:, -1]`.
        targets: Such as `language.beliefs(tokens)`. Its last axes are flattened.
        mask: The rows that count. Pass it if the tokens were padded, to skip the repeats.
        held_out: The share of the sequences that is kept for scoring.
        seed: The seed of the split and of the shuffle.
        weights: How much each sequence or each row counts, in the fit and in the score. With every
            text listed once, pass their probabilities. By default all count alike.

    Returns:
        The map, its score on the held-out sequences, and that of a control.
    """
    x, y = as_known_table(activations, "activations"), as_known_table(targets, "targets")
    check_shape(x, "activations", sequence=None, row=None, width=None)
    real = np.ones(x.shape[:2], bool) if mask is None else np.asarray(mask, bool)
    for name, shape in ("targets", y.shape[:2]), ("mask", real.shape):
        if shape != x.shape[:2]:
            raise ValueError(f"{name} has the rows {shape}, but activations has {x.shape[:2]}.")
    shares = np.ones(len(x)) if weights is None else as_known_table(weights, "weights")
    if shares.shape not in (x.shape[:1], x.shape[:2]):
        raise ValueError(f"weights has shape {shares.shape}, but activations has {x.shape[:2]}.")
    if not ((shares >= 0) & (shares < np.inf)).all():
        raise ValueError("weights must be finite and at least 0.")
    shares = np.broadcast_to(shares.reshape(len(x), -1), real.shape)
    real = real & (shares > 0)
    rng = np.random.default_rng(count(seed, "seed"))
    is_held = rng.permutation(len(x)) < positive(held_out, "held_out") * len(x)
    test = np.broadcast_to(is_held[:, None], real.shape)[real]
    if test.all() or not test.any():
        raise ValueError(f"held_out = {held_out} leaves no rows to fit, or none to score.")
    x, y, shares = x[real], y[real].reshape(len(test), -1), shares[real]
    if not (np.isfinite(x).all() and np.isfinite(y).all()):
        raise ValueError("Some rows are not finite. Leave them out with mask=.")
    if not np.ptp(y[test], axis=0).any():
        raise ValueError("The held-out targets are all equal, so there is no variance to explain.")

    def mean(values: np.ndarray, rows: np.ndarray) -> np.ndarray:
        return np.average(values[rows], axis=0, weights=shares[rows])

    def fit(y: np.ndarray) -> tuple[float, np.ndarray, np.ndarray]:
        centre, offset, roots = mean(x, ~test), mean(y, ~test), np.sqrt(shares[~test, None])
        # Directions at the level of float32 rounding hold no signal.
        sides = roots * (x[~test] - centre), roots * (y[~test] - offset)
        slopes = np.linalg.lstsq(*sides, rcond=1e-6)[0]
        bias = offset - centre @ slopes
        error, spread = (mean((y - z) ** 2, test).sum() for z in (x @ slopes + bias, mean(y, test)))
        return float(1 - error / spread), slopes, bias

    r2, slopes, bias = fit(y)
    return Probe(r2, fit(rng.permutation(y))[0], slopes, bias, x[test] @ slopes + bias, y[test])
