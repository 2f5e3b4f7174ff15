"""Bayes' rule over regression tasks, a point at a time, on the tiles and devices of languages."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float, Int

from .._execution import tiling
from .._execution.options import Execution
from .._execution.tile import Tile
from .._numerics.logspace import finite_max, safe_log
from .._numerics.sums import RunningSum
from ._points import Points
from ._tasks import Guess, Known, Normal

_IN_CACHE = 8
"""A tile is read several times for each point, so it is made this much smaller than the budget."""


class Forecast(NamedTuple):
    """What a reader says who knows that the task is in some set. It is a `Guess` at each point."""

    log_mass: Float[Array, " batch"]
    """The set's prior."""
    mean: Float[Array, "batch points"]
    variance: Float[Array, "batch points"]
    log_density: Float[Array, "batch points"]
    """`-inf` from the point that rules the whole set out."""
    hits: Int[Array, "batch points"]


class Likelihoods(NamedTuple):
    logs: RunningSum
    hits: Int[Array, "batch task"] | None

    def leading(self) -> tuple[RunningSum, Array]:
        """The logs of the tasks that have the most hits, with `-inf` elsewhere, and that number."""
        if self.hits is None:
            return self.logs, jnp.zeros(len(self.logs.total), jnp.int32)
        most = jnp.max(jnp.where(self.logs.total > -jnp.inf, self.hits, 0), axis=1)
        return self.logs.only_if(self.hits == most[:, None]), most

    def plus(self, term: Array) -> "Likelihoods":
        # In float64 the second float is not worth another array.
        wide = term.dtype == jnp.float64
        logs = self.logs._replace(total=self.logs.total + term) if wide else self.logs.add(term)
        return self._replace(logs=logs)

    def after(self, guess: Guess, counts: Array) -> "Likelihoods":
        logs = self.plus(jnp.where(counts[:, None], guess.log_density, 0.0)).logs
        if self.hits is None or guess.hits is None:
            return Likelihoods(logs, None)
        return Likelihoods(logs, self.hits + jnp.where(counts[:, None], guess.hits, 0))


def forecast(
    tasks: Known | Normal, log_prior: Array, points: Points, eps: float, run: Execution
) -> Forecast:
    def work(tile: Tile) -> Forecast:
        family, start = tile.tasks, tile.tasks.start(tile.rows)
        log_weights = jnp.broadcast_to(tile.log_weights, tile.shape)

        def step(state: Any, point: Points) -> tuple[Any, Guess]:
            return family.step(state, *point, eps)

        inputs = _by_point(tile.rows)
        return _mix(log_weights, step, start, inputs, inputs.mask, family.noiseless)

    def merge(first: Forecast, second: Forecast, rows: Points) -> Forecast:
        return combined([first, second], rows.mask)

    return tiling.merged(work, merge, Tile(tasks, log_prior, points), _cost(tasks, points), run)


def combined(parts: list[Forecast], mask: Array) -> Forecast:
    """The reader of several sets together. Each set is weighed as if it were one task."""
    log_masses, *columns = (jnp.stack(x, axis=-1) for x in zip(*parts, strict=True))
    inputs = Guess(*(x.swapaxes(0, 1) for x in columns))
    return _mix(log_masses, lambda _, guess: (None, guess), None, inputs, mask.T, True)


def likelihoods(
    tasks: Known | Normal, log_prior: Array, points: Points, eps: float, run: Execution
) -> Likelihoods:
    def work(tile: Tile) -> tuple[Likelihoods, None]:
        def step(carry: tuple[Any, Likelihoods], point: Points) -> tuple[tuple, None]:
            state, guess = tile.tasks.step(carry[0], *point, eps)
            return (state, carry[1].after(guess, point.mask)), None

        nothing = _nothing(jnp.zeros(tile.shape, points.y.dtype), tile.tasks.noiseless)
        start = tile.tasks.start(tile.rows), nothing
        return lax.scan(jax.checkpoint(step), start, _by_point(tile.rows))[0][1], None

    return tiling.per_task(work, Tile(tasks, log_prior, points), _cost(tasks, points), run, 1)[0]


def _mix(
    log_prior: Float[Array, "batch task"],
    guesses: Callable[[Any, Any], tuple[Any, Guess]],
    start: Any,
    inputs: Any,
    mask: Array,
    hits: bool,
) -> Forecast:
    def weigh(now: Likelihoods) -> tuple[Likelihoods, Array, tuple[Array, ...]]:
        # The leader's log is taken off as we go, so the sums stay small where they count.
        logs, most = now.leading()
        shift = finite_max(logs.total)
        now = now.plus(-shift)
        logs = now.leading()[0].total
        # After a term of -1e10, what the second float held may itself be in the hundreds.
        top = jnp.zeros_like(shift) if logs.dtype == jnp.float64 else finite_max(logs)
        weights = jnp.exp(logs - top)
        total = jnp.sum(weights, axis=1)
        return now, weights, (total, shift[:, 0], top[:, 0], most)

    def step(carry: tuple[Any, Likelihoods], here: tuple) -> tuple[tuple, tuple]:
        (state, guess), (now, weights, sizes) = guesses(carry[0], here[0]), weigh(carry[1])
        total = jnp.where(sizes[0] > 0, sizes[0], 1.0)
        mean = jnp.sum(weights * guess.mean, axis=1) / total
        spread = guess.variance + (guess.mean - mean[:, None]) ** 2
        variance = jnp.sum(weights * spread, axis=1) / total
        return (state, now.after(guess, here[1])), (mean, variance, sizes)

    first = start, _nothing(log_prior, hits)
    (_, last), (mean, variance, sizes) = lax.scan(jax.checkpoint(step), first, (inputs, mask))
    totals, shifts, tops, most = (
        jnp.concatenate([x, y[None]]) for x, y in zip(sizes, weigh(last)[2], strict=True)
    )
    logs, alive = tops + safe_log(totals), totals[1:] > 0
    log_density = shifts[1:] + (logs[1:] - jnp.where(alive, logs[:-1], 0.0))
    log_density = jnp.where(mask | ~alive, log_density, 0.0)
    return Forecast(shifts[0] + logs[0], mean.T, variance.T, log_density.T, jnp.diff(most.T))


def _nothing(log_weights: Array, hits: bool) -> Likelihoods:
    counts = jnp.zeros(log_weights.shape, jnp.int32) if hits else None
    return Likelihoods(RunningSum.of(log_weights), counts)


def _by_point(points: Points) -> Points:
    return Points(*(jnp.swapaxes(x, 0, 1) for x in points))


def _cost(tasks: Known | Normal, points: Points) -> tiling.Footprint:
    whole = isinstance(tasks, Normal) and tasks.supports is None
    return tiling.Footprint(None if whole else 4 * points.x.shape[-1], _IN_CACHE * tasks.lane)
