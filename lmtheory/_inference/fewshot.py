"""Sets of few-shot prompts with their answers."""

from typing import Any, NoReturn, final

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax import random
from jaxtyping import Array, Float, Int, PRNGKeyArray

from .._numerics.draws import as_key, categorical
from .._numerics.limits import check_size, count
from .._numerics.logspace import log_normalize
from .._numerics.tables import Table, namespace, on_device
from .._tasks.base import AbstractTasks
from .._tasks.delimited import Delimited
from .._text.prompt import Prompt
from .._text.tokens import PAD, Tokens
from . import naming
from .language import Language
from .posterior import first_maximum


@final
class PromptSet(eqx.Module):
    """Prompts of one shape, each with its task and the answer that the task would give.

    The last token of a demonstration is its answer, and a query lacks that token. Indexing gives
    a `Prompt`.
    """

    demonstrations: Int[Array, "num demonstration length"]
    queries: Int[Array, "num length-1"]
    tasks: Int[Array, " num"]
    answer_log_probs: Float[Array, "num vocab"]
    """log q(answer | query, the prompt's task), given the query alone."""
    delimiter: int = eqx.field(static=True)

    @property
    def answers(self) -> Int[Array, " num"]:
        """The most likely answer to each query."""
        return most_likely(self.answer_log_probs)

    def tokens(self, demonstrations: int | None = None) -> Tokens:
        """`[num, time]`: each query after its first so many demonstrations, by default all."""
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
        examples = np.asarray(self.demonstrations)[index]
        return Prompt([(x[:-1], x[-1]) for x in examples], np.asarray(self.queries)[index])


@jax.jit
def most_likely(log_probs: Float[Array, "num vocab"]) -> Int[Array, " num"]:
    """The most likely token of each law. Ties, up to rounding, go to the lowest id."""
    return first_maximum(log_probs, jnp.max(log_probs, axis=-1))


def sample_prompts(
    language: Language,
    key: PRNGKeyArray,
    num: int,
    demonstrations: int,
    *,
    length: int | None = None,
    tasks: Int[Array, " #num"] | str | int | None = None,
) -> PromptSet:
    """Draw a task for each prompt, then its examples, each afresh from that task's start.

    Args:
        language: A language with a delimiter.
        key: A JAX random key.
        num: The number of prompts.
        demonstrations: The number of demonstrations in each.
        length: The tokens in one example, its answer included. `Delimited(every=k)` gives k.
        tasks: The task of all prompts or of each, by name or id. By default they follow the prior.
    """
    if language.delimiter is None or language.eos is not None:
        raise ValueError("Few-shot prompts need a language with a delimiter and without eos.")
    examples, queries, ids = draw_examples(language, key, num, demonstrations, length, tasks)
    laws = on_device(answer_laws(language, task_laws(language.tasks, queries, ids)))
    return PromptSet(examples, queries, ids, laws, language.delimiter)


def answer_laws(language: Language, log_probs: Table) -> Table:
    """Next-token laws given that an answer comes, and not a delimiter that fell by chance."""
    if not isinstance(language.tasks, Delimited) or language.tasks.log_rate is None:
        return log_probs
    is_delimiter = np.arange(language.vocab_size)[None] == language.delimiter
    return log_normalize(jnp.where(is_delimiter, -jnp.inf, log_probs))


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
    family, length = language.tasks, _example_length(language.tasks, length)
    check_size((num, demonstrations + 1, length), "The prompts", "Draw them in parts.")
    examples = Language(family.tasks if isinstance(family, Delimited) else family)

    task_key, text_key = random.split(as_key(key))
    if tasks is None:
        ids = categorical(task_key, language.log_prior, (num,))
    else:
        ids = naming.task_ids(tasks, language._task_names, language.num_tasks, num)
    ids = jnp.broadcast_to(ids, (num,))
    each = jnp.repeat(ids, demonstrations + 1)
    tokens = examples.sample(text_key, len(each), length, each).tokens.reshape(num, -1, length)
    return tokens[:, 1:], tokens[:, 0, :-1], ids


@eqx.filter_jit
def task_laws(
    family: AbstractTasks, queries: Int[Array, "num time"], tasks: Int[Array, " num"]
) -> Float[Array, "num vocab"]:
    """log q(token | query, task), each query under its own task."""
    _, states = family._read(jnp.pad(queries, ((0, 0), (0, 1)), constant_values=PAD))
    return jax.vmap(lambda state, task: family.next_log_probs(state)[task])(states, tasks)


def _example_length(family: AbstractTasks, length: int | None) -> int:
    every = getattr(family, "every", None)
    if length is None and every is None:
        raise ValueError("This language does not fix the length of an example, so pass length=.")
    length = count(every if length is None else length, "length", 1)
    if every not in (None, length):
        raise ValueError(f"length is {length}, but this language's examples have {every} tokens.")
    if length > getattr(family, "max_length", length):
        raise ValueError(f"length is {length}, but this language's documents end before that.")
    return length
