"""Lemma 32 and Theorem 26 of Jiao et al. (2026) as printed, in exact fractions.

This follows the paper's definitions and shares no code with the checks, so a witness here owes
nothing to rounding. Tasks are equally likely, a delimiter resets them, and so phi is 0.
"""

import itertools
import math
from collections.abc import Iterator, Sequence
from fractions import Fraction
from typing import Any, NamedTuple

import numpy as np

from .._trial import Trial, ratio

Law = tuple[Fraction, ...]
Path = tuple[int, ...]

READINGS = (
    "literal",
    "literal, with a query's least likelihood as c2",
    "each step starts from the prior",
)

_DRAWN = 1000


class ExactCase(NamedTuple):
    """A world and a prompt. A query is one token or none, and a step is one token."""

    query_laws: Sequence[Law]
    """Each task's law of a query."""
    step_laws: Sequence[Law]
    """Each task's law of a step."""
    path_prior: dict[Path, Fraction]
    query_tasks: Sequence[Law]
    """The law of a query's task, for each task of the first step."""
    demonstrations: Sequence[tuple[int | None, Path]]
    query: int | None


class Sides(NamedTuple):
    """The error and the printed bound of each statement."""

    lemma_32: tuple[Fraction, Fraction]
    theorem_26: tuple[Fraction, Fraction]


def _laws(*rows: str) -> list[Law]:
    return [tuple(map(Fraction, row.split())) for row in rows]


def _uniform(paths: Sequence[Path]) -> dict[Path, Fraction]:
    return dict.fromkeys(paths, Fraction(1, len(paths)))


def witnesses() -> dict[str, ExactCase]:
    """Those that docs/errata.md works through."""
    either, pairs = _laws("1/2 1/2", "1/2 1/2"), _uniform([(0, 0), (0, 1), (1, 0), (1, 1)])
    halves, coins = _laws("1/2 1/2", "0 1"), _laws("9/10 1/10", "1/10 9/10")
    quarters, rare = _laws("1/2 1/4 1/4", "1/4 3/4 0"), _laws("1/2 0 1/2", "1/100 49/100 1/2")
    single, tied = _uniform([(0,), (1,)]), _laws("999/1000 1/1000", "1/1000 999/1000")
    starts, steps = _laws("9999/10000 1/10000", "1/2 1/2"), _laws("99/100 1/100", "1/100 99/100")
    return {
        "a step that rules out a task": ExactCase(
            halves, halves, pairs, either, [(None, (0, 1))], None
        ),
        "a rare query": ExactCase(starts, steps, single, _laws("1 0", "0 1"), [(0, (0,))], 1),
        "a query that rules out a task": ExactCase(
            quarters, quarters, _uniform([(0, 0), (1, 1)]), either, [(2, (1, 1))], 2
        ),
        "a query of another task": ExactCase(rare, rare, single, tied, [(2, (0,))], 1),
        "two steps that can be wrong": ExactCase(
            coins, coins, pairs, either, [(None, (0, 0))], None
        ),
        "a query of another task, with two steps": ExactCase(
            rare, rare, _uniform([(0, 0), (1, 1)]), tied, [(2, (0, 0))], 1
        ),
    }


def trials(seed: int) -> dict[str, list[Trial]]:
    """For each statement, a trial of each reading: the witnesses, and then random worlds."""
    rng = np.random.default_rng(seed)
    cases = [*witnesses().values(), *(random_case(rng) for _ in range(_DRAWN))]
    found: dict[str, list[Trial]] = {name: [] for name in Sides._fields}
    for reading in READINGS:
        tried = [(case, each) for case in cases if (each := sides(case, reading))]
        for name, column in found.items():
            column.append(_trial([(case, *getattr(each, name)) for case, each in tried]))
    return found


def sides(case: ExactCase, reading: str) -> Sides | None:
    """None where the statements do not apply.

    They are granted what their proof plainly needs: c1 eps < 1, and a target that is possible.
    """
    tasks, literal = range(len(case.step_laws)), reading != READINGS[2]
    queries = [query for query, _ in case.demonstrations] + [case.query]
    of_queries = [[1 if x is None else law[x] for law in case.query_laws] for x in queries]

    # Definition 19: the posterior over single tasks, before and after each step.
    imbalance, coefficient, favoured = Fraction(1), Fraction(0), set()
    # `of_queries` has one more row, for the prompt's own query.
    for (_, tokens), weights in zip(case.demonstrations, of_queries, strict=False):
        best = []
        for token in tokens:
            before = weights if literal else [1] * len(tasks)
            weights = [x * law[token] for x, law in zip(before, case.step_laws, strict=True)]
            if not any(weights):
                return None
            imbalance = max(imbalance, _spread(before))
            coefficient = max(coefficient, sum(weights) / max(weights) - 1)
            best.append(weights.index(max(weights)))
        favoured.add(tuple(best))
    # The paper's target is the path that every demonstration favours, step by step.
    if len(favoured) > 1 or imbalance * coefficient >= 1:
        return None
    (target,) = favoured

    def likelihood(path: Path) -> Fraction:
        law = case.query_tasks[path[0]]
        factors = [sum(law[t] * each[t] for t in tasks) for each in of_queries]
        factors += [_along(case, path, tokens) for _, tokens in case.demonstrations]
        return Fraction(math.prod(factors))

    stationary = _uniform([(task,) * len(target) for task in tasks])
    likelihoods = {path: likelihood(path) for path in case.path_prior | stationary}
    after, before = (
        {path: weight * likelihoods[path] for path, weight in prior.items() if likelihoods[path]}
        for prior in (case.path_prior, stationary)
    )
    imbalance = max(imbalance, _spread([case.path_prior[path] for path in after] or [1]))
    if target not in after or not before or imbalance * coefficient >= 1:
        return None

    # Assumptions 24 and 25, and Definition 18.
    shown, rate = len(case.demonstrations), imbalance * coefficient
    separation = min(_distances(list(after)), default=len(target))
    floor = min(max(x) if reading == READINGS[0] else min(filter(None, x)) for x in of_queries)
    bound = imbalance / floor ** (shown + 1) / (1 - rate) * rate ** (shown * separation)
    mismatch = sum(
        abs(case.path_prior.get(path, 0) - stationary.get(path, 0))
        for path, value in likelihoods.items()
        if value
    )
    shift = Fraction(mismatch) / min(sum(before.values()), sum(after.values()))
    return Sides(
        (_error(case, after, target), bound), (_error(case, before, target), shift + bound)
    )


def random_case(rng: np.random.Generator) -> ExactCase:
    """One to three steps, and laws in small whole weights, with zeros."""
    size, tokens, steps, shown = rng.integers([2, 2, 1, 1], [4, 4, 4, 3]).tolist()

    def laws(outcomes: int) -> list[Law]:
        weights = rng.choice([0, 1, 1, 2, 9], (size, outcomes)).tolist()
        rows = (row if any(row) else [1] * outcomes for row in weights)
        return [tuple(Fraction(x, sum(row)) for x in row) for row in rows]

    paths = list(itertools.product(range(size), repeat=steps))
    asked, tied, composed = (rng.random(3) < 0.5).tolist()
    prior = _uniform([path for path in paths if composed or len(set(path)) == 1])
    table, query_tasks = laws(tokens), laws(size)
    *queries, query = (
        rng.integers(tokens, size=shown + 1).tolist() if asked else [None] * (shown + 1)
    )
    answer = tuple(rng.integers(tokens, size=steps).tolist())
    examples = [(x, answer) for x in queries]
    return ExactCase(
        table, table, prior, query_tasks if tied else query_tasks[:1] * size, examples, query
    )


def _along(case: ExactCase, path: Path, tokens: Sequence[int]) -> Fraction:
    pairs = zip(path, tokens, strict=True)
    return math.prod((case.step_laws[task][token] for task, token in pairs), start=Fraction(1))


def _error(case: ExactCase, weights: dict[Path, Fraction], target: Path) -> Fraction:
    """The largest gap between a reader's probability of a response and the target's."""
    total = sum(weights.values(), Fraction(0))
    return max(
        abs(
            sum(w * _along(case, x, y) for x, w in weights.items()) / total
            - _along(case, target, y)
        )
        for y in itertools.product(range(len(case.step_laws[0])), repeat=len(target))
    )


def _spread(weights: Sequence[Any]) -> Fraction:
    return Fraction(max(weights)) / min(filter(None, weights))


def _distances(paths: Sequence[Path]) -> Iterator[int]:
    for one, other in itertools.combinations(paths, 2):
        yield sum(x != y for x, y in zip(one, other, strict=True))


def _trial(tried: Sequence[tuple[ExactCase, Fraction, Fraction]]) -> Trial:
    """The witness is the first violation, with its fractions as text."""
    closest = max((float(ratio(error, bound)) for _, error, bound in tried), default=0.0)  # pyright: ignore[reportArgumentType]
    for case, error, bound in tried:
        if error > bound:
            witness = {
                name: [" ".join(map(str, law)) for law in getattr(case, name)]
                for name in ("query_laws", "step_laws", "query_tasks")
            }
            numbers = {
                "path_prior": [[list(path), str(x)] for path, x in case.path_prior.items()],
                "demonstrations": [[x, *y] for x, y in case.demonstrations],
                "query": case.query,
                "error": float(error),
                "bound": float(bound),
            }
            return Trial(len(tried), closest, True, witness | numbers)
    return Trial(len(tried), closest, False)
