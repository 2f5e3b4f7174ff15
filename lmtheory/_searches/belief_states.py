"""Every state that the Bayes reader can reach, with the histories that lead to one state merged."""

from collections.abc import Iterator
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float

from .._arguments.limits import check_size, count, require
from .._arguments.parameters import as_laws, lawful
from .._arguments.tables import is_traced
from .._interface.process import count_beliefs, has_log_beliefs, require_length
from .._interface.steps import State
from .._interface.tasks import AbstractTasks
from .._language.core import Progress
from .._language.language import Language
from .._numerics.arrays import size_of
from .._numerics.logspace import float_dtype
from .._numerics.sums import RunningSum
from .states import MOST_NUMBERS, Search, cells, cells_to_a_unit, tolerance

MAX_NODES = 2**21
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
        # A text that has ended has a law of zeros, so the divisor is the mass that goes on.
        losses[t] = -probs @ (laws * logs).sum(axis=1) / ((probs @ laws).sum() or 1)
    return losses


def belief_tree(language: Language, length: int) -> BeliefTree:
    """Every belief about the hidden state that a text of up to `length` tokens can lead to.

    These are the mixed states of computational mechanics. Beliefs whose logs agree to about 1e-9,
    or 3e-5 in float32, are one node. Signed beliefs are compared with no logs. Call it outside
    `jit`.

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
    in_logs, nodes = has_log_beliefs(graph.tasks), np.arange(len(graph.search))
    found = graph.search.visit(_log_beliefs if in_logs else _beliefs, nodes, graph.widths)
    # States that differ in something else, such as a position, can hold the same beliefs.
    ids: dict[bytes, int] = {}
    merged = np.array([ids.setdefault(key, len(ids)) for key in cells([found], cells_to_a_unit(0))])
    check_size((length + 1, len(ids)), "The probabilities", "Lower the length.")
    probs = [np.bincount(merged[nodes], weights, len(ids)) for nodes, weights in levels]
    first = np.unique(merged, return_index=True)[1]
    return BeliefTree(np.exp(found[first]) if in_logs else found[first], np.array(probs))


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
        if cells_to_a_unit(0) < cells_to_a_unit(length):
            graph = _Graph(language, length, 0).explore(depth)
            if graph.drift(language, depth) <= tolerance():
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
    """The reader's states, with each one's law of the next token and the states that follow."""

    def __init__(self, language: Language, length: int, steps: int) -> None:
        require(language, Language, "language")
        if is_traced(language):
            raise TypeError("The number of beliefs depends on the tables. Call this outside jit.")
        require_length(language.tasks, length)
        self.tasks = lawful(language.tasks).sized_for(length)
        start = self.tasks.initial_state(), as_laws(language.log_prior).astype(float_dtype()), False
        self.search = Search(_expand, (self.tasks, language.eos), start, cells_to_a_unit(steps))
        size = size_of(start) + 1
        self._most = min(MAX_NODES, MOST_NUMBERS // size)
        width = min(max(_AT_ONCE // (size * language.vocab_size), 1), 512)
        self.widths = min(width, _FEW), width  # A long chain adds only a node at each step.
        self.laws = _Growing(np.zeros((0, language.vocab_size)))
        self._children = _Growing(np.zeros((0, language.vocab_size), np.int64))

    def explore(self, depth: int) -> "_Graph":
        """Find the nodes of up to `depth` tokens, and their laws."""
        for read in range(depth + 1):
            if not len(new := np.arange(len(self.laws.rows), len(self.search))):
                break
            # The last level needs no children, which would be the largest level of all.
            if read == depth:
                log_laws = self.search.visit(_log_law, new, self.widths)
                self.laws.extend(np.exp(log_laws.astype(np.float64)))
                break
            for log_laws, children in self.search.expand(new, self.widths):
                if len(self.search) > self._most:
                    raise _TooManyStates(
                        f"The reader has over {self._most:,} distinct states within {read + 1} "
                        "tokens, which is the limit. Lower the length, or average over texts from "
                        "language.sample."
                    )
                self.laws.extend(np.exp(log_laws.astype(np.float64)))
                self._children.extend(children)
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


_Model = tuple[AbstractTasks, int | None]
_Node = tuple[State, Float[Array, " task"], Bool[Array, ""]]
"""The tasks' state, the log-posterior, and whether the text has ended."""


def _log_law(model: _Model, node: _Node) -> Float[Array, " vocab"]:
    state, log_posterior, ended = node
    log_law = Progress(state, RunningSum.of(log_posterior)).next_log_probs(model[0])
    return jnp.where(ended, -jnp.inf, log_law)


def _log_beliefs(model: _Model, node: _Node) -> Float[Array, "task state"]:
    return model[0].log_beliefs(node[0]).astype(float_dtype()) + node[1][:, None]


def _beliefs(model: _Model, node: _Node) -> Float[Array, "task state"]:
    return model[0].belief_vectors(node[0]).astype(float_dtype()) * jnp.exp(node[1][:, None])


def _expand(model: _Model, node: _Node) -> tuple[Array, Any, Bool[Array, " vocab"]]:
    tasks, eos = model

    def child(token: Array) -> _Node:
        after = Progress(node[0], RunningSum.of(node[1])).after(tasks, token)
        # The posterior is normalised, so that texts of unlike probability can reach one node.
        return after.state, after.log_posterior, token == (-1 if eos is None else eos)

    log_law, tokens = _log_law(model, node), jnp.arange(tasks.vocab_size, dtype=jnp.int32)
    return log_law, jax.vmap(child)(tokens), log_law > -jnp.inf
