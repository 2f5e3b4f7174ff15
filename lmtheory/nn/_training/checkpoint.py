"""A run in a file, from which it resumes."""

import contextlib
import os
from pathlib import Path
from typing import Any

from ..._arguments.limits import count, require
from ..._storage import container, saving, trees
from ..._storage.atomic import prepare_folder
from ..._storage.container import Tensors
from .identity import Identity
from .result import Training


class _RunFormat(saving.Format):
    """The weights of any model, and for one of ours also the settings that rebuild it."""

    def describe(self, thing: Training, prefix: str) -> saving.Saved:
        first = thing.model[0] if type(thing.model) is tuple else thing.model
        description = {
            "settings": thing.settings,
            "model": None,
            "step": thing.step,
            "snapshots": list(thing.snapshots),
            "history": list(thing.history),
        } | ({"diverged": list(thing.diverged.items())} if thing.diverged else {})
        if isinstance(own := saving.format_of(first), saving.ModelFormat):
            description |= {} if own.kind == "transformer" else {"model_kind": own.kind}
            with contextlib.suppress(TypeError, ValueError):  # With other layers, it is a user's.
                description["model"] = own.settings(first)
        parts = {"losses": thing.losses, "model": thing.model, "snapshots": thing.snapshots}
        parts |= {"history": thing.history, "optimizer": thing.optimizer_state}
        return description, trees.named(parts, prefix)

    def rebuild(self, description: dict[str, Any], tensors: Tensors, prefix: str) -> Training:
        if description["model"] is None:
            raise ValueError(
                "It holds the weights of a model of your own, but files hold no code. "
                "Pass that model to train, with this file as its checkpoint."
            )
        tensors, runs = _under(prefix, tensors), description["settings"]["runs"]
        copies = 1 if runs is None else count(runs, "runs", 1)
        own = saving.FORMATS[description.get("model_kind", "transformer")]
        if not isinstance(own, saving.ModelFormat):
            raise ValueError(f"The kind {own.kind!r} is not a model.")
        shell = own.shell(description["model"], len(tensors) // copies)
        return _filled(shell if runs is None else (shell,) * copies, description, tensors)


saving.register(_RunFormat("training", Training))


class Checkpoint:
    """A path, or None for a run that keeps nothing."""

    def __init__(self, path: str | os.PathLike[str] | None) -> None:
        self.path = None if path is None else container.binary_path(path)
        if self.path is not None:  # Find out that it cannot be written now, and not an hour in.
            prepare_folder(self.path.parent, self.path)

    def read(self, identity: Identity, template: Any) -> Training | None:
        if self.path is None or not self.path.exists():
            return None
        try:
            return _resumed(self.path, identity, template)
        except ValueError as error:
            raise ValueError(
                f"{str(error).rstrip('.')}. It was left as it is. "
                "To start a new run, move it or choose another path."
            ) from None

    def write(self, training: Training) -> None:
        if self.path is not None:
            container.write(self.path, *saving.describe(training))


def _resumed(path: Path, identity: Identity, template: Any) -> Training:
    description, tensors = container.read(path)
    if description.get("kind") != "training":
        raise ValueError(f"{path} is not a checkpoint.")
    with container.rebuilding(path):
        saved = dict(description["settings"])
        history = {name: tensors[f"history.{name}"] for name in description["history"]}
        difference = identity.difference(saved, history)
        if difference is None:
            return _filled(template, description, tensors)
    raise ValueError(f"{path} is from a run with {difference}.")


def _filled(template: Any, saved: dict[str, Any], tensors: Tensors) -> Training:
    """The saved run, with the code of `template` for its models."""
    require(saved["settings"], dict, "settings")
    steps = dict.fromkeys(count(step, "A snapshot's step") for step in saved["snapshots"])
    return Training(
        trees.fill_weights(template, tensors, "model."),
        count(saved["step"], "step"),
        {name: tensors[f"history.{name}"] for name in saved["history"]},
        tensors["losses"],
        {step: trees.fill_weights(template, tensors, f"snapshots.{step}.") for step in steps},
        _under("optimizer.", tensors),
        saved["settings"],
        {count(run, "A run"): count(step, "A step") for run, step in saved.get("diverged", ())},
    )


def _under(prefix: str, tensors: Tensors) -> Tensors:
    return {k.removeprefix(prefix): x for k, x in tensors.items() if k.startswith(prefix)}
