"""The kinds of random choice behind a case.

Each kind makes a `fresh` value from noise, in JAX for the climb or in NumPy. For shrinking, it
draws `plain` values, lists `simpler` ones, and `fit`s an old value to a case whose sizes have
changed. A value that was another kind's does not fit.
"""

import functools
import math
from collections.abc import Iterator
from fractions import Fraction
from typing import Any, NamedTuple, Protocol, TypeAlias

import jax
import numpy as np

from ..._arguments.tables import conditional, namespace

REACH = 4.0
"""How many standard deviations from 0 the normal numbers may go."""

_DENOMINATORS = 1, 2, 3, 4, 5, 6, 8, 10, 20, 50, 100, 1000, 10**4, 10**6

Sizes: TypeAlias = tuple[int, ...]


class Noise(Protocol):
    def normal(self, sizes: Sizes) -> Any: ...
    def integers(self, low: int, high: int, sizes: Sizes) -> Any: ...


class Random(NamedTuple):
    """Noise on the host, for cases whose sizes may depend on what was drawn."""

    rng: np.random.Generator

    def normal(self, sizes: Sizes) -> np.ndarray:
        return np.asarray(np.clip(self.rng.normal(size=sizes), -REACH, REACH))

    def integers(self, low: int | np.ndarray, high: int | np.ndarray, sizes: Sizes) -> np.ndarray:
        return np.asarray(self.rng.integers(low, high, sizes), np.int32)


class Reals(NamedTuple):
    """Uniform numbers from `low` to `high`, or normal ones."""

    sizes: Sizes
    low: Any = -REACH
    high: Any = REACH
    normal: bool = False

    def fresh(self, noise: Noise) -> Any:
        from scipy.special import erf

        # Uniform numbers come from normal noise too, so that the climb moves one kind of number.
        x = noise.normal(self.sizes)
        if self.normal:
            return x
        share = (1 + (jax.lax.erf if isinstance(x, jax.Array) else erf)(x / math.sqrt(2))) / 2
        return share * (self.high - self.low) + self.low

    def plain(self, noise: Noise) -> np.ndarray | None:
        # Adding 0.0 turns -0.0 into 0.0, which would otherwise count as another case.
        return self.fit(np.asarray(np.round(4 * self.fresh(noise)) / 4 + 0.0))

    def fit(self, old: np.ndarray) -> np.ndarray | None:
        if old.dtype.kind != "f":
            return None
        ends = np.asarray(self.low), np.asarray(self.high)
        return np.clip(_cropped(old, self.sizes), np.minimum(*ends), np.maximum(*ends))

    def simpler(self, value: np.ndarray) -> Iterator[np.ndarray]:
        for place in _places(value.shape):
            for size in _DENOMINATORS:
                for rounded in np.round, np.floor, np.ceil:
                    yield _with(value, place, rounded(value[place] * size) / size + 0.0)

    def cost(self, value: np.ndarray) -> float:
        return _digits(value)


class Laws(NamedTuple):
    """Laws on the last axis."""

    sizes: Sizes
    positive: bool

    def fresh(self, noise: Noise) -> Any:
        """Three in eight are smooth. The rest have the edges at which a conjecture breaks."""
        logits, scale = noise.normal(self.sizes), noise.normal(())
        xp = namespace(logits)
        smooth, tiny = xp.exp(xp.exp(0.7 * scale) * logits), xp.exp(-2 * (scale + REACH))
        style, digits = noise.integers(0, 8, ()), noise.integers(0, 12, self.sizes)
        # Style 3 drops a third of the entries. The later ones have whole weights: up to 3, up to 1
        # twice, and 1 or 2. In style 6, what would be a zero is only nearly so.
        whole = xp.where(style == 4, digits % 4, digits % 2 + (style == 7).astype(np.int32))
        weights = xp.where(style <= 3, smooth, whole.astype(float))
        weights = xp.where((style == 3) & (digits < 4), 0.0, weights)
        lifted = (style == 6) | self.positive | (weights == 0).all(axis=-1, keepdims=True)
        weights = xp.where(lifted & (weights == 0), tiny, weights)
        return weights / weights.sum(axis=-1, keepdims=True)

    def plain(self, noise: Noise) -> np.ndarray:
        return np.asarray(conditional(noise.integers(int(self.positive), 4, self.sizes)))

    def fit(self, old: np.ndarray) -> np.ndarray | None:
        if old.dtype.kind != "f" or not (old > 0 if self.positive else old >= 0).all():
            return None
        # Dividing by a rounded 1 would spoil the fractions.
        if old.shape == self.sizes and (np.abs(old.sum(axis=-1) - 1) < 1e-14).all():
            return old
        return np.asarray(conditional(_cropped(old, self.sizes)))

    def simpler(self, value: np.ndarray) -> Iterator[np.ndarray]:
        for place in _places(value.shape[:-1]):
            rows = value[place]
            yield _with(value, place, 1 / rows.shape[-1])
            for size in _DENOMINATORS:
                # Small entries may round to zero, or be kept positive where the violation needs
                # them.
                for least in (rows > 0,) if self.positive else (np.zeros_like(rows), rows > 0):
                    if (least.sum(axis=-1) <= size).all():
                        yield _with(value, place, _apportioned(rows, size, least) / size)

    def cost(self, value: np.ndarray) -> float:
        return _digits(value)


class Integers(NamedTuple):
    """From `low` to `high - 1`."""

    sizes: Sizes
    low: int
    high: int

    def fresh(self, noise: Noise) -> Any:
        return noise.integers(self.low, self.high, self.sizes)

    plain = fresh

    def fit(self, old: np.ndarray) -> np.ndarray | None:
        if old.dtype.kind != "i":
            return None
        return np.asarray(np.clip(_cropped(old, self.sizes), self.low, self.high - 1), np.int32)

    def simpler(self, value: np.ndarray) -> Iterator[np.ndarray]:
        """Toward 0, or the end that is nearest to it, by steps that halve."""
        for place in _places(value.shape):
            gap = value[place].astype(np.int64) - self._plainest
            while gap.any():
                yield _with(value, place, value[place] - gap)
                gap = np.sign(gap) * (np.abs(gap) // 2)

    def cost(self, value: np.ndarray) -> float:
        return float(np.abs(value.astype(np.int64) - self._plainest).sum())

    @property
    def _plainest(self) -> int:
        return min(max(self.low, 0), self.high - 1)


Kind: TypeAlias = Reals | Laws | Integers


@functools.lru_cache(2**12)  # Shrinking changes one number of a case at a time.
def as_fraction(x: float) -> Fraction | None:
    """The simple fraction that rounds to this float, if there is one."""
    if not math.isfinite(x):
        return None
    near = Fraction(x).limit_denominator(_DENOMINATORS[-1])
    return near if float(near) == x else None


def _digits(value: np.ndarray) -> float:
    """About how many digits it takes to write the numbers down."""
    found = map(as_fraction, value.ravel().tolist())
    return math.fsum(
        32 if x is None else math.log10(abs(x.numerator) + x.denominator) for x in found
    )


def _places(sizes: Sizes) -> list[Any]:
    """All at once, which keeps ties, and then one at a time."""
    return [..., *(np.ndindex(sizes) if math.prod(sizes) > 1 else ())]


def _with(value: np.ndarray, place: Any, part: Any) -> np.ndarray:
    changed = np.array(value)
    changed[place] = part
    return changed


def _cropped(old: np.ndarray, sizes: Sizes) -> np.ndarray:
    """An axis that has grown repeats itself."""
    if old.ndim != len(sizes) or not old.size:
        return np.resize(old, sizes)
    return old[np.ix_(*(np.arange(x) % y for x, y in zip(sizes, old.shape, strict=True)))]


def _apportioned(rows: np.ndarray, total: int, least: np.ndarray) -> np.ndarray:
    """Whole numbers in proportion to each row, with this total, by the largest remainders."""
    wanted = np.maximum(rows * total - least, 0)
    spare = total - least.sum(axis=-1, keepdims=True)
    wanted = wanted * spare / np.maximum(wanted.sum(axis=-1, keepdims=True), 1e-300)
    whole = np.floor(wanted)
    # The argsort of an argsort is each entry's rank, here by the largest remainder.
    ranks = np.argsort(np.argsort(whole - wanted, axis=-1, kind="stable"), axis=-1)
    return least + whole + (ranks < spare - whole.sum(axis=-1, keepdims=True))
