"""The most likely tree of a sentence: the parser's chart with a maximum in place of each sum."""

from typing import Any

import jax
import numpy as np
from jaxtyping import Array, Float, Int

from .._arguments.parameters import lawful
from .._arguments.tables import is_traced
from .._execution.compiling import compiled
from .._execution.options import Execution
from .._language.language import Language
from .._numerics.sparse import BEST
from .._numerics.ties import first_maximum
from .._reader.errors import ImpossibleEvidence
from .._tasks.grammar import chart
from .._tasks.grammar.family import GrammarTasks, require_room, rules_of
from .._tasks.grammar.plan import ChartPlan, planned
from .._tasks.grammar.solver import in_lanes
from .._tasks.grammar.tables import Tables, tables_of
from .._text.batch import bucket
from .._text.tokens import PAD, pad_to
from .._text.vocabulary import Text
from .trees import Tree, grammars_of


def parse(language: Language, tokens: Text, *, throw: bool = True) -> Any:
    """The one grammar and tree that best explain a whole sentence. Call it outside `jit`.

    Args:
        language: A language of grammars.
        tokens: Sentences, in any form that `Language.encode` takes. The end token may be left out.
        throw: Whether a text that is no whole sentence is an error, or gives None.

    Returns:
        A `Tree`, or nested lists of them for a batch.

    Example:
        ```python
        language = lt.grammar("S -> 'a' S 'b' | 'c'", max_length=32)
        print(lt.parse(language, "a c b"))
        # (S a (S c) b)
        ```
    """
    tasks, ids = grammars_of(language), language.encode(tokens)
    if is_traced((tasks, ids)):
        raise TypeError("parse builds trees on the host, so call it outside jit and grad.")
    trees = np.empty(ids.shape[:-1], object)
    for index in np.ndindex(trees.shape):
        text = np.asarray(ids[index])
        text = text[text != PAD]
        trees[index] = _best(language, tasks, text[:-1] if tasks.end in text[-1:] else text)
        if throw and trees[index] is None:
            where = f"Text {', '.join(map(str, index))}" if index else "The text"
            raise ImpossibleEvidence(
                f"{where} is not one whole sentence, so it has no tree. It may have been cut off "
                "before its end. If it has a wrong token, language.posterior names that. With "
                "throw=False, such texts give None and the others are parsed.",
                index,
            )
    return trees.tolist()


def _best(language: Language, tasks: GrammarTasks, text: Int[np.ndarray, " time"]) -> Tree | None:
    plan = whole_plan(tasks, len(text))
    found = _charts(tasks, plan.room, language.execution, pad_to(text, plan.room)[None])
    tables, charts = jax.device_get(found)
    start, log_prior = tasks.vocab_size, np.asarray(lawful(language).log_prior)
    own = [_Chart(plan, Tables(*x), y) for *x, y in zip(*tables, charts[0], strict=True)]
    scores = log_prior + [x.value(start, 0, len(text)) for x in own]
    if np.isneginf(scores.max()):
        return None
    task = int(first_maximum(scores - scores.max(), scores.max(), scores.dtype))
    nodes = own[task].derivation(len(text))
    constituents = tuple((tasks.symbols[symbol - start], *rest) for symbol, *rest in nodes)
    words = tuple(language.vocabulary[x] for x in text)
    return Tree(words, constituents, task, float(scores[task]))  # pyright: ignore[reportArgumentType]


def whole_plan(tasks: GrammarTasks, length: int) -> ChartPlan:
    """One that has the spans of every named symbol."""
    plan = planned(rules_of(tasks), min(bucket(length), tasks.max_length), opened=False)
    require_room(plan, "Use shorter texts, since trees need the spans of every symbol.")
    return plan


@compiled
def _charts(tasks: GrammarTasks, room: int, execution: Execution, tokens: Any) -> tuple:
    plan = planned(rules_of(tasks), room, opened=False)
    tables = jax.vmap(lambda x: tables_of(plan, x, BEST))(lawful(tasks).log_probs)

    def read(tables: Tables, tokens: Array) -> Array:
        return chart.inside(plan, tables, None, tokens, BEST)

    return tables, in_lanes(read, plan, execution, tables, tokens)


class _Chart:
    """One grammar's best scores for one sentence, on the host."""

    def __init__(
        self, plan: ChartPlan, tables: Tables, scores: Float[np.ndarray, "slot end"]
    ) -> None:
        self._plan, self.tables, self.scores = plan, tables, scores

    def value(self, symbol: Any, start: Any, stop: Any) -> Float[np.ndarray, "..."]:
        width, plan = stop - start, self._plan
        fits = (plan.least[symbol] <= width) & (width <= plan.most[symbol])
        spans = self.scores[np.where(fits, plan.offsets[symbol] + width, 0), stop - 1]
        return np.where(width == 0, self.tables.empty[symbol], spans)

    def derivation(self, length: int) -> list[tuple[int, int, int, int]]:
        """Each named constituent's symbol, start, stop and depth, from the root down."""
        g, found = self._plan.grammar, []
        # With each go the symbols above it that have the same span. Rounding could favour a cycle.
        stack: list[tuple[int, int, int, int, tuple]] = [(g.rules.vocab_size, 0, length, 0, ())]
        while stack:
            symbol, start, stop, depth, above = stack.pop()
            if symbol < g.rules.vocab_size or symbol == g.rules.empty:
                continue
            # Higher ids were added by binarising, and are no constituents.
            if symbol < g.rules.empty:
                found.append((symbol, start, stop, depth))
                depth += 1
            # The chart keeps no pointers back, so the best rule and cut are found again from it.
            own, above = np.flatnonzero(g.head == symbol)[:, None], (*above, symbol)
            left, right, cuts = g.left[own], g.right[own], np.arange(start, stop + 1)[None]
            scores = self.value(left, start, cuts) + self.value(right, cuts, stop)
            again = np.isin(left, above) & (cuts == stop) | np.isin(right, above) & (cuts == start)
            scores = np.where(again, -np.inf, scores + self.tables.rules[own])
            rule, cut = np.unravel_index(scores.argmax(), scores.shape)
            cut = start + int(cut)
            # The right child goes on first, so that constituents come out from left to right.
            stack.append((int(right[rule, 0]), cut, stop, depth, above if cut == start else ()))
            stack.append((int(left[rule, 0]), start, cut, depth, above if cut == stop else ()))
        return found
