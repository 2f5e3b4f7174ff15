"""Means and quantiles over independent samples, with confidence intervals."""

from collections.abc import Iterator

import numpy as np
from jaxtyping import Bool, Float

from .._numerics.limits import real

_RESAMPLES = 1000


def check_confidence(confidence: float) -> None:
    if not 0 < real(confidence, "confidence") < 1:
        raise ValueError(f"confidence must lie between 0 and 1, but is {confidence}.")


def with_intervals(
    name: str, values: np.ndarray, confidence: float = 0.95, mask: np.ndarray | None = None
) -> dict[str, Float[np.ndarray, " point"]]:
    """The columns `name`, `<name>_low` and `<name>_high` for values `[point, num]`.

    With a `mask`, only some values count, and each point must have one that does.
    """
    check_confidence(confidence)
    mask = np.ones(values.shape, bool) if mask is None else mask
    low, high = (
        _wilson(values, confidence)
        if values.dtype == bool
        else _bootstrap(values, confidence, mask)
    )
    mean = values.mean(axis=1, dtype=np.float64, where=mask)
    return {name: mean, f"{name}_low": low, f"{name}_high": high}


def resamples(num: int, times: int = _RESAMPLES) -> Iterator[np.ndarray]:
    """How often each of `num` samples is drawn, in each round of a seeded bootstrap."""
    rng = np.random.default_rng(0)
    return (np.bincount(rng.integers(num, size=num), minlength=num) for _ in range(times))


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


def _wilson(hits: Bool[np.ndarray, "point num"], confidence: float) -> Float[np.ndarray, "2 point"]:
    """Wilson's interval for a proportion, which keeps some width at 0 and at 1."""
    from scipy import stats

    tests = (stats.binomtest(int(row.sum()), len(row)) for row in hits)
    return np.array([test.proportion_ci(confidence, "wilson") for test in tests]).T


def _bootstrap(
    values: Float[np.ndarray, "point num"], confidence: float, mask: Bool[np.ndarray, "point num"]
) -> Float[np.ndarray, "2 point"]:
    """The percentile bootstrap, which suits skewed, positive values.

    Every point shares each resample, as one vector of counts. `scipy.stats.bootstrap` gathers the
    values instead, which took longer than the inference itself.
    """
    values = values.astype(np.float64)
    centre, num = values.mean(axis=1, where=mask), values.shape[1]
    finite = np.isfinite(centre)
    values, counted = np.where(finite[:, None] & mask, values, 0.0), mask.astype(np.float64)
    sizes = (lambda _: num) if mask.all() else (lambda x: counted @ x)
    with np.errstate(invalid="ignore"):  # A resample may miss every value of a point.
        means = np.array([values @ resample / sizes(resample) for resample in resamples(num)])
    ends = np.nanquantile(means, [(1 - confidence) / 2, (1 + confidence) / 2], axis=0)
    return np.where(finite, ends, centre)
