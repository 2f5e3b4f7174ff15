"""How far the inference world's tasks are from pretraining's: Assumption 27."""

from typing import Any

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from .._arguments.limits import count, require
from .._interface.tasks import AbstractTasks
from .._language.language import Language
from .._numerics.logspace import float_dtype
from .._searches.reachable import Supremum, supremum
from .._text.labelled import require_same_ids, require_same_tokens
from ._world import World, given_names, scorer_of


def evidence_shift(
    pretraining: World | Language, inference: World | Language, length: int
) -> float:
    """How much two worlds' tasks differ: the largest total variation between their next-token laws.

    This is the constant of Assumption 27.

    The maximum is over every task, every role and every history of at most `length` tokens.
    Histories that lead to equal states are followed once, so n-grams allow any length.

    Args:
        pretraining: The world that the reader has learned.
        inference: The world that wrote the prompt.
        length: The most tokens in a history.

    Returns:
        That distance, from 0 to 1.
    """
    length = count(length, "length")
    found = shifts(pretraining, inference, length, sample=False)
    covered = min(each.exact_length for each in found)
    if covered < length:
        raise ValueError(
            f"Histories of {length} tokens reach more states than the limit allows. "
            f"Lower the length to {covered}."
        )
    return max(each.at(length) for each in found)


def shifts(
    pretraining: World | Language, inference: World | Language, length: int, *, sample: bool
) -> list[Supremum]:
    """The largest TV in each role."""
    check_comparable(*(x.language if isinstance(x, World) else x for x in (pretraining, inference)))
    first, second = (
        scorer_of(x).roles.families if isinstance(x, World) else (x.tasks,)
        for x in (pretraining, inference)
    )
    roles = max(len(first), len(second))
    if {len(first), len(second)} - {1, roles}:
        raise ValueError(f"One world has {len(first) - 1} steps and the other {len(second) - 1}.")
    first, second = ([x.sized_for(length + 1) for x in each] for each in (first, second))
    # A world with a single family uses it in every role.
    pairs = [(first[role % len(first)], second[role % len(second)]) for role in range(roles)]
    return [
        supremum(_expand, pair, [tasks.initial_state() for tasks in pair], length, sample=sample)
        for pair in pairs
    ]


def check_comparable(first: Language, second: Language) -> None:
    for language in (first, second):
        require(language, Language, "Each of the two")
    if (first.num_tasks, first.vocab_size) != (second.num_tasks, second.vocab_size):
        raise ValueError("The two worlds need the same numbers of tasks and of tokens.")
    sides = "one language", "the other"
    require_same_tokens(first, second, *sides)
    require_same_ids(given_names(first), given_names(second), "task", sides)


def _expand(
    pair: tuple[AbstractTasks, AbstractTasks], states: Any
) -> tuple[Float[Array, ""], Any, Array]:
    tokens = jnp.arange(pair[0].vocab_size, dtype=jnp.int32)
    laws, children = [], []
    for tasks, state in zip(pair, states, strict=True):
        laws.append(jnp.exp(tasks.next_log_probs(state).astype(float_dtype())))
        children.append(jax.vmap(tasks.advance, (None, 0))(state, tokens))
    distance = jnp.max(jnp.sum(jnp.abs(laws[0] - laws[1]), axis=-1)) / 2
    return distance, children, jnp.ones(len(tokens), bool)
