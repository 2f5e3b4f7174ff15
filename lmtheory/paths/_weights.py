"""What a posterior asks of its prior."""

import abc
from typing import NamedTuple

import equinox as eqx
from jaxtyping import Array, Float, Int, PRNGKeyArray

from .._arguments.parameters import Lawful

Steps = Float[Array, "steps task"]


class Summary(NamedTuple):
    """What a prior finds out about one step table."""

    log_total: Float[Array, ""]
    marginals: Float[Array, "steps task"]
    """All zero if the total is."""
    dominant: Int[Array, " steps"]


class AbstractPathWeights(Lawful):
    """Given a step table, a path weighs q(path) times the product of its entries of exp(table).

    These methods take the prior's arrays as they are, so they are called on `lawful(prior)`.
    """

    steps: eqx.AbstractVar[int]
    num_tasks: eqx.AbstractVar[int]

    @abc.abstractmethod
    def _log_prob(self, paths: Int[Array, "path steps"]) -> Float[Array, " path"]: ...

    @abc.abstractmethod
    def _log_total(self, table: Steps) -> Float[Array, ""]:
        """The weight of all paths."""

    @abc.abstractmethod
    def _summary(self, table: Steps) -> Summary: ...

    @abc.abstractmethod
    def _log_shells(self, table: Steps, reference: Int[Array, " steps"], last: int) -> Array:
        """The weight at each distance 0, ..., `last` from a path; the last includes all beyond."""

    @abc.abstractmethod
    def _top(self, table: Steps, k: int) -> tuple[Float[Array, " k"], Int[Array, "k steps"]]: ...

    @abc.abstractmethod
    def _draw(self, table: Steps, key: PRNGKeyArray, num: int) -> Int[Array, "num steps"]: ...

    @property
    def _shows_progress(self) -> bool:
        """Whether the private methods are long host loops, which must not be compiled whole."""
        return False
