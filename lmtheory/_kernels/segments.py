"""The kernel of a family whose delimiter resets it, which leaves the examples to the inner one."""

from dataclasses import dataclass
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Bool, Float, Int

from .._numerics.arrays import in_blocks
from .._numerics.logspace import float_dtype
from .._numerics.sums import RunningSum, add_up
from .._text.tokens import PAD, lengths, repeat_last_row
from .base import Decoded, Kernel, Predictions, Restarts, Smoothed, State, Texts


class DelimitedState(NamedTuple):
    fresh: State
    """The inner state since the last delimiter."""
    unreset: State | None
    """The inner state since the start, if `carry` needs it."""
    position: Int[Array, " task"]
    """With `every`, the number of tokens since the last delimiter."""


@dataclass(frozen=True)
class Carried(Kernel):
    """Where some history outlives the delimiter, two inner states go a token at a time."""

    inner: Kernel

    def lane(self, time: int, predicting: bool) -> int:
        return 2 * self.inner.lane(time, True)


@dataclass(frozen=True)
class Segments(Kernel):
    inner: Kernel
    delimiter: int
    every: int | None
    log_rate: Float[Array, " 2"] | None

    def sums(self, tokens: Texts) -> RunningSum:
        if self.every is None:
            inner, terms = self._translate(tokens)
            return self.inner.restarting().sums(inner).plus(_total(terms))
        segments, misplaced = self._cut(tokens)
        return _by_text(self.inner.sums(lax.collapse(segments, 0, 2)), misplaced, tokens)

    def read(self, tokens: Texts, start: State = None) -> tuple[RunningSum, State]:
        if self.every is None or start is not None:
            shape = len(tokens), self.tasks.num_tasks
            position = jnp.zeros(shape, jnp.int32) if start is None else start.position
            inner, terms = self._translate(tokens, position[:, :1])
            sums, fresh = self.inner.restarting().read(inner, start and start.fresh)
            if self.every is not None:
                position = (position + lengths(tokens)[:, None]) % (self.every + 1)
            return sums.plus(_total(terms)), DelimitedState(fresh, None, position)
        segments, _ = self._cut(jnp.pad(tokens, ((0, 0), (0, 1)), constant_values=PAD))
        last, position = jnp.divmod(lengths(tokens), self.every + 1)
        _, fresh = self.inner.read(jax.vmap(lambda rows, i: rows[i])(segments, last))
        position = jnp.broadcast_to(position[:, None], (len(tokens), self.tasks.num_tasks))
        return self.sums(tokens), DelimitedState(fresh, None, position)

    def predict(self, log_prior: Float[Array, " task"], tokens: Texts) -> Predictions:
        inner, terms = self._translate(tokens)
        log_masses, possible = self.inner.restarting().predict(log_prior, inner)
        # The restart has weight 1 under every task, so its mass is what the others are a share of.
        log_probs = log_masses[..., :-1] - jnp.where(possible[..., None], log_masses[..., -1:], 0.0)
        extra = self.tasks.vocab_size - log_probs.shape[-1]
        log_probs = jnp.pad(log_probs, ((0, 0), (0, 0), (0, extra)), constant_values=-jnp.inf)
        is_delimiter = jnp.arange(self.tasks.vocab_size)[None, None] == self.delimiter
        if self.log_rate is not None:
            log_stay, log_stop = self.log_rate.astype(log_probs.dtype)
            log_probs = jnp.where(is_delimiter, log_stop, log_stay + log_probs)
        else:
            read = jnp.minimum(_places(tokens, 1), lengths(tokens)[:, None])
            due = self._due(read)[..., None]
            log_probs = jnp.where(due, jnp.where(is_delimiter, 0.0, -jnp.inf), log_probs)
        return log_probs, possible & (_so_far(terms).total[..., 0] > -jnp.inf)

    def trajectory(self, log_prior: Float[Array, " task"], tokens: Texts) -> RunningSum:
        inner, terms = self._translate(tokens)
        return self.inner.restarting().trajectory(log_prior, inner).plus(_so_far(terms))

    def beliefs(self, log_prior: Float[Array, " task"], tokens: Texts) -> tuple[RunningSum, Array]:
        inner, terms = self._translate(tokens)
        log_joint, beliefs = self.inner.restarting().beliefs(log_prior, inner)
        return log_joint.plus(_so_far(terms)), beliefs

    def smoothed(self, tokens: Texts, restarts: Restarts = None) -> Smoothed:
        sums, laws = self._look_back(self.inner.smoothed, tokens, restarts)
        if self.every is not None:  # Each example's start law is the row after a delimiter.
            laws = repeat_last_row(laws.reshape(len(tokens), -1, *laws.shape[2:]), tokens)
        return sums, laws

    def decoded(self, tokens: Texts, restarts: Restarts = None) -> Decoded:
        sums, states = self._look_back(self.inner.decoded, tokens, restarts)
        if self.every is not None:
            states = jnp.pad(states, ((0, 0), (0, 0), (0, 1)), constant_values=PAD)
            states = states.reshape(len(tokens), -1, *states.shape[1:]).swapaxes(1, 2)
            states = lax.collapse(states, 2, 4)[..., : tokens.shape[1]]
        return sums, states

    def past(self, time: int) -> int:
        length = min(self.every or time, time)
        return (time // (length + 1) + 2) * self.inner.past(length)

    def _look_back(
        self, method: Any, tokens: Texts, restarts: Restarts
    ) -> tuple[RunningSum, Array]:
        if restarts is not None:
            raise TypeError("lmtheory cannot look back over a Delimited inside a Delimited(rate=).")
        if self.every is None:
            found = tokens == self.delimiter
            sums, results = method(jnp.where(found, 0, tokens), found)
            return sums.plus(_total(self._translate(tokens)[1])), results
        segments, misplaced = self._cut(jnp.pad(tokens, ((0, 0), (0, 1)), constant_values=PAD))
        sums, results = method(lax.collapse(segments, 0, 2))
        return _by_text(sums, misplaced, tokens), results

    def effort(self, predicting: bool) -> int:
        return self.inner.effort(predicting)

    def lane(self, time: int, predicting: bool) -> int:
        lane = self.inner.lane(time, True)
        if predicting or self.every is None:
            return 2 * lane
        return lane + (time // (self.every + 1) + 1) * self.inner.lane(time, False)

    def _due(self, position: Int[Array, "batch _"]) -> Bool[Array, "batch _"]:
        return position % ((self.every or 0) + 1) == self.every

    def _translate(self, tokens: Texts, start: Any = 0) -> tuple[Texts, Float[Array, "batch time"]]:
        """The tokens for the restarting kernel, and what the layout adds to the log of each."""
        size, real, found = self.inner.tasks.vocab_size, tokens != PAD, tokens == self.delimiter
        if self.log_rate is not None:
            log_stay, log_stop = self.log_rate.astype(float_dtype())
            return tokens, jnp.where(real, jnp.where(found, log_stop, log_stay), 0.0)
        due = self._due(start + _places(tokens, 0)) & real
        terms = jnp.where(jnp.where(due, found, tokens < size), 0.0, -jnp.inf)
        return jnp.where(due, size, tokens), terms.astype(float_dtype())

    def _cut(
        self, tokens: Texts
    ) -> tuple[Int[Array, "batch segment every"], Bool[Array, " batch"]]:
        """The tokens between the delimiters, and whether any delimiter is out of place."""
        every, size = min(self.every or 0, tokens.shape[1]), self.inner.tasks.vocab_size
        cut = in_blocks(tokens.T, every + 1, PAD).transpose(2, 0, 1)
        segments, ends = cut[..., :-1], cut[..., -1]
        missing = jnp.any((ends != self.delimiter) & (ends != PAD), axis=1)
        return jnp.minimum(segments, size - 1), missing | jnp.any(segments >= size, axis=(1, 2))


@dataclass(frozen=True)
class Kinds(Kernel):
    """Several delimiters are read as the first, and the choice among them is a common factor."""

    inner: Segments
    log_kinds: Float[Array, " kind"]

    def sums(self, tokens: Texts) -> RunningSum:
        merged, terms = self._merge(tokens)
        return self.inner.sums(merged).plus(_total(terms))

    def read(self, tokens: Texts, start: State = None) -> tuple[RunningSum, State]:
        merged, terms = self._merge(tokens)
        sums, state = self.inner.read(merged, start)
        return sums.plus(_total(terms)), state

    def predict(self, log_prior: Float[Array, " task"], tokens: Texts) -> Predictions:
        merged, terms = self._merge(tokens)
        log_probs, possible = self.inner.predict(log_prior, merged)
        each = log_probs[..., -1:] + self.log_kinds.astype(log_probs.dtype)[None, None]
        possible &= _so_far(terms).total[..., 0] > -jnp.inf
        return jnp.concatenate([log_probs[..., :-1], each], axis=2), possible

    def trajectory(self, log_prior: Float[Array, " task"], tokens: Texts) -> RunningSum:
        merged, terms = self._merge(tokens)
        return self.inner.trajectory(log_prior, merged).plus(_so_far(terms))

    def beliefs(self, log_prior: Float[Array, " task"], tokens: Texts) -> tuple[RunningSum, Array]:
        merged, terms = self._merge(tokens)
        log_joint, beliefs = self.inner.beliefs(log_prior, merged)
        return log_joint.plus(_so_far(terms)), beliefs

    def smoothed(self, tokens: Texts, restarts: Restarts = None) -> Smoothed:
        merged, terms = self._merge(tokens)
        sums, laws = self.inner.smoothed(merged, restarts)
        return sums.plus(_total(terms)), laws

    def decoded(self, tokens: Texts, restarts: Restarts = None) -> Decoded:
        merged, terms = self._merge(tokens)
        sums, states = self.inner.decoded(merged, restarts)
        return sums.plus(_total(terms)), states

    def effort(self, predicting: bool) -> int:
        return self.inner.effort(predicting)

    def lane(self, time: int, predicting: bool) -> int:
        return self.inner.lane(time, predicting)

    def _merge(self, tokens: Texts) -> tuple[Texts, Float[Array, "batch time"]]:
        first = self.inner.delimiter
        terms = jnp.where(tokens >= first, self.log_kinds[jnp.maximum(tokens - first, 0)], 0.0)
        return jnp.minimum(tokens, first), terms.astype(float_dtype())


def _by_text(scores: RunningSum, misplaced: Bool[Array, " batch"], tokens: Texts) -> RunningSum:
    """From the scores of the examples, `[batch * example, task]`."""

    def by_text(each: Float[Array, "segment task"]) -> Float[Array, "batch task"]:
        return jnp.sum(each.reshape(len(tokens), -1, each.shape[1]), axis=1)

    total = add_up(by_text, scores.total, tokens.shape[1]).add(by_text(scores.error))
    return total.only_if(~misplaced[:, None])


def _places(tokens: Texts, more: int) -> Int[Array, "1 _"]:
    return jnp.arange(tokens.shape[1] + more, dtype=jnp.int32)[None]


def _total(terms: Float[Array, "batch time"]) -> RunningSum:
    return add_up(lambda x: jnp.sum(x, axis=1, keepdims=True), terms, terms.shape[1])


def _so_far(terms: Float[Array, "batch time"]) -> RunningSum:
    """The sum before each token and after the last, `[batch, time + 1, 1]`."""
    padded = jnp.pad(terms, ((0, 0), (1, 0)))[..., None]
    return add_up(lambda x: jnp.cumsum(x, axis=1), padded, terms.shape[1])
