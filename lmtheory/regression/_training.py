"""Training on a regression prior: squared errors from y, or from the posterior mean."""

from typing import Any

import numpy as np
from jaxtyping import Array

from .._points.training import PointData
from ..nn._training.feed import training_data
from ._prior import AbstractRegressionPrior


@training_data.register(AbstractRegressionPrior)
class RegressionData(PointData):
    def prepare(self, prior: Any, reference: Any, length: int | None, where: Any) -> int | None:
        if where is not None:
            raise TypeError("where selects tokens, and regression has none. Every y is an answer.")
        if reference is not None and not isinstance(reference, AbstractRegressionPrior):
            raise TypeError("For regression, reference must be a prior of lt.regression.")
        self.unit = prior.loss_scale
        return length

    def targets_of(self, x: Array, y: Array) -> Array:
        return self.prior.predict(x, y).mean if self.exact else y

    def record(self, own: Any, y: Any, fresh: Any, exact: Any) -> dict[str, float]:
        errors = {"loss": own - y, "distance": fresh - exact}
        return {name: float(np.mean(x**2)) / self.unit for name, x in errors.items()}
