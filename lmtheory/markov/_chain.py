"""A source as a Markov chain on its contexts."""

from collections.abc import Callable
from functools import cached_property
from typing import TYPE_CHECKING, Any, final

import numpy as np
from jaxtyping import Float, Int

from .._arguments.limits import check_size
from ._classes import Classes, find_classes
from ._shift import MAX_DENSE, MAX_ENTRIES, sparse_matrix
from ._stationary import class_laws, gth, not_converged, step_budget

if TYPE_CHECKING:
    from scipy.sparse import csr_array


class Analysis:
    """What is worked out once for a table `[context, token]`, and shared by its chains."""

    def __init__(self, table: Float[np.ndarray, "context token"], max_steps: int | None) -> None:
        self.table, self.max_steps = table, max_steps

    @cached_property
    def matrix(self) -> "csr_array":
        return sparse_matrix(self.table)

    @cached_property
    def classes(self) -> Classes:
        # Then any context leads to any other in exactly m steps, so no search of the graph is
        # needed.
        if self.table.all():
            zeros = np.zeros(len(self.table), np.int64)
            return Classes(zeros, zeros, np.ones(1, np.int64))
        return find_classes(self.matrix)

    @cached_property
    def laws(self) -> Float[np.ndarray, " context"]:
        return class_laws(self.matrix, self.classes, self.max_steps)

    @property
    def mixes(self) -> bool:
        """Whether there is one recurrent class, and it is aperiodic."""
        return self.classes.periods.tolist() == [1]


@final
class Chain:
    """`Source.chain`, which moves on by one token, or `Source.block_chain`, which moves by m.

    A state is a context, numbered in lexicographic order with the oldest token first. Laws are
    `[c1, ..., cm]`. Only `matrix` is square: all else comes from the one-token chain's V moves.
    """

    def __init__(
        self,
        analysis: Analysis,
        stride: int,
        shape: tuple[int, ...],
        as_law: Callable[[Any], np.ndarray],
    ) -> None:
        self._analysis, self._stride, self._shape, self._as_law = analysis, stride, shape, as_law

    @property
    def recurrent_classes(self) -> list[Int[np.ndarray, " member"]]:
        """The states of each class, with the classes in the order of their first states."""
        return self._classes.members()

    @property
    def periods(self) -> Int[np.ndarray, " class"]:
        return self._classes.periods.copy()

    @property
    def transient_states(self) -> Int[np.ndarray, " member"]:
        return np.flatnonzero(self._classes.labels < 0)

    def matrix(self) -> Float[np.ndarray, "state state"]:
        """The square matrix of transitions, for up to 11,585 states.

        Returns:
            `[state, next state]`.
        """
        return self._rows(np.arange(len(self._analysis.table))).toarray()

    def stationary_laws(self) -> Float[np.ndarray, " class *context"]:
        """The stationary law of each recurrent class.

        Returns:
            One law over the contexts for each class.
        """
        labels, _, periods = self._classes
        remedy = "Ask for one law, with stationary(start)."
        check_size((len(periods), len(labels)), "The laws of the classes", remedy, MAX_ENTRIES)
        laws = np.where(labels == np.arange(len(periods))[:, None], self._laws, 0.0)
        return laws.reshape(-1, *self._shape)

    def stationary(self, start: Any = None) -> Float[np.ndarray, " *context"]:
        """The long-run share of each context, from `start`: a law, or one context.

        It is the limit of the law itself unless a class is periodic. With several recurrent
        classes it depends on the start, which is then required.

        Args:
            start: The law of the first context, or one context. It is needed where the chain has
                several recurrent classes.

        Returns:
            A law over the contexts.
        """
        labels, _, periods = self._classes
        law = None if start is None else self._as_law(start)
        if len(periods) == 1:
            return self._laws.reshape(self._shape)
        if law is None:
            raise ValueError(
                f"This chain has {len(periods):,} recurrent classes, each with its own stationary "
                "law. Pass a start, or see chain.stationary_laws()."
            )
        # Transient states have the label -1, and so fall in the bin that is dropped.
        shares = np.bincount(labels + 1, self._absorbed(law))[1:]
        return (shares[labels] / shares.sum() * self._laws).reshape(self._shape)

    @cached_property
    def _classes(self) -> Classes:
        classes = self._analysis.classes
        return classes if self._stride == 1 else classes.of_power(self._stride)

    @property
    def _laws(self) -> Float[np.ndarray, " state"]:
        labels, _, periods = self._analysis.classes
        # The stride splits a periodic class into equal parts, and each part's law must sum to 1.
        return self._analysis.laws * np.gcd(periods, self._stride)[labels]

    def _rows(self, states: np.ndarray) -> "csr_array":
        matrix = self._analysis.matrix
        remedy = "The chain's other methods do not need it."
        check_size((len(states), len(self._analysis.table)), "The matrix", remedy, MAX_ENTRIES)
        rows = matrix[states]
        for _ in range(self._stride - 1):
            rows = rows @ matrix
        return rows

    def _absorbed(self, law: np.ndarray) -> np.ndarray:
        """A law with the same mass in each class as `law` will have once it has left the rest."""
        matrix, transient = self._analysis.matrix, self.transient_states
        size = len(transient)
        small = size <= MAX_DENSE and size * len(law) <= MAX_ENTRIES
        steps = step_budget(matrix, size if small else None, self._analysis.max_steps)
        for _ in range(steps // self._stride + 1):
            # What is left must be negligible beside the least class that has been reached.
            shares = np.bincount(self._classes.labels + 1, law)
            if shares[0] <= 1e-17 * shares[1:].min(initial=1.0, where=shares[1:] > 0):
                return law
            for _ in range(self._stride):
                law = law @ matrix
        if not small:
            raise not_converged(f"The way out of {size:,} transient contexts", steps)
        return self._eliminated(law, transient)

    def _eliminated(self, law: np.ndarray, transient: np.ndarray) -> np.ndarray:
        """Visits to transient states are the stationary law of a chain that restarts on leaving."""
        rows, recurrent = self._rows(transient), self._classes.labels >= 0
        mass, loop = law[transient].sum(), np.zeros((len(transient) + 1,) * 2)
        if mass == 0:
            return law
        # State 0 stands for all the recurrent ones, and sends the chain back to its start.
        loop[0, 1:] = law[transient] / mass
        loop[1:, 0], loop[1:, 1:] = rows @ recurrent.astype(float), rows[:, transient].toarray()
        visits = gth(loop)
        return law + mass * (visits[1:] / visits[0]) @ rows
