"""Batches for a training loop that is not ours."""

import itertools
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
from jax import random
from jaxtyping import Bool, Float, Int, PRNGKeyArray

from .._arguments.limits import WORKING_ELEMENTS, check_size, count, require
from .._numerics.draws import as_key
from .._text.tokens import PAD
from .language import Language
from .masks import Where, counted, require_counted

_DOCUMENTS = 512


class TrainingBatch(NamedTuple):
    """Texts with the Bayes reader's law of each token, as NumPy arrays."""

    tokens: Int[np.ndarray, "batch length"]
    """int64 ids, with `lt.PAD` after a text has ended."""
    targets: Float[np.ndarray, "batch length vocab"]
    """Row t is the probability of token t, given the tokens before it. It is 0 over padding."""
    mask: Bool[np.ndarray, "batch length"]
    """True at the tokens that count, and never at padding."""


def batches(
    language: Language, key: PRNGKeyArray, batch_size: int, length: int, *, where: Where = None
) -> Iterator[TrainingBatch]:
    """Fresh texts with exact targets, without end, for a training loop of your own.

    Args:
        language: The language that writes the texts, and whose Bayes reader gives the targets.
        key: A JAX random key.
        batch_size: The texts in a batch.
        length: The tokens in each.
        where: Which tokens count: "answers", "responses", or a function from tokens
            `[text, length]` to booleans of that shape. It may see several batches at a time.

    Returns:
        An iterator of batches, each with `.tokens`, `.targets` and `.mask`.

    Example:
        ```python
        batch = next(lt.batches(lt.zoo.einstein(), jax.random.key(0), 32, 8, where="answers"))
        print(batch.tokens.shape, batch.mask[0].nonzero()[0])
        # (32, 8) [2 6]
        ```
    """
    require(language, Language, "language")
    key, size, length = as_key(key), count(batch_size, "batch_size", 1), count(length, "length", 1)
    shape = size, length + 1, language.vocab_size
    check_size(shape, "A batch", "Lower the length or the batch size.")
    # A call costs as much as some hundred short texts do, so several batches share one.
    together = max(min(WORKING_ELEMENTS // (shape[1] * shape[2]), _DOCUMENTS) // size, 1)

    def block(number: int) -> Iterator[TrainingBatch]:
        drawn = language.sample(random.fold_in(key, np.uint32(number)), together * size, length)
        tokens = np.asarray(drawn.tokens)
        mask = (counted if number else require_counted)(where, tokens, language)
        laws = np.exp(np.asarray(language.next_log_probs(tokens))[:, :-1])
        # These rows repeat the last real one, and would otherwise add to a loss with no mask.
        laws[tokens == PAD] = 0
        # int64 is what PyTorch's losses take as targets.
        each = (np.split(x, together) for x in (tokens.astype(np.int64), laws, mask))
        return map(TrainingBatch, *each)

    # The first block is drawn now, so that a bad mask is refused by this call.
    return itertools.chain(block(0), itertools.chain.from_iterable(map(block, itertools.count(1))))
