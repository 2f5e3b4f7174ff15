"""Codebooks with a requested separation."""

import itertools

import numpy as np
from jaxtyping import Int

from .._arguments.limits import check_size, count
from ._arrays import MAX_LISTED, counting
from ._listed import Codebook

_POOL = 2**16
_MAX_GREEDY = 2**13
_MAX_FIELD = 1024

Words = Int[np.ndarray, "path steps"]


def separated_codebook(
    num_tasks: int, steps: int, distance: int, size: int | None = None, *, seed: int = 0
) -> Codebook:
    """A uniform codebook whose paths differ in at least `distance` steps.

    The Singleton bound allows num_tasks^(steps - distance + 1) paths. Reed-Solomon codes reach it
    when `num_tasks` is a prime power from `steps - 1` up to 1,024, and simpler codes do for
    distances 1, 2 and `steps`. Otherwise the result is the larger of a greedy search, for at most
    8,192 paths, and a Reed-Solomon code on fewer tasks.

    Args:
        num_tasks: The number of tasks.
        steps: The length of a path.
        distance: K of Assumption 24.
        size: The number of paths; by default, as many as are found.
        seed: Draws the greedy search's candidates, where there are too many to try all.

    Returns:
        A prior over those paths.
    """
    num_tasks, steps = count(num_tasks, "num_tasks", 1), count(steps, "steps", 1)
    distance = count(distance, "distance", 1)
    if distance > steps:
        raise ValueError(
            f"Paths of {steps} steps cannot differ in {distance} (the Singleton bound)."
        )
    free = steps - distance + 1
    # The cap keeps the integer small. With two tasks or more, it is still past every limit below.
    bound = num_tasks ** min(free, 1024)
    if size is not None and count(size, "size", 1) > bound:
        raise ValueError(
            f"No {size:,} paths can be {distance} apart: the Singleton bound is "
            f"{num_tasks}^{free} = {bound:,}. Use more tasks or steps, or a smaller distance."
        )
    wanted = size or bound
    if wanted > MAX_LISTED:
        raise ValueError(
            f"There may be {num_tasks}^{free} such paths, and a list holds at most "
            f"{MAX_LISTED:,}. Pass a smaller size=."
        )
    check_size((wanted, steps), "The codebook", "Pass a smaller size=.", 2**26)
    words = _algebraic(num_tasks, steps, distance, wanted)
    if len(words) < wanted:
        found = _greedy(num_tasks, steps, distance, min(wanted, _MAX_GREEDY), seed)
        words = max(found, words, key=len)
    if size is not None and len(words) < size:
        raise ValueError(
            f"The search found {len(words):,} paths that are {distance} apart, not {size:,}. More "
            "may exist. A prime power of at least steps - 1 tasks reaches the Singleton bound."
        )
    return Codebook(words, num_tasks=num_tasks)


def _algebraic(num_tasks: int, steps: int, distance: int, size: int) -> Words:
    free = steps - distance + 1
    if distance in (1, 2, steps):  # All paths; a check digit; the stationary paths.
        messages = counting(num_tasks, free, size)
        check = messages.sum(axis=1, keepdims=True) % num_tasks
        return np.hstack([messages, check.repeat(distance - 1, axis=1)])
    # A field of q elements has q + 1 points, with infinity, so it needs q >= steps - 1.
    for order in range(min(num_tasks, _MAX_FIELD), max(steps - 2, 1), -1):
        if field := _field(order):
            return _reed_solomon(*field, steps, counting(order, free, min(size, order**free)))
    return np.zeros((0, steps), np.int32)


def _reed_solomon(plus: np.ndarray, times: np.ndarray, steps: int, polynomials: Words) -> Words:
    """Each polynomial's values at the field's elements, then at infinity if one more is needed."""
    points = np.arange(min(steps, len(plus)))
    values = np.zeros((len(polynomials), len(points)), np.int32)
    for coefficient in polynomials.T:
        values = plus[times[values, points], coefficient[:, None]]
    return np.hstack([values, polynomials[:, :1]])[:, :steps]


def _field(order: int) -> tuple[np.ndarray, np.ndarray] | None:
    """The addition and multiplication tables of GF(order), if `order` is a prime power."""
    prime = next(p for p in range(2, order + 1) if order % p == 0)
    degree = next(n for n in itertools.count(1) if prime**n >= order)
    if prime**degree != order:
        return None
    elements = counting(prime, degree, order)  # Polynomials in x, the highest power first.
    places = prime ** np.arange(degree)[::-1]
    plus = (elements[:, None] + elements[None]) % prime @ places
    shifted = np.pad(elements[:, 1:], ((0, 0), (0, 1)))
    for rule in elements:  # Try x^degree = rule until the powers of x reach every element but 0.
        times_x = (shifted + elements[:, :1] * rule) % prime @ places
        powers = np.ones(order - 1, int)
        for n in range(1, order - 1):
            powers[n] = times_x[powers[n - 1]]
        if len(set(powers.tolist()) - {0}) == order - 1 and times_x[powers[-1]] == 1:
            # x generates the field, so a product is a sum of discrete logs.
            logs, times = np.argsort(powers), np.zeros((order, order), int)
            times[1:, 1:] = powers[(logs[:, None] + logs[None]) % (order - 1)]
            return plus, times
    raise AssertionError("Every finite field has a primitive polynomial.")


def _greedy(num_tasks: int, steps: int, distance: int, size: int, seed: int) -> Words:
    """Take the first candidate, drop all that are too near it, and repeat."""
    pool = min(_POOL, 2**24 // steps + 1)
    if num_tasks ** min(steps, 32) <= pool:
        candidates = counting(num_tasks, steps, num_tasks**steps)
    else:
        candidates = np.random.default_rng(seed).integers(num_tasks, size=(pool, steps))
    columns, words = candidates.T.astype(np.min_scalar_type(num_tasks), order="C"), []
    while columns.size and len(words) < size:
        words.append(columns[:, 0].copy())
        far = (columns != columns[:, :1]).sum(axis=0, dtype=np.int32) >= distance
        columns = columns.compress(far, axis=1)
    return np.array(words, np.int32)
