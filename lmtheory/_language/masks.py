"""Which tokens count, as the argument `where` says."""

from collections.abc import Callable
from typing import Any, TypeAlias

import numpy as np
from jaxtyping import Bool

from .._arguments.limits import choice, kind_of
from .._arguments.tables import Table, as_array, is_traced, namespace
from .._text.tokens import PAD, Tokens
from .language import Language

Where: TypeAlias = str | Callable[[Any], Any] | None
"""A function from tokens to booleans of the same shape, or "answers", or "responses"."""


def counted(where: Where, tokens: Tokens, language: Language | None) -> Bool[Table, "*batch time"]:
    """The tokens that `where` selects. Padding never counts."""
    if where is None:
        return tokens != PAD
    if isinstance(where, str):
        chosen = np.broadcast_to(_in_layout(where, language, tokens.shape[-1]), tokens.shape)
    elif callable(where):
        # The user's function gets a copy, which it may write to.
        chosen = _checked(where(tokens if is_traced(tokens) else np.array(tokens)), tokens.shape)
    else:
        raise TypeError(
            'where must be "answers", "responses" or a function from tokens to booleans, but is '
            f"{kind_of(where)}. For texts whose mask you have, pass lambda tokens: mask."
        )
    return namespace(chosen, tokens).logical_and(chosen, tokens != PAD)


def require_counted(
    where: Where, tokens: Tokens, language: Language | None
) -> Bool[Table, "*batch time"]:
    """`counted`, for texts that would be wasted if none of their tokens were."""
    mask = counted(where, tokens, language)
    if where is not None and not is_traced(mask) and not mask.any():
        texts, time = np.prod(tokens.shape[:-1], dtype=int), tokens.shape[-1]
        cause = (
            f"They end before the first of their {where}: use longer texts."
            if isinstance(where, str)
            else "It must be True at each token whose prediction counts."
        )
        raise ValueError(f"where selects no token of {texts:,} texts of length {time}. {cause}")
    return mask


def counted_rows(
    where: Where, tokens: Tokens, language: Language | None
) -> Bool[Table, "*batch time+1"]:
    """The rows of a result that count. Without `where`, that after the last token does too."""
    mask, before = require_counted(where, tokens, language), int(where is None)
    # Row t predicts token t, so a mask of tokens leaves the last row out. Without `where`, row t +
    # 1 is real if token t is, and row 0 always is.
    widths = [(0, 0)] * (tokens.ndim - 1) + [(before, 1 - before)]
    return namespace(mask).pad(mask, widths, constant_values=bool(before))


def _in_layout(name: str, language: Language | None, time: int) -> Bool[np.ndarray, " time"]:
    choice(name, "where, if it is not a function,", "answers", "responses")
    instead = "Pass a function from tokens to booleans as where."
    if language is None:
        raise ValueError(f"where={name!r} needs a Language, which knows the layout. {instead}")
    structure = language.tasks.text_structure()
    if structure.every is None:
        raise ValueError(
            f"This language does not lay its texts out in examples of one length, so it has no "
            f"{name}. lt.Delimited(tasks, every=...) gives it such a layout. {instead}"
        )
    lengths = (structure.every - 1, 1) if structure.lengths is None else structure.lengths
    if not lengths:
        raise ValueError(f"These tasks do not agree on where their {name} stand. {instead}")
    first = lengths[0] if name == "responses" else structure.every - lengths[-1]
    place = np.arange(time) % (structure.every + (not structure.adjoins))
    return (first <= place) & (place < structure.every)


def _checked(result: Any, shape: tuple[int, ...]) -> Any:
    mask = as_array(result, "What where returned")
    if mask.dtype != bool:
        found = "None" if result is None else mask.dtype
        raise TypeError(f"where must return booleans, such as tokens == 2, but gave {found}.")
    if mask.shape != shape:
        raise ValueError(
            f"where must return a boolean for each token, of shape {shape}, but gave {mask.shape}. "
            "For one row that serves all texts, return np.broadcast_to(row, tokens.shape)."
        )
    return mask
