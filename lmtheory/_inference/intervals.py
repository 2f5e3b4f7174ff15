"""Means over independent prompts, with confidence intervals."""

import numpy as np
from jaxtyping import Bool, Float

_RESAMPLES = 1000


def proportion(hits: Bool[np.ndarray, " num"], confidence: float) -> tuple[float, float, float]:
    """The share of hits and its Wilson interval, which keeps some width at 0 and at 1."""
    from scipy import stats

    low, high = stats.binomtest(int(hits.sum()), len(hits)).proportion_ci(confidence, "wilson")
    return float(hits.mean()), float(low), float(high)


def mean(values: Float[np.ndarray, " num"], confidence: float) -> tuple[float, float, float]:
    """The mean and its percentile bootstrap interval, which suits skewed, positive values."""
    from scipy import stats

    values = values.astype(np.float64)
    centre = float(values.mean())
    if not np.isfinite(centre) or np.ptp(values) == 0:
        return centre, centre, centre
    low, high = stats.bootstrap(
        (values,),
        np.mean,
        n_resamples=_RESAMPLES,
        batch=100,
        confidence_level=confidence,
        method="percentile",
        rng=np.random.default_rng(0),
    ).confidence_interval
    return centre, float(low), float(high)
