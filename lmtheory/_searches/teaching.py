"""Which demonstrations from a pool leave the least doubt about a task."""

import itertools
import math
from collections.abc import Callable
from typing import NamedTuple

import numpy as np
from jaxtyping import Float, Int

from .._arguments.limits import count, positive, require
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
    """Whether every choice that `searched` describes was tried. If not, the search was greedy."""
    reached: bool
    """Whether the ambiguity is within the target, if there is one."""
    searched: str
    """Which prompts were compared, in words. A prompt outside them may teach better."""


def teach(
    log_joints: LogJoints,
    pool: int,
    task: int,
    size: int | None,
    target: float | None,
    *,
    repeats: bool,
    limit: int,
    longest: int = MAX_SHOWN,
) -> Lesson:
    """The best `size` demonstrations, or the fewest that reach `target`.

    If none of up to `longest` reach it, the result is the least ambiguous choice that was seen.
    """
    require(repeats, bool, "repeats")
    if (size is None) == (target is None):
        raise ValueError("Give exactly one of size= and target=.")
    if size is not None and count(size, "size") > MAX_SHOWN:
        raise ValueError(f"size is {size}, and the limit is {MAX_SHOWN}.")
    longest = longest if size is None else size
    most = longest if repeats and pool else min(longest, pool)
    if size is not None and size > most:
        remedy = " Pass repeats=True to show one more than once." if pool else ""
        raise ValueError(f"size is {size}, but the pool has {pool} demonstrations.{remedy}")
    log_target = math.inf if target is None else log_of_target(target)

    def best(subsets: list[tuple[int, ...]]) -> _Choice:
        joints = log_joints(np.array(subsets, np.intp).reshape(len(subsets), -1))
        off = log_mass_off(joints, task)
        ranks = np.where(np.isnan(off), -np.inf, -off)  # A prompt that no task gives comes last.
        # The ranks are differences of the joints, so they carry the rounding of the largest of
        # those.
        first = int(first_maximum(ranks, joints.min(where=np.isfinite(joints), initial=0)))
        return _Choice(subsets[first], float(off[first]))

    def number_of(size: int) -> int:
        return math.comb(pool + size - 1 if repeats and size else pool, size)

    def all_of(size: int) -> _Choice:
        choose = itertools.combinations_with_replacement if repeats else itertools.combinations
        return best(list(choose(range(pool), size)))

    def one_more(shown: tuple[int, ...]) -> _Choice:
        return best([(*shown, new) for new in range(pool) if repeats or new not in shown])

    def lesson(choice: _Choice, exhaustive: bool, tried: str) -> Lesson:
        searched = f"{tried}, from a pool of {pool}, {'with' if repeats else 'without'} repeats"
        indices, log_mass = choice
        reached = log_mass <= log_target
        return Lesson(indices, math.exp(log_mass), log_mass, exhaustive, reached, searched)

    if size is not None and number_of(size) <= limit:
        return lesson(all_of(size), True, f"every choice of {size} in the pool's order")
    choices, listed = [all_of(0)], 0
    for more in range(1, most + 1):
        if size is None and choices[-1].log_mass <= log_target:
            break
        # Sizes are listed in full while the budget lasts, and greedy steps go on from the last
        # best.
        limit -= number_of(more)
        if size is None and limit >= 0:
            choices.append(all_of(listed := more))
        else:
            choices.append(one_more(choices[-1].indices))
    chosen, last = choices[-1], len(choices) - 1
    # More demonstrations can do harm, so the last choice need not be the best. `not <=` also holds
    # for NaN.
    if size is None and not chosen.log_mass <= log_target:
        chosen = min(choices, key=lambda x: math.inf if math.isnan(x.log_mass) else x.log_mass)
    every = f"every choice of up to {listed} in the pool's order"
    if listed == last:
        return lesson(chosen, True, every)
    greedy = f"greedy additions up to {last}"
    return lesson(chosen, False, f"{every} and then {greedy}" if listed else greedy)


class _Choice(NamedTuple):
    indices: tuple[int, ...]
    log_mass: float


def log_of_target(target: float) -> float:
    if positive(target, "target") >= 1:
        raise ValueError(f"target must lie between 0 and 1, but is {target}.")
    return math.log(target)


def log_mass_off(log_joint: Float[np.ndarray, "*batch task"], task: int) -> np.ndarray:
    """log q(another task | evidence), which is NaN where the evidence is impossible."""
    rivals = np.logaddexp.reduce(np.delete(log_joint, task, axis=-1), axis=-1, initial=-np.inf)
    with np.errstate(invalid="ignore"):
        # From the odds, since 1 - q(task) would round a small mass to 0.
        return -np.logaddexp(0.0, log_joint[..., task] - rivals)
