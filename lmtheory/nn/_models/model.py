"""What every model of text offers: predictions, activations, edits and samples."""

import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int, PRNGKeyArray

from ..._arguments.limits import check_size, kind_of
from ..._arguments.tables import TableLike, is_traced, on_device
from ..._execution.compiling import compiled
from ..._execution.options import Execution
from ..._text.batch import Batch, bucket
from ..._text.tokens import Tokens, lengths, pad_to, repeat_last_row, screen
from . import sampling as _sampling
from . import sites as _sites
from .forward import (
    AbstractDecoder,
    applied,
    checked_ids,
    each_text,
    last_stream,
    mixing_size,
    read_out,
)
from .sites import Edits, Recorder

Rows = Callable[[Any, Int[Array, " time"]], Array]


class AbstractModel(AbstractDecoder):
    """A `Transformer` or a `Recurrent`."""

    @property
    def sites(self) -> tuple[str, ...]:
        """The names of the activations that `run` can read and edit, in the order of the pass."""
        return _sites.sites(applied(self))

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
                Under `jit` that means a trace for every possible length. An edit that only fits the
                padded shape, such as `lambda _: cache[site]`, is applied as it stands.

        Returns:
            What `next_log_probs` gives, and a dict of each site's activation after its edit.
            `q`, `k`, `v` and `z` are `[..., time + 1, head, size]`, `scores` and `pattern` are
            `[..., head, time + 1, time + 1]`, and the others are `[..., time + 1, size]`. The
            last real row repeats over padding.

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
        # A dict comes back from JAX with its keys sorted, and not in the order of the pass.
        return log_probs, {site: cache[site] for site in self.sites}

    def next_log_probs(self, tokens: TableLike) -> Float[Array, "*batch time+1 vocab"]:
        """The log-law of the token after each prefix.

        Args:
            tokens: Ids `[..., time]`, padded on the right.

        Returns:
            Row t follows the first t tokens.
        """
        return rows_of(self, _log_probs, checked_ids(self, tokens), self.vocab_size)

    def activations(self, tokens: TableLike) -> Float[Array, "*batch depth+1 time+1 width"]:
        """The residual stream before the first block and after each, in rows like `beliefs`.

        Args:
            tokens: Ids `[..., time]`, padded on the right.

        Returns:
            `[..., depth + 1, time + 1, width]`.
        """
        rows = rows_of(self, _activations, checked_ids(self, tokens), (self.depth + 1) * self.width)
        return jnp.moveaxis(rows, -3, -2)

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
        """`num` continuations of `length` tokens each, without reading any token twice.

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


def require_model(model: Any) -> None:
    if not isinstance(model, AbstractModel):
        found = "a model of points" if hasattr(model, "max_points") else kind_of(model)
        raise TypeError(f"model must be a Transformer or a Recurrent of text, not {found}.")


def rows_of(model: AbstractModel, kernel: Rows, ids: Tokens, row_size: int) -> Array:
    """A kernel's results `[*batch, time + 1, ...]`."""
    time = ids.shape[-1]
    check_size((*ids.shape[:-1], time + 1, row_size), "The result", "Pass fewer sequences.")
    # Few lengths, to share programs, but none that passes the table of learned positions.
    read = min(time if is_traced(ids) else bucket(time), model.max_length)
    batch = Batch(pad_to(ids[..., :read], read), exact_length=True)
    batch.length = min(time, read)
    rows = batch.per_position(_over_batch(model, kernel, batch.tokens[:, :read]))
    if time > read:  # Only padding lies beyond.
        rows = np.take(np.asarray(rows), np.arange(time + 1), ids.ndim - 1, mode="clip")
    return on_device(rows)


def _log_probs(model: AbstractModel, tokens: Int[Array, " time"]) -> Array:
    return read_out(model, last_stream(model, tokens))


def _activations(model: AbstractModel, tokens: Int[Array, " time"]) -> Array:
    last_stream(model, tokens, seen := Recorder())
    return jnp.stack([seen.cache[site] for site in streams(model)], axis=1)


def cache_size(model: AbstractModel, rows: int) -> int:
    """About how many numbers the sites hold for one text."""
    return rows * model.depth * (9 * model.width + model.hidden + 2 * mixing_size(model, rows))


def texts_at_once(model: AbstractModel, time: int, run: Execution) -> int:
    """How many texts' activations, and the work on them, fit the memory budget."""
    return max(1, run.room // (2 * cache_size(model, time + 1) + 4 * (time + 1) * model.vocab_size))


def streams(model: Any) -> list[str]:
    """The sites of the residual stream before the first block and after each."""
    return [site for site in model.sites if site.endswith(("embed", "resid_post"))]


def _run(model: AbstractModel, tokens: Array, edits: Edits) -> tuple[Array, dict[str, Array]]:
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
def _over_batch(model: AbstractModel, kernel: Rows, tokens: Int[Array, "batch time"]) -> Array:
    clean, spoilt = screen(tokens, model.vocab_size)
    results = each_text(model, lambda text: kernel(model, text), clean, tokens.shape[1] + 1)
    spoilt = spoilt.reshape(spoilt.shape + (1,) * (results.ndim - 2))
    return jnp.where(spoilt, jnp.nan, repeat_last_row(results, clean))
