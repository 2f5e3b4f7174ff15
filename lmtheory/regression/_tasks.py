"""Families of regression tasks. Each task predicts a normal law for y, and learns from the pair.

With no noise a law can shrink to one value. A task that predicts y exactly has a *hit*, and is
then infinitely more likely than one that gave y a mere density. So a likelihood is a count of hits
and a log: the limit of small noise, with no small number standing in for it. In that limit a hit
has a variance of some multiple of the noise's, and the log holds the density that this leaves it.
"""

import math
from dataclasses import dataclass
from typing import Any, ClassVar, NamedTuple, final

import equinox as eqx
import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float, Int

from .._arguments.module import replaced
from .._numerics.fast_log import fast_log
from .._numerics.logspace import HIGHEST, float_dtype, reciprocal
from ..extend import AbstractProcess, Execution, Moments, RunningSum, Solver, Steps
from ._roots import Matrix, Vector, before, observe, total, triangular, zeroed
from ._rounding import SLACK, Margins, Rounding

_IN_CACHE = 8
"""A tile is read several times for each point, so it is made this much smaller than the budget."""


class AbstractNoisy(AbstractProcess):
    noise: Float[Array, ""]
    noiseless: bool = eqx.field(static=True)
    """Whether the noise may be 0."""

    def with_tables(self) -> Any:
        return jax.tree.map(
            lambda x: x.astype(float_dtype()) if eqx.is_inexact_array(x) else x, self
        )


@final
class Known(AbstractNoisy):
    """Each task is one weight vector, so there is nothing to keep."""

    weights: Float[Array, "task dimension"]

    @property
    def num_tasks(self) -> int:
        return len(self.weights)

    def initial_state(self) -> None:
        return None

    def next_law(self, state: None, x: Float[Array, " dimension"]) -> Moments:
        mean = jnp.matmul(x, self.weights.T, precision=HIGHEST)
        return Moments(mean, jnp.broadcast_to(self.noise**2, mean.shape))

    def after_step(self, state: None, step: Steps) -> None:
        return None

    def step_log_probs(self, state: None, step: Steps) -> Float[Array, " task"]:
        residual = step.y - self.next_law(state, step.x).mean
        return log_density(self.noise**2, residual, self.step_hits(state, step))

    def step_hits(self, state: None, step: Steps) -> Array | None:
        if not self.noiseless:
            return None
        # The rounding of w . x follows the sizes of its terms, which may cancel in the sum.
        sizes = jnp.matmul(jnp.abs(step.x), jnp.abs(self.weights.T), precision=HIGHEST)
        residual = step.y - self.next_law(state, step.x).mean
        return (self.noise**2 == 0) & (jnp.abs(residual) <= SLACK * step.eps * sizes)

    def subfamily(self, indices: Any) -> "Known":
        return replaced(self, weights=self.weights[indices])

    def choose_solver(self, execution: Execution) -> Solver:
        return _InCache(self, execution, lane=16)


class _Belief(NamedTuple):
    """The law of the weights. The last two are kept only if the noise may be 0."""

    mean: Vector
    root: Matrix
    fine: Matrix | None
    """The root of the covariance that a small noise would add, over the noise."""
    rounding: Rounding | None


class _View(NamedTuple):
    """What a belief says of one x, before its y is seen."""

    x: Vector
    centre: Array
    spread: Vector
    variance: Array
    margins: Margins | None


@final
class Filtered(AbstractNoisy):
    """Each task has normal weights on some coordinates, which a square-root filter learns.

    The filter is written for a whole batch, with the prompts and the tasks on the last two axes.
    One prompt is read as a batch of one.
    """

    mean: Float[Array, " size"] | None = None
    root: Float[Array, "size size"] | None = None
    """These two are None for standard normal weights."""
    supports: Int[Array, "task size"] | None = None
    """Each task's coordinates, or None for one task on all of them."""

    @property
    def num_tasks(self) -> int:
        return 1 if self.supports is None else len(self.supports)

    def initial_state(self) -> _Belief:
        size = self._size
        parts = (jnp.zeros(size), jnp.eye(size)) if self.root is None else (self.mean, self.root)
        mean, root = (
            jnp.tile(jnp.asarray(x, float)[..., None, None], self.num_tasks) for x in parts
        )
        return _alone(self.fresh(mean, root))

    def next_law(self, state: _Belief, x: Float[Array, " dimension"]) -> Moments:
        step = Steps(x[None], jnp.zeros(1), None, jnp.full(1, jnp.finfo(x.dtype).eps))
        view = self._view(_as_batch(state), step)
        return Moments(view.centre[0], view.variance[0])

    def after_step(self, state: _Belief, step: Steps) -> _Belief:
        return _alone(self.learned(_as_batch(state), _of_one(step))[0])

    def step_log_probs(self, state: _Belief, step: Steps) -> Float[Array, " task"]:
        return self.learned(_as_batch(state), _of_one(step))[1].total[0]

    def step_hits(self, state: _Belief, step: Steps) -> Array | None:
        if not self.noiseless:
            return None
        view = self._view(_as_batch(state), _of_one(step))
        return _hits(view, step.y - view.centre)[0]

    def subfamily(self, indices: Any) -> "Filtered | None":
        return None if self.supports is None else replaced(self, supports=self.supports[indices])

    def choose_solver(self, execution: Execution) -> Solver:
        return _Filtering(self, execution, lane=16 + (12 if self.noiseless else 6) * self._size**2)

    def fresh(self, mean: Vector, root: Matrix) -> _Belief:
        if not self.noiseless:
            return _Belief(mean, root, None, None)
        return _Belief(mean, root, jnp.zeros_like(root), lax.stop_gradient(Rounding.of(mean, root)))

    def _view(self, belief: _Belief, step: Steps) -> _View:
        x = (
            step.x.T[..., None]
            if self.supports is None
            else step.x[:, self.supports.T].swapaxes(0, 1)
        )
        centre, spread, margins = total(x * belief.mean), before(x, belief.root), None
        if belief.rounding is not None:
            margins = lax.stop_gradient(
                belief.rounding.margins(x, step.y[:, None], step.eps[:, None])
            )
            spread = zeroed(spread, (self.noise == 0) & (spread**2 <= margins.spread))
        return _View(x, centre, spread, total(spread**2) + self.noise**2, margins)

    def learned(self, belief: _Belief, step: Steps) -> tuple[_Belief, RunningSum, Moments]:
        view, counts = self._view(belief, step), step.mask[:, None]
        residual, law = step.y[:, None] - view.centre, Moments(view.centre, view.variance)
        if self.noiseless:
            return *_exact_step(belief, view, residual, counts, self.noise), law
        update = observe(belief.root, view.spread, self.noise, counts)
        belief = belief._replace(mean=belief.mean + update.gain * residual[None], root=update.root)
        return belief, RunningSum.of(log_density(view.variance, residual)), law

    @property
    def _size(self) -> int:
        return self.mean.shape[0] if self.supports is None else self.supports.shape[1]  # pyright: ignore[reportOptionalMemberAccess]


@dataclass(frozen=True, kw_only=True)
class _InCache(Solver):
    lane: int
    is_short: ClassVar[bool] = True

    def memory(self, want: Any, length: int) -> int:
        return _IN_CACHE * self.lane

    def operations(self, want: Any) -> int:
        return 2 * self.process.num_tasks * self.lane


@dataclass(frozen=True, kw_only=True)
class _Filtering(_InCache):
    """Keeps the filter's own layout from the first point to the last."""

    def step(self, states: _Belief, step: Steps) -> tuple[_Belief, RunningSum, Moments]:
        return self.process.learned(states, step)

    def along(self, *args: Any, **options: Any) -> tuple:
        sums, belief, rows = super().along(*args, **options)
        return sums, jax.tree.map(lambda x: jnp.moveaxis(x, (-2, -1), (0, 1)), belief), rows

    def opening(self, steps: Steps, log_prior: Any, start: Any) -> tuple[RunningSum, _Belief]:
        sums, start = super().opening(steps, log_prior, start)
        belief = jax.tree.map(lambda x: jnp.moveaxis(x, (0, 1), (-2, -1)), start)
        if belief.rounding is None or self.process.supports is not None:
            return sums, belief
        # The root is turned to suit the units of x, for as long as nothing has been learned in it.
        scales = jnp.max(jnp.abs(steps.x), axis=1, where=steps.mask[..., None], initial=0)
        turned = self.process.fresh(belief.mean, triangular(belief.root, scales.T[..., None]))
        new = jnp.all(belief.rounding.points == 0, axis=(0, 1))
        return sums, jax.tree.map(
            lambda x, y: jnp.where(jnp.broadcast_to(new, x.shape), x, y), turned, belief
        )


def _as_batch(state: _Belief) -> _Belief:
    return jax.tree.map(lambda x: jnp.moveaxis(x, 0, -1)[..., None, :], state)


def _of_one(step: Steps) -> Steps:
    return jax.tree.map(lambda x: jnp.asarray(x)[None], step)


def _hits(view: _View, residual: Array) -> Array:
    assert view.margins is not None
    return (view.variance == 0) & (residual**2 <= view.margins.residual)


def _alone(belief: _Belief) -> _Belief:
    return jax.tree.map(lambda x: jnp.moveaxis(x[..., 0, :], -1, 0), belief)


def _exact_step(
    belief: _Belief, view: _View, residual: Array, counts: Array, noise: Array
) -> tuple[_Belief, RunningSum]:
    """The step for a noise that may be 0. Then a new x is learned from, and an old one tests."""
    (mean, root, fine, rounding), (x, _, spread, variance, margins) = belief, view
    assert fine is not None
    assert margins is not None
    heard = before(x, fine)
    hit, learns = _hits(view, residual), counts & (variance > 0)

    def learn(mean: Vector, root: Matrix, fine: Matrix, rounding: Rounding) -> _Belief:
        update = observe(root, spread, noise, counts)
        mean, gain = mean + update.gain * residual[None], update.gain[:, None]
        surprise = jnp.where(learns, residual**2 / jnp.where(learns, variance, 1.0), 0.0)
        rounding = lax.stop_gradient(rounding.learned(x, margins.shares, update, mean, surprise))
        # The column that the root gives up goes to the fine root.
        fine = jnp.where(update.pivot[None], gain, fine - gain * heard[None])
        return _Belief(mean, update.root, fine, rounding)

    # A hit keeps the rounding of the first few points from being extrapolated for ever, and it
    # teaches the fine root as a noise of 1 would.
    mean += margins.gain * lax.stop_gradient(jnp.where(hit & counts, residual, 0.0))[None]
    fine = observe(fine, heard, jnp.ones_like(noise), hit & counts).root
    # Once the weights are settled, which takes few points, half of the work can be left out.
    belief = lax.cond(learns.any(), learn, _Belief, mean, root, fine, rounding)
    return belief, RunningSum.of(log_density(variance, residual, hit, 1 + total(heard**2)), hit)


def log_density(variance: Array, residual: Array, hit: Any = None, multiple: Any = 1.0) -> Array:
    """A hit, if the variance may be 0, has that `multiple` of a small noise's variance."""
    wide = 2 * math.pi * variance
    # The variance of 0 is replaced before the log, or the unused branch would give a NaN gradient.
    wide = wide if hit is None else jnp.where(variance == 0, multiple, wide)
    log_height = -0.5 * fast_log(wide)
    term = log_height + residual**2 * (-math.pi * reciprocal(wide))
    if hit is None:
        return term
    return jnp.where(variance == 0, jnp.where(hit, log_height, -jnp.inf), term)
