"""How far the inference world's tasks are from pretraining's: Assumption 27."""

import operator
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from .._inference.language import Language
from .._numerics.limits import check_size, count, require
from .._numerics.logspace import float_dtype
from .._tasks.base import AbstractTasks
from .._text.batch import bucket
from ._world import World

_MAX_STATE_ELEMENTS = 2**26
_STATES_PER_CALL = 256


def evidence_shift(
    pretraining: World | Language, inference: World | Language, length: int
) -> float:
    """The largest TV between the two worlds' next-token laws (Assumption 27).

    The maximum is over every task, every role and every history of at most `length` tokens.
    Histories that lead to equal states are followed once, so n-grams allow any length.
    """
    length = count(length, "length")
    check_comparable(*(x.language if isinstance(x, World) else x for x in (pretraining, inference)))
    first, second = (
        x._roles.families if isinstance(x, World) else (x.tasks,) for x in (pretraining, inference)
    )
    roles = max(len(first), len(second))
    if {len(first), len(second)} - {1, roles}:
        raise ValueError(f"One world has {len(first) - 1} steps and the other {len(second) - 1}.")
    pairs = [(first[role % len(first)], second[role % len(second)]) for role in range(roles)]
    return max(_largest_distance(pair, length) for pair in pairs)


def check_comparable(first: Language, second: Language) -> None:
    for language in (first, second):
        require(language, Language, "Each of the two")
    if (first.num_tasks, first.vocab_size) != (second.num_tasks, second.vocab_size):
        raise ValueError("The two worlds need the same numbers of tasks and of tokens.")


def _largest_distance(pair: tuple[AbstractTasks, AbstractTasks], length: int) -> float:
    """A breadth-first search over the pairs of states that histories reach."""
    frontier = jax.tree.map(
        lambda x: np.asarray(x)[None], [tasks.initial_state() for tasks in pair]
    )
    seen: set[bytes] = set()
    largest = 0.0
    for depth in range(length + 1):
        leaves = [leaf.reshape(len(leaf), -1) for leaf in jax.tree.leaves(frontier)]
        rows = np.hstack(leaves, dtype=np.float64)
        fresh = {row.tobytes(): i for i, row in enumerate(rows)}
        indices = np.array([i for key, i in fresh.items() if key not in seen], int)
        if not len(indices):
            break
        seen |= fresh.keys()
        go_on = depth < length
        size = len(seen) + go_on * len(indices) * pair[0].vocab_size, max(rows.shape[1], 16)
        check_size(
            size, "The histories' states", f"Lower the length to {depth}.", _MAX_STATE_ELEMENTS
        )
        parts, width = [], min(_STATES_PER_CALL, bucket(len(indices)))
        for start in range(0, len(indices), width):
            chosen = np.resize(indices[start : start + width], width)
            states = jax.tree.map(operator.itemgetter(chosen), frontier)
            distance, children = jax.device_get(_expand(pair, states))
            largest = max(largest, float(distance))
            parts += [children] * go_on
        if go_on:
            frontier = jax.tree.map(lambda *leaves: np.concatenate(leaves), *parts)
    return largest


@eqx.filter_jit
def _expand(pair: tuple[AbstractTasks, AbstractTasks], states: Any) -> tuple[Float[Array, ""], Any]:
    """The largest TV at these states, and the states one token on."""
    tokens = jnp.arange(pair[0].vocab_size, dtype=jnp.int32)
    laws, children = [], []
    for tasks, state in zip(pair, states, strict=True):
        laws.append(jnp.exp(jax.vmap(tasks.next_log_probs)(state).astype(float_dtype())))
        children.append(jax.vmap(jax.vmap(tasks.advance, (None, 0)), (0, None))(state, tokens))
    flat = jax.tree.map(lambda leaf: leaf.reshape(-1, *leaf.shape[2:]), children)
    return jnp.max(jnp.sum(jnp.abs(laws[0] - laws[1]), axis=-1)) / 2, flat
