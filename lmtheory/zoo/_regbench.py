"""RegBench: learning a regular language in context."""

import string
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from .._arguments.limits import check_size, count, require
from .._grammars.reading import END
from .._interface.wrapped import bare
from .._language.language import Language
from .._language.sampling import Sample
from .._predictors.parts import in_parts
from .._predictors.predictor import Predictor, predictions, require_predictor
from .._reader.errors import no_marking
from .._statistics.intervals import with_intervals
from .._tasks.automata import AutomatonTasks, as_moves
from .._text.columns import Columns
from .._text.labelled import require_same_tokens
from ..nn._models.model import AbstractModel
from ..nn._training.data import same_vocabulary

_LETTERS = string.ascii_lowercase[:18]


def regbench(
    automata: int | Sequence[Mapping[Any, Mapping[str, Any]]] = 1000,
    *,
    seed: int = 0,
    lengths: Sequence[int] = (1, 49),
    strings: Sequence[int] = (10, 19),
) -> Language:
    """A pool of the random automata of Akyürek et al. (2024). Another seed gives new ones.

    An automaton has 4 to 12 states, and uses 4 to 18 of the letters a to r. A state has 1 to 3
    edges, which are equally likely. They have different letters and lead to different other states.
    A text is some walks from the start, with "|" between them, and then `<eos>`. It has at most 950
    tokens by default. A string is read by characters, as in "hic|hid".

    Args:
        automata: How many to draw. Or a list of your own, each `{state: {letter: next state}}`,
            whose first state is the start.
        seed: Fixes the automata. A smaller pool is the start of a larger one.
        lengths: The fewest and the most letters in a walk. The number is uniform.
        strings: The same for the walks in a text.

    Returns:
        A language with a task for each automaton. Its beliefs are about their states.
    """
    if not isinstance(automata, Sequence):
        check_size((count(automata, "automata", 1),), "The pool", "Draw fewer.", 2**17)
        rng = np.random.default_rng(count(seed, "seed"))
        automata = [_automaton(rng) for _ in range(automata)]
    if not automata:
        raise ValueError("automata is empty.")
    moves = as_moves({f"automata[{i}]": x for i, x in enumerate(automata)}, _LETTERS)
    tasks, names = AutomatonTasks(moves, lengths, strings), [*_LETTERS, "|", END]
    return Language(tasks, vocabulary=names, delimiter="|", eos=END, unit="characters")


def _automaton(rng: np.random.Generator) -> dict[int, dict[str, int]]:
    size, letters = int(rng.integers(4, 13)), rng.permutation(18)[: rng.integers(4, 19)]
    used = rng.permuted(np.tile(letters, (size, 1)), axis=1).tolist()
    # Distinct steps from 1 to size - 1 lead to distinct states, and never back to the same one.
    steps = rng.permuted(np.tile(np.arange(1, size), (size, 1)), axis=1).tolist()
    return {
        state: {_LETTERS[used[state][i]]: (state + steps[state][i]) % size for i in range(edges)}
        for state, edges in enumerate(rng.integers(1, 4, size).tolist())
    }


def regbench_scores(
    language: Language, predictor: Predictor, sample: Sample, *, confidence: float = 0.95
) -> Columns:
    """RegBench's two scores, against the oracle that is told each text's automaton.

    Only letters are scored, and both laws are taken given that a letter comes. A predictor that
    allows no letter, as a pool's reader does on a new automaton, gets the worst scores there.

    Args:
        language: The `regbench` that wrote the texts.
        predictor: What to score, such as a model, or `language` itself for the pool's reader.
        sample: From `language.sample`.
        confidence: The level of the intervals.

    Returns:
        A table with a row for each number of whole `strings` that came before. `tv` is the total
        variation from the oracle's law. `accuracy` is how often the oracle allows the predictor's
        likeliest letter. Each is a mean over the texts, with `_low` and `_high`. `letters` is how
        many were scored, and weighs the rows of an overall mean.

    Example:
        ```python
        pool = lt.zoo.regbench(100)
        table = lt.zoo.regbench_scores(pool, pool, pool.sample(jax.random.key(0), 32, 300))
        print(table["tv"][3] < 0.01)
        # True
        ```
    """
    require(language, Language, "language")
    require(sample, Sample, "sample")
    require_predictor(predictor)
    require_same_tokens(language, predictor, "the language", "the predictor")
    if not isinstance(bare(language.tasks), AutomatonTasks):
        raise TypeError("language must come from lt.zoo.regbench, or be a file of automata.")
    texts, tasks = np.asarray(language.encode(sample)), np.asarray(sample.tasks)
    last = language.vocab_size - 2  # The letters come before this token, which parts the strings.

    if not texts.size:
        raise ValueError("The sample has no tokens to score.")
    if isinstance(predictor, AbstractModel):
        same_vocabulary(language, predictor.vocab_size)

    def scores(rows: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        with no_marking("Pass the language that wrote the sample."):
            told = language.next_log_probs(texts[rows], task=tasks[rows])
        p, q = (_given_a_letter(x) for x in (told, predictions(predictor, texts[rows], last + 2)))
        best = q >= q.max(axis=2, keepdims=True) * (1 - 1e-6)  # Tied letters share the guess.
        hits = np.sum(best & (p > 0) & (q > 0), axis=2) / best.sum(axis=2)
        # Between two laws this is the total variation. If q allows no letter it is 1, where half
        # the L1 distance would be 1 / 2.
        return np.maximum(p - q, 0).sum(axis=2), hits

    at_once = language.execution.room // (8 * (texts.shape[1] + 1) * language.vocab_size)
    tv, hits = in_parts(scores, len(texts), at_once)
    is_letter, before = (texts >= 0) & (texts < last), np.cumsum(texts == last, axis=1)
    each = [is_letter & (before == n) for n in range(before[is_letter].max(initial=0) + 1)]
    letters = np.sum(each, axis=2)
    table = {"strings": np.arange(len(each)), "letters": letters.sum(axis=1)}
    for name, values in ("tv", tv), ("accuracy", hits):
        # A text's share of the row's letters weighs it, so the mean is over letters.
        sums, seen = np.array([np.sum(values, axis=1, where=x) for x in each]), letters > 0
        mean = sums.sum(axis=1, keepdims=True) / table["letters"][:, None]
        typical = letters.mean(axis=1, keepdims=True, where=seen)
        spread = mean + (sums - mean * letters) / typical
        table |= with_intervals(name, spread, confidence, seen, within=(0, 1))
    return table


def _given_a_letter(log_probs: Any) -> np.ndarray:
    probs = np.nan_to_num(np.exp(np.asarray(log_probs, np.float64)[:, :-1, :-2]))
    totals = probs.sum(axis=2, keepdims=True)
    return probs / np.where(totals > 0, totals, 1)
