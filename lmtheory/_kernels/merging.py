"""Combining what two readers predict, who each know that the task is in their own set."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int

from .._numerics.logspace import logaddexp, logsumexp
from .._numerics.sums import add_up
from .._text.tokens import PAD
from .base import Kernel, Texts


class SetPrediction(NamedTuple):
    """What a reader predicts who knows that the task is in some set."""

    log_mass: Float[Array, " batch"]
    """The set's prior."""
    log_probs: Float[Array, "batch time+1 vocab"]
    possible: Bool[Array, "batch time+1"]

    @classmethod
    def of(
        cls, kernel: Kernel, log_weights: Float[Array, " task"], tokens: Texts
    ) -> "SetPrediction":
        log_mass = logsumexp(log_weights)
        log_probs, possible = kernel.predict(log_weights, tokens)
        return cls(jnp.full(len(possible), log_mass), log_probs, possible & (log_mass > -jnp.inf))


def merged_predictions(
    first: SetPrediction, second: SetPrediction, tokens: Int[Array, "batch time"]
) -> SetPrediction:
    """The reader of two sets together. Their own predictions say how the odds between them move."""
    both, sides = first.possible & second.possible, (first, second)
    taken = [
        jnp.take_along_axis(x.log_probs[:, :-1], jnp.maximum(tokens, 0)[..., None], axis=2)[..., 0]
        for x in sides
    ]
    counted = both & jnp.pad(tokens != PAD, ((0, 0), (1, 0)), constant_values=True)
    steps = [
        jnp.where(counted, jnp.column_stack([x.log_mass, moves]), 0.0)
        for x, moves in zip(sides, taken, strict=True)
    ]
    log_odds = add_up(lambda x: jnp.cumsum(x, axis=1), steps[0] - steps[1], both.shape[1]).value
    weighted = [
        jnp.where(
            x.possible[..., None],
            jnp.where(both, jax.nn.log_sigmoid(odds), 0.0)[..., None] + x.log_probs,
            -jnp.inf,
        )
        for x, odds in zip(sides, (log_odds, -log_odds), strict=True)
    ]
    log_mass = logaddexp(first.log_mass, second.log_mass)
    return SetPrediction(log_mass, logaddexp(*weighted), first.possible | second.possible)
