"""What the built-in families share."""

from typing import Any, ClassVar

import jax

from .._arguments.parameters import Lawful
from .._interface.tasks import AbstractTasks


class AbstractBuiltInTasks(AbstractTasks, Lawful):
    """A family whose tables an optimiser may move, and which the project's own tests check."""

    sums_out: ClassVar[str] = ""
    """What each text draws besides its task, where that task is only a setting of the draw."""

    def check_contract(self) -> None:
        """Nothing, since the check would cost every new language a trace and a compilation."""

    def allows_float64(self) -> bool:
        def is_part(node: Any) -> bool:
            # Flattening stops at the inner families, and must not stop at this one.
            return node is not self and isinstance(node, AbstractTasks)

        return all(x.allows_float64() for x in jax.tree.leaves(self, is_part) if is_part(x))


def check_tasks(tasks: Any) -> None:
    if not isinstance(tasks, AbstractTasks):
        raise TypeError(
            "tasks must be a family such as lt.NGramTasks or lt.HMMTasks, but is a "
            f"{type(tasks).__name__}. A language has its family as .tasks."
        )
    tasks.check_contract()
