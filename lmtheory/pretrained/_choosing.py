"""Which demonstrations of a pool teach a task to a model."""

import functools

import numpy as np
from jaxtyping import Float, Int

from .._searches.teaching import MAX_SHOWN, MAX_SUBSETS, Lesson, teach
from .._text.names import find
from . import _wording
from ._model import Model
from ._setting import TOO_LONG, Evidence, Scoring, Setting, by_scoring, counted, parts_of
from ._spec import Spec

_WHOLE_SUBSETS, _WHOLE_SHOWN = 64, 16
"""With whole-prompt scoring each subset costs a pass for each task."""


def choose_demonstrations(
    spec: Spec,
    model: Model,
    task: str | int,
    *,
    size: int | None = None,
    target: float | None = None,
    scoring: Scoring | None = None,
    evidence: Evidence | None = None,
    repeats: bool = False,
) -> Lesson:
    """Choose from `spec.pool` what to add to the prompt, to leave the least mass off a task.

    Every choice is tried, in the pool's order, if there are at most 2^16, or 64 with whole
    scoring. Otherwise they are added greedily. Whole scoring gives up on a target after 16.

    Args:
        spec: The tasks, the prompt and the pool.
        model: The model.
        task: The task to teach, by name or index.
        size: How many to add.
        target: In place of a size, the posterior mass that may stay off the task.
        scoring: As in `read`.
        evidence: As in `read`.
        repeats: Whether one may be added more than once. Separate scoring counts each showing as
            fresh evidence, and whole scoring as the model does.

    Returns:
        Their indices in the pool, the mass that they leave off the task, and what was searched.
    """
    choose = functools.partial(_choose, task=task, size=size, target=target, repeats=repeats)
    warning = f"{TOO_LONG} in the search of the pool."
    return by_scoring(choose, spec, model, scoring, evidence, warning)


def _choose(
    setting: Setting, task: str | int, size: int | None, target: float | None, repeats: bool
) -> Lesson:
    spec = setting.spec
    intended = find(task, list(spec.tasks), "task")
    if not spec.pool:
        raise ValueError("There is no pool of demonstrations to choose from.")
    shown, pool = setting.examples, [_wording.pieces(spec, x) for x in spec.pool]

    @functools.cache  # Not run until `teach` has checked its arguments.
    def alone() -> Float[np.ndarray, "text task"]:
        scores = setting.scores([*pool, *shown, (setting.query,)])
        # A text's first piece is its input, or the query, and so is no output.
        return np.array([x.totals[int(setting.outputs) :].sum(axis=0) for x in scores])

    def log_joints(subsets: Int[np.ndarray, "subset size"]) -> Float[np.ndarray, "subset task"]:
        if not setting.whole:
            return setting.log_prior + alone()[len(pool) :].sum(0) + alone()[subsets].sum(1)
        prompts = [[*shown, *(pool[i] for i in row)] for row in subsets]
        scores = setting.scores([_wording.joined(x, setting.query) for x in prompts])
        parts = [parts_of([x], examples) for x, examples in zip(scores, prompts, strict=True)]
        return setting.log_prior + np.array([counted(x, setting.outputs) for x in parts])

    limit, longest = (_WHOLE_SUBSETS, _WHOLE_SHOWN) if setting.whole else (MAX_SUBSETS, MAX_SHOWN)
    lesson = teach(
        log_joints, len(pool), intended, size, target, repeats=repeats, limit=limit, longest=longest
    )
    return lesson._replace(searched=f"{lesson.searched}, by {setting.scoring} scoring")
