"""The batches and the records of one model, or of several that may each have their own source."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
from jax import random
from jaxtyping import PRNGKeyArray

from ..._language.masks import Where
from .data import Data, Examples, block_key
from .texts import Texts


@functools.singledispatch
def training_data(source: Any, *settings: Any) -> Data:
    """The batches of a source. The priors over points register their own."""
    return Texts(source, *settings)


class Feed:
    """`sources` and `references` each hold one for all the models, or one for each."""

    def __init__(
        self,
        sources: list[Any],
        references: list[Any],
        models: tuple[Any, ...],
        length: int | None,
        batch_size: int,
        targets: str,
        where: Where,
    ) -> None:
        number = max(len(sources), len(references))
        pairs = list(zip(*(x * (number // len(x)) for x in (sources, references)), strict=True))
        self._each = [
            training_data(x, models[0], y, length, batch_size, targets, where) for x, y in pairs
        ]
        # The records of every run are drawn with one key. No block has this number.
        key = block_key(random.key(0), 2**32 - 1)
        self._measures = [x.evaluation(y, key) for x, (_, y) in zip(self._each, pairs, strict=True)]
        first = self._each[0]
        self.length, self.batch_size = first.length, first.batch_size
        self.block_size = first.block_size
        self.identity = [x.identity for x in self._each[: len(sources)]]
        self.selection = None if where is None else "; ".join(x.selection for x in self._each)

    def measure(self, run: int, model: Any) -> dict[str, float]:
        return self._measures[run % len(self._each)](model)

    def block(self, keys: PRNGKeyArray, number: int) -> Examples:
        """With a first axis for the runs, if there is a key for each."""
        if not keys.ndim:
            return self._each[0].block(block_key(keys, number))
        blocks = [
            self._each[run % len(self._each)].block(block_key(key, number))
            for run, key in enumerate(keys)
        ]
        return jax.tree.map(lambda *parts: jnp.stack(parts), *blocks)
