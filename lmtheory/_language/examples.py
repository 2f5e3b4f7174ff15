"""A delimited language's tasks as they write one example, or a prompt."""

from typing import Any, final

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from .._arguments.module import replaced
from .._arguments.tables import log_coin
from .._interface.structure import TextStructure
from .._interface.tasks import AbstractTasks
from .._interface.wrapped import AbstractWrappedTasks, bare
from .._numerics.logspace import log_normalize
from .._tasks.delimited import Delimited


@final
class Uninterrupted(AbstractWrappedTasks):
    """The law of each token given that no delimiter falls by chance in its place."""

    def next_log_probs(self, state: Any) -> Float[Array, "task vocab"]:
        is_delimiter = self.tasks.text_structure().is_delimiter(jnp.arange(self.vocab_size))
        log_probs = self.tasks.next_log_probs(state)
        return log_normalize(jnp.where(is_delimiter[None], -jnp.inf, log_probs))

    def text_structure(self) -> TextStructure:
        return self.tasks.text_structure()


def example_tasks(tasks: AbstractTasks) -> AbstractTasks:
    """The law of one example from a fresh start, given that no delimiter cuts it short."""
    tasks = bare(tasks)
    return tasks.tasks if isinstance(tasks, Delimited) else without_chance_delimiters(tasks)


def without_chance_delimiters(tasks: AbstractTasks) -> AbstractTasks:
    """The tasks as they write a prompt, whose layout alone places the delimiters."""
    tasks = bare(tasks)
    if not tasks.text_structure().by_chance:
        return tasks
    if isinstance(tasks, Delimited):  # The same law as below, but one that can be saved.
        return replaced(tasks, log_rate=log_coin(np.zeros(())))
    return Uninterrupted(tasks)  # pyright: ignore[reportCallIssue]
