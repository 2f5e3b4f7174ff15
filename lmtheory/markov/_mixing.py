"""How fast the law of a later window forgets the context."""

import itertools
import math
from collections.abc import Iterator, Sequence

import numpy as np
from jaxtyping import Float

from .._arguments.limits import check_size
from ._chain import Analysis
from ._shift import MAX_DENSE, MAX_WORK, STEP_OVERHEAD, NotConverged, next_windows

LEAST_XI = 1e-12
MAX_TIME = 2**62
TIE = 1 + 2e-15
"""xi is multiplied by this, so that rounding does not decide a tie."""

_WORKING = 2**24
_MANY_TOKENS = 16
"""The size of vocabulary from which a step is made of dense products."""
_MATMUL_GAIN = 16
"""How many times faster a dense multiplication is than a sparse one."""
_TRAFFIC = 8
"""What reading and writing one entry costs a step, in sparse multiplications."""
_MOST_KEPT = 8 * _WORKING


class Powers:
    """Q^t applied to columns: a step at a time, or by squaring where that is cheaper."""

    def __init__(self, analysis: Analysis) -> None:
        self._analysis, self._squares = analysis, {}
        self.size = len(analysis.table)

    def step_cost(self, columns: int) -> int:
        table = self._analysis.table
        gain = _MATMUL_GAIN if table.shape[1] >= _MANY_TOKENS else 1
        return table.size * columns // gain + STEP_OVERHEAD

    def most_steps(self, columns: int) -> int:
        """How far an iteration may go one step at a time."""
        default = max(MAX_WORK // self.step_cost(columns), 64)
        return default if self._analysis.max_steps is None else self._analysis.max_steps

    def apply(self, values: np.ndarray, steps: int) -> np.ndarray:
        if self._by_steps(steps, values.shape[1]):
            for _ in range(steps):
                values = self._step(values)
            return values
        for bit in range(steps.bit_length()):
            if steps >> bit & 1:
                values = self.square(bit) @ values
        return values

    def along(self, values: np.ndarray, times: list[int]) -> Iterator[np.ndarray]:
        """`apply` at each of the increasing times."""
        together = 4 * _WORKING // values.size
        all_kept = times[-1].bit_length() * self.size**2 <= _MOST_KEPT
        if all_kept or together < 16 or self._by_steps(times[-1], values.shape[1], len(times)):
            for before, time in itertools.pairwise([0, *times]):
                yield (values := self.apply(values, time - before))
            return
        # Large squares are not all kept, so each serves many times before the next is made.
        for start in range(0, len(times), together):
            some = np.array(times[start : start + together])
            stack = np.repeat(values[:, None], len(some), axis=1)
            for bit in range(int(some[-1]).bit_length()):
                chosen = np.flatnonzero(some >> bit & 1)
                stack[:, chosen] = np.tensordot(self.square(bit), stack[:, chosen], 1)
            yield from stack.swapaxes(0, 1)

    def _step(self, values: np.ndarray) -> Float[np.ndarray, "context column"]:
        """Q @ values. With many tokens, a batch of dense V x V products is the faster way."""
        size, vocab_size = self._analysis.table.shape
        if vocab_size < _MANY_TOKENS or size == 1:
            return self._analysis.matrix @ values
        # The contexts (a, r) that share r all move to the contexts (r, v): one V x V block.
        blocks = self._analysis.table.reshape(vocab_size, -1, vocab_size).swapaxes(0, 1)
        result = np.empty((vocab_size, len(blocks), values.shape[1]))
        np.matmul(blocks, values.reshape(len(blocks), vocab_size, -1), out=result.swapaxes(0, 1))
        return result.reshape(size, -1)

    def _by_steps(self, steps: int, columns: int, times: int = 1) -> bool:
        missing = sum(bit not in self._squares for bit in range(steps.bit_length()))
        widths = missing * self.size + times * steps.bit_count() * columns
        squaring = widths * self.size**2 // _MATMUL_GAIN + steps.bit_length() * STEP_OVERHEAD
        stepping = steps * (self.step_cost(columns) + _TRAFFIC * self.size * columns)
        return self.size > MAX_DENSE or stepping <= squaring

    def square(self, bit: int) -> Float[np.ndarray, "context context"]:
        """Q^(2^bit). Rows are scaled back to 1, or rounding would outgrow a small leak."""
        if bit not in self._squares:
            half = self.square(bit - 1) if bit else None
            power = self._analysis.matrix.toarray() if half is None else half @ half
            power /= power.sum(axis=1, keepdims=True)
            if (len(self._squares) + 1) * power.size > _MOST_KEPT:
                # Keep every eighth and the newest, from which any other is soon made again.
                kept = {k: x for k, x in self._squares.items() if k % 8 == 0 or 0 < bit - k < 4}
                self._squares = kept
            self._squares[bit] = power
        return self._squares[bit]


class Mixing:
    """d(t) = max over s of TV((Q^t W)(s, .), pi W), for windows of `length` tokens.

    It never grows with t.
    """

    def __init__(self, analysis: Analysis, window_law: Float[np.ndarray, " *window"]) -> None:
        self._table, self._powers = analysis.table, Powers(analysis)
        self._length, self._law, self._known = window_law.ndim, window_law.ravel(), {}
        shape = len(self._table), len(self._law)
        check_size(shape, "The laws of a window from every context", "Lower n.", 2**28)
        self._can_square = len(self._table) <= MAX_DENSE
        self._horizon = MAX_TIME if self._can_square else self._powers.most_steps(len(self._law))

    def distances(self, times: Sequence[int]) -> Float[np.ndarray, " time"]:
        missing = sorted(set(times) - set(self._known))
        if missing and missing[-1] > self._horizon:
            raise self._too_slow()
        together = max(_WORKING // len(self._table), 1)
        for start in range(0, len(missing), together):
            self._measure(missing[start : start + together])
        return np.array([self._known[time] for time in times])

    def time(self, xi: float) -> int:
        """The least t with d(t) <= xi: by doubling, and then by cutting the bracket."""
        xi *= TIE
        while True:  # Each pass starts again from t = 0, so it takes many times at once.
            low = max((t for t, d in self._known.items() if d > xi), default=-1)
            high = min((t for t, d in self._known.items() if d <= xi and t > low), default=None)
            if high == low + 1:
                return low + 1
            if self._can_square and len(self._table) * len(self._law) <= _WORKING:
                return self._descend(xi)
            if high is None and low >= self._horizon:
                raise self._too_slow()
            last = min(max(2 * low + 1, 7), self._horizon) if high is None else high - 1
            self.distances(sorted({low + 1 + (last - low - 1) * k // 15 for k in range(16)}))

    def deviations(self) -> Iterator[Float[np.ndarray, "context window"]]:
        """W - pi W, as many columns at a time as fit."""
        together = max(_WORKING // (2 * len(self._table)), 1)
        for start in range(0, len(self._law), together):
            windows = np.arange(start, min(start + together, len(self._law)))
            # Q keeps a constant column as it is, so pi W can be taken off first. Small distances
            # then do not come from a difference of large numbers.
            yield next_windows(self._table, self._length, windows) - self._law[windows]

    def _descend(self, xi: float) -> int:
        """Keeps the columns at the last time known to be too early, and jumps by powers of two."""
        values, time, jump, growing = np.hstack(list(self.deviations())), 0, 1, True
        if self._distance(values) <= xi:
            return 0
        while jump:
            if time >= MAX_TIME:
                raise self._too_slow()
            later = self._powers.apply(values, jump)
            if self._distance(later) > xi:
                values, time = later, time + jump
            else:
                growing = False
            jump = 2 * jump if growing else jump // 2
        return time + 1

    def _distance(self, deviations: np.ndarray) -> float:
        return float(np.abs(deviations).sum(axis=1).max() / 2)

    def _measure(self, times: list[int]) -> None:
        totals = np.zeros((len(times), len(self._table)))
        for values in self.deviations():
            for total, later in zip(totals, self._powers.along(values, times), strict=True):
                total += np.einsum("cw->c", np.abs(later))
        distances = totals.max(axis=1) / 2
        self._known |= dict(zip(times, distances.tolist(), strict=True))

    def _too_slow(self) -> NotConverged:
        if self._can_square:
            return NotConverged(f"Times are followed up to 2^{math.log2(MAX_TIME):.0f} steps.")
        return NotConverged(
            f"This needs more than {self._horizon:,} steps, and squaring takes at most "
            f"{MAX_DENSE:,} contexts. Give the Source a larger max_steps."
        )
