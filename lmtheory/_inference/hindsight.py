"""The compiled operations that look back on the hidden states, given a whole text."""

from typing import Any, NamedTuple

import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int

from .._execution.tile import Tile
from .._kernels.base import Kernel
from .._numerics.sums import RunningSum
from .._numerics.ties import first_maximum
from .._text.tokens import PAD
from .posterior import summarize
from .reader import Reader, count_beliefs, operation, ruled_out


class Decoding(NamedTuple):
    """The task and the hidden states that are together the most likely, given a text."""

    task: Int[Array, " *batch"]
    """-1 for an impossible text."""
    states: Int[Array, "*batch time"]
    """The state of each token, as in row t + 1 of `beliefs`. Padding and delimiters have -1."""
    log_prob: Float[Array, " *batch"]
    """log q(task, states, text). Subtract `language.log_prob(text)` for their posterior."""


def _doubted(result: tuple[Array, Array]) -> Array:
    rows, possible = result
    return jnp.isnan(rows[:, 0, 0, 0]) & possible[:, 0]


@operation(_doubted, count_beliefs)
def smoothed(
    reader: Reader, tokens: Int[Array, "batch time"]
) -> tuple[Float[Array, "batch time+1 task hidden"], Bool[Array, "batch time+1"]]:
    def work(kernel: Kernel, tile: Tile) -> tuple[Any, None]:
        sums, laws = kernel.smoothed(tile.rows)
        return (RunningSum(sums.total[:, None], sums.error[:, None]), laws), None

    clean, spoilt = reader.screen(tokens)
    (sums, laws), _ = reader.per_task(work, reader.tile(clean), axis=2, back=True)
    posterior = summarize(ruled_out(sums.add(reader.log_weights[None, None]), spoilt[:, -1:]))
    return posterior.probs[..., None] * laws, jnp.broadcast_to(posterior.possible, spoilt.shape)


@operation(lambda result: jnp.isnan(result.log_prob), count_beliefs)
def decoded(reader: Reader, tokens: Int[Array, "batch time"]) -> Decoding:
    clean, spoilt = reader.screen(tokens)
    (sums, states), _ = reader.per_task(
        lambda kernel, tile: (kernel.decoded(tile.rows), None), reader.tile(clean), 1, back=True
    )
    log_joint = ruled_out(sums.add(reader.log_weights[None]), spoilt[:, -1])
    task, rows = first_maximum(*log_joint.split()), jnp.arange(len(tokens))
    log_prob = jnp.max(log_joint.value, axis=1)
    none = jnp.isneginf(log_prob)
    states = jnp.where(none[:, None], PAD, states[rows, task])
    return Decoding(jnp.where(none, -1, task), states, log_prob)
