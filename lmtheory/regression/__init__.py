"""In-context linear regression: priors with exact Bayes readers, baselines and a transformer.

A prompt is pairs (x, y) with y = w . x + noise, for one weight vector w. Column k of a prediction
is for `y[..., k]`, given the first k pairs and `x[..., k, :]`. A predictor is anything with a
method `predict(x, y)` whose result has such a `.mean`.
"""

from ._baselines import Averaging, GradientDescent, LeastSquares, NearestNeighbours, Ridge
from ._evaluation import ErrorWeights, error_curves, strategy_weights
from ._points import PointEstimate, Prediction, Prompts
from ._prior import AbstractRegressionPrior
from ._priors import Gaussian, Mixture, Pool, Sparse
from ._transformer import Transformer

__all__ = [
    "AbstractRegressionPrior",
    "Averaging",
    "ErrorWeights",
    "Gaussian",
    "GradientDescent",
    "LeastSquares",
    "Mixture",
    "NearestNeighbours",
    "PointEstimate",
    "Pool",
    "Prediction",
    "Prompts",
    "Ridge",
    "Sparse",
    "Transformer",
    "error_curves",
    "strategy_weights",
]
