"""Which predictors are ours, and so need no checks of what they return."""

from typing import Any, TypeVar

C = TypeVar("C", bound=type)

_BUILT_IN: set[type] = set()


def built_in(cls: C) -> C:
    """Mark a predictor of ours: it is causal, gives laws, and takes padding and any batch axes."""
    _BUILT_IN.add(cls)
    return cls


def is_foreign(predictor: Any) -> bool:
    """A user's subclass of one of ours is foreign too, as it may override anything."""
    return type(predictor) not in _BUILT_IN
