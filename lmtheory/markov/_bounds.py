"""How long a text must be for empirical risk to be trusted, and how far a given text can be."""

import bisect
import math
from collections.abc import Callable
from typing import Literal, NamedTuple, TypeAlias, get_args

import numpy as np

from .._arguments.limits import check_size, choice, count, positive, require
from ._all_windows import martingale
from ._hypotheses import covers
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

Method: TypeAlias = Literal["corrected", "all windows", "printed", "printed with tau"]


class Guarantee(NamedTuple):
    """With probability 1 - delta, every hypothesis's two risks are within `accuracy`.

    The empirical risk is that of `windows(text, n, gap=gap)` under the methods "corrected" and
    "all windows", with the loss "brier" or "shifted". The text may start in any context.
    """

    tokens: int | float
    """The length of the text, or `inf` if no length is enough."""
    accuracy: float
    """`inf` if nothing below the loss's range, 2, is promised."""
    gap: int | float | None
    """The mixing time that is used: tau, or the paper's T. None if all windows are taken."""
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
    c = V^(n+1) ln 2 + ln(1 / delta). For a class of pseudo-dimension d, c is about d n ln V, and
    the bound gains a small term for rounding the losses. The best that applies is used.

    Args:
        source: The target.
        n: The hypotheses' context length.
        accuracy: The largest deviation allowed, below 2.
        delta: The probability of failure.
        class_size: |G|, if the class is finite.
        method: "corrected", or "all windows", which drops no window, covers periodic sources and
            for a small n needs fewer tokens. Its source may have 4,096 contexts. "printed" is
            Theorem 4 of Snoeck (2025) with `Source.printed_mixing_time`, which fails if m > n + 1,
            and "printed with tau" puts tau in place of its T. Those two are for two tokens, and
            their constants, from Kearns and Schapire, have not been checked.
        dimension: The pseudo-dimension d of the losses, or any number above it. For logistic models
            of n bits it is n + 1. The printed methods take log2(`class_size`) by default.

    Returns:
        The length, with the gap and the blocks that give it.
    """
    problem = _Problem(source, n, delta, class_size, method, dimension)
    if not 1e-9 <= positive(accuracy, "accuracy") < RANGE:
        raise ValueError(f"accuracy must lie between 1e-9 and {RANGE:g}, but is {accuracy}.")
    if method == "all windows":
        at = problem.all_windows()
        lengths = range(n + 1, 2**63 - 1)
        # The accuracy only improves with the length, so the first length that is enough is
        # bisected.
        first = bisect.bisect_left(lengths, True, key=lambda tokens: at(tokens) <= accuracy)
        tokens = lengths[first] if first < len(lengths) else math.inf
        return Guarantee(tokens, accuracy, None, 0.0, method)
    if method != "corrected":
        return problem.printed(accuracy)
    room = accuracy / RANGE
    # A shorter gap leaves no room for the sampling error. Once xi is a thousandth of the room, a
    # longer gap has next to nothing to gain.
    least, most = source.mixing_time(n, room), source.mixing_time(n, max(room / 1000, LEAST_XI))
    best = Guarantee(math.inf, accuracy, math.inf, room, method)
    for gap, xi in problem.curve(least, most):
        if xi < room:
            tokens = problem.covers.blocks(room, xi) * (gap + n + 1)
            best = min(best, Guarantee(tokens, accuracy, gap, xi, method), key=lambda x: x.tokens)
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
    """The accuracy that a text of this length gives: the inverse of `tokens_for`.

    Args:
        source: The source of the text.
        n: The tokens of context that a predictor reads.
        tokens: The length of the text.
        delta: The share of texts for which the guarantee may fail.
        class_size: As in `tokens_for`.
        method: As in `tokens_for`.
        dimension: As in `tokens_for`.

    Returns:
        The accuracy, with the gap and the blocks that give it.
    """
    problem = _Problem(source, n, delta, class_size, method, dimension)
    if count(tokens, "tokens", 1) > 10**18:
        raise ValueError("tokens is above the limit of 10^18.")
    if method == "all windows":
        return Guarantee(tokens, problem.all_windows()(tokens), None, 0.0, method)
    best = Guarantee(tokens, math.inf, math.inf, 1.0, method)
    if method != "corrected":
        low, high = math.sqrt(256 / tokens), RANGE  # The formula has 256 / accuracy^2 in it.
        if problem.printed(high).tokens > tokens:
            return best
        while high > low * (1 + 1e-12):
            middle = math.sqrt(low * high)
            low, high = (middle, high) if problem.printed(middle).tokens > tokens else (low, middle)
        return problem.printed(high)._replace(tokens=tokens)
    negligible = min(max(problem.spaced(tokens, 0.0) / RANGE / 1000, LEAST_XI), 1.0)
    try:
        most = source.mixing_time(n, negligible)
    except NotConverged:  # The gaps that fit in the text may still be within reach.
        most = tokens
    for gap, xi in problem.curve(0, most if most == math.inf else min(most, tokens - n - 1)):
        if gap + n + 1 > tokens:
            break
        accuracy = problem.spaced(tokens // (gap + n + 1), xi)
        if accuracy < min(best.accuracy, RANGE):
            best = Guarantee(tokens, accuracy, gap, xi, method)
    return best


def tokens_to_learn(
    source: Source,
    n: int,
    excess: float,
    delta: float,
    *,
    class_size: int | None = None,
    method: Literal["all windows", "corrected"] = "all windows",
    dimension: int | None = None,
) -> Guarantee:
    """The length of text from which minimising the empirical risk learns the source.

    This is M_0 of Definition 1 of Snoeck (2025): with probability 1 - delta, the minimiser's risk
    is within `excess` of the least in its class.

    Args:
        source: The source of the text.
        n: The tokens of context that a hypothesis reads.
        excess: How far above the least risk the minimiser's may be.
        delta: The share of texts for which the guarantee may fail.
        class_size: As in `tokens_for`.
        method: As in `tokens_for`.
        dimension: As in `tokens_for`.

    Returns:
        The guarantee for an accuracy of `excess / 2`, which implies that. Its `tokens` is M_0.
    """
    choice(method, "method", "all windows", "corrected")
    if not 2e-9 <= positive(excess, "excess") <= RANGE:
        raise ValueError(f"excess must lie between 2e-9 and {RANGE:g}, but is {excess}.")
    return tokens_for(
        source, n, excess / 2, delta, class_size=class_size, method=method, dimension=dimension
    )


def printed_blocks(dimension: int, accuracy: float, delta: float) -> float:
    """The second factor of Theorem 4's length."""
    logs = 2 * dimension * math.log(32 * math.e / accuracy) + math.log(18 / delta)
    return 256 / accuracy**2 * logs + 1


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
        self.method = choice(method, "method", *get_args(Method))
        if self.delta >= 1:
            raise ValueError(f"delta must lie between 0 and 1, but is {delta}.")
        class_size = None if class_size is None else count(class_size, "class_size", 1)
        dimension = None if dimension is None else count(dimension, "dimension")
        check_size((self.n,), "A context", "Lower n.", 2**20)
        self.covers = covers(source.vocab_size, self.n, self.delta, class_size, dimension)
        if method in ("corrected", "all windows"):
            return
        if source.vocab_size != 2:
            raise ValueError(f"Theorem 4 is for 2 tokens, and this source has {source.vocab_size}.")
        if dimension is None and class_size is not None:
            # It takes 2^d hypotheses to shatter d points.
            dimension = class_size.bit_length() - 1
        if dimension is None:
            raise ValueError("Theorem 4 needs dimension, or class_size to bound it.")
        self.dimension = dimension

    def spaced(self, blocks: int, xi: float) -> float:
        """The accuracy of so many windows, each within xi of stationary."""
        # That holds given the whole past, so Azuma's inequality applies, and then a union bound.
        return RANGE * self.covers.deviation(lambda c: xi + np.sqrt(c / (2 * blocks)))

    def all_windows(self) -> Callable[[int], float]:
        """The accuracy for each length of text."""
        if len(self.source.chain.periods) > 1:
            return lambda _: math.inf
        constants = martingale(self.source, self.n)

        def accuracy(tokens: int) -> float:
            windows = max(tokens - self.n, 1)
            found = RANGE * self.covers.deviation(lambda c: constants.deviation(float(windows), c))
            return found if tokens > self.n and found < RANGE else math.inf

        return accuracy

    def printed(self, accuracy: float) -> Guarantee:
        # Theorem 4's own choice of xi.
        source, xi = self.source, accuracy * self.delta / 6
        if xi < LEAST_XI:
            raise ValueError(
                f"Theorem 4 needs accuracy * delta / 6 to be at least {LEAST_XI}. Raise delta."
            )
        mixing = source.printed_mixing_time if self.method == "printed" else source.mixing_time
        gap = mixing(self.n, xi)
        blocks = printed_blocks(self.dimension, accuracy, self.delta)
        tokens = max(source.order, self.n + 1 + gap) * blocks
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
