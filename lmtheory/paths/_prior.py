"""What every prior over paths can do."""

import abc
from typing import Any

import equinox as eqx
import jax
import numpy as np
from jaxtyping import Array, ArrayLike, Float, Int, PRNGKeyArray

from .._arguments.digits import digits_of, has_digits
from .._arguments.parameters import Lawful
from .._arguments.tables import Table, TableLike, as_table, is_traced
from .._execution.compiling import compiled
from .._execution.rows import on_rows
from .._reader.errors import ImpossibleEvidence
from .._text.axes import labels_in
from .._text.labelled import by_name
from ._arrays import as_paths
from ._posterior import PathPosterior, infer
from ._solver import AbstractPathSolver


class AbstractPrior(Lawful):
    """A law q(path) over paths of `steps` tasks. For a law of your own, use `Enumerated`.

    A prior stays a law when an optimiser moves its arrays.
    """

    steps: eqx.AbstractVar[int]
    num_tasks: eqx.AbstractVar[int]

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
        tables = as_step_tables(self, step_log_likelihoods)
        result = infer(self.choose_solver(), tables)
        if throw and (index := first_impossible(result)) is not None:
            cause = "every path with positive likelihood has prior probability zero"
            for step in np.flatnonzero(np.isneginf(np.asarray(tables)[index]).all(axis=1))[:1]:
                cause = f"no task can produce step {step} of all its demonstrations"
            raise unexplained(index, cause)
        return result

    def log_prob(self, paths: Int[ArrayLike, "*batch steps"] | Any) -> Float[Array, " *batch"]:
        """The log of the prior probability of each path.

        Args:
            paths: Task ids `[..., steps]`.

        Returns:
            One number for each path.
        """
        checked = as_paths(paths, "paths", self.steps, self.max_tasks)
        solver = self.choose_solver()
        return on_rows(lambda some: _log_probs(solver, some), checked, checked.shape[:-1])

    def sample(self, key: PRNGKeyArray, num: int) -> Int[Array, "num steps"]:
        """Paths drawn from the prior.

        Args:
            key: A JAX random key.
            num: How many to draw.

        Returns:
            Task ids `[num, steps]`.
        """
        return self.posterior(np.zeros((self.steps, self.num_tasks))).sample(key, num)

    @property
    def max_tasks(self) -> int | None:
        """`num_tasks`, or None if the prior merely never mentions a higher id, and so fits more."""
        return self.num_tasks

    @abc.abstractmethod
    def choose_solver(self) -> AbstractPathSolver:
        """The algorithms for this form of prior, which `posterior` calls. They check no input.

        Returns:
            An object that sums, ranks and draws paths, given a step table.
        """


def as_step_tables(prior: AbstractPrior, values: TableLike) -> Table:
    name = "step_log_likelihoods"
    for axis in labels_in(prior, "task")[:1]:
        values = by_name(values, axis.names, prior.num_tasks, "task", name, rank=1)
    # A long prompt's table comes with its float64 digits, which `infer` centres before it rounds.
    if isinstance(values, jax.Array) and values.dtype == np.float32 and has_digits(values):
        values = digits_of(values)
    tables = as_table(values, name, may_be_empty=True)
    if tables.ndim < 2 or tables.shape[-2] != prior.steps:
        raise ValueError(
            f"{name} must have shape [..., steps={prior.steps}, task], not {tables.shape}."
        )
    require_tasks(prior, tables.shape[-1])
    # The comparison fails for NaN as well as for +inf.
    if isinstance(tables, np.ndarray) and not (tables < np.inf).all():
        index = np.argwhere(~(tables < np.inf))[0]
        raise ValueError(f"{name}{index.tolist()} is {tables[tuple(index)]}, not a log-likelihood.")
    return tables


def require_tasks(prior: AbstractPrior, size: int) -> None:
    if size < prior.num_tasks or prior.max_tasks not in (None, size):
        raise ValueError(
            f"The prior's task ids run from 0 to {prior.num_tasks - 1}, but there are {size} "
            "tasks to match them with."
        )


@compiled
def _log_probs(
    solver: AbstractPathSolver, paths: Int[Array, "*batch steps"]
) -> Float[Array, " *batch"]:
    return solver.log_prob(paths.reshape(-1, paths.shape[-1])).reshape(paths.shape[:-1])


def first_impossible(posterior: PathPosterior) -> tuple[int, ...] | None:
    """The index of the first prompt that no path explains, if one is known."""
    if is_traced(posterior.log_evidence) or (possible := np.asarray(posterior.possible)).all():
        return None
    return tuple(np.argwhere(~possible)[0].tolist())


def unexplained(index: tuple[int, ...], cause: str) -> ImpossibleEvidence:
    prompt = f"prompt {index[0] if len(index) == 1 else index}" if index else "the prompt"
    return ImpossibleEvidence(f"No path explains {prompt}: {cause}.", index)
