"""The one search over the states that histories reach, in which equal states are followed once."""

from collections.abc import Callable, Iterator, Sequence
from typing import Any, final

import equinox as eqx
import jax
import numpy as np
from jaxtyping import Array, Bool, Int

from .._execution.compiling import compiled
from .._numerics.logspace import float_dtype

MOST_NUMBERS = 2**27
"""In all the states that a search holds."""

Expand = Callable[[Any, Any], tuple[Any, Any, Bool[Array, " child"]]]
"""From a model and a state: a value there, the states one token on, and which of them count."""

Nodes = Int[np.ndarray, " node"]


@final
class Search:
    """States, numbered as they are found. Node 0 is the start.

    A state is kept as a string of bytes, which Python hashes and compares at once. States are one
    if their bytes are equal or, given a `scale`, if they fall in one cell of a grid with so many
    cells to a unit.
    """

    def __init__(self, expand: Expand, model: Any, start: Any, scale: float | None = None) -> None:
        self._expand, self._model, self._scale = expand, model, scale
        leaves, self._structure = jax.tree.flatten(jax.tree.map(np.asarray, start))
        # The first field gives a length even to a state that holds nothing.
        fields = [(str(i), leaf.dtype, leaf.shape) for i, leaf in enumerate(leaves)]
        self._record = np.dtype([("_", bool), *fields])
        self._states: list[bytes] = []
        self._ids: dict[bytes, int] = {}
        self._add([leaf[None] for leaf in leaves], 1)
        self.state_bytes = self._record.itemsize
        self.num_children = eqx.filter_eval_shape(expand, model, start)[2].size

    def __len__(self) -> int:
        return len(self._states)

    def expand(
        self, nodes: Nodes, widths: Sequence[int]
    ) -> Iterator[tuple[Any, Int[np.ndarray, "part child"]]]:
        """Each part's values and children, so that a caller can stop once there are too many.

        A child that does not count is -1.
        """
        for values, children, counted in self._parts(self._expand, nodes, widths):
            found, leaves = np.full(counted.shape, -1), jax.tree.leaves(children)
            found[counted] = self._add([leaf[counted] for leaf in leaves], int(counted.sum()))
            yield values, found

    def values(self, nodes: Nodes, widths: Sequence[int]) -> np.ndarray:
        """The values alone, from the program that `expand` has compiled."""
        return np.concatenate([part[0] for part in self._parts(self._expand, nodes, widths)])

    def visit(self, function: Callable, nodes: Nodes, widths: Sequence[int]) -> np.ndarray:
        """`function(model, state)` at each node."""
        return np.concatenate(list(self._parts(function, nodes, widths)))

    def keep(self, nodes: Nodes) -> Nodes:
        """Forget all other states, and give the new numbers of these."""
        states, self._states, self._ids = self._unpacked(nodes), [], {}
        return self._add(states, len(nodes))

    def _parts(self, function: Any, nodes: Nodes, widths: Sequence[int]) -> Iterator[Any]:
        # Each number of rows is a program, so a part is filled up to one of a few widths.
        for start in range(0, len(nodes), max(widths)):
            size = len(part := nodes[start : start + max(widths)])
            filled = np.resize(part, min(width for width in widths if width >= size))
            states = jax.tree.unflatten(self._structure, self._unpacked(filled))
            results = _at_each(function, self._model, states, len(filled))
            yield jax.tree.map(lambda x, size=size: np.asarray(x)[:size], results)

    def _add(self, leaves: list[np.ndarray], num: int) -> Nodes:
        records = np.zeros(num, self._record)
        for index, leaf in enumerate(leaves):
            records[str(index)] = leaf
        states, known = records.view(f"V{self._record.itemsize}").tolist(), len(self)
        keys = states if self._scale is None else cells(leaves, self._scale)
        found = np.array([self._ids.setdefault(key, len(self._ids)) for key in keys], int)
        # New ids rise in the order of discovery, so sorted by id, each state lands at its own
        # index.
        distinct, first = np.unique(found, return_index=True)
        self._states += [states[i] for i in first[distinct >= known].tolist()]
        return found

    def _unpacked(self, nodes: Nodes) -> list[np.ndarray]:
        records = np.frombuffer(b"".join([self._states[i] for i in nodes.tolist()]), self._record)
        return [np.ascontiguousarray(records[name]) for name in (self._record.names or ())[1:]]


def tolerance() -> float:
    """How far merging may move a log-probability in all."""
    return 2.0**-20 if float_dtype() == np.float64 else 2.0**-10


def cells_to_a_unit(steps: int) -> float:
    """The cells to a unit.

    Each of the `steps` moves a state to the first that was found in its cell. Where a belief drifts
    slowly, those moves all go one way and add up, so the cells shrink as the steps grow.
    """
    least = 2.0**30 if float_dtype() == np.float64 else 2.0**15
    return max(least, 2 ** max(steps - 1, 0).bit_length() / tolerance())


def cells(leaves: list[np.ndarray], scale: float) -> list[bytes]:
    """The cell of each row, on a grid that is shifted so round numbers are far from an edge."""
    flat = [leaf.reshape(len(leaf), leaf[:1].size).astype(np.float64) for leaf in leaves]
    return list(map(bytes, np.floor(np.hstack(flat) * scale + 0.5)))


@compiled
def _at_each(function: Callable[[Any, Any], Any], model: Any, states: Any, num: int) -> Any:
    return jax.vmap(lambda state: function(model, state), axis_size=num)(states)
