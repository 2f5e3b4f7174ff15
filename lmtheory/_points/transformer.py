"""The transformer of `lt.nn`, with vectors going in, and numbers or labels coming out."""

from typing import Any, final

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax import lax, random
from jaxtyping import Array, Float, PRNGKeyArray

from .. import nn
from .._arguments.limits import check_size, count
from .._arguments.module import Module
from .._arguments.ours import built_in
from .._arguments.points import Points, as_points
from .._arguments.tables import TableLike, is_traced
from .._execution.compiling import compiled
from .._execution.rows import on_flat
from .._numerics.draws import as_key
from .._storage.saving import ModelFormat, register
from ..extend import Categorical
from ..nn._inspection.editing import predict_edited
from ..nn._models import sites as _sites
from ..nn._models.forward import each_text, forward, logits, read_out
from ..nn._models.layers import Hook, Matmul, unhooked
from ..nn._models.sites import Edits, Recorder
from ..nn._models.transformer import settings_of, shell
from .predictors import PointEstimate


@built_in
@final
class Transformer(Module):
    """A causal transformer that reads x1, y1, x2, y2, ... and guesses each y at the place of its x.

    So point k has the positions 2k and 2k + 1, as in Garg et al. (2022). There is no start token.
    `lt.regression` and `lt.classification` both export this one class.

    Args:
        dimension: The size of x.
        max_points: The most pairs in a prompt.
        width: The size of the residual stream.
        depth: The number of blocks.
        heads: The number of attention heads in each.
        key: A JAX random key for the weights.
        num_labels: For classification, the number of labels. By default y is a real number.
        **options: The other options of `lt.nn.Transformer`, such as `hidden` and `positions`.

    Example:
        ```python
        model = lt.regression.Transformer(2, 8, width=16, depth=2, heads=2, key=jax.random.key(0))
        x, y, _ = lt.regression.Gaussian(2, 0.5).sample(jax.random.key(1), 4, 8)
        print(model.predict(x, y).mean.shape)
        # (4, 8)
        ```
    """

    input_embedding: Float[Array, "input width"]
    """A row for each coordinate of x, and one for a real y."""
    body: nn.Transformer
    """The blocks. Its two embeddings mark an x and a y, and its one logit is the guess. With
    labels, those are its tokens, and its start token's embedding marks an x."""

    def __init__(
        self,
        dimension: int,
        max_points: int,
        *,
        width: int,
        depth: int,
        heads: int,
        key: PRNGKeyArray,
        num_labels: int | None = None,
        **options: Any,
    ) -> None:
        size, last = count(dimension, "dimension", 1), 2 * count(max_points, "max_points", 1) - 1
        body_key, input_key = random.split(as_key(key))
        outputs = 1 if num_labels is None else count(num_labels, "num_labels", 2)
        self.body = nn.Transformer(
            outputs, last, width=width, depth=depth, heads=heads, key=body_key, **options
        )
        check_size((size + 1, width), "The weights", "Choose a smaller model.")
        # An x of regression has coordinates of about 1, and one of classification a length of 1.
        rows, length = (size + 1, size**0.5) if num_labels is None else (size, 1.0)
        noise = random.normal(input_key, (rows, width), jnp.float32) / length
        self.input_embedding = noise.astype(self.body.embedding.dtype)

    @property
    def dimension(self) -> int:
        return self.input_embedding.shape[-2] - (self.num_labels is None)

    @property
    def num_labels(self) -> int | None:
        return None if self.body.vocab_size == 1 else self.body.vocab_size

    @property
    def max_points(self) -> int:
        return (self.body.max_length + 1) // 2

    @property
    def heads(self) -> int:
        """The number of attention heads in each block."""
        return self.body.heads

    @property
    def sites(self) -> tuple[str, ...]:
        """The names of the activations that `run` can read and edit."""
        return self.body.sites

    def predict(self, x: TableLike, y: TableLike, mask: Any = None) -> Any:
        """Guess each y from the pairs before it, and its own x.

        Args:
            x: `[..., points, dimension]`.
            y: `[..., points]`.
            mask: False at the padding after a short prompt.

        Returns:
            The guesses, as `.mean`. With labels, their `.log_probs` `[..., points, label]`.
        """
        points = _checked(self, x, y, mask)
        return _result(self, on_flat(lambda x: _outputs(self, x), points, points.y.shape[:-1]))

    def run(
        self, x: TableLike, y: TableLike, edits: Edits | None = None, *, mask: Any = None
    ) -> tuple[Any, dict[str, Array]]:
        """Run the model once, keep every activation, and change any of them on the way.

        Args:
            x: `[..., points, dimension]`.
            y: `[..., points]`.
            edits: As in `lt.nn.Transformer.run`.
            mask: As in `predict`.

        Returns:
            What `predict` gives, and each site's activation, with two positions for each point.
        """
        points = _checked(self, x, y, mask)
        seen = Recorder(_by_length(_sites.checked(edits, self.sites), points))
        with jax.default_matmul_precision("highest"):
            return _result(self, guesses(self, pairs(points.x, points.y), seen)), seen.cache


def pairs(x: Array, y: Array) -> Float[Array, "*batch points dimension+1"]:
    return jnp.concatenate([x, y[..., None].astype(x.dtype)], axis=-1)


def guesses(
    model: Transformer,
    pairs: Float[Array, "*batch points dimension+1"],
    hook: Hook = unhooked,
    matmul: Matmul = jnp.matmul,
) -> Array:
    """Numbers `[*batch, points]`, or log-probabilities `[*batch, points, label]`."""
    body, embedding, size = model.body, model.input_embedding, model.dimension
    x, y = pairs[..., :-1].astype(embedding.dtype) @ embedding[:size], pairs[..., -1:]
    if model.num_labels is None:
        x = jnp.stack([x, y.astype(embedding.dtype) @ embedding[-1:]], axis=-2)
        x += lax.broadcast_to_rank(body.embedding, x.ndim)
    else:  # A bad traced label gives NaN. A query's unknown one comes after all that is read out.
        labels = jnp.maximum(y[..., 0].astype(jnp.int32), 0)
        y = body.embedding[:-1].at[labels].get(mode="fill")
        x = jnp.stack([x + lax.broadcast_to_rank(body.embedding[-1], x.ndim), y], axis=-2)
    # From `[points, 2]` to the positions x1, y1, x2, ..., of which the even ones guess.
    x = forward(body, lax.collapse(x, x.ndim - 3, x.ndim - 1), hook, matmul)[0][..., ::2, :]
    return logits(body, x)[..., 0] if model.num_labels is None else read_out(body, x)


def _result(model: Transformer, outputs: Array) -> PointEstimate | Categorical:
    return PointEstimate(outputs) if model.num_labels is None else Categorical(outputs)


@compiled
def _outputs(model: Transformer, points: Points) -> Array:
    if not (rows := 2 * points.y.shape[1]):
        return jnp.zeros(points.y.shape + (() if model.num_labels is None else (model.num_labels,)))
    return each_text(model.body, lambda one: guesses(model, one), pairs(points.x, points.y), rows)


@predict_edited.register
def _(model: Transformer, edits: Edits, x: Any, y: Any, mask: Any) -> Any:
    points = _checked(model, x, y, mask)  # Before compiling, while the lengths are known.
    return _edited_outputs(model, _by_length(edits, points), points)


@compiled
def _edited_outputs(model: Transformer, edits: Edits, points: Points) -> Any:
    return model.run(points.x, points.y, edits, mask=points.mask)[0]


def _by_length(edits: Edits, points: Points) -> Edits:
    return _sites.by_length(edits, 2 * points.mask.sum(axis=-1), 2 * points.mask.shape[-1])


def _checked(model: Transformer, x: Any, y: Any, mask: Any) -> Points:
    points = as_points(x, y, mask, model.dimension, model.num_labels)
    if points.y.shape[-1] > model.max_points:
        raise ValueError(
            f"A prompt has {points.y.shape[-1]} points, and this model's max_points is "
            f"{model.max_points}. Shorten it, or build a model with a larger max_points."
        )
    if not is_traced(points.mask) and np.any(~points.mask[..., :-1] & points.mask[..., 1:]):
        raise ValueError("A transformer reads every position, so mask only a prompt's end.")
    return points


def _settings(model: Transformer) -> dict[str, Any]:
    return {"dimension": model.dimension, "body": settings_of(model.body)}


def _shell(settings: dict[str, Any], num_tensors: int) -> Transformer:
    body = shell(settings["body"], num_tensors)  # It checks the sizes.
    options = {k: x for k, x in settings["body"].items() if k not in ("vocab_size", "max_length")}
    options["num_labels"] = None if body.vocab_size == 1 else body.vocab_size
    sizes = settings["dimension"], (body.max_length + 1) // 2
    return eqx.filter_eval_shape(Transformer, *sizes, **options, key=random.key(0))


register(ModelFormat("regression-transformer", Transformer, _settings, _shell))
