"""The three-state process whose beliefs form a fractal."""

import numpy as np

from .._arguments.tables import TableLike, as_table, namespace
from .._language.language import Language
from .._tasks.hmm import HMMTasks


def mess3(x: TableLike = 0.05, a: TableLike = 0.85) -> Language:
    """Mess3, as in Shai et al. (2024): three states, the tokens A, B and C, a uniform start.

    Lists of `x` and `a` give one task for each pair. Both may be traced. Nothing here is random,
    so there is no seed.

    Args:
        x: The probability of moving to each of the two other states, at most 1/2.
        a: The probability that a state emits its own token. The other two share the rest.

    Returns:
        A language of `HMMTasks`.
    """
    moves, own = as_table(x, "x").reshape(-1, 1, 1), as_table(a, "a").reshape(-1, 1, 1)
    if len(moves) != len(own) and 1 not in (len(moves), len(own)):
        raise ValueError(f"x has {len(moves)} values and a has {len(own)}: they must pair up.")
    for name, values, most in (("x", moves, 0.5), ("a", own, 1)):
        if isinstance(values, np.ndarray) and not np.all((values >= 0) & (values <= most)):
            raise ValueError(f"{name} must lie between 0 and {most}, but is {values.ravel()}.")
    xp = namespace(moves, own)
    moves, own = xp.broadcast_arrays(moves, own)
    same = np.eye(3, dtype=bool)[None]
    tasks = HMMTasks(
        np.full((len(moves), 3), 1 / 3),
        xp.where(same, 1 - 2 * moves, moves),
        xp.where(same, own, (1 - own) / 2),
    )
    return Language(tasks, vocabulary=["A", "B", "C"])
