"""Families of regression tasks. Each task predicts a normal law for y, and learns from the pair.

With no noise a law can shrink to one value. A task that predicts y exactly has a *hit*, and is
then infinitely more likely than one that gave y a mere density. So a likelihood is a count of hits
and a log: the limit of small noise, with no small number standing in for it.
"""

import math
from typing import Any, NamedTuple, final

import equinox as eqx
import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float, Int

from .._numerics.fast_log import fast_log
from .._numerics.logspace import HIGHEST
from .._numerics.module import replaced

_SLACK = 16
"""How many rounding errors still count as zero."""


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

    def start(self, batch: int) -> None:
        return None

    def step(self, _: None, x: Array, y: Array, counts: Array, eps: float) -> tuple[None, Guess]:
        weights, variance = (
            self.weights.astype(x.dtype),
            self.noise.astype(x.dtype)[None, None] ** 2,
        )
        mean = jnp.matmul(x, weights.T, precision=HIGHEST)
        slack = None
        if self.noiseless:
            slack = _SLACK * eps * jnp.matmul(jnp.abs(x), jnp.abs(weights.T), precision=HIGHEST)
        return None, _guess(mean, variance, y[:, None] - mean, slack)


class _Belief(NamedTuple):
    """The law of the weights. Prompts and tasks are the last two axes, for a CPU's vector units."""

    mean: Float[Array, "size batch task"]
    root: Float[Array, "size size batch task"]
    """The covariance is `root @ root.T`, so rounding cannot make it indefinite."""
    echoes: Float[Array, "size size batch task"] | None
    """With no noise: how the mean would move with a rounding error in each point that moved it."""
    travel: Float[Array, "batch task"] | None
    """With no noise: the squared distance of the mean from the prior's, in prior deviations."""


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
        return 16 + 6 * self.root.size

    def subfamily(self, indices: Any) -> "Normal | None":
        return None if self.supports is None else replaced(self, supports=self.supports[indices])

    def start(self, batch: int) -> _Belief:
        lanes = batch, self.num_tasks
        mean, root = (
            jnp.broadcast_to(x[..., None, None], x.shape + lanes) for x in (self.mean, self.root)
        )
        if not self.noiseless:
            return _Belief(mean, root, None, None)
        return _Belief(mean, root, jnp.zeros_like(root), jnp.zeros_like(mean[0]))

    def step(
        self, belief: _Belief, x: Array, y: Array, counts: Array, eps: float
    ) -> tuple[_Belief, Guess]:
        x = x.T[..., None] if self.supports is None else x[:, self.supports.T].swapaxes(0, 1)
        mean, root, echoes, travel = belief
        noise, counts = self.noise.astype(x.dtype), counts[:, None]
        centre, spread = _total(x * mean), _total(x[:, None] * root)
        residual, doubt, slack = y[:, None] - centre, _total(spread**2), None
        size = heard = x  # Only a noiseless filter reads these.
        if echoes is not None and travel is not None:
            size = jnp.sqrt(_total(_total(jnp.abs(x[:, None] * self.root[..., None, None])) ** 2))
            size, heard = lax.stop_gradient((size, _total(x[:, None] * echoes)))
            rounding = _SLACK * eps * jnp.sqrt(size**2 + _total(heard**2))
            doubt = jnp.where((noise == 0) & (doubt <= rounding**2), 0.0, doubt)
            given = jnp.abs(y[:, None]) + _total(jnp.abs(x * self.mean[:, None, None]))
            slack = lax.stop_gradient(rounding * jnp.sqrt(travel) + _SLACK * eps * given)
        variance, learns = doubt + noise**2, counts & (doubt > 0)

        # A reflection turns all that x sees of the root into one column, which then shrinks. With
        # no noise it becomes exactly 0, where subtracting a projection would leave its rounding.
        spread, total = jnp.where(learns[None], spread, 0.0), jnp.where(learns, variance, 1.0)
        length, pivot = jnp.sqrt(jnp.where(learns, doubt, 1.0)), _largest(spread)
        mirror = spread + jnp.where(pivot, jnp.where(spread < 0, -1.0, 1.0) * length[None], 0.0)
        gain = _total(root.swapaxes(0, 1) * spread[:, None]) / total[None]
        image = _total(root.swapaxes(0, 1) * mirror[:, None]) * (2 / _total(mirror**2))[None]
        turned = root - image[:, None] * mirror[None]
        turned = jnp.where(pivot[None], turned * (noise * lax.rsqrt(total))[None, None], turned)
        root, mean = jnp.where(learns[None, None], turned, root), mean + gain * residual[None]
        if echoes is not None and travel is not None:
            fresh = (pivot & learns[None])[None]
            echoes = jnp.where(
                fresh, (gain * size[None])[:, None], echoes - gain[:, None] * heard[None]
            )
            echoes, travel = lax.stop_gradient(
                (echoes, travel + jnp.where(learns, residual**2 / total, 0.0))
            )
        return _Belief(mean, root, echoes, travel), _guess(centre, variance, residual, slack)


def _guess(mean: Array, variance: Array, residual: Array, slack: Array | None) -> Guess:
    """`slack` is the largest residual that is a hit, if the variance may be 0."""
    wide = variance if slack is None else jnp.where(variance > 0, variance, 1.0)
    log_density = residual**2 * (-0.5 / wide) - 0.5 * fast_log(2 * math.pi * wide)
    if slack is None:
        return Guess(mean, variance, log_density, None)
    hit = (variance == 0) & (jnp.abs(residual) <= slack)
    log_density = jnp.where(variance == 0, jnp.where(hit, 0.0, -jnp.inf), log_density)
    return Guess(mean, variance, log_density, hit.astype(jnp.int32))


def _total(terms: Array) -> Array:
    """The sum over the first axis. As a product it is kept, where XLA would redo a fused sum."""
    return jnp.tensordot(jnp.ones(len(terms), terms.dtype), terms, 1, precision=HIGHEST)


def _largest(values: Array) -> Array:
    """True at the first entry of the greatest size, along the first axis."""
    return jax.nn.one_hot(jnp.argmax(jnp.abs(values), axis=0), len(values), axis=0, dtype=bool)
