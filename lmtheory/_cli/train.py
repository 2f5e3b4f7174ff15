"""`lmtheory train`."""

import contextlib
from pathlib import Path
from typing import Any

import equinox as eqx
from jax import random

from .. import nn
from .._io.files import load, save
from .._io.spreadsheet import to_csv
from .._storage.atomic import write_atomically
from .inputs import open_language, open_sequences


def run(
    source: str,
    folder: Path,
    corpus: str | None,
    length: int | None,
    seed: int,
    shape: dict[str, Any],
    options: dict[str, Any],
) -> None:
    language, folder = open_language(source), folder.expanduser()
    data: Any = language
    if corpus is not None:
        data = open_sequences(corpus, language)
        length = max(max(map(len, data)) - 1, 0) if length is None else length
    checkpoint, result = folder / "checkpoint.safetensors", folder / "model.safetensors"
    history = folder / "history.csv"
    for path in result, history:
        if path.exists() and not checkpoint.exists():
            raise ValueError(
                f"{path} exists, and is not from a run that can be resumed. "
                "Move it, or give another --out."
            )
    model_key, data_key = random.split(random.key(seed))
    length = 32 if length is None else length
    model = nn.Transformer(language.vocab_size, length, key=model_key, **shape)
    training = nn.train(
        model,
        data,
        length=length,
        key=data_key,
        reference=None if corpus is None else language,
        checkpoint=checkpoint,
        **options,
    )
    table = to_csv(training.history).encode()
    if result.exists() and not _holds(result, training.model):
        raise _changed(result)
    if history.exists() and history.read_bytes() != table:
        raise _changed(history)
    save(training.model, result)
    write_atomically(history, table)
    print(result)


def _holds(path: Path, model: nn.Transformer) -> bool:
    with contextlib.suppress(ValueError):
        return bool(eqx.tree_equal(load(path), model))
    return False


def _changed(path: Path) -> ValueError:
    return ValueError(
        f"{path} differs from what this run gives, and was left as it is. "
        "Move it, and the same command writes the run's own from the checkpoint."
    )
