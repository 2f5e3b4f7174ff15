"""Recurrent classes and periods, from the graph of the transitions that are possible."""

from typing import TYPE_CHECKING, NamedTuple

import numpy as np
from jaxtyping import Int

if TYPE_CHECKING:
    from scipy.sparse import csr_array


class Classes(NamedTuple):
    """Classes are numbered in the order of their first states."""

    labels: Int[np.ndarray, " state"]
    """Each state's class, or -1 if it is transient."""
    phases: Int[np.ndarray, " state"]
    """Each step within a class adds one to the phase, modulo the period."""
    periods: Int[np.ndarray, " class"]

    def members(self) -> list[Int[np.ndarray, " member"]]:
        order = np.argsort(self.labels, kind="stable")
        return np.split(order, np.searchsorted(self.labels[order], range(len(self.periods))))[1:]

    def of_power(self, stride: int) -> "Classes":
        """The classes of Q^stride. One of period p splits into gcd(p, stride), by its phases."""
        parts, recurrent = np.gcd(self.periods, stride), self.labels >= 0
        offsets = np.cumsum(parts) - parts
        split = offsets[self.labels] + self.phases % parts[self.labels]
        labels, first = _renumbered(split, recurrent)
        periods = (self.periods // parts)[self.labels[first]]
        return Classes(labels, np.zeros_like(labels), periods)  # Only Q's phases are ever used.


def find_classes(matrix: "csr_array") -> Classes:
    from scipy.sparse import csgraph

    rows, columns = matrix.nonzero()
    _, components = csgraph.connected_components(matrix, connection="strong")
    leaves = components[rows] != components[columns]
    # A strongly connected component is recurrent if no move leaves it.
    recurrent = ~np.isin(components, components[rows[leaves]])
    labels, first = _renumbered(components, recurrent)
    # The period is the gcd of how far each transition strays from a breadth-first layering.
    depths = csgraph.dijkstra(matrix, indices=first, unweighted=True, min_only=True)
    depths = np.where(recurrent, depths, 0).astype(np.int64)
    rows, columns = rows[recurrent[rows]], columns[recurrent[rows]]
    periods = np.zeros(len(first), np.int64)
    np.gcd.at(periods, labels[rows], depths[rows] + 1 - depths[columns])
    return Classes(labels, depths % periods[labels], periods)


def _renumbered(groups: np.ndarray, keep: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The kept groups numbered by their first states, -1 for the others, and those first states."""
    _, first, inverse = np.unique(groups[keep], return_index=True, return_inverse=True)
    labels = np.full(len(groups), -1)
    labels[keep] = np.argsort(np.argsort(first))[inverse]
    return labels, np.flatnonzero(keep)[np.sort(first)]
