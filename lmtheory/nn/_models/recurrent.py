"""Recurrent models, which differ from the transformer only in how a block looks back."""

import math
from typing import Any, ClassVar, Literal, final

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import DTypeLike
from jaxtyping import Array, Float, PRNGKeyArray

from ..._arguments.limits import choice, count
from ..._arguments.ours import built_in
from ..._storage.saving import ModelFormat, register
from .cells import GRU, LSTM, AbstractCell, Linear, RecurrentBlock
from .model import AbstractModel
from .weights import Draws, check_saved, saved_settings

_TAPS = 4
_HEADS = 4


@built_in
@final
class Recurrent(AbstractModel):
    """An LSTM, a GRU or a gated linear recurrence, and a `Predictor`.

    It is the standard `Transformer` with a recurrence in the place of attention, and no positions.
    So it has the same residual stream, norms, feed-forward layers, start token and rows.

    Args:
        vocab_size: The number of tokens.
        max_length: The most tokens in a sequence. No weight depends on it.
        width: The size of the residual stream, and of an LSTM's or a GRU's state.
        depth: The number of blocks.
        key: A JAX random key for the weights.
        cell: "lstm", "gru", or "linear": the layer of Mamba-2, which is parallel over time.
        hidden: The ReLU units in each block, by default `4 * width`. With 0 there are none.
        key_size: For "linear", the numbers of the state for each coordinate of the stream.
        dtype: The type of the weights, float32 or float64, whatever `jax_enable_x64` says.

    Example:
        ```python
        model = lt.nn.Recurrent(3, 16, width=32, depth=2, key=jax.random.key(0), cell="gru")
        print(model.run([0, 2, 1])[1]["blocks.1.state"].shape)
        # (4, 32)
        ```
    """

    embedding: Float[Array, "vocab+1 width"]
    blocks: tuple[RecurrentBlock, ...]
    output_gain: Float[Array, " width"]
    unembedding: Float[Array, "width vocab"]
    max_length: int = eqx.field(static=True)
    cell: str = eqx.field(static=True)
    position_embedding: ClassVar[None] = None
    positions: ClassVar[str] = "none"
    token_radius: ClassVar[float] = 1.0
    loops: ClassVar[int] = 1

    def __init__(
        self,
        vocab_size: int,
        max_length: int,
        *,
        width: int,
        depth: int,
        key: PRNGKeyArray,
        cell: Literal["lstm", "gru", "linear"] = "lstm",
        hidden: int | None = None,
        key_size: int = 16,
        dtype: DTypeLike = jnp.float32,
    ) -> None:
        size, self.max_length = count(vocab_size, "vocab_size", 1), count(max_length, "max_length")
        width, depth = count(width, "width", 1), count(depth, "depth", 1)
        self.cell = choice(cell, "cell", "lstm", "gru", "linear")
        hidden = count(4 * width if hidden is None else hidden, "hidden")
        key_size = count(key_size, "key_size", 1)
        # In rows of `width` numbers. A linear cell's taps may take up to 4 for each of theirs.
        in_a_cell = 9 * width if cell != "linear" else 3 * width + 10 * key_size + _HEADS + _TAPS
        draw = Draws(key, 2 * size + 1 + depth * (in_a_cell + 2 * hidden), width, dtype)
        reading, writing = 1 / math.sqrt(width), 1 / math.sqrt(2 * depth)

        def block() -> RecurrentBlock:
            own = _cell(cell, draw, width, key_size, reading * writing)
            gains = draw.constant(np.ones(width)), draw.constant(np.ones(width))
            if not hidden:
                return RecurrentBlock(own, None, gains[0], None)
            return RecurrentBlock(own, draw.feed_forward(hidden, reading, writing), *gains)

        self.embedding = draw(size + 1, width, 1.0)
        self.unembedding = draw(width, size, reading / 4)
        self.blocks = tuple(block() for _ in range(depth))
        self.output_gain = draw.constant(np.ones(width))


def _cell(kind: str, draw: Draws, width: int, key_size: int, writing: float) -> AbstractCell:
    reading, output = 1 / math.sqrt(width), draw(width, width, writing)
    if kind == "linear":
        heads, mixed = math.gcd(width, _HEADS), width + 2 * key_size
        # The heads start with memories from a few tokens to some hundreds.
        steps = np.log(np.expm1(np.full(heads, 0.1)))  # The inverse of softplus.
        bias = draw.constant(np.concatenate([np.zeros(width + mixed), steps]))
        taps, log_rates = draw(_TAPS, mixed, 0.5), draw.constant(np.linspace(-3, 1, heads))
        return Linear(draw(width, len(bias), reading), bias, taps, log_rates, output)
    gates = 4 if kind == "lstm" else 3
    # The second gate keeps the old state. It starts open, so that gradients reach far back.
    bias = draw.constant(np.repeat(np.arange(gates) == 1, width))
    now, past = (draw(width, gates * width, reading) for _ in range(2))
    return (LSTM if kind == "lstm" else GRU)(now, bias, past, output)


def _settings(model: Recurrent) -> dict[str, Any]:
    cell = model.blocks[0].cell
    own = {"cell": model.cell} | ({"key_size": cell.key_size} if isinstance(cell, Linear) else {})
    return saved_settings(model, own, _shell)


def _shell(settings: dict[str, Any], num_tensors: int | None = None) -> Recurrent:
    check_saved(settings, settings["depth"], num_tensors)
    return eqx.filter_eval_shape(Recurrent, **settings, key=jax.random.key(0))


register(ModelFormat("recurrent", Recurrent, _settings, _shell))
