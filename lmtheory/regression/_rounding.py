"""What a noiseless reader takes for 0: whether x is new, and whether y is the one value allowed.

Each number is judged against the sizes of the terms that were added to make it, coordinate by
coordinate and point by point. One tolerance for a whole vector would depend on the units of x: an
intercept would be lost in the rounding of a year. All sizes here are squared, so errors add up.
"""

from typing import NamedTuple

import jax.numpy as jnp
from jaxtyping import Array

from ._roots import Matrix, Number, Update, Vector, after, before, total

SLACK = 16
"""How many rounding errors still count as zero."""
_UNSEEN = 25
"""A generous square of a weight that is still unknown, in prior deviations."""


class Margins(NamedTuple):
    """The largest squares that count as zero at one point."""

    spread: Vector
    """For each entry of x @ root."""
    residual: Number
    shares: Vector
    """x as a sum of the points that were learned from, if it is one."""
    gain: Vector
    """How far to move the mean for a residual that is only rounding."""


class Rounding(NamedTuple):
    """Each point that is learned from empties one column of the root, and is kept under it."""

    root: Matrix
    """The size of each entry of the root, had nothing cancelled."""
    mean: Vector
    """The same for the mean."""
    points: Matrix
    """The size of each point, as a column."""
    echoes: Matrix
    """How the mean would move with each point's y."""
    travel: Number
    """The distance of the mean from the prior's, in prior deviations."""

    @classmethod
    def of(cls, mean: Vector, root: Matrix) -> "Rounding":
        # An entry that came from a decomposition has the rounding of its whole row.
        sizes = jnp.where(root == 0, 0.0, jnp.sum(root**2, axis=1, keepdims=True))
        zeros = jnp.zeros_like(root)
        return cls(sizes, mean**2, zeros, zeros, zeros[0, 0])

    def margins(self, x: Vector, y: Array, eps: Array) -> Margins:
        # x is known only as well as the points that it is a sum of.
        shares = before(x, self.echoes)
        reach = x**2 + after(self.points, shares**2)
        spread = before(reach, self.root)
        residual = y**2 + total(reach * self.mean) + (_UNSEEN + self.travel) * total(spread)
        # Each earlier y takes the blame for a residual in proportion to its own rounding.
        blame = shares * before(self.mean, self.points)
        gain = after(self.echoes, blame / jnp.where(residual > 0, residual, 1.0)[None])
        slack = (SLACK * eps) ** 2
        return Margins(slack[None] * spread, slack * residual, shares, gain)

    def learned(
        self, x: Vector, shares: Vector, update: Update, mean: Vector, surprise: Number
    ) -> "Rounding":
        """After an update, which moved the mean by `surprise` squared prior deviations."""
        mirror, pivot, gain = update.mirror**2, update.pivot[None], update.gain[:, None]
        moved = after(self.root, mirror)
        root = self.root * (1 - 2 * mirror)[None] + moved[:, None] * mirror[None]
        return Rounding(
            jnp.where(pivot, 0.0, root),
            jnp.maximum(self.mean + moved * surprise[None], mean**2),
            jnp.where(pivot, x[:, None] ** 2, self.points),
            jnp.where(pivot, gain, self.echoes - gain * shares[None]),
            self.travel + surprise,
        )
