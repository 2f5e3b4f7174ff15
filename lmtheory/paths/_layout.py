"""A prompt as tokens, each with its role, and with holes where tokens are to be summed out."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from jaxtyping import Int

from .._arguments.limits import check_size, count
from .._text.names import find
from .._text.prompt import Prompt

HOLE = -2
MAX_EXAMPLE = 2**20
"""The most tokens in a response, and in an example of a saved family."""

Lengths = int | Sequence[int]


class Layout(NamedTuple):
    tokens: Int[np.ndarray, " time"]
    roles: Int[np.ndarray, " time"]

    @classmethod
    def join(cls, parts: Sequence["Layout"]) -> "Layout":
        return cls(
            *(np.concatenate(column).astype(np.int32) for column in zip(*parts, strict=True))
        )

    @classmethod
    def of(cls, tokens: Sequence[int] | np.ndarray, role: int) -> "Layout":
        return cls(np.asarray(tokens, np.int32), np.full(len(tokens), role, np.int32))

    @property
    def holes(self) -> Int[np.ndarray, " hole"]:
        return np.flatnonzero(self.tokens == HOLE).astype(np.int32)


def step_lengths(lengths: Lengths, steps: int) -> tuple[int, ...]:
    """The number of tokens in each step."""
    each = list(lengths) if np.ndim(lengths) else [lengths] * steps  # pyright: ignore[reportArgumentType]
    if len(each) != steps:
        raise ValueError(f"step_lengths has {len(each)} entries for {steps} steps.")
    checked = tuple(count(length, "A step's length", 1) for length in each)
    check_size((sum(checked),), "One response", "Use shorter steps.", MAX_EXAMPLE)
    return checked


def count_steps(prompts: Sequence[Prompt], steps: int | None) -> int:
    """The number of steps that all demonstrations share."""
    for prompt in prompts:
        if not isinstance(prompt, Prompt):
            raise TypeError(
                f"Only an lt.Prompt says where the steps are, but got a {type(prompt).__name__}."
            )
        for index, parts in enumerate(prompt.demonstrations):
            steps = steps or len(parts) - 1
            if len(parts) - 1 != steps:
                raise ValueError(
                    f"Demonstration {index} has {len(parts) - 1} steps, but {steps} are expected. "
                    "All need the same number of steps; None stands for one that is not shown."
                )
    if steps is None:
        raise ValueError("With no demonstration the number of steps is unknown, so pass steps=.")
    return steps


def shown_steps(show: str | Sequence[int], steps: int) -> tuple[int, ...]:
    named = {"steps": range(steps), "answer": [steps - 1]}
    if isinstance(show, str):
        show = list(named.values())[find(show, list(named), "show")]
    if not np.ndim(show):
        raise TypeError(f'show must be "steps", "answer" or a list of steps, such as [{show}].')
    shown = tuple(sorted({count(step, "A shown step") for step in show}))
    if not shown or shown[-1] >= steps:
        raise ValueError(f"show must list some of the steps 0 to {steps - 1}, but is {show}.")
    return shown


def hides_steps(prompt: Prompt) -> bool:
    return any(part is None for parts in prompt.demonstrations for part in parts)
