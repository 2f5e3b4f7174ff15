"""What `lt.nn.train` needs to train on a prior over prompts of points: batches, and the records."""

import abc
import functools
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, PRNGKeyArray

from .._arguments.limits import check_size, count
from .._execution.compiling import compiled
from .._numerics.logspace import log_normalize
from ..nn._models.layers import Matmul
from ..nn._training.data import Data, Measure, in_batches, in_halves
from ..nn._training.optimizer import widened
from .predictors import outputs_of, require_causal_points
from .transformer import Transformer, guesses, pairs

PROMPTS = 1024
"""How many are drawn at once, for a block of batches and for the records."""


class _Batch(eqx.Module):
    pairs: Float[Array, "*batch points dimension+1"]
    targets: Array
    """Numbers `[*batch, points]`, or the laws of the last few labels, `[*batch, row, label]`."""
    num_labels: int | None = eqx.field(static=True)
    unit: float = eqx.field(static=True)
    """What squared errors are divided by."""

    def totals(self, model: Any, matmul: Matmul | None) -> tuple[Array, Array]:
        if isinstance(model, Transformer):
            size = self.stream_size(model)
            found = in_halves(functools.partial(guesses, model), self.pairs, size, matmul)
        else:
            x, y = self.pairs[..., :-1], self.pairs[..., -1]
            y = y if self.num_labels is None else y.astype(jnp.int32)
            found = outputs_of(model, x, y, self.num_labels)
        found = widened(found)[:, -self.targets.shape[1] :]
        targets = self.targets.astype(found.dtype)
        if self.num_labels is None:
            losses = (found - targets) ** 2 / self.unit
        else:
            losses = -jnp.sum(targets * jnp.where(targets > 0, log_normalize(found), 0), axis=-1)
        return jnp.sum(losses), jnp.asarray(losses.size, losses.dtype)

    def stream_size(self, model: Any) -> int:
        points = self.pairs.size // self.pairs.shape[-1]
        return 2 * points * model.body.width if isinstance(model, Transformer) else 0


class PointData(Data):
    """A subclass says what the targets and the records are."""

    num_labels: int | None = None
    unit: float = 1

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
        length = self.prepare(prior, reference, length, where)
        if not hasattr(model, "predict"):
            raise TypeError(
                "A prior over points trains a model with weights and a method predict, such as "
                f"lt.regression.Transformer. This {type(model).__name__} is not one."
            )
        length = getattr(model, "max_points", None) if length is None else length
        if length is None:
            raise ValueError("This model has no max_points, so pass length=.")
        self.prior = self.identity = prior
        super().__init__(count(length, "length", 1), batch_size, targets, PROMPTS)
        shape = max(PROMPTS, self.batch_size), self.length, prior.dimension
        check_size(shape, "A block of batches", "Lower the length or the batch size.")
        # A model that cannot read such prompts says so now, before any are drawn.
        x = np.zeros((1, *shape[1:]))
        y = np.zeros((1, self.length), float if self.num_labels is None else np.int32)
        jax.eval_shape(lambda: outputs_of(model, x, y, self.num_labels))

    @abc.abstractmethod
    def prepare(self, prior: Any, reference: Any, length: int | None, where: Any) -> int | None:
        """Check these arguments of `train`, and give the length, if it is known."""

    @abc.abstractmethod
    def targets_of(self, x: Array, y: Array) -> Array:
        """Those of `_Batch`."""

    @abc.abstractmethod
    def record(self, own: Any, y: Any, fresh: Any, exact: Any) -> dict[str, float]:
        """From a model's outputs on the prior's prompts and on the reference's, and the truth."""

    def block(self, key: PRNGKeyArray) -> _Batch:
        x, y, _ = self.prior.sample(key, max(PROMPTS, self.batch_size), self.length)
        found = _batches(x, y, self.targets_of(x, y), (self.block_size, self.batch_size))
        return _Batch(*found, self.num_labels, self.unit)

    def evaluation(self, reference: Any, key: PRNGKeyArray) -> Measure:
        reference = reference or self.prior
        x, y, _ = self.prior.sample(key, PROMPTS, self.length)
        is_own = reference is self.prior
        fresh = (x, y) if is_own else reference.sample(key, PROMPTS, self.length)[:2]

        def outputs(predictor: Any, x: Any, y: Any) -> np.ndarray:
            return np.asarray(outputs_of(predictor, x, y, self.num_labels), float)

        exact = outputs(reference, *fresh)

        def measure(model: Any) -> dict[str, float]:
            if not isinstance(model, Transformer):
                require_causal_points(model, x, y, self.num_labels)
            first = outputs(model, x, y)
            second = first if is_own else outputs(model, *fresh)
            return self.record(first, np.asarray(y), second, exact)

        return measure


@compiled
def _batches(x: Array, y: Array, targets: Array, shape: tuple[int, int]) -> tuple[Array, Array]:
    return in_batches((pairs(x, y), targets), shape)
