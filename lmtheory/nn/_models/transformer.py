"""The decoder-only transformer."""

import math
from collections.abc import Callable
from typing import Any, Literal, final

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax import random
from jax.typing import DTypeLike
from jaxtyping import Array, Float, Int, PRNGKeyArray

from ..._arguments.limits import (
    MAX_ELEMENTS,
    check_size,
    choice,
    count,
    positive,
    require_float64,
)
from ..._arguments.ours import built_in
from ..._arguments.tables import TableLike, is_traced, on_device
from ..._execution.compiling import compiled
from ..._execution.options import Execution
from ..._numerics.arrays import namespace
from ..._numerics.draws import as_key
from ..._storage.saving import ModelFormat, register
from ..._text.batch import Batch, bucket
from ..._text.tokens import (
    Tokens,
    lengths,
    pad_to,
    repeat_last_row,
    screen,
)
from . import sampling as _sampling
from . import sites as _sites
from .forward import AbstractDecoder, checked_ids, each_text, last_stream, read_out
from .layers import Attention, Block, FeedForward
from .sites import Edits, Recorder

_TENSORS_IN_A_BLOCK = 4

Rows = Callable[["Transformer", Int[Array, " time"]], Array]


@built_in
@final
class Transformer(AbstractDecoder):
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

    Example:
        ```python
        model = lt.nn.Transformer(3, 16, width=32, depth=2, heads=4, key=jax.random.key(0))
        print(model.next_log_probs([0, 2, 1]).shape)
        # (4, 3)
        ```
    """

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
    ) -> None:
        vocab_size, self.max_length = (
            count(vocab_size, "vocab_size", 1),
            count(max_length, "max_length"),
        )
        width, depth, heads = (
            count(width, "width", 1),
            count(depth, "depth", 1),
            count(heads, "heads", 1),
        )
        standard = choice(variant, "variant", "standard", "paper") == "standard"
        default = "rotary" if standard else "paper"
        self.positions = choice(
            positions or default, "positions", "rotary", "learned", "paper", "none"
        )
        self.token_radius = positive(token_radius, "token_radius")
        inner = heads * _head_size(width, heads, head_size, self.positions)
        hidden = count(4 * width if hidden is None else hidden, "hidden")
        learned = self.positions == "learned"
        rows = (
            2 * vocab_size + 1 + learned * (self.max_length + 1) + depth * (4 * inner + 2 * hidden)
        )
        check_size((rows, width), "The weights", "Choose a smaller model.")
        dtype = _weight_dtype(dtype)
        # One draw is one program. Known noise is then cut up on the host, which compiles nothing.
        noise: Any = random.normal(as_key(key), (rows, width), jnp.float32)
        xp = namespace(noise)
        noise, used = xp.asarray(noise), 0

        def draw(rows: int, columns: int, deviation: float) -> Array:
            nonlocal used
            first, used = used, used + rows * columns // width
            return on_device((deviation * noise[first:used]).reshape(rows, columns).astype(dtype))

        def gain() -> Array | None:
            return on_device(xp.ones(width, dtype)) if standard else None

        # With no norm, Equation 4 makes the stream large, so the layers must start small.
        reading = 1 / math.sqrt(width) / (1 if standard else 2 * self.max_length + 2)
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
            feed_forward = FeedForward(
                draw(width, hidden, reading),
                on_device(xp.zeros(hidden, dtype)),
                draw(hidden, width, writing / math.sqrt(hidden)),
                on_device(xp.zeros(width, dtype)),
            )
            return Block(attention, feed_forward, gain(), gain())

        self.embedding = draw(vocab_size + 1, width, 1.0)
        if not standard:
            norms = jnp.linalg.norm(self.embedding, axis=1, keepdims=True)
            self.embedding = self.token_radius * self.embedding / norms
        self.unembedding = draw(width, vocab_size, reading / 4)
        self.blocks = tuple(block() for _ in range(depth))
        self.position_embedding = draw(self.max_length + 1, width, 0.5) if learned else None
        self.output_gain = gain()

    @property
    def sites(self) -> tuple[str, ...]:
        """The names of the activations that `run` can read and edit, in the order of the pass."""
        return _sites.sites(self.blocks)

    def run(
        self, tokens: TableLike, edits: Edits | None = None
    ) -> tuple[Float[Array, "*batch time+1 vocab"], dict[str, Array]]:
        """Run the model once, keep every activation, and change any of them on the way.

        It works under `jit`, `vmap` and `grad`. With edits and no `jit`, it runs an operation at a
        time, so an edit may print or keep what it sees.

        Args:
            tokens: Ids `[..., time]`, padded on the right.
            edits: From some of the `sites` to a function of the activation there, which returns
                one of the same shape. It sees the whole batch. If that is padded, it is also called
                on the batch cut to each shorter length, so that row -1 is every text's own last.

        Returns:
            What `next_log_probs` gives, and a dict of each site's activation after its edit.
            `q`, `k`, `v` and `z` are `[..., time + 1, head, size]`, `scores` and `pattern` are
            `[..., head, time + 1, time + 1]`, and the others are `[..., time + 1, width]` or
            `[..., time + 1, hidden]`. The last real row repeats over padding.

        Example:
            ```python
            model = lt.nn.Transformer(3, 16, width=32, depth=2, heads=4, key=jax.random.key(0))
            _, cache = model.run([0, 2, 1], {"blocks.0.v": lambda v: 0 * v})
            print(cache["blocks.0.z"].shape, abs(cache["blocks.0.z"]).max())
            # (4, 4, 8) 0.0
            ```
        """
        ids, edits = checked_ids(self, tokens), _sites.checked(edits, self.sites)
        rows = ids.shape[-1] + 1
        shape = *ids.shape[:-1], cache_size(self, rows)
        check_size(shape, "The cache", "Pass fewer sequences.")
        edits = _sites.by_length(edits, lengths(ids) + 1, rows)
        log_probs, cache = (_run if edits else _run_compiled)(self, on_device(ids), edits)
        return log_probs, {site: cache[site] for site in self.sites}

    def next_log_probs(self, tokens: TableLike) -> Float[Array, "*batch time+1 vocab"]:
        """The log-law of the token after each prefix.

        Args:
            tokens: Ids `[..., time]`, padded on the right.

        Returns:
            Row t follows the first t tokens.
        """
        return self._rows(_log_probs, checked_ids(self, tokens), self.vocab_size)

    def activations(self, tokens: TableLike) -> Float[Array, "*batch depth+1 time+1 width"]:
        """The residual stream before the first block and after each, in rows like `beliefs`.

        Args:
            tokens: Ids `[..., time]`, padded on the right.

        Returns:
            `[..., depth + 1, time + 1, width]`.
        """
        rows = self._rows(_activations, checked_ids(self, tokens), (self.depth + 1) * self.width)
        return jnp.moveaxis(rows, -3, -2)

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
        rows = self._rows(_patterns, ids, self.depth * self.heads * size)[..., :size]
        rows = jnp.pad(rows, [(0, 0)] * (rows.ndim - 1) + [(0, size - rows.shape[-1])])
        return jnp.moveaxis(rows, -4, -2)

    def sample(
        self,
        key: PRNGKeyArray,
        num: int,
        length: int,
        *,
        prompt: TableLike = (),
        temperature: float = 1.0,
        eos: int | None = None,
    ) -> Int[Array, "num length"]:
        """`num` continuations of `length` tokens each, drawn with a key-value cache.

        Args:
            key: A JAX random key.
            num: The number of continuations.
            length: The number of new tokens. The last may be token `max_length + 1`.
            prompt: One sequence for all, or `[num, time]` with one for each. It is not returned.
            temperature: What the logits are divided by; 0 takes the most likely token.
            eos: A token after which there is only padding.

        Returns:
            The new tokens.
        """
        return _sampling.sample(self, key, num, length, checked_ids(self, prompt), temperature, eos)

    def _rows(self, kernel: Rows, ids: Tokens, row_size: int) -> Array:
        """A kernel's results `[*batch, time + 1, ...]`."""
        time = ids.shape[-1]
        check_size((*ids.shape[:-1], time + 1, row_size), "The result", "Pass fewer sequences.")
        # Few lengths, to share programs, but none that passes the table of learned positions.
        read = min(time if is_traced(ids) else bucket(time), self.max_length)
        batch = Batch(pad_to(ids[..., :read], read), exact_length=True)
        batch.length = min(time, read)
        rows = batch.per_position(_over_batch(self, kernel, batch.tokens[:, :read]))
        if time > read:  # Only padding lies beyond.
            rows = np.take(np.asarray(rows), np.arange(time + 1), ids.ndim - 1, mode="clip")
        return on_device(rows)


def settings_of(model: Transformer) -> dict[str, Any]:
    """The arguments that would build a model of this shape."""
    if model.embedding.ndim != 2:
        raise ValueError("These are several stacked models. Save them one at a time.")
    attention = model.blocks[0].attention
    settings = {
        "vocab_size": model.vocab_size,
        "max_length": model.max_length,
        "width": model.width,
        "depth": model.depth,
        "heads": model.heads,
        "variant": "standard" if attention.scaled else "paper",
        "positions": model.positions,
        "head_size": attention.key.shape[1] // model.heads,
        "hidden": model.hidden,
        "token_radius": model.token_radius,
        "dtype": model.embedding.dtype.name,
    }
    if jax.tree.structure(shell(settings)) != jax.tree.structure(model):
        raise TypeError("This model's layers were replaced by others, and files hold no code.")
    return settings


def shell(settings: dict[str, Any], num_tensors: int | None = None) -> Transformer:
    """A model with shapes in place of weights, which a file must have the tensors to fill."""
    depth = count(settings["depth"], "depth", 1)
    if num_tensors is not None and depth * _TENSORS_IN_A_BLOCK > num_tensors:
        raise ValueError(f"It has too few tensors for {depth} blocks.")
    if count(settings["max_length"], "max_length") > MAX_ELEMENTS:
        raise ValueError(f"max_length is above the limit in a file, {MAX_ELEMENTS:,}.")
    if choice(settings["dtype"], "dtype", "float32", "float64") == "float64":
        require_float64("This model")
    return eqx.filter_eval_shape(Transformer, **settings, key=jax.random.key(0))


register(ModelFormat("transformer", Transformer, settings_of, shell))


def _log_probs(model: Transformer, tokens: Int[Array, " time"]) -> Array:
    return read_out(model, last_stream(model, tokens))


def _activations(model: Transformer, tokens: Int[Array, " time"]) -> Array:
    last_stream(model, tokens, seen := Recorder())
    return jnp.stack([seen.cache[site] for site in streams(model)], axis=1)


def _patterns(model: Transformer, tokens: Int[Array, " time"]) -> Array:
    last_stream(model, tokens, seen := Recorder())
    return jnp.moveaxis(jnp.stack([x for site, x in seen.cache.items() if "pattern" in site]), 2, 0)


def cache_size(model: Transformer, rows: int) -> int:
    """About how many numbers the sites hold for one text."""
    return rows * model.depth * (9 * model.width + model.hidden + 2 * model.heads * rows)


def texts_at_once(model: Transformer, time: int, run: Execution) -> int:
    """How many texts' activations, and the work on them, fit the memory budget."""
    return max(1, run.room // (2 * cache_size(model, time + 1) + 4 * (time + 1) * model.vocab_size))


def streams(model: Any) -> list[str]:
    """The sites of the residual stream before the first block and after each."""
    return [site for site in model.sites if site.endswith(("embed", "resid_post"))]


def _run(model: Transformer, tokens: Array, edits: Edits) -> tuple[Array, dict[str, Array]]:
    batch, time = tokens.shape[:-1], tokens.shape[-1]
    clean, spoilt = screen(tokens.reshape(math.prod(batch), time), model.vocab_size)
    with jax.default_matmul_precision("highest"):
        last = last_stream(model, clean.reshape(tokens.shape), seen := Recorder(edits))
        return _tidied((read_out(model, last), seen.cache), clean, spoilt, batch)


_run_compiled = compiled(_run)


@compiled
def _tidied(results: tuple, clean: Array, spoilt: Array, batch: tuple[int, ...]) -> Any:
    """The last real row over the padding, and NaN after an invalid token."""

    def tidy(x: Array, axis: int) -> Array:
        flat = jnp.moveaxis(x.reshape(len(clean), *x.shape[len(batch) :]), axis, 1)
        bad = jnp.expand_dims(spoilt, range(2, flat.ndim))
        flat = jnp.where(bad, jnp.nan, repeat_last_row(flat, clean))
        return jnp.moveaxis(flat, 1, axis).reshape(x.shape)

    return tidy(results[0], -2), {k: tidy(x, _sites.axes(k)[1]) for k, x in results[1].items()}


@compiled
def _over_batch(model: Transformer, kernel: Rows, tokens: Int[Array, "batch time"]) -> Array:
    clean, spoilt = screen(tokens, model.vocab_size)
    results = each_text(model, lambda text: kernel(model, text), clean, tokens.shape[1] + 1)
    spoilt = spoilt.reshape(spoilt.shape + (1,) * (results.ndim - 2))
    return jnp.where(spoilt, jnp.nan, repeat_last_row(results, clean))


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


def _weight_dtype(dtype: Any) -> np.dtype:
    wanted = np.dtype(dtype)
    choice(wanted.name, "dtype", "float32", "float64")
    if jax.dtypes.canonicalize_dtype(wanted) != wanted:
        raise ValueError('float64 weights need jax.config.update("jax_enable_x64", True).')
    return wanted
