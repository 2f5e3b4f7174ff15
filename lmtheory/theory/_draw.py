"""The random choices behind a case, kept so that a search can move them."""

from collections.abc import Callable, Sequence
from typing import Any, final

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, ArrayLike, Float, Int

from .._arguments.limits import count

Shape = int | Sequence[int]
Noise = tuple[Any, Any]
"""The standard normal numbers and the integers behind one case, or behind a batch."""

REACH = 4.0
"""How many standard deviations from 0 the normal numbers may go."""


@final
class Draw:
    """What a generator of cases draws from.

    Real draws are smooth functions of normal numbers, and a search moves those. So a case stays
    among those that the generator can give, however it is moved.
    """

    def __init__(self, noise: Noise | None) -> None:
        self._noise, self._reals = noise, 0
        self._ranges: list[tuple[int, int]] = []

    def normal(self, shape: Shape = ()) -> Float[Array, "..."]:
        """Standard normal numbers, cut off at 4 on each side.

        Args:
            shape: The shape of the result.

        Returns:
            The numbers.
        """
        sizes, first = _sizes(shape), self._reals
        self._reals += int(np.prod(sizes, dtype=int))
        if self._noise is None:
            return jnp.zeros(sizes)
        return self._noise[0][first : self._reals].reshape(sizes)

    def uniform(self, low: ArrayLike = 0.0, high: ArrayLike = 1.0, shape: Shape = ()) -> Array:
        """Numbers between `low` and `high`.

        Args:
            low: The least value.
            high: The greatest.
            shape: The shape of the result.

        Returns:
            The numbers.
        """
        share = (1 + jax.lax.erf(self.normal(shape) / np.sqrt(2))) / 2
        return share * (jnp.asarray(high) - low) + low

    def log_law(self, shape: Shape) -> Float[Array, "..."]:
        """The logs of `law`.

        Args:
            shape: The shape of the result.

        Returns:
            Log-probabilities.
        """
        if not _sizes(shape):
            raise ValueError("A law needs at least one axis, for its outcomes.")
        return jax.nn.log_softmax(jnp.exp(0.7 * self.normal()) * self.normal(shape))

    def law(self, shape: Shape) -> Float[Array, "..."]:
        """Laws on the last axis, from nearly uniform in some cases to nearly certain in others.

        Args:
            shape: The shape of the result.

        Returns:
            Probabilities.
        """
        return jnp.exp(self.log_law(shape))

    def integers(self, low: int, high: int, shape: Shape = ()) -> Int[Array, "..."]:
        """Uniform int32 from `low` to `high - 1`. A search does not move them.

        Args:
            low: The least value.
            high: One more than the greatest.
            shape: The shape of the result.

        Returns:
            The numbers.
        """
        low = count(low, "low", -(2**31))
        if (high := count(high, "high", low + 1)) > 2**31:
            raise ValueError(f"high is {high:,}, and the limit for int32 is 2^31.")
        sizes, first = _sizes(shape), len(self._ranges)
        self._ranges += [(low, high)] * int(np.prod(sizes, dtype=int))
        if self._noise is None:
            return jnp.full(sizes, low, jnp.int32)
        return self._noise[1][first : len(self._ranges)].reshape(sizes)


def sampler(generate: Callable[[Draw], Any]) -> tuple[int, Callable[[int, int], Noise]]:
    """How many numbers a case takes, and a function from a seed and a count to their noise."""
    draw = Draw(None)

    def trace() -> None:  # A dry run counts the draws. Its case need not be a result for JAX.
        generate(draw)

    jax.eval_shape(trace)
    size, ranges = draw._reals, draw._ranges  # noqa: SLF001  (users see no counts)
    low, high = np.array(ranges, np.int64).reshape(-1, 2).T

    def sample(seed: int, num: int) -> Noise:
        rng = np.random.default_rng(seed)
        reals = np.clip(rng.normal(size=(num, size)), -REACH, REACH)
        return reals, rng.integers(low, high, (num, len(low))).astype(np.int32)

    return size + len(low), sample


def _sizes(shape: Shape) -> tuple[int, ...]:
    sizes = shape if isinstance(shape, Sequence) else [shape]
    return tuple(count(size, "A size in shape") for size in sizes)
