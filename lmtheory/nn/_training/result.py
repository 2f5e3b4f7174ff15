"""What `train` returns, and raises."""

from dataclasses import dataclass, field
from typing import Any, final

import numpy as np
from jaxtyping import Float


@final
@dataclass(frozen=True, eq=False)
class Training:
    """A run, finished or not. `lt.save` writes it as a checkpoint that `train` can resume.

    Where `train` was given a list of models, `model` and each snapshot are tuples.
    """

    model: Any = field(repr=False)
    step: int
    """The number of steps taken."""
    history: dict[str, np.ndarray] = field(repr=False)
    """A table, measured on fixed documents: `step`, `loss` and, given a reference, `kl`, both in
    nats for each token. For regression it has `loss` and `distance`, the mean squared error from y
    and from the posterior mean, over the dimension unless the tasks are trees. For classification
    it has `loss`, `accuracy` and `kl`. With several models, `run` says which.
    In a run that was continued, `stage` counts the calls of `train`, from 0."""
    losses: Float[np.ndarray, "*run step"] = field(repr=False)
    """The cross-entropy of each step's batch, before that step."""
    snapshots: dict[int, Any] = field(repr=False)
    """The model after each step that `snapshots` asked for."""
    optimizer_state: dict[str, np.ndarray] = field(repr=False)
    """optax's arrays, by their path."""
    settings: dict[str, Any] = field(repr=False)
    """What must be the same for the run to be resumed."""
    diverged: dict[int, int] = field(default_factory=dict)
    """For each of several models that diverged, its index and the last step that it kept. Its
    records and losses are NaN from there on."""


class TrainingDiverged(FloatingPointError):
    """The loss or a weight stopped being finite.

    Attributes:
        training: The run as it last was with finite weights.
    """

    def __init__(self, message: str, training: Training | None = None) -> None:
        super().__init__(message)
        self.training = training
