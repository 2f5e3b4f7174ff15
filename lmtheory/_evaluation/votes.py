"""The exact chance that the right answer wins a vote among independent draws."""

import math

import numpy as np
from jaxtyping import Float, Int

from .._arguments.limits import WORKING_ELEMENTS
from .._predictors.parts import in_parts

MOST_VOTES = 1024


def majority(
    probs: Float[np.ndarray, "num vocab"], answers: Int[np.ndarray, " num"], votes: int
) -> Float[np.ndarray, " num"]:
    """The chance that the answer is drawn most often. If k tokens tie, each counts 1 / k.

    A row may sum to less than 1, and a draw then names no token with the rest.

    The counts are independent Poisson numbers, given their total. Fix the answer's count c. The
    rivals' counts, each at most c, then have a product of polynomials as their generating function,
    and a Fourier transform reads off the total. Each rival that ties carries a factor u, and the
    integral of u^t from 0 to 1 is the share 1 / (t + 1).
    """
    from scipy import stats

    own = probs[np.arange(len(probs)), answers]
    rivals = np.where(np.arange(probs.shape[1]) == answers[:, None], 0, probs)
    # The rivals' order does not matter, so columns that are 0 in every row can be dropped.
    rivals = -np.sort(-rivals, axis=1)[:, : (rivals > 0).sum(axis=1).max()]
    silent = np.maximum(1 - probs.sum(axis=1), 0)
    # Totals that differ by `size` are confused, and they are too rare to show in float64.
    size = 2 * math.ceil(5 * math.sqrt(votes) + 8) + 1
    roots = np.exp(2j * np.pi * np.arange(size // 2 + 1) / size)
    halves = np.where(np.arange(len(roots)) == 0, 1, 2) / size  # The others are their conjugates.

    def contested(rows: np.ndarray) -> np.ndarray:
        """The wins with at most half of the votes."""
        means, total = votes * rivals[rows], np.zeros(len(rows))
        below = np.exp(-means)[..., None] * np.ones_like(roots)
        rest = np.exp(votes * silent[rows, None] * (roots - 1))
        for wins in range(1, votes // 2 + 1):
            level = stats.poisson.pmf(wins, means)[..., None] * roots**wins
            chance = stats.poisson.pmf(wins, votes * own[rows])
            live, reading = chance > 1e-18, halves / roots ** (votes - wins)
            ties = min(rivals.shape[1], votes // wins - 1)
            # The integrand is a polynomial in u of degree `ties`, so this quadrature is exact.
            nodes, shares = np.polynomial.legendre.leggauss(ties // 2 + 1)
            for u, share in zip((nodes + 1) / 2, shares / 2, strict=True):
                others = (below[live] + u * level[live]).prod(axis=1) * rest[live]
                total[live] += share * chance[live] * (others @ reading).real
            below += level
        # This conditions the Poisson counts on their total.
        return total / stats.poisson.pmf(votes, votes)

    most = WORKING_ELEMENTS // (64 * len(roots) * max(rivals.shape[1], 1))
    # More than half of the votes win, whatever the rivals get.
    outright = stats.binom.sf(votes // 2, votes, own.clip(0, 1))
    return (outright + in_parts(contested, len(probs), most)).clip(0, 1)
