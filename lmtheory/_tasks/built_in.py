"""What the built-in families share."""

from typing import Any

from .._arguments.parameters import Lawful
from .._interface.process import parts_of
from .._interface.tasks import AbstractTasks


class AbstractBuiltInTasks(AbstractTasks, Lawful):
    """A family whose tables an optimiser may move, and which the project's own tests check."""

    def check_contract(self) -> None:
        """Nothing, since the check would cost every new language a trace and a compilation."""

    def allows_float64(self) -> bool:
        return all(part.allows_float64() for part in parts_of(self))


def check_tasks(tasks: Any) -> None:
    if not isinstance(tasks, AbstractTasks):
        raise TypeError(
            "tasks must be a family such as lt.NGramTasks or lt.HMMTasks, but is a "
            f"{type(tasks).__name__}."
        )
    tasks.check_contract()
