"""Lemma 5 of Snoeck (2025): dependent windows that are mostly equal to independent ones."""

from typing import NamedTuple

import numpy as np
from jax import random
from jaxtyping import Bool, PRNGKeyArray

from .._arguments.limits import check_size, count, require
from .._arguments.tables import conditional
from .._numerics.draws import as_key
from ._mixing import Powers
from ._sampling import Edges, draw
from ._shift import MAX_DENSE, MAX_ENTRIES, NotConverged, next_windows
from ._source import Source, Start
from ._windows import Windows, window_numbers, windows


class Coupling(NamedTuple):
    """The block subsample X of each text, and windows Z that are exactly independent."""

    windows: Windows
    """`[num, block, n + 1]`."""
    independent: Windows
    xi: float
    """The largest probability that a pair differs. The printed lemma has xi / 2."""

    @property
    def mismatch(self) -> Bool[np.ndarray, "num block"]:
        """Whether each pair differs."""
        return (np.asarray(self.windows) != np.asarray(self.independent)).any(axis=-1)


def couple(
    source: Source,
    key: PRNGKeyArray,
    num: int,
    blocks: int,
    n: int,
    *,
    gap: int,
    start: Start = None,
) -> Coupling:
    """The sequential maximal coupling, for `num` texts of `blocks` blocks of gap + n + 1 tokens.

    Given the context before its block, a window X has some law H. Z keeps X with probability
    min(1, pi(X) / H(X)), and is otherwise drawn from what pi has beyond H. So Z has the law pi
    whatever came before, and differs from X with probability TV(H, pi). Call it outside `jit`.

    Args:
        source: The source of the text.
        key: A JAX random key.
        num: The number of texts.
        blocks: The blocks in each.
        n: The tokens of context that a predictor reads.
        gap: The tokens skipped before each window.
        start: The law of the first context, or one context; by default the stationary law.

    Returns:
        The text's windows, beside exactly independent ones.
    """
    require(source, Source, "source")
    source._require_one_class("The coupling")
    size, gap, blocks = count(n, "n") + 1, count(gap, "gap"), count(blocks, "blocks", 1)
    target, table = source.window_law(size).ravel(), source._analysis.table
    shape = len(table), len(target)
    check_size(shape, "The laws of a window from every context", "Lower n.", MAX_ENTRIES // 8)
    powers = Powers(source._analysis)
    if len(table) > MAX_DENSE and gap > powers.most_steps(len(target)):
        raise NotConverged(
            f"A gap of {gap:,} takes too long here. Give the Source a larger max_steps."
        )
    text_key, keep_key, other_key = random.split(as_key(key), 3)
    first, texts = map(np.asarray, source._sample(text_key, num, blocks * (gap + size), start))
    laws = powers.apply(next_windows(table, size, np.arange(len(target))), gap)

    ends, contexts = texts.reshape(num, blocks, -1), np.zeros((num, blocks), np.int32)
    for tokens in np.moveaxis(ends[..., max(gap + size - source.order, 0) :], -1, 0):
        contexts = contexts * source.vocab_size + tokens
    before = np.column_stack([first, contexts[:, :-1]])
    if gap + size < source.order:  # A block is shorter than a context, so older tokens stay in it.
        for block in range(1, blocks):
            older = before[:, block - 1].astype(np.int64) * source.vocab_size ** (gap + size)
            before[:, block] = (older + before[:, block]) % len(table)

    chosen = np.array(windows(texts, n, gap=gap))
    numbers, common = window_numbers(chosen, source.vocab_size), np.minimum(laws, target)
    coins = conditional(np.stack([common, laws - common], axis=-1)).reshape(-1, 2)
    replaced = np.asarray(draw(Edges.of(coins), keep_key, before * len(target) + numbers))
    others = np.asarray(draw(Edges.of(conditional(target - common)), other_key, before))
    digits = np.unravel_index(np.where(replaced, others, numbers), (source.vocab_size,) * size)
    xi = float((laws - common).sum(axis=1).max())
    return Coupling(Windows(chosen), Windows(np.stack(digits, axis=-1).astype(np.int32)), xi)
