"""The decoder-only transformer."""

import math
from typing import Any, Literal, final

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import DTypeLike
from jaxtyping import Array, Float, Int, PRNGKeyArray

from ..._arguments.limits import choice, count, positive, require
from ..._arguments.ours import built_in
from ..._arguments.tables import TableLike
from ..._storage.saving import ModelFormat, register
from .forward import checked_ids, last_stream
from .layers import Attention, Block
from .model import AbstractModel, rows_of
from .sites import Recorder
from .weights import Draws, check_saved, saved_settings

_MOST_LOOPS = 256
"""Each is compiled, and a file need hold no tensor for it."""


@built_in
@final
class Transformer(AbstractModel):
    """A causal transformer, and a `Predictor`.

    It reads a start token and then up to `max_length` tokens. Methods take ids `[..., time]`
    padded on the right, or a ragged list of them. Row t of a result follows the first t tokens.

    Args:
        vocab_size: The number of tokens. The start token is the extra last row of `embedding`.
        max_length: The most tokens in a sequence.
        width: The size d of the residual stream.
        depth: The number of blocks.
        heads: The number of attention heads in each.
        key: A JAX random key for the weights.
        variant: "standard" has RMS pre-norm and scaled attention, and trains well. "paper" is
            Definitions 1 to 3 of Jiao et al. (2026), which have neither.
        positions: "rotary", "learned", "none", or "paper" for Equation 4, which adds 2 k
            `token_radius` to every coordinate at position k = 1, 2, ... and is not trained. The
            default is "paper" for that variant, and otherwise "rotary".
        head_size: The size s of each head, by default `width // heads`.
        hidden: The number r of ReLU units in each block, by default `4 * width`. With 0 the
            model is attention-only.
        token_radius: Equation 4's alpha. The paper variant's embeddings start with this norm.
        dtype: The type of the weights, float32 or float64, whatever `jax_enable_x64` says.
        tied: Whether all the blocks share one set of weights, as in a looped transformer. Each
            pass through them has its own sites.

    Example:
        ```python
        model = lt.nn.Transformer(3, 16, width=32, depth=2, heads=4, key=jax.random.key(0))
        print(model.next_log_probs([0, 2, 1]).shape)
        # (4, 3)
        ```
    """

    # A checkpoint holds the optimiser's state in the order of these fields.
    embedding: Float[Array, "vocab+1 width"]
    position_embedding: Float[Array, "max_length+1 width"] | None
    blocks: tuple[Block, ...]
    """With tied weights there is one, which is applied `depth` times."""
    output_gain: Float[Array, " width"] | None
    unembedding: Float[Array, "width vocab"]
    max_length: int = eqx.field(static=True)
    positions: str = eqx.field(static=True)
    token_radius: float = eqx.field(static=True)
    loops: int = eqx.field(static=True)
    """How many times `blocks` is applied: 1, or with tied weights `depth`."""

    def __init__(
        self,
        vocab_size: int,
        max_length: int,
        *,
        width: int,
        depth: int,
        heads: int,
        key: PRNGKeyArray,
        variant: Literal["standard", "paper"] = "standard",
        positions: Literal["rotary", "learned", "paper", "none"] | None = None,
        head_size: int | None = None,
        hidden: int | None = None,
        token_radius: float = 1.0,
        dtype: DTypeLike = jnp.float32,
        tied: bool = False,
    ) -> None:
        vocab_size = count(vocab_size, "vocab_size", 1)
        self.max_length = count(max_length, "max_length")
        width, depth = count(width, "width", 1), count(depth, "depth", 1)
        heads = count(heads, "heads", 1)
        require(tied, bool, "tied")
        if tied and depth > _MOST_LOOPS:
            raise ValueError(
                f"depth is {depth:,}, and with tied weights the limit is {_MOST_LOOPS}."
            )
        self.loops, distinct = (depth, 1) if tied else (1, depth)
        standard = choice(variant, "variant", "standard", "paper") == "standard"
        default = "rotary" if standard else "paper"
        self.positions = choice(
            positions or default, "positions", "rotary", "learned", "paper", "none"
        )
        self.token_radius = positive(token_radius, "token_radius")
        inner = heads * _head_size(width, heads, head_size, self.positions)
        hidden = count(4 * width if hidden is None else hidden, "hidden")
        learned = self.positions == "learned"
        outside = 2 * vocab_size + 1 + learned * (self.max_length + 1)
        draw = Draws(key, outside + distinct * (4 * inner + 2 * hidden), width, dtype)

        def gain() -> Array | None:
            return draw.constant(np.ones(width)) if standard else None

        # With no norm, Equation 4 makes the stream large, so the layers must start small.
        reading = 1 / math.sqrt(width) / (1 if standard else 2 * self.max_length + 2)
        # 2 * depth layers add to the stream, so their sum starts at one size for any depth.
        writing = 1 / math.sqrt(2 * depth)

        def block() -> Block:
            attention = Attention(
                query=draw(width, inner, reading),
                key=draw(width, inner, reading),
                value=draw(width, inner, reading),
                output=draw(inner, width, writing / math.sqrt(inner)),
                heads=heads,
                scaled=standard,
                rotary=self.positions == "rotary",
            )
            if not hidden:
                return Block(attention, None, gain())
            return Block(attention, draw.feed_forward(hidden, reading, writing), gain(), gain())

        # The order of these draws decides the weights that a key gives, so it must stay.
        self.embedding = draw(vocab_size + 1, width, 1.0)
        if not standard:
            norms = jnp.linalg.norm(self.embedding, axis=1, keepdims=True)
            self.embedding = self.token_radius * self.embedding / norms
        self.unembedding = draw(width, vocab_size, reading / 4)
        self.blocks = tuple(block() for _ in range(distinct))
        self.position_embedding = draw(self.max_length + 1, width, 0.5) if learned else None
        self.output_gain = gain()

    @property
    def heads(self) -> int:
        """The number of attention heads in each block."""
        return self.blocks[0].attention.heads

    def attention_patterns(
        self, tokens: TableLike
    ) -> Float[Array, "*batch depth head time+1 time+1"]:
        """The weight that each row gives to each position. Position 0 is the start token.

        Args:
            tokens: Ids `[..., time]`, padded on the right.

        Returns:
            `[..., depth, head, time + 1, time + 1]`.
        """
        ids = checked_ids(self, tokens)
        size = ids.shape[-1] + 1
        # `rows_of` pads the text to a shared length and trims the rows, but not the columns.
        rows = rows_of(self, _patterns, ids, self.depth * self.heads * size)[..., :size]
        rows = jnp.pad(rows, [(0, 0)] * (rows.ndim - 1) + [(0, size - rows.shape[-1])])
        return jnp.moveaxis(rows, -4, -2)


def settings_of(model: Transformer) -> dict[str, Any]:
    """The arguments that would build a model of this shape."""
    attention = model.blocks[0].attention
    own = {
        "heads": model.heads,
        "variant": "standard" if attention.scaled else "paper",
        "positions": model.positions,
        "head_size": attention.key.shape[1] // model.heads,
        "token_radius": model.token_radius,
    }
    return saved_settings(model, own | ({"tied": True} if model.loops > 1 else {}), shell)


def shell(settings: dict[str, Any], num_tensors: int | None = None) -> Transformer:
    """A model with shapes in place of weights, which a file must have the tensors to fill."""
    require(settings, dict, "settings")
    check_saved(settings, 1 if settings.get("tied") else settings["depth"], num_tensors)
    return eqx.filter_eval_shape(Transformer, **settings, key=jax.random.key(0))


register(ModelFormat("transformer", Transformer, settings_of, shell))


def _patterns(model: Transformer, tokens: Int[Array, " time"]) -> Array:
    last_stream(model, tokens, seen := Recorder())
    return jnp.moveaxis(jnp.stack([x for site, x in seen.cache.items() if "pattern" in site]), 2, 0)


def _head_size(width: int, heads: int, head_size: int | None, positions: str) -> int:
    if head_size is None and width % heads:
        raise ValueError(
            f"{heads} heads do not divide the width {width}. Change one of them, or in "
            "Python pass head_size."
        )
    size = count(width // heads if head_size is None else head_size, "head_size", 1)
    if positions == "rotary" and size % 2:
        raise ValueError(
            f"Rotary positions need an even head size, not {size}. Change the width or the "
            "heads, or use learned positions."
        )
    return size
