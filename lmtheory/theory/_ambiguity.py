"""How many random demonstrations a language needs, from above and from below."""

import bisect
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import final

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Float, Int

from .._arguments.limits import check_size, count, counts, require, require_float64
from .._arguments.parameters import as_laws
from .._arguments.tables import Table
from .._execution.compiling import compiled
from .._language.examples import example_tasks
from .._language.language import Language
from .._searches.teaching import log_of_target
from ..paths import World
from . import _chernoff
from ._examples import Graph, example_graph
from ._history import resets

MAX_TASKS = 512
MAX_WORK = 2**33
MAX_DEMONSTRATIONS = 2**40

_TILTS = np.linspace(0, 1, 65)
_ALIKE = 1e-12
"""Two laws whose log-ratio is this small, in the root mean square, differ by rounding alone."""


@final
@dataclass(frozen=True)
class AmbiguityBounds:
    """Bounds on the mean ambiguity after m demonstrations of a task drawn from the prior."""

    demonstrations: Int[np.ndarray, " point"]
    lower: Float[np.ndarray, " point"]
    upper: Float[np.ndarray, " point"]
    log_lower: Float[np.ndarray, " point"] = field(repr=False)
    log_upper: Float[np.ndarray, " point"] = field(repr=False)
    exponent: float
    """The exact C in `ambiguity = exp(-C m + o(m))`. It is 0 if two tasks are `alike`."""
    alike: tuple[tuple[int, ...], ...]
    """The groups of tasks with equal laws of an example, which nothing can tell apart."""
    covers: str
    """What the bounds are about, in a sentence."""
    _log_bounds: Callable[[int], np.ndarray] = field(repr=False, compare=False)

    def demonstrations_for(self, target: float) -> tuple[int | float, int | float]:
        """How many demonstrations bring the mean ambiguity to `target`: at least, and at most.

        Either is `inf` if 2^40 demonstrations do not bring its bound there.

        Args:
            target: The mean ambiguity to reach.

        Returns:
            The two numbers.
        """
        log_target = log_of_target(target)

        def first(side: int) -> int | float:
            def reached(shown: int) -> bool:
                return self._log_bounds(shown)[side] <= log_target

            low, high = -1, 0
            while not reached(high):
                if high >= MAX_DEMONSTRATIONS:
                    return math.inf
                low, high = high, 2 * high + 1
            # The answer lies above `low`, and is `high` at most.
            return bisect.bisect_left(range(high), True, low + 1, key=reached)

        return first(0), first(1)


def ambiguity_bounds(
    language: Language | World,
    demonstrations: int | Sequence[int],
    *,
    length: int | None = None,
    merge: bool = False,
) -> AmbiguityBounds:
    """Predict the ambiguity that random demonstrations leave, with no sampling.

    The mean ambiguity is the chance that the Bayes reader names the wrong task. The two bounds fall
    at the same, exact rate. The limit is 512 tasks. N-grams, and paths over them, allow long
    examples. Other families have their examples listed, in up to 2^25 numbers.

    Args:
        language: Tasks that a delimiter resets. A `World` stands for its `as_language()`, whose
            tasks are paths.
        demonstrations: The numbers m to bound it at.
        length: The tokens in an example. It is needed only if the delimiter falls by chance.
        merge: Whether tasks with equal laws count as one.

    Returns:
        `lower` and `upper` for each m, the `exponent`, and `demonstrations_for(target)`.

    For example:

        bounds = lt.theory.ambiguity_bounds(lt.zoo.einstein(), [1, 2, 4, 8])
        print(bounds.upper, bounds.demonstrations_for(1e-6))
    """
    require_float64("lt.theory")
    language = language.as_language() if isinstance(language, World) else language
    require(language, Language, "language")
    shown = np.array(counts(np.atleast_1d(demonstrations).tolist(), "demonstrations"))
    length, log_prior = _example_length(language, length), np.asarray(as_laws(language.log_prior))
    (live,) = np.nonzero(log_prior > -np.inf)
    if len(live) > MAX_TASKS:
        raise ValueError(f"The prior has {len(live):,} tasks, and the limit is {MAX_TASKS}.")
    log_prior, pairs = log_prior[live], np.transpose(np.triu_indices(len(live), 1))
    graph = example_graph(example_tasks(language.tasks), live, length)
    shape = len(pairs), len(_TILTS), graph.successors.size
    check_size(shape, "The sums over pairs of tasks", "Use fewer tasks.", MAX_WORK)
    each = jax.device_get(_each_pair(graph, pairs))

    # Laws are equal if they agree on the examples that both allow, and those have all the mass. The
    # first shows in the log-ratio and the second in Z, which is then 1.
    half = len(_TILTS) // 2
    squares = each.mean[:, half] ** 2 + each.variance[:, half]
    equal = (squares <= _ALIKE**2) & (each.log_total[:, half] > -_ALIKE)
    # Equality is transitive, so each task's lowest equal partner names its group.
    group = np.arange(len(live))
    np.minimum.at(group, pairs[equal, 1], pairs[equal, 0])
    members = [np.flatnonzero(group == first) for first in np.unique(group)]
    alike = tuple(tuple(live[tasks].tolist()) for tasks in members if len(tasks) > 1)
    covers = f"The mean ambiguity after m random examples of {length} tokens, with no query."
    if merge:
        log_prior = np.array([np.logaddexp.reduce(log_prior[tasks]) for tasks in members])
        kept = np.isin(pairs, group).all(axis=1)
        pairs, equal = np.searchsorted(np.unique(group), pairs[kept]), equal[kept]
        each, log_floor = _chernoff.Tilted(*(x[kept] for x in each)), -np.inf
        remark = " Tasks that are alike count as one."
    else:  # All but the likeliest of a group keep their share for ever.
        losers = np.concatenate([np.sort(log_prior[tasks])[:-1] for tasks in members])
        log_floor = np.logaddexp.reduce(losers, initial=-np.inf)
        remark = (
            f" Some tasks are alike, so it stays above {math.exp(log_floor):.3g}; with merge=True "
            "they count as one."
        )
    covers += remark if alike else ""
    # Moved once, as `demonstrations_for` calls `log_bounds` at each step of its bisection.
    log_prior, pairs, each = jax.device_put((log_prior, pairs, each))

    def log_bounds(shown: int) -> np.ndarray:
        if not len(pairs):
            return np.full(2, -np.inf)
        return np.maximum(_log_bounds(log_prior, pairs, each, np.float64(shown)), log_floor)

    logs = np.transpose([log_bounds(m) for m in shown])
    exponents = np.where(equal, 0.0, np.maximum(-each.log_total.min(axis=1), 0.0))
    exponent = float(exponents.min(initial=np.inf))
    lower, upper = np.exp(logs)
    return AmbiguityBounds(
        shown, lower, upper, logs[0], logs[1], exponent, alike, covers, log_bounds
    )


def _example_length(language: Language, length: int | None) -> int:
    # First, since wrapping a language that ends would cut its texts at arbitrary places.
    if language.eos is not None:
        raise ValueError("These bounds need m whole examples, but eos can end a text before that.")
    if not resets(language.tasks, language.delimiter):
        raise ValueError(
            "These bounds need independent examples, but no delimiter resets this language. Wrap "
            "its tasks in lt.Delimited, with carry = 0."
        )
    every = language.tasks.text_structure().every
    if length is None and every is None:
        raise ValueError("The delimiter falls by chance, so pass an example's tokens as length=.")
    if length is not None and every not in (None, count(length, "length", 1)):
        raise ValueError(f"length is {length}, but the delimiter follows every {every} tokens.")
    check_size((every or length or 0,), "An example", "Use shorter ones.", 2**14)
    return int(every or length or 0)


@compiled
def _each_pair(graph: Graph, pairs: Int[Table, "pair 2"]) -> _chernoff.Tilted:
    def one(pair: Array) -> _chernoff.Tilted:
        own = jnp.asarray(graph.log_probs)[..., pair], jnp.asarray(graph.successors)
        # The best tilt gives the exponent. For a finite m another tilt may give a tighter bound.
        return _chernoff.tilted(*own, jnp.append(_TILTS, _chernoff.best_tilt(*own)))

    size = max(1, 2**18 // (graph.successors[0].size * len(_TILTS)))
    return lax.map(one, pairs, batch_size=size)


_log_bounds = compiled(_chernoff.log_bounds)
