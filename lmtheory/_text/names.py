"""Names of tokens and tasks: checking them, and finding them again."""

import difflib
import heapq
import unicodedata
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence, Set

from .._arguments.limits import count

_MOST_COMPARED = 10_000
_MOST_LISTED = 24


def canonical(text: str) -> str:
    """`text` with its accents composed, so that every way of typing a name is equal."""
    return unicodedata.normalize("NFC", text)


def as_names(names: Iterable[str], what: str, *, spaces: bool) -> tuple[str, ...]:
    """Distinct, non-empty strings with no control characters, and no spaces unless allowed."""
    checked = []
    for name in in_order(names, what):
        if not name.strip() or any(unicodedata.category(c) in ("Cc", "Cs") for c in name):
            raise ValueError(f"{what} holds {name!r}, which is blank or has a control character.")
        if not spaces and name.split() != [name]:
            raise ValueError(f"{what} holds {name!r}, but white space separates tokens in text.")
        checked.append(canonical(name))
    require_distinct(checked, what)
    return tuple(checked)


def in_order(names: Iterable[str], what: str) -> tuple[str, ...]:
    """Plain strings, from a container that has an order."""
    if isinstance(names, str | Set | Mapping) or not isinstance(names, Iterable):
        raise TypeError(f"{what} must be a list of strings in order, not a {type(names).__name__}.")
    names = tuple(names)
    for name in (name for name in names if not isinstance(name, str)):
        raise TypeError(f"{what} must hold strings, but holds {name!r}.")
    return tuple(map(str, names))


def require_distinct(names: Iterable[str], what: str) -> None:
    for name, times in Counter(names).most_common(1):
        if times > 1:
            raise ValueError(f"{what} holds {name!r} {times} times. Names must be distinct.")


def suggest(name: str, known: Iterable[str]) -> str:
    """A sentence that offers the known name nearest to `name`, or all of a few if none is near."""
    known = list(known)
    folded = {candidate.casefold(): candidate for candidate in known}
    wanted, candidates = name[:100].casefold(), list(folded)
    if len(candidates) > _MOST_COMPARED:  # difflib would take half a minute for a million.
        letters = set(wanted)
        candidates = heapq.nsmallest(
            _MOST_COMPARED,
            candidates,
            key=lambda x: len(letters.symmetric_difference(x)) + abs(len(x) - len(wanted)),
        )
    # A few names can all be listed if none is near. Of many, the nearest is always offered.
    cutoff = 0.5 if len(known) <= _MOST_LISTED else 0
    if nearest := difflib.get_close_matches(wanted, candidates, n=1, cutoff=cutoff):
        return f"The nearest known name is {quote(folded[nearest[0]])}."
    return f"The known names are {', '.join(map(quote, known))}." if known else "None is known."


def quote(name: str) -> str:
    """`name` for a message: escaped, and cut if it is very long."""
    return repr(name) if len(name) <= 60 else f"{name[:60]!r}..."


def find(name: str | int, names: Sequence[str], what: str) -> int:
    """The index of a name, or an index checked against the number of names."""
    if not isinstance(name, str):
        index = count(name, what)
        if index >= len(names):
            raise ValueError(f"{what} is {index}, but the ids run from 0 to {len(names) - 1}.")
        return index
    if canonical(name) not in names:
        raise ValueError(f"Unknown {what} {quote(name)}. {suggest(name, names)}")
    return names.index(canonical(name))
