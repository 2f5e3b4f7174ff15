"""A mixture of latent tasks, and what its Bayes reader believes."""

import math
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any, TypeAlias, TypeVar, final

import equinox as eqx
import jax
import numpy as np
from jaxtyping import Array, ArrayLike, Bool, Float, Int, PRNGKeyArray

from .._arguments.limits import check_size, count
from .._arguments.module import replaced
from .._arguments.ours import built_in
from .._arguments.parameters import lawful
from .._arguments.precision import warn_of_evidence
from .._arguments.tables import Table, TableLike, is_traced, log_table, namespace
from .._execution.rows import joined, trimmed
from .._interface.process import count_beliefs, require_length
from .._interface.tasks import AbstractTasks
from .._numerics.arrays import size_of
from .._numerics.draws import as_key
from .._reader import cursor, operations
from .._reader.bayes import AbstractBayes, core_of
from .._reader.errors import raise_if_impossible, require_no_nan
from .._reader.operations import Decoding
from .._reader.posterior import Posterior
from .._reader.widening import may_drift
from .._storage.saving import saved_as
from .._tasks.built_in import check_tasks
from .._tasks.labelled import task_labels
from .._text.batch import Batch, by_length, warn_of_length
from .._text.characters import Unit
from .._text.labelled import by_name
from .._text.names import find
from .._text.prompt import Prompt
from .._text.tokens import (
    Ragged,
    Tokens,
    concatenate,
    is_sample,
    longest,
    padded,
    require_no_column,
)
from .._text.vocabulary import Text, Vocabulary
from . import naming, responses, sampling
from .core import TextCore, next_log_probs, told_log_probs
from .factors import showing
from .sampling import Sample, StateSample
from .stream import Stream, first_impossible

T = TypeVar("T")

TaskIds: TypeAlias = Int[ArrayLike, "*batch"] | int | str | Sequence[Any]
"""One task by name or id, or one for each text."""


@saved_as(
    "language",
    settings=["vocabulary", "_task_names", "delimiter", "eos"],
    logs=["log_prior"],
    parts=["tasks"],
    optional=["_unit"],
)
@built_in
@final
class Language(AbstractBayes):
    """Tasks with a prior over them, and the exact Bayes reader of their texts.

    A document is written by one task that is drawn from the prior. So the probability of a text x
    is q(x) = the sum over tasks of q(task) q(x | task), as in Section 3 of Jiao et al. (2026).

    Methods take tokens `[..., time]` padded on the right with `PAD`, or anything that `encode`
    takes, and work under `jit`, `vmap` and `grad`. Row t of a per-position result follows the
    first t tokens, and the last real row repeats over padding.

    Conditioning on a sequence of probability zero raises `ImpossibleEvidence`. With `throw=False`,
    or under a trace, the rows from that token on are NaN and the rest are unaffected.

    Each row of a table or a prior must be finite, not negative, and within 0.005 of summing to 1.
    It is then scaled to sum to 1. A traced table cannot be checked, and is only scaled. Sets and
    masked entries are refused.

    In tables with labels, the hidden states take the order of the first table that labels them. So
    do the tokens, if there is no `vocabulary`. A table with no labels is refused if the labelled
    ones list its tokens or its states in two orders.

    Args:
        tasks: The family of tasks.
        prior: q(task), uniform by default. A dict or a pandas Series is read by name.
        vocabulary: A name for each token; "0", "1", ... by default. If it lacks only the delimiter
            that `Delimited` added, that is named `delimiter`, or else ";". Further kinds of
            delimiter are then ";2", ";3", ... Tables with labels are put in its order.
        task_names: A name for each task; "0", "1", ... by default.
        delimiter: The token, by name or id, that joins a `Prompt`. `Delimited` tasks give theirs.
        eos: The token, by name or id, that ends a document. No token can follow it.
        unit: Whether a string spells its tokens as "words" with white space between them, or as
            "characters". The default is words, unless a token of `vocabulary` is white space.

    Example:
        ```python
        coins = lt.NGramTasks([[0.9, 0.1], [0.1, 0.9]], order=0)
        language = lt.Language(coins, vocabulary=["H", "T"])
        print(f"{language.posterior('H H T').probs[0]:.1f}")
        # 0.9
        ```
    """

    vocabulary: Vocabulary = eqx.field(static=True)
    """A tuple of the tokens' names, in the order of their ids."""
    delimiter: int | None = eqx.field(static=True)
    eos: int | None = eqx.field(static=True)
    _task_names: tuple[str, ...] | None = eqx.field(static=True)
    # Vocabularies compare as tuples, so without this `jit` would take one unit for the other.
    _unit: str | None = eqx.field(static=True, default=None, repr=False)

    def __init__(
        self,
        tasks: AbstractTasks,
        prior: TableLike | Mapping[str, Any] | None = None,
        *,
        vocabulary: Sequence[str] | None = None,
        task_names: Sequence[str] | None = None,
        delimiter: str | int | None = None,
        eos: str | int | None = None,
        unit: Unit | None = None,
    ) -> None:
        check_tasks(tasks)
        if prior is None:
            prior = np.full(tasks.num_tasks, 1 / tasks.num_tasks)
        self.vocabulary, self.delimiter = naming.name_tokens(tasks, vocabulary, delimiter, unit)
        self._unit = None if self.unit == "words" else self.unit
        self._task_names = naming.name_tasks(tasks, task_names)
        # Default names must not reorder labelled tables, so only the user's own are passed on.
        tokens = None if vocabulary is None else self.vocabulary
        self._tasks = naming.in_named_order(tasks, tokens, self._task_names)
        names = self._task_names or task_labels(tasks)
        table = by_name(prior, names, tasks.num_tasks, "task", "prior")
        self.log_prior = log_table(table, "prior", task_=tasks.num_tasks)
        self.eos = None if eos is None else find(eos, self.vocabulary, "eos")
        if self.eos is not None and (
            self.eos == self.delimiter or tasks.text_structure().is_delimiter(self.eos)
        ):
            raise ValueError("eos and delimiter must differ: no token can follow eos.")

    @property
    def tasks(self) -> AbstractTasks:
        """The family. If the language is sharded, this gathers it."""
        return self._whole

    @property
    def vocab_size(self) -> int:
        return self._tasks.vocab_size

    @property
    def unit(self) -> str:
        """Whether strings are read and written by "words" or by "characters"."""
        return self.vocabulary.unit

    @property
    def task_names(self) -> tuple[str, ...]:
        return self._task_names or tuple(map(str, range(self.num_tasks)))

    def encode(self, text: Text) -> Tokens:
        """Checked int32 tokens `[..., time]`, as a NumPy array unless they are traced.

        Takes ids, a string, a `Prompt`, or a possibly ragged list of these, which is padded. Of a
        `Sample`, it takes the tokens. In a list, each string is a whole text. A pandas Series or a
        NumPy array of strings counts as a list, and a masked suffix counts as padding.

        Several strings that are each one token could be one text or many, and are refused. For one
        text, pass `" ".join(strings)`. For many, pass `[lt.Prompt(query=x) for x in strings]`.

        Smoothing, decoding and fitting refuse a column of ids `[time, 1]` for the same reason. For
        one text, pass `column[:, 0]`. For many, add a column of `PAD`. Everywhere else, a column
        such as `tokens[:, :1]` is an ordinary batch.

        Args:
            text: What to turn into ids.

        Returns:
            The ids.
        """
        return padded(self._read(text))

    def decode(self, tokens: Text) -> Any:
        """The text of the tokens: a string, or nested lists of strings for a batch.

        Args:
            tokens: Texts, in any form that `Language.encode` takes.

        Returns:
            The names of the tokens, with spaces between them if they are words.
        """
        return self.vocabulary.decode(self.encode(tokens))

    def task_log_likelihoods(self, tokens: Text) -> Float[Array, "*batch task"]:
        """How well each task explains a text x: log q(x | task), or `-inf` if it cannot.

        Args:
            tokens: Texts, in any form that `Language.encode` takes.

        Returns:
            One number for each text and task.
        """
        return self._per_sequence(operations.log_likelihoods, self._read(tokens))

    def log_prob(self, tokens: Text) -> Float[Array, " *batch"]:
        """The log-probability that a document starts with a text x, over all tasks: log q(x).

        Args:
            tokens: Texts, in any form that `Language.encode` takes.

        Returns:
            One number for each text.
        """
        # The width is 1, so that the limit on a result's size does not count the tasks.
        return self._per_sequence(operations.log_prob, self._read(tokens), 1)

    def posterior(
        self, tokens: Text, *, history: Text | None = None, throw: bool = True
    ) -> Posterior:
        """What the Bayes reader believes about the task after a text x: q(task | x).

        With a `history` h it is q(task | h x) (Definition 19). Their batch axes broadcast.

        Args:
            tokens: Texts, in any form that `Language.encode` takes.
            history: Text that came before.
            throw: Whether impossible input is an error, or is marked with NaN.

        Returns:
            The probability of each task, the dominant one, and the ambiguity: the mass off that
            one.

        Example:
            ```python
            language = lt.zoo.einstein()
            print(language.task_names[language.posterior("Curie was Polish ;").dominant])
            # nationality
            ```
        """
        texts = self._read(tokens)
        if history is not None:
            texts = self._checked(concatenate(self._read(history), texts))
        result = self._per_sequence(operations.posterior, texts)
        warn_of_evidence(result.log_evidence, self._may_drift)
        if throw:
            require_possible(self, result.possible, texts)
            require_no_nan(result.log_evidence)
        return result

    def posterior_trajectory(self, tokens: Text, *, throw: bool = True) -> Posterior:
        """The posterior over tasks after every prefix of a text.

        Args:
            tokens: Texts, in any form that `Language.encode` takes.
            throw: Whether impossible input is an error, or is marked with NaN.

        Returns:
            A posterior over `[..., time + 1, task]`, whose row t follows the first t tokens.
        """
        return self._per_position(_trajectory, tokens, 2 * self.num_tasks, throw)

    def next_log_probs(
        self, tokens: Text, *, task: TaskIds | None = None, throw: bool = True
    ) -> Float[Array, "*batch time+1 vocab"]:
        """What the Bayes reader predicts after every prefix of a text.

        Args:
            tokens: Texts, in any form that `Language.encode` takes.
            task: The task to tell the reader, by name or id, or one for each text, such as a
                sample's `.tasks`. The prior then plays no part.
            throw: Whether impossible input is an error, or is marked with NaN.

        Returns:
            Row t is log q(token | the first t tokens). After `eos` the whole row is `-inf`.

        Example:
            ```python
            print(lt.zoo.mess3().next_log_probs("A B B").shape)
            # (4, 3)
            ```
        """
        if task is None:
            return self._per_position(next_log_probs, tokens, self.vocab_size, throw)
        tokens = self.encode(tokens)
        tasks = task_of_each(self, task, tokens)

        def told(core: TextCore, texts: Array) -> tuple[Array, Array]:
            if self.mesh is not None:  # Any device may hold a text's task.
                run = core.execution._replace(mesh=None)
                core = replaced(core, parts=lawful(self.tasks), execution=run, placements=())
            return told_log_probs(core, Batch.beside(tasks, texts), texts)

        # It must not throw, since its error would ask whether any task can write the text.
        rows = self._per_position(told, tokens, self.vocab_size, False)
        if throw:
            require_own_tasks(self, namespace(rows).isnan(rows).any(axis=-1), tokens, task)
        return rows

    def beliefs(
        self, tokens: Text, *, factor: int | None = None, throw: bool = True
    ) -> Float[Array, "*batch time+1 task state"]:
        """What the reader believes of the task and its hidden state, after each token.

        Args:
            tokens: Texts, in any form that `encode` takes.
            factor: In a language of `ProductTasks`, the one factor whose own tasks and states are
                wanted. The joint state is then never formed.
            throw: Whether an impossible text is an error, or gives NaN.

        Returns:
            Row t is q(task, the state behind token t | the first t tokens), counting from 1. Row 0
            is the start law, and so is each task's part of the row after a delimiter.
        """
        if factor is not None:
            tasks, of_own_tasks = showing(self._tasks, factor)
            return of_own_tasks(replaced(self, _tasks=tasks).beliefs(tokens, throw=throw))
        return self._per_position(operations.beliefs, tokens, count_beliefs(self._tasks), throw)

    def smoothed_beliefs(
        self, tokens: Text, *, throw: bool = True
    ) -> Float[Array, "*batch time+1 task state"]:
        """The same beliefs in hindsight: where was the process, now that the whole text is known?

        Args:
            tokens: Texts, in any form that `encode` takes.
            throw: Whether an impossible text is an error, or gives NaN.

        Returns:
            The rows of `beliefs`, each given the whole text.
        """
        width = count_beliefs(self._tasks)
        return self._per_position(operations.smoothed, self._whole_texts(tokens), width, throw)

    def most_likely_states(self, tokens: Text, *, throw: bool = True) -> Decoding:
        """The one task and sequence of hidden states that best explain a text (Viterbi).

        Args:
            tokens: Texts, in any form that `encode` takes.
            throw: Whether an impossible text is an error, or gives -1.

        Returns:
            The task, a state for each token, and their joint log-probability with the text.
        """
        ids, _ = self._whole_texts(tokens), count_beliefs(self._tasks)
        check_size((*ids.shape, self.num_tasks), "Each task's best states", _fewer(ids))
        warn_of_length(ids, partial(self._may_drift, ids))
        batch = Batch(ids)
        task, states, log_prob = operations.decoded(self._core(), batch.tokens)
        task, log_prob = batch.per_sequence((task, log_prob))
        if throw and not is_traced(task):
            require_possible(self, np.asarray(task) >= 0, ids)
        return Decoding(task, trimmed(states, batch.shape, (batch.length,)), log_prob)

    def condition(
        self, tokens: Text = (), *, task: str | int | None = None, throw: bool = True
    ) -> "Stream[Language]":
        """Read a prefix once, to go on from it at a constant cost for each token.

        With a `task`, by name or id, the reader is told the task and the prior plays no part.

        Args:
            tokens: Texts, in any form that `Language.encode` takes.
            task: The task to tell the reader, by name or id.
            throw: Whether impossible input is an error, or is marked with NaN.

        Returns:
            A stream, which can be extended, branched and asked for predictions.

        Example:
            ```python
            stream = lt.zoo.mess3().condition("A B").advance("B")
            print(stream.length, stream.log_probs.argmax())
            # 3 1
            ```
        """
        language, subject = self, "No task can"
        if task is not None:
            # A prior of one task keeps the stream's shapes, so the same compiled programs serve.
            log_prior = naming.point_mass(task, self._task_names, self.num_tasks)
            language = replaced(self, log_prior=log_prior)
            subject = f"Task {task!r} cannot"
        texts = self._read(tokens)
        size = size_of(jax.eval_shape(self._tasks.initial_state))
        core = core_of(language)
        here = self._per_sequence(cursor.condition, texts, self.num_tasks + size, core)
        if throw and not is_traced(here):
            log_top = np.asarray(here.log_joint.total).max(axis=-1)
            warn_of_evidence(log_top, self._may_drift)
            require_possible(language, np.asarray(~np.isneginf(log_top)), texts, subject)
        return Stream(language, here)

    def response_log_prob(
        self, prompt: Text, response: Text, *, task: str | int | None = None, throw: bool = True
    ) -> Float[Array, " *batch"]:
        """How likely a response y is after a prompt x: log q(y | x). Batch axes broadcast.

        A response that runs past the end of a `TableTasks` document has probability zero. If the
        family has a `max_length` that you can raise, passing it is an error, as it is for a whole
        text or a stream.

        Args:
            prompt: What has been read, in any form that `Language.encode` takes.
            response: The tokens that follow, in any form that `Language.encode` takes.
            task: The task to tell the reader, by name or id.
            throw: Whether impossible input is an error, or is marked with NaN.

        Returns:
            One number for each pair of a prompt and a response.
        """
        # An open-ended stream is sized for `max_length`. Here the whole length is known.
        language = with_room(self, self._read(prompt).shape[-1] + self._read(response).shape[-1])
        return language.condition(prompt, task=task, throw=throw).response_log_prob(response)

    def all_response_log_probs(
        self, prompt: Text, length: int, *, task: str | int | None = None, throw: bool = True
    ) -> Float[Array, "*batch_then_response"]:
        """The whole law of the next few tokens after a prompt.

        See `Stream.all_response_log_probs` for the cost, the limit and responses that end early.

        Args:
            prompt: What has been read, in any form that `Language.encode` takes.
            length: The tokens in a response.
            task: The task to tell the reader, by name or id.
            throw: Whether impossible input is an error, or is marked with NaN.

        Returns:
            Log-probabilities `[..., V, ..., V]`, with one axis for each token of the response.
        """
        tokens = self.encode(prompt)
        length = responses.check_responses(self.vocab_size, length, tokens.shape[:-1])
        language = with_room(self, tokens.shape[-1] + length)
        return language.condition(tokens, task=task, throw=throw).all_response_log_probs(length)

    def sample(
        self,
        key: PRNGKeyArray,
        num: int,
        length: int,
        tasks: Int[ArrayLike, " #num"] | int | str | Sequence[int | str] | None = None,
    ) -> Sample:
        """Draw documents: for each a task, and then its tokens. They are padded after `eos`.

        One key gives the same draws in float32 and float64, up to rounding.

        Args:
            key: A JAX random key.
            num: The number of documents.
            length: The tokens in each.
            tasks: The task of all or of each; by default they are drawn.

        Returns:
            The `tokens`, and the true `tasks`.

        Example:
            ```python
            print(lt.zoo.mess3().sample(jax.random.key(0), 4, 16).tokens.shape)
            # (4, 16)
            ```
        """
        return self._sample(key, num, length, tasks, False)

    def sample_states(
        self,
        key: PRNGKeyArray,
        num: int,
        length: int,
        tasks: Int[ArrayLike, " #num"] | int | str | Sequence[int | str] | None = None,
    ) -> StateSample:
        """Draw the documents of `sample`, and keep the hidden states that wrote them.

        Args:
            key: A JAX random key. It gives the same tokens as in `sample`.
            num: The number of documents.
            length: The tokens in each.
            tasks: As in `sample`.

        Returns:
            The tokens, the tasks, and the true state behind each token.
        """
        return self._sample(key, num, length, tasks, True)

    def with_prior(self, prior: TableLike | Mapping[str, Any]) -> "Language":
        """The same language under another prior over its tasks.

        Args:
            prior: A probability for each task, in order or by name. It may be traced.

        Returns:
            A language with the same tasks, names, budget and devices.
        """
        return super().with_prior(by_name(prior, self._task_names, self.num_tasks, "task", "prior"))

    def _sample(self, key: Any, num: int, length: int, tasks: Any, with_states: bool) -> Any:
        num, length = count(num, "num"), count(length, "length")
        check_size((num, length), "The sample", "Draw it in parts, each with its own key.")
        ids: Any = None
        if tasks is not None:
            ids = naming.task_ids(tasks, self._task_names, self.num_tasks, num)
        return sampling.sample(self._core(), as_key(key), num, length, ids, with_states)

    def _core(self) -> TextCore:
        return TextCore(*self._core_fields(), self.eos)

    def _may_drift(self, *tokens: Any) -> bool:
        return may_drift(self._core(), *tokens)

    def _read(self, text: Text) -> Tokens | Ragged:
        return self._checked(naming.read(text, self._tasks, self.vocabulary, self.delimiter))

    def _checked(self, texts: Tokens | Ragged) -> Tokens | Ragged:
        if self._tasks.length_limit() and not is_traced(texts):
            require_length(self._tasks, longest(texts))
        return texts

    def _whole_texts(self, text: Text) -> Tokens:
        """`encode`, for hindsight, which has nothing to add to a text of one token."""
        tokens = self.encode(text)
        is_list = isinstance(text, list | tuple)
        # A sample or a list of prompts is surely a batch, even if its texts have one token.
        if not (is_sample(text) or (is_list and any(isinstance(x, Prompt) for x in text))):
            require_no_column(tokens, "tokens")
        return tokens

    def _per_sequence(
        self,
        operation: Callable[[TextCore, Array], T],
        tokens: Tokens | Ragged,
        width: int | None = None,
        core: TextCore | None = None,
    ) -> T:
        remedy = "Pass fewer sequences at a time. log_prob needs no axis for the tasks."
        check_size((*tokens.shape[:-1], width or self.num_tasks), "The result", remedy)
        warn_of_length(tokens, partial(self._may_drift, tokens))
        core, (groups, batches) = core or self._core(), by_length(tokens)
        return joined(list(map(partial(operation, core), batches)), groups, tokens.shape[:-1])

    def _per_position(
        self,
        operation: Callable[[TextCore, Array], tuple[T, Array]],
        text: Text,
        width: int,
        throw: bool,
    ) -> T:
        tokens = self.encode(text)
        check_size((*tokens.shape[:-1], tokens.shape[-1] + 1, width), "The result", _fewer(tokens))
        warn_of_length(tokens, partial(self._may_drift, tokens))
        batch = Batch(tokens)
        result, possible = batch.per_position(operation(self._core(), batch.tokens))
        if isinstance(result, Posterior):
            warn_of_evidence(result.log_evidence, self._may_drift)
        if throw and not is_traced(possible):
            require_possible(self, np.asarray(possible)[..., -1], tokens)
            if isinstance(result, Posterior):
                require_no_nan(result.log_evidence)
        return result


def with_room(language: Language, length: int) -> Language:
    """For a stream whose length is known. Each room is a program, so there are few."""
    tasks = language._tasks  # noqa: SLF001  `tasks` would gather those that are sharded.
    return replaced(language, _tasks=tasks.sized_for(2 ** max(length.bit_length(), 8)))


def require_possible(
    language: Language,
    possible: Array | np.ndarray,
    tokens: Tokens | Ragged,
    subject: str = "No task can",
) -> None:
    """Raise `ImpossibleEvidence` for the first text that is not `possible`, and name its token."""
    if is_traced(language):  # `grad` knows the values, but should behave as every other trace does.
        return

    def culprit(sequence: tuple[int, ...]) -> tuple[int, int, bool]:
        # The one text is read again only after it has failed, so other calls keep no such rows.
        rows = cursor.possible_rows(core_of(language), Batch(tokens[sequence]).tokens)
        return first_impossible(np.asarray(rows)[0], tokens[sequence], language.eos)

    raise_if_impossible(possible, culprit, language.vocabulary, subject)


def task_of_each(language: Language, task: TaskIds, tokens: Tokens) -> np.ndarray | Array:
    """The id of each text's task, with the batch flattened."""
    names = language._task_names  # noqa: SLF001  `task_names` would spell out a million ids.
    return naming.task_of_each(task, names, language.num_tasks, tokens.shape[:-1])


def require_own_tasks(
    language: Language, ruled_out: Bool[Table, "*batch time+1"], tokens: Tokens, task: TaskIds
) -> None:
    """Raise `ImpossibleEvidence` for the first text that its own task cannot have written."""

    def culprit(sequence: tuple[int, ...]) -> tuple[int, int, bool]:
        return first_impossible(~ruled_out[sequence], tokens[sequence], language.eos)

    subject = "The text's own task cannot" if np.ndim(task) else f"Task {task!r} cannot"
    raise_if_impossible(~ruled_out[..., -1], culprit, language.vocabulary, subject)


def _trajectory(core: TextCore, tokens: Array) -> tuple[Posterior, Array]:
    result = operations.trajectory(core, tokens)
    return result, result.possible


def _fewer(tokens: Tokens) -> str:
    """The way round a result with too many rows."""
    if math.prod(tokens.shape[:-1]) > 1:
        return "Pass fewer or shorter sequences at a time."
    return "Pass a shorter text. posterior and log_prob keep no rows, and take this one."
