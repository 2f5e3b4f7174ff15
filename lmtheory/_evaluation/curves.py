"""How a predictor does as the demonstrations add up."""

from collections.abc import Sequence
from typing import Literal

import numpy as np
from jaxtyping import PRNGKeyArray

from .._arguments.limits import choice, count, counts, require
from .._language.language import Language
from .._numerics.draws import as_key
from .._predictors.predictor import Predictor, check_comparable
from .._statistics.intervals import check_confidence, with_intervals
from .._text.columns import Columns, combine
from .answering import Answering, Values, steps_of
from .chains import AnswerBy
from .fewshot import PromptSet
from .task_laws import MOST_CHAINS, can_list
from .votes import MOST_VOTES

_SHARES = "error", "ambiguity", "true_task", "outside"


def few_shot_curves(
    language: Language,
    prompts: PromptSet,
    predictor: Predictor | None = None,
    *,
    demonstrations: Sequence[int] | None = None,
    confidence: float = 0.95,
    answer_by: AnswerBy = "sum",
    samples: int = 1,
    key: PRNGKeyArray | None = None,
) -> dict[str, np.ndarray]:
    """Averages over the prompts, for each number of demonstrations. Call it outside `jit`.

    If the queries lack steps, the predictor has to write them. Where there are at most 4,096 ways
    to do so, they are listed, and each prompt's score is an exact expectation. Longer chains are
    sampled, and a delimiter that falls by chance is then ruled out at each step of them.

    Args:
        language: The language whose Bayes reader is the reference.
        prompts: From `sample_prompts`. A point with m demonstrations uses `prompts.first(m)`.
        predictor: What to measure; by default the Bayes reader itself.
        demonstrations: The numbers to try; by default 0, 1, 2, 4, ... and all of them.
        confidence: The level of the intervals.
        answer_by: How the steps become an answer. "sum" takes the most likely answer over all
            chains. "greedy" writes the most likely token each time, and "sample" draws one chain.
            "vote" takes the majority of `samples` chains, and "any" is right if one of those is,
            which is pass@k. If k answers tie, each counts 1 / k.
        samples: The chains for each prompt, up to 1,024. Where they cannot be listed, "sample"
            averages over so many, and "sum" takes the majority of so many and at least 64. Its
            interval then allows for the prompts on which the vote is close.
        key: A JAX random key, for chains that cannot be listed. "greedy" needs none.

    Returns:
        A table, as a dict of columns. Beside `demonstrations`, each column below comes with
        `<name>_low` and `<name>_high`:

        - `accuracy`: how often the predictor gives the prompt's answer;
        - `error`: the predictor's largest absolute difference from q(answer | prompt, task);
        - `task_kl`: KL(q(answer | prompt, task) || predictor), in nats;
        - `kl`: KL(Bayes reader || predictor), in nats. These three have the steps summed out, and
          are NaN where the chains cannot be listed;
        - `ambiguity` and `log_ambiguity`: the Bayes reader's, after the whole prompt;
        - `true_task`: the posterior mass that the reader then gives to the prompt's own task. It is
          NaN if the prompts were sampled from a language with other tasks;
        - `right_steps`: how many tokens of a chain come before its first wrong one, and
          `right_chain`: how often none is wrong. `first_errors` has the details;
        - `outside`, for a pretrained model: the probability that it gave to tokens that are not the
          language's, where the response starts. The other columns are for what is left, scaled up.

    Example:
        ```python
        language = lt.zoo.arithmetic(leak=1.0)
        prompts = lt.sample_prompts(language, jax.random.key(0), 500, 4, query_length=1)
        table = lt.few_shot_curves(language, prompts, answer_by="vote", samples=5)
        print(table["accuracy"][-1] > 0.9)
        # True
        ```
    """
    shown, points = _answered(
        language, prompts, predictor, demonstrations, confidence, answer_by, samples, key
    )
    values = {name: np.array([point[name] for point in points]) for name in points[0]}
    so_far, undecided = values.pop("right_so_far"), values.pop("undecided")
    values |= {"right_steps": so_far.sum(axis=2), "right_chain": so_far[..., -1]}
    table = {"demonstrations": np.array(shown)}
    for name, each in values.items():
        within = (0, steps_of(prompts) + 1) if name == "right_steps" else None
        table |= with_intervals(
            name,
            each,
            confidence,
            within=(0, 1) if name in _SHARES else within,
            hits=name in ("accuracy", "right_chain"),
        )
    # A vote that is too close to call counts as wrong for the low end, and as right for the high.
    for name, score in ("accuracy_low", 0), ("accuracy_high", 1):
        either_way = np.where(undecided, score, values["accuracy"])
        table[name] = with_intervals("accuracy", either_way, confidence, hits=True)[name]
    return table


def first_errors(
    language: Language,
    prompts: PromptSet,
    predictor: Predictor | None = None,
    *,
    demonstrations: Sequence[int] | None = None,
    confidence: float = 0.95,
    answer_by: Literal["greedy", "sample"] = "greedy",
    key: PRNGKeyArray | None = None,
) -> dict[str, np.ndarray]:
    """Where a predictor's chains first go wrong, for each number of demonstrations.

    A token is right if the prompt's own task finds none more likely, after the query and the chain
    so far. In a prompt that is one document, it is right if the document goes on with it.

    Args:
        language: The language whose tasks wrote the prompts.
        prompts: From `sample_prompts`, with a `query_length` that leaves steps to write.
        predictor: What to measure; by default the Bayes reader itself.
        demonstrations: The numbers to try; by default 0, 1, 2, 4, ... and all of them.
        confidence: The level of the intervals.
        answer_by: "greedy" or "sample", for how a chain is written.
        key: A JAX random key, to sample chains that cannot be listed.

    Returns:
        A table with a row for each number of `demonstrations` and each `step`, which counts the
        response's tokens from 1. `first_wrong` is the share of chains whose first wrong token is
        that one, and `right_so_far` the share with none up to there. Both have intervals.

    Example:
        ```python
        language = lt.zoo.arithmetic(leak=1.0)
        prompts = lt.sample_prompts(language, jax.random.key(0), 500, 1, query_length=1)
        table = lt.first_errors(language, prompts, demonstrations=[1])
        print(table["step"], table["right_so_far"].round(1))
        # [1 2 3] [0.8 0.7 0.5]
        ```
    """
    choice(answer_by, "answer_by", "greedy", "sample")
    shown, points = _answered(
        language, prompts, predictor, demonstrations, confidence, answer_by, 1, key
    )

    def by_step(so_far: np.ndarray) -> Columns:
        if np.isnan(so_far).any():
            raise ValueError(
                "These prompts were drawn from other tasks than this language's, so it cannot say "
                "which steps are right. Pass their own language, and this one as the predictor."
            )
        lost = (-np.diff(so_far, axis=0, prepend=1)).clip(0)
        return (
            {"step": np.arange(len(so_far)) + 1}
            | with_intervals("first_wrong", lost, confidence, hits=True)
            | with_intervals("right_so_far", so_far, confidence, hits=True)
        )

    each = zip(shown, points, strict=True)
    return combine("demonstrations", {m: by_step(point["right_so_far"].T) for m, point in each})


def _answered(
    language: Language,
    prompts: PromptSet,
    predictor: Predictor | None,
    demonstrations: Sequence[int] | None,
    confidence: float,
    answer_by: AnswerBy,
    samples: int,
    key: PRNGKeyArray | None,
) -> tuple[list[int], list[Values]]:
    """The numbers of demonstrations, and each prompt's values at each, from checked arguments."""
    require(language, Language, "language")
    require(prompts, PromptSet, "prompts")
    check_confidence(confidence)
    if (prompts.answer_log_probs.shape[1], prompts.delimiter) != (
        language.vocab_size,
        language.delimiter,
    ):
        raise ValueError("These prompts have another vocabulary or delimiter than the language.")
    if predictor is not None:
        check_comparable(language, predictor, np.asarray(prompts.queries))
    steps, available = steps_of(prompts), prompts.demonstrations.shape[1]
    resets = language.num_tasks == 1 and language.tasks.text_structure().resets
    if resets and available and not steps:
        raise ValueError(
            "This language has one task, and its delimiter resets that task's state, so a "
            "demonstration can teach nothing. To keep the state, use Delimited(..., carry=1). To "
            "score answers alone, draw prompts with 0 demonstrations, or use lt.kl_curves."
        )
    choice(answer_by, 'answer_by, where pass@k is "any",', "sum", "greedy", "sample", "vote", "any")
    if (samples := count(samples, "samples", 1)) > MOST_VOTES:
        raise ValueError(f"samples is {samples:,}, and the limit is {MOST_VOTES:,}.")
    if samples > 1 and answer_by == "greedy":
        raise ValueError('Greedy chains are all alike. For several, use answer_by="vote" or "any".')
    if key is None and answer_by != "greedy" and not can_list(language, steps):
        raise ValueError(
            f"There are {language.vocab_size}^{steps} ways to write the steps, and only "
            f"{MOST_CHAINS:,} can be listed. So answer_by={answer_by!r} must sample them: pass a "
            'key, such as key=jax.random.key(0). Or use answer_by="greedy".'
        )
    if demonstrations is None:
        demonstrations = sorted({0, available, *(2**i for i in range(available.bit_length()))})
    shown, key = counts(demonstrations, "demonstrations"), None if key is None else as_key(key)
    return shown, Answering(language, prompts, predictor, answer_by, samples, key).values(shown)
