"""The base class of the public pytrees."""

from typing import TYPE_CHECKING

import equinox as eqx


class Module(eqx.Module):
    """An Equinox module whose methods can be passed straight to `jax.jit`.

    `jax.jit(language.posterior)` hashes and compares its function. Equinox turns a method into a
    pytree, on whose arrays both fail, so here methods stay Python's own and go by identity.
    """

    if not TYPE_CHECKING:
        __getattribute__ = object.__getattribute__
