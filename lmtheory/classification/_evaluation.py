"""Losses by the number of examples, and which rule a model follows."""

from collections.abc import Mapping
from typing import Any, Literal

import numpy as np

from .._arguments.limits import choice
from .._arguments.points import UNKNOWN
from .._evaluation.strategies import StrategyWeights, named, nearest_mixture
from .._numerics.ties import tied_for_best
from .._points.predictors import flat_points, known_outputs, require_predicts
from .._predictors.foreign import shape_of
from .._predictors.predictor import relative_entropy
from .._statistics.intervals import with_intervals
from .._text.columns import Columns, combine
from ._baselines import require_prior
from ._priors import AbstractClassificationPrior
from ._sampling import LabelledPrompts


def loss_curves(
    prior: AbstractClassificationPrior,
    predictors: Mapping[str, Any],
    sample: LabelledPrompts,
    *,
    confidence: float = 0.95,
) -> Columns:
    """How each predictor does at each point. Its last row is the query. Call it outside `jit`.

    Args:
        prior: The reference. The sample may be a test, or come from another prior.
        predictors: Each by a name. A prior is a predictor too.
        sample: The prompts, as `prior.sample` gives them.
        confidence: The level of the intervals.

    Returns:
        A table with the columns `predictor`, `examples`, the `loss` in nats, the `accuracy` of the
        likeliest label, and the `kl` from the prior's reader. Labels that tie share the credit. The
        last three come with `_low` and `_high`, which are NaN for fewer than 16 prompts. `kl` is
        NaN where the prior cannot explain the sample.

    Example:
        ```python
        prior = lt.classification.Pool.random(256)
        rules = {"exact": prior, "memorising": lt.classification.Memorizing(prior)}
        table = lt.classification.loss_curves(prior, rules, prior.sample(jax.random.key(0), 999, 9))
        print(table["loss"][table["examples"] == 8].round(1))
        # [0.2 0.5]
        ```
    """
    require_prior(prior)
    named(predictors)
    points, tables = flat_points(sample, None, prior.num_labels), {}
    if (points.y == UNKNOWN).any():
        raise ValueError(f"A query has the label {UNKNOWN}. To score it, give its true label.")
    exact = np.asarray(prior.predict(*points, throw=False).log_probs, float)
    for name, predictor in predictors.items():
        is_known = predictor is prior and not np.isnan(exact).any()
        laws = exact if is_known else known_outputs(predictor, points, prior.num_labels)
        (loss, right), kl = scores(laws, points.y), np.asarray(relative_entropy(exact, laws))
        tables[name] = (
            {"examples": np.arange(points.y.shape[1])}
            | with_intervals("loss", loss.T, confidence, within=(0, np.inf))
            | with_intervals("accuracy", right.T, confidence, hits=True)
            | with_intervals("kl", kl.T, confidence, within=(0, np.inf))
        )
    return combine("predictor", tables)


def strategy_weights(
    model: Any,
    predictors: Mapping[str, Any],
    sample: LabelledPrompts,
    *,
    where: Literal["query", "all"] = "query",
) -> StrategyWeights:
    """Explain a model's laws as a mixture of known rules, as `lt.strategy_weights` does for text.

    Args:
        model: The predictor to explain.
        predictors: The rules, each by a name, such as `Memorizing` and `Generalizing`.
        sample: The prompts.
        where: Which points count.

    Returns:
        The weights with their intervals, and the KL that they leave unexplained.
    """
    rules, rows = named(predictors), counted(where)
    size = count_labels(model, *flat_points(sample)[:2])
    points = flat_points(sample, None, size)
    own, *others = (known_outputs(x, points, size)[:, rows] for x in (model, *rules))
    for name, laws in zip(["the model", *map(repr, predictors)], [own, *others], strict=True):
        if np.isnan(laws).any():
            raise ValueError(f"The predictions of {name} hold NaN.")
    cells = np.exp(own) > 0
    each = dict(zip(predictors, (x[cells] for x in others), strict=True))
    return nearest_mixture(own, cells, each, "label", "Memorizing")


def count_labels(model: Any, x: np.ndarray, y: np.ndarray) -> int:
    """A predictor need not state it, so it is shown the first prompt."""
    name, result = require_predicts(model), model.predict(x[:1], y[:1].astype(np.int32))
    shape = shape_of(getattr(result, "log_probs", result))
    if isinstance(shape, str) or len(shape) != 3:
        raise ValueError(
            f"{name}.predict must give .log_probs [prompt, point, label], not {shape}."
        )
    return shape[2]


def counted(where: Any) -> slice:
    """The points that count."""
    return slice(-1 if choice(where, "where", "query", "all") == "query" else 0, None)


def scores(laws: np.ndarray, y: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The loss at each point, and the credit for its likeliest labels."""
    # The laws were widened on the host, but may hold float32's rounding.
    best = tied_for_best(laws, dtype=np.float32)
    with np.errstate(invalid="ignore"):  # A law of NaN has no best.
        credit = best / best.sum(axis=-1, keepdims=True)
    loss, right = (np.take_along_axis(x, y[..., None], axis=-1)[..., 0] for x in (-laws, credit))
    return loss, right
