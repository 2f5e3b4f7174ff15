"""What `lt.nn.train` needs to train on a regression prior: batches, and the records."""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax import random
from jaxtyping import Array, Float, PRNGKeyArray

from .._arguments.limits import check_size, choice, count
from .._execution.compiling import compiled
from ..nn._training.train import training_data
from ..nn.internal import Matmul, cut_points, in_halves, require_unmoved, widened
from ._prior import AbstractRegressionPrior
from ._transformer import Transformer

_PROMPTS = 1024
"""Drawn at once, for training and for the records alike, so that both run one program."""


class _Pairs(NamedTuple):
    pairs: Float[Array, "*batch points dimension+1"]
    targets: Float[Array, "*batch points"]

    def totals(self, model: Any, matmul: Matmul | None) -> tuple[Array, Array]:
        if isinstance(model, Transformer):
            size = self.stream_size(model)
            means = in_halves(lambda x, op: model._guesses(x, matmul=op), self.pairs, size, matmul)
        else:
            means = means_of(model, self.pairs[..., :-1], self.pairs[..., -1])
        means = widened(means)
        errors = (means - self.targets.astype(means.dtype)) ** 2 / (self.pairs.shape[-1] - 1)
        return jnp.sum(errors), jnp.asarray(errors.size, errors.dtype)

    def stream_size(self, model: Any) -> int:
        return 2 * self.targets.size * model.body.width if isinstance(model, Transformer) else 0


@training_data.register(AbstractRegressionPrior)
class Lessons:
    """A prior, as a function from the number of a block to its batches."""

    def __init__(
        self,
        prior: Any,
        model: Any,
        reference: Any,
        length: int | None,
        batch_size: int,
        targets: str,
    ) -> None:
        if reference is not None and not isinstance(reference, AbstractRegressionPrior):
            raise TypeError("For regression, reference must be a prior of lt.regression.")
        if not hasattr(model, "predict") or not any(
            map(eqx.is_inexact_array, jax.tree.leaves(model))
        ):
            raise TypeError(
                f"A regression prior trains a model with weights and a method predict, such as "
                f"lt.regression.Transformer. This {type(model).__name__} is not one."
            )
        length = getattr(model, "max_points", None) if length is None else length
        if length is None:
            raise ValueError("This model has no max_points, so pass length=.")
        self._prior = self.identity = prior
        self.length = count(length, "length", 1)
        self.batch_size = count(batch_size, "batch_size", 1)
        self._exact = choice(targets, "targets", "sampled", "exact") == "exact"
        self.block_size = max(_PROMPTS // self.batch_size, 1)
        shape = max(_PROMPTS, self.batch_size), self.length, prior.dimension
        check_size(shape, "A block of batches", "Lower the length or the batch size.")
        jax.eval_shape(
            lambda: means_of(model, np.zeros((1, *shape[1:])), np.zeros((1, self.length)))
        )

    def block(self, key: PRNGKeyArray, number: int) -> _Pairs:
        num = max(_PROMPTS, self.batch_size)
        x, y, _ = self._prior.sample(random.fold_in(key, number), num, self.length)
        targets = self._prior.predict(x, y).mean if self._exact else y
        return _batches(x, y, targets, (self.block_size, self.batch_size))

    def evaluation(self, reference: Any) -> Callable[[Any], dict[str, float]]:
        key, reference = random.fold_in(random.key(0), 2**32 - 1), reference or self._prior
        own, fresh = (x.sample(key, _PROMPTS, self.length)[:2] for x in (self._prior, reference))
        cases = {"loss": (own, own[1]), "distance": (fresh, reference.predict(*fresh).mean)}

        def measure(model: Any) -> dict[str, float]:
            # At every record, since a layer that starts at zero shows nothing at first.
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
    if not hasattr(predictor, "predict"):
        raise TypeError(
            f"A regression predictor needs a method predict(x, y), and {name} has none."
        )
    result = predictor.predict(x, y) if mask is None else predictor.predict(x, y, mask=mask)
    means = result if hasattr(result, "shape") else getattr(result, "mean", None)
    if getattr(means, "shape", None) != y.shape:
        raise ValueError(
            f"{name}.predict must give a .mean of y's shape {y.shape}, whose column k follows k "
            f"pairs, but gave {getattr(means, 'shape', type(result).__name__)}."
        )
    return means


def _require_causal(model: Any, x: Any, y: Any) -> None:
    """Refuse a model whose guess of a y moves with that y, or with a later pair."""
    cuts, points = cut_points(y.shape[1])[:, None], np.arange(y.shape[1])
    x, y = (np.asarray(z)[: 2 * len(cuts)].reshape(2, len(cuts), *z.shape[1:]) for z in (x, y))
    changed = np.where((points > cuts)[..., None], x[1], x[0]), np.where(points >= cuts, y[1], y[0])
    before, after = (
        np.asarray(means_of(model, *map(jnp.asarray, pairs))) for pairs in ((x[0], y[0]), changed)
    )
    name = type(model).__name__
    rule = f"{name} is not causal: row k of predict must follow from x_k and the pairs before it"
    require_unmoved(before, after, points <= cuts, rule)


@compiled
def _batches(x: Array, y: Array, targets: Array, shape: tuple[int, int]) -> _Pairs:
    parts = jnp.concatenate([x, y[..., None]], axis=-1), targets
    return _Pairs(*(each[: math.prod(shape)].reshape(*shape, *each.shape[1:]) for each in parts))
