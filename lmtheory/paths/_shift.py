"""How far the inference world is from pretraining's: Definition 18 and Assumption 27."""

import operator
from collections.abc import Sequence
from typing import Any, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from .._inference.language import Language
from .._numerics.limits import check_size, count
from .._numerics.logspace import float_dtype
from .._numerics.tables import TableLike
from .._tasks.base import AbstractTasks
from .._text.batch import bucket
from .._text.prompt import Prompt
from ._arrays import TooManyPaths
from ._prior import AbstractPrior
from ._separation import allowed_entries
from ._world import World

_MAX_STATE_ELEMENTS = 2**26
_STATES_PER_CALL = 256


class CompositionalShift(NamedTuple):
    """The gap between two worlds' responses to one prompt, beside the terms of Lemma 31."""

    total_variation: float
    """Half the L1 distance between the two laws of the whole response."""
    error: float
    """Their largest absolute difference, which Lemma 31 bounds by M * Delta."""
    prior_mismatch: float
    """Delta."""
    log_inverse_evidence: float
    """log M, where M = max(1 / q(prompt), 1 / q~(prompt))."""

    @property
    def log_printed_bound(self) -> float:
        """log(M * Delta). It bounds nothing if the two worlds' tasks differ too."""
        with np.errstate(divide="ignore"):
            return self.log_inverse_evidence + float(np.log(self.prior_mismatch))


def compositional_shift(
    pretraining: World, inference: World, prompt: Prompt, *, step_lengths: int | Sequence[int] = 1
) -> CompositionalShift:
    """Compare the Bayes readers of two worlds on a prompt that shows every step."""
    _check_comparable(pretraining.language, inference.language)
    worlds = pretraining, inference
    mismatch = prior_mismatch(pretraining.prior, inference.prior, pretraining.step_table(prompt))
    log_evidence = min(float(world.posterior(prompt).log_evidence) for world in worlds)
    first, second = (
        np.exp(np.asarray(world.all_response_log_probs(prompt, step_lengths=step_lengths)))
        for world in worlds
    )
    gaps = np.abs(first - second)
    return CompositionalShift(float(gaps.sum() / 2), float(gaps.max()), mismatch, -log_evidence)


def prior_mismatch(
    first: AbstractPrior, second: AbstractPrior, step_log_likelihoods: TableLike | None = None
) -> float:
    """Delta: the sum of |first - second| over the paths with positive likelihood (Definition 18).

    At least one of the priors must have a support small enough to list, as `Stationary` has.
    """
    if first.steps != second.steps:
        raise ValueError(f"One prior has {first.steps} steps and the other {second.steps}.")
    if step_log_likelihoods is None:
        step_log_likelihoods = np.zeros((first.steps, max(first.num_tasks, second.num_tasks)))
    allowed = allowed_entries(first, step_log_likelihoods) & allowed_entries(
        second, step_log_likelihoods
    )
    supports, unlisted = [], []
    for prior in (first, second):
        try:
            supports.append(prior._support(allowed))
        except TooManyPaths:
            if unlisted:
                raise
            unlisted.append(prior)
    paths = np.unique(np.concatenate(supports), axis=0)

    def probs(prior: AbstractPrior) -> np.ndarray:
        return np.exp(np.asarray(prior.log_prob(paths), np.float64)) if len(paths) else np.zeros(0)

    mismatch = np.abs(probs(first) - probs(second)).sum()
    for prior in unlisted:  # Off the list the other prior is zero, so this one's mass is the gap.
        log_mass = prior.posterior(np.where(allowed, 0.0, -np.inf)).log_evidence
        mismatch += max(np.exp(float(log_mass)) - probs(prior).sum(), 0.0)
    return float(mismatch)


def evidence_shift(
    pretraining: World | Language, inference: World | Language, length: int
) -> float:
    """The largest TV between the two worlds' next-token laws (Assumption 27).

    The maximum is over every task, every role and every history of at most `length` tokens.
    Histories that lead to equal states are followed once, so n-grams allow any length.
    """
    length = count(length, "length")
    _check_comparable(
        *(x.language if isinstance(x, World) else x for x in (pretraining, inference))
    )
    first, second = (
        x._roles.families if isinstance(x, World) else (x.tasks,) for x in (pretraining, inference)
    )
    roles = max(len(first), len(second))
    if {len(first), len(second)} - {1, roles}:
        raise ValueError(f"One world has {len(first) - 1} steps and the other {len(second) - 1}.")
    pairs = [(first[role % len(first)], second[role % len(second)]) for role in range(roles)]
    return max(_largest_distance(pair, length) for pair in pairs)


def _check_comparable(first: Language, second: Language) -> None:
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
