"""Parity with its steps shown, summed over all subsets without a list of them.

Step j XORs the token before it with the bit at the subset's next position. So its likelihood, over
all the examples, depends on that position alone, and the positions rise. The sum over subsets is
then a sum over a chain. Only the first step, which XORs two bits, needs a table of pairs.
"""

import math
from dataclasses import dataclass
from typing import Any, NamedTuple, final

import equinox as eqx
import jax
import jax.numpy as jnp
from jax import lax, random
from jaxtyping import Array, ArrayLike, Bool, Float, Int, PRNGKeyArray

from .._arguments.limits import check_size, count
from .._arguments.module import replaced
from .._arguments.parameters import COINS, lawful
from .._arguments.tables import SavedLogs, log_coin, log_table, probability
from .._interface.structure import TextStructure
from .._numerics.arrays import in_blocks, select
from .._numerics.draws import categorical
from .._numerics.logspace import (
    finite_max,
    float_dtype,
    log_normalize,
    logaddexp,
    logsumexp,
    unless_unsafe,
)
from .._text.tokens import PAD
from ..extend import Execution, Request, Solution, Solver, Steps, saved_as
from .built_in import AbstractBuiltInTasks

DELIMITER = 2


class _Past(NamedTuple):
    """What the finished examples say. It changes only at a delimiter."""

    pair_misses: Int[Array, "first second"]
    """How often the first step was not the XOR of these two bits."""
    misses: Int[Array, "later position"]
    """How often each later step did not XOR this bit."""
    log_ahead: Float[Array, "step position"]
    """The weight of all the later steps, if this step reads this position."""
    examples: Int[Array, ""]


class _Chain(NamedTuple):
    past: _Past
    example: Int[Array, " length"]
    place: Int[Array, ""]
    log_reach: Float[Array, "2 position"]
    """The weight of the steps so far, if the next reads this position and gives this XOR."""


@saved_as("subset-chain", settings=["bits", "size"], logs=["log_noise"])
@final
class SubsetChainTasks(AbstractBuiltInTasks):
    """One task, whose documents each draw a uniform subset and keep it for all their examples.

    Args:
        bits: The fair bits in a query.
        size: The positions in a subset.
        noise: The probability that a running XOR is flipped.
    """

    sums_out = "subset"

    log_noise: Float[Array, " 2"] = eqx.field(metadata=COINS)
    bits: int = eqx.field(static=True)
    size: int = eqx.field(static=True)

    def __init__(self, bits: int, size: int, noise: ArrayLike) -> None:
        self.size = count(size, "size", 2)
        self.bits = count(bits, "bits", self.size)
        check_size((self.bits,) * 2, "The table of pairs of bits", "Use fewer bits.", 2**22)
        self.log_noise = log_coin(probability(noise, "noise"))

    @classmethod
    def from_saved(cls, bits: int, size: int, noise: SavedLogs) -> "SubsetChainTasks":
        return replaced(cls(bits, size, 0.0), log_noise=log_table(noise, "noise", side=2))

    @property
    def num_tasks(self) -> int:
        return 1

    @property
    def vocab_size(self) -> int:
        return 3

    @property
    def every(self) -> int:
        return self.bits + self.size - 1

    def text_structure(self) -> TextStructure:
        lengths = self.bits, self.size - 2, 1
        return TextStructure(delimiter=DELIMITER, every=self.every, reserved=True, lengths=lengths)

    def initial_state(self) -> _Chain:
        pairs, later = (jnp.zeros((x, self.bits), jnp.int32) for x in (self.bits, self.size - 2))
        past = self._past(pairs, later, jnp.int32(0))[0]
        log_reach = jnp.zeros((2, self.bits), float_dtype())
        return _Chain(past, jnp.zeros(self.every, jnp.int32), jnp.int32(0), log_reach)

    def next_log_probs(self, state: _Chain) -> Float[Array, "1 3"]:
        log_ahead = state.past.log_ahead[jnp.clip(state.place - self.bits, 0, self.size - 2)]
        log_xors = log_normalize(logsumexp(state.log_reach + log_ahead[None]))
        log_keep, log_flip = self._log_noise
        log_bits = logaddexp(log_xors + log_keep, log_xors[::-1] + log_flip)
        # After an impossible text no subset is left, and the law must still be one.
        fair = (state.place < self.bits) | jnp.isneginf(log_xors).all()
        log_probs = jnp.append(jnp.where(fair, -math.log(2), log_bits), -jnp.inf)
        return jnp.where(state.place == self.every, jnp.log(jnp.eye(3)[DELIMITER]), log_probs)[None]

    def advance(self, state: _Chain, token: Int[Array, ""]) -> _Chain:
        place, bit = state.place, jnp.minimum(token, 1).astype(jnp.int32)
        example = jnp.where(jnp.arange(self.every, dtype=jnp.int32) == place, bit, state.example)
        query, ends = example[: self.bits], place == self.every
        # The texts of a batch are mostly at one place, so each costly part is seldom run.
        log_reach = _only_if(place == self.bits - 1, state.log_reach, self._first, state, query)
        log_reach = _only_if(
            (self.bits <= place) & (place < self.every - 1), log_reach, self._next, state, bit
        )
        past = _only_if(ends, state.past, self._counted, state.past, example)
        return _Chain(past, example, jnp.where(ends, 0, place + 1), log_reach)

    def choose_solver(self, execution: Execution) -> Solver:
        return _ByExample(self, execution)

    def after_examples(
        self, examples: Int[Array, "example length"], num: Array
    ) -> tuple[_Chain, Array]:
        """The state after the first `num` of some examples, and the log-probability of those."""
        counted = jnp.arange(len(examples), dtype=jnp.int32) < num
        signs = jnp.where(counted[:, None], 1 - 2 * examples, 0)
        queries, steps = signs[:, : self.bits], signs[:, self.bits :]
        # A product of signs is 1 where the XOR is 0.
        pair_misses = (num - (queries * steps[:, :1]).T @ queries) // 2
        misses = (num - (steps[:, 1:] * steps[:, :-1]).T @ queries) // 2
        past, log_scale = self._past(pair_misses, misses, num)
        log_total = logsumexp((self._log_pairs(past) + past.log_ahead[:1]).ravel()) + log_scale
        log_queries = -math.log(2) * self.bits * num.astype(float_dtype())
        log_prob = log_total - math.log(math.comb(self.bits, self.size)) + log_queries
        return self.initial_state()._replace(past=past), log_prob

    def subset(self, key: PRNGKeyArray) -> Int[Array, " size"]:
        """The rising positions of a uniform subset."""
        return jnp.sort(
            random.permutation(key, jnp.arange(self.bits, dtype=jnp.int32))[: self.size]
        )

    def sampler_start(self, key: PRNGKeyArray, task: Int[Array, ""]) -> Any:
        return self.subset(key), jnp.zeros(self.every, jnp.int32), jnp.int32(0)

    def sampler_step(
        self, key: PRNGKeyArray, task: Int[Array, ""], carry: Any
    ) -> tuple[Array, Any]:
        subset, example, place = carry
        step = jnp.clip(place - self.bits, 0, self.size - 2)
        xor = example[jnp.where(step == 0, subset[0], place - 1)] ^ example[subset[step + 1]]
        drawn = categorical(key, jnp.where(place < self.bits, 0.0, self._log_noise))
        bit, ends = jnp.where(place < self.bits, drawn, xor ^ drawn), place == self.every
        example = jnp.where(jnp.arange(self.every, dtype=jnp.int32) == place, bit, example)
        return jnp.where(ends, DELIMITER, bit), (subset, example, jnp.where(ends, 0, place + 1))

    @property
    def _log_noise(self) -> Float[Array, " 2"]:
        return lawful(self).log_noise.astype(float_dtype())

    def _log_weights(self, misses: Int[Array, "*shape"], examples: Array) -> Float[Array, "*shape"]:
        """The likelihood of so many flips, with 0 log 0 = 0."""
        terms = zip((examples - misses, misses), self._log_noise, strict=True)
        log_kept, log_flipped = (
            jnp.where(times == 0, 0.0, times.astype(float_dtype()) * log) for times, log in terms
        )
        return log_kept + log_flipped

    def _past(self, pair_misses: Array, misses: Array, examples: Array) -> tuple[_Past, Array]:
        """With the log of what the first step's weights ahead were divided by."""

        def back(log_later: Array, log_weights: Array) -> tuple[Array, tuple[Array, Array]]:
            # Reversed, `_before` sums over the later positions, as a subset's positions must rise.
            log_ahead = _before((log_weights + log_later)[::-1])[::-1]
            return log_ahead - finite_max(log_ahead), (log_later, finite_max(log_ahead))

        last, log_weights = jnp.zeros(self.bits, float_dtype()), self._log_weights(misses, examples)
        first, (later, scales) = lax.scan(back, last, log_weights, reverse=True)
        log_ahead = jnp.concatenate([first[None], later])
        return _Past(pair_misses, misses, log_ahead, examples), scales.sum()

    def _counted(self, past: _Past, example: Int[Array, " length"]) -> _Past:
        query, steps = example[: self.bits], example[self.bits :]
        pair_misses = past.pair_misses + (query[:, None] ^ query[None] ^ steps[0])
        misses = past.misses + (query[None] ^ (steps[1:] ^ steps[:-1])[:, None])
        return self._past(pair_misses, misses, past.examples + 1)[0]

    def _first(self, state: _Chain, query: Int[Array, " bits"]) -> Float[Array, "2 position"]:
        return logsumexp(_by_xor(query[:, None] ^ query[None], self._log_pairs(state.past)), axis=1)

    def _log_pairs(self, past: _Past) -> Float[Array, "first second"]:
        ids, log_pairs = jnp.arange(self.bits), self._log_weights(past.pair_misses, past.examples)
        return jnp.where(ids[:, None] < ids[None], log_pairs, -jnp.inf)

    def _next(self, state: _Chain, bit: Int[Array, ""]) -> Float[Array, "2 position"]:
        if self.size == 2:
            return state.log_reach
        log_keep, log_flip = self._log_noise
        log_read = logaddexp(state.log_reach[bit] + log_keep, state.log_reach[1 - bit] + log_flip)
        misses = state.past.misses[jnp.clip(state.place - self.bits, 0, self.size - 3)]
        log_reach = _before(log_read - finite_max(log_read))
        log_reach += self._log_weights(misses, state.past.examples)
        return _by_xor(state.example[: self.bits] ^ bit, log_reach)


@dataclass(frozen=True)
class _ByExample(Solver):
    """Counts the finished examples all at once, and reads only the last a token at a time."""

    def solve(self, request: Request) -> Solution:
        if request.want not in ("scores", "states") or request.start is not None:
            return super().solve(request)
        tasks, tokens = self.process, request.steps.y
        tokens = jnp.pad(tokens, ((0, 0), (0, 1)), constant_values=PAD)
        examples = in_blocks(tokens.T, tasks.every + 1, PAD).transpose(2, 0, 1)
        bits, ends = examples[..., :-1], examples[..., -1]
        stray = (bits == DELIMITER).any(axis=(1, 2)) | ((ends != DELIMITER) & (ends != PAD)).any(1)
        num = (ends != PAD).sum(axis=1, dtype=jnp.int32)
        start, log_probs = jax.vmap(tasks.after_examples)(jnp.clip(bits, 0, 1), num)
        last = Steps.of_tokens(bits[jnp.arange(len(bits)), num])
        found = super().solve(Request("states", last, start=start))
        log_probs = jnp.where(stray, -jnp.inf, log_probs)
        return found._replace(log_likelihoods=found.log_likelihoods.add(log_probs[:, None]))

    def memory(self, want: Any, length: int) -> int:
        return super().memory(want, length) + 4 * length

    def operations(self, want: Any) -> int:
        return self.process.bits * self.process.size


def _by_xor(xors: Int[Array, "*shape"], log_weights: Float[Array, "*shape"]) -> Array:
    return jnp.stack([jnp.where(xors == value, log_weights, -jnp.inf) for value in (0, 1)])


def _before(log_weights: Float[Array, " position"]) -> Float[Array, " position"]:
    """The log of the total weight of the earlier positions."""
    nothing = jnp.full((), -jnp.inf, log_weights.dtype)
    return lax.scan(lambda total, x: (logaddexp(total, x), total), nothing, log_weights)[1]


def _only_if(due: Bool[Array, ""], old: Any, new: Any, *arguments: Any) -> Any:
    """`new(*arguments)` if it is due, and it is not computed unless it is due in some text."""
    return unless_unsafe(~due, old, lambda: select(due, new(*arguments), old))
