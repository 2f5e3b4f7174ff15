"""Reading a model's activations: what each head attends to, and what each part predicts."""

from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from .._numerics.compiling import compiled
from .._numerics.limits import check_size
from .._numerics.tables import TableLike
from .._text.tokens import PAD, Tokens, as_batch
from ._editing import Edited, unedited
from ._layers import inverse_size, spread
from ._transformer import Transformer, streams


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
    plain, edits = unedited(model)
    ids = plain._checked(as_batch(tokens))
    cache = plain.run(ids, edits)[1]
    return _head_scores([x for site, x in cache.items() if site.endswith("pattern")], ids)


@compiled
def _head_scores(patterns: list[Array], tokens: Tokens) -> HeadScores:
    size = tokens.shape[-1] + 1
    ids = jnp.pad(
        jnp.atleast_2d(tokens), [(0, 0)] * max(tokens.ndim - 1, 1) + [(1, 0)], constant_values=PAD
    )
    ids, weights = (
        ids.reshape(-1, size),
        jnp.stack([x.reshape(-1, *x.shape[-3:]) for x in patterns]),
    )
    real = (ids[:, :, None] != PAD) & (ids[:, None] != PAD)
    copies = real & (ids[:, :, None] == ids[:, None]) & jnp.tri(size, k=-1, dtype=bool)[None]

    def score(places: Array) -> Array:
        total = jnp.sum(jnp.where(places[None, :, None], weights, 0.0), axis=(1, 3, 4))
        return total / jnp.sum(jnp.any(places, axis=2)).astype(total.dtype)

    previous = real & jnp.eye(size, k=-1, dtype=bool)[None]
    return HeadScores(score(previous), score(copies), score(jnp.roll(copies, 1, axis=2)))


def logit_lens(
    model: Transformer | Edited, tokens: TableLike
) -> Float[Array, "*batch depth+1 time+1 vocab"]:
    """What the model would predict if it stopped before its first block, or after each.

    Args:
        model: The model, which may be edited.
        tokens: Ids `[..., time]`.

    Returns:
        Log-probabilities, from the last norm and the unembedding on each residual stream. Those of
        the last depth are the model's own.
    """
    plain, cache = _cache(model, tokens, lambda plain: plain.depth + 1)
    return _lens(plain, [cache[site] for site in streams(plain)])


@compiled
def _lens(model: Transformer, each: list[Array]) -> Array:
    with jax.default_matmul_precision("highest"):
        return model._read_out(jnp.stack(each, axis=-3))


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
    plain, cache = _cache(model, tokens, lambda plain: plain.depth * plain.heads)
    mixed = [cache[f"blocks.{i}.z"] for i in range(plain.depth)]
    return _contributions(plain, mixed, cache[plain.sites[-1]])


@compiled
def _contributions(model: Transformer, mixed: list[Array], last: Array) -> Array:
    outputs = jnp.stack(
        [x.attention.output.reshape(model.heads, -1, model.width) for x in model.blocks]
    )
    scale, reading = jnp.ones_like(last[..., :1]), model.unembedding
    if model.output_gain is not None:
        scale, reading = inverse_size(last), spread(model.output_gain, reading).T * reading
    with jax.default_matmul_precision("highest"):
        logits = jnp.einsum(
            "d...ths,dhsv->...dhtv", jnp.stack(mixed), outputs @ spread(reading, outputs)
        )
    return logits * scale[..., None, None, :, :]


def _cache(
    model: Transformer | Edited, tokens: TableLike, copies: Callable[[Transformer], int]
) -> tuple[Transformer, dict[str, Array]]:
    plain, edits = unedited(model)
    ids = plain._checked(as_batch(tokens))
    shape = *ids.shape[:-1], copies(plain), ids.shape[-1] + 1, plain.vocab_size
    check_size(shape, "The result", "Pass fewer sequences.")
    return plain, plain.run(ids, edits)[1]
