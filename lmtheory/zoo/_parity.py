"""The parity of a hidden subset of bits, with or without the steps."""

import itertools
import math
from collections.abc import Sequence
from typing import Literal

import jax
import numpy as np
from jaxtyping import ArrayLike, PRNGKeyArray

from .._arguments.limits import check_size, choice, count, spell
from .._arguments.module import replaced
from .._evaluation.fewshot import tasks_behind
from .._interface.tasks import AbstractTasks
from .._language.language import Language
from .._tasks.delimited import Delimited
from .._tasks.folds import FoldTasks
from .._tasks.subset_chain import SubsetChainTasks
from .._text.tokens import as_ids

_XOR = np.array([[0, 1], [1, 0]])
_MOST_BITS = 2048
_LISTED_WITH_STEPS = 2**12
_LISTED_WITH_ANSWERS = 2**20


def parity(
    bits: int,
    size: int,
    *,
    show: Literal["steps", "answer"] = "steps",
    noise: ArrayLike = 0.0,
    subsets: Sequence[Sequence[int]] | None = None,
) -> Language:
    """Fair bits, and then the XOR of those in a hidden subset (Kim and Suzuki, 2025).

    An example is the bits, then the `size - 1` running XORs over the subset, and then the
    delimiter, token 2. Each XOR is built on the one written before it. A task is a subset, in the
    order of `itertools.combinations`.

    With steps, more than 4,096 subsets are not listed. The language then has a single task, which
    draws a subset for each document, and its reader sums over all of them exactly. With answers
    alone there is no such sum, and at most 2^20 subsets are listed.

    Args:
        bits: The bits in a query, at most 2,048.
        size: The positions in a subset, at least 2.
        show: "steps", or "answer" for the last XOR alone.
        noise: The probability that each running XOR is flipped, whether it is shown or not.
        subsets: These tasks alone, each as its positions. With one subset, a model can learn it
            in its weights.

    Returns:
        The language. The queries of its prompts are the bits alone.

    Example:
        ```python
        language = lt.zoo.parity(4, 3)
        print(language.posterior("1 0 0 1 1 0 ; 0 1 0 0 1 1 ;").probs.round(2))
        # [0. 1. 0. 0.]
        ```
    """
    bits, size = count(bits, "bits", 2), count(size, "size", 2)
    if not size <= bits <= _MOST_BITS:
        raise ValueError(f"bits must lie between size = {size} and {_MOST_BITS:,}, but is {bits}.")
    steps, names = choice(show, "show", "steps", "answer") == "steps", ["0", "1", ";"]
    if subsets is None and steps and math.comb(bits, size) > _LISTED_WITH_STEPS:
        return Language(SubsetChainTasks(bits, size, noise), vocabulary=names)
    positions = _all_subsets(bits, size) if subsets is None else _checked(subsets, bits, size)
    tasks = FoldTasks(_XOR, positions, bits, steps, noise)
    return Language(Delimited(tasks, every=tasks.length, query_length=bits), vocabulary=names)


@tasks_behind.register
def _(family: SubsetChainTasks, key: PRNGKeyArray, num: int) -> AbstractTasks:
    """A subset for each prompt, so that its right answer is the same as among listed subsets."""
    first = FoldTasks(_XOR, np.arange(family.size)[None], family.bits, True, 0.0)
    subsets = jax.vmap(family.subset)(jax.random.split(key, num))
    tasks = replaced(first, positions=subsets, log_noise=family.log_noise)
    return Delimited(tasks, every=tasks.length, query_length=family.bits)


def _all_subsets(bits: int, size: int) -> np.ndarray:
    remedy = 'Use show="steps", which lists none, or name some with subsets=.'
    if (number := math.comb(bits, size)) > _LISTED_WITH_ANSWERS:
        raise ValueError(
            f"There are {spell(number)} subsets of {size} bits in {bits}. With answers alone they "
            f"must be listed, and the limit is {_LISTED_WITH_ANSWERS:,}. {remedy}"
        )
    check_size((number, size), "The list of subsets", remedy, 2**25)
    listed = itertools.chain.from_iterable(itertools.combinations(range(bits), size))
    return np.fromiter(listed, np.int32, number * size).reshape(number, size)


def _checked(subsets: Sequence[Sequence[int]], bits: int, size: int) -> np.ndarray:
    rule = f"subsets must be a list of lists of {size} different positions, from 0 to {bits - 1}"
    positions = np.asarray(as_ids(subsets, "subsets"))
    if positions.shape[1:] != (size,) or not len(positions):
        raise ValueError(f"{rule}, but has shape {positions.shape}.")
    positions = np.sort(positions)
    wrong = (
        (np.diff(positions) == 0).any(axis=1) | (positions[:, 0] < 0) | (positions[:, -1] >= bits)
    )
    if wrong.any():
        raise ValueError(f"{rule}, but one is {positions[wrong.argmax()].tolist()}.")
    return positions
