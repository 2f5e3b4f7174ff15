"""Lemma 5 of Snoeck (2025): dependent windows that are mostly equal to independent ones."""

from typing import NamedTuple

import numpy as np
from jax import random
from jaxtyping import Bool, PRNGKeyArray

from .._arguments.limits import check_size, count, require
from .._arguments.tables import conditional
from .._numerics.draws import as_key
from ._chain import Analysis
from ._mixing import Powers
from ._sampling import Edges, draw, texts
from ._shift import MAX_DENSE, MAX_ENTRIES, NotConverged, next_windows
from ._source import Source, Start, require_one_class, start_law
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
    require_one_class(source, "The coupling")
    size, gap, blocks = count(n, "n") + 1, count(gap, "gap"), count(blocks, "blocks", 1)
    target = source.window_law(size).ravel()
    table = source.transitions.reshape(-1, source.vocab_size)
    shape = len(table), len(target)
    check_size(shape, "The laws of a window from every context", "Lower n.", MAX_ENTRIES // 8)
    powers = Powers(Analysis(table, source.max_steps))
    if len(table) > MAX_DENSE and gap > powers.most_steps(len(target)):
        raise NotConverged(
            f"A gap of {gap:,} takes too long here. Give the Source a larger max_steps."
        )
    text_key, keep_key, other_key = random.split(as_key(key), 3)
    drawn = texts(Edges.of(table), start_law(source, start), text_key, num, blocks * (gap + size))
    first, ids = map(np.asarray, drawn)
    laws = powers.apply(next_windows(table, size, np.arange(len(target))), gap)

    # The context before a block is the m tokens before it, once the first context is written out.
    values = source.vocab_size ** np.arange(source.order, dtype=np.int32)[::-1]
    whole = np.column_stack([first[:, None] // values % source.vocab_size, ids])
    before = whole[:, (gap + size) * np.arange(blocks)[:, None] + np.arange(source.order)] @ values

    chosen = np.array(windows(ids, n, gap=gap))
    numbers, common = window_numbers(chosen, source.vocab_size), np.minimum(laws, target)
    # Each context and window has a coin for whether Z leaves X: 1 - min(H, pi) / H.
    coins = conditional(np.stack([common, laws - common], axis=-1)).reshape(-1, 2)
    replaced = np.asarray(draw(Edges.of(coins), keep_key, before * len(target) + numbers))
    others = np.asarray(draw(Edges.of(conditional(target - common)), other_key, before))
    digits = np.unravel_index(np.where(replaced, others, numbers), (source.vocab_size,) * size)
    xi = float((laws - common).sum(axis=1).max())
    return Coupling(Windows(chosen), Windows(np.stack(digits, axis=-1).astype(np.int32)), xi)
