"""How a predictor does as the demonstrations add up."""

from collections.abc import Sequence

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array

from .._inference.errors import ImpossibleEvidence
from .._inference.language import Language
from .._inference.stream import Stream
from .._numerics.limits import counts, require
from .._text.labelled import require_same_tokens
from .._text.tokens import pad_to
from .fewshot import PromptSet, answer_laws, most_likely
from .intervals import check_confidence, with_intervals
from .predictor import Predictor, predictions, relative_entropy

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
        prompts: From `sample_prompts`. Every point uses the same queries. If they lack steps, the
            predictor is run on every way to write them.
        predictor: What to measure; by default the Bayes reader itself.
        demonstrations: The numbers to try; by default 0, 1, 2, 4, ... and all of them.
        confidence: The level of the intervals.

    Returns:
        A table, as a dict of columns. Beside `demonstrations`, each column below comes with
        `<name>_low` and `<name>_high`:

        - `accuracy`: how often the predictor's most likely token is the prompt's answer;
        - `error`: the predictor's largest absolute difference from q(. | query, task);
        - `task_kl`: KL(q(. | query, task) || predictor), in nats;
        - `kl`: KL(Bayes reader || predictor), in nats;
        - `ambiguity` and `log_ambiguity`: the Bayes reader's, after the whole prompt.
    """
    require(language, Language, "language")
    require(prompts, PromptSet, "prompts")
    require_same_tokens(language, predictor, "the language", "the predictor")
    check_confidence(confidence)
    if (prompts.answer_log_probs.shape[1], prompts.delimiter) != (
        language.vocab_size,
        language.delimiter,
    ):
        raise ValueError("These prompts have another vocabulary or delimiter than the language.")
    available = prompts.demonstrations.shape[1]
    if demonstrations is None:
        demonstrations = sorted({0, available, *(2**i for i in range(available.bit_length()))})
    demonstrations = counts(demonstrations, "demonstrations")
    log_task, answers = np.asarray(prompts.answer_log_probs), np.asarray(prompts.answers)
    batches = [np.asarray(prompts.tokens(shown)) for shown in demonstrations]
    longest = max(tokens.shape[1] for tokens in batches)
    points = []
    for tokens in batches:
        log_bayes, log_model, log_ambiguity = _answers(
            language, predictor, tokens, longest, prompts._unwritten
        )
        points.append(
            {
                "accuracy": np.asarray(most_likely(jnp.asarray(log_model))) == answers,
                "error": np.abs(np.exp(log_model) - np.exp(log_task)).max(axis=1),
                "task_kl": relative_entropy(log_task, log_model),
                "kl": relative_entropy(log_bayes, log_model),
                "ambiguity": np.exp(log_ambiguity.astype(np.float64)),
                "log_ambiguity": log_ambiguity,
            }
        )
    table = {"demonstrations": np.array(demonstrations)}
    for name in points[0]:
        table |= with_intervals(name, np.array([point[name] for point in points]), confidence)
    return table


def _answers(
    language: Language, predictor: Predictor | None, tokens: np.ndarray, longest: int, steps: int
) -> list[np.ndarray]:
    """The Bayes reader's law of each answer, the predictor's, and the log-ambiguity."""

    def response(stream: Stream) -> Array:
        return stream.all_response_log_probs(steps + 1) if steps else stream.log_probs

    work = len(tokens) * (longest + steps) * language.vocab_size**steps
    calls = -(-work // _TOKENS_PER_CALL) or 1
    size = -(-len(tokens) // calls)
    parts = []
    for start in range(0, len(tokens), size):
        # Filling up the last part, and padding, lets a language compile once for the whole curve.
        part = tokens[np.arange(start, start + size) % len(tokens)]
        padded = pad_to(part, longest)
        try:
            stream = language.condition(padded)
            log_bayes = log_model = response(stream)
            if isinstance(predictor, Language) and predictor.vocab_size == language.vocab_size:
                log_model = response(predictor.condition(padded))
            elif predictor is not None:
                log_model = _responses(predictor, part, language.vocab_size, steps)
        except ImpossibleEvidence as error:
            index = start + sum(error.sequence)
            raise ImpossibleEvidence(
                f"No task can produce position {error.position} of prompt {index}. Examples that "
                "each start afresh need a language that resets between them: see lt.Delimited.",
                (index,),
                error.position,
                error.token,
            ) from None
        laws = (np.asarray(answer_laws(language, x)) for x in (log_bayes, log_model))
        parts.append((*laws, np.asarray(stream.posterior.log_ambiguity)))
    return [np.concatenate(column)[: len(tokens)] for column in zip(*parts, strict=True)]


def _responses(predictor: Predictor, prompts: np.ndarray, size: int, steps: int) -> np.ndarray:
    """The predictor's joint law of the steps and the answer, `[prompt, *steps, answer]`."""
    ways = np.array(list(np.ndindex((size,) * steps)), np.int32).reshape(size**steps, steps)
    written = np.tile(ways, (len(prompts), 1))
    texts = np.hstack([prompts.repeat(len(ways), axis=0), written])
    rows = np.asarray(predictions(predictor, texts, size))[:, prompts.shape[1] :]
    log_steps = np.take_along_axis(rows[:, :-1], written[..., None], axis=-1)
    ruled_out = np.isneginf(log_steps).any(axis=1)  # The rows after such a step may be NaN.
    log_joint = np.where(ruled_out, -np.inf, log_steps.sum(axis=1) + rows[:, -1])
    return log_joint.reshape(len(prompts), *(size,) * (steps + 1))
