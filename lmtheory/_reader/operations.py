"""The compiled operations of the Bayes reader, on whole sequences `[batch, time]`."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int

from .._execution.tiling import each_row
from .._interface.process import count_beliefs
from .._interface.steps import Steps, Want
from .._numerics.sums import RunningSum
from .._numerics.ties import first_maximum
from .._text.tokens import PAD
from . import blocks
from .blocks import Ok, all_ok, stacked, with_prior
from .core import Core
from .posterior import Posterior, summarize
from .running import operation
from .widening import narrowed


class Forecast(NamedTuple):
    """What a reader predicts of each observation, from the steps before it and its input."""

    law: Any
    """Of the kind that the tasks' laws mix to, with the leading axes `[..., time]`."""
    log_prob: Float[Array, "*batch time"]
    """The log-probability or log-density of what was observed, and 0 at a masked step."""


class Decoding(NamedTuple):
    """The task and the hidden states that are together the most likely, given a text."""

    task: Int[Array, " *batch"]
    """-1 for an impossible text."""
    states: Int[Array, "*batch time"]
    """The state of each token, as in row t + 1 of `beliefs`. Padding and delimiters have -1."""
    log_prob: Float[Array, " *batch"]
    """log q(task, states, text). Subtract `language.log_prob(text)` for their posterior."""


def _tasks(core: Core) -> int:
    return 2 * len(core.log_prior)


def _beliefs(core: Core) -> int:
    return count_beliefs(core.parts)


@operation("scores")
def log_likelihoods(core: Core, rows: Any) -> tuple[Float[Array, "batch task"], Ok]:
    steps, spoilt = core.screened(rows)
    found = core.per_task("scores", steps, core.blocks(steps.y.shape[1]))
    # An empty text gets exactly 0, whatever a solver's rounding left.
    return found.log_likelihoods.where(steps.mask[:, :1]).only_if(~spoilt[:, -1:]).value, found.ok


@operation("scores")
def log_prob(core: Core, rows: Any) -> tuple[Float[Array, " batch"], Ok]:
    return log_prob_of(core, rows)


def log_prob_of(core: Core, rows: Any) -> tuple[Float[Array, " batch"], Ok]:
    steps, spoilt = core.screened(rows)
    total, ok = blocks.evidence(core.blocks(steps.y.shape[1]), "scores", steps)
    # With no steps the sum is the log of the prior's total, which is 0 only up to rounding.
    return total.where(steps.mask.any(axis=1)).only_if(~spoilt[:, -1]).value, ok


@operation("scores")
def posterior(core: Core, rows: Any) -> tuple[Posterior, Ok]:
    steps, spoilt = core.screened(rows)
    if core.is_mixture:
        return _of_parts(core, "scores", steps, spoilt[:, -1], steps.y.shape[1])
    found = core.per_task("scores", steps, core.blocks(steps.y.shape[1]))
    return _summarized(core, found.log_likelihoods, spoilt[:, -1], steps.mask.any(axis=1)), found.ok


@operation("trajectory", _tasks)
def trajectory(core: Core, rows: Any) -> tuple[Posterior, Ok]:
    steps, spoilt = core.screened(rows)
    length, steps = steps.y.shape[1], core.one_longer(steps)
    if core.is_mixture:
        return _of_parts(core, "trajectory", steps, spoilt, length)
    found = core.per_task("trajectory", steps, core.blocks(length))
    return _summarized(core, found.log_likelihoods, spoilt), found.ok


@operation("predictions", lambda core: core.processes[0].law_size)
def forecast(core: Core, rows: Any) -> tuple[tuple[Forecast, Bool[Array, "batch row"]], Ok]:
    return forecast_of(core, *core.screened(rows))


def forecast_of(core: Core, steps: Steps, spoilt: Array) -> tuple[tuple[Forecast, Array], Ok]:
    """Also which rows are possible, `[batch, time + 1]`. Those after an impossible step are NaN."""
    found = blocks.predictions(core.blocks(spoilt.shape[1] - 1), steps)
    time, terms = steps.y.shape[1], found.log_probs.value
    # One reduction finds the first impossible step. A cumulative sum would cost far more.
    places = jnp.arange(time + 1, dtype=jnp.int32)[None]
    first = jnp.min(jnp.where(terms > -jnp.inf, time, places[:, :-1]), axis=1, keepdims=True)
    possible = (places <= first)[:, : spoilt.shape[1]] & ~spoilt
    terms = jnp.where(jnp.pad(spoilt, ((0, 0), (0, 1)))[:, 1 : time + 1], -jnp.inf, terms)
    return (marked(Forecast(found.law, terms), possible[:, :time]), possible), found.ok


@operation("beliefs", _beliefs)
def beliefs(core: Core, rows: Any) -> tuple[tuple[Array, Bool[Array, "batch prefix"]], Ok]:
    steps, spoilt = core.screened(rows)
    found = core.per_task("beliefs", core.one_longer(steps), core.blocks(steps.y.shape[1]))
    return _joint(core, found.log_likelihoods, found.hidden, spoilt), found.ok


@operation("smoothed", _beliefs)
def smoothed(core: Core, rows: Any) -> tuple[tuple[Array, Bool[Array, "batch prefix"]], Ok]:
    steps, spoilt = core.screened(rows)
    found = core.per_task("smoothed", core.one_longer(steps), core.blocks(steps.y.shape[1]))
    # In hindsight every row has the same posterior over tasks, that of the whole text.
    sums = jax.tree.map(lambda x: x[:, None], found.log_likelihoods)
    joint, possible = _joint(core, sums, found.hidden, spoilt[:, -1:])
    return (joint, jnp.broadcast_to(possible, spoilt.shape)), found.ok


@operation("best", _beliefs)
def decoded(core: Core, rows: Any) -> tuple[Decoding, Ok]:
    steps, spoilt = core.screened(rows)
    found = core.per_task("best", steps, core.blocks(steps.y.shape[1]))
    log_joint = with_prior(found.log_likelihoods, core.log_prior).only_if(~spoilt[:, -1:])
    task = first_maximum(*log_joint.split(), core.result_dtype)
    log_prob = jnp.max(log_joint.value, axis=1)
    none, states = jnp.isneginf(log_prob), found.hidden[jnp.arange(len(task)), :, task]
    task, states = jnp.where(none, -1, task), jnp.where(none[:, None], PAD, states)
    return Decoding(task, states, log_prob), found.ok


def marked(tree: Any, possible: Bool[Array, " *batch"]) -> Any:
    """NaN in all that follows from an impossible history."""

    def mark(leaf: Array) -> Array:
        return jnp.where(jnp.expand_dims(possible, range(possible.ndim, leaf.ndim)), leaf, jnp.nan)

    return jax.tree.map(mark, tree)


def _summarized(
    core: Core, sums: RunningSum, spoilt: Array, counted: Array | None = None
) -> Posterior:
    # All of this is done on a few rows at a time. Any step outside would copy the whole result.
    def summary(rows: tuple) -> Posterior:
        sums, spoilt, counted = rows
        sums = sums if counted is None else sums.where(counted[..., None])
        log_joint = with_prior(sums.only_if(~spoilt[..., None]), core.log_prior)
        found = summarize(log_joint, core.result_dtype)
        return narrowed(found) if core.result_dtype == jnp.float32 else found

    return each_row(summary, (sums, spoilt, counted), core.execution)


def _of_parts(
    core: Core, want: Want, steps: Steps, spoilt: Array, length: int
) -> tuple[Posterior, Ok]:
    """The posterior over a mixture's parts, which never holds a number for each of their tasks."""
    sums, flags = zip(*(blocks.evidence(x, want, steps) for x in core.groups(length)), strict=True)
    return summarize(stacked(sums).only_if(~spoilt[..., None]), core.result_dtype), all_ok(flags)


def _joint(core: Core, sums: RunningSum, given_task: Array, spoilt: Array) -> tuple[Array, Array]:
    """q(task, hidden state), `[batch, time + 1, task, hidden]`, and whether it is defined."""
    weights = jnp.exp(with_prior(sums, core.log_prior).only_if(~spoilt[..., None]).split()[0])
    totals = jnp.sum(weights, axis=2, keepdims=True)
    possible = totals != 0
    joint = (weights / jnp.where(possible, totals, 1.0))[..., None] * given_task
    return jnp.where(possible[..., None], joint, jnp.nan), possible[..., 0]
