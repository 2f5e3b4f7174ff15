"""Reading a model's activations: what each head attends to, and what each part predicts."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax.numpy as jnp
from jaxtyping import Array, Float

from ..._arguments.limits import check_size
from ..._arguments.tables import TableLike, namespace, on_device
from ..._text.tokens import PAD, Tokens
from .._models.forward import applied, checked_ids, read_out
from .._models.layers import inverse_size, spread
from .._models.model import AbstractModel, streams
from .._models.transformer import Transformer
from .editing import Edited, from_pass, require_heads, unedited


class HeadScores(NamedTuple):
    """The share of each head's attention that goes to a kind of place, from 0 to 1.

    It is a mean over the positions that have such a place, and NaN if none has.
    """

    previous: Float[Array, "depth head"]
    """To the token just before the present one."""
    duplicate: Float[Array, "depth head"]
    """To earlier copies of the present token."""
    induction: Float[Array, "depth head"]
    """To the tokens that followed those copies."""


def head_scores(model: Transformer | Edited, tokens: TableLike) -> HeadScores:
    """Find the previous-token, duplicate-token and induction heads of a model.

    Args:
        model: The model, which may be edited.
        tokens: Ids `[..., time]`. With few distinct tokens, even uniform attention scores about
            1 / V for duplicates and induction, so compare with an untrained model.

    Returns:
        Three scores for each head.

    Example:
        ```python
        model = lt.nn.Transformer(3, 16, width=32, depth=2, heads=4, key=jax.random.key(0))
        print(lt.nn.head_scores(model, [0, 2, 1, 0, 2, 1]).induction.shape)
        # (2, 4)
        ```
    """
    require_heads(unedited(model)[0])
    found = from_pass(model, tokens, _attention_to_places)
    xp = namespace(found)
    totals, places = (xp.sum(xp.asarray(x).reshape(-1, *x.shape[-3:]), axis=0) for x in found)
    return HeadScores(*map(on_device, totals / xp.where(places > 0, places, xp.nan)))


def _attention_to_places(
    model: Transformer, tokens: Array, log_probs: Array, cache: dict[str, Array]
) -> tuple[Float[Array, "*batch kind depth head"], Float[Array, "*batch kind 1 1"]]:
    """For each text, the attention to each kind of place, and how many positions have one."""
    ids = jnp.pad(tokens, [(0, 0)] * (tokens.ndim - 1) + [(1, 0)], constant_values=PAD)
    reading, read, size = ids[..., :, None], ids[..., None, :], ids.shape[-1]
    real = (reading != PAD) & (read != PAD)
    copies = real & (reading == read) & spread(jnp.tri(size, k=-1, dtype=bool), real)
    previous = real & spread(jnp.eye(size, k=-1, dtype=bool), real)
    # No copy is in the last column, so the roll brings nothing round.
    places = jnp.stack([previous, copies, jnp.roll(copies, 1, axis=-1)], axis=-3)
    totals = [
        jnp.einsum("...kts,...hts->...kh", places.astype(pattern.dtype), pattern)
        for site, pattern in cache.items()
        if site.endswith("pattern")
    ]
    positions = places.any(axis=-1).sum(axis=-1, dtype=log_probs.dtype)
    return jnp.stack(totals, axis=-2), positions[..., None, None]


def logit_lens(
    model: AbstractModel | Edited, tokens: TableLike
) -> Float[Array, "*batch depth+1 time+1 vocab"]:
    """What the model would predict if it stopped before its first block, or after each.

    Args:
        model: The model, which may be edited.
        tokens: Ids `[..., time]`.

    Returns:
        Log-probabilities, from the last norm and the unembedding on each residual stream. Those of
        the last depth are the model's own.
    """
    return from_pass(model, _checked(model, tokens, lambda plain: plain.depth + 1), _lens)


def _lens(model: AbstractModel, tokens: Array, log_probs: Array, cache: dict[str, Array]) -> Array:
    return read_out(model, jnp.stack([cache[site] for site in streams(model)], axis=-3))


def head_contributions(
    model: Transformer | Edited, tokens: TableLike
) -> Float[Array, "*batch depth head time+1 vocab"]:
    """What each head adds to the logits directly, and not by way of a later layer.

    Args:
        model: The model, which may be edited.
        tokens: Ids `[..., time]`.

    Returns:
        Each head's output, scaled as the last norm scales the whole stream, and unembedded. With
        the same for the embedding and the feed-forward layers, they add up to the logits.
    """
    require_heads(unedited(model)[0])
    ids = _checked(model, tokens, lambda plain: plain.depth * plain.heads)
    return from_pass(model, ids, _contributions)


def _contributions(
    model: Transformer, tokens: Array, log_probs: Array, cache: dict[str, Array]
) -> Array:
    mixed, last = [cache[f"blocks.{i}.z"] for i in range(model.depth)], cache[model.sites[-1]]
    outputs = jnp.stack(
        [x.attention.output.reshape(model.heads, -1, model.width) for x in applied(model)]
    )
    scale, reading = jnp.ones_like(last[..., :1]), model.unembedding
    if model.output_gain is not None:
        scale, reading = inverse_size(last), spread(model.output_gain, reading).T * reading
    logits = jnp.einsum(
        "d...ths,dhsv->...dhtv", jnp.stack(mixed), outputs @ spread(reading, outputs)
    )
    return logits * scale[..., None, None, :, :]


def _checked(
    model: AbstractModel | Edited, tokens: TableLike, copies: Callable[[Any], int]
) -> Tokens:
    plain = unedited(model)[0]
    ids = checked_ids(plain, tokens)
    shape = *ids.shape[:-1], copies(plain), ids.shape[-1] + 1, plain.vocab_size
    check_size(shape, "The result", "Pass fewer sequences.")
    return ids
