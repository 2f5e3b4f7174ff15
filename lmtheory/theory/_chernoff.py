"""Chernoff's bound on the mean ambiguity, and one from below with the same exponent.

These are pure JAX functions, which the counterexample search also runs. For two tasks with laws p
and p' of an example, and a tilt from 0 to 1, Z is the sum over examples of p^tilt p'^(1 - tilt).
"""

from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float, Int

from .._numerics.logspace import logsumexp

_NEWTON_STEPS = 24


class Tilted(NamedTuple):
    """log Z, and the mean and variance of log(p / p') under the tilted law: its derivatives."""

    tilt: Float[Array, "*pair tilt"]
    log_total: Float[Array, "*pair tilt"]
    mean: Float[Array, "*pair tilt"]
    variance: Float[Array, "*pair tilt"]


def tilted(
    log_probs: Float[Array, "position node token 2"],
    successors: Int[Array, "position node token"],
    tilts: Float[Array, " tilt"],
) -> Tilted:
    """One pass from the end of an example to its start, over what both tasks allow."""

    def step(later: tuple, here: tuple[Array, Array]) -> tuple[tuple, None]:
        log_total, mean, variance = (x[here[1]] for x in later)
        shared = jnp.all(here[0] > -jnp.inf, axis=-1, keepdims=True)
        # A token that either task rules out is masked before the subtraction, which would give NaN.
        first, second = jnp.split(jnp.where(shared, here[0], 0.0), 2, axis=-1)
        terms = second + tilts[None, None] * (first - second) + log_total
        terms, mean = jnp.where(shared, terms, -jnp.inf), mean + (first - second)
        total = logsumexp(terms, axis=1)
        weights = jnp.exp(terms - jnp.where(jnp.isneginf(total), 0.0, total)[:, None])
        centre = jnp.sum(weights * mean, axis=1)
        # The law of total variance. Unlike E x^2 - (E x)^2, it adds only positive terms.
        spread = jnp.sum(weights * (variance + (mean - centre[:, None]) ** 2), axis=1)
        return (total, centre, spread), None

    end = (jnp.zeros((successors.shape[1], len(tilts))),) * 3
    start, _ = lax.scan(step, end, (log_probs, successors), reverse=True)
    return Tilted(tilts, *(x[0] for x in start))


def best_tilt(log_probs: Array, successors: Array) -> Float[Array, " 1"]:
    """Where log Z, which is convex, is least: Newton's method, kept in a shrinking bracket."""

    def step(_: Array, now: tuple[Array, Array, Array]) -> tuple[Array, Array, Array]:
        tilt, low, high = now
        found = tilted(log_probs, successors, tilt)
        low, high = jnp.where(found.mean < 0, tilt, low), jnp.where(found.mean > 0, tilt, high)
        # With no variance the guess is infinite or NaN, fails the test below, and so bisects.
        guess = tilt - found.mean / found.variance
        return jnp.where((low <= guess) & (guess <= high), guess, (low + high) / 2), low, high

    return lax.fori_loop(0, _NEWTON_STEPS, step, (jnp.full(1, 0.5), jnp.zeros(1), jnp.ones(1)))[0]


def log_bounds(
    log_prior: Float[Array, " task"], pairs: Int[Array, "pair 2"], each: Tilted, shown: Any
) -> Float[Array, " 2"]:
    """The logs of a lower and an upper bound on the mean ambiguity after `shown` examples."""
    first, second = jnp.split(log_prior[pairs], 2, axis=1)
    log_upper = second + each.tilt * (first - second)
    # Tasks that share no example have log Z = -inf, and 0 times that would be NaN.
    log_upper += shown * jnp.where(shown == 0, 0.0, each.log_total)
    mean, variance = first - second + shown * each.mean, shown * each.variance
    # Jensen's inequality under the tilted law. docs/bounds.md proves this and the factor 2 / K.
    log_lower = jnp.max(log_upper - (each.tilt - 0.5) * mean - jnp.sqrt(mean**2 + variance) / 2, 1)
    lower = jnp.maximum(log_lower.max(), logsumexp(log_lower) + jnp.log(2 / len(log_prior)))
    # Demonstrations never raise the mean ambiguity, so the prior's own is an upper bound.
    guessing = logsumexp(jnp.sort(log_prior)[:-1])
    return jnp.stack([lower, jnp.minimum(guessing, logsumexp(log_upper.min(axis=1)))])
