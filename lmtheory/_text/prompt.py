"""Few-shot and chain-of-thought prompts, before they are joined into tokens."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, TypeAlias, final

import numpy as np

from .._arguments.containers import as_list, require_order
from .tokens import PAD, as_ids

Part: TypeAlias = str | tuple[int, ...]
PartLike: TypeAlias = str | int | Sequence[int] | Sequence[str] | Any


@final
class Joined(str):
    """Strings with spaces between them. A language of characters reads them without."""

    pieces: tuple[str, ...]


@final
@dataclass(frozen=True, init=False)
class Prompt:
    """Demonstrations and a query, read as `x1 y1 ; x2 y2 ; ... ; query`.

    Args:
        demonstrations: `(x, y)` pairs, or `(x, y1, ..., yL)` for a chain of thought, in which
            `None` hides a step. Each part is text, a token id or a list of either.
        query: The input whose answer is wanted.
        delimiters: The token after each demonstration, by name or id, or one token for all. By
            default it is the language's own. If the tasks have no delimiter of their own, any
            token may serve as one.
    """

    demonstrations: tuple[tuple[Part | None, ...], ...]
    query: Part
    delimiters: tuple[Part, ...]

    def __init__(
        self,
        demonstrations: Iterable[Sequence[PartLike | None]] = (),
        query: PartLike = (),
        *,
        delimiters: PartLike = (),
    ) -> None:
        require_order(demonstrations, "demonstrations")
        checked = tuple(_demonstration(parts, i) for i, parts in enumerate(demonstrations))
        # The class is frozen, so plain assignment would raise.
        object.__setattr__(self, "demonstrations", checked)
        object.__setattr__(self, "query", _part(query, "The query"))
        object.__setattr__(self, "delimiters", _delimiters(delimiters, len(checked)))


def _delimiters(given: Any, shown: int) -> tuple[Part, ...]:
    require_order(given, "delimiters")
    given = as_list(given)
    each = given if isinstance(given, list | tuple) or np.ndim(given) else [given] * shown
    if len(each) not in (0, shown):
        raise ValueError(f"There are {len(each)} delimiters for {shown} demonstrations.")
    return tuple(_part(token, "A delimiter") for token in each)


def _demonstration(parts: Any, index: int) -> tuple[Part | None, ...]:
    name = f"Demonstration {index}"
    require_order(parts, name)
    parts = (
        () if isinstance(parts, str | Mapping) or not isinstance(parts, Iterable) else tuple(parts)
    )
    if len(parts) < 2:
        raise ValueError(f"{name} must be a pair (x, y), or (x, y1, ..., yL) with L steps.")
    steps = (
        None if step is None else _part(step, f"A step of {name.lower()}") for step in parts[1:]
    )
    return (_part(parts[0], f"The input of {name.lower()}"), *steps)


def _part(part: Any, name: str) -> Part:
    if part is None:
        raise ValueError(f"{name} is None, but only a step can be hidden.")
    if isinstance(part, str):
        return part
    part = as_list(part)
    if isinstance(part, list | tuple) and part and all(isinstance(word, str) for word in part):
        joined = Joined(" ".join(part))
        joined.pieces = tuple(part)
        return joined
    ids = as_ids(part, name)
    if not isinstance(ids, np.ndarray):
        raise TypeError(f"{name} is traced. Build a Prompt outside jit and pass its encoding in.")
    if ids.ndim > 1:
        raise ValueError(f"{name} must be one sequence, but has shape {ids.shape}.")
    tokens = np.atleast_1d(ids).tolist()
    # A part may be a row of a padded batch, and its padding must not land inside the prompt.
    while tokens and tokens[-1] == PAD:
        tokens.pop()
    return tuple(tokens)
