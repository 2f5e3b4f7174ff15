"""Calling anything with `predict(x, y)`, and refusing one that reads what it is to predict."""

import contextlib
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from .._arguments.ours import is_foreign
from .._arguments.points import Points, as_points, last_of
from .._arguments.tables import as_array, as_known_table, is_traced
from .._predictors.foreign import shape_of
from .._predictors.predictor import require_laws
from .._reader.errors import ImpossibleEvidence
from ..nn._training.causality import cut_points, require_unmoved


class PointEstimate(NamedTuple):
    """A guess of each y from the pairs before it, and from its own x."""

    mean: Float[Array, "*batch points"]


def outputs_of(predictor: Any, x: Any, y: Any, num_labels: int | None, mask: Any = None) -> Any:
    """Its means, or its log-probabilities of labels. It may return them bare, and take no mask."""
    name = require_predicts(predictor)
    result = predictor.predict(x, y) if mask is None else predictor.predict(x, y, mask=mask)
    field = "mean" if num_labels is None else "log_probs"
    # An array has a `.mean` too, which is a method.
    found = getattr(result, field, result) if isinstance(shape_of(result), str) else result
    if num_labels is None and shape_of(found) != y.shape:
        raise ValueError(
            f"{name}.predict must give a .mean of y's shape {y.shape}, whose column k follows k "
            f"pairs, but gave {shape_of(found)}."
        )
    if num_labels is not None and shape_of(found) != (shape := (*y.shape, num_labels)):
        raise ValueError(
            f"{name}.predict must give .log_probs of the shape {shape}, with a row for each point, "
            f"but gave {shape_of(found)}. In a Transformer, that is num_labels={num_labels}."
        )
    return found


def require_predicts(predictor: Any) -> str:
    """The name of its class."""
    name = type(predictor).__name__
    if isinstance(predictor, type):
        raise TypeError(f"{predictor.__name__} is a class. Pass a predictor that is made from it.")
    if not hasattr(predictor, "predict"):
        raise TypeError(f"A predictor of points needs a method predict(x, y), and {name} has none.")
    return name


def flat_points(sample: Any, mask: Any = None, num_labels: int | None = None) -> Points:
    """Known prompts, on one batch axis."""
    if not isinstance(sample, tuple | list) or len(sample) not in (2, 3):
        raise TypeError("sample must be what prior.sample returns, or a pair (x, y).")
    if is_traced((sample, mask)):
        raise TypeError("This returns numbers on the host. Call it outside jit.")
    points = as_points(sample[0], sample[1], mask, num_labels=num_labels)
    if not points.mask.any():
        raise ValueError("There are no points to average over.")
    # Each keeps its own precision, by which a noiseless prior judges what is exact.
    x, y = (np.result_type(as_array(own, "sample").dtype, np.float32) for own in sample[:2])
    kinds, rank = (x, y if num_labels is None else np.int32, bool), points.y.ndim - 1
    return Points(
        *(x.reshape(-1, *x.shape[rank:]).astype(k) for x, k in zip(points, kinds, strict=True))
    )


def known_outputs(predictor: Any, points: Points, num_labels: int | None = None) -> np.ndarray:
    """`outputs_of` on the host, with the checks that a user's own predictor needs."""
    # A mask that only pads the ends changes no guess that counts, so a user's own needs none.
    holes = np.any(~points.mask[:, :-1] & points.mask[:, 1:])
    mask = points.mask if holes or not is_foreign(predictor) else None
    name = type(predictor).__name__

    def given(y: Any) -> np.ndarray:
        found = as_known_table(outputs_of(predictor, points.x, y, num_labels, mask), "The guesses")
        return found if num_labels is None else require_laws(found, f"{name}.predict")

    outputs = given(points.y)
    if not is_foreign(predictor):
        return outputs
    size = (np.abs(points.y).max().item() or 1.0) if num_labels is None else 1
    other = points.y + size if num_labels is None else (points.y + 1) % num_labels

    def moves(y: Any) -> bool:
        gaps = np.abs(_comparable(given(y)) - _comparable(outputs)).max(axis=-1)
        return bool((gaps > 1e-2 * size).any(where=points.mask))

    # Training's check is stricter. A rule that is only scored may be random, and so always move,
    # or read later xs. A wrapper of an exact reader may refuse the changed y.
    with contextlib.suppress(ImpossibleEvidence):
        if moves(np.where(last_of(points.mask), other, points.y)) and not moves(points.y):
            raise ValueError(
                f"{name} is not causal: its guesses moved when only the last y of each prompt was "
                "changed, so its error could fall below the Bayes reader's. Column k of predict "
                "must follow from x_k and the pairs before it."
            )
    return outputs


def require_causal_points(model: Any, x: Any, y: Any, num_labels: int | None) -> None:
    """Refuse a model whose guess of a y moves with that y, or with a later pair."""
    cuts, points = cut_points(y.shape[1])[:, None], np.arange(y.shape[1])
    x, y = (np.asarray(z)[: 2 * len(cuts)].reshape(2, len(cuts), *z.shape[1:]) for z in (x, y))
    # A label moves on by 1 to num_labels - 1 places, so it is sure to change.
    other = y[1] if num_labels is None else (y[0] + 1 + y[1] % (num_labels - 1)) % num_labels
    changed = np.where((points > cuts)[..., None], x[1], x[0]), np.where(points < cuts, y[0], other)
    before, after = (
        _comparable(np.asarray(outputs_of(model, jnp.asarray(xs), jnp.asarray(ys), num_labels)))
        for xs, ys in ((x[0], y[0]), changed)
    )
    name = type(model).__name__
    rule = f"{name} is not causal: row k of predict must follow from x_k and the pairs before it"
    require_unmoved(before, after, (points <= cuts)[..., None], rule)


def _comparable(outputs: np.ndarray) -> Float[np.ndarray, "prompt point number"]:
    # Probabilities, as the difference of two logs of 0 is NaN.
    return np.exp(outputs) if outputs.ndim == 3 else outputs[..., None]
