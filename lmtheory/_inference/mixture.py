"""The compiled operations of a mixture of tasks, on flat batches `[batch, time]` of any ids."""

from typing import final

import equinox as eqx
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int

from .._numerics.logspace import RunningSum, float_dtype, logsumexp
from .._tasks.base import AbstractTasks, Progress, along
from .._text.tokens import PAD, screen
from .posterior import Posterior, summarize


@final
class Mixture(eqx.Module):
    """A language without its names, so that languages of one shape share compiled programs."""

    tasks: AbstractTasks
    log_prior: Float[Array, " task"]
    eos: int | None = eqx.field(static=True)

    def screen(
        self, tokens: Int[Array, "batch time"]
    ) -> tuple[Int[Array, "batch time"], Bool[Array, "batch time+1"]]:
        return screen(tokens, self.tasks.vocab_size, self.eos)

    def is_eos(self, tokens: Int[Array, "*shape"]) -> Bool[Array, "*shape"]:
        return jnp.zeros(tokens.shape, bool) if self.eos is None else tokens == self.eos

    @property
    def log_weights(self) -> Float[Array, " task"]:
        """The prior, in the dtype that inference runs in."""
        return self.log_prior.astype(float_dtype())


def ruled_out(log_joint: RunningSum, spoilt: Bool[Array, " *batch"]) -> RunningSum:
    return log_joint._replace(total=jnp.where(spoilt[..., None], -jnp.inf, log_joint.total))


@eqx.filter_jit
def log_likelihoods(
    mixture: Mixture, tokens: Int[Array, "batch time"]
) -> Float[Array, "batch task"]:
    clean, spoilt = mixture.screen(tokens)
    scores = mixture.tasks.log_likelihoods(clean).astype(float_dtype())
    return jnp.where(spoilt[:, -1:], -jnp.inf, jnp.where(clean[:, :1] == PAD, 0.0, scores))


@eqx.filter_jit
def log_prob(mixture: Mixture, tokens: Int[Array, "batch time"]) -> Float[Array, " batch"]:
    log_evidence = logsumexp(log_likelihoods(mixture, tokens) + mixture.log_weights[None])
    return jnp.where(jnp.all(tokens == PAD, axis=1), 0.0, log_evidence)


@eqx.filter_jit
def posterior(mixture: Mixture, tokens: Int[Array, "batch time"]) -> Posterior:
    return summarize(RunningSum.of(log_likelihoods(mixture, tokens)).add(mixture.log_weights[None]))


@eqx.filter_jit
def trajectory(mixture: Mixture, tokens: Int[Array, "batch time"]) -> Posterior:
    clean, spoilt = mixture.screen(tokens)
    log_joint = along(mixture.tasks, mixture.log_weights, clean, lambda now: now.log_joint)
    return summarize(ruled_out(log_joint, spoilt))


@eqx.filter_jit
def possible_rows(
    mixture: Mixture, tokens: Int[Array, "batch time"]
) -> Bool[Array, "batch time+1"]:
    clean, spoilt = mixture.screen(tokens)
    return along(mixture.tasks, mixture.log_weights, clean, lambda now: now.possible) & ~spoilt


@eqx.filter_jit
def next_log_probs(
    mixture: Mixture, tokens: Int[Array, "batch time"]
) -> tuple[Float[Array, "batch time+1 vocab"], Bool[Array, "batch time+1"]]:
    clean, spoilt = mixture.screen(tokens)
    log_probs, possible = mixture.tasks.mixture_log_probs(mixture.log_weights, clean)
    if mixture.eos is not None:
        ended = jnp.pad(jnp.cumsum(mixture.is_eos(clean), axis=1), ((0, 0), (1, 0))) > 0
        log_probs = jnp.where(ended[..., None], -jnp.inf, log_probs)
    possible &= ~spoilt
    return jnp.where(possible[..., None], log_probs, jnp.nan), possible


@eqx.filter_jit
def beliefs(
    mixture: Mixture, tokens: Int[Array, "batch time"]
) -> tuple[Float[Array, "batch time+1 task hidden"], Bool[Array, "batch time+1"]]:
    def observe(now: Progress) -> tuple[Array, Array]:
        log_beliefs = mixture.tasks.log_beliefs(now.state).astype(float_dtype())
        return jnp.exp(now.log_posterior[:, None] + log_beliefs), now.possible

    clean, spoilt = mixture.screen(tokens)
    joint, possible = along(mixture.tasks, mixture.log_weights, clean, observe)
    possible &= ~spoilt
    return jnp.where(possible[..., None, None], joint, jnp.nan), possible
