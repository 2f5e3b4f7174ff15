"""How long a text must be for empirical risk to be trusted, and how far a given text can be."""

import bisect
import math
from typing import Literal, NamedTuple, TypeAlias

import numpy as np

from .._numerics.limits import choice, count, positive, require
from ._mixing import LEAST_XI
from ._shift import NotConverged
from ._source import Source

RANGE = 2.0
"""The range of the Brier loss and of the paper's. A larger deviation is impossible."""

_GAPS = [
    *range(128),
    *(digits << shift for shift in range(2, 57) for digits in range(32, 64)),
    2**62,
]
"""Every short gap, and then steps of at most 3%."""

Method: TypeAlias = Literal["corrected", "printed", "printed with tau"]


class Guarantee(NamedTuple):
    """With probability 1 - delta, every hypothesis's two risks are within `accuracy`.

    The empirical risk is that of `windows(text, n, gap=gap)` under the "corrected" method, with the
    loss "brier" or "shifted". The text may start in any context.
    """

    tokens: int | float
    """The length of the text, or `inf` if no length is enough."""
    accuracy: float
    """`inf` if nothing below the loss's range, 2, is promised."""
    gap: int | float
    """The mixing time that is used: tau, or the paper's T."""
    xi: float
    """How far from stationary each window may be."""
    method: str


def tokens_for(
    source: Source,
    n: int,
    accuracy: float,
    delta: float,
    *,
    class_size: int | None = None,
    method: Method = "corrected",
    dimension: int | None = None,
) -> Guarantee:
    """The length of text that gives an accuracy.

    The corrected bound is `2 * (xi + sqrt(c / (2 M)))` for M blocks of tau(xi) + n + 1 tokens, with
    xi chosen to make the text short. For a finite class c = ln(2 |G| / delta), and for any class
    c = V^(n+1) ln 2 + ln(1 / delta).

    Args:
        source: The target.
        n: The hypotheses' context length.
        accuracy: The largest deviation allowed, below 2.
        delta: The probability of failure.
        class_size: |G|, if the class is finite. The smaller of the two c is used.
        method: "corrected". "printed" is Theorem 4 of Snoeck (2025) as printed, which fails if
            m > n + 1, and "printed with tau" puts tau in place of its T. Both are for two tokens,
            and their constants, from Kearns and Schapire, have not been checked.
        dimension: The pseudo-dimension d of the losses, for the printed methods. By default it is
            log2(`class_size`), which bounds it.
    """
    problem = _Problem(source, n, delta, class_size, method, dimension)
    if not 1e-9 <= positive(accuracy, "accuracy") < RANGE:
        raise ValueError(f"accuracy must lie between 1e-9 and {RANGE:g}, but is {accuracy}.")
    if method != "corrected":
        return problem.printed(accuracy)
    room = accuracy / RANGE
    least, most = source.mixing_time(n, room), source.mixing_time(n, max(room / 1000, LEAST_XI))
    best = Guarantee(math.inf, accuracy, math.inf, room, method)
    for gap, xi in problem.curve(least, most):
        if xi < room:
            blocks = math.ceil(problem.complexity / (2 * (room - xi) ** 2))
            best = min(best, Guarantee(blocks * (gap + n + 1), accuracy, gap, xi, method))
    return best


def accuracy_for(
    source: Source,
    n: int,
    tokens: int,
    delta: float,
    *,
    class_size: int | None = None,
    method: Method = "corrected",
    dimension: int | None = None,
) -> Guarantee:
    """The accuracy that a text of this length gives: the inverse of `tokens_for`."""
    problem = _Problem(source, n, delta, class_size, method, dimension)
    if count(tokens, "tokens", 1) > 10**18:
        raise ValueError("tokens is above the limit of 10^18.")
    best = Guarantee(tokens, math.inf, math.inf, 1.0, method)
    if method != "corrected":
        low, high = math.sqrt(256 / tokens), RANGE  # The formula has 256 / accuracy^2 in it.
        if problem.printed(high).tokens > tokens:
            return best
        while high > low * (1 + 1e-12):
            middle = math.sqrt(low * high)
            low, high = (middle, high) if problem.printed(middle).tokens > tokens else (low, middle)
        return problem.printed(high)._replace(tokens=tokens)
    negligible = min(max(math.sqrt(problem.complexity / (2 * tokens)) / 1000, LEAST_XI), 1.0)
    try:
        most = source.mixing_time(n, negligible)
    except NotConverged:  # The gaps that fit in the text may still be within reach.
        most = tokens
    for gap, xi in problem.curve(0, most if most == math.inf else min(most, tokens - n - 1)):
        if gap + n + 1 > tokens:
            break
        accuracy = RANGE * (xi + math.sqrt(problem.complexity / (2 * (tokens // (gap + n + 1)))))
        if accuracy < min(best.accuracy, RANGE):
            best = Guarantee(tokens, accuracy, gap, xi, method)
    return best


class _Problem:
    """The checked arguments that both directions share."""

    def __init__(
        self,
        source: Source,
        n: int,
        delta: float,
        class_size: int | None,
        method: str,
        dimension: int | None,
    ) -> None:
        require(source, Source, "source")
        self.source, self.n, self.delta = source, count(n, "n"), positive(delta, "delta")
        self.method = choice(method, "method", "corrected", "printed", "printed with tau")
        if self.delta >= 1:
            raise ValueError(f"delta must lie between 0 and 1, but is {delta}.")
        log_events = math.pow(
            source.vocab_size, min(self.n + 1, 600 / math.log1p(source.vocab_size))
        )
        log_events *= math.log(2)
        if class_size is not None:
            class_size = count(class_size, "class_size", 1)
            log_events = min(log_events, math.log(2 * class_size))
        self.complexity = log_events - math.log(self.delta)
        if method == "corrected":
            if dimension is not None:
                raise ValueError(
                    "dimension is for the printed methods. Pass class_size, or neither."
                )
            return
        if source.vocab_size != 2:
            raise ValueError(f"Theorem 4 is for 2 tokens, and this source has {source.vocab_size}.")
        if dimension is None and class_size is not None:
            dimension = class_size.bit_length() - 1
        if dimension is None:
            raise ValueError("Theorem 4 needs dimension, or class_size to bound it.")
        self.dimension = count(dimension, "dimension")

    def printed(self, accuracy: float) -> Guarantee:
        source, xi = self.source, accuracy * self.delta / 6
        if xi < LEAST_XI:
            raise ValueError(
                f"Theorem 4 needs accuracy * delta / 6 to be at least {LEAST_XI}. Raise delta."
            )
        mixing = source.printed_mixing_time if self.method == "printed" else source.mixing_time
        gap = mixing(self.n, xi)
        logs = 2 * self.dimension * math.log(32 * math.e / accuracy) + math.log(18 / self.delta)
        tokens = max(source.order, self.n + 1 + gap) * (256 / accuracy**2 * logs + 1)
        return Guarantee(
            tokens if gap == math.inf else math.ceil(tokens), accuracy, gap, xi, self.method
        )

    def curve(self, least: int | float, most: int | float) -> list[tuple[int, float]]:
        """Gaps to try, with their exact xi. Both directions share one grid, so that they agree."""
        if not least <= most < math.inf:
            return []
        gaps = _GAPS[bisect.bisect_left(_GAPS, least) : bisect.bisect_left(_GAPS, most) + 1]
        distances = self.source.mixing_curve(self.n, np.array(gaps))
        return list(zip(gaps, distances.tolist(), strict=True))
