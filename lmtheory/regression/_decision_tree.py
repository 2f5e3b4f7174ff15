"""One decision tree, or a batch of them, as a function of x."""

from typing import final

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int

from .._arguments.module import Module
from .._arguments.tables import TableLike, as_array, finite, is_traced


@final
class DecisionTree(Module):
    """Full binary trees, as `Trees` draws them. Call them on x for the y with no noise.

    `jax.tree.map(lambda x: x[k], trees)` gives tree k alone.

    Args:
        coordinates: `[..., 2^depth - 1]`.
        leaves: `[..., 2^depth]`.
    """

    coordinates: Int[Array, "*num inner"]
    """What each inner node tests. From node i, x goes to 2i + 2 if it is above 0, or to 2i + 1."""
    leaves: Float[Array, "*num leaf"]
    """Their values, from left to right."""

    def __init__(self, coordinates: TableLike, leaves: TableLike) -> None:
        tests = as_array(coordinates, "coordinates")
        values = finite(leaves, "leaves", may_be_empty=True)
        size = values.shape[-1] if values.ndim else 0
        if size & (size - 1) or tests.shape != (*values.shape[:-1], size - 1):
            raise ValueError(
                "A full tree has 2^depth leaves and one inner node fewer, but coordinates and "
                f"leaves have the shapes {tests.shape} and {values.shape}."
            )
        self.coordinates, self.leaves = jnp.asarray(tests, jnp.int32), jnp.asarray(values, float)

    def __call__(self, x: TableLike) -> Float[Array, "*num points"]:
        """The value of each tree at its own points.

        Args:
            x: `[..., points, dimension]`, with the trees' leading axes.

        Returns:
            `[..., points]`.
        """
        x, inner = jnp.asarray(finite(x, "x", may_be_empty=True)), self.coordinates.shape[-1]
        most = 0 if is_traced(self) else int(np.max(np.asarray(self.coordinates), initial=0))
        if x.ndim != self.leaves.ndim + 1 or x.shape[-1] <= most:
            raise ValueError(
                f"x must be [..., points, dimension] after the trees' axes "
                f"{self.leaves.shape[:-1]}, with {most + 1} dimensions or more, but has the "
                f"shape {x.shape}."
            )
        node = jnp.zeros(x.shape[:-1], jnp.int32)
        for _ in range(inner.bit_length()):
            tested = jnp.take_along_axis(self.coordinates, node, axis=-1)
            right = jnp.take_along_axis(x, tested[..., None], axis=-1)[..., 0] > 0
            node = 2 * node + 1 + right.astype(jnp.int32)
        return jnp.take_along_axis(self.leaves, node - inner, axis=-1)
