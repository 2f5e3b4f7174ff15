"""What a predictor and the Bayes reader make of each prompt, at each number of demonstrations."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, TypeAlias

import jax
import numpy as np
from jaxtyping import Bool, Int, PRNGKeyArray

from .._arguments.parameters import lawful
from .._interface.structure import TextStructure
from .._language.language import Language
from .._language.stream import Stream
from .._numerics.arrays import size_of
from .._predictors.generate import chooser_of, continued
from .._predictors.parts import in_parts
from .._predictors.predictor import Predictor, mass_outside, relative_entropy, require_room
from .._predictors.responses import response_laws
from .._reader.bayes import core_of
from .._reader.errors import ImpossibleEvidence
from .._text.tokens import Tokens, pad_to
from . import chains
from .chains import AnswerBy, ChainScores
from .fewshot import PromptSet, has_tasks_of, written_responses
from .task_laws import can_list, response_laws_alone

_TOKENS_PER_CALL = 2**18

Values: TypeAlias = dict[str, np.ndarray]
"""For each prompt: what `few_shot_curves` averages, and the other fields of `ChainScores`."""


@dataclass(frozen=True)
class _Point:
    """The prompts with one number of demonstrations, on the host."""

    tokens: np.ndarray
    queries: np.ndarray
    answers: np.ndarray
    log_task: np.ndarray
    responses: np.ndarray | None

    @classmethod
    def of(cls, prompts: PromptSet) -> "_Point":
        arrays = prompts.tokens(), prompts.queries, prompts.answers, prompts.answer_log_probs
        tokens, queries, answers, log_task = map(np.asarray, arrays)
        return cls(tokens, queries, answers, log_task, written_responses(prompts))


@dataclass(frozen=True)
class Answering:
    """One way to put a set of prompts to a predictor. The arguments have been checked."""

    language: Language
    prompts: PromptSet
    predictor: Predictor | None
    answer_by: AnswerBy
    samples: int
    key: PRNGKeyArray | None

    def values(self, demonstrations: Sequence[int]) -> list[Values]:
        points = [_Point.of(self.prompts.first(shown)) for shown in demonstrations]
        longest = max(point.tokens.shape[1] for point in points)
        require_room(self._writer, longest, self._steps + 1)

        def part(rows: np.ndarray) -> list[Values]:
            right = self._best_chains(points[0], rows) if self._listed else None
            return [self._at(point, rows, longest, right) for point in points]

        language = self.language
        listed = language.vocab_size ** (self._steps + 1) if self._listed else 0
        # A part is bounded both by the tokens that its calls read and by the reader's state for
        # each prompt.
        work = longest + self.samples * self._steps // 8 + listed // 8 + 1
        held = size_of(jax.eval_shape(core_of(language).parts.initial_state)) + language.num_tasks
        most = min(_TOKENS_PER_CALL // work, language.execution.room // (4 * held))
        return in_parts(part, len(self.prompts), most)

    @property
    def _writer(self) -> Predictor:
        return self.language if self.predictor is None else self.predictor

    @property
    def _steps(self) -> int:
        return steps_of(self.prompts)

    @property
    def _listed(self) -> bool:
        return can_list(self.language, self._steps)

    @cached_property
    def _structure(self) -> TextStructure:
        return core_of(self.language).parts.text_structure()

    @cached_property
    def _cuts(self) -> Bool[np.ndarray, " vocab"]:
        """The delimiters that fall by chance. Every law is given that none cuts an example."""
        ids = np.arange(self.language.vocab_size)
        return self._structure.is_delimiter(ids) & self._structure.by_chance

    @cached_property
    def _tasks(self) -> Int[np.ndarray, " num"] | None:
        """Each prompt's task, if the language has it."""
        return np.asarray(self.prompts.tasks) if has_tasks_of(self.language, self.prompts) else None

    def _at(
        self, point: _Point, rows: np.ndarray, longest: int, right: np.ndarray | None
    ) -> Values:
        tokens, unknown = point.tokens[rows], np.full(len(rows), np.nan)
        # Padding lets a language compile once for the whole curve.
        stream = _read(self.language, pad_to(tokens, longest), rows)
        theirs = stream if self.predictor is None else None
        if isinstance(self.predictor, Language):
            theirs = _read(self.predictor, pad_to(tokens, longest), rows)
        if self._listed:
            scores, gaps = self._from_list(point, rows, stream, theirs, right)
        else:
            scores, gaps = self._from_samples(point, rows), (unknown,) * 3
        so_far, posterior = scores.right_so_far, stream.posterior
        if self._tasks is None and point.responses is None and self._steps:
            so_far = np.full_like(so_far, np.nan)
        log_ambiguity, log_own = np.asarray(posterior.log_ambiguity), unknown
        if self._tasks is not None:
            log_own = np.asarray(posterior.log_probs)[np.arange(len(rows)), self._tasks[rows]]
        outside = mass_outside(tokens, self.predictor)
        return {
            "accuracy": scores.accuracy,
            **dict(zip(("error", "task_kl", "kl"), gaps, strict=True)),
            "ambiguity": np.exp(log_ambiguity, dtype=float),
            "log_ambiguity": log_ambiguity,
            "true_task": np.exp(log_own, dtype=float),
            "right_so_far": so_far,
            "undecided": scores.undecided,
            **({} if outside is None else {"outside": outside[:, -1]}),
        }

    def _from_list(
        self,
        point: _Point,
        rows: np.ndarray,
        stream: Stream,
        theirs: Stream | None,
        right: np.ndarray | None,
    ) -> tuple[ChainScores, tuple[Any, ...]]:
        length = self._steps + 1

        def listed(stream: Stream) -> np.ndarray:
            return self._uncut(
                stream.all_response_log_probs(length) if self._steps else stream.log_probs
            )

        log_reader = log_joint = listed(stream)
        if theirs is not None and theirs is not stream:
            log_joint = listed(theirs)
        elif theirs is None and self.predictor is not None:
            laws = response_laws(self.predictor, self.language, point.tokens[rows], length)
            log_joint = self._uncut(laws.reshape(log_reader.shape))
        if (lost := np.isnan(log_joint).reshape(len(rows), -1).any(axis=1)).any():
            raise ValueError(
                f"The predictor's law of the answer to prompt {rows[lost.argmax()]} holds NaN."
            )
        if point.responses is not None:
            right = np.zeros(log_joint.shape, bool)
            right[np.arange(len(rows)), *point.responses[rows].T] = True
        assert right is not None
        scores = chains.listed_scores(
            log_joint, point.answers[rows], right, self.answer_by, self.samples
        )
        log_task, log_model = point.log_task[rows], chains.of_answers(log_joint)
        return scores, (
            np.abs(np.exp(log_model) - np.exp(log_task)).max(axis=1),
            relative_entropy(log_task, log_model),
            relative_entropy(chains.of_answers(log_reader), log_model),
        )

    def _uncut(self, log_joint: jax.Array | np.ndarray) -> np.ndarray:
        log_joint = np.asarray(log_joint, np.float64)
        if not self._cuts.any():
            return log_joint
        # A listed law is conditioned on the whole chain being uncut. A sampled chain can only ban
        # the delimiter token by token.
        cut = self._cuts[np.indices(log_joint.shape[1:])].any(axis=0)
        log_joint, axes = np.where(cut, -np.inf, log_joint), tuple(range(1, log_joint.ndim))
        with np.errstate(invalid="ignore"):  # NaN is reported by the caller.
            total = np.logaddexp.reduce(log_joint, axis=axes, keepdims=True)
        return log_joint - np.where(np.isneginf(total), 0, total)

    def _best_chains(self, point: _Point, rows: np.ndarray) -> np.ndarray | None:
        """The responses that each task could write greedily. All points have the same queries."""
        if point.responses is not None:
            return None
        log_joint, shape = point.log_task[rows], (self.language.vocab_size,) * (self._steps + 1)
        if self._steps:
            if self._tasks is None:  # Nothing says which steps are right, so `_at` reports NaN.
                return np.zeros((len(rows), *shape), bool)
            family, run = lawful(self.language.tasks), self.language.execution
            queries, tasks = point.queries[rows], self._tasks[rows]
            log_joint = response_laws_alone(family, queries, tasks, self._steps, run)
        return chains.greedy_law(np.asarray(log_joint, np.float64).reshape(-1, *shape)) > 0

    def _from_samples(self, point: _Point, rows: np.ndarray) -> ChainScores:
        greedy, banned = self.answer_by == "greedy", tuple(np.flatnonzero(self._cuts).tolist())
        key = jax.random.key(0) if self.key is None else self.key  # It then only breaks ties.
        copies = max(self.samples, chains.FEWEST_FOR_A_SUM * (self.answer_by == "sum"))
        written = continued(
            self._writer,
            chooser_of(key, float(not greedy), True, banned),
            point.tokens[rows],
            self._steps + 1,
            copies,
            self.language.eos,
            # The part's first row keeps the draws the same however the prompts are cut.
            int(rows[0]),
        )
        right = self._right_tokens(point, rows, written[:, 0])
        return chains.sampled_scores(written[..., -1], point.answers[rows], right, self.answer_by)

    def _right_tokens(self, point: _Point, rows: np.ndarray, chain: np.ndarray) -> np.ndarray:
        if point.responses is not None:
            return chain == point.responses[rows]
        if self._tasks is None:
            return np.zeros(chain.shape, bool)
        texts = np.hstack([point.queries[rows], chain[:, :-1]])
        laws = self.language.next_log_probs(texts, task=self._tasks[rows], throw=False)
        laws = np.asarray(laws)[:, point.queries.shape[1] :]
        # After a token that the task rules out, its laws are NaN, and no later token is right.
        best = chains.most_likely_tokens(np.where(self._cuts | np.isnan(laws), -np.inf, laws))
        return np.take_along_axis(best, chain[..., None], axis=-1)[..., 0] & (chain >= 0)


def steps_of(prompts: PromptSet) -> int:
    """The tokens between a query and its answer."""
    return prompts.demonstrations.shape[2] - 1 - prompts.queries.shape[1]


def _read(language: Language, tokens: Tokens, rows: np.ndarray) -> Stream:
    try:
        return language.condition(tokens)
    except ImpossibleEvidence as error:
        index, token = int(rows[sum(error.sequence)]), error.token or 0
        remedy = (
            "The language must allow a delimiter after each example: see lt.Delimited."
            if token == language.delimiter
            else "Use a language whose prior and noise allow every prompt, or draw them from it."
        )
        raise ImpossibleEvidence(
            f"No task can produce position {error.position} of prompt {index}, the token "
            f"{language.vocabulary[token]!r}. {remedy}",
            (index,),
            error.position,
            error.token,
        ) from None
