"""`save` and `load`."""

import os
from pathlib import Path
from typing import Any

from .. import classification, extend, markov, nn, paths, regression, zoo  # noqa: F401  Importing a class declares its format.
from .._arguments.limits import PrecisionError
from .._predictors import counts  # noqa: F401
from .._storage import container, saving
from .._tasks import tempered  # noqa: F401
from . import handwritten


def save(thing: Any, path: str | os.PathLike[str]) -> None:
    """Save a language, family, prior, model, training run, baseline, world or source.

    The write is atomic: if the process dies, an earlier file at `path` is still whole.

    Args:
        thing: What to save.
        path: The file.

    Example:
        ```python
        lt.save(lt.zoo.mess3(), "mess3.safetensors")
        print(lt.load("mess3.safetensors").vocab_size)
        # 3
        ```
    """
    if isinstance(thing, str | os.PathLike):
        raise TypeError("The path comes second: lt.save(thing, path).")
    path = container.binary_path(path)
    description, tensors = saving.describe(thing)
    saving.rebuild(description, tensors)  # Never replace a good file with one that will not load.
    container.write(path, description, tensors)


def load(path: str | os.PathLike[str]) -> Any:
    """Open what `save` wrote, or a hand-written language that ends in `.toml` or `.json`.

    Tables come back in the current precision, bit for bit if they were saved in it. A model
    keeps its own.

    Args:
        path: The file.

    Returns:
        What was saved, or a `Language`.
    """
    path = Path(path).expanduser()
    if path.suffix.lower() in container.TEXT_SUFFIXES:
        return handwritten.read_language(path)
    description, tensors = container.read(
        path,
        " A hand-written language ends in .toml or .json, and lt.grammar reads a file of rules.",
    )
    with container.rebuilding(path, PrecisionError):
        return saving.rebuild(description, tensors)
