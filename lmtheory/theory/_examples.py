"""The law of one example under every task, as a small graph in place of a list of examples."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int

from .._arguments.limits import WORKING_ELEMENTS, check_size
from .._arguments.tables import Table
from .._execution.compiling import compiled
from .._interface.steps import State
from .._interface.tasks import AbstractTasks

MAX_ENTRIES = 2**25
_REMEDY = "Use shorter examples or fewer tasks. N-grams, and paths over them, need no listing."


class Graph(NamedTuple):
    """For each position, the classes of history with different futures. It starts at node 0."""

    log_probs: Float[Table, "position node token task"]
    successors: Int[Table, "position node token"]


def example_graph(tasks: AbstractTasks, live: Int[np.ndarray, " live"], length: int) -> Graph:
    """Histories that reach equal states are followed once, and then equal futures are merged.

    For n-grams that leaves their transfer matrices. For an HMM it lists the examples.
    """
    states = jax.tree.map(lambda x: np.asarray(x)[None], tasks.initial_state())
    each = tasks.vocab_size * (tasks.num_tasks + sum(x.size for x in jax.tree.leaves(states)))
    chunk, levels, nodes = min(max(WORKING_ELEMENTS // (4 * each), 1), 64), [], 0
    for position in range(length):
        size = len(jax.tree.leaves(states)[0])
        nodes += size
        what = f"The table of the histories of up to {position} tokens"
        check_size((nodes, each), what, _REMEDY, MAX_ENTRIES)
        rows = np.minimum(np.arange(-(-size // chunk) * chunk), size - 1).reshape(-1, chunk)
        parts = [_expand(tasks, jax.tree.map(lambda x, at=at: x[at], states)) for at in rows]
        log_probs, after = jax.tree.map(lambda *xs, size=size: np.concatenate(xs)[:size], *parts)
        log_probs = log_probs[..., live].astype(np.float64)
        possible = (log_probs > -np.inf).any(axis=2)
        if not possible.any():
            raise ValueError(f"This language's documents end before {length} tokens.")
        successors = np.zeros(possible.shape, np.int32)
        if position < length - 1:
            after = jax.tree.map(lambda x, possible=possible: x[possible], after)
            kept, successors[possible] = _distinct(*jax.tree.leaves(after))
            states = jax.tree.map(lambda x, kept=kept: x[kept], after)
        levels.append((log_probs, successors))
    return _merged(levels)


@compiled
def _expand(tasks: AbstractTasks, states: State) -> tuple[Float[Array, "node token task"], State]:
    def one(state: State) -> tuple[Array, State]:
        tokens = jnp.arange(tasks.vocab_size, dtype=jnp.int32)
        return tasks.next_log_probs(state).T, jax.vmap(tasks.advance, (None, 0))(state, tokens)

    return jax.vmap(one)(states)


def _merged(levels: list[tuple[np.ndarray, np.ndarray]]) -> Graph:
    merged, names = [], np.zeros(1, np.int32)
    for log_probs, successors in reversed(levels):
        successors = np.where((log_probs > -np.inf).any(axis=2), names[successors], 0)
        kept, names = _distinct(log_probs, successors)
        merged.insert(0, (log_probs[kept], successors[kept]))
    most = max(len(log_probs) for log_probs, _ in merged)
    check_size((len(merged), most, *merged[0][0].shape[1:]), "The graph", _REMEDY, MAX_ENTRIES)
    filled = [[x[np.arange(most) % len(x)] for x in level] for level in merged]
    return Graph(*map(np.stack, zip(*filled, strict=True)))


def _distinct(*arrays: np.ndarray) -> tuple[Int[np.ndarray, " kept"], Int[np.ndarray, " row"]]:
    """One row of each kind, and each row's kind."""
    rows = np.hstack([np.ascontiguousarray(x).reshape(len(x), -1).view(np.uint8) for x in arrays])
    whole = np.ascontiguousarray(rows).view(f"V{rows.shape[1]}")[:, 0]
    _, kept, kinds = np.unique(whole, return_index=True, return_inverse=True)
    return kept, kinds.astype(np.int32)
