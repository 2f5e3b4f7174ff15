"""Which demonstrations from a pool leave the least doubt about a task."""

import itertools
import math
from collections.abc import Callable
from typing import NamedTuple

import numpy as np
from jaxtyping import Float, Int

from .._numerics.limits import count, positive
from .._numerics.ties import first_maximum

MAX_SUBSETS = 2**16
"""The most subsets that are tried in all before the search turns greedy."""

MAX_SHOWN = 256

LogJoints = Callable[[Int[np.ndarray, "subset size"]], Float[np.ndarray, "subset task"]]
"""log q(task, prompt) for the prompts that show these demonstrations, in this order."""


class Lesson(NamedTuple):
    """A choice of demonstrations."""

    indices: tuple[int, ...]
    """Their places in the pool, in the order in which they are shown."""
    ambiguity: float
    """The posterior mass off the intended task."""
    log_ambiguity: float
    exhaustive: bool
    """Whether every subset was tried, each in the pool's order. If not, the choice was greedy."""
    reached: bool
    """Whether the ambiguity is within the target, if there is one."""


def teach(
    log_joints: LogJoints,
    pool: int,
    task: int,
    size: int | None,
    target: float | None,
    limit: int = MAX_SUBSETS,
) -> Lesson:
    """The best `size` demonstrations, or the fewest that reach `target`.

    If none of up to 256 reach it, the result is the least ambiguous choice that was seen.
    """
    if (size is None) == (target is None):
        raise ValueError("Give exactly one of size= and target=.")
    if size is not None and count(size, "size") > pool:
        raise ValueError(f"size is {size}, but the pool has {pool} demonstrations.")
    if size is not None and size > MAX_SHOWN:
        raise ValueError(f"size is {size}, and the limit is {MAX_SHOWN}.")
    log_target = math.inf if target is None else log_of_target(target)

    def best(subsets: list[tuple[int, ...]], exhaustive: bool) -> Lesson:
        rows = np.array(subsets, np.intp).reshape(len(subsets), -1)
        joints = log_joints(rows)
        off = log_mass_off(joints, task)
        ranks = np.where(np.isnan(off), -np.inf, -off)  # A prompt that no task gives comes last.
        first = int(first_maximum(ranks, joints.min(where=np.isfinite(joints), initial=0)))
        log_mass = float(off[first])
        reached = log_mass <= log_target
        return Lesson(subsets[first], math.exp(log_mass), log_mass, exhaustive, reached)

    def all_of(size: int) -> Lesson:
        return best(list(itertools.combinations(range(pool), size)), True)

    def one_more(shown: tuple[int, ...]) -> Lesson:
        return best([(*shown, new) for new in range(pool) if new not in shown], False)

    if size is not None and math.comb(pool, size) <= limit:
        return all_of(size)
    lessons = [all_of(0)]
    for more in range(1, min(pool, MAX_SHOWN) + 1 if size is None else size + 1):
        if size is None and lessons[-1].reached:
            break
        limit -= math.comb(pool, more)
        listed = size is None and limit >= 0
        lessons.append(all_of(more) if listed else one_more(lessons[-1].indices))
    last = lessons[-1]
    if size is not None or last.reached:
        return last
    least = min(lessons, key=lambda x: math.inf if math.isnan(x.ambiguity) else x.log_ambiguity)
    return least._replace(exhaustive=last.exhaustive)


def log_of_target(target: float) -> float:
    if positive(target, "target") >= 1:
        raise ValueError(f"target must lie between 0 and 1, but is {target}.")
    return math.log(target)


def log_mass_off(log_joint: Float[np.ndarray, "*batch task"], task: int) -> np.ndarray:
    """log q(another task | evidence), which is NaN where the evidence is impossible."""
    rivals = np.logaddexp.reduce(np.delete(log_joint, task, axis=-1), axis=-1, initial=-np.inf)
    with np.errstate(invalid="ignore"):
        return -np.logaddexp(0.0, log_joint[..., task] - rivals)
