"""Where a call of `train` starts: at nothing, or at the end of an earlier run."""

import dataclasses
from typing import Any

import numpy as np

from .identity import Identity
from .result import Training


def opening(
    earlier: Training | None, identity: Identity, model: Any, runs: tuple[int, ...]
) -> Training:
    """The run before its first new step. A later stage is noted in the identity's settings."""
    settings = identity.settings
    if earlier is None or not earlier.step:
        return Training(model, 0, {}, np.zeros((*runs, 0), np.float32), {}, {}, settings)
    before, same_data = earlier.settings, identity.has_data_of(earlier.settings)
    settings["stage"] = before.get("stage", 0) + 1
    # Blocks are numbered by step. With another batch size, one key would bring old ones back.
    settings["stream"] = before.get("stream", 0) if same_data else settings["stage"]
    # The moments of other data, or of another optimiser, would mislead this one.
    goes_on = same_data and identity.has_optimizer_of(before)
    history = {"stage": np.zeros_like(earlier.history["step"])} | earlier.history
    moments = earlier.optimizer_state if goes_on else {}
    return dataclasses.replace(earlier, history=history, optimizer_state=moments, settings=settings)
