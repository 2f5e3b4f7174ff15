"""A qubit that is measured weakly, again and again."""

import numpy as np

from .._arguments.tables import TableLike, namespace, one_each
from .._language.language import Language
from .._tasks.signed import SignedTasks


def tom_quantum(a: TableLike = 1.0, b: TableLike = 3.0) -> Language:
    """Tom quantum, or the Bloch walk, of Riechers et al. (2025): three states and four tokens.

    No finite HMM writes it. A belief is 1, and then a point of the unit disc. Each token pulls that
    point one way along one axis. Lists of `a` and `b` give one task for each pair, and both may be
    traced.

    Args:
        a: One weight of the measurement.
        b: The other. The nearer the two are, the more a token tells.

    Returns:
        A language of `SignedTasks`.
    """
    first, second = one_each(a=a, b=b)
    xp, total = namespace(first, second), first**2 + second**2
    if xp is np and not ((total > 0) & (total < np.inf)).all():
        raise ValueError("a and b must be finite, and not both 0.")
    pull, rest = (x[:, None, None, None] for x in (2 * first * second, first**2 - second**2))
    along, across = np.zeros((2, 1, 4, 3, 3))
    # A token mixes the leading 1 with the axis that it measures, and shrinks the other axis.
    for token, (axis, sign) in enumerate([(2, 1), (2, -1), (1, 1), (1, -1)]):
        along[0, token, 0, axis] = along[0, token, axis, 0] = sign
        across[0, token, 3 - axis, 3 - axis] = 1
    kept = np.eye(3) - across
    edges = (kept + (pull * along + rest * across) / total[:, None, None, None]) / 4
    ends = np.tile([1.0, 0.0, 0.0], (len(total), 1))
    return Language(SignedTasks(ends, edges, ends))
