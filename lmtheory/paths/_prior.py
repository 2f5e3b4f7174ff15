"""What every prior over paths can do."""

import abc
from typing import Any

import numpy as np
from jaxtyping import Array, ArrayLike, Bool, Float, Int, PRNGKeyArray

from .._arguments.parameters import lawful
from .._arguments.tables import Table, TableLike, as_table, is_traced
from .._execution.compiling import compiled
from .._execution.rows import on_rows
from .._reader.errors import ImpossibleEvidence
from .._text.axes import labels_in
from .._text.labelled import by_name
from . import _posterior
from ._arrays import as_paths
from ._posterior import PathPosterior
from ._weights import AbstractPathWeights

Allowed = Bool[np.ndarray, "steps task"]


class AbstractPrior(AbstractPathWeights):
    """A law q(path) over paths of `steps` tasks. For a law of your own, use `Enumerated`."""

    def posterior(self, step_log_likelihoods: TableLike, *, throw: bool = True) -> PathPosterior:
        """Which chain of tasks wrote a prompt: q(path | prompt), from its step table.

        If no path of the prior explains the table this raises `ImpossibleEvidence`, or, with
        `throw=False` or under a trace, marks it.

        Args:
            step_log_likelihoods: The step table `[steps, task]`: how well each task explains each
                step of the prompt.
            throw: Whether impossible input is an error, or is marked with NaN.

        Returns:
            The dominant path, the ambiguity and each step's marginal law.

        Example:
            ```python
            prior = lt.paths.Product([[0.5, 0.5]] * 2)
            print(prior.posterior([[0.0, -2.0], [-3.0, 0.0]]).dominant)
            # [0 1]
            ```
        """
        tables = self._as_tables(step_log_likelihoods)
        result = _posterior.infer(lawful(self), tables)
        if throw and not is_traced(result.log_evidence):
            _require_possible(np.asarray(result.possible), np.asarray(tables))
        return result

    def log_prob(self, paths: Int[ArrayLike, "*batch steps"] | Any) -> Float[Array, " *batch"]:
        """The log of the prior probability of each path.

        Args:
            paths: Task ids `[..., steps]`.

        Returns:
            One number for each path.
        """
        checked = as_paths(paths, "paths", self.steps, self._most_tasks)
        prior = lawful(self)
        return on_rows(lambda some: _log_probs(prior, some), checked, checked.shape[:-1])

    def sample(self, key: PRNGKeyArray, num: int) -> Int[Array, "num steps"]:
        """Paths drawn from the prior.

        Args:
            key: A JAX random key.
            num: How many to draw.

        Returns:
            Task ids `[num, steps]`.
        """
        return self.posterior(np.zeros((self.steps, self.num_tasks))).sample(key, num)

    @abc.abstractmethod
    def _support(self, allowed: Allowed) -> Int[np.ndarray, "path steps"]:
        """The paths of positive probability that use allowed entries only. On the host."""

    @abc.abstractmethod
    def _separation(self, allowed: Allowed) -> int:
        """The least distance between two paths of `_support`, or `steps` if there is no pair."""

    @property
    def _most_tasks(self) -> int | None:
        """`num_tasks`, or None if the prior merely never mentions a higher id."""
        return self.num_tasks

    def _as_tables(self, values: TableLike) -> Table:
        name = "step_log_likelihoods"
        for axis in labels_in(self, "task")[:1]:
            values = by_name(values, axis.names, self.num_tasks, "task", name, rank=1)
        tables = as_table(values, name, may_be_empty=True)
        if tables.ndim < 2 or tables.shape[-2] != self.steps:
            raise ValueError(
                f"{name} must have shape [..., steps={self.steps}, task], not {tables.shape}."
            )
        self._check_tasks(tables.shape[-1])
        if isinstance(tables, np.ndarray) and not (tables < np.inf).all():
            index = np.argwhere(~(tables < np.inf))[0]
            raise ValueError(
                f"{name}{index.tolist()} is {tables[tuple(index)]}, not a log-likelihood."
            )
        return tables

    def _check_tasks(self, size: int) -> None:
        if size < self.num_tasks or self._most_tasks not in (None, size):
            raise ValueError(
                f"The prior's task ids run from 0 to {self.num_tasks - 1}, but there are {size} "
                "tasks to match them with."
            )


@compiled
def _log_probs(prior: AbstractPrior, paths: Int[Array, "*batch steps"]) -> Float[Array, " *batch"]:
    return prior._log_prob(paths.reshape(-1, prior.steps)).reshape(paths.shape[:-1])


def _require_possible(possible: np.ndarray, tables: np.ndarray) -> None:
    if possible.all():
        return
    index = tuple(np.argwhere(~possible)[0].tolist())
    steps = np.flatnonzero(np.isneginf(tables[index]).all(axis=1))
    if len(steps):
        raise unexplained(index, f"no task can produce step {steps[0]} of all its demonstrations")
    raise unexplained(index, "every path with positive likelihood has prior probability zero")


def unexplained(index: tuple[int, ...], cause: str) -> ImpossibleEvidence:
    prompt = f"prompt {index[0] if len(index) == 1 else index}" if index else "the prompt"
    return ImpossibleEvidence(f"No path explains {prompt}: {cause}.", index)
