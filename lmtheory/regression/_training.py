"""What `lt.nn.train` needs to train on a regression prior: batches, and the records."""

import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, PRNGKeyArray

from .._arguments.limits import check_size, count
from .._execution.compiling import compiled
from .._predictors.foreign import shape_of
from ..nn._models.layers import Matmul
from ..nn._training.causality import cut_points, require_unmoved
from ..nn._training.data import Data, Measure, in_batches, in_halves
from ..nn._training.feed import training_data
from ..nn._training.optimizer import widened
from ._prior import AbstractRegressionPrior
from ._transformer import Transformer, guesses, pairs

_PROMPTS = 1024


class _Pairs(NamedTuple):
    pairs: Float[Array, "*batch points dimension+1"]
    targets: Float[Array, "*batch points"]

    def totals(self, model: Any, matmul: Matmul | None) -> tuple[Array, Array]:
        if isinstance(model, Transformer):
            size = self.stream_size(model)
            means = in_halves(functools.partial(guesses, model), self.pairs, size, matmul)
        else:
            means = means_of(model, self.pairs[..., :-1], self.pairs[..., -1])
        means = widened(means)
        errors = (means - self.targets.astype(means.dtype)) ** 2 / (self.pairs.shape[-1] - 1)
        return jnp.sum(errors), jnp.asarray(errors.size, errors.dtype)

    def stream_size(self, model: Any) -> int:
        return 2 * self.targets.size * model.body.width if isinstance(model, Transformer) else 0


@training_data.register(AbstractRegressionPrior)
class _Prompts(Data):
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
        if where is not None:
            raise TypeError("where selects tokens, and regression has none. Every y is an answer.")
        if reference is not None and not isinstance(reference, AbstractRegressionPrior):
            raise TypeError("For regression, reference must be a prior of lt.regression.")
        if not _predicts(model):
            raise TypeError(
                f"A regression prior trains a model with weights and a method predict, such as "
                f"lt.regression.Transformer. This {type(model).__name__} is not one."
            )
        length = getattr(model, "max_points", None) if length is None else length
        if length is None:
            raise ValueError("This model has no max_points, so pass length=.")
        self._prior = self.identity = prior
        super().__init__(count(length, "length", 1), batch_size, targets, _PROMPTS)
        shape = max(_PROMPTS, self.batch_size), self.length, prior.dimension
        check_size(shape, "A block of batches", "Lower the length or the batch size.")
        # A model that cannot read such prompts says so now, before any are drawn.
        jax.eval_shape(
            lambda: means_of(model, np.zeros((1, *shape[1:])), np.zeros((1, self.length)))
        )

    def block(self, key: PRNGKeyArray) -> _Pairs:
        x, y, _ = self._prior.sample(key, max(_PROMPTS, self.batch_size), self.length)
        targets = self._prior.predict(x, y).mean if self.exact else y
        return _batches(x, y, targets, (self.block_size, self.batch_size))

    def evaluation(self, reference: Any, key: PRNGKeyArray) -> Measure:
        reference = reference or self._prior
        own, fresh = (x.sample(key, _PROMPTS, self.length)[:2] for x in (self._prior, reference))
        cases = {"loss": (own, own[1]), "distance": (fresh, reference.predict(*fresh).mean)}

        def measure(model: Any) -> dict[str, float]:
            if not isinstance(model, Transformer):
                _require_causal(model, *own)
            errors = {
                k: np.subtract(means_of(model, *x), y, dtype=float) for k, (x, y) in cases.items()
            }
            return {k: float(np.mean(x**2)) / self._prior.dimension for k, x in errors.items()}

        return measure


def means_of(predictor: Any, x: Any, y: Any, mask: Any = None) -> Any:
    """A predictor's guesses, checked. It may return them bare, and need take no mask."""
    name = type(predictor).__name__
    if isinstance(predictor, type):
        raise TypeError(f"{predictor.__name__} is a class. Pass a predictor that is made from it.")
    if not _predicts(predictor):
        raise TypeError(
            f"A regression predictor needs a method predict(x, y), and {name} has none."
        )
    result = predictor.predict(x, y) if mask is None else predictor.predict(x, y, mask=mask)
    # An array has a `.mean` too, which is a method.
    means = getattr(result, "mean", result) if isinstance(shape_of(result), str) else result
    if shape_of(means) != y.shape:
        raise ValueError(
            f"{name}.predict must give a .mean of y's shape {y.shape}, whose column k follows k "
            f"pairs, but gave {shape_of(means)}."
        )
    return means


def _predicts(thing: Any) -> bool:
    return hasattr(thing, "predict")


def _require_causal(model: Any, x: Any, y: Any) -> None:
    """Refuse a model whose guess of a y moves with that y, or with a later pair."""
    cuts, points = cut_points(y.shape[1])[:, None], np.arange(y.shape[1])
    x, y = (np.asarray(z)[: 2 * len(cuts)].reshape(2, len(cuts), *z.shape[1:]) for z in (x, y))
    changed = np.where((points > cuts)[..., None], x[1], x[0]), np.where(points >= cuts, y[1], y[0])
    before, after = (
        np.asarray(means_of(model, *map(jnp.asarray, each))) for each in ((x[0], y[0]), changed)
    )
    name = type(model).__name__
    rule = f"{name} is not causal: row k of predict must follow from x_k and the pairs before it"
    require_unmoved(before, after, points <= cuts, rule)


@compiled
def _batches(x: Array, y: Array, targets: Array, shape: tuple[int, int]) -> _Pairs:
    return in_batches(_Pairs(pairs(x, y), targets), shape)
