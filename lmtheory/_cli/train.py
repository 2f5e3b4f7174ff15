"""`lmtheory train`."""

from pathlib import Path
from typing import Any

from jax import random

from .. import nn
from .._io.files import save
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
    if result.exists() and not checkpoint.exists():
        raise ValueError(f"{result} exists, and is not from a run that can be resumed. Move it.")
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
    save(training.model, result)
    write_atomically(folder / "history.csv", to_csv(training.history).encode())
    print(result)
