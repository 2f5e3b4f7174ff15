"""The kernel of a family whose delimiter resets it, which hands the inner kernel each example."""

from dataclasses import dataclass
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int

from .._numerics.arrays import in_blocks
from .._numerics.sums import RunningSum, add_up
from .._text.tokens import PAD, lengths
from .base import Kernel, State, Texts


class DelimitedState(NamedTuple):
    fresh: State
    """The inner state since the last delimiter."""
    unreset: State | None
    """The inner state since the start, if `carry` needs it."""
    position: Int[Array, " task"]
    """With `every`, the number of tokens since the last delimiter."""


@dataclass(frozen=True)
class Segments(Kernel):
    inner: Kernel
    delimiter: int
    every: int | None
    """The length of an example, if it is fixed and nothing is carried past the delimiter."""

    def sums(self, tokens: Texts) -> RunningSum:
        if self.every is None:
            return super().sums(tokens)
        segments, misplaced = self._cut(tokens)
        scores = self.inner.sums(segments.reshape(-1, segments.shape[-1]))

        def by_text(each: Float[Array, "segment task"]) -> Float[Array, "batch task"]:
            return jnp.sum(each.reshape(*segments.shape[:2], -1), axis=1)

        total = add_up(by_text, scores.total, tokens.shape[1]).add(by_text(scores.error))
        return total.only_if(~misplaced[:, None])

    def read(self, tokens: Texts, start: State = None) -> tuple[RunningSum, State]:
        if self.every is None or start is not None:
            return super().read(tokens, start)
        segments, _ = self._cut(jnp.pad(tokens, ((0, 0), (0, 1)), constant_values=PAD))
        last, position = jnp.divmod(lengths(tokens), self.every + 1)
        _, fresh = self.inner.read(jax.vmap(lambda rows, i: rows[i])(segments, last))
        position = jnp.broadcast_to(position[:, None], (len(tokens), self.tasks.num_tasks))
        return self.sums(tokens), DelimitedState(fresh, None, position)

    def lane(self, time: int, predicting: bool) -> int:
        lane = self.inner.lane(time, True)
        if predicting or self.every is None:
            return 2 * lane
        return lane + (time // (self.every + 1) + 1) * self.inner.lane(time, False)

    def _cut(
        self, tokens: Texts
    ) -> tuple[Int[Array, "batch segment every"], Bool[Array, " batch"]]:
        """The tokens between the delimiters, and whether any delimiter is out of place."""
        every, size = min(self.every or 0, tokens.shape[1]), self.inner.tasks.vocab_size
        cut = in_blocks(tokens.T, every + 1, PAD).transpose(2, 0, 1)
        segments, ends = cut[..., :-1], cut[..., -1]
        missing = jnp.any((ends != self.delimiter) & (ends != PAD), axis=1)
        return jnp.minimum(segments, size - 1), missing | jnp.any(segments >= size, axis=(1, 2))
