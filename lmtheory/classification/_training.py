"""Training on a classification prior: the cross-entropy of the query's label, or of every one."""

from typing import Any

import jax
from jaxtyping import Array
from scipy.special import log_softmax

from .._points.training import PointData
from .._predictors.predictor import relative_entropy
from ..nn._training.feed import training_data
from ._baselines import require_prior
from ._evaluation import counted, scores
from ._priors import AbstractClassificationPrior, Bursty


@training_data.register(AbstractClassificationPrior)
class ClassificationData(PointData):
    def prepare(self, prior: Any, reference: Any, length: int | None, where: Any) -> int | None:
        if reference is not None:
            require_prior(reference, "reference")
        self.selection = "query" if where is None else where
        self.rows, self.num_labels = counted(self.selection), prior.num_labels
        return prior.pairs + 1 if length is None and isinstance(prior, Bursty) else length

    def targets_of(self, x: Array, y: Array) -> Array:
        if self.exact:
            return self.prior.predict(x, y).probs[:, self.rows]
        return jax.nn.one_hot(y[:, self.rows], self.prior.num_labels)

    def record(self, own: Any, y: Any, fresh: Any, exact: Any) -> dict[str, float]:
        own, fresh = (log_softmax(x[:, self.rows], axis=-1) for x in (own, fresh))
        loss, right = scores(own, y[:, self.rows])
        kl = relative_entropy(exact[:, self.rows], fresh)
        return {"loss": float(loss.mean()), "accuracy": float(right.mean()), "kl": float(kl.mean())}
