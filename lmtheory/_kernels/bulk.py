"""Kernels for families that can give every task's law after every prefix in one sweep."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int

from .._numerics.logspace import log_normalize, logsumexp
from .._numerics.loops import long_scan
from .._numerics.sums import RunningSum, add_up
from .._text.tokens import PAD, repeat_last_row
from .base import Kernel, Predictions, Texts

T = TypeVar("T")

Laws = Float[Array, "batch prefix task vocab"]
"""Log-laws after each of the `time + 1` prefixes. What they hold over padding is never read."""


@dataclass(frozen=True)
class Bulk(Kernel):
    """Scores, trajectories and predictions are all read off the laws."""

    log_laws: Callable[[Texts], Laws]
    held: Callable[[int], int]
    """About how many numbers `log_laws` holds for one task and one text of a given length."""

    def terms(self, tokens: Texts) -> Float[Array, "batch time task"]:
        """The log-probability of each token, and 0 over padding."""
        return _taken(self.log_laws(tokens), tokens)

    def sums(self, tokens: Texts) -> RunningSum:
        return add_up(lambda x: jnp.sum(x, axis=1), self.terms(tokens), tokens.shape[1])

    def trajectory(self, log_prior: Float[Array, " task"], tokens: Texts) -> RunningSum:
        return _log_joint(log_prior, self.terms(tokens))

    def predict(self, log_prior: Float[Array, " task"], tokens: Texts) -> Predictions:
        return mixture(log_prior, self.log_laws(tokens), tokens)

    def lane(self, time: int, predicting: bool) -> int:
        return self.held(time) + 2 * (time + 1) * self.tasks.vocab_size

    def effort(self, predicting: bool) -> int:
        return 16 * self.tasks.num_tasks * (self.held(1) + self.tasks.vocab_size)


def mixture(log_prior: Float[Array, " task"], log_laws: Laws, tokens: Texts) -> Predictions:
    if len(log_prior) == 1:
        missed = jnp.isneginf(_taken(log_laws, tokens)[..., 0])
        first = jnp.argmax(jnp.pad(missed, ((0, 0), (0, 1)), constant_values=True), axis=1)
        possible = jnp.arange(log_laws.shape[1])[None] <= first[:, None]
        return repeat_last_row(log_laws[:, :, 0], tokens), possible & (log_prior[0] > -jnp.inf)
    log_joint = _log_joint(log_prior, _taken(log_laws, tokens))
    log_probs = logsumexp(log_normalize(log_joint.split()[0])[..., None] + log_laws, axis=2)
    return repeat_last_row(log_probs, tokens), jnp.any(log_joint.total > -jnp.inf, axis=2)


def guarded_mixture(
    kernel: Kernel, log_prior: Array, log_laws: Laws, safe: Bool[Array, " batch"], tokens: Texts
) -> Predictions:
    """`mixture`, with the texts whose laws are not `safe` read again in log space."""
    exact = partial(Kernel.predict, kernel, log_prior)
    return kernel._guarded(safe, mixture(log_prior, log_laws, tokens), exact, tokens)


def sweep(step: Callable[[Any, Int[Array, ""]], tuple[Any, T]], start: Any, tokens: Texts) -> T:
    """What `step(state, token)` gives beside its new state, `[batch, time + 1, ...]`.

    Padding, and one more place at the end, are read as token 0. No state need then be kept
    unchanged, so XLA updates a large one in place.
    """
    padded = jnp.pad(jnp.maximum(tokens, 0), ((0, 0), (0, 1)))
    return jax.vmap(lambda text: long_scan(step, start, text, 0, len(tokens))[1])(padded)


def _taken(log_laws: Laws, tokens: Texts) -> Float[Array, "batch time task"]:
    ids = jnp.maximum(tokens, 0)[..., None, None]
    taken = jnp.take_along_axis(log_laws[:, :-1], ids, axis=3)[..., 0]
    return jnp.where(tokens[..., None] == PAD, 0.0, taken)


def _log_joint(
    log_prior: Float[Array, " task"], terms: Float[Array, "batch time task"]
) -> RunningSum:
    padded = jnp.pad(terms, ((0, 0), (1, 0), (0, 0)))
    sums = add_up(lambda x: jnp.cumsum(x, axis=1), padded, terms.shape[1])
    return sums.add(log_prior[None, None])
