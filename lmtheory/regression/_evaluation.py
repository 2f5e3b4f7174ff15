"""Errors by the number of examples, and which rule a model follows."""

from collections.abc import Mapping
from typing import Any, Literal, NamedTuple

import numpy as np

from .._arguments.limits import choice, require
from .._arguments.tables import as_known_table
from .._evaluation.strategies import named
from .._points.predictors import flat_points, known_outputs
from .._statistics import simplex
from .._statistics.intervals import with_intervals
from .._text.columns import Columns, combine
from ._points import Prompts, noiseless
from ._prior import AbstractRegressionPrior


class ErrorWeights(NamedTuple):
    """The average of rules whose guesses are nearest to a model's."""

    weights: dict[str, float]
    """They sum to 1."""
    error: float
    """The mean squared distance that is left, over the dimension."""
    low: dict[str, float]
    """With `high`, a 95% interval for each weight, over the prompts. NaN for fewer than 16."""
    high: dict[str, float]


def error_curves(
    prior: AbstractRegressionPrior,
    predictors: Mapping[str, Any],
    sample: Prompts,
    *,
    against: Literal["y", "noiseless"] = "y",
    mask: Any = None,
    confidence: float = 0.95,
) -> Columns:
    """How each predictor does as the examples add up. Call it outside `jit`.

    Errors are squared, and divided by the dimension, under `Sparse` by `nonzero`, and under `Trees`
    by 1. A `Mixture` takes the mean of its parts' divisors, by their probabilities.

    Args:
        prior: The reference. The sample may come from another.
        predictors: Each by a name. A prior is a predictor too.
        sample: The prompts, as `prior.sample` gives them.
        against: Whether the error is from the observed y, or from the true function.
        mask: False at the points to leave out.
        confidence: The level of the intervals.

    Returns:
        A table with the columns `predictor`, `examples`, `error`, and `distance`, which is the same
        from the prior's posterior mean. The last two come with `_low` and `_high`, which are NaN
        for fewer than 16 prompts. Points that are left out do not count as examples. The distance
        is NaN where the prior cannot explain the sample.

    Example:
        ```python
        prior = lt.regression.Gaussian(2, noise=0.5)
        sample = prior.sample(jax.random.key(0), 1000, 8)
        table = lt.regression.error_curves(prior, {"ridge": lt.regression.Ridge(0.25)}, sample)
        print(table["error"][0] > 4 * table["error"][-1], table["distance"].max() < 1e-9)
        # True True
        ```
    """
    require(prior, AbstractRegressionPrior, "prior")
    named(predictors)
    points = flat_points(sample, mask)
    targets = points.y
    if choice(against, "against", "y", "noiseless") == "noiseless":
        require(sample, Prompts, "sample")
        weights, x = sample.weights, points.x.reshape(np.shape(sample.x))
        weights = weights if callable(weights) else as_known_table(weights, "sample.weights")
        targets = np.reshape(noiseless(weights, x), targets.shape)
    bayes, tables = np.asarray(prior.predict(*points, throw=False).mean), {}
    # Each prompt's own points go to the front, so that column k follows k examples.
    order = np.argsort(~points.mask, axis=1, kind="stable")[:, : points.mask.sum(axis=1).max()]
    counted = np.take_along_axis(points.mask, order, axis=1).T
    for name, predictor in predictors.items():
        is_known = predictor is prior and np.isfinite(bayes).all()
        means = bayes.astype(float) if is_known else known_outputs(predictor, points)
        tables[name] = {"examples": np.arange(len(counted))}
        for column, wanted in (("error", targets), ("distance", bayes)):
            errors = np.take_along_axis((means - wanted) ** 2, order, axis=1).T / prior.error_scale
            tables[name] |= with_intervals(column, errors, confidence, counted, within=(0, np.inf))
    return combine("predictor", tables)


def strategy_weights(
    model: Any, predictors: Mapping[str, Any], sample: Prompts, *, mask: Any = None
) -> ErrorWeights:
    """Explain a model's guesses as an average of known rules, by least squares.

    If some rules agree so well that their weights could be swapped, their intervals run from 0 to
    all that they share, and a warning names them. Call it outside `jit`.

    Args:
        model: The predictor to explain.
        predictors: The rules, each by a name.
        sample: The prompts.
        mask: False at the points to leave out.

    Returns:
        The weights with their intervals, and the error that they leave unexplained.
    """
    points, rules = flat_points(sample, mask), named(predictors)
    own, *others = (np.where(points.mask, known_outputs(x, points), 0) for x in (model, *rules))
    for name, means in zip(["the model", *map(repr, predictors)], [own, *others], strict=True):
        if not np.isfinite(means).all():
            raise ValueError(f"The guesses of {name} are not all finite.")
    count = points.mask.sum() * points.x.shape[-1]
    # The weights sum to 1, so the error is a quadratic form in them, with one matrix for each
    # prompt.
    gaps = np.stack(others, axis=-1) - own[..., None]
    each = np.einsum("bpi,bpj->bij", gaps, gaps)[points.mask.any(axis=1)] / count
    total = each.sum(axis=0)
    return ErrorWeights(
        *simplex.fit(
            list(predictors),
            lambda weights: max(float(weights @ total @ weights), 0.0),
            lambda weights: simplex.Local(2 * each @ weights, 2 * each),
            unit=float(np.mean(points.y**2, where=points.mask)) / points.x.shape[-1] or 1.0,
        )
    )
