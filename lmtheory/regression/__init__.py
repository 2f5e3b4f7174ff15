"""In-context regression: priors with exact Bayes readers, baselines and a transformer.

A prompt is pairs (x, y) with y = f(x) + noise, for one linear function or decision tree f. Column
k of a prediction is for `y[..., k]`, given the first k pairs and `x[..., k, :]`. A predictor is
anything with a method `predict(x, y)` whose result has such a `.mean`.
"""

from .._points.transformer import Transformer
from . import _training  # noqa: F401  It registers the priors with `nn.train`.
from ._baselines import (
    Averaging,
    GradientDescent,
    GreedyTree,
    LeastSquares,
    NearestNeighbours,
    Ridge,
)
from ._evaluation import error_curves, strategy_weights
from ._points import Prompts
from ._prior import AbstractRegressionPrior
from ._priors import Gaussian, Mixture, Pool, Sparse, Trees

__all__ = [
    "AbstractRegressionPrior",
    "Averaging",
    "Gaussian",
    "GradientDescent",
    "GreedyTree",
    "LeastSquares",
    "Mixture",
    "NearestNeighbours",
    "Pool",
    "Prompts",
    "Ridge",
    "Sparse",
    "Transformer",
    "Trees",
    "error_curves",
    "strategy_weights",
]
