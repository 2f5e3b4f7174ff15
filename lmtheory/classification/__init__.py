"""In-context classification: priors with exact Bayes readers, two baselines and a transformer.

A prompt is pairs of a noisy item x and its label y. The last pair is the *query*, and the others
are its *context*. Row k of a prediction is for `y[..., k]`, given the first k pairs and
`x[..., k, :]`. A predictor is anything with a method `predict(x, y)` whose result has such
`.log_probs`.
"""

from .._points.transformer import Transformer
from . import _training  # noqa: F401  It registers the priors with `nn.train`.
from ._baselines import Generalizing, Memorizing
from ._evaluation import loss_curves, strategy_weights
from ._priors import Bursty, Pool

__all__ = [
    "Bursty",
    "Generalizing",
    "Memorizing",
    "Pool",
    "Transformer",
    "loss_curves",
    "strategy_weights",
]
