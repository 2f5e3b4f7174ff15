"""The file from which a run resumes."""

import os
from pathlib import Path
from typing import Any

from ..._storage import container, saving
from ..._storage.atomic import prepare_folder
from .identity import Identity
from .result import Training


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
            return Training._rebuild(description, tensors, template)
    raise ValueError(f"{path} is from a run with {difference}.")
