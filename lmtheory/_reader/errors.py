"""What is raised when no task can produce the evidence."""

import contextlib
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
from jaxtyping import Array, Bool

from .._arguments.tables import is_traced
from .._text.tokens import locate


class ImpossibleEvidence(ValueError):
    """The evidence has probability zero, so there is nothing to condition on.

    Attributes:
        sequence: The batch index of the first such sequence, `()` if there is no batch.
        position: The index of its first impossible token, where there is one.
        token: That token's id.
    """

    def __init__(
        self,
        message: str,
        sequence: tuple[int, ...] = (),
        position: int | None = None,
        token: int | None = None,
    ) -> None:
        super().__init__(message)
        self.sequence, self.position, self.token = sequence, position, token


@contextlib.contextmanager
def no_marking(advice: str = "") -> Iterator[None]:
    """For a call that has no `throw=False` to offer for impossible evidence, but this advice."""
    try:
        yield
    except ImpossibleEvidence as error:
        # This must match the wording of `raise_if_impossible`.
        cause = str(error).partition(" With throw=False")[0]
        where = error.sequence, error.position, error.token
        raise ImpossibleEvidence(f"{cause} {advice}".rstrip(), *where) from None


def require_no_nan(log_evidence: Any) -> None:
    """A posterior would otherwise call the sequence possible, and name a dominant task."""
    if not is_traced(log_evidence) and np.isnan(np.asarray(log_evidence)).any():
        raise ValueError(
            "A task gave NaN as the log-probability of a step. Look in its law for a variance of 0 "
            "or less, for 0 / 0, or for NaN among its arrays."
        )


def raise_if_impossible(
    possible: Bool[Array, " *batch"] | np.ndarray,
    culprit: Callable[[tuple[int, ...]], tuple[int, int, bool]],
    vocabulary: tuple[str, ...],
    subject: str = "No task can",
) -> None:
    """Raise for the first impossible sequence.

    `culprit` finds the position and the token at fault, and whether `eos` came just before.
    """
    if is_traced(possible) or np.asarray(possible).all():
        return
    sequence = tuple(int(i) for i in np.argwhere(~np.asarray(possible))[0])
    position, token, ended = culprit(sequence)
    cause = ", because the text has ended with eos" if ended else ""
    raise ImpossibleEvidence(
        f"{subject} produce the token {vocabulary[token]!r} (id {token}) at "
        f"{locate([*sequence, position])}{cause}. With throw=False, impossible sequences are "
        "marked and the others are answered.",
        sequence,
        position,
        token,
    )
