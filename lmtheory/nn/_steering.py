"""Moving the residual stream until a probe reads another belief."""

from typing import Literal, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from .._evaluation.predictor import relative_entropy
from .._inference.language import Language
from .._numerics.limits import choice, count, require
from .._numerics.tables import on_device
from .._text.tokens import PAD, lengths
from .._text.vocabulary import Text
from ._data import same_vocabulary
from ._editing import edited
from ._probe import Probe
from ._transformer import Transformer, streams


class Steering(NamedTuple):
    """Mean KL divergences, in nats, from the exact reader's prediction for the wanted belief."""

    before: float
    """To the model as it is."""
    steered: float
    """To the model with its stream moved, so that the probe reads the wanted belief."""
    control: float
    """To the model with its stream moved as far, along random directions."""
    floor: float
    """To the model on the text that really leads to that belief."""


def steer(
    model: Transformer,
    language: Language,
    probe: Probe,
    tokens: Text,
    *,
    depth: int = -1,
    move: Literal["shortest", "likeliest"] = "likeliest",
    seed: int = 0,
) -> Steering:
    """Test whether a model uses the belief that a probe reads, by changing it.

    Each text is paired with another. At its last position, the residual stream is moved until the
    probe reads the other's belief. If the model uses what the probe reads, it now predicts what
    the exact reader does after the other text. Call it outside `jit`.

    Args:
        model: The model.
        language: The language whose beliefs were probed.
        probe: Fitted from `model.activations(texts)[:, depth]` to `language.beliefs(texts)`.
        tokens: Texts `[num, time]`, best not those of the fit.
        depth: Which of the `activations` to move.
        move: Many moves change the probe's reading alike. "shortest" goes along the probe's own
            weights, which can point where the stream hardly varies. "likeliest" goes along the
            directions in which the stream varies with that reading.
        seed: Fixes the pairs and the random directions.

    Returns:
        The divergence before and after the move, beside a control and the best to hope for.
    """
    require(model, Transformer, "model")
    require(probe, Probe, "probe")
    require(language, Language, "language")
    choice(move, "move", "shortest", "likeliest")
    ids = np.asarray(same_vocabulary(language, model.vocab_size).encode(tokens))
    if ids.ndim != 2 or len(ids) < 2:
        raise ValueError(
            f"tokens must be two or more texts, [num, time], but has shape {ids.shape}."
        )
    if count(depth, "depth", -model.depth - 1) > model.depth:
        raise ValueError(f"depth is {depth}, and the model's streams run from 0 to {model.depth}.")
    beliefs = np.asarray(language.beliefs(ids), np.float64)[:, -1].reshape(len(ids), -1)
    if probe.weights.shape != (model.width, beliefs.shape[1]):
        raise ValueError(
            f"The probe maps {probe.weights.shape}, but this model's width and this language's "
            f"beliefs are {model.width, beliefs.shape[1]}."
        )
    rng = np.random.default_rng(count(seed, "seed"))
    order = rng.permutation(len(ids))
    other = np.roll(order, 1)[np.argsort(order)]
    every = np.asarray(model.activations(ids), np.float64)[:, depth]
    wanted = beliefs[other] - (every[:, -1] @ probe.weights + probe.bias)
    directions = probe.weights
    if move == "likeliest":
        directions = np.cov(every[:, 1:][ids != PAD].T) @ directions
    # Beliefs sum to 1, so the probe has a direction fewer than it has columns.
    shift = wanted @ np.linalg.pinv(directions.T @ probe.weights, rcond=1e-8) @ directions.T
    rotation = np.linalg.qr(rng.normal(size=(model.width, model.width)))[0]
    log_p = np.asarray(language.next_log_probs(ids))[other, -1]
    is_last = (np.arange(ids.shape[1] + 1) == lengths(ids)[:, None])[..., None]

    def after(shift: np.ndarray) -> np.ndarray:
        added = on_device((is_last * shift[:, None]).astype(model.embedding.dtype))
        edits = {streams(model)[depth]: jax.tree_util.Partial(jnp.add, added)}
        return np.asarray(edited(model, edits).next_log_probs(ids), np.float64)[:, -1]

    plain = after(0 * shift)
    laws = plain, after(shift), after(shift @ rotation), plain[other]
    return Steering(*(float(relative_entropy(log_p, log_q).mean()) for log_q in laws))
