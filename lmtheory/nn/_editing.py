"""Interventions: standing edits, patching between two runs, and steering by a probe."""

from collections.abc import Callable
from typing import Any, Literal, NamedTuple, final

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Float

from .._evaluation.predictor import predictions, relative_entropy
from .._inference.language import Language
from .._numerics.compiling import compiled
from .._numerics.limits import choice, count, require
from .._numerics.module import Module
from .._numerics.tables import TableLike, is_traced, on_device
from .._text.tokens import PAD, as_batch, lengths
from .._text.vocabulary import Text
from . import _sites
from ._data import same_vocabulary
from ._probe import Probe
from ._sites import Edits, Recorder
from ._transformer import Transformer, streams

_AT_ONCE = 2**17
"""About how many numbers of the residual stream a sweep holds, so that they stay in the cache."""


@final
class Edited(Module):
    """A model that makes the same edits in every pass. See `edited`."""

    model: Any
    edits: dict[str, Callable[[Array], Any]]

    def __getattr__(self, name: str) -> Any:
        if name in ("vocab_size", "max_length", "dimension", "max_points", "sites"):
            return getattr(self.model, name)
        raise AttributeError(f"An edited model has no {name}. Its .model is the unedited one.")

    def run(self, *inputs: Any, **options: Any) -> tuple[Any, dict[str, Array]]:
        """The model's `run`, with these edits.

        Returns:
            The output, and each site's activation.
        """
        return self.model.run(*inputs, edits=self.edits, **options)

    def next_log_probs(self, tokens: TableLike) -> Float[Array, "*batch time+1 vocab"]:
        """The log-law of the token after each prefix.

        Args:
            tokens: Ids `[..., time]`, padded on the right.

        Returns:
            Row t follows the first t tokens.
        """
        return _output(self, self.model._checked(tokens))

    def predict(self, x: Any, y: Any, mask: Any = None) -> Any:
        """For a regression model, its estimate of each y.

        Args:
            x: `[..., points, dimension]`.
            y: `[..., points]`.
            mask: False at the padding.

        Returns:
            The guesses, as `.mean`.
        """
        x, y, mask = self.model._checked(x, y, mask)
        return _output(self, x, y, mask=mask)


@compiled
def _output(model: Edited, *inputs: Any, **options: Any) -> Any:
    return model.run(*inputs, **options)[0]


def edited(model: Any, edits: Edits) -> Edited:
    """A model with some activations changed in every pass, to hand to any evaluation or check.

    Args:
        model: A transformer of `lt.nn` or `lt.regression`. If it is edited already, the new edits
            follow the old.
        edits: As in `Transformer.run`. They are compiled, so they must be pure JAX functions, and
            should index from the right, as evaluations choose their own batch shapes.

    Returns:
        A predictor.

    Example:
        ```python
        model = lt.nn.Transformer(3, 16, width=32, depth=2, heads=4, key=jax.random.key(0))
        ablated = lt.nn.edited(model, {"blocks.0.z": lambda z: z.at[..., 1, :].set(0)})
        print(lt.kl(model, ablated, [0, 2, 1]).mean() > 0)
        # True
        ```
    """
    if not hasattr(model, "sites"):
        raise TypeError(f"model must be a Transformer, not a {type(model).__name__}.")
    new = _sites.checked(edits, model.sites)
    if not isinstance(model, Edited):
        return Edited(model, new)
    both = {k: lambda x, k=k: new[k](model.edits[k](x)) for k in new if k in model.edits}
    return Edited(model.model, model.edits | new | both)


def unedited(model: Transformer | Edited) -> tuple[Transformer, Edits]:
    plain, edits = (model.model, model.edits) if isinstance(model, Edited) else (model, {})
    require(plain, Transformer, "model")
    return plain, edits


def patch(
    model: Transformer,
    clean: TableLike,
    corrupted: TableLike,
    site: str,
    metric: Callable[[Array], Any] | Language | None = None,
    *,
    by: Literal["head", "position"] | None = None,
    language: Language | None = None,
) -> Float[Array, "depth place"]:
    """Find where a model keeps what tells two inputs apart, by activation patching.

    The model reads `corrupted`, with one head or position of one block taken from its run on
    `clean`. Every such choice is tried, in one compiled sweep.

    Args:
        model: The model.
        clean: Ids `[..., time]`.
        corrupted: Ids of the same shape, and with the same padding.
        site: A site's name within a block, such as "z" or "resid_pre".
        metric: A JAX function from the log-probabilities `[..., time + 1, vocab]` to a number.
            By default it is the mean KL divergence, over all real rows, from the exact reader's
            prediction for `clean`, or without a language from the model's own. Lower is then
            better restored.
        by: What is patched at a time: by default a head, at a site that has heads.
        language: The language of that exact reader. It may also be given as the metric.

    Returns:
        The metric for each block, and each head or each of the `time + 1` positions.

    Example:
        ```python
        model = lt.nn.Transformer(3, 16, width=32, depth=2, heads=4, key=jax.random.key(0))
        print(lt.nn.patch(model, [0, 2, 1], [1, 2, 1], "z", language=lt.zoo.mess3()).shape)
        # (2, 4)
        ```
    """
    require(model, Transformer, "model")
    if isinstance(metric, Language):
        metric, language = None, metric
    if metric is not None and (language is not None or not callable(metric)):
        raise TypeError("Give a metric that is a function of the log-probabilities, or a language.")
    _sites.require_site(site, [x.rpartition(".")[2] for x in model.sites if ".0." in x])
    head, position = _sites.axes(site)
    by_head = head is not None if by is None else choice(by, "by", "head", "position") == "head"
    if by_head and head is None:
        raise ValueError(f"{site} has no heads. Patch it by position, or patch z by head.")
    encode: Any = (
        as_batch if language is None else same_vocabulary(language, model.vocab_size).encode
    )
    first, second = (model._checked(encode(x)) for x in (clean, corrupted))
    if first.shape != second.shape:
        raise ValueError(f"clean has shape {first.shape} and corrupted {second.shape}: unequal.")
    if not is_traced((first, second)) and (lengths(first) != lengths(second)).any():
        raise ValueError("A clean text and its corrupted one have unequal lengths.")
    log_p = None if language is None else predictions(language, first, None, throw=True)
    return _sweep(model, first, second, site, head if by_head else position, metric, log_p)


@compiled
def _sweep(
    model: Transformer,
    clean: Any,
    corrupted: Any,
    name: str,
    axis: Any,
    metric: Any,
    log_p: Any,
) -> Array:
    rows = jnp.arange(clean.shape[-1] + 1, dtype=jnp.int32)
    rows, ends = lax.broadcast_to_rank(rows, clean.ndim), lengths(clean)[..., None]

    def measure(last: Array) -> Array:
        log_q = model._read_out(last)
        if metric is not None:
            return jnp.asarray(
                metric(jnp.take_along_axis(log_q, jnp.minimum(rows, ends)[..., None], -2))
            )
        counted = (rows <= ends) & jnp.any(log_p > -jnp.inf, axis=-1)
        return relative_entropy(log_p.astype(log_q.dtype), log_q).mean(where=counted)

    def block(site: str) -> Array:
        # Whatever cannot depend on the patch is read from the corrupted run, so it is not redone.
        earlier = set(model.sites[: model.sites.index(site)])
        size = source.cache[site].shape[axis]

        def one(index: Array) -> Array:
            def hook(here: str, x: Array) -> Array:
                if here != site:
                    return base.cache[here] if here in earlier else x
                chosen = (jnp.arange(size, dtype=jnp.int32) == index).reshape(
                    -1, *[1] * (-axis - 1)
                )
                return jnp.where(
                    lax.broadcast_to_rank(chosen, x.ndim), source.cache[site], base.cache[site]
                )

            return measure(model._last(corrupted, hook))

        at_once = max(1, _AT_ONCE // max(base.cache["embed"].size, 1))
        places = jnp.arange(size, dtype=jnp.int32)
        return lax.map(
            one,
            places,
            batch_size=None
            if at_once == 1
            else max(n for n in range(1, at_once + 1) if size % n == 0),
        )

    with jax.default_matmul_precision("highest"):
        own = model._read_out(model._last(clean, source := Recorder()))
        model._last(corrupted, base := Recorder())
        log_p = own if log_p is None else log_p
        return jnp.stack([block(f"blocks.{i}.{name}") for i in range(model.depth)])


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
