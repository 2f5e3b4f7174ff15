"""How much of the Bayes reader's mass lies on responses that a predictor makes too rare."""

from collections.abc import Sequence

import numpy as np
from jaxtyping import Float, PRNGKeyArray

from .._arguments.limits import count, real, require
from .._arguments.tables import is_traced
from .._language.language import Language
from .._numerics.logspace import float_dtype
from .._predictors.generate import chooser_of, continued
from .._predictors.parts import in_parts
from .._predictors.predictor import Predictor, check_comparable, require_predictor, require_room
from .._predictors.responses import response_laws, response_log_probs
from .._reader.errors import no_marking
from .._statistics.intervals import check_confidence, with_intervals
from .._text.tokens import longest
from .._text.vocabulary import Text
from .answering import steps_of
from .fewshot import PromptSet
from .task_laws import MOST_CHAINS, can_list

_DRAWS = 4096
_AT_ONCE = 2**20


def coverage(
    language: Language,
    prompts: PromptSet | Text,
    predictor: Predictor,
    length: int | None = None,
    *,
    ratios: Sequence[float] = (2, 4, 8, 16, 64, 256, 1024),
    key: PRNGKeyArray | None = None,
    samples: int | None = None,
    confidence: float = 0.95,
) -> dict[str, np.ndarray]:
    """The Bayes reader's mass on the responses that a predictor makes N times too rare, or worse.

    This is the coverage profile of Chen et al. (2025). Best-of-N sampling can hardly find such
    responses, however good its judge is. Call it outside `jit`.

    If the tokens before a response's last have at most 4,096 values, the responses are listed, and
    the mass is exact. Longer ones are drawn from the reader, and each has its exact ratio.

    Args:
        language: The language whose Bayes reader is the reference.
        prompts: From `sample_prompts`, or texts in any form that `Language.encode` takes.
        predictor: What to measure.
        length: The tokens in a response. For a `PromptSet` it is by default the steps and the
            answer. A response also ends at the language's `eos`.
        ratios: The values of N, each at least 1.
        key: A JAX random key, for responses that cannot be listed.
        samples: How many of those are drawn for each prompt. By default there are 4,096 in all.
        confidence: The level of the intervals.

    Returns:
        A table with a row for each `ratio`. `uncovered` is that mass, as a mean over the prompts,
        with `uncovered_low` and `uncovered_high`. For one prompt the interval is over the draws.

    Example:
        ```python
        fair, bent = (lt.Language(lt.NGramTasks([p])) for p in ([0.5, 0.5], [0.9, 0.1]))
        print(lt.coverage(fair, [], bent, 2, ratios=[2, 10, 100])["uncovered"].round(2))
        # [0.75 0.25 0.  ]
        ```
    """
    require(language, Language, "language")
    require_predictor(predictor)
    check_confidence(confidence)
    texts, length = _texts(language, predictor, prompts, length)
    check_comparable(language, predictor, texts)
    if np.ndim(ratios) != 1 or not len(ratios):
        raise TypeError(f"ratios must be a list of numbers, but is {ratios!r}.")
    if not all(real(x, "Each of ratios") >= 1 for x in ratios):
        raise ValueError(f"Each of ratios must be at least 1, but they are {ratios!r}.")
    copies = -(-_DRAWS // len(texts)) if samples is None else count(samples, "samples", 1)

    def rare(log_p: np.ndarray, log_q: np.ndarray) -> Float[np.ndarray, "num response ratio"]:
        if np.isnan(log_q).any():
            raise ValueError(f"The law of {type(predictor).__name__} holds NaN after some prompt.")
        possible = log_p > -np.inf
        # Or -inf minus -inf would be NaN where both rule a response out.
        log_p = np.where(possible, log_p, 0)
        # A ratio of exactly N counts, though each term of the two sums has been rounded.
        slack = 8 * np.finfo(float_dtype()).eps * (length + np.abs(log_p))
        gaps = np.where(possible, log_p - log_q + slack, -np.inf)
        return gaps[..., None] >= np.log(np.array(ratios, float))

    def exactly(rows: np.ndarray) -> np.ndarray:
        log_p = np.asarray(language.all_response_log_probs(texts[rows], length), np.float64)
        log_p = log_p.reshape(len(rows), -1)
        log_q = response_laws(predictor, language, texts[rows], length)
        return np.einsum("nr,nrk->nk", np.exp(log_p), rare(log_p, log_q))

    if can_list(language, length - 1):
        values = in_parts(exactly, len(texts), _AT_ONCE // language.vocab_size**length)
    elif key is None:
        raise ValueError(
            f"There are {language.vocab_size}^{length} responses, and only {MOST_CHAINS:,} ways to "
            "reach the last token can be listed. So they must be sampled: pass a key, such as "
            "key=jax.random.key(0)."
        )
    else:
        drawn = continued(language, chooser_of(key, 1.0), texts, length, copies).reshape(-1, length)
        each = texts.repeat(copies, axis=0)
        logs = (response_log_probs(x, language, each, drawn) for x in (language, predictor))
        hits = rare(*(x.reshape(len(texts), copies) for x in logs))
        # Draws after one prompt depend on each other through that prompt, so with several prompts
        # each counts as one sample.
        values = hits[0] if len(texts) == 1 else hits.mean(axis=1)
    shares = np.minimum(values.T, 1.0)
    return {"ratio": np.array(ratios)} | with_intervals("uncovered", shares, confidence, hits=True)


def _texts(
    language: Language, predictor: Predictor, prompts: PromptSet | Text, length: int | None
) -> tuple[np.ndarray, int]:
    """Prompts `[num, time]` that both can continue, and the length of a response."""
    if isinstance(prompts, PromptSet):
        prompts, length = prompts.tokens(), steps_of(prompts) + 1 if length is None else length
    elif length is None:
        raise TypeError("Pass length, the number of tokens in a response.")
    ids, length = language.encode(prompts), count(length, "length", 1)
    if is_traced((ids, language, predictor)):
        raise TypeError("Call coverage outside jit and vmap.")
    if 0 in ids.shape[:-1]:
        raise ValueError("There are no prompts. For one empty prompt, pass [].")
    require_room(predictor, longest(ids), length)
    most = language.tasks.text_structure().max_length
    if language.eos is None and most is not None and longest(ids) + length > most:
        raise ValueError(f"This language's documents end after {most:,} tokens. Lower the length.")
    for reader, whose in (language, "The language"), (predictor, "The predictor"):
        if isinstance(reader, Language):
            with no_marking(f"{whose} has no law of the response there, so leave that prompt out."):
                reader.posterior(ids)
    return np.asarray(ids).reshape(int(np.prod(ids.shape[:-1])), ids.shape[-1]), length
