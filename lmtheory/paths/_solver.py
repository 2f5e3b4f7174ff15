"""What a posterior asks of its prior."""

import abc
from typing import NamedTuple

import numpy as np
from jaxtyping import Array, Bool, Float, Int, PRNGKeyArray

from .._arguments.module import Module
from ._distance import least_distance

StepTable = Float[Array, "steps task"]
Allowed = Bool[np.ndarray, "steps task"]
Ranked = tuple[Float[Array, " k"], Int[Array, "k steps"]]


class Summary(NamedTuple):
    """What a solver finds out about one step table."""

    log_total: Float[Array, ""]
    marginals: Float[Array, "steps task"]
    """All zero if the total is."""
    dominant: Int[Array, " steps"]


class AbstractPathSolver(Module):
    """The algorithms for one form of prior.

    Given a step table, a path weighs q(path) times the product of its entries of exp(table). A
    solver checks no input and takes its arrays as they are: the prior that made it has normalised
    them once, so that no compiled program does.
    """

    @abc.abstractmethod
    def log_prob(self, paths: Int[Array, "path steps"]) -> Float[Array, " path"]:
        """log q(path). A task id out of range gives `-inf`."""

    @abc.abstractmethod
    def log_total(self, table: StepTable) -> Float[Array, ""]:
        """The weight of all paths."""

    @abc.abstractmethod
    def summary(self, table: StepTable) -> Summary: ...

    @abc.abstractmethod
    def log_shells(self, table: StepTable, reference: Int[Array, " steps"], last: int) -> Array:
        """The weight at each distance 0, ..., `last` from a path; the last includes all beyond."""

    @abc.abstractmethod
    def top(self, table: StepTable, k: int) -> Ranked:
        """The k largest log-weights and their paths, filled up with `-inf`."""

    @abc.abstractmethod
    def draw(self, table: StepTable, key: PRNGKeyArray, num: int) -> Int[Array, "num steps"]: ...

    @abc.abstractmethod
    def support(self, allowed: Allowed) -> Int[np.ndarray, "path steps"]:
        """The paths of positive probability that use allowed entries only. On the host."""

    def separation(self, allowed: Allowed) -> int:
        """The least distance between two paths of `support`, or `steps` if there is no pair."""
        return least_distance(self.support(allowed))

    @property
    def enumerates(self) -> bool:
        """Whether the methods are long host loops, which must not be compiled whole."""
        return False
