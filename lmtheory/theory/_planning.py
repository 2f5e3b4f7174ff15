"""How many demonstrations a task needs, and which."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import jax
import numpy as np
from jaxtyping import Float

from .._arguments.limits import WORKING_ELEMENTS, check_size, count, require_float64
from .._arguments.parameters import as_laws
from .._language import naming
from .._language.language import Language
from .._reader.errors import no_marking
from .._searches.teaching import MAX_SUBSETS, Lesson, log_mass_off, log_of_target, teach
from .._text.prompt import Prompt
from .._text.tokens import stack
from . import _bounds
from ._history import Measured, leaks, resets
from ._in_context import Parts, delimiters


class Plan(NamedTuple):
    """The fewest demonstrations that bring the mass off a task within a target, or `inf`."""

    exact: int | float
    by_bound: int | float
    """By the corrected form of Theorem 17."""
    by_printed_bound: int | float
    log_ambiguity: Float[np.ndarray, " most+1"]
    """The log of the mass off the task after 0, 1, ... demonstrations."""
    log_bound: Float[np.ndarray, " most+1"]
    """`inf` where an assumption fails."""
    log_printed_bound: Float[np.ndarray, " most+1"]

    def __repr__(self) -> str:  # The three curves would fill a screen.
        counts = f"by_bound={self.by_bound}, by_printed_bound={self.by_printed_bound}"
        return f"Plan(exact={self.exact}, {counts}, ...)"


def demonstrations_needed(
    language: Language,
    prompt: Prompt,
    target: float,
    *,
    max_demonstrations: int = 256,
    task: str | int | None = None,
) -> Plan:
    """How many demonstrations bring the mass off a task to `target` or less.

    The prompt's demonstrations are shown in order, and from the first again when they run out, up
    to `max_demonstrations`. The bounds are the ambiguity terms of `check_icl`, with n the prompt's
    length plus 1.

    Args:
        language: The language.
        prompt: The prompt.
        target: The mass that may stay off the task.
        max_demonstrations: Where to give up.
        task: The task to teach. By default it is the query's, with a tie broken by the prompt.

    Returns:
        The exact number, and those that each bound asks for.
    """
    require_float64("lt.theory")
    parts, log_target = Parts.of(language, prompt), log_of_target(target)
    most, pool = count(max_demonstrations, "max_demonstrations", 1), parts.demonstrations
    if not pool:
        raise ValueError("The prompt needs at least one demonstration to plan with.")
    shape = most + 1, most + 1, max(map(len, pool)) + 1 + language.num_tasks
    check_size(shape, "The prompts", "Lower max_demonstrations.", 2**28)
    prompts = [parts.showing(np.arange(m) % len(pool)) for m in range(most + 1)]
    with no_marking(f"That is in the prompt with max_demonstrations={most}."):
        language.posterior(prompts[-1].joined())  # Raises if it is impossible.
    task, _ = prompts[min(len(pool), most)].intended(language, task)

    lengths = [int(each.sizes(1, 0).length) for each in prompts]
    # One search serves every length. A sampled phi would certify nothing, so none is sampled.
    found = leaks(language, lengths[-1] - 1, sample=False, delimiters=parts.delimiters)
    measured = [Measured.of(found, length - 1) for length in lengths]
    sizes = [each.sizes(1, leak.value) for each, leak in zip(prompts, measured, strict=True)]
    log_prior, query, rows, _ = prompts[-1].tables(language)
    masks = np.arange(len(rows)) < np.arange(most + 1)[:, None]
    stacked = _bounds.Sizes(*np.transpose(sizes))
    terms = jax.device_get(_each_size(log_prior, query, rows, masks, stacked, np.int32(task)))
    evidence = np.maximum.accumulate([0.0, *prompts[-1].delimiter_evidence(language)])
    applies = [
        leak.exact and leak.value < math.inf and delimiters(nats).held
        for leak, nats in zip(measured, evidence, strict=True)
    ]
    printed, corrected = np.where(applies, terms.bounds, np.inf)
    printed[~(terms.favoured & terms.consistent.all(axis=1))] = np.inf
    # After a reset the demonstrations' log-likelihoods add up, so no prompt has to be read.
    if resets(language.tasks, language.delimiter):
        log_joints = np.cumsum([log_prior + query, *rows[:most]], axis=0)
    else:
        log_joints = _log_joints(language, prompts)
    exact = log_mass_off(log_joints, task)
    curves = exact, corrected, printed
    firsts = [min(np.flatnonzero(x <= log_target).tolist(), default=math.inf) for x in curves]
    return Plan(firsts[0], firsts[1], firsts[2], *curves)


def choose_demonstrations(
    language: Language,
    pool: Prompt,
    task: str | int,
    *,
    size: int | None = None,
    target: float | None = None,
    repeats: bool = False,
) -> Lesson:
    """The demonstrations that leave the least posterior mass off a task.

    Every choice is tried, in the pool's order, if there are at most 2^16. Otherwise one
    demonstration is added at a time, greedily. Ties go to the earliest. At most 256 are chosen.

    Args:
        language: The tasks and their prior, with a delimiter.
        pool: The demonstrations to choose from, and the query that follows them.
        task: The intended task, by name or id.
        size: How many to choose. Give this or `target`.
        target: Choose the fewest that bring the mass off the task to this or less.
        repeats: Whether a demonstration may be shown more than once, which can teach far better.

    Returns:
        Their indices in the pool, the mass that they leave off the task, and what was searched.
    """
    require_float64("lt.theory")
    parts = Parts.of(language, pool)
    intended = int(naming.task_ids(task, language.task_names, language.num_tasks))
    log_prior, query, rows, _ = parts.tables(language)

    def added(subsets: np.ndarray) -> np.ndarray:
        return sum(
            (rows[column] for column in subsets.T), np.tile(log_prior + query, (len(subsets), 1))
        )

    def read(subsets: np.ndarray) -> np.ndarray:
        return _log_joints(language, [parts.showing(row) for row in subsets])

    log_joints = added if resets(language.tasks, language.delimiter) else read
    limit = min(MAX_SUBSETS, 16 * WORKING_ELEMENTS // language.num_tasks)
    num = len(parts.demonstrations)
    lesson = teach(log_joints, num, intended, size, target, repeats=repeats, limit=limit)
    chosen = parts.showing(lesson.indices)
    with no_marking(f"That is in the prompt with the demonstrations {list(lesson.indices)}."):
        language.posterior(chosen.joined())  # Raises, with the position and the token.
    return lesson


def _log_joints(language: Language, prompts: Sequence[Parts]) -> Float[np.ndarray, "prompt task"]:
    """The batch is filled up to a power of two, so that searches share their programs."""
    texts = stack([each.joined() for each in prompts])
    filled = texts[np.arange(1 << (len(texts) - 1).bit_length()) % len(texts)]
    log_likelihoods = np.asarray(language.task_log_likelihoods(filled))[: len(texts)]
    return np.asarray(as_laws(language.log_prior)) + log_likelihoods


_each_size = jax.jit(jax.vmap(_bounds.in_context, (None, None, None, 0, 0, None)))
