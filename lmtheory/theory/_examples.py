"""The law of one example under every task, as a small graph in place of a list of examples."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int

from .._arguments.limits import WORKING_ELEMENTS, check_size
from .._arguments.tables import Table
from .._interface.steps import State
from .._interface.tasks import AbstractTasks
from .._numerics.arrays import size_of
from .._searches.states import Search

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
    tasks = tasks.sized_for(length)
    search = Search(_expand, (tasks, live), tasks.initial_state())
    each = tasks.vocab_size * (tasks.num_tasks + size_of(tasks.initial_state()))
    widths = (min(max(WORKING_ELEMENTS // (4 * each), 1), 64),)
    nodes, levels, total = np.zeros(1, int), [], 0
    for position in range(length):
        total += len(nodes)
        what = f"The table of the histories of up to {position} tokens"
        check_size((total, each), what, _REMEDY, MAX_ENTRIES)
        if position < length - 1:
            parts = zip(*search.expand(nodes, widths), strict=True)
            log_probs, children = map(np.concatenate, parts)
        else:  # The last tokens have no successors, so their states are never built.
            log_probs = search.values(nodes, widths)
            children = np.zeros(log_probs.shape[:2], int)
        if not (log_probs > -np.inf).any():
            raise ValueError(f"This language's documents end before {length} tokens.")
        # Each position numbers its own nodes.
        nodes = np.unique(children[children >= 0])
        levels.append((log_probs.astype(np.float64), np.searchsorted(nodes, children)))
    return _merged(levels)


def _expand(model: tuple[AbstractTasks, Array], state: State) -> tuple[Array, State, Array]:
    tasks, live = model
    log_probs = tasks.next_log_probs(state)[live].T
    tokens = jnp.arange(tasks.vocab_size, dtype=jnp.int32)
    children = jax.vmap(tasks.advance, (None, 0))(state, tokens)
    return log_probs, children, jnp.any(log_probs > -jnp.inf, axis=1)


def _merged(levels: list[tuple[np.ndarray, np.ndarray]]) -> Graph:
    merged, names = [], np.zeros(1, np.int32)
    # From the end, because two nodes can merge only once their successors have been merged.
    for log_probs, successors in reversed(levels):
        successors = np.where((log_probs > -np.inf).any(axis=2), names[successors], 0)
        kept, names = _distinct(log_probs, successors)
        merged.insert(0, (log_probs[kept], successors[kept]))
    most = max(len(log_probs) for log_probs, _ in merged)
    check_size((len(merged), most, *merged[0][0].shape[1:]), "The graph", _REMEDY, MAX_ENTRIES)
    # A scan needs levels of one size. Nothing points to the repeated nodes that fill them.
    filled = [[x[np.arange(most) % len(x)] for x in level] for level in merged]
    return Graph(*map(np.stack, zip(*filled, strict=True)))


def _distinct(*arrays: np.ndarray) -> tuple[Int[np.ndarray, " kept"], Int[np.ndarray, " row"]]:
    """One row of each kind, and each row's kind."""
    # Each row becomes one string of bytes, so that floats and integers are compared together.
    rows = np.hstack([np.ascontiguousarray(x).reshape(len(x), -1).view(np.uint8) for x in arrays])
    whole = np.ascontiguousarray(rows).view(f"V{rows.shape[1]}")[:, 0]
    _, kept, kinds = np.unique(whole, return_index=True, return_inverse=True)
    return kept, kinds.astype(np.int32)
