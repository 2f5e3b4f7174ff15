"""Where a predictor's loss comes from: the text's noise, the unknown task, and its own error."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Float, Int

from .._arguments.limits import WORKING_ELEMENTS, check_size, count, require, require_float64
from .._arguments.parameters import as_laws
from .._arguments.tables import Table
from .._execution.compiling import compiled
from .._interface.tasks import AbstractTasks
from .._language.language import Language
from .._numerics.logspace import log_normalize, logsumexp
from .._predictors.predictor import Predictor, kl, predictions, relative_entropy
from .._searches.histories import exact_error, possible_histories
from .._statistics.intervals import with_intervals
from .._text.columns import Columns
from .._text.tokens import PAD, as_corpus, lengths
from ..extend import RunningSum, Solver, Steps
from . import _responses

_MOST_LISTED = 2**18


class RiskSplit(NamedTuple):
    """Equation 8 of Jiao et al. (2026), in nats a token. The last three add up to the first."""

    risk: float
    """R(p^): the mean KL from the language to the predictor, exactly."""
    generalisation: float
    """R - R^ for the predictor, less the same for the reference. Equation 8 bounds this by twice
    the largest |R - R^| in the class."""
    optimisation: float
    """R^(p^) - R^(reference). Equation 8 drops it, as it is at most 0 for a true minimiser."""
    approximation: float
    """R(reference), which is at least the class's least risk."""


def split_loss(
    language: Language,
    length: int,
    predictor: Predictor | None = None,
    *,
    num: int | None = None,
    seed: int = 0,
) -> Columns:
    """Split the log-loss on a text into what no reader can avoid and what is a model's own.

    Args:
        language: The law of the texts. It need not have a delimiter.
        length: The most tokens in a text.
        predictor: The model, by default the Bayes reader.
        num: How many texts to sample. By default all are listed, up to 2^18, which is exact.
        seed: The seed of the sample.

    Returns:
        A table with a row for each number of `tokens`, and the mean nats summed over that many.
        `noise` is the loss of a reader who is told the task. `information` is what the Bayes reader
        loses beyond that, and `own` what the model loses beyond the Bayes reader. `entropy_drop` is
        the fall in the posterior's entropy, which equals `information` in the mean. With `num`,
        each also has a 95% interval, as `<name>_low` and `<name>_high`, which are NaN under 16.

    For example:

        table = lt.theory.split_loss(lt.zoo.markov_pool(8, 4), 64, model, num=1000)
        lt.plot.curves(table, ["information", "own"], x="tokens")
    """
    require_float64("lt.theory")
    require(language, Language, "language")
    length = count(length, "length", 1)
    if num is None:
        texts, weights = _all_texts(language, length)
    else:
        check_size((count(num, "num", 1), length, 8), "The table", "Lower num or the length.")
        key = jax.random.key(count(seed, "seed"))
        texts, weights = np.asarray(language.sample(key, num, length).tokens), None
    noise, information, entropy = np.asarray(
        _along(language.tasks, as_laws(language.log_prior), texts)
    )
    own = np.zeros(texts.shape)
    if predictor is not None:
        parts = np.array_split(texts[:, :-1], _parts(texts, language))
        own = np.concatenate([kl(language, predictor, part).nats for part in parts])
    rows = {
        "noise": noise[:, :-1],
        "information": information[:, :-1],
        "entropy_drop": -np.diff(entropy),
        "own": own,
    }
    table = {"tokens": np.arange(1, length + 1)}
    for name, values in rows.items():
        sums = np.cumsum(np.where(texts == PAD, 0.0, values), axis=1).T
        table |= with_intervals(name, sums) if weights is None else {name: sums @ weights}
    return table


def split_risk(
    language: Language, corpus: Any, predictor: Predictor, *, reference: Predictor | None = None
) -> RiskSplit:
    """Say whether a trained model's error is due to its corpus, its training or its size.

    R(p) is the mean of log(q / p) over the language's tokens, and R^(p) that over the corpus's.
    The limit is 2^22 histories.

    Args:
        language: The law q of the documents.
        corpus: What the model was trained on, as a `Sample`, padded ids or a ragged list of ids.
        predictor: The trained model p^.
        reference: The best known member of its class, such as the same architecture trained on
            exact targets. By default it is q, which a wide enough class holds (Theorem 42).

    Returns:
        The risk, and three terms that add up to it.
    """
    require_float64("lt.theory")
    require(language, Language, "language")
    documents = as_corpus(corpus, language.vocab_size)
    _responses.require_possible(language, documents)

    def log_likelihood(model: Predictor) -> float:
        total = 0.0
        for part in np.array_split(documents, _parts(documents, language)):
            rows = np.asarray(predictions(model, part[:, :-1], language.vocab_size))
            total += np.take_along_axis(rows, part[..., None], 2)[part != PAD].sum()
        return float(total / lengths(documents).sum())

    truth = log_likelihood(language)

    def risks(model: Predictor, name: str) -> tuple[float, float]:
        risk = exact_error(language, model, documents.shape[1] - 1).kl
        if risk == np.inf:
            raise ValueError(f"The {name} rules out a token that the language allows, so R is inf.")
        return risk, truth - log_likelihood(model)

    risk, empirical = risks(predictor, "predictor")
    least, on_corpus = (0.0, 0.0) if reference is None else risks(reference, "reference")
    return RiskSplit(risk, (risk - empirical) - (least - on_corpus), empirical - on_corpus, least)


def at_one_history(
    log_posterior: Float[Array, " task"], log_laws: Float[Array, "task vocab"]
) -> Float[Array, " 3"]:
    """The next token's entropy given the task, what it says of the task, and the task's entropy."""
    log_mixture = logsumexp(log_posterior[:, None] + log_laws, axis=0)[None]
    # Only a task of no weight can allow a token that the mixture does not.
    excess = relative_entropy(log_laws, jnp.where(jnp.isneginf(log_mixture), 0.0, log_mixture))
    weights = jnp.exp(log_posterior)
    return jnp.stack([weights @ _entropy(log_laws), weights @ excess, _entropy(log_posterior)])


def _entropy(log_probs: Array) -> Table:
    return -relative_entropy(log_probs, jnp.zeros_like(log_probs))


@compiled
def _along(
    tasks: AbstractTasks, log_prior: Array, texts: Int[Table, "text time"]
) -> Float[Array, "3 text time+1"]:
    solver = Solver(tasks.sized_for(texts.shape[1] + 1))

    def observe(log_joint: RunningSum, _: Any, law: Any) -> Array:
        log_laws = law.log_probs.astype(float)
        return jax.vmap(at_one_history)(log_normalize(log_joint.split()[0]), log_laws)

    def read(text: Array) -> Array:
        return solver.along(Steps.of_tokens(jnp.append(text, PAD)[None]), observe, log_prior)[2][0]

    size = max(1, WORKING_ELEMENTS // (tasks.num_tasks * solver.memory("predictions", 1)))
    rows = lax.map(read, texts, batch_size=size)
    return rows.transpose(2, 0, 1)


def _all_texts(language: Language, length: int) -> tuple[np.ndarray, np.ndarray]:
    """Every whole text, and its probability."""
    try:
        limit = _MOST_LISTED // language.vocab_size
        histories, log_weights, log_probs = possible_histories(language, length - 1, limit)
    except ValueError as error:
        raise ValueError(f"{error} Or sample the texts, with num=.") from None
    parents, tokens = np.nonzero(log_probs > -np.inf)
    texts = np.pad(histories[parents], ((0, 0), (0, 1)), constant_values=PAD)
    ends = lengths(texts)
    texts[np.arange(len(texts)), ends] = tokens
    whole = (ends == length - 1) | (tokens == language.eos)
    weights = np.exp(log_weights[parents] + log_probs[parents, tokens])[whole]
    _responses.require_whole(weights, length)
    return texts[whole], weights


def _parts(texts: np.ndarray, language: Language) -> int:
    return min(len(texts), -(-texts.size * max(language.vocab_size, 64) // WORKING_ELEMENTS))
