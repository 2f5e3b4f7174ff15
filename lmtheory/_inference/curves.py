"""How a predictor does as the demonstrations add up."""

from collections.abc import Sequence

import jax.numpy as jnp
import numpy as np

from .._text.tokens import pad_to
from .errors import ImpossibleEvidence
from .fewshot import PromptSet, answer_laws, most_likely
from .intervals import with_intervals
from .language import Language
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
        prompts: From `sample_prompts`. Every point uses the same queries.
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
    if not 0 < confidence < 1:
        raise ValueError(f"confidence must lie between 0 and 1, but is {confidence}.")
    if (prompts.answer_log_probs.shape[1], prompts.delimiter) != (
        language.vocab_size,
        language.delimiter,
    ):
        raise ValueError("These prompts have another vocabulary or delimiter than the language.")
    available = prompts.demonstrations.shape[1]
    if demonstrations is None:
        demonstrations = sorted({0, available, *(2**i for i in range(available.bit_length()))})
    if len(demonstrations) == 0:
        raise ValueError("demonstrations is empty: give at least one number.")
    log_task, answers = np.asarray(prompts.answer_log_probs), np.asarray(prompts.answers)
    batches = [np.asarray(prompts.tokens(shown)) for shown in demonstrations]
    longest = max(tokens.shape[1] for tokens in batches)
    points = []
    for tokens in batches:
        log_bayes, log_model, log_ambiguity = _last_rows(language, predictor, tokens, longest)
        log_bayes, log_model = (
            np.asarray(answer_laws(language, x)) for x in (log_bayes, log_model)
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


def _last_rows(
    language: Language, predictor: Predictor | None, tokens: np.ndarray, longest: int
) -> list[np.ndarray]:
    """After each prompt: the Bayes reader's law, the predictor's, and the log-ambiguity."""
    calls = -(-len(tokens) * longest // _TOKENS_PER_CALL) or 1
    size = -(-len(tokens) // calls)
    parts = []
    for start in range(0, len(tokens), size):
        # Filling up the last part, and padding, lets a language compile once for the whole curve.
        part = tokens[np.arange(start, start + size) % len(tokens)]
        padded = pad_to(part, longest)
        try:
            stream = language.condition(padded)
            log_bayes = log_model = np.asarray(stream.log_probs)
            if isinstance(predictor, Language) and predictor.vocab_size == language.vocab_size:
                log_model = np.asarray(predictor.condition(padded).log_probs)
            elif predictor is not None:
                log_model = np.asarray(predictions(predictor, part, language.vocab_size))[:, -1]
        except ImpossibleEvidence as error:
            index = start + sum(error.sequence)
            raise ImpossibleEvidence(
                f"No task can produce position {error.position} of prompt {index}. Examples that "
                "each start afresh need a language that resets between them: see lt.Delimited.",
                (index,),
                error.position,
                error.token,
            ) from None
        parts.append((log_bayes, log_model, np.asarray(stream.posterior.log_ambiguity)))
    return [np.concatenate(column)[: len(tokens)] for column in zip(*parts, strict=True)]
