"""Which rows of a batch follow the same prefix, told from their tokens or their activations."""

import numpy as np
from jaxtyping import Bool, Float, Int

_COMMON = 0.01
"""A prefix that starts more than this share of the texts would decide a score by itself."""


def is_padding(*tables: Float[np.ndarray, "sequence row _"]) -> Bool[np.ndarray, "sequence row"]:
    """The rows at the end of a sequence that only repeat the row before, in every table.

    A real token can do that too, to an embedding and a belief that has settled. So there is no
    padding if each such row is also seen to stand still in the middle of a text.
    """
    repeats = np.all([(x[:, 1:] == x[:, :-1]).all(axis=2) for x in tables], axis=0)
    padding = np.pad(_to_the_end(repeats), [(0, 0), (1, 0)])
    if not padding.any():
        return padding
    rows = np.nan_to_num(np.concatenate(tables, axis=2), posinf=0, neginf=0)
    slack = _slack(rows.reshape(-1, rows.shape[2]))
    still = np.all(np.abs(np.diff(rows, axis=1)) <= slack, axis=2)
    settled = rows[:, 1:][still & ~_to_the_end(still)]
    ends = np.unique(rows[padding[:, -1], -1], axis=0)
    return padding & any((np.abs(settled - end) > slack).any(axis=1).all() for end in ends)


def from_tokens(tokens: Int[np.ndarray, "sequence row"]) -> Int[np.ndarray, "sequence row"]:
    """An id for each row, which two rows share if their tokens have agreed up to there."""
    ids, parents = np.zeros(tokens.shape, int), np.zeros(len(tokens), int)
    base = np.ptp(tokens).item() + 1
    for row, column in enumerate(tokens.T):
        keys = parents * base + column
        _, first, group = np.unique(keys, return_index=True, return_inverse=True)
        parents = ids[:, row] = first[group] * tokens.shape[1] + row
    return ids


def inferred(
    activations: Float[np.ndarray, "sequence row width"],
    targets: Float[np.ndarray, "sequence row target"],
    real: Bool[np.ndarray, "sequence row"],
) -> Int[np.ndarray, "sequence row"]:
    """The same from the activations or, if they are noisy, from targets that follow the text.

    Noise, as from dropout, would make each copy of a prefix look new. It shows in the first row,
    which follows no token or one: there it tells apart texts that the targets do not.
    """
    ids, others = _from_values(activations, real), _from_values(targets, real)
    seen, start, end = (len(np.unique(x)) for x in (ids[:, 0], others[:, 0], others[:, -1]))
    noisy = seen > start and (start == 1 or 2 * seen > len(ids))
    return others if noisy and end > start else ids


def _from_values(
    activations: Float[np.ndarray, "sequence row width"], real: Bool[np.ndarray, "sequence row"]
) -> Int[np.ndarray, "sequence row"]:
    """An id for each row, which two rows share if their values have agreed up to there.

    One row would not do: an embedding knows only the last token. What follows a sequence's last
    real row is ignored.
    """
    slack = _slack(activations[real])
    # Sorted along one random direction, nearly equal rows are neighbours. No pairs need be tried.
    direction = np.random.default_rng(0).normal(size=len(slack)) / np.where(slack > 0, slack, 1)
    ids, over = np.zeros(real.shape, int), _to_the_end(~real)
    parents = np.zeros(len(real), int)
    for row in range(real.shape[1]):
        x = np.nan_to_num(activations[:, row], posinf=0, neginf=0) * ~over[:, row, None]
        kinds = 2 * parents + over[:, row]
        order = np.lexsort((x @ direction, kinds))
        is_new = (np.abs(np.diff(x[order], axis=0)) > slack).any(axis=1)
        is_new |= np.diff(kinds[order]) > 0
        starts, group = np.flatnonzero(np.r_[True, is_new]), np.r_[0, np.cumsum(is_new)]
        # Named after its first sequence, so that two models' activations give the same ids.
        ids[order, row] = np.minimum.reduceat(order, starts)[group] * real.shape[1] + row
        parents = ids[:, row]
    return ids


def branches(
    ids: Int[np.ndarray, "sequence row"], weights: Float[np.ndarray, " sequence"]
) -> Int[np.ndarray, "sequence row"]:
    """For each row, the branch of the tree of prefixes that it is in, or -1 in the trunk.

    A branch is a prefix with all that follows it, so two branches share no prefix and no text. It
    starts where the prefix becomes rare, or where only one text goes on from it.
    """
    texts = np.bincount(ids.ravel())[ids]
    share = np.bincount(ids.ravel(), np.repeat(weights, ids.shape[1]))[ids] / weights.sum()
    inside = (share <= _COMMON) | (texts == texts[:, -1:])
    first = np.take_along_axis(ids, inside.argmax(axis=1)[:, None], axis=1)
    return np.where(inside, first, -1)


def _slack(rows: Float[np.ndarray, "row width"]) -> Float[np.ndarray, " width"]:
    """How far equal values may lie apart. One prefix can be rounded differently in two places."""
    return 1e-4 * np.ptp(rows, axis=0) + 1e-6 * np.abs(rows).max(axis=0)


def _to_the_end(flags: Bool[np.ndarray, "sequence row"]) -> Bool[np.ndarray, "sequence row"]:
    return np.logical_and.accumulate(flags[:, ::-1], axis=1)[:, ::-1]
