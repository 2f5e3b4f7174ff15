"""How much of the history outlives a delimiter: Assumption 15 of Jiao et al. (2026)."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float

from .._arguments.limits import count, require_float64
from .._interface.steps import State
from .._interface.structure import TextStructure
from .._interface.tasks import AbstractTasks
from .._language.language import Language
from .._numerics.logspace import float_dtype
from .._searches.reachable import Supremum, supremum
from ..paths import World
from ..paths._world import scorer_of


class Measured(NamedTuple):
    """A largest value over histories."""

    value: float
    exact: bool
    """If False, there were too many histories. The value is then a sampled lower bound, and
    certifies nothing."""

    @classmethod
    def of(cls, parts: Sequence[Supremum], length: int) -> "Measured":
        value = max((part.at(length) for part in parts), default=0.0)
        # A lower bound of inf is exact, however many histories were left out.
        return cls(value, value == math.inf or all(part.exact_length >= length for part in parts))


def history_leak(language: Language | World, length: int) -> Measured:
    """How much the examples before a delimiter still change a task's law after it.

    This is phi of Assumption 15: the largest |log q(t | h ; s, task) - log q(t | s, task)|, where
    `;` is the delimiter.

    The maximum is over all texts `h ; s t` of at most `length` tokens, and s may hold delimiters
    too. In a `Language`, `h ; s` must be possible under the task, and the task under the prior. In
    a `World` a task also reads what other tasks wrote, so every text counts.

    Histories that lead to equal states are followed once, so n-grams allow any length. If the
    distinct states pass 256 MiB, or their successors 4 GiB, a random few of each length are
    followed, and the result is only a lower bound. `Delimited` without `carry` has phi = 0 by
    construction, as do the languages of a `World` that is built on it.

    Args:
        language: A language or a world with a delimiter.
        length: The most tokens in a text.

    Returns:
        phi, and whether it is exact or only a lower bound.
    """
    require_float64("lt.theory")
    longest = max(count(length, "length") - 1, 0)
    return Measured.of(leaks(language, longest, sample=True), longest)


def leaks(
    source: Language | World, longest: int, *, sample: bool, delimiters: Sequence[int] = ()
) -> list[Supremum]:
    """phi after histories of each length, for each family that does not reset by construction.

    It is measured for each of a prompt's `delimiters`, by default for the language's own.
    """
    if isinstance(source, World):
        language, families, expand = source.language, scorer_of(source).roles.families, _after_any
    elif isinstance(source, Language):
        language, families, expand = source, (source.tasks,), _after_possible
    else:
        raise TypeError(f"Expected a Language or a World, not {type(source).__name__}.")
    # A world's paths may use a task that has no prior in its language.
    live = np.asarray(language.log_prior > -np.inf) | isinstance(source, World)
    return [
        supremum(
            expand,
            (family, delimiter, language.eos),
            _Pair(family.initial_state(), family.initial_state(), np.int32(0), live),
            longest,
            sample=sample,
        )
        for family in (each.sized_for(longest + 1) for each in families)
        for delimiter in sorted(set(delimiters)) or [language.delimiter]
        if delimiter is not None and not resets(family, delimiter)
    ]


def resets(family: AbstractTasks, delimiter: int | None) -> bool:
    """Whether, by construction, this delimiter carries no evidence and erases the history."""
    structure = family.text_structure()
    return structure.resets and delimiter is not None and structure.is_delimiter(delimiter)


class _Pair(NamedTuple):
    whole: State
    """After `h ; s`."""
    recent: State
    """After s alone."""
    position: Any
    """The tokens of the current example, where that has a fixed length."""
    live: Any
    """The tasks that count."""


_Model = tuple[AbstractTasks, int, int | None]


def _after_possible(model: _Model, now: _Pair) -> tuple[Float[Array, ""], _Pair, Array]:
    return _expand(model, now, model[0].next_log_probs(now.whole) > -jnp.inf)


def _after_any(model: _Model, now: _Pair) -> tuple[Float[Array, ""], _Pair, Array]:
    family = model[0]
    structure = family.text_structure()
    is_delimiter = structure.is_delimiter(jnp.arange(family.vocab_size))
    allowed = jnp.ones(family.vocab_size, bool)
    if (every := example_length(structure)) is not None:
        allowed = jnp.where(
            now.position == every, is_delimiter, ~(is_delimiter & structure.reserved)
        )
    return _expand(model, now, jnp.broadcast_to(allowed, (family.num_tasks, len(allowed))))


def _expand(
    model: _Model, now: _Pair, allowed: Bool[Array, "task vocab"]
) -> tuple[Float[Array, ""], _Pair, Array]:
    """The gap here, and a child for each token. In one more child, s starts after the delimiter."""
    family, delimiter, eos = model
    whole, recent = (family.next_log_probs(x).astype(float_dtype()) for x in now[:2])
    ended = jnp.all(jnp.isneginf(whole), axis=1)
    # `!=` drops the tokens that both laws rule out, whose difference would be NaN.
    counted = (now.live & ~ended)[:, None] & (whole != recent)
    gap = jnp.max(jnp.where(counted, jnp.abs(whole - recent), 0.0))

    tokens = jnp.array([*range(family.vocab_size), delimiter], jnp.int32)
    advance = jax.vmap(family.advance, (None, 0))
    restarted = jax.tree.map(
        lambda leaf, start: leaf.at[-1].set(start),
        advance(now.recent, tokens),
        family.initial_state(),
    )
    live = now.live[None] & allowed.T[tokens] & (tokens != (-1 if eos is None else eos))[:, None]
    # Left at 0 where examples have no fixed length, so that it keeps no equal states apart.
    position = jnp.zeros_like(tokens)
    every = example_length(family.text_structure())
    if every is not None:  # Elsewhere the delimiter's id is a word.
        live = live.at[-1].set(live[-1] & (now.position == every))
        position += (now.position + 1) % (every + 1)
    return gap, _Pair(advance(now.whole, tokens), restarted, position, live), jnp.any(live, axis=1)


def example_length(structure: TextStructure) -> int | None:
    """The tokens between two delimiters, if that is fixed."""
    return None if structure.delimiter is None else structure.every
