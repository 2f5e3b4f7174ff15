"""Sets of few-shot prompts with their answers."""

from typing import Any, NoReturn, final

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax import lax, random
from jaxtyping import Array, Float, Int, PRNGKeyArray

from .._execution.options import Execution
from .._inference import naming
from .._inference.language import Language
from .._numerics.compiling import compiled
from .._numerics.draws import as_key, categorical
from .._numerics.limits import check_power, check_size, count
from .._numerics.logspace import log_normalize, logsumexp
from .._numerics.tables import Table, namespace, on_device
from .._numerics.ties import first_maximum
from .._tasks.base import AbstractTasks, kernel_of
from .._tasks.delimited import example_tasks
from .._tasks.structure import TextStructure
from .._text.prompt import Prompt
from .._text.tokens import PAD, Tokens

_MOST_STEP_VALUES = 2**12


@final
class PromptSet(eqx.Module):
    """Prompts of one shape, each with its task and the answer that the task would give.

    The last token of a demonstration is its answer. A query lacks that token, and in a chain of
    thought the steps before it too. Indexing gives a `Prompt`.
    """

    demonstrations: Int[Array, "num demonstration length"]
    queries: Int[Array, "num query_length"]
    tasks: Int[Array, " num"]
    answer_log_probs: Float[Array, "num vocab"]
    """log q(answer | query, the prompt's task), given the query alone."""
    delimiter: int = eqx.field(static=True)

    @property
    def answers(self) -> Int[Array, " num"]:
        """The most likely answer to each query."""
        return most_likely(self.answer_log_probs)

    def tokens(self, demonstrations: int | None = None) -> Tokens:
        """`[num, time]`: each query after its first so many demonstrations, by default all.

        Args:
            demonstrations: How many to show.

        Returns:
            The prompts as padded ids.
        """
        num, available, length = self.demonstrations.shape
        shown = available if demonstrations is None else count(demonstrations, "demonstrations")
        if shown > available:
            raise ValueError(f"These prompts have {available} demonstrations, not {shown}.")
        xp = namespace(self.demonstrations, self.queries)
        examples = xp.asarray(self.demonstrations)[:, :shown]
        joined = xp.pad(examples, ((0, 0), (0, 0), (0, 1)), constant_values=self.delimiter)
        return xp.concatenate([joined.reshape(num, shown * (length + 1)), self.queries], axis=1)

    def __array__(self, *args: Any, **kwargs: Any) -> NoReturn:
        raise TypeError("Pass prompts.tokens(), which joins a PromptSet into token ids.")

    def __len__(self) -> int:
        return len(self.queries)

    def __getitem__(self, index: int) -> Prompt:
        examples, query = np.asarray(self.demonstrations)[index], np.asarray(self.queries)[index]
        return Prompt([(x[: len(query)], *x[len(query) :]) for x in examples], query)

    @property
    def _unwritten(self) -> int:
        """The number of tokens between a query and its answer."""
        return self.demonstrations.shape[2] - 1 - self.queries.shape[1]


@compiled
def most_likely(log_probs: Float[Table, "num vocab"]) -> Int[Array, " num"]:
    """The most likely token of each law. Ties, up to rounding, go to the lowest id."""
    return first_maximum(log_probs)


def sample_prompts(
    language: Language,
    key: PRNGKeyArray,
    num: int,
    demonstrations: int,
    *,
    length: int | None = None,
    query_length: int | None = None,
    tasks: Int[Array, " #num"] | str | int | None = None,
) -> PromptSet:
    """Draw a task for each prompt, then its examples, each afresh from that task's start.

    Args:
        language: A language with a delimiter.
        key: A JAX random key.
        num: The number of prompts.
        demonstrations: The number of demonstrations in each.
        length: The tokens in one example, its answer included. `Delimited(every=k)` gives k.
        query_length: The tokens in a query, by default all but the answer. With fewer, the rest are
            steps that a predictor writes, and every law of the answer sums them out. They may have
            4,096 values together.
        tasks: The task of all prompts or of each, by name or id. By default they follow the prior.

    Returns:
        The prompts with their answers, for `few_shot_curves`.

    Example:
        ```python
        prompts = lt.sample_prompts(lt.zoo.einstein(), jax.random.key(0), num=8, demonstrations=2)
        print(prompts.tokens().shape)
        # (8, 10)
        ```
    """
    if language.delimiter is None or language.eos is not None:
        raise ValueError("Few-shot prompts need a language with a delimiter and without eos.")
    examples, queries, ids = draw_examples(language, key, num, demonstrations, length, tasks)
    longest = queries.shape[1]
    shown = longest if query_length is None else count(query_length, "query_length")
    if shown > longest:
        raise ValueError(f"query_length is {shown}, but only {longest} tokens precede an answer.")
    check_power(
        language.vocab_size,
        longest - shown,
        "ways to write the steps",
        "Raise query_length.",
        _MOST_STEP_VALUES,
    )
    if shown == longest:
        laws = answer_laws(language, task_laws(language.tasks, queries, ids))
    else:
        queries = queries[:, :shown]
        laws = _laws_past_steps(language, queries, ids, longest - shown)
    return PromptSet(examples, queries, ids, on_device(laws), language.delimiter)


def answer_laws(language: Language, log_probs: Table) -> Table:
    """The laws of the last token, from those of `[num, *steps, answer]`.

    They are given that the example goes on, and is not cut by a delimiter that fell by chance.
    """
    structure = language._tasks.text_structure()
    by_chance = structure.by_chance
    if by_chance:
        cut = structure.is_delimiter(np.indices(log_probs.shape[1:])).any(axis=0)
        log_probs = jnp.where(cut[None], -jnp.inf, log_probs)
    if log_probs.ndim > 2:
        each = jnp.reshape(log_probs, (len(log_probs), -1, language.vocab_size))
        log_probs = logsumexp(each, axis=1)
    return log_normalize(jnp.asarray(log_probs)) if by_chance else log_probs


@compiled
def _laws_past_steps(
    language: Language, queries: Int[Array, "num time"], tasks: Int[Array, " num"], steps: int
) -> Float[Array, "num vocab"]:
    def law(case: tuple[Any, Any]) -> Array:
        joint = language.all_response_log_probs(case[0], steps + 1, task=case[1])
        return jnp.asarray(answer_laws(language, joint[None]))[0]

    return lax.map(law, (queries, tasks))


def draw_examples(
    language: Language,
    key: PRNGKeyArray,
    num: int,
    demonstrations: int,
    length: int | None,
    tasks: Any = None,
) -> tuple[Int[Array, "num demonstration length"], Int[Array, "num length-1"], Int[Array, " num"]]:
    """The demonstrations, the query and the task of each prompt."""
    num, demonstrations = count(num, "num", 1), count(demonstrations, "demonstrations")
    length = _example_length(language._tasks.text_structure(), length)
    check_size((num, demonstrations + 1, length), "The prompts", "Draw them in parts.")
    examples = Language(example_tasks(language.tasks))

    task_key, text_key = random.split(as_key(key))
    if tasks is None:
        ids = categorical(task_key, language.log_prior, (num,))
    else:
        ids = naming.task_ids(tasks, language._task_names, language.num_tasks, num)
    ids = jnp.broadcast_to(ids, (num,))
    each = jnp.repeat(ids, demonstrations + 1)
    tokens = examples.sample(text_key, len(each), length, each).tokens.reshape(num, -1, length)
    return tokens[:, 1:], tokens[:, 0, :-1], ids


@compiled
def task_laws(
    family: AbstractTasks, queries: Int[Array, "num time"], tasks: Int[Array, " num"]
) -> Float[Array, "num vocab"]:
    """log q(token | query, task), each query under its own task."""
    padded = jnp.pad(queries, ((0, 0), (0, 1)), constant_values=PAD)
    _, states = kernel_of(family, Execution()).read(padded)
    return jax.vmap(lambda state, task: family.next_log_probs(state)[task])(states, tasks)


def _example_length(structure: TextStructure, length: int | None) -> int:
    every = structure.every
    if length is None and every is None:
        raise ValueError("This language does not fix the length of an example, so pass length=.")
    length = count(every if length is None else length, "length", 1)
    if every not in (None, length):
        raise ValueError(f"length is {length}, but this language's examples have {every} tokens.")
    if structure.max_length is not None and length > structure.max_length:
        raise ValueError(f"length is {length}, but this language's documents end before that.")
    return length
