"""What demonstrations say about their path, beside the bounds that predict it."""

from collections.abc import Sequence

import numpy as np
from jax import random

from .. import theory, zoo
from .._evaluation.intervals import with_intervals
from .._numerics.limits import count, counts
from .._text.columns import Columns, combine


def steps_and_answers(
    *, demonstrations: Sequence[int] = (0, 1, 2, 3, 4, 6), num: int = 4000, seed: int = 0
) -> Columns:
    """The mean ambiguity over the paths of `zoo.arithmetic`, `measured` and between its two bounds.

    Every path is equally likely. Each `prompt` shows every step or the answers only, and has the
    `exponent` of `theory.ambiguity_bounds`.

    Args:
        demonstrations: The numbers of demonstrations to try.
        num: The prompts or texts that each point is a mean over.
        seed: Fixes everything that is random.

    Returns:
        A table, which `lt.plot.steps_and_answers` draws.
    """
    shown, tables = counts(demonstrations, "demonstrations"), {}
    for name, show in ("answer only", "answer"), ("every step", "steps"):
        language = zoo.arithmetic(show, leak=1.0)  # pyright: ignore[reportArgumentType]
        bounds = theory.ambiguity_bounds(language, shown)
        width = (language.tasks.text_structure().every or 0) + 1
        texts = language.sample(random.key(seed), count(num, "num", 1), max(shown) * width).tokens
        ambiguity = np.asarray(language.posterior_trajectory(texts).ambiguity)
        tables[name] = {
            "demonstrations": np.array(shown),
            **with_intervals("measured", ambiguity[:, np.array(shown) * width].T, within=(0, 1)),
            "upper bound": bounds.upper,
            "lower bound": bounds.lower,
            "exponent": np.full(len(shown), bounds.exponent),
        }
    return combine("prompt", tables)
