"""The four strategies that Park et al. (2025) hold a model against."""

from typing import final

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from .._arguments.limits import positive, require
from .._arguments.module import Module
from .._arguments.ours import built_in
from .._arguments.parameters import as_laws, lawful
from .._arguments.tables import Logs
from .._execution.compiling import compiled
from .._interface.wrapped import bare
from .._language.language import Language
from .._numerics.logspace import log_matmul
from .._predictors.dirichlet import DirichletPredictor
from .._predictors.predictor import Predictor
from .._tasks.ngram import NGramTasks
from .._text.batch import Batch
from .._text.tokens import repeat_last_row
from .._text.vocabulary import Text
from ._stationary import log_stationary


def markov_readers(pool: Language, alpha: float = 1.0) -> dict[str, Predictor]:
    """Four ways to predict a Markov chain, for `strategy_weights` (Park et al., 2025).

    Retrieval weighs the pool's chains and predicts with their rows. Inference knows no pool, and
    counts. Each can look at single tokens or at pairs.

    Args:
        pool: A language of chains of order 1, such as `markov_pool(start="stationary")`.
        alpha: The pseudo-count of the two that count.

    Returns:
        By name: "unigram retrieval", which weighs a chain by the tokens' stationary probabilities;
        "bigram retrieval", the Bayes reader; and "unigram inference" and "bigram inference".
    """
    require(pool, Language, "pool")
    tasks, alpha = lawful(bare(pool.tasks)), positive(alpha, "alpha")
    if not isinstance(tasks, NGramTasks) or tasks.order != 1:
        raise ValueError("pool must be a language of NGramTasks of order 1, as markov_pool gives.")
    log_laws = log_stationary(np.asarray(tasks.log_rows, np.float64)[:, 1:])
    prior = Logs(as_laws(pool.log_prior))
    bags = Language(NGramTasks(Logs(log_laws), order=0), prior, vocabulary=pool.vocabulary)
    return {
        "unigram retrieval": _UnigramRetrieval(bags, tasks.log_rows),
        "bigram retrieval": pool,
        "unigram inference": DirichletPredictor(pool.vocab_size, 0, alpha),
        "bigram inference": DirichletPredictor(pool.vocab_size, 1, alpha),
    }


@built_in
@final
class _UnigramRetrieval(Module):
    bags: Language
    log_rows: Float[Array, "task vocab+1 vocab"]

    @property
    def vocabulary(self) -> tuple[str, ...]:
        return self.bags.vocabulary

    def next_log_probs(self, tokens: Text) -> Float[Array, "*batch time+1 vocab"]:
        batch = Batch(self.bags.encode(tokens))
        return batch.per_position(_retrieved(self, batch.tokens))


@compiled
def _retrieved(reader: _UnigramRetrieval, tokens: Array) -> Array:
    # Row 0 of an n-gram's table is the empty history, and row v + 1 follows the token v.
    rows = repeat_last_row(jnp.pad(tokens + 1, ((0, 0), (1, 0))), tokens)

    def one(text: tuple[Array, Array]) -> Array:
        log_weights = reader.bags.posterior_trajectory(text[0]).log_probs
        return log_matmul(
            log_weights, reader.log_rows.swapaxes(0, 1)[text[1]].astype(log_weights.dtype)
        )

    return jax.lax.map(one, (tokens, rows))
