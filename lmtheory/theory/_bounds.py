"""The constants and bounds of Sections 4 to 7 of Jiao et al. (2026), from tables of likelihoods.

These are pure JAX functions. The checks call them on a real prompt, and the counterexample search
differentiates them on small cases. A bound is returned as its log. Tables have a row for each
demonstration, and `shown` marks the rows that are real.
"""

from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Bool, Float, Int

from .._numerics.logspace import logaddexp, logsumexp, safe_log
from .._numerics.odds import log_odds, log_share
from .._numerics.ties import first_maximum, tied_for_best

Scalar = Float[Array, ""]

TIE = 1e-12
"""How far above 0 a computed number must be to meet a strict inequality."""


class Sizes(NamedTuple):
    """The lengths of a prompt and its response, and phi over texts of that length."""

    demonstrations: Any
    """m."""
    length: Any
    """n: the prompt's length plus r."""
    response: Any
    """r."""
    later: Any
    """T: the prompt's tokens after its first delimiter, without the delimiters."""
    written: Any
    """N_P: the prompt's tokens, without the delimiters."""
    phi: Any


class Bounds(NamedTuple):
    printed: Scalar
    corrected: Scalar


def log_spread(log_weights: Float[Array, "*batch option"]) -> Float[Array, " *batch"]:
    """The log of the largest ratio between two positive weights."""
    least = jnp.min(jnp.where(jnp.isneginf(log_weights), jnp.inf, log_weights), axis=-1)
    # With no positive weight the difference is -inf.
    return jnp.maximum(jnp.max(log_weights, axis=-1) - least, 0.0)


def leads(log_weights: Float[Array, "*batch task"], task: Int[Array, "..."]) -> Array:
    """Whether the task is among the most probable, up to rounding."""
    index = jnp.broadcast_to(task, log_weights.shape[:-1])[..., None]
    best = tied_for_best(log_weights) & (log_weights > -jnp.inf)
    return jnp.take_along_axis(best, index, -1)[..., 0]


def history(sizes: Sizes) -> Bounds:
    """What the earlier text can do to the response: r phi, and tanh(r phi / 2)."""
    total = sizes.response * sizes.phi
    return Bounds(safe_log(total), safe_log(jnp.tanh(total / 2)))


def intended(log_query: Float[Array, " task"], log_prompt: Float[Array, " task"]) -> Array:
    """The task that the query favours. Where it ties, the whole prompt decides among those tied."""
    tied = tied_for_best(log_query)
    decides = jnp.any(tied & (log_prompt > -jnp.inf))
    return first_maximum(jnp.where(tied, jnp.where(decides, log_prompt, 0.0), -jnp.inf))


class InContext(NamedTuple):
    favoured: Bool[Array, ""]
    """Whether the query alone favours the task, or ties."""
    consistent: Bool[Array, " row"]
    """Assumption 13, for each demonstration."""
    log_ambiguity: Scalar
    """A(x)."""
    log_prior_imbalance: Scalar
    """c."""
    log_coefficient: Scalar
    """eps."""
    log_rate: Scalar
    """e^(2 n phi) c eps."""
    bounds: Bounds


def in_context(
    log_prior: Float[Array, " task"],
    log_query: Float[Array, " task"],
    log_demonstrations: Float[Array, "row task"],
    shown: Bool[Array, " row"],
    sizes: Sizes,
    task: Int[Array, ""],
) -> InContext:
    """Theorem 17's ambiguity term, (e^(2 n phi) c eps)^m A(x), beside B / (1 + B)."""
    log_joint, log_joints = log_prior + log_query, log_prior[None] + log_demonstrations
    query_odds, odds = log_odds(log_joint, task), log_odds(log_joints, task)
    imbalance, ambiguity = log_spread(log_prior), log_share(query_odds)
    # `log_share` of the inverse odds is log(1 - A(x)), with no subtraction from 1.
    coefficient = _largest(odds, shown) - log_share(-query_odds)
    rate = 2 * sizes.length * sizes.phi + imbalance + coefficient
    rate = jnp.where(jnp.isinf(sizes.phi), jnp.inf, rate)  # Also where eps is 0.
    total = 2 * sizes.phi * sizes.later + jnp.sum(jnp.where(shown, imbalance + odds, 0.0))
    bounds = Bounds(_power(rate, sizes.demonstrations) + ambiguity, log_share(total + query_odds))
    consistent = leads(log_joints, task) | ~shown
    return InContext(
        leads(log_joint, task), consistent, ambiguity, imbalance, coefficient, rate, bounds
    )


class ChainTables(NamedTuple):
    """What a chain-of-thought prompt says about each atomic task and each listed path."""

    log_task_prior: Float[Array, " task"]
    log_queries: Float[Array, "row+1 task"]
    """Each demonstration's query, then the prompt's own."""
    log_steps: Float[Array, "row steps task"]
    """s_ij: each step given its own demonstration's earlier text."""
    shown: Bool[Array, " row"]
    paths: Int[Array, "path steps"]
    log_prior: Float[Array, " path"]
    """q~."""
    log_query_factors: Float[Array, " path"]
    """g."""
    feasible: Bool[Array, " path"]
    """Whether the path's prior and likelihood are positive."""
    separation: Any
    """K: the least distance between two feasible paths."""


class Printed(NamedTuple):
    """One way to read Assumption 25 and Lemma 32."""

    consistent: Bool[Array, ""]
    """Whether each step of each demonstration favours the path's task."""
    log_imbalance: Scalar
    """c1."""
    log_query_floor: Scalar
    """c2."""
    log_coefficient: Scalar
    """eps."""
    room: Scalar
    """1 - c1 eps, by which C is divided."""
    log_size: Scalar
    """The log of the absolute value of the bound, whose sign is that of `room`."""


def printed_paths(
    steps: ChainTables, target: Int[Array, ""], sizes: Sizes, *, literal: bool
) -> Printed:
    """Lemma 32: C (e^(2 n phi) c1 eps)^(m K), for the path with index `target`.

    Read literally, a step's posterior follows all of its demonstration so far, and c2 is the best
    task's likelihood of a query. Read stepwise, each step starts from the prior, and c2 is the
    worst possible task's, as the proof needs.
    """
    before = jnp.broadcast_to(steps.log_task_prior[None, None], steps.log_steps.shape)
    # A task that rules a query out is given log 1, so that it is never the least.
    floors = jnp.min(jnp.where(jnp.isneginf(steps.log_queries), 0.0, steps.log_queries), axis=1)
    if literal:
        earlier = jnp.concatenate([steps.log_queries[:-1, None], steps.log_steps[:, :-1]], axis=1)
        before, floors = before + jnp.cumsum(earlier, axis=1), jnp.max(steps.log_queries, axis=1)
    after, path, shown = before + steps.log_steps, steps.paths[target], steps.shown[:, None]
    imbalance = jnp.maximum(
        _largest(log_spread(before), shown),
        log_spread(jnp.where(steps.feasible, steps.log_prior, -jnp.inf)),
    )
    floor = -_largest(-floors, jnp.append(steps.shown, True))
    coefficient = _largest(log_odds(after, jnp.argmax(after, axis=-1)), shown)
    # The printed C is negative if c1 eps > 1, and has no log. So its sign is kept apart, in `room`.
    room = -jnp.expm1(imbalance + coefficient)
    m, distance, drift = sizes.demonstrations, steps.separation, 2 * sizes.length * sizes.phi
    scale = imbalance + drift * (len(path) - distance) - (m + 1) * floor - safe_log(jnp.abs(room))
    size = scale + _power(drift + imbalance + coefficient, m * distance)
    consistent = jnp.all(leads(after, path[None]) | ~shown)
    return Printed(consistent, imbalance, floor, coefficient, room, size)


class Corrected(NamedTuple):
    log_prior_ratio: Scalar
    """R."""
    log_query_ratio: Scalar
    """G."""
    distance: Int[Array, ""]
    """From the target to the nearest other path of the prior, or L if there is none."""
    log_bound: Scalar


def corrected_paths(steps: ChainTables, target: Int[Array, ""], sizes: Sizes) -> Corrected:
    """B / (1 + B), with B = R G e^(2 phi T) (e_K + ... + e_L)(o_1, ..., o_L)."""
    path, supported = steps.paths[target], steps.log_prior > -jnp.inf
    table = jnp.sum(jnp.where(steps.shown[:, None, None], steps.log_steps, 0.0), axis=0)
    distances = jnp.sum(steps.paths != path[None], axis=1, dtype=jnp.int32)
    # With no other path the sum is empty.
    distance = jnp.min(jnp.where(supported & (distances > 0), distances, len(path) + 1))
    sums = log_symmetric_sums(log_odds(table, path))
    tail = logsumexp(jnp.where(jnp.arange(len(sums), dtype=jnp.int32) >= distance, sums, -jnp.inf))
    # If the target has no weight, its odds are infinite, where -inf less -inf would be NaN.
    prior, query = (
        jnp.where(jnp.isneginf(x[target]), jnp.inf, _largest(x, supported) - x[target])
        for x in (steps.log_prior, steps.log_query_factors)
    )
    total = prior + query + 2 * sizes.phi * sizes.later + tail
    return Corrected(prior, query, jnp.minimum(distance, len(path)), log_share(total))


def log_symmetric_sums(log_values: Float[Array, " size"]) -> Float[Array, " size+1"]:
    """e_0, e_1, ...: the coefficients of the product of (1 + value * z)."""

    def multiply(sums: Array, value: Array) -> tuple[Array, None]:
        return logaddexp(sums, jnp.pad(sums[:-1], (1, 0), constant_values=-jnp.inf) + value), None

    start = jnp.where(jnp.arange(len(log_values) + 1) == 0, 0.0, -jnp.inf)
    return lax.scan(multiply, start.astype(log_values.dtype), log_values)[0]


class Shift(NamedTuple):
    """Two worlds' view of one prompt."""

    log_evidences: Float[Array, " 2"]
    """q(P) and q~(P)."""
    log_mismatch: Scalar
    """Delta."""
    log_weighted_mismatch: Scalar
    """The sum over paths of |q - q~| q(P | path)."""
    token_shift: Any
    """Assumption 27's largest TV, v."""


def compositional_shift(shift: Shift) -> Bounds:
    """Lemma 31's M Delta, and the weighted mismatch over the larger evidence."""
    return Bounds(
        shift.log_mismatch - jnp.min(shift.log_evidences),
        shift.log_weighted_mismatch - jnp.max(shift.log_evidences),
    )


def lemma_52(shift: Shift, sizes: Sizes, steps: int) -> Scalar:
    """2 r phi + 3 m M L Delta."""
    mismatch = safe_log(3.0 * sizes.demonstrations * steps) + compositional_shift(shift).printed
    return logaddexp(safe_log(2 * sizes.response * sizes.phi), mismatch)


def section_7_1(shift: Shift, sizes: Sizes) -> Scalar:
    """2 n phi + 3 m M (v + Delta)."""
    both = logaddexp(safe_log(shift.token_shift), shift.log_mismatch) - jnp.min(shift.log_evidences)
    mismatch = safe_log(3.0 * sizes.demonstrations) + both
    return logaddexp(safe_log(2 * sizes.length * sizes.phi), mismatch)


def corrected_shift(shift: Shift, sizes: Sizes) -> Scalar:
    """1 - (1 - v)^r + (Delta + 1 - (1 - v)^N_P) / max(q(P), q~(P))."""
    # Rounding can put a TV above 1. `expm1` keeps the digits of 1 - (1 - v)^k for a tiny v.
    log_kept = jnp.log1p(-jnp.minimum(shift.token_shift, 1.0))
    response, prompt = (
        safe_log(-jnp.expm1(_power(log_kept, tokens))) for tokens in (sizes.response, sizes.written)
    )
    return logaddexp(response, logaddexp(shift.log_mismatch, prompt) - jnp.max(shift.log_evidences))


def _largest(values: Array, counted: Array) -> Scalar:
    return jnp.max(jnp.where(counted, values, -jnp.inf))


def _power(log_base: Array, exponent: Any) -> Array:
    """With 0^0 = 1."""
    return jnp.where(exponent == 0, 0.0, log_base) * exponent
