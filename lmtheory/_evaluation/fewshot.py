"""Sets of few-shot prompts with their answers."""

import functools
import zlib
from typing import Any, NamedTuple, NoReturn, cast, final

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax import random
from jaxtyping import Array, Float, Int, PRNGKeyArray

from .._arguments.limits import check_size, count, require
from .._arguments.module import replaced
from .._arguments.parameters import lawful
from .._arguments.tables import Table, is_traced, namespace, on_device
from .._execution.compiling import compiled
from .._interface.process import require_length
from .._interface.structure import TextStructure
from .._interface.tasks import AbstractTasks
from .._interface.wrapped import bare
from .._language import naming
from .._language.language import Language
from .._numerics.draws import as_key, categorical
from .._numerics.ties import first_maximum, tied_for_best
from .._storage import trees
from .._tasks.delimited import Delimited
from .._text.prompt import Prompt
from .._text.tokens import Tokens
from .examples import joined_examples, separate_examples
from .task_laws import answer_laws_alone, can_list, long_answers


class _Document(NamedTuple):
    """What else is known of prompts that were each written as one document."""

    responses: Int[Array, "num response"]
    """The steps and the answer that follow each query."""
    earlier_log_probs: Float[Array, "num demonstration vocab"]
    """The law of each demonstration's answer, had it been the query."""


class _Right(NamedTuple):
    """What is right, where the answers' laws and the language cannot say."""

    answers: Int[Array, " num"]
    responses: Int[Array, "num response"] | None


_UNLISTED = "tasks that no language lists"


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
    """log q(answer | the prompt, its task). Examples that start afresh leave only the query. It is
    NaN in a prompt that is one document, if its steps are too many to list."""
    delimiter: int | None = eqx.field(static=True)
    _document: _Document | None = None
    _source: Any = eqx.field(static=True, default=None)
    """What tells the tasks that wrote these prompts from those of another language."""
    _right: _Right | None = None

    @property
    def answers(self) -> Int[Array, " num"]:
        """The right answer to each query, after all the demonstrations.

        Where the examples start afresh it is the task's most likely answer, and tied answers take
        turns. In a prompt that is one document, it is the answer that the document goes on to give.
        """
        if self._right is not None:
            return self._right.answers
        if self._document is None:
            return best_answers(self.answer_log_probs)
        return on_device(namespace(self._document).asarray(self._document.responses)[:, -1])

    def first(self, demonstrations: int) -> "PromptSet":
        """The same prompts with fewer demonstrations.

        Where the examples start afresh, the queries stay. A prompt that is one document is cut
        short, so its next example becomes the query, and the answers change.

        Args:
            demonstrations: How many to keep.

        Returns:
            The shorter prompts, with their answers.
        """
        shown, available = count(demonstrations, "demonstrations"), self.demonstrations.shape[1]
        if shown > available:
            raise ValueError(f"These prompts have {available} demonstrations, not {shown}.")
        xp = namespace(self.demonstrations, self.queries, self.answer_log_probs)
        examples, document = xp.asarray(self.demonstrations), self._document
        queries, laws = self.queries, self.answer_log_probs
        if document is not None and shown < available:
            earlier = xp.asarray(document.earlier_log_probs)
            queries, laws = examples[:, shown, : queries.shape[1]], earlier[:, shown]
            document = _Document(examples[:, shown, queries.shape[1] :], earlier[:, :shown])
        rest = self.delimiter, document, self._source, self._right
        fewer = PromptSet(examples[:, :shown], queries, self.tasks, laws, *rest)
        return jax.tree.map(on_device, fewer)

    def tokens(self, demonstrations: int | None = None) -> Tokens:
        """The prompts as ids `[num, time]`: the demonstrations, and then the query.

        Args:
            demonstrations: How many to show, as in `first`. By default all.

        Returns:
            The ids.
        """
        prompts = self if demonstrations is None else self.first(demonstrations)
        num, shown, length = prompts.demonstrations.shape
        xp = namespace(prompts.demonstrations, prompts.queries)
        gap, examples = int(self.delimiter is not None), xp.asarray(prompts.demonstrations)
        joined = xp.pad(examples, ((0, 0), (0, 0), (0, gap)), constant_values=self.delimiter or 0)
        return xp.concatenate([joined.reshape(num, shown * (length + gap)), prompts.queries], 1)

    def __array__(self, *args: Any, **kwargs: Any) -> NoReturn:
        raise TypeError("Pass prompts.tokens(), which joins a PromptSet into token ids.")

    def __len__(self) -> int:
        return len(self.queries)

    def __getitem__(self, index: int) -> Prompt:
        examples, query = np.asarray(self.demonstrations)[index], np.asarray(self.queries)[index]
        return Prompt([(x[: len(query)], *x[len(query) :]) for x in examples], query)


@compiled
def most_likely(log_probs: Float[Table, "num vocab"]) -> Int[Array, " num"]:
    """The most likely token of each law. Ties, up to rounding, go to the lowest id."""
    return first_maximum(log_probs)


@compiled
def best_answers(log_probs: Float[Table, "num vocab"]) -> Int[Array, " num"]:
    """The most likely token of each law, as the answer to score a guess against.

    Tied tokens take turns. Were it always the lowest, a constant guess would win every tie.
    """
    places = jnp.cumsum(tied_for_best(log_probs), axis=1, dtype=jnp.int32)
    turn = jnp.arange(len(places), dtype=jnp.int32) % jnp.maximum(places[:, -1], 1)
    return jnp.argmax(places > turn[:, None], axis=1).astype(jnp.int32)


def sample_prompts(
    language: Language,
    key: PRNGKeyArray,
    num: int,
    demonstrations: int,
    *,
    length: int | None = None,
    query_length: int | None = None,
    tasks: Int[Table, " #num"] | str | int | None = None,
    afresh: bool | None = None,
) -> PromptSet:
    """Draw a task for each prompt, and then the examples that it writes.

    Where the delimiter resets the tasks, as `Delimited` does without `carry`, each example starts
    afresh. Elsewhere a demonstration can teach more than the task, so each prompt is one document.

    If examples start afresh and have more than 4,096 chains of steps, the law of the answer is
    found as follows.

    - It is exact for a task with few states, such as a parity or a Markov chain on up to 11 tokens,
      because chains that meet are merged. Otherwise it is estimated from 128 chains.
    - The task's own greedy chain gives the right answer if that answer is within rounding of the
      best, or within 0.1 in an estimate. So after many noisy steps, the answer without noise stays
      right.
    - A delimiter that falls by chance is ruled out at each step, and not for the chain as a whole.

    Args:
        language: A language with a delimiter, or one such as `recall` whose examples need none.
        key: A JAX random key.
        num: The number of prompts.
        demonstrations: The number of demonstrations in each.
        length: The tokens in one example, its answer included. `Delimited(every=k)` gives k.
        query_length: The tokens in a query. The rest, up to the answer, are steps that a predictor
            must write. By default it is the `query_length` of `Delimited`, as in the zoo's parity
            and permutations, and without one it is all but the answer.
        tasks: The task of all prompts or of each, by name or id. By default they follow the prior.
        afresh: Whether each example is drawn from its task's start, whatever the delimiter does.
            The theorems of Jiao et al. (2026) are about such prompts.

    Returns:
        The prompts with their answers, for `few_shot_curves`.

    Example:
        ```python
        prompts = lt.sample_prompts(lt.zoo.einstein(), jax.random.key(0), num=8, demonstrations=2)
        print(prompts.tokens().shape)
        # (8, 10)
        ```
    """
    require(language, Language, "language")
    family, key = lawful(language.tasks), as_key(key)
    structure, run = family.text_structure(), language.execution
    if (language.delimiter is None and not structure.adjoins) or language.eos is not None:
        raise ValueError("Few-shot prompts need a language with a delimiter and without eos.")
    length = _example_length(structure, length)
    shown = _query_length(tasks_behind(family, key, 1) or family, length, query_length)
    if (steps := length - 1 - shown) < 0:
        raise ValueError(
            f"query_length is {shown}, but only {length - 1} tokens precede an answer."
        )
    if afresh is not None:
        require(afresh, bool, "afresh")
    # Such a language's one task is a mixture, so examples drawn afresh from it would not share a
    # hidden task. Each prompt gets a draw of its own as its writer.
    if afresh is not False and tasks_behind(family, key, 1) is not None:
        key, ids, _ = _start(language, key, num, demonstrations, length, tasks)
        task_key, text_key = random.split(key)
        writers = Language(cast(AbstractTasks, tasks_behind(family, task_key, len(ids))))
        own = np.arange(len(ids), dtype=np.int32)
        prompts = _afresh(writers, text_key, num, demonstrations, (length, shown), own, True)
        return replaced(prompts, tasks=ids, _source=_UNLISTED)
    if structure.resets if afresh is None else afresh:
        return _afresh(language, key, num, demonstrations, (length, shown), tasks, False)

    key, ids, examples = _start(language, key, num, demonstrations, length, tasks)
    check_size((num, examples, language.vocab_size), "The answers' laws", "Draw them in parts.")
    total = examples * length + (examples - 1) * (language.delimiter is not None)
    require_length(family, total)
    if total > (structure.max_length or total):
        raise ValueError(f"A prompt with its answer has {total} tokens, and documents end sooner.")
    tokens, laws = joined_examples(
        family, key, ids, (examples, length), steps, language.delimiter, run
    )
    prompts = _from_documents(tokens, laws, ids, shown, language.delimiter)
    return replaced(prompts, _source=_source_of(language))


@functools.singledispatch
def tasks_behind(family: Any, key: PRNGKeyArray, num: int) -> AbstractTasks | None:
    """If the family's one task sums over too many to list, `num` draws of those as a family."""
    return None


def _afresh(
    language: Language,
    key: PRNGKeyArray,
    num: int,
    demonstrations: int,
    lengths: tuple[int, int],
    tasks: Any,
    with_chains: bool,
) -> PromptSet:
    """`lengths` are those of an example and of a query."""
    family, steps, run = lawful(language.tasks), lengths[0] - 1 - lengths[1], language.execution
    examples, queries, ids = draw_examples(language, key, num, demonstrations, lengths[0], tasks)
    queries, right = queries[:, : lengths[1]], None
    if can_list(family, steps) and not with_chains:
        laws = answer_laws_alone(family, queries, ids, steps, run)
    else:
        # Where the law cannot settle the best answer, the task's greedy chain does.
        laws, chains, decides = long_answers(family, key, queries, ids, steps, run)
        answers = jnp.where(decides, chains[:, -1], best_answers(laws))
        right = _Right(answers, chains if with_chains else None)
    delimiter = language.delimiter
    return PromptSet(examples, queries, ids, laws, delimiter, None, _source_of(language), right)


def _query_length(family: AbstractTasks, length: int, given: int | None) -> int:
    # A world's language has a layout too, and its released default is all but the answer.
    if given is None and isinstance(family := bare(family), Delimited):
        given = family.query_length
    return length - 1 if given is None else count(given, "query_length")


def has_tasks_of(language: Language, prompts: PromptSet) -> bool:
    """Whether the prompts' `tasks` are this language's, as far as can be known."""
    source, tasks = prompts._source, np.asarray(prompts.tasks)  # noqa: SLF001  It is this file's.
    in_range = bool(((tasks >= 0) & (tasks < language.num_tasks)).all())
    return in_range and (source is None or source == _source_of(language))


def written_responses(prompts: PromptSet) -> Int[np.ndarray, "num response"] | None:
    """The steps and the answer that follow each query, if the prompts hold them."""
    known = prompts._document or prompts._right  # noqa: SLF001  They are this file's.
    return None if known is None or known.responses is None else np.asarray(known.responses)


def _source_of(language: Language) -> Any:
    """The tasks' names, or without them a checksum of their tables."""
    if (names := language._task_names) or is_traced(language):  # noqa: SLF001  As in `_start`.
        return names
    tables = trees.named(language.tasks).values()
    # It goes in a static field, so it must be hashable and small.
    return tuple(zlib.crc32(np.ascontiguousarray(x).data) for x in tables)


@compiled
def _from_documents(
    tokens: Int[Array, "num example length"],
    laws: Float[Array, "num example vocab"],
    tasks: Int[Array, " num"],
    query_length: int,
    delimiter: int | None,
) -> PromptSet:
    queries, responses = jnp.split(tokens[:, -1], [query_length], axis=1)
    document = _Document(responses, laws[:, :-1])
    return PromptSet(tokens[:, :-1], queries, tasks, laws[:, -1], delimiter, document)


def draw_examples(
    language: Language,
    key: PRNGKeyArray,
    num: int,
    demonstrations: int,
    length: int,
    tasks: Any = None,
) -> tuple[Int[Array, "num demonstration length"], Int[Array, "num length-1"], Int[Array, " num"]]:
    """The demonstrations, the query and the task of each prompt, with every example afresh."""
    length = count(length, "length", 1)
    key, ids, examples = _start(language, key, num, demonstrations, length, tasks)
    tokens = separate_examples(language, key, ids, examples, length)
    return tokens[:, 1:], tokens[:, 0, :-1], ids


def _start(
    language: Language, key: PRNGKeyArray, num: int, demonstrations: int, length: int, tasks: Any
) -> tuple[PRNGKeyArray, Int[Array, " num"], int]:
    """The key for the texts, the task of each prompt, and the number of its examples."""
    num, examples = count(num, "num", 1), count(demonstrations, "demonstrations") + 1
    check_size((num, examples, length), "The prompts", "Draw them in parts.")
    task_key, text_key = random.split(as_key(key))
    if tasks is None:
        ids = categorical(task_key, language.log_prior, (num,))
    else:
        names = language._task_names  # noqa: SLF001  `task_names` would spell out a million ids.
        ids = naming.task_ids(tasks, names, language.num_tasks, num)
    return text_key, jnp.broadcast_to(ids, (num,)), examples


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
