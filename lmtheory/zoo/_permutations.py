"""Composing permutations: those that a query lists, or a hidden chain of them."""

import itertools
from typing import Literal

import numpy as np
from jaxtyping import ArrayLike, Int

from .._arguments.limits import choice, count
from .._language.language import Language
from .._tasks.delimited import Delimited
from .._tasks.folds import FoldTasks
from ..paths import World
from ._arithmetic import world_of_maps

_MOST_ITEMS = 6


def permutations(
    items: int, length: int, *, show: Literal["steps", "answer"] = "steps", noise: ArrayLike = 0.0
) -> Language:
    """Track a state: a query lists permutations, and the answer is what they do one after another.

    An example is `length` uniform permutations, then the `length - 1` running products, and then
    the delimiter. A token is named by where it sends the items 0, 1, ..., so "102" swaps the first
    two. There is one task, so demonstrations teach nothing, and a model must compute the answer.

    Args:
        items: How many things are permuted, from 2 to 6. From 5 on the group is not solvable.
        length: The permutations in a query, at least 2.
        show: "steps", or "answer" for the last product alone.
        noise: The probability that a product is replaced by a uniform other permutation. The next
            is built on that one.

    Returns:
        The language. The queries of its prompts are the listed permutations alone.

    Example:
        ```python
        language = lt.zoo.permutations(3, 3)
        print(language.decode(lt.generate(language, jax.random.key(0), "102 021 102", 3)))
        # 201 210 ;
        ```
    """
    images, length = _images(items), count(length, "length", 2)
    # In lexicographic order, the images read as a number give a permutation's id.
    digits = items ** np.arange(items)[::-1]
    products = np.searchsorted(images @ digits, images[:, images].swapaxes(0, 1) @ digits)
    steps = choice(show, "show", "steps", "answer") == "steps"
    tasks = FoldTasks(products, np.arange(length)[None], length, steps, noise)
    family = Delimited(tasks, every=tasks.length, query_length=length)
    return Language(family, vocabulary=_names(images))


def permutation_world(
    items: int, steps: int, *, leak: ArrayLike = 1.0, noise: ArrayLike = 0.1
) -> World:
    """A hidden chain of permutations, which the demonstrations apply to one item at a time.

    Args:
        items: How many things are permuted, from 2 to 6. They are the tokens.
        steps: The permutations in a path, and so the tokens after each uniform item.
        leak: The path is uniform with this probability, and otherwise repeats one permutation.
        noise: The probability that a step emits a uniform item instead.

    Returns:
        The world. Its posterior lists no paths, and `as_language` makes a language of it.
    """
    images = _images(items)
    return world_of_maps(images, _names(images), steps, leak, noise)


def _images(items: int) -> Int[np.ndarray, "permutation item"]:
    if count(items, "items", 2) > _MOST_ITEMS:
        raise ValueError(f"items is {items}, and the limit is {_MOST_ITEMS}.")
    return np.array(list(itertools.permutations(range(items))))


def _names(images: np.ndarray) -> list[str]:
    return ["".join(map(str, row)) for row in images]
