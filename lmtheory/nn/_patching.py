"""Activation patching: one run with each of its parts taken in turn from another."""

from collections.abc import Callable
from typing import Any, Literal

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float

from .._evaluation.predictor import predictions, relative_entropy
from .._inference.language import Language
from .._numerics.compiling import compiled
from .._numerics.limits import choice, require
from .._numerics.tables import TableLike, is_traced
from .._text.tokens import as_batch, lengths
from . import _sites
from ._data import same_vocabulary
from ._sites import Recorder
from ._transformer import Transformer

_AT_ONCE = 2**17
"""About how many numbers of the residual stream a sweep holds, so that they stay in the cache."""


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
