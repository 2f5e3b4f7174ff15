"""What `train` returns, and raises."""

import contextlib
from dataclasses import dataclass, field
from typing import Any, final

import numpy as np
from jaxtyping import Float

from ..._arguments.limits import count, require
from ..._storage import trees
from ..._storage.container import Tensors
from ..._storage.saving import FORMATS, Saved, saved_as


@saved_as("training")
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
    and from the posterior mean, over the dimension. With several models, `run` says which."""
    losses: Float[np.ndarray, "*run step"] = field(repr=False)
    """The cross-entropy of each step's batch, before that step."""
    snapshots: dict[int, Any] = field(repr=False)
    """The model after each step that `snapshots` asked for."""
    optimizer_state: dict[str, np.ndarray] = field(repr=False)
    """optax's arrays, by their path."""
    settings: dict[str, Any] = field(repr=False)
    """What must be the same for the run to be resumed."""

    def _describe(self) -> Saved:
        first = self.model[0] if type(self.model) is tuple else self.model
        ours = (
            x.kind for x in FORMATS.values() if type(first) is x.cls and hasattr(first, "_shell")
        )
        kind, shape = next(ours, None), None
        with contextlib.suppress(TypeError, ValueError):  # With other layers, it is a user's own.
            shape = first._settings() if kind else None
        description = {
            "settings": self.settings,
            "model": shape,
            **({"model_kind": kind} if kind not in (None, "transformer") else {}),
            "step": self.step,
            "snapshots": list(self.snapshots),
            "history": list(self.history),
        }
        parts = {name: getattr(self, name) for name in ("losses", "model", "snapshots", "history")}
        return description, trees.named(parts | {"optimizer": self.optimizer_state})

    @classmethod
    def _rebuild(cls, saved: dict[str, Any], tensors: Tensors, template: Any = None) -> "Training":
        """`template` stands in for the code of a model that is not a `Transformer`."""
        if template is None:
            if saved["model"] is None:
                raise ValueError(
                    "It holds the weights of a model of your own, but files hold no code. "
                    "Pass that model to train, with this file as its checkpoint."
                )
            runs = saved["settings"]["runs"]
            copies = 1 if runs is None else count(runs, "runs", 1)
            shell = FORMATS[saved.get("model_kind", "transformer")].cls._shell
            template = shell(saved["model"], len(tensors) // copies)
            template = template if runs is None else (template,) * copies
        require(saved["settings"], dict, "settings")
        steps = dict.fromkeys(count(step, "A snapshot's step") for step in saved["snapshots"])
        moments = {k: x for k, x in tensors.items() if k.startswith("optimizer.")}
        return cls(
            trees.fill_weights(template, tensors, "model."),
            count(saved["step"], "step"),
            {name: tensors[f"history.{name}"] for name in saved["history"]},
            tensors["losses"],
            {step: trees.fill_weights(template, tensors, f"snapshots.{step}.") for step in steps},
            {name.removeprefix("optimizer."): x for name, x in moments.items()},
            saved["settings"],
        )


class TrainingDiverged(FloatingPointError):
    """The loss or a weight stopped being finite.

    Attributes:
        training: The run as it last was with finite weights.
    """

    def __init__(self, message: str, training: Training | None = None) -> None:
        super().__init__(message)
        self.training = training
