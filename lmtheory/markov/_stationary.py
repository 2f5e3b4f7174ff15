"""Stationary laws, with no subtraction of probabilities, so that the smallest keep their digits."""

from typing import TYPE_CHECKING

import numpy as np
from jaxtyping import Float

from ._classes import Classes
from ._shift import MAX_DENSE, MAX_WORK, STEP_OVERHEAD, NotConverged

if TYPE_CHECKING:
    from scipy.sparse import csr_array

_PANEL = 64
_FORGOTTEN = 1e-18
_LEAST_NORMAL = np.finfo(np.float64).tiny
"""Below it a float has fewer digits, so no relative accuracy can be asked."""
_MOST_STEPS_BEFORE_ELIMINATION = 4000
"""Rounding adds up over as many steps as the chain remembers, so a slower one is eliminated."""


def class_laws(
    matrix: "csr_array", classes: Classes, max_steps: int | None
) -> Float[np.ndarray, " state"]:
    """Each state's probability under the stationary law of its own class.

    Iteration is tried for about as long as elimination would take, which then does what is left.
    """
    members, laws = classes.members(), np.zeros(len(classes.labels))
    sizes = np.array([len(states) for states in members], np.float64)
    steps = step_budget(matrix, sizes if sizes.max() <= MAX_DENSE else None, max_steps)
    recurrent = np.flatnonzero(classes.labels >= 0)
    within = matrix if len(recurrent) == len(laws) else matrix[recurrent][:, recurrent]
    inner = Classes(classes.labels[recurrent], classes.phases[recurrent], classes.periods)
    laws[recurrent], unsettled = _iterate(within, inner, steps)
    for states in (members[label] for label in unsettled):
        if len(states) > MAX_DENSE:
            raise not_converged(f"The law of a class of {len(states):,} contexts", steps)
        laws[states] = gth(matrix[states][:, states].toarray())
    return laws


def step_budget(matrix: "csr_array", sizes: np.ndarray | int | None, max_steps: int | None) -> int:
    """Steps that cost as much as eliminating sets of these sizes. None if they are too large."""
    step = 2 * matrix.nnz + STEP_OVERHEAD
    if sizes is not None:
        elimination = np.sum(sizes**3 / 100 + sizes * STEP_OVERHEAD)
        return min(int(elimination / step), _MOST_STEPS_BEFORE_ELIMINATION)
    return max(MAX_WORK // (2 * step), 1000) if max_steps is None else max_steps


def not_converged(what: str, steps: int) -> NotConverged:
    return NotConverged(
        f"{what} has not converged after {steps:,} steps: the chain mixes slowly, and elimination "
        f"takes at most {MAX_DENSE:,} contexts. Give the Source a larger max_steps."
    )


def gth(matrix: Float[np.ndarray, "state state"]) -> Float[np.ndarray, " state"]:
    """The law of an irreducible chain, by Grassmann, Taksar and Heyman's (1985) elimination.

    Each state in turn is cut out, and its visits are passed on to the others. The work is done in
    panels, so that most of it is one matmul. `matrix` is overwritten.
    """
    with np.errstate(divide="ignore", invalid="ignore", over="ignore"):
        for high in range(len(matrix), 1, -_PANEL):
            low = max(high - _PANEL, 1)
            for k in range(high - 1, low - 1, -1):
                # Row and column k catch up with the states of this panel that are already gone.
                matrix[k, :k] += matrix[k, k + 1 : high] @ matrix[k + 1 : high, :k]
                matrix[:k, k] += matrix[:k, k + 1 : high] @ matrix[k + 1 : high, k]
                # The sum stands for 1 - Q[k, k]. Never subtracting is the whole point of the
                # method.
                matrix[:k, k] /= matrix[k, :k].sum()
            matrix[:low, :low] += matrix[:low, low:high] @ matrix[low:high, :low]
        law = np.ones(len(matrix))
        for k in range(1, len(matrix)):
            law[k] = law[:k] @ matrix[:k, k]
            law[: k + 1] /= max(law[k], 1.0)  # The weights are relative, and could overflow.
    if not np.isfinite(law).all():
        raise NotConverged("The way out of some contexts is less likely than float64 can hold.")
    return law / law.sum()


def _iterate(matrix: "csr_array", classes: Classes, steps: int) -> tuple[np.ndarray, np.ndarray]:
    """Power iteration on every class at once, and the classes for which it has not converged.

    A law that has stopped moving may still be wrong, if the chain is nearly reducible. So a random
    function f is iterated too. Q^t f is flat only once the chain has forgotten its start, but for
    a chance of about 1e-18 * sqrt(states) / e that an error of size e goes unseen.
    """
    labels, phases, periods = classes
    # In a periodic class, Q^t f becomes flat only within each phase, so each has its own anchor.
    groups = (np.cumsum(periods) - periods)[labels] + phases
    _, first, sizes = np.unique(groups, return_index=True, return_counts=True)
    anchors = first[groups] if len(first) > 1 else 0
    law = 1 / (sizes[groups] * periods[labels])  # Equal mass on each phase, which then stays.
    probe, forward = np.random.default_rng(0).normal(size=len(law)), matrix.T
    moving = np.ones(len(law), bool)
    for step in range(steps):
        before, law, probe = law, forward @ law, matrix @ probe
        # Without its constant, the probe can shrink below the rounding of that constant.
        probe -= probe[anchors]
        if step % 8 == 7 or step == steps - 1:
            allowed = 1e-13 * (law + _LEAST_NORMAL)
            moving = (np.abs(probe) > _FORGOTTEN) | (np.abs(law - before) > allowed)
            if not moving.any():
                break
    return law / np.bincount(labels, law)[labels], np.unique(labels[moving])
