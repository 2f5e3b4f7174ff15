"""Looking at one factor of a product, which may be wrapped."""

import math
from collections.abc import Callable

from jaxtyping import Array

from .._arguments.module import replaced
from .._interface.tasks import AbstractTasks
from .._interface.wrapped import AbstractWrappedTasks
from .._tasks.delimited import Delimited
from .._tasks.product import ProductTasks


def showing(tasks: AbstractTasks, factor: int) -> tuple[AbstractTasks, Callable[[Array], Array]]:
    """The family with this factor's hidden states, and the sum of its beliefs over other tasks."""
    if isinstance(tasks, Delimited | AbstractWrappedTasks):
        inner, summed = showing(tasks.tasks, factor)
        return replaced(tasks, tasks=inner), summed
    if not isinstance(tasks, ProductTasks):
        raise TypeError(f"factor= needs a language of ProductTasks, not of {type(tasks).__name__}.")
    shown, counts = tasks.showing(factor), tasks.task_counts
    sizes = math.prod(counts[:factor]), counts[factor], math.prod(counts[factor + 1 :])

    def of_own_tasks(beliefs: Array) -> Array:
        return beliefs.reshape(*beliefs.shape[:-2], *sizes, beliefs.shape[-1]).sum(axis=(-4, -2))

    return shown, of_own_tasks
