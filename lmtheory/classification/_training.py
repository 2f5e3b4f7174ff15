"""Training on a classification prior: the cross-entropy of the query's label, or of every one."""

from typing import Any

import jax
import numpy as np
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
    def __init__(
        self,
        prior: Any,
        model: Any,
        reference: Any,
        length: int | None,
        batch_size: int,
        targets: str,
        where: Any,
    ) -> None:
        if reference is not None:
            require_prior(reference, "reference")
        self.selection = "query" if where is None else where
        self.rows, self.num_labels = counted(self.selection), prior.num_labels
        length = prior.pairs + 1 if length is None and isinstance(prior, Bursty) else length
        super().__init__(prior, model, length, batch_size, targets)

    def targets_of(self, x: Array, y: Array) -> Array:
        if self.exact:
            return self.prior.predict(x, y).probs[:, self.rows]
        return jax.nn.one_hot(y[:, self.rows], self.prior.num_labels)

    def record(self, own: Any, y: Any, fresh: Any, exact: Any) -> dict[str, float]:
        own, fresh = (log_softmax(x[:, self.rows], axis=-1) for x in (own, fresh))
        loss, right = scores(own, y[:, self.rows])
        columns = {
            "loss": loss,
            "accuracy": right,
            "kl": relative_entropy(exact[:, self.rows], fresh),
        }
        return {name: float(np.mean(x)) for name, x in columns.items()}
