"""Means and quantiles over independent samples, with confidence intervals."""

import numpy as np
from jaxtyping import Float, Int

from .._arguments.limits import real

FEWEST = 16
"""Fewer samples than this say too little of their own spread and skew to give an interval."""


def check_confidence(confidence: float) -> None:
    if not 0 < real(confidence, "confidence") < 1:
        raise ValueError(f"confidence must lie between 0 and 1, but is {confidence}.")


def with_intervals(
    name: str,
    values: np.ndarray,
    confidence: float = 0.95,
    mask: np.ndarray | None = None,
    *,
    within: tuple[float, float] | None = None,
    hits: bool = False,
) -> dict[str, Float[np.ndarray, " point"]]:
    """The columns `name`, `<name>_low` and `<name>_high` for values `[point, num]`.

    A point's values must be independent. With a `mask`, only some of them count. The ends are NaN
    at a point with fewer than `FEWEST`.

    The ends stay `within` the range that a value can take, which by default is the range that was
    seen. If a given range is finite, they also allow for values too rare to have been drawn.

    Booleans get the interval of a proportion. So do `hits`, which may be partial: a value between 0
    and 1 only varies less.
    """
    check_confidence(confidence)
    mask = np.ones(values.shape, bool) if mask is None else mask
    num, counted = mask.sum(axis=1), np.where(mask, values, 0).astype(np.float64)
    with np.errstate(invalid="ignore", divide="ignore"):  # A point may have no values.
        mean = counted.sum(axis=1) / num
        if hits or values.dtype == bool:
            ends = _clopper_pearson(counted.sum(axis=1), num, confidence)
        else:
            deviations = np.where(mask, counted - mean[:, None], 0.0)
            ends = mean + margins(deviations, confidence, num, num - 1.0)
            if within is None:
                least = counted.min(axis=1, where=mask, initial=np.inf)
                ends = ends.clip(least, counted.max(axis=1, where=mask, initial=-np.inf))
            else:
                # Values with any greater share would, at this level, have been drawn at least once.
                ends = _inside(ends, mean, within, 1 - ((1 - confidence) / 2) ** (1 / num))
            # An infinite mean is certain. Rounding may put a finite one past equal values.
            ends = np.where(np.isfinite(mean), ends, mean)
            ends = np.minimum(ends[0], mean), np.maximum(ends[1], mean)
    low, high = np.where(num >= FEWEST, ends, np.nan)
    return {name: mean, f"{name}_low": low, f"{name}_high": high}


def margins(
    deviations: Float[np.ndarray, "point num"],
    confidence: float,
    num: Int[np.ndarray, " point"],
    freedom: Float[np.ndarray, " point"] | float,
) -> Float[np.ndarray, "2 point"]:
    """What to add to a mean for each end: Student's margin, stretched towards the long tail.

    A sample of skewed errors that lacks its share of large ones has a low mean, and also looks
    less spread and less skewed than it is. So corrections of the first order in the skew fall
    short: on squared errors the studentised bootstrap covers as little as 88% at 64 samples. The
    square below is sized by simulation to reach the level there. It fades as 1 / num.
    """
    from scipy import stats

    # In units of the largest, as the cube of an ambiguity of 1e-200 would be 0.
    unit = np.abs(deviations).max(axis=1, initial=np.finfo(np.float64).tiny)
    scaled = deviations / unit[:, None]
    squares = np.vecdot(scaled, scaled)
    skew = np.vecdot(scaled * scaled, scaled) / np.maximum(squares, 1) ** 1.5  # That of the mean.
    student = stats.t.ppf((1 + confidence) / 2, freedom) * np.sqrt(squares / num / (num - 1))
    lean = np.maximum([-skew, skew], 0)
    return np.array([[-1], [1]]) * unit * student * np.minimum(1 + lean + 12 * lean**2, 5)


def quantile_with_intervals(
    name: str, values: Float[np.ndarray, "point num"], share: float
) -> dict[str, Float[np.ndarray, " point"]]:
    """The same for a quantile, whose 95% interval lies between two order statistics.

    An end is NaN where there are too few values to give one.
    """
    from scipy import stats

    ends = [stats.quantile_test(row, p=share).confidence_interval() for row in values]
    low, high = np.array(ends, float).T
    return {name: np.quantile(values, share, axis=1), f"{name}_low": low, f"{name}_high": high}


def _inside(
    ends: Float[np.ndarray, "2 point"],
    mean: Float[np.ndarray, " point"],
    within: tuple[float, float],
    unseen: Float[np.ndarray, " point"],
) -> Float[np.ndarray, "2 point"]:
    """Ends in a known range, at either edge of which a share `unseen` of the values may lie."""
    if np.isfinite(within).all():
        low, high = (mean + unseen * (edge - mean) for edge in within)
        ends = np.array([np.minimum(ends[0], low), np.maximum(ends[1], high)])
    return ends.clip(*within)


def _clopper_pearson(
    hits: Float[np.ndarray, " point"], num: Int[np.ndarray, " point"], confidence: float
) -> Float[np.ndarray, "2 point"]:
    """The exact interval of a proportion. Wilson's covers only 84% of some rare ones."""
    from scipy import stats

    tail, misses = (1 - confidence) / 2, num - hits
    # With no hits, or no misses, that beta law does not exist, and the end is 0 or 1.
    low = np.where(hits > 0, stats.beta.ppf(tail, hits, misses + 1), 0.0)
    return np.array([low, np.where(misses > 0, stats.beta.isf(tail, hits + 1, misses), 1.0)])
