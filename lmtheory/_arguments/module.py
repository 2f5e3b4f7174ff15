"""The base class of the public pytrees."""

import copy
from typing import TYPE_CHECKING, Any, TypeVar

import equinox as eqx

M = TypeVar("M", bound=eqx.Module)


class Module(eqx.Module):
    """An Equinox module whose methods can be passed straight to `jax.jit`.

    `jax.jit(language.posterior)` hashes and compares its function. Equinox turns a method into a
    pytree, on whose arrays both fail, so here methods stay Python's own and go by identity.
    The price is that `eqx.filter_grad(language.log_prob)` sees none of the language's arrays.
    """

    if not TYPE_CHECKING:
        __getattribute__ = object.__getattribute__


def replaced(module: M, **fields: Any) -> M:
    """A copy with other values in some fields. Unlike `eqx.tree_at`, it reaches static ones."""
    other = copy.copy(module)
    for name, value in fields.items():
        object.__setattr__(other, name, value)
    return other
