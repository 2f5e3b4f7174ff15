"""The small transformer that the experiments train."""

from typing import Any

from jax import random

from .. import nn
from .._language.language import Language

DEFAULTS: dict[str, Any] = {"targets": "exact", "batch_size": 32, "records": 1, "progress": False}


def trained(
    language: Language,
    length: int,
    steps: int,
    key: Any,
    width: int = 32,
    depth: int = 2,
    **options: Any,
) -> nn.Transformer:
    model_key, data_key = random.split(key)
    model = nn.Transformer(
        language.vocab_size, length, width=width, depth=depth, heads=4, key=model_key
    )
    options = DEFAULTS | options
    return nn.train(model, language, steps=steps, key=data_key, **options).model if steps else model
