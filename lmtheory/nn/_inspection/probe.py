"""Reading beliefs off activations by affine regression, as in Shai et al. (2024)."""

from typing import NamedTuple

import numpy as np
from jaxtyping import ArrayLike, Bool, Float, Int

from ..._arguments.limits import count, positive
from ..._arguments.tables import TableLike, as_known_table, check_shape
from ..._text.tokens import PAD, as_batch, as_tokens
from .prefixes import branches, from_tokens, inferred, is_padding

_FOLDS = 5
_PENALTIES = np.r_[0.0, np.logspace(-6, 2, 9)]
"""Ridge penalties, as shares of the activations' variance in its largest direction."""


class Probe(NamedTuple):
    """An affine map from activations to targets, scored on prefixes that it was not fitted to."""

    r2: float
    """The share of the held-out targets' variance that the map explains. The variance is about the
    mean of the fitted targets, so a map that reads nothing scores 0."""
    shuffled_r2: float
    """The same after the targets are shuffled among the prefixes, which should be about 0."""
    weights: Float[np.ndarray, "width target"]
    bias: Float[np.ndarray, " target"]
    predicted: Float[np.ndarray, "row target"]
    """The map's output on the held-out rows."""
    actual: Float[np.ndarray, "row target"]


def probe(
    activations: TableLike,
    targets: TableLike,
    *,
    tokens: TableLike | None = None,
    mask: Bool[ArrayLike, "sequence row"] | None = None,
    held_out: float = 0.25,
    seed: int = 0,
    weights: TableLike | None = None,
) -> Probe:
    """Least squares from activations `[sequence, row, width]` to targets `[sequence, row, ...]`.

    The map is scored only on prefixes that are not in the fit, since a wide enough map can learn a
    target for each prefix by heart. So some rare prefixes are held out, each with all that follows
    it. Rare means that it starts at most 1% of the texts, or that only one text continues it.
    The rows that repeat over padding never count. A ridge penalty, which may be 0, is chosen by
    cross-validation within the fit.

    Args:
        activations: One depth of `model.activations(tokens)`, such as `[:, -1]`.
        targets: Such as `language.beliefs(tokens)`. Its last axes are flattened.
        tokens: The texts' ids, `[sequence, time]`, which say which rows share a prefix and which
            are padding. Without them, two rows share a prefix if their sequences' activations agree
            up to there, within 1e-4 of their range. If the activations are noisy, as under dropout,
            the targets are compared. So noisy activations with sampled targets need `tokens`.
        mask: The rows that count, by default all. Pass it for padding over which the activations or
            the targets do not repeat, as with another framework's.
        held_out: The share of the rare prefixes that is kept for scoring.
        seed: The seed of the split and of the shuffle.
        weights: How much each sequence or each row counts, in the fit and in the score. With every
            text listed once, pass their probabilities. By default all count alike.

    Returns:
        The map, its score on the held-out rows, and that of a control.
    """
    x, y = as_known_table(activations, "activations"), as_known_table(targets, "targets")
    check_shape(x, "activations", sequence=None, row=None, width=None)
    real = np.ones(x.shape[:2], bool) if mask is None else np.asarray(mask, bool)
    for name, shape in ("targets", y.shape[:2]), ("mask", real.shape):
        if shape != x.shape[:2]:
            raise ValueError(
                f"{name} has the rows {shape}, but activations has {x.shape[:2]}. If you have one "
                "value for each text, repeat it along the rows."
            )
    shares = np.ones(len(x)) if weights is None else as_known_table(weights, "weights")
    if shares.shape not in (x.shape[:1], x.shape[:2]):
        raise ValueError(f"weights has shape {shares.shape}, but activations has {x.shape[:2]}.")
    if not ((shares >= 0) & (shares < np.inf)).all():
        raise ValueError("weights must be finite and at least 0.")
    shares = np.broadcast_to(shares.reshape(len(x), -1), real.shape)
    y = y.reshape(*real.shape, -1)
    last = None if tokens is None else _last_tokens(tokens, *real.shape)
    real = real & (shares > 0) & (~is_padding(x, y) if last is None else last != PAD)
    if not real.any():
        raise ValueError("The mask and the weights leave no rows.")
    if not (np.isfinite(x[real]).all() and np.isfinite(y[real]).all()):
        raise ValueError("Some rows are not finite. Leave them out with mask=.")
    ids = inferred(x, y, real) if last is None else from_tokens(last)
    rng = np.random.default_rng(count(seed, "seed"))
    branch = branches(ids, np.max(shares * real, axis=1))[real]
    rank, test = _split(branch, positive(held_out, "held_out"), rng)
    x, y, shares = x[real], y[real], shares[real]
    if not np.ptp(y, axis=0).any():
        raise ValueError("The targets are all equal, so there is no variance to explain.")

    def fit(y: np.ndarray) -> tuple[float, np.ndarray, np.ndarray]:
        centre, offset = (np.average(z[~test], axis=0, weights=shares[~test]) for z in (x, y))
        slopes = _slopes(x[~test] - centre, y[~test] - offset, shares[~test], rank[~test])
        bias = offset - centre @ slopes
        error, spread = (
            shares[test] @ np.square(y[test] - guess).sum(axis=1)
            for guess in (x[test] @ slopes + bias, offset)
        )
        return float(1 - error / spread) if spread else np.nan, slopes, bias

    r2, slopes, bias = fit(y)
    # The control shuffles among prefixes, not rows. Its targets are then still a function of the
    # prefix, which a map could learn by heart.
    _, first, prefix = np.unique(ids[real], return_index=True, return_inverse=True)
    control = fit(y[rng.permutation(first)[prefix]])[0]
    return Probe(r2, control, slopes, bias, x[test] @ slopes + bias, y[test])


def _last_tokens(tokens: TableLike, texts: int, rows: int) -> Int[np.ndarray, "sequence row"]:
    """The token that each row follows. A row before the first token has 0 in every text."""
    ids = np.asarray(as_tokens(as_batch(tokens), np.iinfo(np.int32).max))
    if ids.shape not in ((texts, rows - 1), (texts, rows)):
        raise ValueError(
            f"tokens has shape {ids.shape}, but activations has {texts} sequences of {rows} rows. "
            "There must be a row after each token, and there may be one before the first."
        )
    return np.pad(ids, [(0, 0), (rows - ids.shape[1], 0)])


def _split(
    branch: Int[np.ndarray, " row"], held_out: float, rng: np.random.Generator
) -> tuple[Int[np.ndarray, " row"], Bool[np.ndarray, " row"]]:
    """Each row's branch, numbered at random with -1 for the trunk, and whether it is held out."""
    names, index = np.unique(branch[branch >= 0], return_inverse=True)
    fitted = len(names) - int(np.ceil(held_out * len(names)))
    if fitted < 2:
        raise ValueError(
            f"Only {len(names)} texts can be told apart, and held_out = {held_out} leaves too few "
            "to fit. Pass more texts or longer ones, with all their rows and their tokens=."
        )
    rank = np.full(len(branch), -1)
    rank[branch >= 0] = rng.permutation(len(names))[index]
    return rank, rank >= fitted


def _slopes(
    x: Float[np.ndarray, "row width"],
    y: Float[np.ndarray, "row target"],
    shares: Float[np.ndarray, " row"],
    rank: Int[np.ndarray, " row"],
) -> Float[np.ndarray, "width target"]:
    """Ridge regression of centred rows, with the penalty that best predicts a left-out branch.

    Plain least squares on few prefixes would score far below 0 where there is nothing to read.
    """
    table = np.hstack([np.ones((len(x), 1)), x, y])
    folds = [(rank >= 0) & (rank % _FOLDS == i) for i in range(min(_FOLDS, rank.max() + 1))]
    # Sums of products add up, so each fold's rows are multiplied once for all fits and penalties.
    *parts, trunk = (table[rows].T * shares[rows] @ table[rows] for rows in (*folds, rank < 0))
    errors = np.zeros((len(_PENALTIES) + 1, rank.max() + 1))
    for index, rows in enumerate(folds):
        maps, centre, offset = _ridges(trunk + sum(parts[:index] + parts[index + 1 :]), x.shape[1])
        inputs, wanted = x[rows] - centre, y[rows] - offset
        for error, slopes in zip(errors, maps, strict=True):
            squares = shares[rows] * np.square(wanted - inputs @ slopes).sum(axis=1)
            error += np.bincount(rank[rows], squares, len(error))
    best = errors.sum(axis=1).argmin()
    # The best of several gains a little by luck. It must beat a constant by two standard errors.
    gains = errors[-1] - errors[best]
    noise = min(gains.std(ddof=1), errors[best].std(ddof=1)) / np.sqrt(len(gains))
    return _ridges(trunk + sum(parts), x.shape[1])[0][best if gains.mean() > 2 * noise else -1]


def _ridges(
    moments: Float[np.ndarray, "column column"], width: int
) -> tuple[list[Float[np.ndarray, "width target"]], np.ndarray, np.ndarray]:
    """From the sums of products of (1, x, y): the slopes at each penalty and then none, and the
    means of x and y."""
    means = moments[0, 1:] / moments[0, 0]
    covariance = moments[1:, 1:] / moments[0, 0] - np.outer(means, means)
    variances, axes = np.linalg.eigh(covariance[:width, :width])
    # Directions at the level of float32 rounding hold no signal.
    kept = variances > 1e-12 * max(variances[-1], 0)
    axes, along = axes[:, kept], axes[:, kept].T @ covariance[:width, width:]
    maps = [axes / (variances[kept] + x * variances[-1]) @ along for x in _PENALTIES]
    return [*maps, np.zeros_like(maps[0])], means[:width], means[width:]
