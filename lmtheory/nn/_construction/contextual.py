"""One attention head that gives every context its own id: Lemma 40 of Jiao et al. (2026)."""

import itertools
from collections.abc import Iterator
from typing import final

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int

from ..._arguments.limits import check_power, count, require_float64
from ..._arguments.module import Module
from ..._arguments.tables import TableLike, as_known_table, check_shape
from ..._text.batch import Batch
from ..._text.tokens import as_tokens, repeat_last_row, screen
from .._models.boltzmann import attended, boltzmann_head
from .._models.layers import Attention, Block, attend
from .separation import as_points, greatest_norm, least_gap, positioned, unit

MAX_SEQUENCES = 2**17

Scales = tuple[np.ndarray, float, np.ndarray]


@final
class ContextualMapping(Module):
    """Z + attention(Z) for positioned tokens Z, with one head and rank-one weights.

    Column k becomes z_k + output * (the softmax mean of x_1, ..., x_k), where x = direction . z
    and the scores are temperature * x_k * x_l. That is the Boltzmann operator, up to a factor.
    Sequences have no start token here. It needs float64.

    Args:
        embeddings: The tokens, `[token, width]`.
        length: The number of positions. There may be up to 2^17 sequences of this length.
        scales: `(direction, temperature, output)`. By default, `tries` random ones are drawn and
            that with the largest `least_gap / radius` is kept. For the paper's own, see
            `paper_mapping`.
        tries: The length of that search.
        seed: Its seed.

    Attributes:
        radius: The largest norm of an id, over all sequences: Definition 39's r.
        least_gap: The least distance between the ids of two different prefixes: its gamma, with
            the clause on prefixes that the printed definition lacks. 0 if two ids are equal.
    """

    inputs: Float[Array, "position token width"]
    attention: Attention
    radius: float = eqx.field(static=True)
    least_gap: float = eqx.field(static=True)

    def __init__(
        self,
        embeddings: TableLike,
        length: int,
        *,
        scales: tuple[TableLike, float, TableLike] | None = None,
        tries: int = 200,
        seed: int = 0,
    ) -> None:
        require_float64("ContextualMapping")
        tokens, length = as_points(embeddings, "embeddings"), count(length, "length", 1)
        check_power(len(tokens), length, "sequences", "Lower the length.", MAX_SEQUENCES)
        inputs, levels = positioned(tokens, length), all_sequences(len(tokens), length)

        def quality(scales: Scales) -> float:
            ids = _context_ids(inputs, levels, scales)
            return least_gap(ids) / greatest_norm(ids)

        if scales is None:
            candidates = _candidates(inputs, np.random.default_rng(count(seed, "seed")))
            chosen = max(itertools.islice(candidates, count(tries, "tries", 1)), key=quality)
        else:
            chosen = _checked(scales, tokens.shape[1])
        self.inputs, self.attention = jnp.asarray(inputs), boltzmann_head(*chosen)
        ids = np.asarray(_columns(self.inputs, self.attention, levels[-1]))
        strides = len(tokens) ** np.arange(length)[::-1]  # One sequence for each prefix.
        ids = np.concatenate([ids[::stride, k] for k, stride in enumerate(strides)])
        self.radius, self.least_gap = greatest_norm(ids), least_gap(ids)

    def __call__(self, tokens: TableLike) -> Float[Array, "*batch time width"]:
        """The id of each non-empty prefix. Padding repeats the last.

        Args:
            tokens: Ids `[..., time]`, padded on the right.

        Returns:
            A vector for each prefix.
        """
        length, size, _ = self.inputs.shape
        ids = as_tokens(tokens, size)
        if not 0 < ids.shape[-1] <= length:
            raise ValueError(f"tokens must have 1 to {length} positions, not {ids.shape[-1]}.")
        batch = Batch(ids, exact_length=True)
        return batch.per_sequence(_columns(self.inputs, self.attention, batch.tokens))


def all_sequences(size: int, length: int) -> list[Int[np.ndarray, "sequence time"]]:
    """Those of 1, 2, ..., `length` tokens, each in lexicographic order."""
    return [np.indices((size,) * k, np.int32).reshape(k, -1).T for k in range(1, length + 1)]


@jax.jit
def _columns(
    inputs: Float[Array, "position token width"], head: Attention, tokens: Int[Array, "batch time"]
) -> Float[Array, "batch time width"]:
    clean, spoilt = screen(tokens, inputs.shape[1])
    z = inputs[jnp.arange(tokens.shape[1], dtype=jnp.int32)[None], clean]
    rows = jnp.pad(
        attend(Block(head, None), z)[0], ((0, 0), (1, 0), (0, 0)), constant_values=jnp.nan
    )
    return jnp.where(spoilt[..., None], jnp.nan, repeat_last_row(rows, clean))[:, 1:]


def _context_ids(inputs: np.ndarray, levels: list[np.ndarray], scales: Scales) -> np.ndarray:
    direction, temperature, output = scales
    x = inputs @ direction
    return np.concatenate(
        [
            inputs[k, level[:, -1]]
            + attended(x[np.arange(k + 1), level], temperature)[:, None] * output
            for k, level in enumerate(levels)
        ]
    )


def _candidates(inputs: np.ndarray, rng: np.random.Generator) -> Iterator[Scales]:
    """Directions nearly orthogonal to the positions, with scores and updates of moderate size."""
    length, _, width = inputs.shape
    while True:
        vector = rng.normal(size=width)
        if width > 1:
            vector = unit(vector - vector.mean()) + rng.uniform(0, 1) / (length * width)
        direction = unit(vector)
        x = inputs @ direction
        temperature = rng.choice([-1, 1]) * 10 ** rng.uniform(0, 1.3) / np.ptp(x) / np.abs(x).max()
        size = 10 ** rng.uniform(-1, 1) * greatest_norm(inputs[-1]) / np.ptp(x)
        yield direction, temperature, size * unit(rng.normal(size=width))


def _checked(scales: tuple[TableLike, float, TableLike], width: int) -> Scales:
    names = "direction", "temperature", "output"
    if not isinstance(scales, tuple | list) or len(scales) != len(names):
        raise ValueError("scales must be (direction, temperature, output).")
    direction, temperature, output = map(as_known_table, scales, names)
    check_shape(direction, "direction", width=width)
    check_shape(temperature, "temperature")
    check_shape(output, "output", width=width)
    if not np.isfinite([*direction, temperature, *output]).all():
        raise ValueError("scales must be finite.")
    return direction, float(temperature), output
