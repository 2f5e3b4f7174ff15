"""A transformer's weights, and the one pass that scoring, editing, sampling and training share."""

from collections.abc import Callable

import equinox as eqx
import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float, Int

from ..._arguments.limits import WORKING_ELEMENTS
from ..._arguments.module import Module
from ..._arguments.tables import TableLike, is_traced
from ..._text.tokens import PAD, Tokens, as_batch, as_tokens, lengths
from .layers import Block, Cache, Hook, Matmul, attend, feed, normalize, project, spread, unhooked


class AbstractDecoder(Module):
    """The weights and sizes of a `Transformer`, which are all that the pass reads."""

    embedding: Float[Array, "vocab+1 width"]
    position_embedding: Float[Array, "max_length+1 width"] | None
    blocks: tuple[Block, ...]
    output_gain: Float[Array, " width"] | None
    unembedding: Float[Array, "width vocab"]
    max_length: int = eqx.field(static=True)
    positions: str = eqx.field(static=True)
    token_radius: float = eqx.field(static=True)

    @property
    def vocab_size(self) -> int:
        return self.unembedding.shape[-1]

    @property
    def width(self) -> int:
        return self.unembedding.shape[-2]

    @property
    def depth(self) -> int:
        return len(self.blocks)

    @property
    def heads(self) -> int:
        return self.blocks[0].attention.heads

    @property
    def hidden(self) -> int:
        layer = self.blocks[0].feed_forward
        return 0 if layer is None else layer.first_bias.shape[-1]


def checked_ids(model: AbstractDecoder, tokens: TableLike) -> Tokens:
    if model.embedding.ndim != 2:
        raise ValueError("These are several stacked models. Call them under eqx.filter_vmap.")
    ids = as_tokens(as_batch(tokens), model.vocab_size)
    longest = ids.shape[-1] if is_traced(ids) else int(lengths(ids).max(initial=0))
    if longest > model.max_length:
        raise ValueError(
            f"A sequence has {longest} tokens, and this model's max_length is "
            f"{model.max_length}. Shorten it, or build a model with a larger max_length."
        )
    return ids


def placed(
    model: AbstractDecoder, x: Float[Array, "*batch time width"], start: Int[Array, ""] | int = 0
) -> Float[Array, "*batch time width"]:
    """Embeddings with their positions added. Rotary ones come later, inside the attention."""
    places = start + jnp.arange(x.shape[-2], dtype=jnp.int32)
    if model.position_embedding is not None:
        return x + spread(model.position_embedding[places], x)
    if model.positions == "paper":
        return x + spread(2 * model.token_radius * (places[:, None] + 1).astype(x.dtype), x)
    return x


def forward(
    model: AbstractDecoder,
    embedded: Float[Array, "*batch time width"],
    hook: Hook = unhooked,
    matmul: Matmul = jnp.matmul,
    caches: list[Cache] | None = None,
    start: Int[Array, ""] | int = 0,
    projected: Array | None = None,
) -> tuple[Float[Array, "*batch time width"], list[Cache]]:
    """The residual stream after the last block, and each block's keys and values."""
    x, kept = hook("embed", placed(model, embedded, start)), []
    for i, block in enumerate(model.blocks):

        def here(name: str, activation: Array, i: int = i) -> Array:
            return hook(f"blocks.{i}.{name}", activation)

        x, cache = attend(block, x, here, matmul, caches[i] if caches else None, start, projected)
        x, projected = feed(block, x, here, matmul), None
        kept.append(cache)
    return x, kept


def last_stream(
    model: AbstractDecoder,
    tokens: Int[Array, "*batch time"],
    hook: Hook = unhooked,
    matmul: Matmul = jnp.matmul,
) -> Float[Array, "*batch time+1 width"]:
    """That stream for the start token, and then some tokens."""
    # -1 reads the start token's row. So does the padding, which no real row sees.
    widths = [(0, 0)] * (tokens.ndim - 1) + [(1, 0)]
    ids, projected = jnp.pad(tokens, widths, constant_values=PAD), None
    # The first block can project each token once, however often it occurs. It would then miss
    # an edit to the stream, so no hooked pass does this.
    unplaced = model.positions in ("rotary", "none")
    if hook is unhooked and unplaced and len(model.embedding) < ids.size:
        projected = project(model.blocks[0], model.embedding, matmul)[ids]
    return forward(model, model.embedding[ids], hook, matmul, projected=projected)[0]


def logits(model: AbstractDecoder, x: Float[Array, "*batch width"]) -> Float[Array, "*batch vocab"]:
    return normalize(x, model.output_gain) @ model.unembedding


def read_out(
    model: AbstractDecoder, x: Float[Array, "*batch width"]
) -> Float[Array, "*batch vocab"]:
    return jax.nn.log_softmax(logits(model, x))


def each_text(
    model: AbstractDecoder, function: Callable[[Array], Array], texts: Array, rows: int
) -> Array:
    """A pass over each text, a few at a time, since a memoriser has a unit for every history."""
    widest = max(model.hidden, model.heads * rows, model.width)
    with jax.default_matmul_precision("highest"):
        return lax.map(function, texts, batch_size=max(1, WORKING_ELEMENTS // (rows * widest)))
