"""How a predictor does as the demonstrations add up."""

from collections.abc import Sequence
from typing import Any

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int

from .._arguments.limits import counts, require
from .._arguments.tables import Table
from .._language.language import Language
from .._language.stream import Stream
from .._numerics.logspace import log_normalize, logsumexp
from .._numerics.ties import tied_for_best
from .._predictors.parts import in_parts
from .._predictors.predictor import (
    Predictor,
    mass_outside,
    predictions,
    relative_entropy,
    require_predictor,
)
from .._reader.bayes import core_of
from .._reader.errors import ImpossibleEvidence
from .._statistics.intervals import check_confidence, with_intervals
from .._text.labelled import require_same_tokens
from .._text.tokens import pad_to
from .fewshot import PromptSet, has_tasks_of

_TOKENS_PER_CALL = 2**18


def few_shot_curves(
    language: Language,
    prompts: PromptSet,
    predictor: Predictor | None = None,
    *,
    demonstrations: Sequence[int] | None = None,
    confidence: float = 0.95,
) -> dict[str, np.ndarray]:
    """Averages over the prompts, for each number of demonstrations. Call it outside `jit`.

    Args:
        language: The language whose Bayes reader is the reference.
        prompts: From `sample_prompts`. A point with m demonstrations uses `prompts.first(m)`. If
            the queries lack steps, the predictor is run on every way to write them.
        predictor: What to measure; by default the Bayes reader itself.
        demonstrations: The numbers to try; by default 0, 1, 2, 4, ... and all of them.
        confidence: The level of the intervals.

    Returns:
        A table, as a dict of columns. Beside `demonstrations`, each column below comes with
        `<name>_low` and `<name>_high`:

        - `accuracy`: how often the predictor's most likely token is the prompt's answer, where k
          tokens that tie each count 1 / k;
        - `error`: the predictor's largest absolute difference from q(. | prompt, task);
        - `task_kl`: KL(q(. | prompt, task) || predictor), in nats;
        - `kl`: KL(Bayes reader || predictor), in nats;
        - `ambiguity` and `log_ambiguity`: the Bayes reader's, after the whole prompt;
        - `true_task`: the posterior mass that the reader then gives to the prompt's own task. It is
          NaN if the prompts were sampled from a language with other tasks;
        - `outside`, for a pretrained model: the probability that it gave to tokens that are not the
          language's, where the response starts. The other columns are for what is left, scaled up.
    """
    require(language, Language, "language")
    require(prompts, PromptSet, "prompts")
    if predictor is not None:
        require_predictor(predictor)
    require_same_tokens(language, predictor, "the language", "the predictor")
    check_confidence(confidence)
    if (prompts.answer_log_probs.shape[1], prompts.delimiter) != (
        language.vocab_size,
        language.delimiter,
    ):
        raise ValueError("These prompts have another vocabulary or delimiter than the language.")
    if language.num_tasks == 1 and language.tasks.text_structure().resets:
        raise ValueError(
            "This language has one task, and its delimiter resets that task's state, so a "
            "demonstration can teach nothing. To keep the state, use Delimited(..., carry=1). To "
            "measure a model within the examples, use lt.kl_curves."
        )
    available = prompts.demonstrations.shape[1]
    if demonstrations is None:
        demonstrations = sorted({0, available, *(2**i for i in range(available.bit_length()))})
    demonstrations = counts(demonstrations, "demonstrations")
    longest = prompts.tokens(max(demonstrations)).shape[1]
    steps = prompts.demonstrations.shape[2] - 1 - prompts.queries.shape[1]  # Before the answer.
    points, tasks, is_own = [], np.asarray(prompts.tasks), has_tasks_of(language, prompts)
    for shown in map(prompts.first, demonstrations):
        log_task, tokens = np.asarray(shown.answer_log_probs), np.asarray(shown.tokens())
        log_bayes, log_model, log_ambiguity, true_task, outside = _answers(
            language, predictor, tokens, tasks * is_own, longest, steps
        )
        if (lost := np.isnan(log_model).any(axis=1)).any():
            raise ValueError(
                f"The predictor's law of the answer to prompt {lost.argmax()} holds NaN, after "
                f"{shown.demonstrations.shape[1]} demonstrations."
            )
        points.append(
            {
                "accuracy": _credit(log_model, np.asarray(shown.answers)),
                "error": np.abs(np.exp(log_model) - np.exp(log_task)).max(axis=1),
                "task_kl": relative_entropy(log_task, log_model),
                "kl": relative_entropy(log_bayes, log_model),
                "ambiguity": np.exp(log_ambiguity.astype(np.float64)),
                "log_ambiguity": log_ambiguity,
                "true_task": true_task if is_own else np.full(len(tasks), np.nan),
                **({} if outside is None else {"outside": outside}),
            }
        )
    table = {"demonstrations": np.array(demonstrations)}
    for name in points[0]:
        within = (0, 1) if name in ("error", "ambiguity", "true_task", "outside") else None
        values = np.array([point[name] for point in points])
        table |= with_intervals(name, values, confidence, within=within, hits=name == "accuracy")
    return table


def _credit(
    log_probs: Float[np.ndarray, "num vocab"], answers: Int[np.ndarray, " num"]
) -> Float[np.ndarray, " num"]:
    """1 where the answer is the most likely token. A law with no probability makes no guess.

    Tied tokens share it, so that a uniform law scores chance however the tokens are numbered.
    """
    best = tied_for_best(log_probs) & (log_probs > -np.inf)
    return best[np.arange(len(best)), answers] / np.maximum(best.sum(axis=1), 1)


def _answers(
    language: Language,
    predictor: Predictor | None,
    tokens: np.ndarray,
    tasks: np.ndarray,
    longest: int,
    steps: int,
) -> tuple[np.ndarray, np.ndarray, np.ndarray, np.ndarray, np.ndarray | None]:
    """The reader's law of each answer and the predictor's. Then the log-ambiguity, the posterior of
    each prompt's task, and the mass outside the language."""

    def response(stream: Stream) -> Array:
        return stream.all_response_log_probs(steps + 1) if steps else stream.log_probs

    def read(rows: np.ndarray) -> tuple[Any, ...]:
        # Padding lets a language compile once for the whole curve.
        part, padded = tokens[rows], pad_to(tokens[rows], longest)
        try:
            stream = language.condition(padded)
            log_bayes = log_model = response(stream)
            if isinstance(predictor, Language) and predictor.vocab_size == language.vocab_size:
                log_model = response(predictor.condition(padded))
            elif predictor is not None:
                log_model = _responses(predictor, part, language, steps)
        except ImpossibleEvidence as error:
            index = int(rows[0]) + sum(error.sequence)
            raise ImpossibleEvidence(
                f"No task can produce position {error.position} of prompt {index}. The language "
                "must allow a delimiter after each example: see lt.Delimited.",
                (index,),
                error.position,
                error.token,
            ) from None
        laws = (np.asarray(_last_law(language, x)) for x in (log_bayes, log_model))
        outside = mass_outside(part, predictor)
        last = None if outside is None else outside[:, -1]
        posterior = stream.posterior
        log_own = np.asarray(posterior.log_probs)[np.arange(len(rows)), tasks[rows]]
        return *laws, np.asarray(posterior.log_ambiguity), np.exp(log_own, dtype=float), last

    work = max(longest + steps, 1) * language.vocab_size**steps
    return in_parts(read, len(tokens), _TOKENS_PER_CALL // work)


def _last_law(language: Language, log_probs: Table) -> Float[Table, "num vocab"]:
    """The laws of the last token, from those of `[num, *steps, answer]`.

    They are given that the example goes on, and is not cut by a delimiter that fell by chance.
    """
    structure = core_of(language).parts.text_structure()
    if structure.by_chance:
        cut = structure.is_delimiter(np.indices(log_probs.shape[1:])).any(axis=0)
        log_probs = jnp.where(cut[None], -jnp.inf, log_probs)
    if log_probs.ndim > 2:
        each = jnp.reshape(log_probs, (len(log_probs), -1, language.vocab_size))
        log_probs = logsumexp(each, axis=1)
    return log_normalize(jnp.asarray(log_probs)) if structure.by_chance else log_probs


def _responses(
    predictor: Predictor, prompts: np.ndarray, language: Language, steps: int
) -> np.ndarray:
    """The predictor's joint law of the steps and the answer, `[prompt, *steps, answer]`."""
    size = language.vocab_size
    ways = np.array(list(np.ndindex((size,) * steps)), np.int32).reshape(size**steps, steps)
    written = np.tile(ways, (len(prompts), 1))
    texts = np.hstack([prompts.repeat(len(ways), axis=0), written])
    rows = np.asarray(predictions(predictor, texts, size, run=language.execution))
    rows = rows[:, prompts.shape[1] :]
    log_steps = np.take_along_axis(rows[:, :-1], written[..., None], axis=-1)
    ruled_out = np.isneginf(log_steps).any(axis=1)  # The rows after such a step may be NaN.
    log_joint = np.where(ruled_out, -np.inf, log_steps.sum(axis=1) + rows[:, -1])
    return log_joint.reshape(len(prompts), *(size,) * (steps + 1))
