"""A new model's first weights, and the settings by which a file knows its shape."""

import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import random
from jaxtyping import Array, Float, PRNGKeyArray

from ..._arguments.limits import MAX_ELEMENTS, check_size, choice, count, require_float64
from ..._arguments.tables import on_device
from ..._numerics.arrays import namespace
from ..._numerics.draws import as_key
from .forward import AbstractDecoder
from .layers import FeedForward

_TENSORS_IN_A_BLOCK = 4


class Draws:
    """Normal matrices, cut in turn from `rows * width` numbers.

    One draw is one program. Known noise is then cut up on the host, which compiles nothing.
    """

    def __init__(self, key: PRNGKeyArray, rows: int, width: int, dtype: Any) -> None:
        check_size((rows, width), "The weights", "Choose a smaller model.")
        self._width, self._dtype, self._used = width, _weight_dtype(dtype), 0
        # Always in float32, so that a key gives one model in both precisions.
        noise = random.normal(as_key(key), (rows, width), jnp.float32)
        self._noise = namespace(noise).asarray(noise).reshape(-1)

    def __call__(self, rows: int, columns: int, deviation: float) -> Float[Array, "rows columns"]:
        first, self._used = self._used, self._used + rows * columns
        part = deviation * self._noise[first : self._used]
        return on_device(part.reshape(rows, columns).astype(self._dtype))

    def constant(self, values: np.ndarray) -> Array:
        return on_device(namespace(self._noise).asarray(values, self._dtype))

    def feed_forward(self, hidden: int, reading: float, writing: float) -> FeedForward:
        return FeedForward(
            self(self._width, hidden, reading),
            self.constant(np.zeros(hidden)),
            self(hidden, self._width, writing / math.sqrt(hidden)),
            self.constant(np.zeros(self._width)),
        )


def saved_settings(
    model: AbstractDecoder, own: dict[str, Any], shell: Callable[[dict[str, Any]], Any]
) -> dict[str, Any]:
    """Every model's sizes and this one's `own`, from which `shell` must rebuild its shape."""
    if model.embedding.ndim != 2:
        raise ValueError("These are several stacked models. Save them one at a time.")
    settings = {
        "vocab_size": model.vocab_size,
        "max_length": model.max_length,
        "width": model.width,
        "depth": model.depth,
        "hidden": model.hidden,
        "dtype": model.embedding.dtype.name,
    } | own
    if jax.tree.structure(shell(settings)) != jax.tree.structure(model):
        raise TypeError("This model's layers were replaced by others, and files hold no code.")
    return settings


def check_saved(settings: dict[str, Any], blocks: Any, num_tensors: int | None) -> None:
    """Refuse sizes that cost a file nothing to state, before a model of that shape is made."""
    blocks = count(blocks, "depth", 1)
    if num_tensors is not None and blocks * _TENSORS_IN_A_BLOCK > num_tensors:
        raise ValueError(f"It has too few tensors for {blocks} blocks.")
    if count(settings["max_length"], "max_length") > MAX_ELEMENTS:
        raise ValueError(f"max_length is above the limit in a file, {MAX_ELEMENTS:,}.")
    if choice(settings["dtype"], "dtype", "float32", "float64") == "float64":
        require_float64("This model")


def _weight_dtype(dtype: Any) -> np.dtype:
    wanted = np.dtype(dtype)
    choice(wanted.name, "dtype", "float32", "float64")
    if jax.dtypes.canonicalize_dtype(wanted) != wanted:
        raise ValueError('float64 weights need jax.config.update("jax_enable_x64", True).')
    return wanted
