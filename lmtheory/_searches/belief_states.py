"""Every state that the Bayes reader can reach, with the histories that lead to one state merged."""

from collections.abc import Iterator
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from .._arguments.limits import check_size, count, require
from .._arguments.parameters import as_laws, lawful
from .._arguments.tables import is_traced
from .._execution.compiling import compiled
from .._interface.process import count_beliefs, require_length
from .._interface.steps import State
from .._interface.tasks import AbstractTasks
from .._language.core import Progress
from .._language.language import Language
from .._numerics.arrays import size_of
from .._numerics.logspace import float_dtype
from .._numerics.sums import RunningSum

MAX_NODES = 2**21
_MOST_NUMBERS = 2**27
_AT_ONCE = 2**17
_FEW = 16


class BeliefTree(NamedTuple):
    """The distinct beliefs that texts lead to, and how likely each is."""

    beliefs: Float[np.ndarray, "node task state"]
    """In the order in which they are first reached. Node 0 is the start."""
    probs: Float[np.ndarray, "length+1 node"]
    """Row t is the law of the node after t tokens. A text that has ended stays where it is."""


def bayes_loss(language: Language, length: int) -> Float[np.ndarray, " length"]:
    """The least loss that any model can have at each position: the floor under a training curve.

    Histories that leave the reader in one state are merged, so long lengths work wherever there are
    few such states. Two states are one if they are so close that, over the whole length, merging
    can move a log-probability by about 1e-6, or 1e-3 in float32. It moves far less in a process
    that forgets. Call it outside `jit`.

    Args:
        language: The language.
        length: The number of positions.

    Returns:
        Entry t is the entropy of token t + 1 given the first t, in nats, among the texts that have
        not ended.

    Example:
        ```python
        print(lt.bayes_loss(lt.zoo.rrxor(), 1000)[[0, 9, 999]].round(4))
        # [0.6931 0.5158 0.4621]
        ```
    """
    graph, losses = _explored(language, count(length, "length"), length - 1), np.zeros(length)
    for t, (nodes, probs) in zip(range(length), graph.levels(), strict=False):
        laws = graph.laws.rows[nodes]
        logs = np.log(laws, where=laws > 0, out=np.zeros_like(laws))
        losses[t] = -probs @ (laws * logs).sum(axis=1) / ((probs @ laws).sum() or 1)
    return losses


def belief_tree(language: Language, length: int) -> BeliefTree:
    """Every belief about the hidden state that a text of up to `length` tokens can lead to.

    These are the mixed states of computational mechanics. Beliefs whose logs agree to about 1e-9,
    or 3e-5 in float32, are one node. Call it outside `jit`.

    Args:
        language: A language with hidden states.
        length: The most tokens.

    Returns:
        The beliefs, and the probability of each after every number of tokens.

    Example:
        ```python
        print(lt.belief_tree(lt.zoo.rrxor(), 100).beliefs.shape)
        # (36, 1, 5)
        ```
    """
    graph = _explored(language, count(length, "length"), length, needs_beliefs=True)
    levels = [level for _, level in zip(range(length + 1), graph.levels(), strict=False)]
    log_beliefs = graph.in_chunks(_log_beliefs, np.arange(len(graph.ids)))
    ids: dict[bytes, int] = {}
    merged = np.array([ids.setdefault(key, len(ids)) for key in _keys([log_beliefs], _scale(0))])
    check_size((length + 1, len(ids)), "The probabilities", "Lower the length.")
    probs = [np.bincount(merged[nodes], weights, len(ids)) for nodes, weights in levels]
    first = np.unique(merged, return_index=True)[1]
    return BeliefTree(np.exp(log_beliefs[first]), np.array(probs))


def _explored(language: Language, length: int, depth: int, needs_beliefs: bool = False) -> "_Graph":
    """The graph of the texts of up to `depth` tokens, with cells that suit the length."""
    graph = _Graph(language, length, length)
    if needs_beliefs:  # Without hidden states, fail before the work.
        count_beliefs(graph.tasks)
    try:
        return graph.explore(depth)
    except _TooManyStates:
        # A process that forgets also forgets what merging did, so larger cells may serve. They do
        # if the graph stays with the exact reader along some texts.
        if _scale(0) < _scale(length):
            graph = _Graph(language, length, 0).explore(depth)
            if graph.drift(language, depth) <= _tolerance():
                return graph
        raise


class _TooManyStates(ValueError):
    pass


class _Growing:
    """An array that gains rows, in constant time for each."""

    def __init__(self, first: np.ndarray) -> None:
        self._space, self._size = np.array(first), len(first)

    @property
    def rows(self) -> np.ndarray:
        return self._space[: self._size]

    def extend(self, more: np.ndarray) -> None:
        start, self._size = self._size, self._size + len(more)
        if self._size > len(self._space):
            self._space = np.resize(self._space, (2 * self._size, *self._space.shape[1:]))
        self._space[start : self._size] = more


class _Graph:
    """Nodes are the reader's states, numbered as they are found. Each is expanded once."""

    def __init__(self, language: Language, length: int, steps: int) -> None:
        require(language, Language, "language")
        if is_traced(language):
            raise TypeError("The number of beliefs depends on the tables. Call this outside jit.")
        require_length(language.tasks, length)
        self._scale = _scale(steps)
        self.tasks, self._eos = lawful(language.tasks).sized_for(length), language.eos
        start = self.tasks.initial_state(), as_laws(language.log_prior).astype(float_dtype()), False
        leaves, self._structure = jax.tree.flatten(start)
        self._leaves = [_Growing(np.asarray(leaf)[None]) for leaf in leaves]
        self._size = size_of([leaf.rows for leaf in self._leaves])
        self.ids = dict.fromkeys(_keys([leaf.rows for leaf in self._leaves], self._scale), 0)
        self.laws = _Growing(np.zeros((0, language.vocab_size)))
        self._children = _Growing(np.zeros((0, language.vocab_size), np.int64))

    def explore(self, depth: int) -> "_Graph":
        """Find the nodes of up to `depth` tokens, and their laws."""
        for read in range(depth + 1):
            if not len(new := np.arange(len(self.laws.rows), len(self.ids))):
                break
            self.laws.extend(np.exp(self.in_chunks(_log_law, new).astype(np.float64)))
            for start in range(0, len(new) if read < depth else 0, self._width):
                self._expand(new[start : start + self._width], read + 1)
        return self

    def drift(self, language: Language, depth: int) -> float:
        """The most that a log-probability differs from the exact reader's, on some texts."""
        tokens = np.asarray(language.sample(jax.random.key(0), 64, depth).tokens)
        nodes = np.zeros((len(tokens), depth + 1), np.int64)
        for t, column in enumerate(tokens.T):
            nodes[:, t + 1] = np.where(
                column < 0, nodes[:, t], self._children.rows[nodes[:, t], column]
            )
        exact = np.asarray(language.next_log_probs(tokens))
        possible = (exact > -np.inf) & (self.laws.rows[nodes] > 0)
        return float(np.abs(np.log(self.laws.rows[nodes][possible]) - exact[possible]).max())

    def levels(self) -> Iterator[tuple[np.ndarray, np.ndarray]]:
        """The nodes after 0, 1, ... tokens, with their probabilities, as far as was explored."""
        nodes, probs = np.zeros(1, np.int64), np.ones(1)
        while True:
            yield nodes, probs
            laws = self.laws.rows[nodes]
            ended = ~laws.any(axis=1)
            reached = np.append(self._children.rows[nodes][laws > 0], nodes[ended])
            weights = np.append((probs[:, None] * laws)[laws > 0], probs[ended])
            nodes, places = np.unique(reached, return_inverse=True)
            probs = np.bincount(places, weights)

    def in_chunks(self, function: Any, nodes: np.ndarray) -> np.ndarray:
        starts = range(0, len(nodes), self._width)
        return np.concatenate([self._call(function, nodes[i : i + self._width]) for i in starts])

    @property
    def _width(self) -> int:
        return min(max(_AT_ONCE // (self._size * self.tasks.vocab_size), 1), 512)

    def _call(self, function: Any, nodes: np.ndarray) -> Any:
        """On one of two numbers of rows, as each is a program. A long chain adds a node a step."""
        filled = np.resize(nodes, min(self._width, _FEW) if len(nodes) <= _FEW else self._width)
        states = jax.tree.unflatten(self._structure, [leaf.rows[filled] for leaf in self._leaves])
        return jax.tree.map(
            lambda x: np.asarray(x)[: len(nodes)], function(self.tasks, self._eos, states)
        )

    def _expand(self, nodes: np.ndarray, depth: int) -> None:
        live, known = self.laws.rows[nodes] > 0, len(self.ids)
        leaves = [leaf[live] for leaf in jax.tree.leaves(self._call(_children, nodes))]
        keys = _keys(leaves, self._scale)
        found = np.array([self.ids.setdefault(key, len(self.ids)) for key in keys], int)
        if len(self.ids) > min(MAX_NODES, _MOST_NUMBERS // self._size):
            raise _TooManyStates(
                f"The reader has over {known:,} distinct states within {depth} tokens, which is "
                "the limit. Lower the length, or average over texts from language.sample."
            )
        distinct, first = np.unique(found, return_index=True)
        for store, leaf in zip(self._leaves, leaves, strict=True):
            store.extend(leaf[first[distinct >= known]])
        children = np.zeros(live.shape, np.int64)
        children[live] = found
        self._children.extend(children)


def _tolerance() -> float:
    """How far merging may move a log-probability in all."""
    return 2.0**-20 if float_dtype() == np.float64 else 2.0**-10


def _scale(steps: int) -> float:
    """The cells to a unit.

    Each of the `steps` moves a state to the first that was found in its cell. Where a belief drifts
    slowly, those moves all go one way and add up, so the cells shrink as the steps grow.
    """
    least = 2.0**30 if float_dtype() == np.float64 else 2.0**15
    return max(least, 2 ** max(steps - 1, 0).bit_length() / _tolerance())


def _keys(leaves: list[np.ndarray], scale: float) -> list[bytes]:
    """One for each row. Floats go on a grid, shifted so that round numbers are far from an edge."""
    flat = [leaf.reshape(len(leaf), leaf[:1].size).astype(np.float64) for leaf in leaves]
    return list(map(bytes, np.floor(np.hstack(flat) * scale + 0.5)))


def _progress(state: State, log_posterior: Array) -> Progress:
    return Progress(state, RunningSum.of(log_posterior))


@compiled
def _log_law(tasks: AbstractTasks, _: Any, nodes: tuple) -> Float[Array, "node vocab"]:
    log_laws = jax.vmap(lambda x, y: _progress(x, y).next_log_probs(tasks))(nodes[0], nodes[1])
    return jnp.where(nodes[2][:, None], -jnp.inf, log_laws)


@compiled
def _log_beliefs(tasks: AbstractTasks, _: Any, nodes: tuple) -> Float[Array, "node task state"]:
    return jax.vmap(tasks.log_beliefs)(nodes[0]).astype(float_dtype()) + nodes[1][..., None]


@compiled
def _children(tasks: AbstractTasks, eos: int | None, nodes: tuple) -> tuple:
    def child(state: State, log_posterior: Array, token: Array) -> tuple:
        after = _progress(state, log_posterior).after(tasks, token)
        return after.state, after.log_posterior, token == (-1 if eos is None else eos)

    tokens = jnp.arange(tasks.vocab_size, dtype=jnp.int32)
    return jax.vmap(jax.vmap(child, (None, None, 0)), (0, 0, None))(nodes[0], nodes[1], tokens)
