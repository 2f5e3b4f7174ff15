"""The law that a prompt's own task gives to its response, and to the answer alone."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Bool, Float, Int, PRNGKeyArray

from .._arguments.parameters import lawful
from .._execution.compiling import compiled
from .._execution.options import Execution
from .._interface.steps import State
from .._interface.tasks import AbstractTasks
from .._language.writing import Chooser
from .._numerics.arrays import Table, in_dtypes_of, in_pieces, size_of
from .._numerics.logspace import float_dtype, log_normalize, logsumexp
from .merging import WIDTH, merged_law

MOST_CHAINS = 2**12
_ESTIMATE_ERROR = 0.1


def can_list(tokens: Any, steps: int) -> bool:
    """Whether the ways to write so many steps are few, for a family or a language."""
    # With two tokens or more, that many steps are already too many, and no huge power is made.
    return tokens.vocab_size ** min(steps, MOST_CHAINS.bit_length()) <= MOST_CHAINS


@compiled
def answer_laws_alone(
    family: AbstractTasks,
    queries: Int[Table, "num time"],
    tasks: Int[Table, " num"],
    steps: int,
    run: Execution,
) -> Float[Array, "num vocab"]:
    """log q(answer | query, task), each query under its own task."""
    return _after_queries(lambda *x: answer_law(*x[:-1]), family, queries, tasks, steps, run)


@compiled
def response_laws_alone(
    family: AbstractTasks,
    queries: Int[Table, "num time"],
    tasks: Int[Table, " num"],
    steps: int,
    run: Execution,
) -> Float[Array, "num chain vocab"]:
    """The same for the steps and the answer together."""
    return _after_queries(lambda *x: _response_law(*x[:-1]), family, queries, tasks, steps, run)


@compiled
def long_answers(
    family: AbstractTasks,
    key: PRNGKeyArray,
    queries: Int[Table, "num time"],
    tasks: Int[Table, " num"],
    steps: int,
    run: Execution,
) -> tuple[Float[Array, "num vocab"], Int[Array, "num response"], Bool[Array, " num"]]:
    """For any number of steps: the answer's law, the task's greedy chain, and whether it decides.

    After many noisy steps, the right answer may lead by less than rounding, or than the error of an
    estimate. The chain with no noise in it then ends with that answer, so it settles such a tie.
    """

    def one(own: AbstractTasks, state: State, task: Array, steps: int, row: Array) -> tuple:
        def law(state: State) -> Float[Array, " vocab"]:
            return log_normalize(within_example(own, state, task))

        def write(state: State, place: Array) -> tuple[State, Array]:
            token = choose(law(state)[None], row[None], place[None])[0]
            return in_dtypes_of(state, own.advance(state, jnp.maximum(token, 0))), token

        chain = lax.scan(write, state, jnp.arange(steps + 1, dtype=jnp.int32))[1]
        log_probs, exact = merged_law(law, own.advance, state, steps)
        probs, rounding = jnp.exp(log_probs), 4 * (steps + 1) * float(jnp.finfo(float_dtype()).eps)
        margin = jnp.where(exact, rounding, _ESTIMATE_ERROR)
        return log_probs, chain, probs[chain[-1]] >= probs.max() - margin

    choose = Chooser(key, jnp.zeros(()), jnp.ones((), bool))
    return _after_queries(one, family, queries, tasks, steps, run)


def answer_law(
    family: AbstractTasks, state: State, task: Int[Array, ""], steps: int
) -> Float[Array, " vocab"]:
    """The law of the token after a few steps, given that no delimiter falls by chance."""
    log_probs = logsumexp(_response_law(family, state, task, steps), axis=0)
    return log_normalize(log_probs) if family.text_structure().by_chance else log_probs


def within_example(family: AbstractTasks, state: State, task: Any) -> Float[Array, " vocab"]:
    log_probs, structure = family.next_log_probs(state)[task], family.text_structure()
    cuts = structure.is_delimiter(jnp.arange(family.vocab_size)) & structure.by_chance
    return jnp.where(cuts, -jnp.inf, log_probs.astype(float_dtype()))


def narrowed(family: AbstractTasks, task: Int[Array, ""]) -> tuple[AbstractTasks, Int[Array, ""]]:
    """A family that has this task, and as few others as may be, and the task's index in it."""
    alone = family.subfamily(task[None])
    return (family, task) if alone is None else (alone.with_tables(), jnp.zeros_like(task))


def prompts_at_once(family: AbstractTasks, steps: int, run: Execution, width: int) -> int:
    """The prompts that fit the budget. Each may hold its own tables, and several states."""
    size = family.vocab_size
    state = size_of(jax.eval_shape(family.initial_state)) + family.num_tasks * size
    held = width * (3 * state + width)
    if can_list(family, steps):
        held = (steps + 3) * state + size ** (steps + 1)
    return max(run.room // (4 * (size_of(family) + held)), 1)


def _response_law(
    family: AbstractTasks, state: State, task: Int[Array, ""], steps: int
) -> Float[Array, "chain vocab"]:
    log_probs, size = within_example(family, state, task), family.vocab_size
    if not steps:
        return log_probs[None]
    # `lax.map` traces its body once, so the program grows with the steps and not with the chains.
    later = lax.map(
        lambda token: _response_law(family, family.advance(state, token), task, steps - 1),
        np.arange(size, dtype=np.int32),
    )
    return (log_probs[:, None, None] + later).reshape(-1, size)


def _after_queries(
    law: Callable[[AbstractTasks, State, Array, int, Array], Any],
    family: AbstractTasks,
    queries: Int[Table, "num time"],
    tasks: Int[Table, " num"],
    steps: int,
    run: Execution,
) -> Any:
    """`law(family, state, task, steps, row)` after each query, under its own task alone."""
    family = lawful(family.sized_for(queries.shape[1] + steps + 1))
    queries, tasks = jnp.asarray(queries), jnp.asarray(tasks)

    def one(row: Array) -> Any:
        # Otherwise each prompt would advance the states of all the tasks.
        own, task = narrowed(family, tasks[row])

        def read(state: State, token: Array) -> tuple[State, None]:
            return in_dtypes_of(state, own.advance(state, token)), None

        return law(own, lax.scan(read, own.initial_state(), queries[row])[0], task, steps, row)

    width = prompts_at_once(narrowed(family, tasks[0])[0], steps, run, WIDTH)
    return in_pieces(jax.vmap(one), len(queries), width)
