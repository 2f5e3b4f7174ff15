"""A model's weights, and the one pass that scoring, editing, sampling and training share."""

from collections.abc import Callable
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float, Int

from ..._arguments.limits import WORKING_ELEMENTS
from ..._arguments.module import Module
from ..._arguments.tables import TableLike, is_traced
from ..._text.tokens import PAD, Tokens, as_batch, as_tokens, lengths
from .cells import recur
from .layers import (
    Block,
    Hook,
    Matmul,
    attend,
    empty_cache,
    feed,
    normalize,
    project,
    spread,
    unhooked,
)


class AbstractDecoder(Module):
    """The weights and sizes of a model, which are all that the pass reads."""

    embedding: eqx.AbstractVar[Float[Array, "vocab+1 width"]]
    position_embedding: eqx.AbstractVar[Float[Array, "max_length+1 width"] | None]
    blocks: eqx.AbstractVar[tuple[Any, ...]]
    output_gain: eqx.AbstractVar[Float[Array, " width"] | None]
    unembedding: eqx.AbstractVar[Float[Array, "width vocab"]]
    max_length: eqx.AbstractVar[int]
    positions: eqx.AbstractVar[str]
    token_radius: eqx.AbstractVar[float]
    loops: eqx.AbstractVar[int]

    @property
    def vocab_size(self) -> int:
        return self.unembedding.shape[-1]

    @property
    def width(self) -> int:
        return self.unembedding.shape[-2]

    @property
    def depth(self) -> int:
        return len(self.blocks) * self.loops

    @property
    def hidden(self) -> int:
        layer = self.blocks[0].feed_forward
        return 0 if layer is None else layer.first_bias.shape[-1]


def applied(model: AbstractDecoder) -> tuple[Any, ...]:
    """The blocks in the order of the pass, in which a tied one comes again and again."""
    return model.blocks * model.loops


def mixing_size(model: AbstractDecoder, rows: int) -> int:
    """The numbers for each row with which a block looks back: attention scores, or a state."""
    block = model.blocks[0]
    return block.attention.heads * rows if isinstance(block, Block) else block.cell.state_size


def empty_caches(model: AbstractDecoder, batch: int, positions: int) -> list[Any]:
    """What each block keeps of the tokens so far, with room for so many."""
    return [
        empty_cache(x.attention, batch, positions)
        if isinstance(x, Block)
        else x.cell.start((batch,))
        for x in applied(model)
    ]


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
    caches: list[Any] | None = None,
    start: Int[Array, ""] | int = 0,
    projected: Array | None = None,
) -> tuple[Float[Array, "*batch time width"], list[Any]]:
    """The residual stream after the last block, and what each block keeps for later tokens."""
    x, kept = hook("embed", placed(model, embedded, start)), []
    for i, block in enumerate(applied(model)):

        def here(name: str, activation: Array, i: int = i) -> Array:
            return hook(f"blocks.{i}.{name}", activation)

        cache = caches[i] if caches else None
        if isinstance(block, Block):
            x, cache = attend(block, x, here, matmul, cache, start, projected)
        else:
            # `recur` takes its loop-free route only if it is handed `unhooked` itself.
            x, cache = recur(block, x, unhooked if hook is unhooked else here, matmul, cache)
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
    unplaced = model.positions in ("rotary", "none") and isinstance(model.blocks[0], Block)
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
    widest = max(model.hidden, mixing_size(model, rows), model.width)
    with jax.default_matmul_precision("highest"):
        return lax.map(function, texts, batch_size=max(1, WORKING_ELEMENTS // (rows * widest)))
