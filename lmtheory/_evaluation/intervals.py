"""Means and quantiles over independent samples, with confidence intervals."""

import numpy as np
from jaxtyping import Bool, Float

_RESAMPLES = 1000


def with_intervals(
    name: str, values: np.ndarray, confidence: float = 0.95
) -> dict[str, Float[np.ndarray, " point"]]:
    """The columns `name`, `<name>_low` and `<name>_high` for values `[point, num]`."""
    low, high = (_wilson if values.dtype == bool else _bootstrap)(values, confidence)
    return {name: values.mean(axis=1, dtype=np.float64), f"{name}_low": low, f"{name}_high": high}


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
    values: Float[np.ndarray, "point num"], confidence: float
) -> Float[np.ndarray, "2 point"]:
    """The percentile bootstrap, which suits skewed, positive values.

    Every point shares each resample, as one vector of counts. `scipy.stats.bootstrap` gathers the
    values instead, which took longer than the inference itself.
    """
    values = values.astype(np.float64)
    centre, num = values.mean(axis=1), values.shape[1]
    finite = np.isfinite(centre)
    values = np.where(finite[:, None], values, 0.0)
    rng = np.random.default_rng(0)
    counts = (np.bincount(rng.integers(num, size=num), minlength=num) for _ in range(_RESAMPLES))
    means = np.array([values @ (resample / num) for resample in counts])
    ends = np.quantile(means, [(1 - confidence) / 2, (1 + confidence) / 2], axis=0)
    return np.where(finite, ends, centre)
