"""A mixture of latent tasks, and what its Bayes reader believes."""

from collections.abc import Callable, Sequence
from typing import Any, TypeVar, final

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, ArrayLike, Float, Int, PRNGKeyArray

from .._numerics.limits import check_size, count
from .._numerics.module import Module
from .._numerics.tables import TableLike, is_traced, log_table
from .._tasks.base import AbstractTasks
from .._tasks.contract import check_tasks
from .._text.batch import Batch
from .._text.names import find
from .._text.tokens import Tokens, concatenate
from .._text.vocabulary import Text, Vocabulary
from . import cursor, mixture, naming, responses, sampling
from .errors import raise_if_impossible
from .mixture import Mixture
from .posterior import Posterior
from .sampling import Sample
from .stream import Stream

T = TypeVar("T")

_FEWER = "Pass fewer sequences at a time, or use posterior or condition for the last row alone."


@final
class Language(Module):
    """q(x) = sum over tasks of q(task) q(x | task): Section 3 of Jiao et al. (2026).

    Methods take tokens `[..., time]` padded on the right with `PAD`, or anything that `encode`
    takes, and work under `jit`, `vmap` and `grad`. Row t of a per-position result follows the
    first t tokens, and the last real row repeats over padding.

    Conditioning on a sequence of probability zero raises `ImpossibleEvidence`. With `throw=False`,
    or under a trace, the rows from that token on are NaN and the rest are unaffected.

    Args:
        tasks: The family of tasks.
        prior: q(task), uniform by default.
        vocabulary: A name for each token; "0", "1", ... by default. If it lacks only the delimiter
            that `Delimited` added, that is named `delimiter`, or else ";".
        task_names: A name for each task; "0", "1", ... by default.
        delimiter: The token, by name or id, that joins a `Prompt`. `Delimited` tasks give theirs.
        eos: The token, by name or id, that ends a document. No token can follow it.
    """

    tasks: AbstractTasks
    log_prior: Float[Array, " task"]
    vocabulary: Vocabulary = eqx.field(static=True)
    delimiter: int | None = eqx.field(static=True)
    eos: int | None = eqx.field(static=True)
    _task_names: tuple[str, ...] | None = eqx.field(static=True)

    def __init__(
        self,
        tasks: AbstractTasks,
        prior: TableLike | None = None,
        *,
        vocabulary: Sequence[str] | None = None,
        task_names: Sequence[str] | None = None,
        delimiter: str | int | None = None,
        eos: str | int | None = None,
    ) -> None:
        check_tasks(tasks)
        self.tasks = tasks
        if prior is None:
            prior = np.full(tasks.num_tasks, 1 / tasks.num_tasks)
        self.log_prior = log_table(prior, "prior", task_=tasks.num_tasks)
        self.vocabulary, self.delimiter = naming.name_tokens(tasks, vocabulary, delimiter)
        self._task_names = naming.name_tasks(tasks, task_names)
        self.eos = None if eos is None else find(eos, self.vocabulary, "eos")
        if self.eos is not None and self.eos == self.delimiter:
            raise ValueError("eos and delimiter must differ: no token can follow eos.")

    @property
    def num_tasks(self) -> int:
        return self.tasks.num_tasks

    @property
    def vocab_size(self) -> int:
        return self.tasks.vocab_size

    @property
    def prior(self) -> Float[Array, " task"]:
        return jnp.exp(self.log_prior)

    @property
    def task_names(self) -> tuple[str, ...]:
        return self._task_names or tuple(map(str, range(self.num_tasks)))

    def encode(self, text: Text) -> Tokens:
        """Checked int32 tokens `[..., time]`, as a NumPy array unless they are traced.

        Takes ids, a string of token names with white space between them, a `Prompt`, or a
        possibly ragged list of these, which is padded.
        """
        return self.vocabulary.encode(
            text, lambda prompt: naming.join(prompt, self.tasks, self.vocabulary, self.delimiter)
        )

    def decode(self, tokens: Text) -> Any:
        """The text of the tokens: a string, or nested lists of strings for a batch."""
        return self.vocabulary.decode(self.encode(tokens))

    def task_log_likelihoods(self, tokens: Text) -> Float[Array, "*batch task"]:
        """log q(x | task), which is `-inf` where the task cannot produce x."""
        return self._per_sequence(mixture.log_likelihoods, self.encode(tokens))

    def log_prob(self, tokens: Text) -> Float[Array, " *batch"]:
        """log q(x): the probability that a document starts with x."""
        return self._per_sequence(mixture.log_prob, self.encode(tokens))

    def posterior(
        self, tokens: Text, *, history: Text | None = None, throw: bool = True
    ) -> Posterior:
        """q(task | x), with the dominant task and the ambiguity (Definition 5).

        With a `history` h it is q(task | h x) (Definition 19). Their batch axes broadcast.
        """
        tokens = self.encode(tokens)
        if history is not None:
            tokens = concatenate(self.encode(history), tokens)
        result = self._per_sequence(mixture.posterior, tokens)
        if throw:
            self._require_possible(result.possible, tokens)
        return result

    def posterior_trajectory(self, tokens: Text, *, throw: bool = True) -> Posterior:
        """q(task | the first t tokens) for every t, over `[..., time + 1, task]`."""

        def kernel(model: Mixture, tokens: Array) -> tuple[Posterior, Array]:
            result = mixture.trajectory(model, tokens)
            return result, result.possible

        return self._per_position(kernel, tokens, 2 * self.num_tasks, throw)

    def next_log_probs(
        self, tokens: Text, *, throw: bool = True
    ) -> Float[Array, "*batch time+1 vocab"]:
        """log q(token | the first t tokens) for every t. After `eos` the whole row is `-inf`."""
        return self._per_position(mixture.next_log_probs, tokens, self.vocab_size, throw)

    def beliefs(
        self, tokens: Text, *, throw: bool = True
    ) -> Float[Array, "*batch time+1 task state"]:
        """For HMMs, q(task, the state that emitted token t | the first t tokens) for every t.

        Row 0 is the start law, and so is each task's part of the row after a delimiter.
        """
        tasks = self.tasks
        size = jax.eval_shape(lambda: tasks.log_beliefs(tasks.initial_state())).size
        return self._per_position(mixture.beliefs, tokens, size, throw)

    def condition(
        self, tokens: Text = (), *, task: str | int | None = None, throw: bool = True
    ) -> Stream:
        """Read a prefix once, to go on from it at a constant cost for each token.

        With a `task`, by name or id, the reader is told the task and the prior plays no part.
        """
        language, subject = self, "No task can"
        if task is not None:
            log_prior = naming.point_mass(task, self._task_names, self.num_tasks)
            language = eqx.tree_at(lambda language: language.log_prior, self, log_prior)
            subject = f"Task {task!r} cannot"
        tokens = self.encode(tokens)
        place = language._per_sequence(cursor.condition, tokens)
        if throw and not is_traced(place):
            possible = ~np.isneginf(np.asarray(place.progress.log_joint.total)).all(axis=-1)
            language._require_possible(np.asarray(possible), tokens, subject)
        return Stream(language, place)

    def response_log_prob(
        self, prompt: Text, response: Text, *, task: str | int | None = None, throw: bool = True
    ) -> Float[Array, " *batch"]:
        """log q(y | x), or log q(y | x, task). Batch axes broadcast."""
        return self.condition(prompt, task=task, throw=throw).response_log_prob(response)

    def all_response_log_probs(
        self, prompt: Text, length: int, *, task: str | int | None = None, throw: bool = True
    ) -> Float[Array, "*batch_then_response"]:
        """log q(y | x), or log q(y | x, task), for all V^length responses: `[..., V, ..., V]`.

        See `Stream.all_response_log_probs` for the cost, the limit and responses that end early.
        """
        tokens = self.encode(prompt)
        responses.check_responses(self.vocab_size, length, tokens.shape[:-1])
        return self.condition(tokens, task=task, throw=throw).all_response_log_probs(length)

    def sample(
        self,
        key: PRNGKeyArray,
        num: int,
        length: int,
        tasks: Int[ArrayLike, " #num"] | str | Sequence[int | str] | None = None,
    ) -> Sample:
        """`num` documents of `length` tokens, padded after `eos`.

        `tasks` fixes the task of all or of each, by name or id; by default they follow the prior.
        """
        num, length = count(num, "num"), count(length, "length")
        check_size((num, length), "The sample", "Draw it in parts, each with its own key.")
        ids: Any = None
        if tasks is not None:
            ids = naming.task_ids(tasks, self._task_names, self.num_tasks, num)
        return sampling.sample(self._mixture, key, num, length, ids)

    @property
    def _mixture(self) -> Mixture:
        return Mixture(self.tasks, self.log_prior, self.eos)

    def _per_sequence(self, kernel: Callable[[Mixture, Array], T], tokens: Tokens) -> T:
        check_size(
            (*tokens.shape[:-1], self.num_tasks), "The result", "Pass fewer sequences at a time."
        )
        batch = Batch(tokens)
        return batch.per_sequence(kernel(self._mixture, batch.tokens))

    def _per_position(
        self,
        kernel: Callable[[Mixture, Array], tuple[T, Array]],
        text: Text,
        width: int,
        throw: bool,
    ) -> T:
        tokens = self.encode(text)
        check_size((*tokens.shape[:-1], tokens.shape[-1] + 1, width), "The result", _FEWER)
        batch = Batch(tokens)
        result, possible = batch.per_position(kernel(self._mixture, batch.tokens))
        if throw and not is_traced(possible):
            self._require_possible(np.asarray(possible)[..., -1], tokens)
        return result

    def _require_possible(
        self, possible: Array | np.ndarray, tokens: Tokens, subject: str = "No task can"
    ) -> None:
        if is_traced(self):  # `grad` knows the values, but should behave as every other trace does.
            return

        def culprit(sequence: tuple[int, ...]) -> tuple[int, int]:
            rows = mixture.possible_rows(self._mixture, Batch(tokens[sequence]).tokens)
            position = int(np.argmin(np.asarray(rows)[0])) - 1
            return position, int(tokens[sequence][position])

        raise_if_impossible(possible, culprit, self.vocabulary, subject)
