"""Drawing the examples of a few-shot prompt."""

import jax
import jax.numpy as jnp
from jax import lax, random
from jaxtyping import Array, Float, Int, PRNGKeyArray

from .._execution.compiling import compiled
from .._execution.options import Execution
from .._interface.steps import State
from .._interface.tasks import AbstractTasks
from .._language.examples import example_tasks
from .._language.language import Language
from .._numerics.arrays import in_dtypes_of, in_pieces
from .._numerics.draws import categorical
from .._numerics.logspace import float_dtype
from .task_laws import answer_law, can_list, narrowed, prompts_at_once, within_example


def separate_examples(
    language: Language, key: PRNGKeyArray, tasks: Int[Array, " num"], examples: int, length: int
) -> Int[Array, "num example length"]:
    """Each example from its task's start, whatever came before it."""
    each = jnp.repeat(tasks, examples)
    tokens = Language(example_tasks(language.tasks)).sample(key, len(each), length, each).tokens
    return tokens.reshape(len(tasks), examples, length)


@compiled
def joined_examples(
    family: AbstractTasks,
    key: PRNGKeyArray,
    tasks: Int[Array, " num"],
    shape: tuple[int, int],
    steps: int,
    delimiter: int | None,
    run: Execution,
) -> tuple[Int[Array, "num example length"], Float[Array, "num example vocab"]]:
    """One document for each task, with the law of each answer given all up to its query.

    The layout places the delimiters, which a family's own sampler would not allow. So each token is
    drawn from the law after the text so far.
    """
    examples, length = shape
    family, keys = family.sized_for(examples * (length + 1)), random.split(key, len(tasks))

    def document(key: PRNGKeyArray, task: Int[Array, ""]) -> tuple[Array, Array]:
        writer, task = narrowed(family, task)

        def after(state: State, token: Int[Array, ""]) -> State:
            return in_dtypes_of(state, writer.advance(state, jnp.maximum(token, 0)))

        def write(state: State, key: PRNGKeyArray) -> tuple[State, Array]:
            token = categorical(key, within_example(writer, state, task))
            return after(state, token), token

        def example(state: State, key: PRNGKeyArray) -> tuple[State, tuple[Array, Array]]:
            keys, asked = random.split(key, length), length - 1 - steps
            state, query = lax.scan(write, state, keys[:asked])
            # The right answer is the one that is written, so no long sum is made for its law.
            law = jnp.full(family.vocab_size, jnp.nan, float_dtype())
            law = answer_law(writer, state, task, steps) if can_list(family, steps) else law
            state, response = lax.scan(write, state, keys[asked:])
            state = state if delimiter is None else after(state, jnp.int32(delimiter))
            return state, (jnp.append(query, response), law)

        return lax.scan(example, writer.initial_state(), random.split(key, examples))[1]

    width = prompts_at_once(narrowed(family, tasks[0])[0], steps, run, 1)
    return in_pieces(lambda rows: jax.vmap(document)(keys[rows], tasks[rows]), len(tasks), width)
