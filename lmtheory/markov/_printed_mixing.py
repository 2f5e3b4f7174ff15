"""Definition 3 of Snoeck (2025) as printed, which conditions on a window and not on the context."""

from functools import cached_property

import numpy as np
from jaxtyping import Float

from .._arguments.limits import check_size
from ._chain import Analysis
from ._mixing import TIE, Mixing, Powers
from ._shift import MAX_ENTRIES, MAX_WORK, STEP_OVERHEAD, NotConverged, next_windows

_BLOCK = 2**17


class PrintedMixing:
    """The largest TV between pi W and the window that starts t tokens after a given window.

    If a window holds the whole context, every window is conditioned on. If not, what follows it
    depends on the text's start, which is taken as stationary; windows of probability zero are left
    out; and the distance can rise again, so every t is tried in turn.
    """

    def __init__(self, analysis: Analysis, window_law: Float[np.ndarray, " *window"]) -> None:
        self._analysis, self._law, self._length = analysis, window_law, window_law.ndim
        size, self._vocab_size = analysis.table.shape
        shape = max(size, window_law.size), window_law.size
        check_size(shape, "Definition 3's table", "Lower n, or use mixing_time.", MAX_ENTRIES // 2)
        self._stationary, self._powers = analysis.laws, Powers(analysis)
        self._mixing = Mixing(analysis, window_law)
        self._given = np.flatnonzero((window_law.ravel() > 0) | (window_law.size >= size))

    def time(self, xi: float) -> int:
        early = np.flatnonzero(self._overlapping <= xi * TIE)
        if len(early):
            return int(early[0])
        if self._law.size >= len(self._stationary):
            return self._length + self._mixing.time(xi)
        return self._length + self._scan(xi * TIE)

    @cached_property
    def _overlapping(self) -> Float[np.ndarray, " time"]:
        """The distances while the two windows share tokens: 1 minus the mass in common."""
        law, possible, distances = self._law.ravel(), self._given, []
        for time in range(self._length):
            new = self._vocab_size**time
            following = np.ones((len(self._stationary), 1))
            if time:
                following = next_windows(self._analysis.table, time, np.arange(new))
            later = law.reshape(-1, new)[possible % (len(law) // new)]
            common = np.minimum(self._given_window(following), later).sum(axis=1)
            distances.append(1 - common.min())
        return np.array(distances)

    def _given_window(self, values: np.ndarray) -> Float[np.ndarray, "window column"]:
        """The mean of a function of the context, given each possible window that ends there."""
        law, possible, size = self._law.ravel(), self._given, len(self._stationary)
        if len(law) >= size:
            return values[possible % size]
        weights = self._stationary.reshape(-1, len(law))
        sums = np.einsum("ow,owc->wc", weights, values.reshape(*weights.shape, -1))
        return sums[possible] / weights.sum(axis=0)[possible, None]

    def _scan(self, xi: float) -> int:
        """The first gap with a distance of at most xi. A small chain tries a block at a time."""
        values, windows = np.hstack(list(self._mixing.deviations())), self._law.size
        time, together, work = 0, 1, 0
        most = self._analysis.max_steps
        while work < MAX_WORK if most is None else time <= most:
            gaps = np.abs(self._given_window(values)).reshape(-1, together, windows)
            for found in np.flatnonzero(np.einsum("utw->ut", gaps).max(axis=0) / 2 <= xi)[:1]:
                return time + int(found)
            later = self._powers.apply(values, together)
            if values.size < _BLOCK and len(values) <= 256:
                values, together = np.hstack([values, later]), 2 * together
            else:
                values, time = later, time + together
            work += values.size * (self._vocab_size + 4) + STEP_OVERHEAD
        raise NotConverged(
            f"Definition 3 is not met in the first {time:,} steps, which must be tried one by one. "
            "Give the Source a larger max_steps, or use mixing_time."
        )
