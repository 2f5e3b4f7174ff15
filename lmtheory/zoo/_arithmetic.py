"""Chains of affine maps modulo p, for chain of thought."""

from collections.abc import Sequence
from typing import Any, Literal

import numpy as np
from jaxtyping import ArrayLike, Int

from .._arguments.limits import check_size, count
from .._arguments.tables import probability
from .._language.language import Language
from .._tasks.delimited import Delimited
from .._tasks.ngram import NGramTasks
from ..paths import Mixture, Product, Stationary, World
from ..paths._arrays import all_paths

_MAPS = ((1, 1), (2, 0), (3, 2), (1, 4))


def arithmetic(
    show: Literal["steps", "answer"] = "steps", *, leak: ArrayLike = 0.01, **options: Any
) -> Language:
    """Demonstrations `x y1 ... yL ;`, or `x yL ;`, as a language whose tasks are paths.

    All paths are listed, in lexicographic order, also those that `leak = 0` rules out. The other
    arguments are those of `arithmetic_world`.

    By default there are three steps and four maps modulo 7, and so 64 paths.

    Args:
        show: "steps", or "answer" for the last step alone.
        leak: The share of pretraining that composes different maps.

    Returns:
        The language.
    """
    world = arithmetic_world(leak=leak, **options)
    tasks, steps = world.language.num_tasks, world.prior.steps
    return world.as_language(show=show, paths=all_paths(tasks, steps))


def arithmetic_world(
    *,
    leak: ArrayLike = 0.01,
    steps: int = 3,
    modulus: int = 7,
    maps: Sequence[tuple[int, int]] = _MAPS,
    noise: ArrayLike = 0.1,
) -> World:
    """The atomic tasks and the path prior behind `arithmetic`. Nothing here is random.

    Args:
        leak: The path is uniform over all paths with this probability, and otherwise stationary.
        steps: The number of steps after each uniform input x.
        modulus: The tokens are the residues modulo this number.
        maps: The pair (a, b) of each atomic task, which applies `x -> a * x + b`.
        noise: The probability that a step emits a uniform token instead.

    Returns:
        The world.
    """
    modulus = count(modulus, "modulus", 2)
    pairs = np.asarray(maps)
    if pairs.ndim != 2 or pairs.shape[1] != 2 or pairs.dtype.kind not in "iu":
        raise ValueError(f"maps must be a list of integer pairs (a, b), but is {maps}.")
    check_size((len(pairs), modulus, modulus), "The tasks' tables", "Use a smaller modulus.")
    images = (pairs[:, :1] * np.arange(modulus) + pairs[:, 1:]) % modulus
    names = [f"{'' if a == 1 else a}x{f'{b:+}' if b else ''}" for a, b in pairs.tolist()]
    return world_of_maps(images, names, steps, leak, noise)


def world_of_maps(
    images: Int[np.ndarray, "task token"],
    names: Sequence[str],
    steps: int,
    leak: ArrayLike,
    noise: ArrayLike,
) -> World:
    """Each atomic task sends the token before it to its image, or with noise to a uniform one."""
    (tasks, size), steps = images.shape, count(steps, "steps", 1)
    share = probability(noise, "noise")
    family = NGramTasks((1 - share) * np.eye(size)[images] + share / size)
    tokens = [str(token) for token in range(size)]
    language = Language(Delimited(family, every=steps + 1), vocabulary=tokens, task_names=names)
    uniform = np.full(tasks, 1 / tasks)
    prior = Mixture(Stationary(uniform, steps), Product(np.tile(uniform, (steps, 1))), leak)
    return World(language, prior)
