"""Drawing the examples of a few-shot prompt, and the law that a task gives to an answer."""

from typing import Any

import jax
import jax.numpy as jnp
from jax import lax, random
from jaxtyping import Array, Float, Int, PRNGKeyArray

from .._arguments.parameters import lawful
from .._execution.compiling import compiled
from .._execution.options import Execution
from .._interface.solver import solved
from .._interface.steps import Request, State, Steps
from .._interface.tasks import AbstractTasks
from .._language.examples import example_tasks
from .._language.language import Language
from .._numerics.arrays import in_dtypes_of, in_pieces, size_of
from .._numerics.draws import categorical
from .._numerics.logspace import float_dtype, log_normalize, logsumexp
from .._text.tokens import PAD


def separate_examples(
    language: Language, key: PRNGKeyArray, tasks: Int[Array, " num"], examples: int, length: int
) -> Int[Array, "num example length"]:
    """Each example from its task's start, whatever came before it."""
    each = jnp.repeat(tasks, examples)
    tokens = Language(example_tasks(language.tasks)).sample(key, len(each), length, each).tokens
    return tokens.reshape(len(tasks), examples, length)


@compiled
def answer_laws_alone(
    family: AbstractTasks,
    queries: Int[Array, "num time"],
    tasks: Int[Array, " num"],
    steps: int,
    run: Execution,
) -> Float[Array, "num vocab"]:
    """log q(answer | query, task), each query under its own task."""
    family = family.sized_for(queries.shape[1] + steps + 1)
    padded = jnp.pad(queries, ((0, 0), (0, 1)), constant_values=PAD)

    def laws(rows: Int[Array, " piece"]) -> Float[Array, "piece vocab"]:
        solver = lawful(family).choose_solver(Execution(run.memory_budget))
        states = solved(solver, Request("states", Steps.of_tokens(padded[rows]))).state
        return jax.vmap(lambda x, task: _answer_law(family, x, task, steps))(states, tasks[rows])

    return in_pieces(laws, len(queries), _at_once(family, steps, run))


@compiled
def joined_examples(
    family: AbstractTasks,
    key: PRNGKeyArray,
    tasks: Int[Array, " num"],
    shape: tuple[int, int],
    steps: int,
    delimiter: int,
    run: Execution,
) -> tuple[Int[Array, "num example length"], Float[Array, "num example vocab"]]:
    """One document for each task, with the law of each answer given all up to its query.

    The layout places the delimiters, which a family's own sampler would not allow. So each token is
    drawn from the law after the text so far.
    """
    examples, length = shape
    family, keys = family.sized_for(examples * (length + 1)), random.split(key, len(tasks))

    def narrowed(task: Int[Array, ""]) -> tuple[AbstractTasks, Int[Array, ""]]:
        alone = family.subfamily(task[None])
        return (family, task) if alone is None else (alone.with_tables(), jnp.zeros_like(task))

    def document(key: PRNGKeyArray, task: Int[Array, ""]) -> tuple[Array, Array]:
        writer, task = narrowed(task)

        def after(state: State, token: Int[Array, ""]) -> State:
            return in_dtypes_of(state, writer.advance(state, jnp.maximum(token, 0)))

        def write(state: State, key: PRNGKeyArray) -> tuple[State, Array]:
            token = categorical(key, _within_example(writer, state, task))
            return after(state, token), token

        def example(state: State, key: PRNGKeyArray) -> tuple[State, tuple[Array, Array]]:
            keys, asked = random.split(key, length), length - 1 - steps
            state, query = lax.scan(write, state, keys[:asked])
            law = _answer_law(writer, state, task, steps)
            state, response = lax.scan(write, state, keys[asked:])
            return after(state, jnp.int32(delimiter)), (jnp.append(query, response), law)

        return lax.scan(example, writer.initial_state(), random.split(key, examples))[1]

    width = _at_once(narrowed(tasks[0])[0], steps, run)
    return in_pieces(lambda rows: jax.vmap(document)(keys[rows], tasks[rows]), len(tasks), width)


def _answer_law(
    family: AbstractTasks, state: State, task: Int[Array, ""], steps: int
) -> Float[Array, " vocab"]:
    """The law of the token after so many steps, given that no delimiter falls by chance."""

    def summed(state: State, steps: int) -> Float[Array, " vocab"]:
        log_probs = _within_example(family, state, task)
        if not steps:
            return log_probs
        tokens = jnp.arange(family.vocab_size, dtype=jnp.int32)
        later = lax.map(lambda token: summed(family.advance(state, token), steps - 1), tokens)
        return logsumexp(log_probs[:, None] + later, axis=0)

    log_probs = summed(state, steps)
    return log_normalize(log_probs) if family.text_structure().by_chance else log_probs


def _within_example(family: AbstractTasks, state: State, task: Any) -> Float[Array, " vocab"]:
    log_probs, structure = family.next_log_probs(state)[task], family.text_structure()
    cuts = structure.is_delimiter(jnp.arange(family.vocab_size)) & structure.by_chance
    return jnp.where(cuts, -jnp.inf, log_probs.astype(float_dtype()))


def _at_once(family: AbstractTasks, steps: int, run: Execution) -> int:
    """The prompts that fit the budget. Each may hold its own tables, and a state for each step."""
    state, vocab_size = size_of(jax.eval_shape(family.initial_state)), family.vocab_size
    each = size_of(family) + (steps + 3) * (state + family.num_tasks * vocab_size)
    return max(run.room // (4 * (each + steps * vocab_size**2)), 1)
