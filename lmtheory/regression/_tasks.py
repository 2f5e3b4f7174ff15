"""Families of regression tasks. Each task predicts a normal law for y, and learns from the pair.

With no noise a law can shrink to one value. A task that predicts y exactly has a *hit*, and is
then infinitely more likely than one that gave y a mere density. So a likelihood is a count of hits
and a log: the limit of small noise, with no small number standing in for it. In that limit a hit
has a variance of some multiple of the noise's, and the log holds the density that this leaves it.
"""

import math
from typing import Any, NamedTuple, final

import equinox as eqx
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float, Int

from .._numerics.fast_log import fast_log
from .._numerics.logspace import HIGHEST
from .._numerics.module import replaced
from ._points import Points
from ._roots import Matrix, Vector, before, observe, total, triangular, zeroed
from ._rounding import SLACK, Rounding


class Guess(NamedTuple):
    """What each task, or each set of tasks, said of one point. The first two may broadcast."""

    mean: Float[Array, "batch task"]
    variance: Float[Array, "#batch #task"]
    log_density: Float[Array, "batch task"]
    hits: Int[Array, "batch task"] | None


@final
class Known(eqx.Module):
    """Each task is one weight vector."""

    weights: Float[Array, "task dimension"]
    noise: Float[Array, ""]
    noiseless: bool = eqx.field(static=True)
    """Whether the noise may be 0."""

    @property
    def num_tasks(self) -> int:
        return len(self.weights)

    @property
    def lane(self) -> int:
        return 16

    def subfamily(self, indices: Any) -> "Known":
        return replaced(self, weights=self.weights[indices])

    def start(self, points: Points) -> None:
        return None

    def step(self, _: None, x: Array, y: Array, counts: Array, eps: float) -> tuple[None, Guess]:
        weights, variance = (
            self.weights.astype(x.dtype),
            self.noise.astype(x.dtype)[None, None] ** 2,
        )
        mean = jnp.matmul(x, weights.T, precision=HIGHEST)
        residual, hit = y[:, None] - mean, None
        if self.noiseless:
            sizes = jnp.matmul(jnp.abs(x), jnp.abs(weights.T), precision=HIGHEST)
            hit = (variance == 0) & (jnp.abs(residual) <= SLACK * eps * sizes)
        return None, _guess(mean, variance, residual, hit)


class _Belief(NamedTuple):
    """The law of the weights. The last two are kept only if the noise may be 0."""

    mean: Vector
    root: Matrix
    fine: Matrix | None
    """The root of the covariance that a small noise would add, over the noise."""
    rounding: Rounding | None


@final
class Normal(eqx.Module):
    """Each task has normal weights on some coordinates, which a square-root filter learns."""

    mean: Float[Array, " size"]
    root: Float[Array, "size size"]
    supports: Int[Array, "task size"] | None
    """Each task's coordinates, or None for one task on all of them."""
    noise: Float[Array, ""]
    noiseless: bool = eqx.field(static=True)

    @property
    def num_tasks(self) -> int:
        return 1 if self.supports is None else len(self.supports)

    @property
    def lane(self) -> int:
        return 16 + (12 if self.noiseless else 6) * self.root.size

    def subfamily(self, indices: Any) -> "Normal | None":
        return None if self.supports is None else replaced(self, supports=self.supports[indices])

    def start(self, points: Points) -> _Belief:
        lanes = len(points.y), self.num_tasks
        mean, root = (
            jnp.broadcast_to(x[..., None, None], x.shape + lanes) for x in (self.mean, self.root)
        )
        if not self.noiseless:
            return _Belief(mean, root, None, None)
        if self.supports is None:
            scales = jnp.max(jnp.abs(points.x), axis=1, where=points.mask[..., None], initial=0)
            root = triangular(root, scales.T[..., None])
        rounding = lax.stop_gradient(Rounding.of(mean, root))
        return _Belief(mean, root, jnp.zeros_like(root), rounding)

    def step(
        self, belief: _Belief, x: Array, y: Array, counts: Array, eps: float
    ) -> tuple[_Belief, Guess]:
        x = x.T[..., None] if self.supports is None else x[:, self.supports.T].swapaxes(0, 1)
        noise, y, counts = self.noise.astype(x.dtype), y[:, None], counts[:, None]
        if self.noiseless:
            return _exact_step(belief, x, y, counts, noise, eps)
        centre, spread = total(x * belief.mean), before(x, belief.root)
        update, residual = observe(belief.root, spread, noise, counts), y - centre
        belief = belief._replace(mean=belief.mean + update.gain * residual[None], root=update.root)
        return belief, _guess(centre, total(spread**2) + noise**2, residual)


def _exact_step(
    belief: _Belief, x: Vector, y: Array, counts: Array, noise: Array, eps: float
) -> tuple[_Belief, Guess]:
    """The step for a noise that may be 0. Then a new x is learned from, and an old one tests."""
    mean, root, fine, rounding = belief
    assert fine is not None
    assert rounding is not None
    centre, spread, heard = total(x * mean), before(x, root), before(x, fine)
    margins = lax.stop_gradient(rounding.margins(x, y, eps))
    spread = zeroed(spread, (noise == 0) & (spread**2 <= margins.spread))
    residual, variance = y - centre, total(spread**2) + noise**2
    hit, learns = (variance == 0) & (residual**2 <= margins.residual), counts & (variance > 0)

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
    return belief, _guess(centre, variance, residual, hit, 1 + total(heard**2))


def _guess(
    mean: Array, variance: Array, residual: Array, hit: Array | None = None, multiple: Any = 1.0
) -> Guess:
    """A hit, if the variance may be 0, has that `multiple` of a small noise's variance."""
    wide = 2 * math.pi * variance
    wide = wide if hit is None else jnp.where(variance == 0, multiple, wide)
    log_height = -0.5 * fast_log(wide)
    log_density = log_height + residual**2 * (-math.pi / wide)
    if hit is None:
        return Guess(mean, variance, log_density, None)
    log_density = jnp.where(variance == 0, jnp.where(hit, log_height, -jnp.inf), log_density)
    return Guess(mean, variance, log_density, hit.astype(jnp.int32))
