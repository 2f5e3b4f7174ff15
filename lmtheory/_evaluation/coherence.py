"""Whether a predictor's answers could all come from one prior over exchangeable data."""

import math
from collections.abc import Sequence
from functools import partial

import numpy as np
from jaxtyping import Bool, Float, Int

from .._arguments.limits import check_size, counts, require
from .._execution.options import Execution
from .._language.language import Language
from .._predictors.pairs import Pairs, pair_summaries
from .._predictors.predictor import (
    Predictor,
    check_comparable,
    ids_for,
    mass_outside,
    predictions,
    require_predictor,
    room_of,
    vocab_size_of,
)
from .._statistics.intervals import check_confidence, with_intervals
from .._text.columns import Columns
from .._text.tokens import lengths, locate, longest
from .._text.vocabulary import Text
from .strategies import on_host

_MOST_PAIRS = 2**24


def coherence(
    predictor: Predictor,
    tokens: Text,
    *,
    language: Language | None = None,
    positions: Sequence[int] | Int[np.ndarray, " position"] | None = None,
    confidence: float = 0.95,
) -> Columns:
    """Test whether a predictor could be Bayesian, without knowing its prior. Call it outside `jit`.

    After each prefix of the texts, it takes the predictor's law of the next two tokens, and
    measures two total variation distances. "martingale" is that between the laws of the first and
    the second token. "exchange" is that between the law of the pair and the same with the two
    swapped. Both are 0 for a Bayes reader of data whose order does not matter, such as coin flips.

    Args:
        predictor: A model, a `Language` or any other predictor.
        tokens: Texts to average over, which may differ in length.
        language: The language of the texts. Its reader's own gaps are then given too. They are the
            fair comparison where order matters, as it does in a Markov chain.
        positions: The lengths of the prefixes to test. By default it is every length that leaves
            the predictor room for two more tokens.
        confidence: The level of the intervals.

    Returns:
        A table with the columns `position`, `martingale` and `exchange`. With a language there are
        also `reader_martingale` and `reader_exchange`. Each of these means has `_low` and `_high`,
        which are NaN where fewer than 16 texts count. A pretrained model adds `outside`, its mean
        probability of tokens that are not the language's.

    Example:
        ```python
        coin = lt.DirichletTasks(2, order=0, alpha=1.0)
        for tasks in coin, lt.TemperedTasks(coin, forgetting=0.5):
            print(lt.coherence(lt.Language(tasks), [0, 0, 0])["martingale"].round(3))
        # [0. 0. 0. 0.]
        # [0.    0.048 0.057 0.06 ]
        ```
    """
    require_predictor(predictor)
    check_confidence(confidence)
    if language is not None:
        require(language, Language, "language")
    known = predictor if language is None and isinstance(predictor, Language) else language
    refusal = "coherence returns a table on the host. Call it outside jit."
    ids = on_host(ids_for(known or predictor, tokens), (predictor, language), refusal)
    texts = ids.reshape(math.prod(ids.shape[:-1]), ids.shape[-1])[:, : longest(ids)]
    if known is not None:
        check_comparable(known, predictor, texts)
    eos, run = (None, Execution()) if known is None else (known.eos, known.execution)
    size = vocab_size_of(predictor, texts)
    check_size((size, size), "The law of two tokens", "Use a smaller vocabulary.", _MOST_PAIRS)

    readers = {"": predictor} | ({} if language is None else {"reader_": language})
    # A text that has ended has no next token.
    last = lengths(texts) - (texts == (-2 if eos is None else eos)).any(axis=1)
    places = _places(positions, int(last.max()), min(map(_last_place, readers.values())))
    counted, table = places[:, None] <= last[None], {"position": places}
    for x in reversed(readers.values()):  # It names a text that is impossible or too long.
        predictions(x, texts, size, throw=True, run=run)
    outside = mass_outside(texts, predictor)

    wanted = Pairs(places, partial(_gaps, eos=eos), size, run)
    for prefix, reader in readers.items():
        gaps = pair_summaries(reader, texts, wanted).T
        _require_numbers(gaps[1], counted, places)
        for name, values in zip(("martingale", "exchange"), gaps, strict=True):
            table |= with_intervals(prefix + name, values, confidence, counted)
    if outside is not None:
        table["outside"] = outside.T[places].mean(axis=1, dtype=np.float64, where=counted)
    return table


def _last_place(predictor: Predictor) -> int:
    """The longest prefix with two tokens after it. A model need not read the second."""
    if not isinstance(predictor, Language):
        return room_of(predictor) - 1
    tasks = predictor.tasks
    limits = tasks.text_structure().max_length, (tasks.length_limit() or (None,))[0]
    return min([room_of(predictor), *(x for x in limits if x is not None)]) - 2


def _places(
    positions: Sequence[int] | np.ndarray | None, longest: int, most: int
) -> Int[np.ndarray, " position"]:
    if min(longest, most) < 0:
        raise ValueError("The predictor has no room for the two tokens that coherence compares.")
    if positions is None:
        return np.arange(min(longest, most) + 1)
    places = np.unique(counts(positions, "positions"))
    if places[-1] > min(longest, most):
        cause = "the texts go no further" if longest <= most else "two more tokens must fit"
        raise ValueError(
            f"positions has {places[-1]:,}, and the last is {min(longest, most):,}, as {cause}."
        )
    return places


def _gaps(
    log_pairs: Float[np.ndarray, "text vocab vocab"], eos: int | None
) -> Float[np.ndarray, "text 2"]:
    pairs = np.exp(log_pairs)
    if eos is not None:  # Whatever a model writes after the end, the text stays ended.
        first = 1 - np.delete(pairs, eos, axis=1).sum(axis=(1, 2))
        pairs[:, eos] = first.clip(0)[:, None] * (np.arange(pairs.shape[1]) == eos)
    # Row i of the difference sums to p(first = i) - p(second = i), so it gives both distances.
    flow = pairs - pairs.mT
    return np.stack([np.abs(flow.sum(axis=2)).sum(axis=1), np.abs(flow).sum(axis=(1, 2))], 1) / 2


def _require_numbers(
    gaps: Float[np.ndarray, "position text"],
    counted: Bool[np.ndarray, "position text"],
    places: Int[np.ndarray, " position"],
) -> None:
    for place, text in np.argwhere(counted & np.isnan(gaps))[:1]:
        where = locate([int(text), int(places[place])])
        raise ValueError(f"The predictor's law holds NaN at or just after {where}.")
