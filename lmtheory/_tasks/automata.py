"""Texts of several strings, each of which is a random walk through a deterministic automaton."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple, final

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int, PRNGKeyArray

from .._arguments.limits import check_size, counts
from .._arguments.tables import on_device
from .._numerics.arrays import take
from .._numerics.draws import categorical
from .._numerics.logspace import float_dtype, safe_log
from .._text.names import find
from ..extend import saved_as
from .built_in import AbstractBuiltInTasks


class _Walk(NamedTuple):
    state: Int[Array, "*task"]
    letters: Int[Array, "*task"]
    """Those of the present string."""
    strings: Int[Array, "*task"]
    """Those begun."""


@saved_as("automata", settings=["lengths", "strings"], arrays=["moves"])
@final
class AutomatonTasks(AbstractBuiltInTasks):
    """Each string starts in state 0, and takes each of a state's edges with the same chance.

    The tokens are the letters, then the one between two strings, and then the one that ends a text.

    Args:
        moves: `[task, state, letter]`: the state that each edge leads to, or -1 for no edge.
        lengths: The fewest and the most letters in a string. The number is uniform.
        strings: The same for the strings in a text.
    """

    moves: Int[Array, "task state letter"]
    lengths: tuple[int, int] = eqx.field(static=True)
    strings: tuple[int, int] = eqx.field(static=True)

    def __init__(self, moves: Any, lengths: Sequence[int], strings: Sequence[int]) -> None:
        table = np.asarray(moves)
        if table.ndim != 3 or table.dtype.kind != "i" or not table.size:
            raise ValueError("moves must be whole numbers [task, state, letter].")
        if table.min() < -1 or table.max() >= table.shape[1] or (table < 0).all(axis=2).any():
            raise ValueError("Every state needs an edge, and every edge must lead to a state.")
        self.moves = on_device(table.astype(np.int32))
        self.lengths, self.strings = _range(lengths, "lengths"), _range(strings, "strings")

    @property
    def num_tasks(self) -> int:
        return self.moves.shape[0]

    @property
    def vocab_size(self) -> int:
        return self.moves.shape[2] + 2

    def initial_state(self) -> _Walk:
        zeros = jnp.zeros(self.num_tasks, jnp.int32)
        return _Walk(zeros, zeros, zeros + 1)

    def next_log_probs(self, state: _Walk) -> Float[Array, "task vocab"]:
        return jax.vmap(self._law, (0, 0, None))(self.moves, state, _first(state))

    def advance(self, state: _Walk, token: Int[Array, ""]) -> _Walk:
        return jax.vmap(self._after, (0, 0, None))(self.moves, state, jnp.int32(token))

    def log_beliefs(self, state: _Walk) -> Float[Array, "task state"]:
        here = state.state[:, None] == jnp.arange(self.moves.shape[1], dtype=jnp.int32)[None]
        return jnp.where(here, 0.0, -jnp.inf).astype(float_dtype())

    def subfamily(self, indices: Int[Array, " part"] | Any) -> "AutomatonTasks":
        return jax.tree.map(lambda table: table[indices], self)

    def sampler_start(self, key: PRNGKeyArray, task: Int[Array, ""]) -> _Walk:
        return _Walk(*map(jnp.int32, (0, 0, 1)))

    def sampler_step(
        self, key: PRNGKeyArray, task: Int[Array, ""], carry: _Walk
    ) -> tuple[Int[Array, ""], _Walk]:
        moves = take(self.moves, task)
        token = categorical(key, self._law(moves, carry, carry))
        return token, self._after(moves, carry, token)

    def sampler_hidden(self, task: Int[Array, ""], carry: _Walk) -> Int[Array, ""]:
        return carry.state

    def _law(self, moves: Array, walk: _Walk, counted: _Walk) -> Float[Array, " vocab"]:
        """All tasks count alike, so the counts of any one serve, and their logs are taken once."""
        log_on, log_stop = _coin(counted.letters, self.lengths)
        log_more = _coin(counted.strings, self.strings)
        edges = take(moves, walk.state) >= 0
        log_counts = jnp.asarray(np.log(np.arange(len(edges) + 1).clip(1)), float_dtype())
        letters = jnp.where(edges, log_on - take(log_counts, edges.sum()), -jnp.inf)
        return jnp.concatenate([letters, log_stop + log_more])

    def _after(self, moves: Array, walk: _Walk, token: Int[Array, ""]) -> _Walk:
        last = moves.shape[1] - 1
        target = take(moves, walk.state, jnp.minimum(token, last))
        state = jnp.where(token > last, 0, jnp.where(target < 0, walk.state, target))
        strings = jnp.where(token == last + 2, 1, walk.strings + (token > last).astype(jnp.int32))
        return _Walk(state, jnp.where(token > last, 0, walk.letters + 1), strings)


def as_moves(
    automata: Mapping[str, Any], letters: Sequence[str]
) -> Int[np.ndarray, "task state letter"]:
    """From `{state: {letter: next state}}` for each, under the name that its errors give it."""
    for whose, own in automata.items():
        rows = own.values() if isinstance(own, Mapping) else ()
        if not rows or not all(isinstance(x, Mapping) and x for x in rows):
            raise ValueError(
                f"{whose} must give each state one or more edges, as in "
                '{"even": {"a": "odd"}, "odd": {"a": "even", "b": "odd"}}. The first is the start.'
            )
    shape = len(automata), max(map(len, automata.values())), len(letters)
    check_size(shape, "The automata", "Use fewer or smaller ones.", 2**28)
    moves = np.full(shape, -1, np.int32)
    for table, (whose, own) in zip(moves, automata.items(), strict=True):
        states = list(map(str, own))
        table[len(own) :, 0] = 0  # These states are never reached.
        for row, edges in zip(table, own.values(), strict=False):
            for letter, target in edges.items():
                place = find(str(letter), letters, f"letter in {whose}")
                row[place] = find(str(target), states, f"state in {whose}")
    return moves


def _coin(number: Int[Array, ""], bounds: tuple[int, int]) -> Float[Array, " 2"]:
    """The logs of going on and of stopping, at this number, if the last number is uniform."""
    left = jnp.maximum(bounds[1] - number, 0).astype(float_dtype())
    # If `left + 1` last numbers are still possible, this is one of them.
    stop = jnp.where(number < bounds[0], 0.0, 1 / (left + 1))
    return safe_log(jnp.stack([1 - stop, stop]))


def _first(state: _Walk) -> _Walk:
    return jax.tree.map(lambda x: x[0], state)


def _range(given: Sequence[int], name: str) -> tuple[int, int]:
    bounds = counts(given, name, 1)
    if len(bounds) != 2 or not bounds[0] <= bounds[1] < 2**30:
        raise ValueError(f"{name} must be the fewest and then the most, but is {given!r}.")
    return bounds[0], bounds[1]
